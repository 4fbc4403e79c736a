"""final/ and best/: a result of a run, as plain PEFT or transformers loads it."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from areno.data import Encoder, as_trained
from areno.engine.registry import unwrapped
from areno.engine.wrappers import towers, with_towers
from areno.errors import InputError, RunStoppedError
from areno.models import added_streams
from areno.models.base import quiet_transformers
from areno.models.folder.companions import save_tokenizer, write_companions, write_generation
from areno.models.folder.rewrite import Rewrite
from areno.models.folder.source import pinned
from areno.models.folder.weights import Weights
from areno.models.load import stop_router_loss
from areno.models.start import source_weights, trained_config
from areno.ops.update import exact
from areno.recipe import Recipe
from areno.recipe.schema import Model
from areno.runs import atomic
from areno.runs.checkpoint import check_finite
from areno.runs.folder import RunFolder
from areno.trainer.distributed.devices import whole
from areno.trainer.learner import Learner
from areno.trainer.memory import filler

log = logging.getLogger(__name__)


def save_result(path: Path, learner: Learner, recipe: Recipe, record: dict[str, Any]) -> None:
    """The trained weights in float32, the tokenizer, and the run's record, so that a copy of the folder stands alone.

    Training goes on after best/ is written, so this must leave the model as it is.
    """
    if not learner.logprobs([filler(16)])[0][0].isfinite().all():  # finite weights can still be far too large
        raise RunStoppedError(
            "the trained model's output is not finite, so it was not saved; a lower train.lr may help"
        )
    model, is_adapter = learner.model, isinstance(learner.model, PeftModel)
    state = model.state_dict(keep_vars=True)
    saved = {name: tensor for name, tensor in state.items() if tensor.requires_grad or not is_adapter}
    on_host: dict[Tensor, Tensor] = {}  # by weight, so that tied weights stay one tensor
    for tensor in dict.fromkeys(saved.values()):
        gathered = whole(tensor.detach())
        if tensor in learner.remainders:
            gathered = exact(gathered.cpu(), whole(learner.remainders[tensor]).cpu())
        if learner.devices.is_main:
            on_host[tensor] = gathered.to("cpu", copy=True)  # a copy is no view of a fused layer's buffer

    def write() -> None:
        weights = {name: on_host[tensor] for name, tensor in saved.items()}
        check_finite(weights)
        with atomic.writing(path) as draft, quiet_transformers(), with_towers(unwrapped(model)):
            draft.mkdir()
            rest = model.state_dict() | weights
            if added_streams.has_streams(model):
                rest = added_streams.save_streams(rest, draft)
            source, encoder = (
                pinned(recipe.model, record["model_revision"]),
                as_trained(learner.tokenizer, recipe, record["data"]),
            )
            (_write_adapter if is_adapter else _write_model)(draft, model, rest, source, encoder)
            RunFolder(draft).seal(recipe, record)

    learner.devices.on_main(write)


def prove_saving(learner: Learner, recipe: Recipe, record: dict[str, Any]) -> None:
    """Before the first step: raises if final/ could not be written after the last. Writes all of it but the weights."""
    model, source = learner.model, pinned(recipe.model, record["model_revision"])
    encoder, is_adapter = as_trained(learner.tokenizer, recipe, record["data"]), isinstance(model, PeftModel)
    try:
        with TemporaryDirectory() as scratch, quiet_transformers():
            if is_adapter or source.init == "random":
                (model.active_peft_config if is_adapter else model.config).save_pretrained(scratch)
                _write_settings(Path(scratch), model, source, encoder)
            else:
                config = trained_config(source, encoder.tokenizer)
                write_companions(Path(scratch), source, config, encoder, torch.float32)
                _prove_round_trip(source_weights(source, config))
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise InputError(f"this run could not save its result, so it does not start: {error}") from error

    needed = 4 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if needed > (free := shutil.disk_usage(recipe.output).free):
        raise InputError(
            f"the result takes {needed / 1e9:.1f} GB, and {recipe.output} has {free / 1e9:.1f} GB free. "
            "Make room, or set another `output`"
        )


def _write_adapter(folder: Path, model: Any, state: dict[str, Tensor], source: Model, encoder: Encoder) -> None:
    # The base's embeddings are frozen, and an added token's row is part of the adapter.
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    _write_settings(folder, model, source, encoder)


def _write_model(folder: Path, model: Any, state: dict[str, Tensor], source: Model, encoder: Encoder) -> None:
    """The source's folder with the trained tensors changed, if there is a source."""
    if source.init == "pretrained":
        try:
            config = trained_config(source, encoder.tokenizer)
            weights = source_weights(source, config)
        except InputError as error:
            log.warning("the result lacks the base model's other files and tensors, as that is gone: %s", error)
        else:
            write_companions(folder, source, config, encoder, torch.float32)
            Rewrite(weights, _trained(model, state, weights), state.__getitem__, torch.float32).write(folder)
            return
    with _saveable(model):
        model.save_pretrained(folder, state_dict=state)
    _write_settings(folder, model, source, encoder)


def _trained(model: Any, state: dict[str, Tensor], source: Weights) -> set[str]:
    """All weights but the towers', and but those that are stored as another, to which they are tied."""
    frozen = tuple(f"{path}." for path in towers(model))
    return {name for name in state if not name.startswith(frozen)} - source.tied.keys() | {*source.missing}


def _write_settings(folder: Path, model: Any, source: Model, encoder: Encoder) -> None:
    save_tokenizer(encoder.tokenizer, folder)
    write_generation(folder, source if source.init == "pretrained" else None, model.config, encoder)


def _prove_round_trip(weights: Weights) -> None:
    """The first of the weights that transformers rearranges as it loads them must go back as it was stored."""
    if group := next((group for group in weights.groups if group.convert), None):
        stored, again = weights.tensors.read(group.stored), weights.as_stored(group, weights.read)
        if not all(torch.equal(again[name], tensor.float()) for name, tensor in stored.items()):
            raise ValueError(f"{group.names[0]} cannot be put back into the tensors that it was loaded from")


@contextmanager
def _saveable(model: Any) -> Iterator[None]:
    """Without the router's loss, and without generation settings that `save_pretrained` might refuse."""
    config, settings = model.config.get_text_config(), model.generation_config
    balancing = getattr(config, "output_router_logits", False)
    stop_router_loss(model)
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = settings
        if balancing:
            config.output_router_logits = True
