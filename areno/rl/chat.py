"""`areno chat --tools`: a conversation in which each of the model's answers is an episode, as in training."""

from collections.abc import Callable, Sequence
from typing import Any

from areno.data import Row
from areno.inference.chat import Chat
from areno.models.saved import SavedModel
from areno.recipe.schema import Environment as Settings
from areno.rl.environment import Environment
from areno.rl.tool_use import ToolPlayer


class ToolChat(Chat):
    """One instance of the environment lasts as long as the history does. `row` has the columns for its `reset`."""

    def __init__(self, saved: SavedModel, tools: str, row: dict[str, Any], **options: Any) -> None:
        grpo = saved.recipe.grpo
        settings = Settings.model_validate(
            (grpo.environment.model_dump() if grpo.environment else {}) | {"name": tools}
        )
        self._player, self._columns = ToolPlayer(saved.encoder, Environment(settings), grpo.max_turns), row
        self._instance: Any = None
        super().__init__(saved, **options)

    def reply(self, text: str, show: Callable[[str], None], seed: int) -> bool:
        prompt = [*self.opening, *self.history, {"role": "user", "content": text}]
        chat: dict[str, Any] = {"prompt": prompt, "answer": None, "tools": None, "variables": {}}
        row = Row((), "--row", 1, fields={"prompt": prompt} | self._columns, chat=chat)
        episode = (
            self._player.asked(row, prompt, self._instance) if self.history else self._player.begin([row], [seed])[0]
        )
        told = 0

        def show_results() -> None:
            nonlocal told
            results = [message for message in episode.messages[told:] if message["role"] == "tool"]
            show("".join(f"\n[{result['name']}] {result['content']}" for result in results) + "\n" * bool(results))
            told = len(episode.messages)

        def complete(
            prompts: Sequence[list[int]], seeds: Sequence[int], max_new_tokens: Sequence[int], **_: Any
        ) -> Any:
            show_results()
            return [write(prompts[0], max_new_tokens[0], seeds[0])]

        with self.writing(show) as write:
            self._player.go_on([episode], [seed], complete, self.limit(episode.prompt_ids))
        show_results()
        # A message's text spells its calls too, and the template would write them a second time.
        turns = [own | {"content": ""} if "tool_calls" in own else own for own in episode.messages]
        self.history += [episode.prompt[-1], *turns]
        self._instance = episode.environment
        return not episode.truncated
