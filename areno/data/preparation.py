"""From a recipe to the data sets of a run."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from areno.data.cache import open_store, prune_cache
from areno.data.dataset import Dataset
from areno.data.display import describe_changes, describe_source
from areno.data.encoder import Encoder
from areno.data.images.processor import Processor
from areno.data.outcomes import RowRules
from areno.data.prompting import Summary, encoder_for, summarize_template, thinking_mode
from areno.data.readers import check_files
from areno.data.store import Store
from areno.data.summary import summarize
from areno.errors import InputError
from areno.recipe import method_of
from areno.recipe.schema import Data, Recipe, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    train: Dataset
    eval: Dataset | None
    summary: dict[str, Any]
    hash: str
    """Of both data sets' tokens, masks and order. It does not depend on where or in what form the files are kept."""
    encoder: Encoder

    @property
    def has_images(self) -> bool:
        return any(part.has_images for part in (self.train, self.eval) if part)


def prepare(recipe: Recipe, tokenizer: Any, *, quiet: bool = False, earlier: Summary | None = None) -> Prepared:
    """Reads, encodes and splits the recipe's data. Unless `quiet`, logs what was read, dropped and changed.

    `earlier` is the summary of a run whose data is to be encoded as it was then.
    """
    data, random = recipe.data, np.random.default_rng(recipe.train.seed)
    eval_sources = data.eval if isinstance(data.eval, list) else []
    for source in recipe.sources:
        check_files(source)  # a missing file is told now, not after the others are encoded
    encoder = encoder_for(recipe, tokenizer, earlier)
    method = method_of(recipe)
    rules = RowRules(method.rows, data.train_on, _max_length(data, tokenizer), data.overlong)
    processor = Processor(recipe.model)
    if recipe.model.processor:
        _ = processor.stock  # an export would otherwise be the first to find a mistake in those settings

    def load(sources: list[Source]) -> Dataset:
        stores = (open_store(source, recipe, encoder, rules, processor) for source in sources)
        return _suited(Dataset([_filled(store, rules.max_length) for store in stores]), recipe)

    train, held_out = load(data.train), None
    if eval_sources:
        held_out = _mix(load(eval_sources), eval_sources, random)
    elif isinstance(data.eval, float) and data.eval:
        held = _hold_out(train, data.eval, random)
        train, held_out = Dataset(train.stores, train.picks[~held]), Dataset(train.stores, train.picks[held])
    # The weights have a stream of their own, so that a change to the eval data leaves the training rows alone.
    train = _mix(train, data.train, np.random.default_rng([recipe.train.seed, 1]))

    prune_cache(keep=[*train.stores, *(held_out.stores if held_out else [])])
    summary = summarize(train, held_out) | {"template": summarize_template(encoder, train, method.calls_tools)}
    if not quiet:
        _tell(summary)
    digests = [hashlib.sha256(part.column("digest").tobytes()).digest() for part in (train, held_out) if part]
    return Prepared(train, held_out, summary, hashlib.sha256(b"".join(digests)).hexdigest()[:16], encoder)


def _max_length(data: Data, tokenizer: Any) -> int:
    """The default gives way to a model with a shorter context."""
    is_default = data.max_length == Data.model_fields["max_length"].default
    return min(data.max_length, int(tokenizer.model_max_length)) if is_default else data.max_length


def _filled(store: Store, max_length: int) -> Store:
    if len(store):
        return store
    name = store.files[0] + (f" and {len(store.files) - 1} more" if len(store.files) > 1 else "")
    dropped = store.tally("dropped")
    if not dropped:
        raise InputError(f"{name}: there are no rows in it.")
    reasons = "; ".join(
        f"{reason}: {tally['count']:,}, first at {tally['first'][0]}" for reason, tally in dropped.items()
    )
    too_long = any(str(max_length) in reason for reason in dropped)
    or_else = ", or lower `data.max_pixels`" if store.index["image_setup"] else ""
    remedy = f"Raise `data.max_length`{or_else}." if too_long else "Check the columns."
    raise InputError(f"{name}: no row is left to learn from ({reasons}). {remedy}")


def _suited(rows: Dataset, recipe: Recipe) -> Dataset:
    """Refuses images under the settings that cannot honour them."""
    settings = {
        "grpo.environment": method_of(recipe).environment is not None,
        f"method: {recipe.method_name}": not method_of(recipe).takes_images,
        "train.parallel: fsdp": recipe.train.parallel == "fsdp",
    }
    if rows.has_images and (setting := next((name for name, is_set in settings.items() if is_set), None)):
        row = rows[int(np.flatnonzero(rows.column("images")[:, 0])[0])]
        raise InputError(f"{row.where}: the row has an image, and `{setting}` trains on text only.")
    return rows


def _hold_out(dataset: Dataset, fraction: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """Marks the eval rows. Rows with the same first question stay together, unless few questions make that crude."""
    if len(dataset) < 2:
        raise InputError("`data.eval` holds out a share of the rows, but there is only one. Remove it, or add rows.")
    wanted = min(max(round(fraction * len(dataset)), 1), len(dataset) - 1)
    for keys in (dataset.column("topic"), dataset.column("digest"), dataset.picks):
        _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        held, missing = np.zeros(len(sizes), dtype=np.bool_), wanted
        for group in random.permutation(len(sizes)):
            if sizes[group] <= missing:
                held[group], missing = True, missing - sizes[group]
            if not missing:
                break
        if missing <= wanted // 4:
            break
    return held[group_of]


def _mix(dataset: Dataset, sources: list[Source], random: np.random.Generator) -> Dataset:
    """Takes each source's rows `weight` times: all of them for each whole unit, and a sample for the rest."""
    ends = np.cumsum([len(store) for store in dataset.stores])
    picks = []
    for source, rows in zip(sources, np.split(dataset.picks, np.searchsorted(dataset.picks, ends[:-1])), strict=True):
        if source.weight * len(rows) > 10**9:
            raise InputError(f"{source.path or source.hub}: a `weight` of {source.weight:g} makes over a billion rows.")
        if len(rows):
            whole, rest = divmod(max(round(source.weight * len(rows)), 1), len(rows))
            picks += [np.tile(rows, whole), np.sort(random.choice(rows, rest, replace=False))]
    return Dataset(dataset.stores, np.concatenate(picks))


def _tell(summary: dict[str, Any]) -> None:
    for part in filter(None, (summary["train"], summary["eval"])):
        for source in part["sources"]:
            log.info(describe_source(source))
        for line in describe_changes(part):
            log.warning(line)
    if mode := thinking_mode(summary):
        log.info(f"thinking is {mode}")
    if summary["overlap"] and (seen := summary["overlap"]["rows"]):
        log.warning(f"{seen:,} eval row(s) are also trained on, so the eval loss is too hopeful.")
