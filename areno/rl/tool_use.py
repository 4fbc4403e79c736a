"""Episodes of several turns: the model calls an environment's tools, reads their results, and goes on.

An episode is one sequence that only grows. The model's turns stay the ids that it sampled. Between them stand the ids
that the chat template writes from the end of a call, through its results, to the start of the next turn.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from areno.data import Encoder, Row
from areno.data.messages import Message
from areno.errors import InputError
from areno.recipe import Method
from areno.rl.environment import FAULTS, Environment
from areno.rl.episodes import Complete, Episode, Player, assistant
from areno.rl.tool_calls import Call

if TYPE_CHECKING:
    from areno.inference.completion import Completion

CHARACTERS_PER_TOKEN = 200
"""No text has more, so the rest of a longer result need not be tokenized to see that it does not fit."""


def player_for(method: Method, encoder: Encoder) -> Player:
    if method.environment is None:
        return Player(encoder)
    return ToolPlayer(encoder, Environment(method.environment), method.max_turns)


class ToolPlayer(Player):
    environment: Environment

    def __init__(self, encoder: Encoder, environment: Environment, max_turns: int) -> None:
        super().__init__(encoder)
        self.environment, self.max_turns = environment, max_turns
        trial = [{"role": "tool", "name": environment.tools[0]["function"]["name"], "content": "70707"}]
        if self.read is None or "70707" not in encoder.tokenizer.decode(self._between_turns(trial, {})):
            raise InputError(
                "An environment needs a chat template whose tool calls areno can read, and which ends a call with a "
                "stop token. Name another as `data.chat_template`."
            )

    def begin(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Episode]:
        episodes = []
        for row, (instance, addition) in zip(rows, self.environment.start(rows, seeds), strict=True):
            *earlier, last = row.chat["prompt"]
            episodes.append(self.asked(row, [*earlier, last | {"content": last["content"] + addition}], instance))
        return episodes

    def asked(self, row: Row, prompt: list[Message], instance: Any) -> Episode:
        """An episode that is yet to be played, on an instance that is ready."""
        ids = self.encoder.prompt(prompt, self.environment.tools, row.chat["variables"])
        counts = dict.fromkeys(["turns", "calls", *FAULTS, "out_of_turns"], 0)
        return Episode(row, prompt, ids, self.environment.tools, environment=instance, counts=counts)

    def play(self, rows: Sequence[Row], seeds: Sequence[int], complete: Complete, limit: int) -> list[Episode]:
        episodes = self.begin(rows, seeds)
        self.go_on(episodes, seeds, complete, limit)
        return episodes

    def go_on(self, episodes: Sequence[Episode], seeds: Sequence[int], complete: Complete, limit: int) -> None:
        """Until each has a turn without a call, `max_turns` turns, or `limit` tokens with those of the results."""
        turn_seeds = {
            episode: np.random.SeedSequence(seed).generate_state(self.max_turns).tolist()
            for episode, seed in zip(episodes, seeds, strict=True)
        }
        playing, turn = list(episodes), 0
        while playing:
            completions = complete(
                [episode.prompt_ids + episode.ids for episode in playing],
                seeds=[turn_seeds[episode][turn] for episode in playing],
                stop_ids=self.encoder.stop_ids,
                max_new_tokens=[limit - len(episode.ids) for episode in playing],
            )
            turn += 1
            calls = {own: self._take(own, new) for own, new in zip(playing, completions, strict=True)}
            playing = [
                episode for episode, results in self._answer(calls, limit) if self._resume(episode, results, limit)
            ]

    def _take(self, episode: Episode, completion: "Completion") -> list[Call]:
        """Adds the turn. Gives its calls, unless it is cut off."""
        calls = self.add_turn(episode, completion.ids, truncated=completion.truncated)
        episode.logprobs += completion.logprobs
        episode.counts["turns"] += 1
        return [] if completion.truncated else calls

    def _answer(self, calls: dict[Episode, list[Call]], limit: int) -> Iterator[tuple[Episode, list[Message]]]:
        """Makes the calls, and gives each episode that had any with their results."""
        calling = [episode for episode, own in calls.items() if own]
        replies = self.environment.respond([(episode.environment, calls[episode]) for episode in calling])
        for episode, own in zip(calling, replies, strict=True):
            results = []
            for call, reply in zip(calls[episode], own, strict=True):
                name, text = call.name or "unknown", reply.text[: CHARACTERS_PER_TOKEN * limit]
                results.append({"role": "tool", "name": _whole_characters(name), "content": _whole_characters(text)})
                for counted in filter(None, ("calls", reply.fault)):
                    episode.counts[counted] += 1
            episode.messages += results
            yield episode, results

    def _resume(self, episode: Episode, results: list[Message], limit: int) -> bool:
        """Puts the results before the model, if it has a turn and a token left."""
        if episode.counts["turns"] == self.max_turns:
            episode.counts["out_of_turns"] = 1
            return False
        ids = self._shown(results, episode.row.chat["variables"])
        if len(episode.ids) + len(ids) >= limit:
            episode.truncated = True
            return False
        episode.ids += ids
        episode.sampled += [False] * len(ids)
        return True

    def _shown(self, results: list[Message], variables: dict[str, Any]) -> list[int]:
        """Some templates take one call in a turn, and some tokenizers cannot write a control token as text."""
        joined = results[0] | {"content": "\n".join(result["content"] for result in results)}
        for form in (results, [joined]):
            with suppress(InputError):
                return self._between_turns(form, variables)
        return self._between_turns(
            [joined | {"name": "unknown", "content": "Error: the result cannot be shown."}], variables
        )

    def _between_turns(self, results: list[Message], variables: dict[str, Any]) -> list[int]:
        """The template's ids after the stop token of a turn with these results.

        The model's own turn is not rendered again. Two stand-ins that differ in their last call show where it ends.
        """

        def prompt(mark: str) -> list[int]:
            calls = [Call(result["name"], {"x": mark if result is results[-1] else ""}) for result in results]
            messages = [{"role": "user", "content": "Hello"}, assistant("", calls), *results]
            return self.encoder.prompt(messages, self.environment.tools, variables)

        from_mark = dropwhile(lambda pair: pair[0] == pair[1], zip_longest(prompt("a"), prompt("b")))
        rest = [token for token, _ in from_mark if token is not None]
        return next((rest[at + 1 :] for at, token in enumerate(rest) if token in self.encoder.stop_ids), [])


def _whole_characters(text: str) -> str:
    """Without the halves of surrogate pairs that JSON can spell, and that no tokenizer takes."""
    return text.encode(errors="replace").decode()
