"""Models that are published with towers for images or sound: where the language model is, and what else they hold.

Such a wrapper has the head, and a `model` that holds the towers beside the language model:

    Qwen3_5ForConditionalGeneration
        model
            visual              a tower
            language_model
        lm_head
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def is_wrapper(config: Any) -> bool:
    return config.get_text_config() is not config


def language_model(root: Any) -> Any:
    """The module that holds the embeddings and the layers. A model of text alone is its own."""
    return root.get_decoder() if is_wrapper(root.config) else root


def path_of(root: nn.Module, module: nn.Module) -> str:
    return next(path for path, found in root.named_modules() if found is module)


def towers(root: Any) -> dict[str, nn.Module]:
    """By path, the largest parts that text never reaches: encoders, and their projections into the language model."""
    text, head = language_model(root), root.get_output_embeddings()

    def below(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            if not {text, head} & set(child.modules()):
                yield prefix + name, child
            elif child is not text and child is not head:
                yield from below(child, f"{prefix}{name}.")

    return {} if text is root else dict(below(root, ""))


def vision_towers(root: Any) -> dict[str, nn.Module]:
    """Those of the towers that an image goes through, whether or not they are set aside."""
    return {path: tower for path, tower in (towers_aside(root) or towers(root)).items() if "audio" not in path}


def text_modules(root: Any) -> dict[str, nn.Module]:
    """`named_modules` without the towers, which reuse both the classes and the names of the language model."""
    others = {module for tower in towers(root).values() for module in tower.modules()}
    return {path: module for path, module in root.named_modules() if module not in others}


def published_name(root: Any, name: str) -> str:
    """A tensor's name in a wrapper, from the one that it has in the language model's own class. Any other stays."""
    text = language_model(root)
    peft = "base_model.model." if name.startswith("base_model.model.") else ""
    first, _, rest = name.removeprefix(peft).partition(".")
    if text is root or first not in ("model", "lm_head"):
        return name
    if text.get_output_embeddings() is not None:  # Llama 4 holds that whole class
        return f"{peft}{path_of(root, text)}.{name.removeprefix(peft)}"
    is_moved = first == "model" and not hasattr(root.model, rest.partition(".")[0])
    return f"{peft}{path_of(root, text)}.{rest}" if is_moved else name


def set_towers_aside(root: Any) -> None:
    """Freezes the towers, moves them to the CPU, and makes them plain attributes instead of submodules.

    They can still be called. But `parameters`, `device`, `state_dict`, DDP and FSDP all see the language model alone.
    """
    for path, tower in towers(root).items():
        parent, name = _holder(root, path)
        delattr(parent, name)
        on_host = tower if any(weight.is_meta for weight in tower.parameters()) else tower.cpu()
        vars(parent)[name] = on_host.requires_grad_(False).eval()
        vars(root).setdefault("towers_aside", {})[path] = tower


def towers_aside(root: Any) -> dict[str, nn.Module]:
    """What `set_towers_aside` took, by path."""
    return vars(root).get("towers_aside", {})


@contextmanager
def with_towers(root: Any) -> Iterator[None]:
    """The towers that were set aside are submodules again, as saving needs."""
    for path, tower in (aside := vars(root).pop("towers_aside", {})).items():
        setattr(*_holder(root, path), tower)
    try:
        yield
    finally:
        if aside:
            set_towers_aside(root)


def _holder(root: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return root.get_submodule(parent), name
