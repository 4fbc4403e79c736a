"""Whether the data's sequences fit the model's context."""

import logging
from typing import Any

from torch import nn

from areno.errors import InputError
from areno.recipe import Recipe, method_of

log = logging.getLogger(__name__)


def check_context(model: Any, recipe: Recipe, longest: int) -> None:
    """A table of learned positions simply ends. Other kinds go on, into lengths that the model has never seen."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    added = method_of(recipe).new_tokens
    if not context or longest + added <= context:
        return
    problem = f"a sequence can have {longest + added:,} tokens, but the model's context is {context:,}"
    remedy = f"Lower `data.max_length`{f' or `{recipe.method}.max_new_tokens`' if added else f' to {context}'}."
    words = set(model.get_input_embeddings().modules())
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding) and module not in words)
    if any(context <= table.num_embeddings <= context + 2 for table in tables):  # some keep two spare rows
        raise InputError(f"{problem}. {remedy}")
    log.warning(f"{problem}.")
