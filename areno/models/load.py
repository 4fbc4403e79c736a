"""From a recipe to a model: the one that a run starts from, and the one that it ends with."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from areno.data import as_trained, load_tokenizer
from areno.engine import auto_class
from areno.engine.registry import unwrapped
from areno.engine.wrappers import set_towers_aside
from areno.errors import InputError
from areno.models import adapter_base, added_streams
from areno.models.adapters import ADAPTER_WEIGHTS, add_lora, load_adapter
from areno.models.base import base_model, fit_vocabulary, load_config, pretrained, reading
from areno.models.folder.companions import stop_tokens
from areno.models.folder.quantized import format_of
from areno.models.folder.source import pinned
from areno.models.precision import chosen_dtype, default_device
from areno.models.quantize import quantize_fp8
from areno.models.shared_weights import SharedWeights
from areno.models.token_rows import check_rows_train, token_options
from areno.models.untrained import untrained_tokens
from areno.models.vision.tower import note_source
from areno.recipe import Recipe
from areno.recipe.schema import Model
from areno.runs.folder import RunFolder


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
            model = pretrained(saved, load_config(saved), dtype, place)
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
    shared: SharedWeights | None = None,
) -> Any:
    """The starting model. Frozen weights are in `dtype`; trainable ones are in `storage`, or need float32.

    `written` are special tokens that it has to learn to write. Under LoRA, those that it never has get trainable rows.
    """
    if recipe.model.init == "pretrained":
        format_of(load_config(recipe.model), recipe.model.name)  # which refuses one that could never be exported
    _check_adapter_base(recipe)
    model = base_model(recipe, tokenizer, dtype if recipe.lora else storage, device, shared)
    return _made_trainable(model, recipe, tokenizer, untrained_tokens(model, written) if recipe.lora else [], storage)


def outline(recipe: Recipe, tokenizer: Any) -> Any:
    """`trainable_model` on the meta device, not quantized. It refuses the same recipes, and reads no base weights."""
    _check_adapter_base(recipe)
    settings, config = recipe.model.model_copy(update={"quantize": "none"}), load_config(recipe.model)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*non-meta parameter")  # of an adapter's weights, which are not needed
        model = auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
        fit_vocabulary(model, settings, len(tokenizer))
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
