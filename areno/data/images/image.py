"""An image as an encoded row knows it: where its file is, and which of the row's tokens stand for it."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from areno.errors import InputError

MOST_BYTES = 100_000_000

Content = NDArray[np.uint8]
"""The bytes of an image file. From a store they are mapped, so a row that is only held takes no memory for them."""


@dataclass(frozen=True)
class Image:
    source: str | Content = field(compare=False, repr=False)
    """An absolute path, or the file itself where the data holds it."""
    digest: str
    """Of the file."""
    size: tuple[int, int]
    """The width and the height at which the processor gets it: upright, and within `data.max_pixels`."""
    token: int
    """The id whose embedding gives way to the tower's features."""
    token_count: int
    grid: tuple[int, ...] = ()
    """Its patches in time, height and width, where positions have those axes."""
    start: int = field(default=0, compare=False)
    end: int = field(default=0, compare=False)
    """From its first such token in a sequence to past its last. Some processors put row breaks between them."""

    @property
    def name(self) -> str:
        return self.source.removeprefix(f"{Path.cwd()}/") if isinstance(self.source, str) else self.digest[:8]

    def moved(self, by: int) -> "Image":
        return replace(self, start=self.start + by, end=self.end + by)

    def content(self) -> bytes:
        content = read(self.source)
        if digest_of(content) != self.digest:
            raise InputError(f"the image {self.name} has changed since its row was encoded. Put the earlier one back.")
        return content

    def as_json(self, keep: Callable[[Content], Any] = lambda own: base64.b64encode(own.data).decode()) -> Any:
        """`keep` gives what stands for a file that the data holds."""
        return vars(self) | {"source": self.source if isinstance(self.source, str) else {"kept": keep(self.source)}}

    @classmethod
    def from_json(cls, values: Any, find: Callable[[Any], Any] = base64.b64decode) -> "Image":
        if not isinstance(source := values["source"], str):
            source = np.frombuffer(find(source["kept"]), np.uint8)
        return cls(**values | {"source": source, "size": tuple(values["size"]), "grid": tuple(values["grid"])})


def read(source: str | Content) -> bytes:
    if not isinstance(source, str):
        return source.tobytes()
    try:
        if not Path(source).is_file():
            raise InputError(f"there is no image file {source}. A path is relative to the data file.")
        if Path(source).stat().st_size > MOST_BYTES:
            raise InputError(f"the image {source} is larger than the limit of {MOST_BYTES // 10**6} MB. Shrink it.")
        return Path(source).read_bytes()
    except OSError as error:
        raise InputError(f"the image {source[:200]} cannot be read: {error.strerror}.") from None


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def digests(images: Sequence[Image]) -> bytes:
    """What tells apart rows whose ids are the same. Empty without images."""
    return "".join(image.digest for image in images).encode()


def placed(images: Sequence[Image], ids: NDArray[np.int32]) -> tuple[Image, ...]:
    """Those of a conversation's images that begin in these ids, with their places. The last may end beyond them."""
    slots, found = np.flatnonzero(ids == images[0].token), []
    for image in images:
        own, slots = slots[: image.token_count], slots[image.token_count :]
        if len(own):
            end = own[-1] + 1 if len(own) == image.token_count else len(ids) + 1
            found.append(replace(image, start=int(own[0]), end=int(end)))
    return tuple(found)


def with_names(ids: Sequence[int], images: Sequence[Image], decode: Callable[[Sequence[int]], str]) -> str:
    """The text of the ids, with a few words in place of each image's tokens."""
    text, done = "", 0
    for image in images:
        text += f"{decode(ids[done : image.start])}[image {image.name}, {image.token_count:,} tokens]"
        done = image.end
    return text + decode(ids[done:])
