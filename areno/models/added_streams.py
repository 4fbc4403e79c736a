"""`model.hyper_connections`: turns a model's residual into streams, and saves and loads their mixing parameters."""

import inspect
import logging
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from areno.engine.probe import TOKENS, Call, precision, quietly, record_calls, some_tokens
from areno.engine.registry import unwrapped
from areno.errors import InputError
from areno.layers.streams.added import Branch, Site, StreamedLayer, run, with_streams
from areno.layers.streams.hyper_connection import starts_block
from areno.ops.mhc import STREAM_COUNTS

log = logging.getLogger(__name__)

FILE = "hyper_connections.safetensors"
_PARAMETER = re.compile(r"\d+\.(attn|ffn|layer)_hc\.(fn|base|scale)$")
"""Matches the end of a mixing parameter's name, which is the same under any wrapper."""

LAYOUTS: list[tuple[Branch, Branch]] = [
    (("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp")),  # Llama and most others
    (
        ("input_layernorm", "self_attn", "post_attention_layernorm"),  # Gemma
        ("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
    ),
    (("self_attn", "post_attention_layernorm"), ("mlp", "post_feedforward_layernorm")),  # OLMo 2
    (
        ("input_layernorm", "self_attn", "resid_attn_dropout"),  # Phi-3
        ("post_attention_layernorm", "mlp", "resid_mlp_dropout"),
    ),
    (("ln_1", "attn"), ("ln_2", "mlp")),  # GPT-2
]


def add_streams(model: Any, streams: int) -> None:
    """Gives the model `streams` residual streams and trainable mixing parameters, in place, and leaves its function.

    Call it after LoRA is added, since PEFT freezes what it finds, and before `patch`.
    """
    root = unwrapped(model)
    layers = _layers(root)
    if streams not in STREAM_COUNTS:
        raise InputError(f"model.hyper_connections.streams: expected 2, 4 or 8, got {streams}")
    if has_streams(model) or hasattr(layers[0], "attn_hc"):
        raise InputError(
            f"model.hyper_connections: this {root.config.model_type} model has them already; remove the key"
        )
    if any("forward" in vars(layer) for layer in layers):
        raise InputError("model.hyper_connections: streams must be added before the model is patched or offloaded")

    width, device = root.config.get_text_config().hidden_size, root.get_input_embeddings().weight.device
    before = _logits(root)
    sites = 0
    for index, (layer, branches) in enumerate(zip(layers, _branches(root, layers), strict=True)):
        layer.streams, layer.branches, layer.arguments = streams, branches, _arguments(layer)
        layer.is_first, layer.is_last = index == 0, index == len(layers) - 1
        layer.starts_block = starts_block(index, len(layers))
        layer.__class__ = with_streams(layer.__class__)
        for name in ("attn_hc", "ffn_hc") if branches else ("layer_hc",):
            layer.add_module(name, Site(streams, width, sites, device).train(layer.training))
            sites += 1
    _check_unchanged(root, before)
    log.info("the residual has %d streams, mixed at %d sites in %d layers", streams, sites, len(layers))


def has_streams(model: nn.Module) -> bool:
    """Whether streams were added to the model. Those that a model was built with are part of its own weights."""
    return any(isinstance(module, StreamedLayer) for module in model.modules())


def save_streams(state: dict[str, Tensor], folder: Path) -> dict[str, Tensor]:
    """Writes the mixing parameters of a state dict to the folder, and gives the rest of it."""
    mixing = {found[0]: x.detach().contiguous() for name, x in state.items() if (found := _PARAMETER.search(name))}
    save_file(mixing, Path(folder) / FILE)
    return {name: x for name, x in state.items() if not _PARAMETER.search(name)}


def load_streams(model: Any, folder: str | Path) -> None:
    """Loads what `save_streams` wrote, into streams that are first added if the model has none."""
    path = Path(folder) / FILE
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: cannot read the streams' mixing parameters: {error}") from error
    layers = _layers(unwrapped(model))
    if not has_streams(model):
        rows = {len(x) for name, x in saved.items() if name.endswith("base")}
        add_streams(model, next((n for n in STREAM_COUNTS if n * (n + 2) in rows), STREAM_COUNTS[0]))
    mixing = {name: x for name, x in layers.named_parameters() if _PARAMETER.fullmatch(name)}
    if {name: x.shape for name, x in saved.items()} != {name: x.shape for name, x in mixing.items()}:
        raise InputError(f"{path} does not fit: it was saved from another model, or with another number of streams")
    with torch.no_grad():
        for name, parameter in mixing.items():
            parameter.copy_(saved[name])


def _layers(root: Any) -> Any:
    count = getattr(root.config.get_text_config(), "num_hidden_layers", None)
    stacks = (module for module in root.get_decoder().modules() if isinstance(module, nn.ModuleList))
    if (layers := next((stack for stack in stacks if len(stack) == count), None)) is None:
        raise InputError(f"model.hyper_connections: found no stack of layers in this {root.config.model_type} model")
    return layers


def _arguments(layer: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(layer.forward).parameters)[1:]


def _branches(root: Any, layers: Any) -> list[tuple[Branch, Branch] | None]:
    """Each layer's two branches, if its children are those of a known layout and running them so gives its output."""
    by_children = {frozenset(attention + mlp): (attention, mlp) for attention, mlp in LAYOUTS}
    guesses = [by_children.get(frozenset(dict(layer.named_children()))) for layer in layers]
    if root.device.type == "meta":
        return guesses
    with quietly(root), torch.no_grad():
        calls = record_calls(root, list(layers))
        return [
            guess if guess and _agrees(layer, guess, calls[layer]) else None
            for layer, guess in zip(layers, guesses, strict=True)
        ]


def _agrees(layer: nn.Module, branches: tuple[Branch, Branch], call: Call) -> bool:
    args, kwargs = call
    expected = layer(*args, **kwargs)
    kwargs = dict(zip(("hidden_states", *_arguments(layer)), args, strict=False), **kwargs)
    x = kwargs.pop("hidden_states")
    try:
        for branch in branches:
            x = x + run(layer, branch, x, kwargs)
    except TypeError:  # its children take other arguments than it does
        return False
    # The same operations in the same order, so this holds in any precision.
    return isinstance(expected, Tensor) and bool((x - expected).float().norm() <= 1e-4 * expected.float().norm())


def _logits(root: Any) -> Tensor | None:
    if root.device.type == "meta":
        return None
    with quietly(root), torch.no_grad():
        return root(input_ids=some_tokens(root, TOKENS), use_cache=False).logits.float()


def _check_unchanged(root: Any, before: Tensor | None) -> None:
    """A model's own forward may do something between its layers that streams do not survive."""
    refusal = f"model.hyper_connections: the layers of a {root.config.model_type} model cannot carry streams"
    try:
        after = _logits(root)
    except (RuntimeError, ValueError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"{refusal} ({error})") from error
    if before is not None and after is not None:
        tolerance = 1e-3 if precision(root) == torch.float32 else 0.1
        if after.shape != before.shape or not (after - before).norm() <= tolerance * before.norm():
            raise InputError(f"{refusal} (with them it gives other logits)")
