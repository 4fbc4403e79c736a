"""Applies a plan to one model. Only instances change: no class, no global and no parameter's name."""

from collections import Counter
from dataclasses import replace
from functools import partial, wraps
from types import MethodType
from typing import Any

from torch import nn

from areno import compat
from areno.engine.plan import Plan, class_name, make_plan
from areno.engine.probe import mismatch, quietly, record_calls, tolerance_for
from areno.engine.registry import plugin_for, unwrapped
from areno.engine.wrappers import language_model, towers
from areno.layers.attention.roles import Attention
from areno.layers.backbone import Backbone
from areno.layers.role import Role, has_cache, role_of


class Patch:
    """What `patch` did to a model. Printing it gives a short table."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.patched: dict[str, str] = {path: role.name for path, role in plan.roles.items()}
        """The role of each fused module, by its path."""
        self.skipped: dict[str, str] = plan.skipped
        """Why each of the others that had a role was left as it is, by its path."""
        plugin = plugin_for(unwrapped(model).config)
        each = all(role.capturable(model.get_submodule(path)) for path, role in plan.roles.items())
        self.capturable: bool = plugin is not None and plugin.capturable and each and not plan.skipped
        """Whether a training step can be captured in a CUDA graph."""
        self._modules = [model.get_submodule(path) for path in plan.roles]
        self._caveats = [(role.name, role.caveat(model.get_submodule(path))) for path, role in plan.roles.items()]

    def undo(self) -> None:
        """Gives every module its own forward back."""
        for module in self._modules:
            if role_of(module) is not None:
                del module.forward
        self.patched, self._modules, self._caveats, self.capturable = {}, [], [], False

    def __str__(self) -> str:
        lines = [f"fused    {count:4} x {role}" for role, count in Counter(self.patched.values()).items()]
        lines += [f"slow     {count:4} x {role}: {why}" for (role, why), count in Counter(self._caveats).items() if why]
        for reason, count in Counter(self.skipped.values()).items():
            first = next(path for path in self.skipped if self.skipped[path] == reason) or "the model"
            lines.append(f"skipped  {count:4} x {first}{' and its like' if count > 1 else ''}: {reason}")
        return "\n".join(lines) or "nothing is fused"


def patch(model: nn.Module) -> Patch:
    """Makes a transformers or PEFT model train on fused kernels, in place, before or after LoRA is added.

    One module of each kind first runs beside its original. A kind that disagrees is left as it is, with the reason.

    Example:
        fused = areno.patch(model)
        print(fused)  # what is fused, and what is not and why
        transformers.Trainer(model=model, ...).train()
        fused.undo()
    """
    return patch_model(model, moves_weights=True)


def patch_model(model: nn.Module, *, moves_weights: bool) -> Patch:
    """`patch`. A model that will be sharded must not have its weights moved: that would read them all into memory."""
    root, plan = unwrapped(model), make_plan(model)
    modules = {path: model.get_submodule(path) for path in plan.roles}
    Patch(model, plan).undo()  # of an earlier call
    compat.keep_four_bit_trainable(model)  # the probe is an evaluation
    if plan.roles and not any(parameter.is_meta for parameter in model.parameters()):
        try:
            with quietly(root):
                _probe_and_install(root, modules, plan, moves_weights)
        except BaseException:
            Patch(model, plan).undo()
            raise
    else:
        for path, role in plan.roles.items():
            _install(modules[path], role)
    return Patch(model, plan)


def _probe_and_install(root: nn.Module, modules: dict[str, nn.Module], plan: Plan, moves_weights: bool) -> None:
    """Children go first, so each role is tested on top of those below it. The plan is corrected on the way."""
    calls, tolerance = record_calls(root, list(modules.values())), tolerance_for(root)
    idle = {weight for tower in towers(root).values() for weight in tower.parameters()}
    verdicts: dict[tuple[type, Role], str | None] = {}
    for path, role in list(plan.roles.items()):
        module = modules[path]
        if isinstance(role, Backbone) and _leaves_attention_to_transformers(root):
            role = replace(role, needs_masks=True)
        kind = (type(module), role)
        if kind not in verdicts and module in calls:
            verdicts[kind] = mismatch(module, role, calls[module], tolerance, idle)
        if reason := verdicts.get(kind):
            del plan.roles[path]
            plan.skipped[path] = reason
        else:
            if moves_weights:
                role.prepare(module)
            _install(module, role)


def _leaves_attention_to_transformers(root: Any) -> bool:
    plugin = plugin_for(root.config)
    assert plugin is not None
    modules = language_model(root).modules()
    attention = [module for module in modules if isinstance(plugin.roles.get(class_name(module)), Attention)]
    return any(role_of(module) is None for module in attention)


def _install(module: nn.Module, role: Role) -> None:
    checkpoints = compat.checkpoints_in_forward(module)

    # A bound method with the original's signature, which trainers inspect, and which survives a deep copy.
    @wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if checkpoints and not has_cache(kwargs):
            return compat.through_checkpoint(self, partial(role.forward, self, **kwargs), *args)
        return role.forward(self, *args, **kwargs)

    forward.role = role  # type: ignore[attr-defined]
    module.forward = MethodType(forward, module)
