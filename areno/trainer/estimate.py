"""How much memory a run will take, from the model's config alone."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from areno.data import Dataset, load_tokenizer
from areno.engine import auto_class
from areno.engine.registry import plugin_for
from areno.layers.mlp import TILE_TOKENS
from areno.models.base import load_config
from areno.models.context import check_context
from areno.models.folder.quantized import format_of
from areno.models.four_bit_experts import BYTES_PER_WEIGHT, experts_format, packable
from areno.models.host_tables import large_tables
from areno.models.load import outline
from areno.models.precision import chosen_dtype, chosen_storage
from areno.models.quantize import is_dequantized
from areno.models.teacher import as_recipe
from areno.recipe import Recipe, method_of
from areno.recipe.schema import Teacher
from areno.trainer.optim import state_bytes

MOST_TOKENS = {"cuda": 8192, "cpu": 1024}
"""Beyond these, a larger micro-batch is no faster."""

_QUANTIZED_BYTES = {"nf4": 0.516, "fp8": 1.0, "bnb-4bit": 0.516, "bnb-8bit": 1.0}  # per weight, scales included
# What a layer keeps for the backward pass, as measured multiples of its projections' outputs.
_FUSED_SHARE, _STOCK_SHARE = 1.18, 2.1
_INPUTS_SHARE = 0.7  # more for stock layers, where the weights' gradients need the inputs, or autocast copies them
_SCAN_SHARE = 1.65  # of a recurrent mixer's inner width, for its chunks' states
_STREAMS = 4  # tensors of the model's width around a recomputed layer: its input, the next one's, and two gradients
_WORKSPACE = 2**29
"""Mostly a chunk of logits."""
_LOGIT_BYTES = 10  # where the loss is not fused: the logits, in float32 too, and their gradients


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device that holds the whole model."""

    device: str
    available: int
    dtype: torch.dtype
    parameters: int
    trainable_parameters: int
    weights: float
    """The frozen ones."""
    optimizer: float
    """The trainable weights, their gradients and their moments."""
    activations: float
    """At full speed."""
    least_activations: float
    """With one row at a time, and offloaded checkpointing where the recipe allows it."""

    @property
    def fastest(self) -> float:
        return self.weights + self.optimizer + self.activations

    @property
    def least(self) -> float:
        return self.weights + self.optimizer + self.least_activations

    @property
    def fits(self) -> bool:
        return self.least <= self.available


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def estimate_run(recipe: Recipe, rows: Dataset, tokenizer: Any = None) -> Estimate:
    """Builds the model without weights, and so also finds a wrong config, `lora.targets` or `data.max_length`."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    step, tokens, longest_row = _micro_batch(recipe, rows, device)
    dtype, config = chosen_dtype(recipe.model, device), load_config(recipe.model)
    storage = chosen_storage(recipe, dtype, device)
    model = outline(recipe, tokenizer or load_tokenizer(recipe)).to(storage)
    check_context(model, recipe, rows.longest)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    parameters = model.num_parameters() - (trainable if recipe.lora else 0)

    weights = _frozen_bytes(recipe, model, parameters, dtype, device) if recipe.lora else 0.0
    weights += sum(_teacher_bytes(teacher, dtype, device) for teacher in method_of(recipe).frozen_models)

    embeddings = model.get_input_embeddings().weight
    # A trained head forms its gradient in float32, and then in the weight's dtype.
    workspace = _WORKSPACE + (0 if recipe.lora else (4 + storage.itemsize) * embeddings.numel())
    casts = 0 if recipe.lora or dtype == storage else parameters * dtype.itemsize  # which autocast keeps
    has_fused_loss = recipe.engine.patch and plugin_for(config) is not None

    def activations(tokens: int, checkpointing: bool | str) -> float:
        fused = has_fused_loss and device.type == "cuda"
        logits = 0 if has_fused_loss else tokens * len(embeddings) * _LOGIT_BYTES
        kept = activation_bytes(model, tokens, dtype, fused=fused, checkpointing=checkpointing)
        # The gradients of all weights are freed between steps, so a step's only forward pass has their room.
        freed = trainable * storage.itemsize if tokens >= step and not recipe.lora else 0
        return workspace + logits + max(kept + (0 if checkpointing else casts) - freed, 0)

    setting, cuda = recipe.train.checkpointing, device.type == "cuda"
    fewest = longest_row if recipe.train.micro_batch_tokens == "auto" else max(tokens, longest_row)
    return Estimate(
        device=torch.cuda.get_device_name() if cuda else "CPU",
        available=torch.cuda.get_device_properties().total_memory if cuda else psutil.virtual_memory().available,
        dtype=dtype,
        parameters=parameters,
        trainable_parameters=trainable,
        weights=weights,
        optimizer=2 * trainable * storage.itemsize + state_bytes(model, recipe.train),
        activations=activations(max(tokens, longest_row), setting != "auto" and setting),
        least_activations=activations(fewest, "offload" if setting == "auto" else setting),
    )


def _frozen_bytes(recipe: Recipe, model: Any, parameters: int, dtype: torch.dtype, device: torch.device) -> float:
    config = load_config(recipe.model)
    stored = format_of(config, recipe.model.name) if recipe.model.init == "pretrained" else None
    quantize = stored.name if stored and not is_dequantized(recipe, config) else recipe.model.quantize
    saving = dtype.itemsize - _QUANTIZED_BYTES.get(quantize, dtype.itemsize)
    on_host = sum(table.weight.numel() for table in large_tables(model, dtype, device).values())
    packed = sum(model.get_parameter(name).numel() for name in packable(model)) if experts_format(recipe, config) else 0
    saved = (
        saving * sum(own.weight.numel() for own in _projections(model)) + (dtype.itemsize - BYTES_PER_WEIGHT) * packed
    )
    return (parameters - on_host) * dtype.itemsize - saved


def _teacher_bytes(teacher: Teacher, dtype: torch.dtype, device: torch.device) -> float:
    """Its weights. It only runs forward, and so keeps no activations."""
    recipe = as_recipe(teacher)
    config = load_config(recipe.model)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=teacher.trust_remote_code)
    return _frozen_bytes(recipe, model, model.num_parameters(), dtype, device)


def _micro_batch(recipe: Recipe, rows: Dataset, device: torch.device) -> tuple[int, int, int]:
    """The tokens in a step, in a micro-batch at full speed, and in the longest row."""
    method = method_of(recipe)
    lengths, count = rows.token_counts + method.new_tokens, recipe.train.batch_size * method.completions
    tokens = recipe.train.micro_batch_tokens
    wanted = MOST_TOKENS[device.type] if tokens == "auto" else tokens
    step = int(lengths.mean() * count)
    return step, min(wanted, step), rows.longest if method.splits_rows else int(lengths.max())


def activation_bytes(
    model: Any, tokens: int, dtype: torch.dtype, *, fused: bool, checkpointing: bool | str = False, kept_layers: int = 0
) -> float:
    """What a pass over `tokens` keeps for its backward pass, at the most."""
    config, projections = model.config.get_text_config(), _projections(model)
    widths = {layer: layer.nf if isinstance(layer, Conv1D) else layer.out_features for layer in projections}
    # Experts are stacked matrices, of which a token meets a few.
    stacks = (weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name)
    routed = sum(max(weight.shape[1:]) for weight in stacks) * getattr(config, "num_experts_per_tok", 1)
    keeps_inputs = projections[0].weight.requires_grad or dtype != torch.float32
    share = _FUSED_SHARE if fused else _STOCK_SHARE + _INPUTS_SHARE * keeps_inputs
    scans = (mixer.out_proj for mixer in model.modules() if hasattr(mixer, "A_log") and hasattr(mixer, "out_proj"))
    values = share * (sum(widths.values()) + routed) + _SCAN_SHARE * sum(output.in_features for output in scans)
    if checkpointing:
        layers, is_tiled = config.num_hidden_layers, fused and not routed and tokens > TILE_TOKENS
        mlps = share * sum(widths.get(layer, 0) for name, layer in model.named_modules() if ".mlp." in name)
        recomputed = 2 * (values - is_tiled * mlps * (1 - TILE_TOKENS / tokens)) / layers  # one, with its gradients
        inputs = _STREAMS + (0 if checkpointing == "offload" and fused else layers)
        values = inputs * config.hidden_size + max(recomputed, (kept_layers + 1) * values / layers * bool(kept_layers))
    return tokens * values * dtype.itemsize


def _projections(model: Any) -> list[Any]:
    """The blocks' own linear layers: neither the head nor an adapter's."""
    head = model.get_output_embeddings()
    heads = set(head.modules())
    layers = (layer for name, layer in model.named_modules() if "lora_" not in name and layer not in heads)
    return [layer for layer in layers if isinstance(layer, nn.Linear | Conv1D)]
