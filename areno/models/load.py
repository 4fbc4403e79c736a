"""From a recipe to a model: the one that a run starts from, and the one that it ends with."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from areno.compat import keep_four_bit_trainable
from areno.data import as_trained, load_tokenizer
from areno.engine import auto_class
from areno.engine.registry import unwrapped
from areno.engine.wrappers import set_towers_aside
from areno.errors import InputError
from areno.models import adapter_base, added_streams, four_bit_experts, host_tables
from areno.models.adapters import ADAPTER_WEIGHTS, add_lora, load_adapter
from areno.models.config_changes import check_changes
from areno.models.folder.companions import stop_tokens
from areno.models.folder.quantized import drop_quantization, format_of, quantization_of
from areno.models.folder.source import pinned, weight_files
from areno.models.folder.tensors import Tensors
from areno.models.folder.weights import Weights, skeleton
from areno.models.precision import chosen_dtype, default_device
from areno.models.quantize import is_dequantized, nf4_config, quantize_fp8
from areno.models.token_rows import check_rows_train, token_options
from areno.models.untrained import untrained_tokens
from areno.models.vision.tower import note_source
from areno.recipe import Recipe
from areno.recipe.schema import Model
from areno.runs.folder import RunFolder

log = logging.getLogger(__name__)


def load_run(
    run: str | Path | RunFolder,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    tuned: bool = True,
) -> Any:
    """See `areno.load`."""
    folder = RunFolder.open(run)
    recipe, record = folder.recipe, folder.record
    if tuned:
        require_result(folder)
    place = torch.device(device or default_device())
    dtype = dtype or chosen_dtype(recipe.model, place)

    recipe.model, tokenizer = pinned(recipe.model, record["model_revision"]), run_tokenizer(folder)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        if tuned and not recipe.lora:
            saved = Model(name=str(folder.final), trust_remote_code=recipe.model.trust_remote_code)
            model = _pretrained(saved, load_config(saved), dtype, place)
        else:
            model = starting_model(recipe, record, tokenizer, dtype, place)
            if adapter := str(folder.final) if tuned else recipe.model.adapter:
                model = with_adapter(model, adapter)
        model.requires_grad_(False)
        _complete(model, recipe, str(folder.final) if tuned else None)
    stop_router_loss(model)
    if tuned:
        settings, encoder = unwrapped(model).generation_config, as_trained(tokenizer, recipe, record["data"])
        vars(settings).update(stop_tokens(settings.eos_token_id, encoder))
    return model.eval()


def require_result(folder: RunFolder) -> None:
    if not folder.final.is_dir():
        raise InputError(f"{folder.path} has not finished. Go on with `areno train {folder.path}/recipe.yaml --resume`")


def starting_model(
    recipe: Recipe, record: dict[str, Any], tokenizer: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """`base_model` for a run that has started. Random weights come out the same only where they were first drawn."""
    home = torch.device(record["drawn_on"] or device)
    if home.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"{recipe.output} started from random weights, which only a GPU can draw again")
    return base_model(recipe, tokenizer, dtype, home).to(device)


def trainable_model(
    recipe: Recipe,
    tokenizer: Any,
    dtype: torch.dtype,
    device: torch.device,
    written: Sequence[int] = (),
    storage: torch.dtype = torch.float32,
) -> Any:
    """The starting model. Frozen weights are in `dtype`; trainable ones are in `storage`, or need float32.

    `written` are special tokens that it has to learn to write. Under LoRA, those that it never has get trainable rows.
    """
    if recipe.model.init == "pretrained":
        format_of(load_config(recipe.model), recipe.model.name)  # which refuses one that could never be exported
    _check_adapter_base(recipe)
    model = base_model(recipe, tokenizer, dtype if recipe.lora else storage, device)
    return _made_trainable(model, recipe, tokenizer, untrained_tokens(model, written) if recipe.lora else [], storage)


def outline(recipe: Recipe, tokenizer: Any) -> Any:
    """`trainable_model` on the meta device, not quantized. It refuses the same recipes, and reads no base weights."""
    _check_adapter_base(recipe)
    settings, config = recipe.model.model_copy(update={"quantize": "none"}), load_config(recipe.model)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-meta parameter")  # of an adapter's weights, which are not needed
        model = auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
        _fit_vocabulary(model, settings, len(tokenizer))
        return _made_trainable(model, recipe.model_copy(update={"model": settings}), tokenizer, [], torch.float32)


def _check_adapter_base(recipe: Recipe) -> None:
    adapter = recipe.model.adapter
    with reading("model.adapter", str(adapter)):
        adapter_base.check_base(recipe, _adapter_folder(adapter) if adapter else None)


def _made_trainable(model: Any, recipe: Recipe, tokenizer: Any, untrained: list[int], storage: torch.dtype) -> Any:
    if recipe.model.adapter:
        model = with_adapter(model, recipe.model.adapter, trainable=True)
        if recipe.lora:
            check_rows_train(model, recipe.model, tokenizer, untrained)
        else:
            model = model.merge_and_unload().requires_grad_()
    elif recipe.lora:
        model = add_lora(model, **recipe.lora.model_dump(), **token_options(model, recipe, tokenizer, untrained))
    if not (recipe.lora and recipe.lora.vision):
        set_towers_aside(unwrapped(model))
    _complete(model, recipe)

    for weight in model.parameters():
        if weight.requires_grad:
            wide = torch.promote_types(weight.dtype, storage)
            # A copy takes a table off the host. A weight that will be sharded stays mapped from its file until then.
            weight.data = weight.data.to(wide, copy=recipe.train.parallel != "fsdp")
    return model.train()


def base_model(recipe: Recipe, tokenizer: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The model without adapters. It is the same each time, because whatever is new in it is drawn from the seed."""
    settings, config = recipe.model, load_config(recipe.model)
    torch.manual_seed(recipe.train.seed)
    packs = four_bit_experts.is_wanted(recipe, config)
    if settings.init == "random":
        model = _random(settings, config, dtype, device, packs)
    elif packs or is_dequantized(recipe, config):
        model = _from_tensors(settings, config, dtype, device, packs)
    else:
        model = _pretrained(settings, config, dtype, device)
    keep_four_bit_trainable(model)
    _fit_vocabulary(model, settings, len(tokenizer))
    host_tables.settle(model, dtype, device)  # those that were drawn or have grown
    return model


def stop_router_loss(model: Any) -> None:
    """It is for training only, and transformers' `generate` fails with it on."""
    config = model.config.get_text_config()
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False


def plain_model(recipe: Recipe, tokenizer: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A model or an adapter that is no run, ready to generate."""
    model, adapter = base_model(recipe, tokenizer, dtype, device), recipe.model.adapter
    model = (with_adapter(model, adapter) if adapter else model).requires_grad_(False)
    _complete(model, recipe)
    stop_router_loss(model)
    return model.eval()


def with_adapter(model: Any, adapter: str, *, trainable: bool = False) -> Any:
    with reading("model.adapter", adapter):
        return load_adapter(model, _adapter_folder(adapter), trainable=trainable)


def _adapter_folder(adapter: str) -> Path:
    if not (folder := Path(adapter)).is_dir():
        names = ["adapter_config.json", ADAPTER_WEIGHTS, added_streams.FILE, adapter_base.FILE]
        folder = Path(snapshot_download(adapter, allow_patterns=names))
    if not (folder / ADAPTER_WEIGHTS).is_file():  # PEFT would fall back to a pickle
        raise InputError(f"model.adapter: {adapter} has no {ADAPTER_WEIGHTS}. Give a run's final/, or a PEFT adapter")
    return folder


def _complete(model: Any, recipe: Recipe, source: str | None = None) -> None:
    """What has to wait for the adapters: residual streams, with their values from `source` if it has any, and FP8."""
    settings = recipe.model
    note_source(model, settings)
    if settings.hyper_connections:
        added_streams.add_streams(model, settings.hyper_connections.streams)
    # A run's result has all the streams that the run had, and needs `model.adapter` no more.
    adapter = _adapter_folder(settings.adapter) if settings.adapter and not source else None
    for folder in (source, adapter, settings.name if settings.init == "pretrained" else None):
        if folder and Path(folder, added_streams.FILE).is_file():
            added_streams.load_streams(model, folder)
            break
    if settings.quantize == "fp8":
        quantize_fp8(model)


def run_tokenizer(folder: RunFolder) -> Any:
    """The saved one, if the run has come that far: it needs none of the recipe's files."""
    recipe = folder.recipe
    if folder.final.is_dir():
        recipe.model.tokenizer, recipe.data.chat_template = str(folder.final), None
    return load_tokenizer(recipe)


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


def _pretrained(settings: Model, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if (stored := quantization_of(config)).get("load_in_4bit"):
        config.quantization_config = stored | {"bnb_4bit_compute_dtype": dtype}
    with reading("model", settings.name):
        # No pickle is ever loaded.
        options = {"use_safetensors": True, **_source(settings)}
        return _loaded(auto_class(config), settings.name, settings, config, dtype, device, **options)


def _from_tensors(settings: Model, config: Any, dtype: torch.dtype, device: torch.device, packs_experts: bool) -> Any:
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
            model = four_bit_experts.load(source, build, dtype, device)
        else:
            tensors = Tensors(weight_files(settings), stored)
            model = build(state_dict=tensors.read(tensors.names, dtype))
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
def _fit_vocabulary(model: Any, settings: Model, tokens: int) -> None:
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
