"""GRPO with an environment, from a tiny model that has been taught to call one of two tools at random."""

import json
import signal
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

import areno
from tests import tiny
from tests.cli.shell import areno as shell
from tests.objectives import runs

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DOORS = '''
import os, random, signal

class Doors:
    def reset(self, prompt, **row):
        self.prize, self.won = random.choice(["apple", "piano"]), False
        if prompt == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)

    def blue(self) -> str:
        """Opens the blue door."""
        raise LookupError

    def red(self) -> str:
        """Opens the red door."""
        self.won = True
        return self.prize

    def get_reward(self):
        return self.won
'''


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doors")
    tiny.model_folder(folder / "model", chat_template=TEMPLATE)
    (folder / "doors.py").write_text(DOORS)
    rows = [
        {
            "tools": [{"name": "blue"}, {"name": "red"}],
            "messages": [
                {"role": "user", "content": word},
                {"role": "assistant", "tool_calls": [{"name": door, "arguments": {}}]},
                {"role": "tool", "content": result},
                {"role": "assistant", "content": answer},
            ],
        }
        for word in tiny.WORDS
        for door, result, answer in [("red", "apple", "silver"), ("red", "piano", "silver")]
        + [("blue", "Error: LookupError: ", "stone")] * 2
    ]
    recipe = tiny.recipe(folder, lora=False, data={"eval": None}, train={"steps": 60, "batch_size": 8})
    return areno.train(recipe, train_data=rows) / "final"


def recipe(start, folder, **train):
    file = str(tiny.write_jsonl(folder / "words.jsonl", ({"prompt": word} for word in tiny.WORDS[:8])))
    return {
        "model": {"name": str(start), "dtype": "float32"},
        "method": "grpo",
        "data": {"train": file, "eval": {"path": file, "limit": 3}},
        "grpo": {"environment": f"{start.parents[1]}/doors.py", "max_turns": 3, "max_new_tokens": 48},
        "train": {
            "steps": 4,
            "batch_size": 2,
            "lr": 1e-2,
            "schedule": "constant",
            "shuffle": False,
            "save_every": 1,
            "samples": 1,
        }
        | train,
        "output": str(folder / "run"),
    }


@pytest.fixture(scope="module")
def run(start, tmp_path_factory):
    return areno.train(recipe(start, tmp_path_factory.mktemp("whole")))


def test_the_model_learns_which_tool_to_call_and_whole_episodes_are_logged(run):
    (before, after), failures = tiny.metrics(run, "eval_reward"), tiny.metrics(run, "eval_failed_calls")
    assert before < 0.7 and after > 0.85 and failures[1] < failures[0]
    assert max(tiny.metrics(run, "sampler_gap")) < 1e-4
    best, worst = tiny.metrics(run, "completions")[0]
    assert best["text"].startswith("<red{}\n[red] ") and worst["reward"] == 0
    (sample,) = json.loads((run / "samples.json").read_text())
    assert sample["after"] in ("<red{}\n[red] apple\nsilver", "<red{}\n[red] piano\nsilver")
    assert sample["after"].replace("<", "&lt;") in (run / "report.html").read_text()


def test_a_killed_run_resumes_bit_for_bit(start, run, tmp_path, monkeypatch):
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe(start, tmp_path)))
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT", tiny.WORDS[5])  # in step 3
        killed = subprocess.run([sys.executable, "-m", "areno", "train", file], capture_output=True, check=False)
    assert killed.returncode == -signal.SIGKILL and (tmp_path / "run/checkpoints/step-2").is_dir()
    resumed, expected = areno.train(file, resume=True), runs.weights(run)
    assert all(weight.equal(expected[name]) for name, weight in runs.weights(resumed).items())
    for metric in ("loss", "grad_norm", "reward", "eval_reward", "completion_tokens"):
        assert tiny.metrics(resumed, metric) == tiny.metrics(run, metric)


def test_check_eval_and_chat_play_the_same_episodes(start, run):
    status, out, _ = shell("check", run / "recipe.yaml")
    assert status == 0 and "Doors has the tools blue, red" in out and "blue red <|im_start|>user" in out
    tuned = json.loads(shell("eval", run, "--json").out)["tuned"]
    assert (tuned["reward"], tuned["turns"], tuned["calls"], tuned["failed_calls"]) == (1, 2, 1, 0)
    assert "2.0000" in shell("eval", run).out

    status, out, _ = shell("chat", run, "--tools", start.parents[1] / "doors.py", "--prompt", "red")
    assert (status, out.replace("piano", "apple")) == (0, "<red{}\n[red] apple\nsilver\n")
    assert "add --tools" in shell("chat", run, "--prompt", "red").err


def test_a_template_without_tools_is_saved_with_their_text_form(start, tmp_path):
    settings = recipe(start, tmp_path, steps=1, samples=0)
    settings["model"]["name"] = str(tiny.model_folder(tmp_path / "model"))
    settings["grpo"] |= {"max_new_tokens": 2, "group_size": 2}
    tokenizer = AutoTokenizer.from_pretrained(areno.train(settings) / "final")
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "red", "arguments": {}}}]}
    messages = [{"role": "user", "content": "Hi"}, call, {"role": "tool", "content": "apple"}]
    text = tokenizer.apply_chat_template(messages, tools=[{"name": "red"}], tokenize=False)
    assert all(part in text for part in ("You may call these tools", "<tool_call>", "apple"))
