"""The plugins that ship with areno, and those that other packages add through the `areno.plugins` entry points."""

import logging
import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import transformers

from areno.engine.plugin import Plugin
from areno.engine.wrappers import is_wrapper

log = logging.getLogger(__name__)

# A wrapper applies the head itself. Where its language model scales or caps the logits, it may or may not do the same.
_SAME_LOGITS = ("gemma4", "gemma4_unified", "muse_glimmer")
_PLAIN_LOGITS = ("gemma3",)


@cache
def plugins() -> dict[str, Plugin]:
    """By model type. Another package's plugin takes the place of ours for the same type."""
    bundled = import_module("areno.plugins")
    found = [import_module(f"areno.plugins.{file.name}").PLUGIN for file in pkgutil.iter_modules(bundled.__path__)]
    for entry in entry_points(group="areno.plugins"):
        try:
            plugin = entry.load()
            if not isinstance(plugin, Plugin):
                raise TypeError(f"expected an areno.Plugin, got {type(plugin).__name__}")
        except Exception as error:  # someone else's broken package must not stop every run
            log.warning("the plugin %s (%s) is left out: %s", entry.name, entry.value, error)
        else:
            found.append(plugin)
    return {model_type: plugin for plugin in found for model_type in plugin.model_types}


def plugin_for(config: Any) -> Plugin | None:
    """A wrapper that has no plugin of its own takes its language model's."""
    own, inner = (plugins().get(known.model_type) for known in (config, config.get_text_config()))
    if own or inner is None:
        return own
    if config.model_type in _SAME_LOGITS or not (inner.head.scale or inner.head.softcap):
        return inner
    if config.model_type in _PLAIN_LOGITS:
        return replace(inner, head=replace(inner.head, scale=None, softcap=None))
    return None  # in 16 bits, the probe would not notice a wrong guess at a soft cap


def auto_class(config: Any) -> Any:
    """The class whose `from_pretrained` and `from_config` build this model as it is published, towers included."""
    if is_wrapper(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    plugin = plugin_for(config)
    return getattr(transformers, plugin.auto_class if plugin else "AutoModelForCausalLM")


def unwrapped(model: Any) -> Any:
    """The transformers model inside PEFT's, torch.compile's or DDP's wrapper."""
    for module in getattr(model, "modules", tuple)():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise TypeError(f"model: expected a transformers or PEFT model, got {type(model).__name__}")
