"""The checks that every plugin must pass, on its tiny model, against stock transformers."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from areno.engine.packing import packing_leak
from areno.engine.patching import patch
from areno.engine.plan import class_name
from areno.engine.plugin import Plugin
from areno.engine.registry import auto_class, plugin_for, plugins
from areno.models.adapters import add_lora
from areno.models.tiny_wrappers import WRAPPERS

TOLERANCE = 2e-4
"""Of the relative error, in float32."""
LENGTHS = (1, 2, 5, 70)


def check_plugin(model_type: str) -> None:
    """Raises an AssertionError that says what differs, unless the installed plugin for this type passes every check.

    Example:
        def test_conformance():
            areno.check_plugin("ministral")
    """
    for check in CHECKS:
        check(model_type)


def families() -> list[str]:
    """The model types that have a plugin, and the wrappers around them, if the installed transformers knows them."""
    wrapped = [model_type for model_type, (text, _) in WRAPPERS.items() if text in plugins()]
    return sorted({model_type for model_type in [*plugins(), *wrapped] if model_type in CONFIG_MAPPING})


def tiny_config(model_type: str, **changes: Any) -> Any:
    """In a wrapper, `changes` are the language model's. One that has no class of its own comes in its wrapper."""
    if CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        model_type = next((wrapper for wrapper, (text, _) in WRAPPERS.items() if text == model_type), model_type)
    if model_type in plugins():
        settings = {**plugins()[model_type].tiny, **changes}
    else:
        text, rest = WRAPPERS[model_type]
        settings = {"text_config": {"model_type": text, **plugins()[text].tiny, **changes}, **rest}
    return AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def tiny_model(model_type: str, *, lora: bool = False, **config: Any) -> Any:
    """The plugin's tiny model in training mode, with its parameters redrawn.

    Fresh weights hide faults: norm weights are all 1, biases and LoRA's B all 0, and attention is almost uniform.
    """
    settings = tiny_config(model_type, **config)
    plugin = _plugin(settings)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(settings).from_config(settings, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter += 0.3 * torch.randn_like(parameter)
        if plugin.redraw is not None:
            plugin.redraw(model)
        if lora:
            model = add_lora(model, rank=4, alpha=6, experts=bool(plugin.expert_targets))
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    parameter.normal_(std=0.2)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").train()


def loss_and_gradients(model: Any, *calls: dict[str, Any]) -> dict[str, Tensor]:
    """Summed over the calls."""
    model.zero_grad()
    loss = torch.stack([model(**inputs).loss for inputs in calls]).sum()
    loss.backward()
    return {"loss": loss.detach()} | _gradients(model)


def assert_same(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float = TOLERANCE) -> None:
    floor = 1e-3 * max(float(x.norm()) for x in expected.values())  # some gradients are zero but for rounding
    for name in sorted(expected.keys() | actual.keys()):
        missing = torch.zeros_like(expected.get(name, actual.get(name)))  # type: ignore[arg-type]
        ours, truth = actual.get(name, missing), expected.get(name, missing)
        error = float((ours - truth).norm()) / max(float(truth.norm()), floor)
        if not error <= tolerance:
            raise AssertionError(f"{name} is {error:.2e} off stock transformers'")


def every_role_is_fused(model_type: str) -> None:
    model = tiny_model(model_type)
    report = patch(model)
    _require(not report.skipped, f"some modules were skipped:\n{report}")
    played = {class_name(model.get_submodule(path)) for path in report.patched}
    _require(len(played) > 2, f"no module of the tiny model has a class that the plugin names:\n{report}")


def all_weights_train_as_in_stock(model_type: str, lora: bool = False) -> None:
    """On whole rows, and on rows with padding and an untrained prompt."""
    model = tiny_model(model_type, lora=lora)
    ids = _tokens(model, 2, 41)
    mask = torch.ones_like(ids)
    mask[0, 30:] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :7] = -100
    calls = [{"input_ids": ids, "labels": ids}, {"input_ids": ids, "attention_mask": mask, "labels": labels}]
    expected = loss_and_gradients(model, *calls)
    patch(model)
    assert_same(loss_and_gradients(model, *calls), expected)


def lora_trains_as_in_stock(model_type: str) -> None:
    all_weights_train_as_in_stock(model_type, lora=True)


def packed_equals_unpacked(model_type: str) -> None:
    """Where it does not, the start-up probe must say so, and padded rows must equal unpacked ones."""
    model = tiny_model(model_type)
    documents = _tokens(model, 1, sum(LENGTHS)).split(LENGTHS, 1)
    ids = torch.cat(documents, 1)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None].to(ids.device)
    model.eval()
    alone = torch.cat([model(input_ids=document, use_cache=False).logits for document in documents], 1)
    expected = _logits_and_gradients(model, alone)
    patch(model)
    if leak := packing_leak(model):
        _require(_plugin(model.config).needs_masks, f"packing is turned off, though every layer is fused: {leak}")
        real = torch.arange(max(LENGTHS), device=ids.device) < ids.new_tensor(LENGTHS)[:, None]
        padded = torch.zeros_like(real, dtype=ids.dtype).masked_scatter(real, ids)
        logits = model(input_ids=padded, attention_mask=real.long(), use_cache=False).logits[real][None]
    else:
        logits = model(input_ids=ids, position_ids=positions).logits
    assert_same(_logits_and_gradients(model, logits), expected)


def generation_is_unchanged(model_type: str) -> None:
    model = tiny_model(model_type, lora=True).eval()
    ids = _tokens(model, 2, 9)
    options = {"attention_mask": torch.ones_like(ids), "min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    expected = model.generate(input_ids=ids, **options)
    patch(model)
    _require(torch.equal(model.generate(input_ids=ids, **options), expected), "generate gives other tokens")


def undo_restores_and_others_are_untouched(model_type: str) -> None:
    model, other = tiny_model(model_type), tiny_model(model_type)
    ids, state = _tokens(model, 1, 9), copy.deepcopy(model.state_dict())
    expected = other(input_ids=ids).logits
    report = patch(model)
    _require(torch.equal(other(input_ids=ids).logits, expected), "patching one model changed another")
    _require(list(model.state_dict()) == list(state), "the patch changed the names in the state dict")
    report.undo()
    _require(not any("forward" in vars(module) for module in model.modules()), "undo left a forward behind")
    _require(all(torch.equal(x, state[name]) for name, x in model.state_dict().items()), "a weight changed")
    _require(torch.equal(model(input_ids=ids).logits, expected), "undo did not restore the logits")


CHECKS: list[Callable[[str], None]] = [
    every_role_is_fused,
    all_weights_train_as_in_stock,
    lora_trains_as_in_stock,
    packed_equals_unpacked,
    generation_is_unchanged,
    undo_restores_and_others_are_untouched,
]


def _plugin(config: Any) -> Plugin:
    plugin = plugin_for(config)
    assert plugin is not None
    return plugin


def _tokens(model: Any, *shape: int) -> Tensor:
    ids = torch.randint(3, model.config.get_text_config().vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def _logits_and_gradients(model: Any, logits: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    (logits * torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)).sum().backward()
    return {"logits": logits.detach()} | _gradients(model)


def _gradients(model: Any) -> dict[str, Tensor]:
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)
