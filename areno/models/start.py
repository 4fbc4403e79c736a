"""The checkpoint that a run started from, as files: what final/ and an export are made of."""

from typing import Any

from areno.models.base import load_config, reading, vocabulary_size
from areno.models.folder.weights import Weights
from areno.recipe.schema import Model


def trained_config(settings: Model, tokenizer: Any) -> Any:
    """The checkpoint's config with the recipe's changes, and with room for the tokens that the run added."""
    config = load_config(settings)
    text = config.get_text_config()
    known = text.vocab_size
    for key in ("vocab_size", "vocab_size_per_layer_input"):
        if getattr(text, key, None) == known:
            setattr(text, key, vocabulary_size(known, settings, len(tokenizer)))
    return config


def source_weights(settings: Model, config: Any) -> Weights:
    """Without the tensors that `model.config` has cut off, as a lower `num_hidden_layers` does."""
    with reading("model", settings.name):
        weights = Weights(settings, config)
        if settings.config and weights.unused:
            published = Weights(settings, load_config(settings.model_copy(update={"config": {}})))
            weights.unused = sorted({*weights.unused} & {*published.unused})
    return weights
