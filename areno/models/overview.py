"""What `areno inspect` prints."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from areno.engine.patching import Patch
from areno.engine.plan import make_plan
from areno.engine.registry import plugin_for
from areno.engine.wrappers import text_modules, towers
from areno.models.folder.quantized import format_of
from areno.models.quantize import is_dequantized
from areno.models.targets import automatic_targets
from areno.recipe import load_recipe


def overview(model: Any, name: str) -> str:
    """The path that a run with the default recipe takes. `model` needs no weights."""
    plan, stored = make_plan(model), format_of(model.config, name)
    lines = [f"{type(model).__name__} ({model.config.model_type}), {model.num_parameters():,} parameters"]
    for path, tower in towers(model).items():
        lines.append(f"{path} stays frozen and on the CPU: {sum(w.numel() for w in tower.parameters()):,} parameters")
    if stored:
        stays = not is_dequantized(load_recipe({"model": name, "data": "none"}), model.config)
        lines.append(f"its {stored.name} weights {'stay as they are under LoRA' if stays else 'are dequantized'}")
    fused = Patch(model, plan)
    lines += ["", str(fused)]
    if plan.roles:
        others = Counter(_others(model, {*plan.roles, *plan.skipped}))
        lines += [f"stock    {count:4} x {name}: the plugin has no role for it" for name, count in others.items()]
    plugin = plugin_for(model.config)
    is_sealed = plugin is not None and not plugin.needs_masks and not plan.skipped
    lines += [
        "",
        f"lora.targets: auto is {', '.join(automatic_targets(model))}",
        f"rows: {'packed' if is_sealed else 'packed only if no stock layer leaks from one document into the next'}",
        f"CUDA graphs: {'yes, on a GPU' if fused.capturable else 'no'}",
    ]
    if plan.roles:
        lines.append("Once the weights are loaded, the packing and each role are also tested before they are trusted.")
    return "\n".join(lines)


def _others(model: nn.Module, planned: set[str]) -> Iterator[str]:
    """The class of each module that has weights of its own, and that no role stands in for."""
    for path, module in text_modules(model).items():
        run_by_parent = path.rpartition(".")[0] in planned and isinstance(module, nn.Linear | nn.Conv1d)
        if path not in planned and not run_by_parent and next(module.parameters(recurse=False), None) is not None:
            yield type(module).__name__
