"""`areno eval`: how a tuned model and the one it started from do on held-out rows."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from areno.data import Dataset, Encoder, Row, prepare
from areno.data.sample import is_classifier
from areno.engine import Needs
from areno.errors import InputError
from areno.inference.generation import generate
from areno.inference.questions import question, room
from areno.models.precision import autocast
from areno.models.saved import SavedModel
from areno.recipe import Method, method_of
from areno.recipe.from_python import FUNCTION
from areno.recipe.schema import Source
from areno.rl import answers
from areno.rl.rewards import MATCHERS, Rewards
from areno.trainer.distributed.devices import Devices
from areno.trainer.learner import Learner
from areno.trainer.memory import MemoryPlan
from areno.trainer.scorer import Scorer

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 512


def score_models(saved: SavedModel, data: Path | None, *, asked: int, max_new_tokens: int | None) -> dict[str, Any]:
    """Metrics under "base" and "tuned", or under "model" where `saved` is not a run.

    The loss is over all rows. Answers are generated for the first `asked` of them.
    """
    rows, method = _held_out(saved, data), method_of(saved.recipe)
    if any(reward.name.startswith(FUNCTION) for reward in method.rewards):
        log.info("the reward is left out, since a run cannot keep the functions that were given to `areno.train`")
        method = replace(method, rewards=())
    prompted = (row for row in rows if question(row, saved.encoder, method.new_tokens).ids)
    quiz = list(islice(prompted, asked))
    scores: dict[str, Any] = {"rows": len(rows), "answered": len(quiz)}
    # The tuned model goes first, because a run that has not finished is refused when it is loaded.
    for name in ("tuned", "base") if saved.run else ("model",):
        log.info("scoring the %s", name if name == "model" else f"{name} model")
        model = saved.load(tuned=name != "base")
        with autocast(saved.device, saved.dtype):
            likelihood = _likelihood(model, saved, rows) if method.rows.has_answers else {}
            scores[name] = likelihood | _accuracy(model, saved.encoder, method, quiz, max_new_tokens)
        if is_classifier(saved.recipe) and quiz:
            scores[name].pop("final_number", None)
            scores[name]["accuracy"] = scores[name].pop("exact_match")
        del model
    return scores


def _held_out(saved: SavedModel, file: Path | None) -> Dataset:
    recipe, tokenizer = saved.recipe.model_copy(deep=True), saved.encoder.tokenizer
    earlier = saved.run.record["data"] if saved.run else None
    if file is None:
        if not recipe.data.eval or (rows := prepare(recipe, tokenizer, quiet=True, earlier=earlier).eval) is None:
            raise InputError("there are no held-out rows to score. Name a file with --data")
        return rows
    recipe.data.train, recipe.data.eval = [Source(path=str(file), columns=recipe.data.train[0].columns)], None
    data = prepare(recipe, tokenizer, quiet=True, earlier=earlier)
    for reason, tally in data.summary["train"]["dropped"].items():
        log.warning("%d row(s) left out: %s (first at %s)", tally["count"], reason, tally["first"][0])
    return data.train


def _likelihood(model: Any, saved: SavedModel, rows: Dataset) -> dict[str, float]:
    """Of the answers in the data; of a preference pair, the chosen one."""
    learner = Learner(Scorer(model, saved.dtype, Needs()), saved.encoder.tokenizer, Devices(), MemoryPlan())
    total, tokens, preferred, remaining = 0.0, 0, [], iter(rows)
    while chunk := list(islice(remaining, ROWS_AT_ONCE)):
        for chosen, *rejected in learner.logprobs(chunk):
            total, tokens = total - chosen.double().sum().item(), tokens + len(chosen)
            preferred += [bool(chosen.sum() > other.sum()) for other in rejected]
    metrics = {"loss": total / tokens, "perplexity": math.exp(min(total / tokens, 700))}
    return metrics | ({"prefers_chosen": fmean(preferred)} if preferred else {})


def _accuracy(
    model: Any, encoder: Encoder, method: Method, rows: Sequence[Row], max_new_tokens: int | None
) -> dict[str, float]:
    """Of greedy answers, by each matcher that all the rows' own answers would pass."""
    if not rows:
        return {}
    questions = [question(row, encoder, method.new_tokens) for row in rows]
    prompts = [own.ids for own in questions]
    limit = min(max_new_tokens or max(32, *(own.length for own in questions)), max(room(model, prompts), 1))
    completions = generate(model, prompts, stop_ids=encoder.stop_ids, max_new_tokens=limit)
    texts = [completion.text(encoder.tokenizer) for completion in completions]

    metrics = {}
    references = [own.reference for own in questions if own.reference is not None]
    if len(references) == len(rows):
        for name, matches in MATCHERS.items():
            if all(map(matches, references, references)):
                metrics[name] = fmean(map(matches, texts, references))
        if all(map(answers.valid_json, references)):
            metrics["valid_json"] = fmean(map(answers.valid_json, texts))
    if method.rewards:
        rewards = Rewards(method.rewards)
        earned = (rewards(text, row.fields, row.where) for text, row in zip(texts, rows, strict=True))
        metrics["reward"] = fmean(map(rewards.total, earned))
    return metrics | {"cut_off": fmean(completion.truncated for completion in completions)}
