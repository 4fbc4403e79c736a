"""A few prompts of the data, with the model's answers before and after training: samples.json."""

import json
import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from areno.data import Encoder, Prepared, Row, prompt_and_answer
from areno.recipe import Recipe
from areno.train import atomic

log = logging.getLogger(__name__)

FILE = "samples.json"
MOST_TOKENS = 128


class Question(NamedTuple):
    """A row, cut before its last answer."""

    ids: list[int]
    reference: str | None
    """The answer that the data gives."""
    length: int
    """How many tokens a right answer may take."""


def question(row: Row, encoder: Encoder, recipe: Recipe) -> Question:
    """Plain text is all answer, so its question has no ids."""
    prompt, answer = prompt_and_answer(row.sequences[0])
    if not answer:
        reference = row.fields.get("answer")
        return Question(prompt, None if reference is None else str(reference), recipe.grpo.max_new_tokens)
    end = next((place for place, token in enumerate(answer) if token in encoder.stop_ids), len(answer))
    return Question(prompt, _decode(encoder, answer[:end]), 2 * len(answer))


def answer_samples(model: Any, tokenizer: Any, recipe: Recipe, data: Prepared) -> list[dict[str, Any]]:
    """The greedy answers to the first `train.samples` eval rows, or to training rows where there are none."""
    from areno.objectives.generation import generate  # the report reads samples without importing torch

    encoder = Encoder(tokenizer, recipe.data.template_options)
    rows = list(islice(data.eval or data.train, recipe.train.samples))
    if not rows:
        return []
    asked = [question(row, encoder, recipe) for row in rows]
    asked = [own if own.ids else _opening(row, encoder) for own, row in zip(asked, rows, strict=True)]
    limit = min(max(own.length for own in asked), MOST_TOKENS, room(model, [own.ids for own in asked]))
    completions = generate(
        model, [own.ids for own in asked], stop_ids=encoder.stop_ids, max_new_tokens=max(limit, 1), cuda_graphs=False
    )
    return [
        {
            "prompt": _readable(own.ids, encoder),
            "reference": own.reference,
            "answer": completion.text(tokenizer) + " …" * completion.truncated,
        }
        for own, completion in zip(asked, completions, strict=True)
    ]


def room(model: Any, prompts: Sequence[Sequence[int]]) -> int:
    """How many tokens fit into the model's context after the longest of the prompts."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    return context - max(map(len, prompts))


def save_samples(run: Path, moment: Literal["before", "after"], answered: list[dict[str, Any]]) -> None:
    """Adds what `answer_samples` gave to the run's file. After training, also shows the first sample."""
    earlier = {sample["prompt"]: sample for sample in read_samples(run)}
    samples = [
        earlier.get(new["prompt"], {"prompt": new["prompt"], "reference": new["reference"]}) | {moment: new["answer"]}
        for new in answered
    ]
    if not samples:
        return
    atomic.write_text(run / FILE, json.dumps(samples, indent=2) + "\n")
    if moment == "after":
        keys = [key for key in ("prompt", "before", "after") if key in samples[0]]
        log.info("\n%s\n", "\n".join(f"  {key:8}{_one_line(samples[0][key])}" for key in keys))


def read_samples(run: Path) -> list[dict[str, Any]]:
    """Each has a prompt and a reference, and `before` and `after` as far as the run got."""
    file = run / FILE
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else []


def _opening(row: Row, encoder: Encoder) -> Question:
    """The start of a plain text, for the model to go on from."""
    ids = row.sequences[0].ids.tolist()
    cut = min(len(ids) // 2, 32)
    return Question(ids[:cut], _decode(encoder, ids[cut : 2 * cut]), cut)


def _readable(ids: list[int], encoder: Encoder) -> str:
    """The prompt without the frame that the chat template puts around every prompt."""
    head, _, tail = encoder.render_prompt([{"role": "user", "content": "PROMPT"}]).text.partition("PROMPT")
    text = _decode(encoder, ids)
    return text.removeprefix(head).removesuffix(tail) if text.startswith(head) else text


def _decode(encoder: Encoder, ids: list[int]) -> str:
    return encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _one_line(text: str) -> str:
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return line if len(line) <= 300 else f"{line[:300]} …"
