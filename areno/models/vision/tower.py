"""A vision tower: images in, features out. Threads decode the next images while the device computes."""

import inspect
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from areno.compat import tree_leaves
from areno.data import Row
from areno.data.cache import cache_folder, most_bytes
from areno.data.images.image import Image
from areno.data.images.processor import THREADS, Processor
from areno.engine.registry import unwrapped
from areno.engine.wrappers import is_wrapper, vision_towers
from areno.errors import InputError
from areno.models.precision import autocast, chosen_dtype
from areno.models.vision.cache import FeatureCache
from areno.recipe.schema import Model

BYTES_AHEAD = 2**28
"""Of pixels and features that wait for their turn."""
MOST_AHEAD = 64

Prepared = Tensor | dict[str, Tensor]
"""An image's features from the cache, or else the tower's inputs."""


def note_source(model: Any, settings: Model) -> None:
    """Tells `tower_of` whose processor to load, should the model ever meet an image."""
    if is_wrapper((root := unwrapped(model)).config):
        vars(root)["processor_source"] = settings


def tower_of(model: Any) -> "Tower":
    own = vars(root := unwrapped(model))
    if "image_tower" not in own:
        own["image_tower"] = Tower(root, own["processor_source"])
    return own["image_tower"]


def images_of(rows: Iterable[Row]) -> list[Image]:
    return [image for row in rows for image in row.images]


class Tower:
    """Each image goes through it alone, so its features are the same bit for bit in any batch, and from the cache."""

    def __init__(self, root: Any, settings: Model) -> None:
        self.root = weakref.proxy(root)  # which holds this object: a cycle would keep its memory from the next model
        self.processor = Processor(settings)
        self.device = root.device
        self.dtype = chosen_dtype(settings, self.device)
        self.depth = 1 + len(getattr(root.config.vision_config, "deepstack_visual_indexes", None) or ())
        self.later: list[Image] = []
        """Those of the next step, to be decoded once the expected ones are."""
        self._parts = list(vision_towers(root).values())
        self.trains = any(weight.requires_grad for part in self._parts for weight in part.parameters())
        """If so, features carry gradients, and none are kept."""
        self._arguments = inspect.signature(root.model.get_image_features).parameters.keys()
        self._cache = FeatureCache(cache_folder().with_name("features"), most_bytes())
        self._threads = ThreadPoolExecutor(THREADS)
        self._expected: dict[Image, None] = {}
        self._ahead: dict[Image, Future[Prepared]] = {}
        self._writes: deque[Future[None]] = deque()
        self._largest = 0
        _ = self.processor.stock  # here, and not in several threads at once
        self._to_device()

    def expect(self, images: Iterable[Image]) -> None:
        """Says which images come next, in their order. It changes speed only."""
        self._expected = dict.fromkeys([*images, *self.later])
        self._ahead = {image: own for image, own in self._ahead.items() if image in self._expected}
        self._look_ahead()

    def features(self, images: Sequence[Image]) -> list[Tensor]:
        """For each, [depth, its tokens, width] on the device."""
        found = {image: self._features(image) for image in dict.fromkeys(images)}
        return [found[image] for image in images]

    def _features(self, image: Image) -> Tensor:
        prepared = self._prepared(image)
        self._expected.pop(image, None)
        self._largest = max(self._largest, sum(tensor.nbytes for tensor in tree_leaves(prepared)))
        self._look_ahead()
        if isinstance(prepared, Tensor):
            return prepared.to(self.device, non_blocking=True)
        if self.trains:  # the backward pass runs the tower again, so only one image's activations exist at a time
            return checkpoint(self._compute, image, prepared, use_reentrant=False)
        features = self._compute(image, prepared)
        self._writes.append(self._threads.submit(self._cache.put, image, features))  # the copy waits for the device
        while self._writes and (self._writes[0].done() or len(self._writes) > MOST_AHEAD or self.device.type == "cpu"):
            self._writes.popleft().result()
        return features

    def _prepared(self, image: Image) -> Prepared:
        """The one place where the host waits for an image."""
        return self._ahead.pop(image).result() if image in self._ahead else self._prepare(image)

    def _look_ahead(self) -> None:
        count = max(min(BYTES_AHEAD // self._largest, MOST_AHEAD), 1) if self._largest else 2
        for image in islice(self._expected, count):
            if image not in self._ahead:
                self._ahead[image] = self._threads.submit(self._prepare, image)

    def _prepare(self, image: Image) -> Prepared:
        if (features := self._cache.get(image)) is not None:
            return features
        made = self.processor.tensors(image)
        return {name: tensor for name, tensor in made.items() if name in self._arguments}

    def _compute(self, image: Image, inputs: dict[str, Tensor]) -> Tensor:
        self._to_device()
        dtype = next(own.dtype for part in self._parts for own in part.parameters() if own.is_floating_point())
        inputs = {name: own.to(self.device, non_blocking=True) for name, own in inputs.items()}
        inputs = {name: own.to(dtype) if own.is_floating_point() else own for name, own in inputs.items()}
        with autocast(self.device, self.dtype):
            output = self.root.model.get_image_features(**inputs, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat([part.flatten(0, -2) for part in tree_leaves(own)]) for own in depths])
        if features.shape[1] != image.token_count:
            raise InputError(
                f"the tower makes {features.shape[1]} features of the image {image.name}, but the processor "
                f"{image.token_count} tokens. Check `model.processor`."
            )
        return features.to(self.dtype)

    def _to_device(self) -> None:
        """Saving a result sets the towers aside on the CPU again."""
        for part in self._parts:
            if any(weight.device != self.device for weight in islice(part.parameters(), 1)):
                part.to(self.device)
