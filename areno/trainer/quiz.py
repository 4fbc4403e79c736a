"""Scoring a model's greedy answers to held-out rows, during training and in `areno eval`."""

import logging
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from statistics import fmean
from typing import Any, NamedTuple

from areno.data import Encoder, Row
from areno.data.sample import is_classifier
from areno.inference.generation import Sampler
from areno.inference.questions import Question, questions, room
from areno.recipe import Method, Recipe, method_of
from areno.rl import answers
from areno.rl.episodes import Episode, Player
from areno.rl.rewards import Rewards
from areno.rl.tool_calls import Call, compare
from areno.rl.tool_use import player_for
from areno.runs.held_out import HeldOut

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    row: Row
    question: Question
    calls: list[Call]
    """The tool calls that the data has there."""


class Quiz:
    """The last answer of each of `count` rows, and each earlier answer that calls a tool. The sources take turns."""

    def __init__(self, held_out: HeldOut, count: int, encoder: Encoder, recipe: Recipe) -> None:
        self._classifies, method = is_classifier(recipe), method_of(recipe)
        self.encoder, self.player = encoder, player_for(method, encoder) if count else Player(encoder)
        if count and not self.player.read:
            log.warning("tool calls, if the data has any, are not scored: this chat template's cannot be read back")
        rows = filter(None, chain.from_iterable(zip_longest(*held_out.values())))
        asked = list(islice(filter(None, (self._turns(row, method) for row in rows)), count))
        self.row_count, self.turns = len(asked), list(chain.from_iterable(asked))
        self.call_count = sum(len(turn.calls) for turn in self.turns)

    def answer(self, model: Any, turns: Sequence[Turn], limit: int | None = None, **options: Any) -> list[Episode]:
        """To some of `self.turns`. The default `limit` on tokens is the same for any share of them."""
        prompts = [turn.question.ids for turn in self.turns]
        limit = min(limit or max(32, *(turn.question.length for turn in self.turns)), max(room(model, prompts), 1))
        rows = [turn.row for turn in turns]
        with Sampler(model, **options).sampling() as complete:
            if self.player.environment:
                return self.player.play(rows, [row.index for row in rows], complete, limit)
            prompts, images = [turn.question.ids for turn in turns], [turn.question.images for turn in turns]
            completions = complete(prompts, stop_ids=self.encoder.stop_ids, max_new_tokens=limit, images=images)
        return list(map(self.player.answered, rows, completions))

    def scores(self, episodes: Sequence[Episode], rewards: Rewards | None = None) -> dict[str, float]:
        """Of the answers to all of `self.turns`."""
        texts = [episode.text for episode in episodes]
        scores = self._text_scores(texts) | self._call_scores(texts)
        if rewards:
            scores["reward"] = fmean([own.total for own in rewards(episodes) if own.total is not None] or [0])
        scores |= {name: fmean(episode.counts[name] for episode in episodes) for name in episodes[0].counts}
        return scores | {"cut_off": fmean(episode.truncated for episode in episodes)}

    def _turns(self, row: Row, method: Method) -> list[Turn]:
        turns = []
        for question in () if row.is_rejected else questions(row, self.encoder, method.new_tokens):
            calls = [call for call in self._calls(question.reference or "") if call.arguments is not None]
            turns.append(Turn(row, question, calls))
        return [turn for turn in turns if turn.question.ids and (turn.calls or turn is turns[-1])]

    def _calls(self, text: str) -> list[Call]:
        return self.player.read(text, None) if self.player.read else []

    def _text_scores(self, texts: Sequence[str]) -> dict[str, float]:
        """By each matcher that all the rows' own answers would pass."""
        pairs = [
            (text, turn.question.reference) for text, turn in zip(texts, self.turns, strict=True) if not turn.calls
        ]
        references = [reference for _, reference in pairs if reference]
        if not pairs or len(references) < len(pairs):
            return {}
        texts, scores = [text for text, _ in pairs], {}
        if self._classifies:
            return {"accuracy": fmean(map(answers.exact_match, texts, references))}
        for name, matches in answers.MATCHERS.items():
            if all(map(matches, references, references)):
                scores[name] = fmean(map(matches, texts, references))
        if all(map(answers.valid_json, references)):
            scores["valid_json"] = fmean(map(answers.valid_json, texts))
        return scores

    def _call_scores(self, texts: Sequence[str]) -> dict[str, float]:
        if not self.call_count:
            return {}
        matches = [compare(self._calls(text), turn.calls) for text, turn in zip(texts, self.turns, strict=True)]
        total, named, exact = map(sum, zip(*matches, strict=True))
        return {"tool_name": named / total, "tool_call": exact / total}
