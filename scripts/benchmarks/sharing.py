"""Rows with common prefixes, through `areno.train`: by default, without sharing, and with `share_prefixes: true`.

On a CPU the figure to go by is the process's own time, which other work on the machine disturbs least.
"""

import json
import random
import re
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks import bench
from benchmarks.cases import Figures
from benchmarks.models import TOKENIZER, Setup, peer_model, tokenizer, train_areno
from benchmarks.steps import plain_step
from benchmarks.trainers import GROUP, data_file

TURNS = 8
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""ChatML with tools, which like Qwen3's keeps reasoning only after the last question."""

WISHES = {"areno-unshared": False, "areno-shared": True}

Work = tuple[list[dict[str, Any]], dict[str, Any]]
"""The rows, and changes to the recipe."""


def step(contender: str, work: str, prompt: int = 1024, answer: int = 128, **options: Any) -> Figures:
    setup = Setup.of(contender, options)
    random.seed(0)
    rows, changes = WORKS[work](setup.rows, prompt, answer)
    if not contender.startswith("areno"):
        ids, labels = (torch.tensor([row[key] for row in rows]) for key in ("input_ids", "labels"))
        return setup.measure(bench.repeating(plain_step(peer_model(contender, setup), ids, labels)))
    if contender == "areno-one-sequence":
        rows, changes = _as_one_sequence(rows, changes), {}
    changes |= {"data.eval": 0, "train.lr": 1e-5, "engine.share_prefixes": WISHES.get(contender, "auto")}
    if not bench.ON_GPU:  # DPO first scores the rows of all its steps
        changes["train.steps"] = setup.warm + setup.timed + setup.profiled + 2
    seen: list[tuple[dict[str, Any], float]] = []
    peak_before = resting = 0

    def loop(tick: Callable[[], None]) -> None:
        def on_step(record: dict[str, Any]) -> None:
            nonlocal peak_before, resting
            seen.append((record, time.process_time()))
            if len(seen) == setup.warm:  # the planner's trials are no step's activations
                peak_before = bench.peak_bytes()
                bench.forget_memory()
                resting = bench.peak_bytes()
            tick()

        train_areno(contender, setup, changes, on_step, train_data=rows)

    figures = setup.measure(loop)
    (_, start), *timed = seen[setup.warm : setup.warm + setup.timed + 1]
    for title, key in (("Tokens", "tokens"), ("Computed", "computed_tokens")):
        figures[title] = sum(record[key] for record, _ in timed) // len(timed)
    if not bench.ON_GPU:
        return figures | {"CPU s": f"{(timed[-1][1] - start) / len(timed):.2f}"}
    if "CUDA graphs" not in bench.notes:  # whose replays allocate nothing
        figures["Activations GiB"] = f"{(bench.peak_bytes() - resting) / 2**30:.2f}"
    return figures | {"Peak GiB": f"{max(peak_before, bench.peak_bytes()) / 2**30:.1f}"}


def _after_prompts(groups: int, size: int, prompt: int, answer: int) -> list[dict[str, Any]]:
    def ids(count: int) -> list[int]:
        return random.choices(range(20, len(tokenizer())), k=count)

    pairs = [(first, ids(answer)) for first in map(ids, [prompt] * groups) for _ in range(size)]
    return [{"input_ids": first + last, "labels": [-100] * prompt + last} for first, last in pairs]


def _text(tokens: int) -> str:
    """Words of one token each."""
    words = sorted(token[1:] for token in tokenizer().get_vocab() if re.fullmatch("Ġ[a-z]{3,}", token))
    return " ".join(random.choices(words, k=max(tokens, 1)))


def _dpo(rows: int, prompt: int, answer: int) -> Work:
    around = len(
        tokenizer().apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True).input_ids
    )
    sizes = {"prompt": prompt - around, "chosen": answer - 1, "rejected": answer - 1}
    return [{key: _text(size) for key, size in sizes.items()} for _ in range(rows)], {"method": "dpo"}


def _grpo(rows: int, prompt: int, answer: int) -> Work:
    changes = {"method": f"{Path(__file__).with_name('grpo_update.py')}:Update"}
    return _after_prompts(-(-rows // GROUP), min(rows, GROUP), prompt, answer), changes


def _turns(rows: int, prompt: int, answer: int) -> Work:
    """A question, the reasoning and the answer are each `answer` tokens long."""

    def turn() -> list[dict[str, str]]:
        reply = {"role": "assistant", "reasoning_content": _text(answer), "content": _text(answer)}
        return [{"role": "user", "content": _text(answer)}, reply]

    return [{"messages": [own for _ in range(TURNS) for own in turn()]} for _ in range(rows)], _with_template()


def _with_template() -> dict[str, Any]:
    (path := bench.scratch / "template.jinja").write_text(TEMPLATE)
    return {"data.chat_template": str(path)}


def _read(name: str) -> list[dict[str, Any]]:
    with data_file(name).open(encoding="utf-8") as file:
        rows = map(json.loads, file) if name.endswith(".jsonl") else json.load(file)
        return list(islice(rows, 4 if bench.tiny else None))


def _as_one_sequence(rows: list[dict[str, Any]], changes: dict[str, Any]) -> list[dict[str, Any]]:
    """For each row, random ids: as many as it has distinct tokens, and as many trained."""
    from areno.data import load_tokenizer, prepare
    from areno.data.prefixes import Forest, Sharing
    from areno.recipe import load_recipe

    (path := bench.scratch / "rows.json").write_text(json.dumps(rows))
    data = {"train": path, "eval": 0, "max_length": 2**20, "chat_template": changes["data.chat_template"]}
    recipe = load_recipe({"model": TOKENIZER, "data": data})
    encoded = prepare(recipe, load_tokenizer(recipe)).train
    sizes = [(Forest([row], Sharing(1)).token_count - row.target_count, row.target_count) for row in encoded]
    return [_after_prompts(1, 1, *size)[0] for size in sizes]


WORKS: dict[str, Callable[[int, int, int], Work]] = {
    "dpo": _dpo,
    "grpo": _grpo,
    "sft": lambda rows, prompt, answer: (_after_prompts(1, rows, prompt, answer), {}),
    "turns": _turns,
    "nothing": lambda rows, prompt, answer: (_after_prompts(rows, 1, prompt, answer), {}),
    "oasst": lambda *_: (_read("oasst-preference.jsonl"), {"method": "dpo", "train.shuffle": True}),
    "glaive": lambda *_: (_read("glaive-toolcall.json"), _with_template() | {"train.shuffle": True}),
}
