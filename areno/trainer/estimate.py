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
from areno.models.context import check_context
from areno.models.folder.quantized import format_of
from areno.models.four_bit_experts import BYTES_PER_WEIGHT, experts_format, packable
from areno.models.host_tables import large_tables
from areno.models.load import load_config, outline
from areno.models.precision import chosen_dtype
from areno.models.quantize import is_dequantized
from areno.models.teacher import as_recipe
from areno.recipe import Recipe, method_of
from areno.recipe.schema import Teacher
from areno.trainer.optim import OPTIMIZERS

MOST_TOKENS = {"cuda": 8192, "cpu": 1024}
"""Beyond these, a larger micro-batch is no faster."""

_QUANTIZED_BYTES = {"nf4": 0.516, "fp8": 1.0, "bnb-4bit": 0.516, "bnb-8bit": 1.0}  # per weight, scales included
_TRAINED_BYTES = 8  # a float32 weight and its gradient
# What a layer keeps for the backward pass, as measured multiples of its projections' outputs.
_FUSED_SHARE, _STOCK_SHARE = 1.4, 2.1
_INPUTS_SHARE = 0.7  # more, where the weights' gradients need the projections' inputs, or autocast copies them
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
    """With one row at a time, and checkpointing where the recipe allows it."""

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
    tokens, longest_row = _micro_batch(recipe, rows, device)
    dtype, config = chosen_dtype(recipe.model, device), load_config(recipe.model)
    model = outline(recipe, tokenizer or load_tokenizer(recipe))
    check_context(model, recipe, rows.longest)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    parameters = model.num_parameters() - (trainable if recipe.lora else 0)

    if not recipe.lora:
        weights = 0.0 if dtype == torch.float32 else parameters * dtype.itemsize  # the copies that autocast makes
    else:
        weights = _frozen_bytes(recipe, model, parameters, dtype, device)
    weights += sum(_teacher_bytes(teacher, dtype, device) for teacher in method_of(recipe).frozen_models)

    embeddings = model.get_input_embeddings().weight
    # A trained head and embedding each form a float32 gradient before it is added to the step's.
    workspace = _WORKSPACE + (0 if recipe.lora else 2 * 4 * embeddings.numel())
    has_fused_loss = recipe.engine.patch and plugin_for(config) is not None

    def activations(tokens: int, checkpointing: bool) -> float:
        fused = has_fused_loss and device.type == "cuda"
        logits = 0 if has_fused_loss else tokens * len(embeddings) * _LOGIT_BYTES
        return workspace + logits + activation_bytes(model, tokens, dtype, fused=fused, checkpointing=checkpointing)

    setting, cuda = recipe.train.checkpointing, device.type == "cuda"
    fewest = longest_row if recipe.train.micro_batch_tokens == "auto" else max(tokens, longest_row)
    return Estimate(
        device=torch.cuda.get_device_name() if cuda else "CPU",
        available=torch.cuda.get_device_properties().total_memory if cuda else psutil.virtual_memory().available,
        dtype=dtype,
        parameters=parameters,
        trainable_parameters=trainable,
        weights=weights,
        optimizer=trainable * (_TRAINED_BYTES + OPTIMIZERS[recipe.train.optimizer].state_bytes),
        activations=activations(max(tokens, longest_row), setting not in ("auto", False)),
        least_activations=activations(fewest, setting is not False),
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


def _micro_batch(recipe: Recipe, rows: Dataset, device: torch.device) -> tuple[int, int]:
    """The tokens in a micro-batch at full speed, and in the longest row."""
    method = method_of(recipe)
    lengths, count = rows.token_counts + method.new_tokens, recipe.train.batch_size * method.completions
    tokens = recipe.train.micro_batch_tokens
    wanted = MOST_TOKENS[device.type] if tokens == "auto" else tokens
    return min(wanted, int(lengths.mean() * count)), rows.longest if method.splits_rows else int(lengths.max())


def activation_bytes(model: Any, tokens: int, dtype: torch.dtype, *, fused: bool, checkpointing: bool = False) -> float:
    """What a forward pass over `tokens` keeps for its backward pass."""
    config = model.config.get_text_config()
    width = sum(layer.nf if isinstance(layer, Conv1D) else layer.out_features for layer in _projections(model))
    # Experts are stacked matrices, of which a token meets a few.
    stacks = (weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name)
    width += sum(max(weight.shape[1:]) for weight in stacks) * getattr(config, "num_experts_per_tok", 1)
    keeps_inputs = _projections(model)[0].weight.requires_grad or (not fused and dtype != torch.float32)
    values = width * ((_FUSED_SHARE if fused else _STOCK_SHARE) + _INPUTS_SHARE * keeps_inputs)
    if checkpointing:  # every layer's input, and one layer's activations with their gradients
        values = config.num_hidden_layers * config.hidden_size + 2 * values / config.num_hidden_layers
    return tokens * values * dtype.itemsize


def _projections(model: Any) -> list[Any]:
    """The blocks' own linear layers: neither the head nor an adapter's."""
    head = model.get_output_embeddings()
    heads = set(head.modules())
    layers = (layer for name, layer in model.named_modules() if "lora_" not in name and layer not in heads)
    return [layer for layer in layers if isinstance(layer, nn.Linear | Conv1D)]
