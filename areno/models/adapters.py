"""LoRA through PEFT, on the layers that the plugin names."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from areno import compat
from areno.engine.registry import plugin_for, unwrapped
from areno.engine.wrappers import is_wrapper, published_name
from areno.errors import InputError
from areno.layers.four_bit_experts import adapting_four_bit_experts
from areno.layers.role import role_of
from areno.models.targets import adaptable_layers, ends_in, peft_targets, short_names, target_names, vision_pattern

log = logging.getLogger(__name__)

ADAPTER_WEIGHTS = "adapter_model.safetensors"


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
    vision: bool = False,
    **peft_options: Any,
) -> PeftModel:
    """Freezes the model and adapts `targets`, as `lora.targets` gives them. A model on the meta device will do."""
    plugin = plugin_for(model.config)
    names = target_names(model, targets)
    if experts:
        if plugin is None or not plugin.expert_targets:
            raise InputError(f"lora.experts: areno knows of no experts in a {model.config.model_type} model; remove it")
        peft_options["target_parameters"] = list(plugin.expert_targets)
    modules = peft_targets(model, names)
    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(
        task_type=task_of(model), r=rank, lora_alpha=alpha, lora_dropout=dropout,
        target_modules=f"{modules}|{vision_pattern(model)}" if vision else modules,
        use_dora=dora, use_rslora=rslora, fan_in_fan_out=transposed, **peft_options,
    )  # fmt: skip
    if refusal := why_peft_refuses(model, names):
        log.warning("%s", refusal)
    with _targets_as_written(model, names), adapting_four_bit_experts(model):
        adapted = get_peft_model(model, config)
    _check_adapted(adapted, names)
    _check_directions(adapted)
    return adapted


def task_of(model: Any) -> str | None:
    """Given no task, PEFT records the model's class. Its auto classes would load some wrappers without their towers."""
    return None if is_wrapper(model.config) else "CAUSAL_LM"


def load_adapter(model: Any, path: str | Path, trainable: bool = False) -> PeftModel:
    """`PeftModel.from_pretrained`, also for an adapter that PEFT would refuse, misread or silently pass over."""
    with TemporaryDirectory() as scratch:
        config = copy_adapter(model, Path(path), Path(scratch))
        with _targets_as_written(model, config.target_modules or ()), adapting_four_bit_experts(model):
            return load_strictly(model, Path(scratch), trainable)


def load_strictly(model: Any, folder: Path, trainable: bool = False) -> PeftModel:
    """Plain PEFT, except that a missing or unused tensor is an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found missing adapter keys")
        try:
            adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=trainable, torch_device="cpu")
        except RuntimeError as error:
            if mismatch := re.search("size mismatch.*", str(error)):
                raise ValueError(f"it was made for a model of another size or vocabulary: {mismatch[0]}") from error
            raise
    report = adapted.load_adapter(str(folder), "default", is_trainable=trainable, torch_device="cpu")  # only this tells
    for names, fault in ((report.unexpected_keys, "has no place for"), (report.missing_keys, "finds no value for")):
        if names:
            raise ValueError(
                f"{type(model).__name__} {fault} {len(names)} of the adapter's tensors, such as {min(names)}"
            )
    return adapted


def copy_adapter(model: Any, source: Path, to: Path, **changes: Any) -> Any:
    """Copies an adapter under the names of `model`, and gives its config, with the `changes`.

    One that was trained on a wrapper's language model alone, as areno 0.1.0 did for Qwen3.5, has other names.
    """
    config, tensors = PeftConfig.from_pretrained(str(source)), load_file(source / ADAPTER_WEIGHTS)
    renamed = {published_name(model, name): tensor for name, tensor in tensors.items()}
    if renamed.keys() != tensors.keys():
        adapted = [path for path in adaptable_layers(model) if any(f".{path}.lora_" in name for name in renamed)]
        config.target_modules, config.task_type = peft_targets(model, short_names(model, adapted)), task_of(model)
        config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
        if isinstance(tokens := config.trainable_token_indices, dict):
            config.trainable_token_indices = {published_name(model, path): ids for path, ids in tokens.items()}
    for key, value in changes.items():
        setattr(config, key, value)
    config.save_pretrained(str(to))
    save_file(renamed, to / ADAPTER_WEIGHTS, {"format": "pt"})
    return config


def why_peft_refuses(model: Any, targets: Sequence[str]) -> str | None:
    """What to tell the user of an adapter that plain PEFT will not load, or None."""
    model_type = model.config.model_type
    if misread := _misread_targets(model, targets):
        return (
            f"PEFT 0.21 misreads an adapter on {misread[0]}: load it with PEFT 0.22 or areno.load, or export it merged"
        )
    if model_type in ("mamba2", "falcon_h1", "nemotron_h") and any(ends_in(name, "out_proj") for name in targets):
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


def _check_adapted(model: nn.Module, targets: Sequence[str]) -> None:
    """PEFT rewrites the targets of some families, and may take a name to mean another layer."""
    paths = [path for path, layer in model.named_modules() if isinstance(layer, LoraLayer)]
    if missed := [target for target in targets if not any(ends_in(path, target) for path in paths)]:
        raise InputError(
            f"lora.targets: PEFT {peft.__version__} put no adapter on {', '.join(missed)}. "
            "Upgrade it, or name other targets"
        )


def _check_directions(model: nn.Module) -> None:
    """DoRA divides each row by its length, which it starts its magnitudes at."""
    for path, magnitude in model.named_parameters():
        if "lora_magnitude" in path and not magnitude.is_meta and not magnitude.all():
            layer = path.removeprefix("base_model.model.").partition(".lora_magnitude")[0]
            raise InputError(
                f"lora.dora: {layer} has a row of zeros, which has no direction and would make the output NaN. "
                "Leave it out of lora.targets, or turn DoRA off"
            )


def _misread_targets(model: Any, targets: Sequence[str]) -> list[str]:
    if not compat.peft_misreads_mlps(unwrapped(model).config.model_type):
        return []
    return sorted(target for target in targets if target.endswith((".gate_proj", ".up_proj", ".down_proj")))


@contextmanager
def _targets_as_written(model: Any, targets: Sequence[str]) -> Iterator[None]:
    """Hides the model type, by which PEFT rewrites targets, and refuses the `out_proj` that our Mamba mixer adapts."""
    config = unwrapped(model).config
    has_out_proj = plugin_for(config) is not None and any(ends_in(target, "out_proj") for target in targets)
    model_type = config.model_type
    if has_out_proj or _misread_targets(model, targets):
        config.model_type = f"areno-{model_type}"
    try:
        yield
    finally:
        config.model_type = model_type
