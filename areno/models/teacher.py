"""The frozen model that a student is distilled from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from areno.data import load_tokenizer
from areno.errors import InputError
from areno.models.base import base_model, load_config
from areno.models.load import stop_router_loss, with_adapter
from areno.models.quantize import quantize_fp8
from areno.recipe import Recipe
from areno.recipe.schema import Teacher


def as_recipe(teacher: Teacher) -> Recipe:
    """What the loader takes. Under its default of LoRA, weights that are published quantized stay so."""
    return Recipe.model_validate({"model": teacher.model_dump(), "data": "none"})


def check_teacher(teacher: Teacher, recipe: Recipe) -> None:
    """The teacher reads the student's ids, and the two are compared token by token, so each id must mean the same."""
    with _as_teacher():
        load_config(as_recipe(teacher).model)
        theirs = load_tokenizer(as_recipe(teacher)).get_vocab()
    ours = load_tokenizer(recipe).get_vocab()
    if differing := sorted(ours.items() ^ theirs.items(), key=lambda entry: entry[::-1]):
        number = differing[0][1]
        student, taught = (
            next((repr(token) for token, own in vocabulary.items() if own == number), "missing")
            for vocabulary in (ours, theirs)
        )
        remedy = "Remove `model.added_tokens`, or choose" if recipe.model.added_tokens else "Choose"
        raise InputError(
            f"distill.teacher: {teacher.name} has another vocabulary than {recipe.model.name} ({len(theirs):,} tokens "
            f"and {len(ours):,}): id {number} is {taught} in the teacher and {student} in the student. {remedy} a "
            "teacher with the student's tokenizer. Any other can write answers for `method: sft` to learn."
        )


def load_teacher(teacher: Teacher, dtype: torch.dtype, device: torch.device) -> Any:
    recipe = as_recipe(teacher)
    with _as_teacher():
        model = base_model(recipe, load_tokenizer(recipe), dtype, device)
        model = (with_adapter(model, teacher.adapter) if teacher.adapter else model).requires_grad_(False)
        if teacher.quantize == "fp8":
            quantize_fp8(model)
    stop_router_loss(model)
    return model.eval()


@contextmanager
def _as_teacher() -> Iterator[None]:
    """The loader's messages speak of the recipe's `model`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"distill.teacher: {error}") from error
