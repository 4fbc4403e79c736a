"""What `lora.targets` means in a given model. It never reaches into a tower."""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from areno.engine.registry import plugin_for
from areno.engine.wrappers import language_model, path_of, text_modules, vision_towers
from areno.errors import InputError
from areno.recipe.schema import is_pattern


def target_names(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The layers to adapt, each by the end of its path."""
    if targets == "auto":
        return automatic_targets(model)
    if targets == "all-linear":
        return short_names(model, _projections(model))
    paths = list(adaptable_layers(model))
    names = []
    for target in [targets] if isinstance(targets, str) else targets:
        # PEFT passes over a name that matches nothing, so a misspelt layer would silently stay frozen.
        if is_pattern(target):
            if not (matched := [path for path in paths if re.fullmatch(target, path)]):
                raise InputError(
                    f"lora.targets: the pattern {target} matches no layer. "
                    f"It must match a whole path, such as {_projections(model)[0]}"
                )
            names += short_names(model, matched)
        elif any(ends_in(path, target) for path in paths):
            names.append(target)
        else:
            known = sorted({path.rpartition(".")[2] for path in paths})
            guess = "".join(f" Did you mean {name}?" for name in get_close_matches(target, known, 1))
            raise InputError(f"lora.targets: the model has no layer {target!r}.{guess} It has {', '.join(known)}")
    return list(dict.fromkeys(names))


def automatic_targets(model: Any) -> list[str]:
    plugin, paths = plugin_for(model.config), _projections(model)
    if plugin is None:
        return sorted({path.rpartition(".")[2] for path in paths})
    return [target for target in plugin.lora_targets if any(ends_in(path, target) for path in paths)]


def peft_targets(model: Any, names: Collection[str]) -> list[str] | str:
    """PEFT's `target_modules`. In a wrapper it is a pattern, because the bare names would match in the towers too."""
    if language_model(model) is model:
        return list(names)
    inside = path_of(model, language_model(model)) + "."
    paths = [path for path in adaptable_layers(model) if any(ends_in(path, name) for name in names)]
    whole = [path for path in paths if not any(ends_in(path.removeprefix(inside), name) for name in names)]
    outside = [path for path in paths if not path.startswith(inside)]
    patterns = [rf"{re.escape(inside)}(.*\.)?({'|'.join(map(re.escape, names))})", *map(re.escape, whole + outside)]
    return "|".join(patterns)


def vision_pattern(model: Any) -> str:
    """Matches the linear layers of the vision tower and its projector, which is what `lora.vision` adds."""
    layers = (own for path, tower in vision_towers(model).items() for own in tower.named_modules(prefix=path))
    paths = [re.escape(path) for path, layer in layers if isinstance(layer, nn.Linear)]
    if not paths:
        raise InputError(f"lora.vision: a {model.config.model_type} model has no vision tower; remove it")
    return "|".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", path) for path in paths))


def adaptable_layers(model: Any) -> dict[str, nn.Module]:
    layers = text_modules(model).items()
    return {path: layer for path, layer in layers if isinstance(layer, nn.Linear | Conv1D | nn.Embedding)}


def ends_in(path: str, target: str) -> bool:
    return f".{path}".endswith(f".{target}")


def _projections(model: Any) -> list[str]:
    """The linear layers but the head. A family's own subclass, such as a grouped one, computes something else."""
    head = model.get_output_embeddings()

    def is_linear(layer: nn.Module) -> bool:
        kind = type(layer)
        return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ in ("Linear4bit", "Linear8bitLt")

    return [path for path, layer in adaptable_layers(model).items() if is_linear(layer) and layer is not head]


def short_names(model: Any, paths: Collection[str]) -> list[str]:
    """Names for exactly these layers. Each has two parts or more, as PEFT takes a bare `up_proj` for the experts."""

    def endings(path: str) -> list[str]:
        parts = path.split(".")
        return [".".join(parts[-count:]) for count in range(2, len(parts) + 1)]

    chosen = set(paths)
    taken = {ending for path in text_modules(model) if path not in chosen for ending in endings(path)}
    return list(dict.fromkeys(next((end for end in endings(path) if end not in taken), path) for path in paths))
