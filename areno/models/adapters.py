"""LoRA through PEFT, on the layers that the plugin names."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import peft
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from areno import compat
from areno.engine.registry import plugin_for, unwrapped
from areno.errors import InputError
from areno.layers.role import role_of

log = logging.getLogger(__name__)


def add_lora(
    model: Any,
    *,
    rank: int = 16,
    alpha: float = 32,
    dropout: float = 0.0,
    targets: str | Sequence[str] = "auto",
    dora: bool = False,
    rslora: bool = False,
    experts: bool = False,
    **peft_options: Any,
) -> PeftModel:
    """Freezes the model and adapts `targets`, each the end of a layer's path. A model on the meta device will do."""
    plugin = plugin_for(model.config)
    names = automatic_targets(model) if targets == "auto" else _checked_targets(model, targets)
    if experts:
        if plugin is None or not plugin.expert_targets:
            raise InputError(f"lora.experts: areno knows of no experts in a {model.config.model_type} model; remove it")
        peft_options["target_parameters"] = list(plugin.expert_targets)
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=names,
        use_dora=dora, use_rslora=rslora, fan_in_fan_out=transposed, **peft_options,
    )  # fmt: skip
    if refusal := why_peft_refuses(model, names):
        log.info("%s", refusal)
    with _targets_as_written(model, names):
        adapted = get_peft_model(model, config)
    _check_adapted(adapted, names)
    return adapted


def load_adapter(model: Any, path: str | Path, trainable: bool = False) -> PeftModel:
    """`PeftModel.from_pretrained`, also for the adapters of `add_lora` that PEFT would refuse or misread."""
    with _targets_as_written(model, LoraConfig.from_pretrained(str(path)).target_modules or ()):
        return PeftModel.from_pretrained(model, str(path), is_trainable=trainable)


def why_peft_refuses(model: Any, targets: Sequence[str]) -> str | None:
    """What to tell the user of an adapter that plain PEFT will not load, or None."""
    model_type = model.config.model_type
    if misread := _misread_targets(model, targets):
        return (
            f"PEFT 0.21 misreads an adapter on {misread[0]}: load it with PEFT 0.22 or areno.load, or export it merged"
        )
    if model_type in ("mamba2", "falcon_h1", "nemotron_h") and any(_ends_in(name, "out_proj") for name in targets):
        return f"PEFT refuses an adapter on out_proj in {model_type}: load it with areno.load, or export it merged"
    return None


def check_adapters(model: nn.Module) -> None:
    """After the first backward pass: raises if an adapter that a fused layer or a mixer must apply has no gradient."""
    for path, module in model.named_modules():
        role = role_of(module)
        is_mixer = isinstance(getattr(module, "conv1d", None), nn.Module)
        if role.may_idle if role else not is_mixer:
            continue
        for name, child in module.named_children():
            matrices = child.lora_B.parameters() if isinstance(child, LoraLayer) else ()
            if any(matrix.requires_grad and matrix.grad is None for matrix in matrices):
                if role is None:
                    raise InputError(
                        f"the adapter on {path}.{name} would never train, as mamba_ssm's fused path skips it. "
                        f"Leave {name} out of lora.targets, or fuse the mixer with engine.patch=true"
                    )
                raise RuntimeError(
                    f"the adapter on {path}.{name} got no gradient from the fused {role.name}. "
                    "This is a fault in areno; engine.patch=false avoids it"
                )


def automatic_targets(model: Any) -> list[str]:
    head, plugin = model.get_output_embeddings(), plugin_for(model.config)
    paths = [
        path for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    ]
    if plugin is None:
        return sorted({path.rpartition(".")[2] for path in paths})
    return [target for target in plugin.lora_targets if any(_ends_in(path, target) for path in paths)]


def _checked_targets(model: Any, targets: Sequence[str]) -> list[str]:
    """PEFT passes over a name that matches nothing, so a misspelt layer would silently stay frozen."""
    paths = [path for path, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D | nn.Embedding)]
    known = sorted({path.rpartition(".")[2] for path in paths})
    for target in targets:
        if not any(_ends_in(path, target) for path in paths):
            guess = "".join(f" Did you mean {name}?" for name in get_close_matches(target, known, 1))
            raise InputError(f"lora.targets: the model has no layer {target!r}.{guess} It has {', '.join(known)}")
    return list(targets)


def _check_adapted(model: nn.Module, targets: Sequence[str]) -> None:
    """PEFT rewrites the targets of some families, and may take a name to mean another layer."""
    paths = [path for path, layer in model.named_modules() if isinstance(layer, LoraLayer)]
    if missed := [target for target in targets if not any(_ends_in(path, target) for path in paths)]:
        raise InputError(
            f"lora.targets: PEFT {peft.__version__} put no adapter on {', '.join(missed)}. "
            "Upgrade it, or name other targets"
        )


def _ends_in(path: str, target: str) -> bool:
    return f".{path}".endswith(f".{target}")


def _misread_targets(model: Any, targets: Sequence[str]) -> list[str]:
    if not compat.peft_misreads_mlps(unwrapped(model).config.model_type):
        return []
    return sorted(target for target in targets if target.endswith((".gate_proj", ".up_proj", ".down_proj")))


@contextmanager
def _targets_as_written(model: Any, targets: Sequence[str]) -> Iterator[None]:
    """Hides the model type, by which PEFT rewrites targets, and refuses the `out_proj` that our Mamba mixer adapts."""
    config = unwrapped(model).config
    has_out_proj = plugin_for(config) is not None and any(_ends_in(target, "out_proj") for target in targets)
    model_type = config.model_type
    if has_out_proj or _misread_targets(model, targets):
        config.model_type = f"areno-{model_type}"
    try:
        yield
    finally:
        config.model_type = model_type
