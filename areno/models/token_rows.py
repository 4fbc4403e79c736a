"""Which tokens' rows, in the embeddings and in the head, are trained along with an adapter."""

import logging
from typing import Any

from peft.tuners.lora import LoraLayer

from areno.errors import InputError
from areno.models.targets import ends_in, target_names
from areno.recipe import Recipe
from areno.recipe.schema import Model

log = logging.getLogger(__name__)


def token_options(model: Any, recipe: Recipe, tokenizer: Any, untrained: list[int]) -> dict[str, Any]:
    """Has PEFT train the rows of the added tokens and of untrained ones. An adapter on a table trains all its rows."""
    assert recipe.lora
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = target_names(model, recipe.lora.targets)
    adapted = [module for path, module in model.named_modules() if any(ends_in(path, name) for name in names)]
    tables = [table for table in (embeddings, head) if table not in adapted]
    if is_shared := head.weight is embeddings.weight and embeddings in tables:
        tables = [embeddings]  # PEFT follows a tie itself

    ids = tokenizer.convert_tokens_to_ids(recipe.model.added_tokens)
    if ids and is_shared and head in adapted and recipe.lora.dora:
        raise InputError(
            "lora.dora: PEFT cannot put DoRA on a head that shares the rows of model.added_tokens with the embeddings. "
            "Leave the head out of lora.targets, or add the embeddings to them"
        )
    if head not in adapted and (untrained := [token for token in untrained if token not in ids]):
        spelt = " ".join(tokenizer.convert_ids_to_tokens(untrained[:8])) + " ..." * (len(untrained) > 8)
        log.info(f"the model has never learnt to write {spelt}, so those rows are trained along with the adapter")
        ids += untrained
    if not ids or not tables:
        return {}
    return {"trainable_token_indices": {name: ids for name, module in model.named_modules() if module in tables}}


def check_rows_train(model: Any, settings: Model, tokenizer: Any, untrained: list[int]) -> None:
    """An adapter brings its own list of the tokens that it trains."""
    listed = getattr(model.active_peft_config, "trainable_token_indices", None) or []
    trained = next(iter(listed.values())) if isinstance(listed, dict) else listed
    if all(isinstance(table, LoraLayer) for table in (model.get_input_embeddings(), model.get_output_embeddings())):
        return
    for token in settings.added_tokens:
        if tokenizer.convert_tokens_to_ids(token) not in trained:
            raise InputError(
                f"model.added_tokens: {settings.adapter} does not train {token!r}. "
                "Merge it with `areno export`, and add the token to the merged model"
            )
    if missed := tokenizer.convert_ids_to_tokens([token for token in untrained if token not in trained]):
        log.warning(
            f"neither the model nor {settings.adapter} has a trained row for {missed[0]}, so it may never be written. "
            "Merge the adapter with `areno export`, and train on the merged model"
        )
