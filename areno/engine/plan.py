"""Which module would play which role. Reads no weights, so a model on the meta device will do."""

from dataclasses import dataclass, field
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn

from areno.engine.registry import plugin_for, unwrapped
from areno.engine.wrappers import language_model, text_modules
from areno.layers.backbone import Backbone, WrappedBackbone
from areno.layers.experts import Experts
from areno.layers.role import Role, has_foreign_forward


@dataclass
class Plan:
    """Both are keyed by the module's path in the model as it was given."""

    roles: dict[str, Role] = field(default_factory=dict)
    """Children come before their parents."""
    skipped: dict[str, str] = field(default_factory=dict)


def make_plan(model: nn.Module) -> Plan:
    root, plan = unwrapped(model), Plan()
    plugin = plugin_for(root.config)
    if plugin is None:
        plan.skipped[""] = f"there is no plugin for {root.config.model_type}, so it runs as in stock transformers"
        return plan
    has_head = root.get_output_embeddings() is not None
    backbone = root.get_submodule(plugin.head.backbone) if has_head else root.base_model
    text = language_model(root)
    stack, reached = backbone if text is root else text, set(text_modules(root).values())
    for path, module in _children_first(model):
        role = plugin.roles.get(class_name(module))
        if module not in reached:
            continue
        if module is stack and role is None:
            role = Backbone(plugin.needs_masks)
        elif module is backbone and role is None:
            role = WrappedBackbone()
        elif module is root and has_head:
            role = plugin.head
        elif isinstance(module, ParamWrapper) and role is None:  # how PEFT adapts experts
            role = next((known for known in plugin.roles.values() if isinstance(known, Experts)), None)
        if role is None:
            continue
        if objection := _objection(module, role):
            plan.skipped[path] = objection
        else:
            plan.roles[path] = role
    return plan


def class_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")  # sharding makes a subclass


def _objection(module: Any, role: Role) -> str | None:
    if has_foreign_forward(module):
        return "something else has replaced its forward, such as accelerate's offloading"
    try:
        return role.objection(module)
    except AttributeError as error:
        return f"it is not built as the plugin expects: {error}"


def _children_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return sorted(model.named_modules(), key=lambda item: item[0].count(".") + bool(item[0]), reverse=True)
