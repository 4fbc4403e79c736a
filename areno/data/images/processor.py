"""The model's own processor, which decides an image's pixels and the tokens that stand for it."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from areno.data.images.attachments import Attachment, attachments, source_of
from areno.data.images.image import Image, digest_of, read
from areno.data.images.pixels import decode, pillow
from areno.data.readers.record import located
from areno.data.sample import Sample
from areno.errors import InputError
from areno.recipe import Recipe
from areno.recipe.schema import Model

FAMILIES = ("gemma3", "gemma4", "idefics3", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl")
"""Those whose loss and gradients on images are tested against stock transformers."""

THREADS = min(os.cpu_count() or 1, 8)
"""pillow and torch decode and resize without holding the interpreter's lock."""

_IGNORE = "To leave a column of images unused, write `columns: {image: false}` under `data`."


class Processor:
    """Loads when the first image needs it. Several threads may use it from then on."""

    def __init__(self, settings: Model) -> None:
        self.settings = settings
        self._tokens = lru_cache(maxsize=1024)(self._tokens_for)

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        name = self.settings.name
        try:
            config = AutoConfig.from_pretrained(name, **self._source)
        except (OSError, ValueError) as error:
            raise InputError(f"the config of {name}, which images need, cannot be loaded: {error}") from None
        if getattr(config, "vision_config", None) is None:
            raise InputError(f"{name} has no vision tower, so it takes no images. {_IGNORE}")
        if config.model_type not in FAMILIES:
            raise InputError(
                f"areno trains {config.model_type} on text only. "
                f"It trains these on images: {', '.join(FAMILIES)}. {_IGNORE}"
            )
        return config

    @cached_property
    def takes_images(self) -> bool:
        try:
            return self.config is not None
        except InputError:
            return False

    @cached_property
    def stock(self) -> Any:
        family, name, changes = self.config.model_type, self.settings.name, self.settings.processor
        pillow()
        try:
            processor = load_processor(name, **self._source, **changes)
        except (ImportError, OSError, ValueError, TypeError) as error:
            if not find_spec("torchvision") and "torchvision" in str(error).lower():
                raise InputError(f"the processor of {family} needs torchvision: pip install torchvision") from None
            raise InputError(f"no processor could be loaded from {name}: {' '.join(str(error).split())}") from None
        if not hasattr(processor, "image_processor"):
            raise InputError(f"{name} has no preprocessor_config.json or processor_config.json, which images need.")
        for key in changes:
            if not (hasattr(processor, key) or hasattr(processor.image_processor, key)):
                raise InputError(f"model.processor: the processor of {name} has no `{key}`")
        processor.tokenizer("a")  # a first call may change the tokenizer's settings, which threads must not do at once
        return processor

    @property
    def fingerprint(self) -> str:
        settings = [self.config.model_type, self.stock.to_dict(), self.stock.image_processor.to_dict()]
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()

    def shown(self, attachment: Attachment, folder: Path, max_pixels: int) -> Attachment:
        """With its image and its text. The whole file is decoded, since damage may be anywhere in it."""
        placeholder, source = self.stock.image_token, source_of(attachment.given, folder)
        content, name = read(source), source if isinstance(source, str) else "in the row"
        size = decode(content, name, max_pixels).size
        text, count, grid = self._tokens(size)
        image = Image(source, digest_of(content), size, self.config.image_token_id, count, grid)
        return replace(attachment, image=image, placeholder=placeholder, text=text)

    def tensors(self, image: Image) -> dict[str, Any]:
        """What the processor gives for this image alone."""
        return self._process(decode(image.content(), image.name, image.size), return_tensors="pt")

    @property
    def _source(self) -> dict[str, Any]:
        return {"revision": self.settings.revision, "trust_remote_code": self.settings.trust_remote_code}

    def _process(self, picture: Any, **options: Any) -> dict[str, Any]:
        try:
            return dict(self.stock(images=[picture], text=[self.stock.image_token], **options))
        except (ValueError, TypeError, ZeroDivisionError) as error:
            width, height = picture.size
            raise InputError(f"the model's processor refuses an image of {width} x {height}: {error}") from None

    def _tokens_for(self, size: tuple[int, int]) -> tuple[str, int, tuple[int, ...]]:
        """In each of the families, they depend on the size alone."""
        made = self._process(pillow().new("RGB", size), return_text_replacement_offsets=True)
        [[replacement]], [ids] = made["text_replacement_offsets"], made["input_ids"]
        grid = tuple(map(int, made["image_grid_thw"][0])) if "image_grid_thw" in made else ()
        if not (count := list(ids).count(self.config.image_token_id)):
            raise InputError(f"the model's processor makes no tokens of an image of {size[0]} x {size[1]}.")
        return replacement["replacement"], count, grid


def load_processor(name: str, **options: Any) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(name, **options)


def with_images(samples: Iterable[Sample], processor: Processor, recipe: Recipe) -> Iterator[Sample]:
    """The samples in their order, with their images seen by the processor. A few are decoded ahead, in parallel."""

    def show(sample: Sample) -> Sample:
        folder, seen = Path(sample.record.file).parent, list[Attachment]()

        def shown(attachment: Attachment) -> Attachment:
            if known := next((own for own in seen if own.given is attachment.given), None):  # both sides of a pair
                return replace(known, at=attachment.at)
            seen.append(processor.shown(attachment, folder, recipe.data.max_pixels))
            return seen[-1]

        with located(sample.where):
            sample.messages, sample.rejected = (
                [own | {"images": list(map(shown, own["images"]))} if "images" in own else own for own in side]
                for side in (sample.messages, sample.rejected)
            )
        return sample

    def result(own: Sample | Future[Sample]) -> Sample:
        return own if isinstance(own, Sample) else own.result()

    waiting = deque[Sample | Future[Sample]]()
    with ThreadPoolExecutor(THREADS) as threads:
        for sample in samples:
            if has_images := bool(attachments(sample.messages + sample.rejected)):
                with located(sample.where):
                    _ = processor.stock  # here, and not in several threads at once
            waiting.append(threads.submit(show, sample) if has_images else sample)
            while waiting and (isinstance(waiting[0], Sample) or len(waiting) > 2 * THREADS):
                yield result(waiting.popleft())
        yield from map(result, waiting)
