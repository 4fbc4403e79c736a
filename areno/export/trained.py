"""A run's result as a checkpoint's files, and the changes to make to them. No weight is read before it is needed."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor

from areno.engine.wrappers import is_wrapper, published_name
from areno.errors import InputError
from areno.export.streamed import Streamed
from areno.models.base import grown, load_config
from areno.models.folder.source import pinned
from areno.models.folder.weights import Read, Weights
from areno.models.load import starting_model
from areno.models.quantize import rounding_of
from areno.models.saved import SavedModel
from areno.models.start import source_weights, trained_config
from areno.recipe.schema import Model
from areno.trainer.released import is_released

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Edited:
    """A checkpoint in which some weights have other values than those in its files."""

    source: Model
    config: Any
    weights: Weights
    changed: frozenset[str]
    read: Read
    """Gives any weight, changed or not."""
    whole: bool = False
    """Whether running it has to hold all weights at once."""

    @classmethod
    def open(cls, source: Model, config: Any) -> "Edited":
        weights = source_weights(source, config)
        return cls(source, config, weights, frozenset(), weights.read)

    def with_values(self, names: Collection[str], read: Read) -> "Edited":
        new, old = frozenset(names), self.read
        return replace(self, changed=self.changed | new, read=lambda name: (read if name in new else old)(name))

    def streamed(self) -> Streamed:
        return Streamed(self.config, self.read, self.source.trust_remote_code, self.whole)


@contextmanager
def base_of(saved: SavedModel, scratch: Path) -> Iterator[Edited]:
    """The weights under a run's adapter, as training saw them. Any drawn at random are kept in `scratch`."""
    assert saved.run
    record, tokenizer = saved.run.record, saved.encoder.tokenizer
    start = PeftConfig.from_pretrained(str(saved.run.final)).init_lora_weights
    # Loading a PiSSA, OLoRA or LoftQ adapter takes its starting values out of the base weights, and so needs them all.
    whole = isinstance(start, str) and start not in ("gaussian", "eva", "orthogonal")
    source = pinned(saved.recipe.model, record["model_revision"])
    recipe = saved.recipe.model_copy(update={"model": source.model_copy(update={"quantize": "none"})})

    def drawn() -> Any:
        return starting_model(recipe, record, tokenizer, torch.float32, torch.device("cpu"))

    with TemporaryDirectory(dir=scratch) as folder:
        if source.init == "random":
            drawn().save_pretrained(folder)
            source = Model(name=folder, trust_remote_code=source.trust_remote_code)
        base = Edited.open(source, trained_config(source, tokenizer))
        if missing := base.weights.missing:
            state = {name: tensor for name, tensor in drawn().state_dict().items() if name in missing}
            base = base.with_values(missing, lambda name: state[name].clone())
        base = replace(_with_added_rows(base), whole=whole)
        rounding, unrounded = rounding_of(saved.recipe, base.config, getattr(torch, record["dtype"])), base.read
        yield base.with_values(rounding, lambda name: rounding[name](unrounded(name)))


def all_weights_of(saved: SavedModel) -> Edited:
    """The result of a run without LoRA."""
    assert saved.run
    recipe, record = saved.recipe, saved.run.record
    final = Model(name=str(saved.run.final), trust_remote_code=recipe.model.trust_remote_code)
    trained = Edited.open(final, load_config(final))
    if not is_released(record) or recipe.model.init == "random" or not trained.config.model_type.endswith("_text"):
        return trained
    # areno 0.1.0 saved some wrappers' language model alone, so that goes back into the checkpoint that it came from.
    source = pinned(recipe.model, record["model_revision"])
    try:
        if not is_wrapper(config := trained_config(source, saved.encoder.tokenizer)):
            return trained
        base = Edited.open(source, config)
    except InputError as error:
        log.warning("if the base model has towers, the export lacks them: %s", error)
        return trained
    names = {published_name(base.weights.model, name): name for name in trained.weights.group_of}
    return base.with_values(names, lambda name: trained.read(names[name]))


def _with_added_rows(base: Edited) -> Edited:
    rows = base.config.get_text_config().vocab_size
    if rows == load_config(base.source).get_text_config().vocab_size:
        return base
    tables = [name for name, like in base.weights.model.state_dict().items() if like.shape[:1] == (rows,)]

    def read(name: str) -> Tensor:
        return grown(base.read(name), rows)

    return base.with_values(tables, read)
