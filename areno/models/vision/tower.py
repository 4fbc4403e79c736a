"""A vision tower: images in, features out. Threads decode the next images while the device computes."""

import inspect
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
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
from areno.models.vision.graphs import TowerGraphs
from areno.recipe.schema import Model

BYTES_AHEAD = 2**28
"""Of pixels and features that wait for their turn."""
MOST_AHEAD = 64
PIXELS = "pixel_values"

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
        weights = [weight for part in self._parts for weight in part.parameters()]
        self.trains = any(weight.requires_grad for weight in weights)
        """If so, features carry gradients, and none are kept."""
        self.graphs: TowerGraphs | None = None
        self._weights_dtype = next(weight.dtype for weight in weights if weight.is_floating_point())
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
        self._finish_writes(but=MOST_AHEAD if self.device.type == "cuda" else 0)
        return features

    def _finish_writes(self, but: int) -> None:
        while self._writes and (self._writes[0].done() or len(self._writes) > but):
            self._writes.popleft().result()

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
            return self.pinned(features)
        made = {name: own for name, own in self.processor.tensors(image).items() if name in self._arguments}
        made[PIXELS] = made[PIXELS].to(self._weights_dtype)
        return {name: self.pinned(own) for name, own in made.items()}

    def pinned(self, x: Tensor) -> Tensor:
        """A copy from any other memory waits for all that the GPU has queued."""
        return x.pin_memory() if self.device.type == "cuda" else x

    def _compute(self, image: Image, inputs: dict[str, Tensor]) -> Tensor:
        self._to_device()
        inputs = {name: own.to(self.device, non_blocking=True) for name, own in inputs.items()}
        pixels, forward = inputs.pop(PIXELS), partial(self._forward, inputs)
        if self.graphs and self.graphs.is_due(image.size, pixels):
            self._finish_writes(but=0)  # a thread that waits for the GPU would be taken for the tower
            self.graphs.record(image.size, forward, pixels)
        features = self.graphs.run(image.size, forward, pixels) if self.graphs else forward(pixels)
        if features.shape[1] != image.token_count:
            raise InputError(
                f"the tower makes {features.shape[1]} features of the image {image.name}, but the processor "
                f"{image.token_count} tokens. Check `model.processor`."
            )
        return features

    def _forward(self, others: dict[str, Tensor], pixels: Tensor) -> Tensor:
        with autocast(self.device, self.dtype):
            output = self.root.model.get_image_features(**{PIXELS: pixels}, **others, return_dict=True)
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat([part.flatten(0, -2) for part in tree_leaves(own)]) for own in depths])
        return features.to(self.dtype)

    def _to_device(self) -> None:
        """Saving a result sets the towers aside on the CPU again."""
        for part in self._parts:
            if any(weight.device != self.device for weight in islice(part.parameters(), 1)):
                part.to(self.device)
