"""What a language model needs beside the ids of sequences with images. All shapes follow from those of the ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from areno.data import Row, TokenSequence
from areno.data.batch import Batch
from areno.data.images.image import Image
from areno.engine.images import FEATURES, MASK, features_in_place
from areno.layers.attention.two_way import TwoWay
from areno.models.vision.tower import Tower, tower_of


def two_way_keyword(config: Any) -> str | None:
    """If an image's tokens attend to each other in both directions: the argument that marks them for the masks."""
    if config.model_type == "gemma3":
        return "token_type_ids"
    is_two_way = getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return "mm_token_type_ids" if is_two_way else None


def with_images(batch: Batch, rows: Sequence[Row], tower: Tower) -> Batch:
    """`batch` is the rows as `collate` gave them. The features are on the tower's device, and the rest on the host."""
    inputs: dict[str, Any] = dict(batch.model_inputs)
    root = tower.root
    sequences, ids = [sequence for row in rows for sequence in row.sequences], inputs["input_ids"]
    lengths = list(map(len, sequences))
    starts = np.cumsum([0, *lengths[:-1]]) if len(ids) == 1 else np.arange(len(ids)) * ids.shape[1]
    images = [image.moved(int(start)) for own, start in zip(sequences, starts, strict=True) for image in own.images]
    inputs |= _features(ids, images, tower)
    if (keyword := two_way_keyword(root.config)) and "attention_mask" in inputs:  # transformers builds the masks
        inputs[keyword] = inputs[MASK].long()
    elif keyword:
        inputs["two_way"] = TwoWay(_spans(inputs[MASK], batch), in_global_layers=root.config.model_type == "gemma3")
    if _has_axes(root):
        positions = inputs["position_ids"].flatten().repeat(4, 1)  # the first row is the text's, for the masks
        for own, start in zip(sequences, starts, strict=True):
            if own.images:
                positions[1:, start : start + len(own)] = _axes(root, own)
        inputs["position_ids"] = positions.view(4, *ids.shape)
    return replace(batch, model_inputs=inputs)


@contextmanager
def prompted_with(root: Any, ids: Tensor, images: Sequence[Image]) -> Iterator[dict[str, Tensor]]:
    """Gives more arguments for one call of `generate` on `ids` [B, T]. The images' places count through all rows."""
    if not images:
        yield {}
        return
    tower = tower_of(root)
    tower.expect(images)
    inputs = {name: own.to(ids.device) for name, own in _features(ids.cpu(), images, tower).items()}
    if keyword := two_way_keyword(root.config):
        inputs[keyword] = inputs[MASK].long()
    if _has_axes(root):
        inputs |= {"mm_token_type_ids": inputs[MASK].long(), "image_grid_thw": _grids(images).to(ids.device)}
    with features_in_place(root, inputs) as rest:
        yield dict(rest)


def _features(ids: Tensor, images: Sequence[Image], tower: Tower) -> dict[str, Tensor]:
    flat, mask = ids.flatten(), torch.zeros(ids.numel(), dtype=torch.bool)
    for image in images:
        mask[image.start : image.end] = flat[image.start : image.end] == image.token
    width = tower.root.config.get_text_config().hidden_size
    features = torch.zeros(tower.depth, len(flat), width, dtype=tower.dtype, device=tower.device)
    if images:
        slots = tower.pinned(mask.nonzero()[:, 0]).to(tower.device, non_blocking=True)
        features.index_copy_(1, slots, torch.cat(tower.features(images), 1))
    return {FEATURES: features.unflatten(1, ids.shape), MASK: mask.view(ids.shape)}


def _spans(mask: Tensor, batch: Batch) -> tuple[tuple[int, int, int], ...]:
    """Each run of image tokens in a packed row. An image that the processor crops has several."""
    runs = np.flatnonzero(np.diff(mask[0].numpy(), prepend=False, append=False)).reshape(-1, 2).tolist()
    return tuple((int(batch.documents.starts[0, start]), start, end) for start, end in runs)


def _has_axes(root: Any) -> bool:
    return hasattr(root.model, "get_rope_index")


def _axes(root: Any, sequence: TokenSequence) -> Tensor:
    """[3, T]: each token's position in time, height and width, by the model's own rule."""
    ids = torch.from_numpy(sequence.ids).long()[None]
    kinds = (ids == sequence.images[0].token).int()
    positions, _ = root.model.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=_grids(sequence.images))
    return positions[:, 0]


def _grids(images: Sequence[Image]) -> Tensor:
    return torch.tensor([image.grid for image in images])
