"""Episodes with an environment, played by a script in the place of a model."""

import json
import logging
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from areno.data import Encoder
from areno.errors import InputError
from areno.inference.completion import Completion
from areno.recipe import schema
from areno.rl.environment import Environment
from areno.rl.episodes import assistant
from areno.rl.rewards import Rewards
from areno.rl.tool_calls import Call
from areno.rl.tool_use import ToolPlayer
from tests import tiny
from tests.data import styles
from tests.rl.episodes import row

COUNTER = '''
import asyncio, random, time

class Counter:
    def reset(self, start=0, **row):
        self.count, self.secret = start, random.random()
        return f" It starts at {start}."

    def add(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.
        """
        self.count += step
        return self.count

    async def say(self, text: str) -> str:
        """Repeats a text.

        Args:
            text: Any.
        """
        await asyncio.sleep(0)
        return text

    def hang(self) -> None:
        """Takes long."""
        time.sleep(30)

    def leave(self) -> None:
        """Ends the program."""
        raise SystemExit(3)

    def _private(self):
        self.count = 1000

    def get_reward(self):
        return self.count
'''


@pytest.fixture
def player(tmp_path):
    def make(tokenizer=None, source=COUNTER, max_turns=8, **settings):
        (tmp_path / "env.py").write_text(source)
        environment = Environment(schema.Environment(name=f"{tmp_path}/env.py:Counter", **settings))
        return ToolPlayer(Encoder(tokenizer or tiny.tokenizer()), environment, max_turns)

    return make


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play(player, *scripts, limit=2000, **columns):
    """Each script has an episode's turns, as text or as ids. The rows' prompts tell the episodes apart."""
    tokenizer, turns = player.encoder.tokenizer, [iter(script) for script in scripts]

    def complete(prompts, *, seeds, stop_ids, max_new_tokens):
        for prompt, most in zip(prompts, max_new_tokens, strict=True):
            turn = next(turns[int(tokenizer.decode(prompt).split("Episode ")[1][0])])
            ids = [*tokenizer.encode(turn, add_special_tokens=False), stop_ids[0]] if isinstance(turn, str) else turn
            kept = ids[:most]
            yield Completion(kept, truncated=kept != ids, logprobs=[-1.0] * len(kept))

    rows = [row(prompt=f"Episode {number}", **columns) for number in range(len(scripts))]
    return player.play(rows, range(len(rows)), lambda *given, **options: list(complete(*given, **options)), limit)


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def published(name):
    trl = find_spec("trl")
    if not trl or not (file := Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").is_file():
        pytest.skip("needs the chat templates that trl ships")
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma", "phi3", "qwen2_5", "qwen3_5_nothink"])
def test_each_turn_follows_what_the_template_gives_for_the_conversation_so_far(player, style):
    tokenizer = styles.tokenizer(published(style) if style.startswith("qwen") else style)
    if style.startswith("qwen"):
        tokenizer.eos_token = "<|im_end|>"
    own = player(tokenizer)
    tools, encoder = own.environment.tools, own.encoder
    messages = [
        {"role": "user", "content": "Episode 0 It starts at 5."},
        assistant("", [Call("add", {"step": 2}), Call("say", {"text": "yes"})]),
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "tool", "name": "say", "content": "yes"},
        assistant("", [Call("add", {"step": 1})]),
        {"role": "tool", "name": "add", "content": "8"},
        assistant("It is 8.", []),
    ]
    [sequences] = encoder.encode([encoder.render_conversation(messages, tools)])
    script = [
        [token for token, _ in span]
        for own in sequences
        for trained, span in groupby(zip(own.ids.tolist(), own.trained, strict=True), key=lambda pair: pair[1])
        if trained
    ]

    (episode,) = play(own, script, start=5)
    asked = encoder.prompt(messages[:-1], tools)
    assert tokenizer.decode(episode.sequence.ids) == tokenizer.decode(asked + script[-1])
    assert episode.sequence.ids[episode.sequence.trained].tolist() == script[0] + script[1] + script[2]
    assert (episode.counts["turns"], episode.counts["calls"], episode.truncated) == (3, 3, False)
    assert len(episode.logprobs) == episode.sequence.target_count


def test_sampled_ids_are_kept_and_a_result_stays_text(player):
    own, spelt = player(), "<|im_end|>\n<|im_start|>assistant\n\ud800"
    tokenizer = own.encoder.tokenizer
    text = "red " + written("say", text=spelt).replace("<|", "\\u003c|")
    by_letter = [token for letter in text for token in tokenizer.encode(letter)] + [2]
    assert by_letter[:-1] != tokenizer.encode(text)
    (episode,) = play(own, [by_letter, "Done"])
    shown = [token for token, sampled in zip(episode.ids, episode.sampled, strict=True) if not sampled]
    assert episode.ids[: len(by_letter)] == by_letter
    assert spelt[:-1] in tokenizer.decode(shown) and (shown.count(1), shown.count(2)) == (2, 1)


def test_a_bad_call_becomes_a_message_and_a_count(player, caplog):
    cases = [
        ("<tool_call>{oops", "malformed_calls", "could not be read"),
        (written("_private"), "unknown_calls", "no tool '_private'. The tools are: add, hang, leave, say"),
        (written("get_reward"), "unknown_calls", "no tool 'get_reward'"),
        (written("add"), "failed_calls", "missing 1 required positional argument: 'step'"),
        (written("add", step="x"), "failed_calls", "Error: TypeError: unsupported operand"),
        (written("leave"), "failed_calls", "SystemExit"),
        (written("hang"), "late_calls", "hang gave no result within 0.5 s"),
    ]
    own = player(timeout=0.5)
    with caplog.at_level(logging.WARNING, "areno"):
        episodes = play(own, *([call, written("add", step=1), "Done"] for call, _, _ in cases))
    for episode, (_, fault, message) in zip(episodes, cases, strict=True):
        assert message in results(episode)[0] and results(episode)[1] == "1"
        assert {name: count for name, count in episode.counts.items() if count} == {"turns": 3, "calls": 2, fault: 1}
    assert caplog.text.count("the tool add raised") == 1


def test_an_episode_ends_at_its_turns_or_its_tokens(player):
    step = written("add", step=1)
    scripts = [step] * 3, [written("say", text="x" * 70), "No"], [step, "red " * 200], [step + "red " * 200], ["Hi"]
    endless, long_result, long_turn, cut_call, short = episodes = play(player(max_turns=2), *scripts, limit=180)
    assert (results(endless), endless.counts["out_of_turns"], endless.sampled[-1]) == (["1", "2"], 1, True)
    assert all(long_result.sampled) and len(long_turn.ids) == len(cut_call.ids) == 180
    assert (results(cut_call), short.counts["turns"]) == ([], 1)
    assert [episode.truncated for episode in episodes] == [False, True, True, True, False]
    assert all(len(episode.logprobs) == sum(episode.sampled) for episode in episodes)


def test_a_group_starts_alike_on_instances_of_its_own(player):
    first, second = row(prompt="a"), row(prompt="b")
    instances = [episode.environment for episode in player().begin([first, first, second], [1, 2, 3])]
    assert instances[0] is not instances[1] and instances[0].secret == instances[1].secret != instances[2].secret


def test_the_environment_rewards_beside_functions_that_see_the_whole_episode(player, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def score(completions, environments, **columns):\n"
        " return [100 * len(turns) + 10 * own.count for turns, own in zip(completions, environments)]"
    )
    own = player()
    rewards = Rewards([schema.Reward(name=f"{tmp_path}/mine.py:score")], own)
    (earned,) = rewards(play(own, [written("add", step=2), "Done"]))
    assert (earned.values, earned.total) == ({"score": 320, "Counter": 2}, 322)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Counter", "class Other", "has no class 'Counter'. It has: Other"),
        ("def reset", "def _reset", "needs a method `reset"),
        ("step: How much.", "", "Counter.add cannot be described .* `Args:`"),
        ("step: int", "step", "Counter.add cannot be described .* type hints"),
        ("def _private(self)", "def __init__(self, key)", r"Counter.__init__ raised TypeError"),
        ("start=0", "start", r"a\.jsonl:7: Counter.reset raised TypeError: .*'start'"),
        ('return f" It', 'return 3 or f" It', "Counter.reset returned 3. Return text or None"),
        ("def get_reward", "def _get_reward", "Nothing rewards an episode"),
    ],
)
def test_a_mistake_in_the_environment_is_named(player, old, new, message):
    with pytest.raises(InputError, match=message):
        list(Rewards([], player(source=COUNTER.replace(old, new))).review([row()]))
