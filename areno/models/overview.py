"""What `areno inspect` prints."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from areno.engine.patching import Patch
from areno.engine.plan import make_plan
from areno.models.targets import automatic_targets


def overview(model: Any) -> str:
    plan = make_plan(model)
    lines = [f"{type(model).__name__} ({model.config.model_type}), {model.num_parameters():,} parameters", ""]
    lines.append(str(Patch(model, plan)))
    if plan.roles:
        others = Counter(_others(model, {*plan.roles, *plan.skipped}))
        lines += [f"stock    {count:4} x {name}: the plugin has no role for it" for name, count in others.items()]
    lines += ["", f"lora.targets: auto is {', '.join(automatic_targets(model))}"]
    if plan.roles:
        lines.append("Once the weights are loaded, each role is also run beside the original before it is trusted.")
    return "\n".join(lines)


def _others(model: nn.Module, planned: set[str]) -> Iterator[str]:
    """The class of each module that has weights of its own, and that no role stands in for."""
    for path, module in model.named_modules():
        run_by_parent = path.rpartition(".")[0] in planned and isinstance(module, nn.Linear | nn.Conv1d)
        if path not in planned and not run_by_parent and next(module.parameters(recurse=False), None) is not None:
            yield type(module).__name__
