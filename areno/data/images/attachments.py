"""Where a row names its images, and where in its messages they stand.

A message's `content` stays text. Its `images`, if it has any, are attachments, each at a place in that text. Only the
chat template gets them as content parts, and the placeholder that it writes for each gives way to the processor's text.
"""

import base64
import binascii
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from areno.data.images.image import Content, Image
from areno.errors import InputError
from areno.textfile import plain_name

Message = dict[str, Any]

IMAGE_PARTS = ("image", "image_url", "input_image")

_COLUMNS = ("image", "images", "image_path", "image_paths")
_OTHER_MEDIA = ("audio", "audios", "video", "videos")
_MEDIA_FILE = re.compile(r"\.(wav|mp3|flac|ogg|m4a|opus|mp4|mov|avi|mkv|webm)$", re.IGNORECASE)


@dataclass(frozen=True)
class Attachment:
    at: int
    """How many characters of the message's text come before it."""
    given: Any
    """As the row has it. None for a bare `{"type": "image"}`, until the row's column has filled it."""
    image: Image | None = None
    """Once the processor has seen it, with the next two."""
    placeholder: str = ""
    text: str = ""
    """What the processor writes in place of that."""


def named_in(part: dict[str, Any]) -> Any:
    """The image that a content part names, under any of the keys of transformers and OpenAI."""
    if part.get("base64"):
        return f"data:image/*;base64,{part['base64'].rpartition(',')[2]}"
    given = next((part[key] for key in ("image", "image_url", "path", "url") if part.get(key)), None)
    return given["url"] if isinstance(given, dict) and "url" in given else given


def attachments(messages: Iterable[Message]) -> list[Attachment]:
    return [attachment for message in messages for attachment in message.get("images", ())]


def without_images(messages: Iterable[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != "images"} for message in messages]


def image_column(columns: Iterable[str], chosen: str | None) -> str | None:
    found = _named(tuple(columns), (plain_name(chosen),) if chosen else _COLUMNS)
    if len(found) > 1:
        raise InputError(
            f"{' and '.join(map(repr, found))} could each hold the images. "
            f"Choose under `data` in the recipe:\n  columns: {{image: {found[0]}}}"
        )
    return found[0] if found else None


def refuse_other_media(values: dict[str, Any]) -> None:
    for column in _named(tuple(values), _OTHER_MEDIA):
        first = value[0] if isinstance(value := values[column], list) and value else value
        if isinstance(first, dict | bytes) or (isinstance(first, str) and _MEDIA_FILE.search(first)):
            raise InputError(
                f"{column!r} holds audio or video, and only text and images can be trained on. To train without it, "
                "name the columns to use under `data.columns`."
            )


@lru_cache(maxsize=256)
def _named(columns: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    return [column for column in columns if plain_name(column) in names]


def with_column(messages: list[Message], images: list[Any]) -> list[Message]:
    """A column's images fill the bare image parts in order. Where there are none, they open the first question."""
    parts = attachments(messages)
    if images and not parts:
        if (first := next((own for own in messages if own["role"] == "user"), None)) is None:
            raise InputError("the row has images, but no user's message for them to go in.")
        opening = {"images": [Attachment(0, given) for given in images]}
        return [own | opening if own is first else own for own in messages]
    bare = sum(part.given is None for part in parts)
    if bare != len(images) and images != [part.given for part in parts]:
        raise InputError(
            f'the messages have {bare} placeholder(s) {{"type": "image"}}, but the row has {len(images)} image(s) '
            "in its `images` column. Give one for each."
        )
    waiting = iter(images)

    def filled(part: Attachment) -> Attachment:
        return replace(part, given=next(waiting)) if part.given is None else part

    return [own | {"images": list(map(filled, own["images"]))} if "images" in own else own for own in messages]


def source_of(given: Any, folder: Path) -> str | Content:
    """The absolute path or the bytes of an image as a row gives it. `datasets` stores one as {bytes, path}."""
    if isinstance(given, dict):
        given = given.get("bytes") or given.get("path") or given
    if isinstance(given, bytes):
        return np.frombuffer(given, np.uint8)
    if not isinstance(given, str):
        raise InputError(f"an image is a path, a data URI or a file's bytes, not {given!r:.60}.")
    if (given := given.strip()).startswith("data:"):
        try:
            return np.frombuffer(base64.b64decode(given.partition(";base64,")[2]), np.uint8)
        except (binascii.Error, ValueError) as error:
            raise InputError(f"an image's data URI is not valid base64: {error}.") from None
    if given.startswith("file://"):
        given = unquote(urlsplit(given).path)
    elif re.match(r"[a-zA-Z][\w+.-]+://", given):
        raise InputError(f"the image {given[:200]} is a URL, and none is ever fetched. Download it, and give its path.")
    path = (folder / os.path.expanduser(given)).absolute()  # noqa: PTH111 (pathlib's raises for a name such as ~a.png)
    is_from_windows = "\\" in given and not os.path.exists(path)  # noqa: PTH110 (pathlib's raises for a long name)
    return str(path).replace("\\", "/") if is_from_windows else str(path)


def is_at_hand(given: Any, folder: Path) -> bool:
    """Whether the row holds the image or names a file, as opposed to a URL or some other text."""
    try:
        source = source_of(given, folder)
    except InputError:
        return False
    return not isinstance(source, str) or os.path.isfile(source)  # noqa: PTH113 (pathlib's raises for a long name)


def as_parts(message: Message) -> Message:
    """As a chat template takes it."""
    if "images" not in message:
        return message
    text, parts, done = message["content"], [], 0
    for attachment in message["images"]:
        parts += [{"type": "text", "text": text[done : attachment.at]}, {"type": "image"}]
        done = attachment.at
    parts.append({"type": "text", "text": text[done:]})
    return without_images([message])[0] | {"content": [part for part in parts if part.get("text") != ""]}


def expanded(text: str, shown: list[Attachment]) -> str:
    """A rendered conversation as the processor tokenizes it. What a message itself spells is hidden at this point."""
    first, *rest = text.split(shown[0].placeholder)
    if len(rest) != len(shown):
        raise InputError(
            f"the chat template writes {shown[0].placeholder} {len(rest)} time(s) for {len(shown)} image(s). It may "
            "have no place for an image in this message, or beside a system prompt or tools."
        )
    return first + "".join(own.text + after for own, after in zip(shown, rest, strict=True))
