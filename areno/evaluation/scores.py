"""`areno eval`: how a tuned model and the one it started from do on held-out rows."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from areno.data import Prepared, only_corrected, prepare
from areno.engine import Needs
from areno.errors import InputError
from areno.models.precision import autocast
from areno.models.saved import SavedModel
from areno.models.vision.tower import tower_of
from areno.objectives import dpo
from areno.recipe import Method, Recipe, method_of
from areno.recipe.from_python import FUNCTION
from areno.recipe.schema import Dpo, Source
from areno.rl.episodes import Player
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
    rewards = _rewards(method, quiz.player) if quiz.turns else None
    scores: dict[str, Any] = {"rows": sum(map(len, held_out.values())), "answered": quiz.row_count}
    if quiz.call_count:
        scores["tool_calls"] = quiz.call_count
    logprobs = {}
    for name in _models(saved):
        log.info("scoring the %s", name if name == "model" else f"{name} model")
        model = saved.load(tuned=name != "base")
        with autocast(saved.device, saved.dtype):
            logprobs[name] = _logprobs(model, saved, held_out) if method.rows.has_answers else {}
            scores[name] = _likelihood(logprobs[name])
            if quiz.turns:
                scores[name] |= quiz.scores(quiz.answer(model, quiz.turns, max_new_tokens), rewards)
        del model
    if "rejected" in method.rows.sequences and ("base" in logprobs or not saved.recipe.dpo.has_reference):
        for name, own in logprobs.items():
            scores[name]["prefers_chosen"] = _pair_accuracy(saved.recipe.dpo, own, logprobs.get("base", own))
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


def _rewards(method: Method, player: Player) -> Rewards | None:
    if any(reward.name.startswith(FUNCTION) for reward in method.rewards):
        log.info("the reward is left out, since a run cannot keep the functions that were given to `areno.train`")
        return None
    return Rewards(method.rewards, player) if method.rewards or method.environment else None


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


def _logprobs(model: Any, saved: SavedModel, held_out: HeldOut) -> dict[str, Tensor]:
    """For each source, [rows, sides, 2]: an answer's log-probability and its tokens. A lone bad answer is left out."""
    learner = Learner(Scorer(model, saved.dtype, Needs()), saved.encoder.tokenizer, Devices(), MemoryPlan())
    if any(row.images for rows in held_out.values() for row in rows):
        learner.scorer.tower = tower_of(model)
    found = {}
    for source, rows in held_out.items():
        good = [row for row in rows if not row.is_rejected]
        chunks = (learner.logprobs(good[start : start + ROWS_AT_ONCE]) for start in range(0, len(good), ROWS_AT_ONCE))
        if sums := [[[side.double().sum().item(), len(side)] for side in sides] for own in chunks for sides in own]:
            found[source] = torch.tensor(sums, dtype=torch.float64)
    return found


def _likelihood(logprobs: dict[str, Tensor]) -> dict[str, float]:
    """Of the answers in the data; of a preference pair, the chosen one."""

    def loss(rows: Tensor) -> float:
        total, tokens = rows[:, 0].sum(0).tolist()
        return -total / tokens

    if not logprobs:
        return {}
    mean = loss(torch.cat(list(logprobs.values())))
    by_name = {f"loss/{source}": loss(rows) for source, rows in logprobs.items() if len(logprobs) > 1}
    return {"loss": mean, **by_name, "perplexity": math.exp(min(mean, 700))}


def _pair_accuracy(settings: Dpo, policy: dict[str, Tensor], reference: dict[str, Tensor]) -> float:
    (answers, lengths), (starting, _) = (torch.cat(list(own.values())).unbind(2) for own in (policy, reference))
    return dpo.accuracy(dpo.rewards(settings, answers, starting, lengths)).mean().item()
