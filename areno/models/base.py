"""The base model of a recipe: its config, and its weights, read from a checkpoint or drawn at random."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from areno.compat import keep_four_bit_trainable
from areno.engine import auto_class
from areno.errors import InputError
from areno.models import four_bit_experts, host_tables
from areno.models.config_changes import check_changes
from areno.models.folder.quantized import drop_quantization, format_of, quantization_of
from areno.models.folder.source import weight_files
from areno.models.folder.tensors import Tensors
from areno.models.folder.weights import Weights, skeleton
from areno.models.quantize import is_dequantized, nf4_config
from areno.models.shared_weights import SharedWeights
from areno.notices import logging_from
from areno.recipe import Recipe
from areno.recipe.schema import Model

log = logging.getLogger(__name__)


def base_model(
    recipe: Recipe, tokenizer: Any, dtype: torch.dtype, device: torch.device, shared: SharedWeights | None = None
) -> Any:
    """The model without adapters. It is the same each time, because whatever is new in it is drawn from the seed."""
    settings, config = recipe.model, load_config(recipe.model)
    torch.manual_seed(recipe.train.seed)
    packs = four_bit_experts.is_wanted(recipe, config)
    if settings.init == "random":
        model = _random(settings, config, dtype, device, packs)
    else:
        with shared.as_they_load() if shared else nullcontext():
            if packs or is_dequantized(recipe, config):
                model = _from_tensors(settings, config, dtype, device, packs, shared.mapped if shared else None)
            else:
                model = pretrained(settings, config, dtype, device)
    keep_four_bit_trainable(model)
    fit_vocabulary(model, settings, len(tokenizer))
    host_tables.settle(model, dtype, device)  # those that were drawn or have grown
    return model


def load_config(settings: Model) -> Any:
    config = _config(settings, dict(settings.config))
    if settings.config:
        check_changes(settings, config, _config(settings, {}) if settings.init == "pretrained" else None)
    return config


def _config(settings: Model, changes: dict[str, Any]) -> Any:
    if settings.init == "random" and (model_type := changes.pop("model_type", None)):
        if str(model_type) not in CONFIG_MAPPING:
            raise InputError(f"model.config.model_type: transformers has no model type {model_type!r}")
        with reading("model.config", model_type):
            return AutoConfig.for_model(model_type, **changes)
    with reading("model", settings.name):
        config, unknown = AutoConfig.from_pretrained(
            settings.name, **_source(settings), return_unused_kwargs=True, **changes
        )
    if misspelt := [key for key in changes if key in unknown]:
        raise InputError(f"model.config: a {config.model_type} config has no `{misspelt[0]}`")
    return config


def pretrained(settings: Model, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if (stored := quantization_of(config)).get("load_in_4bit"):
        config.quantization_config = stored | {"bnb_4bit_compute_dtype": dtype}
    with reading("model", settings.name):
        # No pickle is ever loaded.
        options = {"use_safetensors": True, **_source(settings)}
        return _loaded(auto_class(config), settings.name, settings, config, dtype, device, **options)


def _from_tensors(
    settings: Model, config: Any, dtype: torch.dtype, device: torch.device, packs_experts: bool,
    keep: Callable[[Tensor], Tensor] | None,
) -> Any:  # fmt: skip
    """transformers' own layers for FP8 and MXFP4 have no backward pass, and it cannot quantize an expert."""
    with reading("model", settings.name):
        stored, source = format_of(config, settings.name), Weights(settings, config) if packs_experts else None
        if stored and not (source and stored.name == "MXFP4"):
            log.info("the %s weights are dequantized to %s", stored.name, str(dtype).removeprefix("torch."))
        drop_quantization(config)
        build = partial(
            _loaded, type(skeleton(config, settings.trust_remote_code)), None, settings, config, dtype, device
        )
        if source:
            model = four_bit_experts.load(source, build, dtype, device, keep)
        else:
            tensors = Tensors(weight_files(settings), stored)
            model = build(state_dict=tensors.read(tensors.names, dtype, keep))
    model.name_or_path = model.config.name_or_path = settings.name
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
    return model


def _random(settings: Model, config: Any, dtype: torch.dtype, device: torch.device, packs_experts: bool) -> Any:
    # The draws depend on their dtype, so that is fixed. On a GPU it is the one in which a large model fits.
    drawn_in = torch.bfloat16 if device.type == "cuda" else torch.float32
    drop_quantization(config)

    def draw() -> Any:
        with device:
            return auto_class(config).from_config(config, dtype=drawn_in, trust_remote_code=settings.trust_remote_code)

    if packs_experts:
        like = skeleton(config, settings.trust_remote_code)
        return four_bit_experts.draw(like, draw, partial(_loaded, type(like), None, settings, config, dtype, device))
    model = draw()
    if settings.quantize == "nf4":  # transformers quantizes only while it loads
        return _loaded(type(model), None, settings, config, dtype, device, state_dict=model.cpu().state_dict())
    for weight in model.parameters():  # not `model.to`, which would also round the rotary frequencies
        weight.data = weight.data.to(dtype)
    return model


def _loaded(
    model_class: Any, name: str | None, settings: Model, config: Any, dtype: torch.dtype, device: Any, **options: Any
) -> Any:
    places = host_tables.device_map(config, dtype, device)
    leave = {"llm_int8_enable_fp32_cpu_offload": len(places) > 1}  # which bitsandbytes needs for a table on the host
    if (stored := quantization_of(config)) and len(places) > 1:
        config.quantization_config = stored | leave
    elif settings.quantize == "nf4" and not stored:
        options["quantization_config"] = nf4_config(dtype, **leave)
    with logging_from(logging.ERROR, "accelerate.big_modeling"):  # it warns of an offloading that `settle` undoes
        model, report = model_class.from_pretrained(
            name, config=config, dtype=dtype, device_map=places, output_loading_info=True, **options
        )
    host_tables.settle(model, dtype, device)
    if missing := sorted(report["missing_keys"]):
        log.warning("%s lacks %d weights, such as %s. They start at random", settings.name, len(missing), missing[0])
    return model


def vocabulary_size(known: int, settings: Model, tokens: int) -> int:
    """The rows that a model with `known` of them needs, for a tokenizer with so many tokens."""
    return tokens if tokens > known and tokens != _own_vocabulary(settings) else known


def grown(table: Tensor, rows: int) -> Tensor:
    """A new token starts as the mean of the old ones, which leaves the model's predictions nearly as they were."""
    start = table.mean(0, dtype=torch.float32).to(table.dtype) if table.ndim > 1 else table.new_zeros(())
    return torch.cat([table, start.expand(rows - len(table), *table.shape[1:])])


@torch.no_grad()
def fit_vocabulary(model: Any, settings: Model, tokens: int) -> None:
    known = model.get_input_embeddings().weight.shape[0]
    if (rows := vocabulary_size(known, settings, tokens)) > known:
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        model.resize_token_embeddings(rows, mean_resizing=False)
        for name, table in model.named_parameters():  # Gemma 4 has a third one, of embeddings for each layer
            if table.shape != shapes.get(name):
                table.copy_(grown(table[:known], rows))


def _own_vocabulary(settings: Model) -> int | None:
    """Some models come with a token or two that they have no embedding for, and are left so."""
    with suppress(OSError, ValueError):
        if settings.init == "pretrained":
            return len(AutoTokenizer.from_pretrained(settings.name, **_source(settings)))
    return None


def _source(settings: Model) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def reading(key: str, name: str) -> Iterator[None]:
    """A model that is missing, gated or damaged is the user's to mend."""
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        raise InputError(f"{key}: cannot load {name}: {error}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without transformers' own bars for reading and writing weights, unless someone is there to watch them."""
    hidden = transformers_logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hidden:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if hidden:
            transformers_logging.enable_progress_bar()
