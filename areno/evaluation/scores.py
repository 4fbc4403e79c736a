"""`areno eval`: how a tuned model and the one it started from do on held-out rows."""

import logging
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from areno.data import Encoder, Prepared, only_corrected, prepare
from areno.engine import Needs
from areno.errors import InputError
from areno.models.precision import autocast
from areno.models.saved import SavedModel
from areno.recipe import Method, Recipe, method_of
from areno.recipe.from_python import FUNCTION
from areno.recipe.schema import Source
from areno.rl.episodes import Scribe
from areno.rl.rewards import Rewards
from areno.runs.held_out import HeldOut, by_source, saved_held_out
from areno.runs.origin import check_origin
from areno.trainer.distributed.devices import Devices
from areno.trainer.held_out import ROWS_AT_ONCE
from areno.trainer.learner import Learner
from areno.trainer.memory import MemoryPlan
from areno.trainer.quiz import Quiz
from areno.trainer.scorer import Scorer

log = logging.getLogger(__name__)


def score_models(saved: SavedModel, data: Path | None, *, asked: int, max_new_tokens: int | None) -> dict[str, Any]:
    """Metrics under "base" and "tuned", or under "model" where `saved` is not a run.

    The loss is over all rows. Answers are generated for `asked` of them.
    """
    held_out, method = _rows_in(data, saved) if data else _held_out(saved), method_of(saved.recipe)
    quiz = Quiz(held_out, asked, saved.encoder, saved.recipe)
    rewards = _rewards(method, saved.encoder) if quiz.turns else None
    scores: dict[str, Any] = {"rows": sum(map(len, held_out.values())), "answered": quiz.row_count}
    if quiz.call_count:
        scores["tool_calls"] = quiz.call_count
    for name in _models(saved):
        log.info("scoring the %s", name if name == "model" else f"{name} model")
        model = saved.load(tuned=name != "base")
        with autocast(saved.device, saved.dtype):
            scores[name] = _likelihood(model, saved, held_out) if method.rows.has_answers else {}
            if quiz.turns:
                scores[name] |= quiz.scores(quiz.answer(model, quiz.turns, max_new_tokens), rewards)
        del model
    return scores


def _models(saved: SavedModel) -> list[str]:
    """The tuned model goes first, because a run that has not finished is refused when it is loaded."""
    if not saved.run:
        return ["model"]
    try:
        check_origin(saved.run, tuned=False)
    except InputError as error:
        log.warning("only the tuned model is scored. To score the other, %s", error)
        return ["tuned"]
    return ["tuned", "base"]


def _rewards(method: Method, encoder: Encoder) -> Rewards | None:
    if any(reward.name.startswith(FUNCTION) for reward in method.rewards):
        log.info("the reward is left out, since a run cannot keep the functions that were given to `areno.train`")
        return None
    return Rewards(method.rewards, Scribe(encoder)) if method.rewards else None


def _held_out(saved: SavedModel) -> HeldOut:
    recipe = saved.recipe
    if not saved.run or not recipe.data.eval:
        raise InputError("there are no held-out rows to score. Name a file with --data")
    if kept := saved_held_out(saved.run.home):
        return kept
    # A copy of a result has no rows, and neither has a run of the first release.
    data, record = _prepared(recipe, saved), saved.run.record
    assert data.eval
    if data.hash != record["data_hash"] and not only_corrected(record["data"], data.summary):
        if not isinstance(recipe.data.eval, list):
            raise InputError(
                f"the data has changed since {saved.run.home} was trained, so the same share of it would hold rows "
                "that were trained on. Put the earlier files back, or name the rows to score with --data"
            )
        log.warning("the data has changed since the run, so these rows may not be those of its own evaluations")
    return by_source(data.eval, recipe)


def _rows_in(file: Path, saved: SavedModel) -> HeldOut:
    recipe = saved.recipe.model_copy(deep=True)
    recipe.data.train, recipe.data.eval = [Source(path=str(file), columns=recipe.data.train[0].columns)], None
    data = _prepared(recipe, saved)
    for reason, tally in data.summary["train"]["dropped"].items():
        log.warning("%d row(s) left out: %s (first at %s)", tally["count"], reason, tally["first"][0])
    return by_source(data.train, recipe)


def _prepared(recipe: Recipe, saved: SavedModel) -> Prepared:
    return prepare(recipe, saved.encoder.tokenizer, quiet=True, earlier=saved.run.record["data"] if saved.run else None)


def _likelihood(model: Any, saved: SavedModel, held_out: HeldOut) -> dict[str, float]:
    """Of the answers in the data; of a preference pair, the chosen one."""
    learner = Learner(Scorer(model, saved.dtype, Needs()), saved.encoder.tokenizer, Devices(), MemoryPlan())
    totals, tokens, preferred = dict.fromkeys(held_out, 0.0), dict.fromkeys(held_out, 0), []
    for source, rows in held_out.items():
        for start in range(0, len(rows), ROWS_AT_ONCE):
            for chosen, *rejected in learner.logprobs(rows[start : start + ROWS_AT_ONCE]):
                totals[source] -= chosen.double().sum().item()
                tokens[source] += len(chosen)
                preferred += [bool(chosen.sum() > other.sum()) for other in rejected]
    loss = sum(totals.values()) / sum(tokens.values())
    by_name = {f"loss/{source}": totals[source] / tokens[source] for source in held_out if len(held_out) > 1}
    metrics = {"loss": loss, **by_name, "perplexity": math.exp(min(loss, 700))}
    return metrics | ({"prefers_chosen": fmean(preferred)} if preferred else {})
