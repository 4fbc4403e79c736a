"""The source's folder, with the trained tensors changed. An adapter is added in float32, and the sum rounded once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from peft.utils import TrainableTokensWrapper
from torch import Tensor

from areno.engine.wrappers import path_of
from areno.export import ExportError
from areno.export.fidelity import check_tokenizer, distance, probe, require_close
from areno.export.streamed import Streamed
from areno.export.trained import Edited, all_weights_of, base_of
from areno.models.adapters import load_adapter
from areno.models.base import load_config
from areno.models.folder.companions import write_companions
from areno.models.folder.rewrite import Rewrite
from areno.models.saved import SavedModel
from areno.recipe.schema import Model

log = logging.getLogger(__name__)


class Written(NamedTuple):
    trained: Tensor
    """The trained model's logits on the probe."""
    error: float
    """The written model's distance from them."""


def write_merged(saved: SavedModel, folder: Path, dtype: str, *, may_stay_quantized: bool) -> Written:
    """With `may_stay_quantized`, a quantized checkpoint stays so if none of its quantized weights changed."""
    _, ids = probe(saved)
    with _merged(saved, ids, folder) as (merged, trained, base):
        rewrite = _rewrite(merged, getattr(torch, dtype), may_stay_quantized)
        rounded = trained if dtype == "float32" else replace(merged, read=rewrite.read).streamed().logits(ids)
        if not rounded.isfinite().all():
            raise ExportError(f"the weights do not fit {dtype}. Use --dtype bfloat16 or float32")
        error = distance(rounded, trained)
        if base and dtype != "float32" and error > distance(base.streamed().logits(ids), trained) / 2:
            log.warning(
                "rounding to %s moves the logits about as far as training did. --dtype float32 would not", dtype
            )

        options = {"keeps_quantized": rewrite.keeps_quantized}
        write_companions(folder, merged.source, merged.config, saved.encoder, rewrite.dtype, **options)
        rewrite.write(folder)
    found = _read_back(folder, merged).logits(ids)
    require_close(found, rounded, "saving and loading")
    check_tokenizer(saved, folder)
    return Written(trained, distance(found, trained))


@contextmanager
def _merged(saved: SavedModel, ids: list[int], scratch: Path) -> Iterator[tuple[Edited, Tensor, Edited | None]]:
    """The merged model, the trained model's logits, and the model under its adapter if it has one."""
    assert saved.run
    if not saved.recipe.lora:
        result = all_weights_of(saved)
        yield result, result.streamed().logits(ids), None
        return
    with base_of(saved, scratch) as base:
        tuned = base.streamed()
        with tuned.tied() as model:
            load_adapter(model, saved.run.final)
        trained, adapted = tuned.logits(ids), tuned.adapted()
        merged = _untied(base.with_values(adapted, lambda name: tuned.merged(name, adapted[name])), tuned)
        require_close(merged.streamed().logits(ids), trained, "merging the adapter")
        yield merged, trained, base


def _untied(merged: Edited, tuned: Streamed) -> Edited:
    """An adapter on the head or on the embeddings makes them differ, and one tensor can no longer hold both."""
    model = merged.weights.model
    tables = [path_of(model, table) for table in (model.get_input_embeddings(), model.get_output_embeddings())]
    kinds = {type(tuned.model.get_submodule(path)) for path in tables}
    plain = {type(model.get_submodule(path)) for path in tables}
    if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
        return merged
    if kinds in (plain, {TrainableTokensWrapper}):  # PEFT trains the same rows in both
        return replace(merged, changed=merged.changed.difference(merged.weights.tied))
    config = deepcopy(merged.config)
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = False
    return replace(merged, config=config, changed=merged.changed | {f"{path}.weight" for path in tables})


def _rewrite(merged: Edited, dtype: torch.dtype, may_stay_quantized: bool) -> Rewrite:
    weights = merged.weights
    quantized = weights.tensors.quantized.keys()
    groups = (weights.group_of[name] for name in merged.changed if name in weights.group_of)
    stays = may_stay_quantized and all(quantized.isdisjoint(group.stored) for group in groups)
    if weights.tensors.format and not stays:
        log.info("the %s weights are written in %s", weights.tensors.format.name, str(dtype).removeprefix("torch."))
    return Rewrite(weights, merged.changed, merged.read, dtype, keeps_quantized=stays and bool(quantized))


def _read_back(folder: Path, merged: Edited) -> Streamed:
    """From the folder alone, in its published class. It may have no unused tensor but those that the source has."""
    written = Model(name=str(folder), trust_remote_code=merged.source.trust_remote_code)
    found = Edited.open(written, load_config(written))
    unused = {*found.weights.unused} - {*merged.weights.unused}
    for names, fault in ((found.weights.missing, "finds no value for"), (unused, "has no place for")):
        if names:
            raise ExportError(
                f"{type(found.weights.model).__name__} {fault} {len(names)} tensors, such as {min(names)}"
            )
    return found.streamed()
