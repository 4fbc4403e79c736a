"""What a model wrote after a prompt: as the ids that it sampled, as text, and as messages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from areno.data import Encoder, Row, TokenSequence, prompt_and_answer
from areno.data.chat.template import Tools
from areno.data.messages import Message
from areno.rl.tool_calls import Call, Reader, call_reader

if TYPE_CHECKING:
    from areno.inference.completion import Completion
    from areno.rl.environment import Environment

Complete = Callable[..., list["Completion"]]
"""What `Sampler.sampling` gives."""


@dataclass(eq=False)
class Episode:
    """One attempt at a row."""

    row: Row
    prompt: list[Message]
    prompt_ids: list[int]
    tools: Tools
    messages: list[Message] = field(default_factory=list)
    """What followed the prompt."""
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)
    """For each of `ids`, whether the model wrote it."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's, of those that it wrote."""
    calls: list[Call] = field(default_factory=list)
    text: str = ""
    """The model's last turn, without the stop token."""
    truncated: bool = False
    environment: Any = None
    """The instance whose tools it calls, if it has any."""
    counts: dict[str, int] = field(default_factory=dict)
    """With an environment: its turns, its calls and their faults."""

    def __getstate__(self) -> dict[str, Any]:
        """The instance stays in the process that played the episode."""
        return vars(self) | {"environment": None}

    @classmethod
    def of(cls, row: Row) -> "Episode":
        """Before the model has written anything."""
        return cls(row, row.chat.get("prompt", []), row.sequences[0].ids.tolist(), row.chat.get("tools"))

    @property
    def sequence(self) -> TokenSequence:
        """From the sampled ids themselves: their text might be tokenized another way."""
        trained = [False] * len(self.prompt_ids) + self.sampled
        ids = np.array(self.prompt_ids + self.ids, dtype=np.int32)
        return TokenSequence(ids, np.array(trained), images=tuple(self.row.images))

    @property
    def transcript(self) -> str:
        """All that followed the prompt, to be read by a person."""
        turns = (
            f"[{own['name']}] {own['content']}" if own["role"] == "tool" else own["content"] for own in self.messages
        )
        return "\n".join(turns) + " …" * self.truncated


class Player:
    """Has a model answer rows in one turn, and reads its tool calls in the syntax of its chat template."""

    environment: "Environment | None" = None

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    @cached_property
    def read(self) -> Reader | None:
        return call_reader(self.encoder)

    def begin(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[Episode]:
        return list(map(Episode.of, rows))

    def play(self, rows: Sequence[Row], seeds: Sequence[int], complete: Complete, limit: int) -> list[Episode]:
        """An episode for each row, of at most `limit` tokens."""
        prompts = [row.sequences[0].ids.tolist() for row in rows]
        images = [row.images for row in rows]
        completions = complete(
            prompts, seeds=seeds, stop_ids=self.encoder.stop_ids, max_new_tokens=limit, images=images
        )
        return list(map(self.answered, rows, completions))

    def answered(self, row: Row, completion: "Completion") -> Episode:
        episode = Episode.of(row)
        self.add_turn(episode, completion.ids, truncated=completion.truncated)
        episode.logprobs += completion.logprobs
        return episode

    def as_if_answered(self, row: Row, answer: Message) -> Episode:
        """The episode in which the model writes this very message."""
        (episode,) = self.begin([row], [0])
        text = self.encoder.render_conversation([*episode.prompt, answer], episode.tools, row.chat["variables"])
        [sequences] = self.encoder.encode([text])
        _, ids = prompt_and_answer(sequences[-1])
        self.add_turn(episode, ids, truncated=not ids or ids[-1] not in self.encoder.stop_ids)
        return episode

    def add_turn(self, episode: Episode, ids: list[int], *, truncated: bool) -> list[Call]:
        """Gives the calls that the turn makes."""

        def decoded(**options: Any) -> str:
            words = ids if truncated else ids[:-1]
            return self.encoder.tokenizer.decode(words, clean_up_tokenization_spaces=False, **options)

        episode.text, episode.truncated = decoded(), truncated
        calls = self.read(episode.text, episode.tools) if self.read else []
        episode.messages.append(assistant(decoded(skip_special_tokens=True), calls))
        episode.ids += ids
        episode.sampled += [True] * len(ids)
        episode.calls += calls
        return calls


def assistant(text: str, calls: list[Call]) -> Message:
    """In OpenAI's form, with the calls that could be read."""
    listed = [{"type": "function", "function": call._asdict()} for call in calls if call.arguments is not None]
    return {"role": "assistant", "content": text} | ({"tool_calls": listed} if listed else {})
