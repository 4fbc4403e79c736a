"""Rows of the data as questions to put to a model, and its answers to a few of them for the report."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from areno.data import Encoder, Prepared, Row, prompt_and_answer
from areno.data.images.image import Image, with_names
from areno.data.images.pixels import thumbnail
from areno.inference.generation import generate
from areno.recipe import Recipe, method_of

MOST_TOKENS = 128


class Question(NamedTuple):
    """A row, cut before an answer."""

    ids: list[int]
    reference: str | None
    """The answer that the data gives."""
    length: int
    """How many tokens a right answer may take."""
    images: tuple[Image, ...] = ()


def questions(row: Row, encoder: Encoder, new_tokens: int) -> list[Question]:
    """One for each trained answer. Plain text is all answer, so its question has no ids.

    A prompt without an answer is allowed `new_tokens`.
    """
    found = []
    for sequence in reversed(row.sides[0]):
        prompt, answer = prompt_and_answer(sequence)
        while answer:
            end = next((place for place, token in enumerate(answer) if token in encoder.stop_ids), len(answer))
            before = sequence[: len(prompt)]
            found.append(Question(prompt, _decode(encoder, answer[:end]), 2 * len(answer), before.images))
            prompt, answer = prompt_and_answer(before)
    reference = row.fields.get("answer")
    return found[::-1] or [Question(prompt, None if reference is None else str(reference), new_tokens, sequence.images)]


def answer_samples(
    model: Any, tokenizer: Any, recipe: Recipe, data: Prepared, *, in_step: bool = False
) -> list[dict[str, Any]]:
    """The greedy answers to the first `train.samples` eval rows, or to training rows where there are none."""
    encoder, new_tokens = Encoder(tokenizer, recipe.data.template_options), method_of(recipe).new_tokens
    rows = list(islice((row for row in data.eval or data.train if not row.is_rejected), recipe.train.samples))
    if not rows:
        return []
    asked = [questions(row, encoder, new_tokens)[-1] for row in rows]
    asked = [own if own.ids else _opening(row, encoder) for own, row in zip(asked, rows, strict=True)]
    limit = min(max(own.length for own in asked), MOST_TOKENS, room(model, [own.ids for own in asked]))
    prompts, images = [own.ids for own in asked], [own.images for own in asked]
    completions = generate(
        model,
        prompts,
        stop_ids=encoder.stop_ids,
        max_new_tokens=max(limit, 1),
        cuda_graphs=False,
        images=images,
        in_step=in_step,
    )
    return [
        {
            "prompt": _readable(own, encoder),
            **({"images": [thumbnail(image.content(), image.name) for image in own.images]} if own.images else {}),
            "reference": own.reference,
            "answer": completion.text(tokenizer) + " …" * completion.truncated,
        }
        for own, completion in zip(asked, completions, strict=True)
    ]


def room(model: Any, prompts: Sequence[Sequence[int]]) -> int:
    """How many tokens fit into the model's context after the longest of the prompts."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    return context - max(map(len, prompts))


def _opening(row: Row, encoder: Encoder) -> Question:
    """The start of a plain text, for the model to go on from."""
    ids = row.sequences[0].ids.tolist()
    cut = min(len(ids) // 2, 32)
    return Question(ids[:cut], _decode(encoder, ids[cut : 2 * cut]), cut)


def _readable(question: Question, encoder: Encoder) -> str:
    """The prompt without the frame that the chat template puts around every prompt."""
    head, _, tail = encoder.prompt_text([{"role": "user", "content": "PROMPT"}]).partition("PROMPT")
    text = with_names(question.ids, question.images, partial(_decode, encoder))
    return text.removeprefix(head).removesuffix(tail) if text.startswith(head) else text


def _decode(encoder: Encoder, ids: Sequence[int]) -> str:
    return encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
