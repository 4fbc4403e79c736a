"""Puts a tower's features in place of the embeddings of an image's tokens, with no shape that depends on the images.

A wrapper's own forward runs its tower, and scatters as many features as it finds placeholders, which the host must
count. Here the wrapper sees text alone, and the features join on the way into its language model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from areno import compat
from areno.engine.registry import unwrapped
from areno.engine.wrappers import language_model

FEATURES, MASK = "image_features", "image_mask"
"""[depth, B, T, width] and bool [B, T]. Qwen3-VL adds the features of each further depth after one of its layers."""


@contextmanager
def features_in_place(model: Any, inputs: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Gives the inputs without those two, which the next forward pass gets all the same."""
    if FEATURES not in inputs:
        yield inputs
        return
    stack, (first, *deeper) = language_model(unwrapped(model)), inputs[FEATURES]

    def join(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        hook.remove()  # in `generate`, only the first pass has the prompt
        text = kwargs["inputs_embeds"]
        changes = {"inputs_embeds": torch.where(inputs[MASK][..., None], first.to(text.dtype), text)}
        return args, kwargs | changes | ({"deepstack_visual_embeds": deeper} if deeper else {})

    hook = stack.register_forward_pre_hook(join, with_kwargs=True)
    with hook, compat.dense_deepstack(stack) if deeper else nullcontext():
        yield {name: value for name, value in inputs.items() if name not in (FEATURES, MASK)}
