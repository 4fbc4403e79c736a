"""The encoded rows of one source, in memory-mapped files.

ids        int32, the tokens of all sequences end to end
trained    bool, beside them
sequences  the length and the side of each
fields     JSON, the fields, the chat and the images of all rows end to end
rows       one `ROW` each, with its place in those four
images     the image files that the data itself holds, end to end
stamps     a line for each image file that it names
index      JSON: the sizes of those files, and what became of the source's samples
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from areno.data.images.files import stamp
from areno.data.images.image import Content, Image, digests
from areno.data.outcomes import Outcome
from areno.data.rows import Row, TokenSequence

ROW = np.dtype(
    [
        ("start", "<i8"),
        ("sequences", "<i8", 2),
        ("tokens", "<i4"),
        ("longest", "<i4"),
        ("targets", "<i4"),
        ("modes", "<i4", 2),  # its turns with thinking off, and on
        ("file", "<i4"),
        ("line", "<i8"),
        ("fields", "<i8", 2),
        ("digest", "<u8"),  # of its tokens, mask, fields and images
        ("topic", "<u8"),
        ("images", "<i4", 2),  # how many, and their tokens
    ]
)
_COLUMNS_LISTED = 20
_SEQUENCE = np.dtype([("length", "<i4"), ("side", "<i4")])
_PARTS: dict[str, Any] = {"ids": "<i4", "trained": np.bool_, "sequences": _SEQUENCE, "fields": np.uint8, "rows": ROW}
_PARTS |= {"images": np.uint8, "stamps": np.uint8}


class Store:
    """`files` names the source's files. The folder knows them by number, so it serves wherever they are moved."""

    def __init__(self, folder: Path, files: list[str]) -> None:
        self.folder, self.files = folder, files
        self.index: dict[str, Any] = json.loads((folder / "index").read_text())
        if any((folder / part).stat().st_size != size for part, size in self.index["sizes"].items()):
            raise ValueError(f"{folder} is damaged")
        self._ids, self._trained, self._sequences, self._fields, self.rows, self._images, _ = (
            np.asarray(np.memmap(folder / part, dtype, "r")) if self.index["sizes"][part] else np.empty(0, dtype)
            for part, dtype in _PARTS.items()
        )

    def __len__(self) -> int:
        return len(self.rows)

    def row(self, number: int, index: int) -> Row:
        entry = self.rows[number]
        start, sequences = int(entry["start"]), []
        fields, chat, images = json.loads(self._fields[slice(*entry["fields"])].tobytes() or "[{}, {}, []]")
        for at, (length, side) in enumerate(self._sequences[slice(*entry["sequences"])].tolist()):
            place, start = slice(start, start + length), start + length
            shown = [Image.from_json(own, lambda at: self._images[slice(*at)]) for own in images[at]] if images else []
            sequences.append(TokenSequence(self._ids[place].copy(), self._trained[place].copy(), side, tuple(shown)))
        return Row(tuple(sequences), self.files[entry["file"]], int(entry["line"]), index, fields, chat)

    def tally(self, kind: str) -> dict[str, dict[str, Any]]:
        """For `dropped` or `notes`: each reason's number of samples, and where the first of them are."""
        return {
            reason: {"count": count, "first": [f"{self.files[file]}:{line}" for file, line in places]}
            for reason, (count, places) in self.index[kind].items()
        }


def write_store(folder: Path, outcomes: Iterable[Outcome], files: list[str], image_setup: Callable[[], str]) -> None:
    """Streams to disk, in constant memory. The index is written last, and marks the folder as whole.

    `image_setup` gives a hash of all that decides what becomes of an image. It is called only if there is one.
    """
    numbers = {file: number for number, file in enumerate(files)}
    index: dict[str, Any] = {"read": 0, "dropped": {}, "notes": {}, "layouts": [], "unused": []}
    index |= {"steps": [], "variables": None, "added_targets": [], "image_setup": None}
    with ExitStack() as stack:
        parts = {part: stack.enter_context((folder / part).open("wb")) for part in _PARTS}
        for outcome in outcomes:
            _count(index, outcome, numbers[outcome.sample.record.file])
            _gather(index, outcome)
            for image in outcome.images:
                index["image_setup"] = index["image_setup"] or image_setup()
                parts["stamps"].write(stamp(image.source) if isinstance(image.source, str) else b"")
            for piece, row in enumerate(outcome.rows):
                modes = [0, 0] if piece else [outcome.modes[False], outcome.modes[True]]
                _write_row(parts, row, numbers[row.file], outcome.topic, modes)
        index["sizes"] = {part: file.tell() for part, file in parts.items()}
        for file in parts.values():
            file.flush()
            os.fsync(file.fileno())
    (folder / "index").write_text(json.dumps(index))


def _write_row(parts: dict[str, Any], row: Row, file: int, topic: str, modes: list[int]) -> None:
    content = {
        "ids": b"".join(sequence.ids.tobytes() for sequence in row.sequences),
        "trained": b"".join(sequence.trained.tobytes() for sequence in row.sequences),
        "fields": json.dumps(row.fields, default=str).encode() if row.fields else b"",
    }
    digest = _digest(b"".join(content.values()) + digests(row.images))
    extras = [row.fields, row.chat, _write_images(parts["images"], row) if row.images else []]
    content["fields"] = json.dumps(extras, default=str).encode() if any(extras) else b""
    images = [len(row.images), sum(image.token_count for image in row.images)]
    lengths, before = list(map(len, row.sequences)), parts["sequences"].tell() // _SEQUENCE.itemsize
    fields = [parts["fields"].tell(), parts["fields"].tell() + len(content["fields"])]
    group = _digest(topic.encode(errors="replace")) if topic else digest
    place = parts["trained"].tell(), [before, before + len(lengths)]
    entry = (*place, sum(lengths), max(lengths), row.target_count, modes, file, row.line, fields, digest, group, images)
    content["sequences"] = np.array([(len(own), own.side) for own in row.sequences], dtype=_SEQUENCE).tobytes()
    content["rows"] = np.array(entry, dtype=ROW).tobytes()
    for part, data in content.items():
        parts[part].write(data)


def _write_images(file: Any, row: Row) -> list[list[Any]]:
    """Gives those of each sequence as JSON. A file is written once, however many of the sequences show it."""
    places: dict[int, list[int]] = {}

    def keep(content: Content) -> list[int]:
        if id(content) not in places:
            places[id(content)] = [file.tell(), file.tell() + file.write(content)]
        return places[id(content)]

    return [[image.as_json(keep) for image in sequence.images] for sequence in row.sequences]


def _gather(index: dict[str, Any], outcome: Outcome) -> None:
    """The preamble's steps and the added tokens that any row has, and the variables that all conversations share."""
    index["added_targets"] += outcome.added_targets.difference(index["added_targets"])
    for setting in outcome.settings:
        index["steps"] += setting.steps.difference(index["steps"])
        index["variables"] = shared([index["variables"], outcome.sample.variables])


def shared(mappings: Iterable[dict[str, Any] | None]) -> dict[str, Any]:
    """The entries that all of the mappings have. None stands for no mapping at all."""
    first, *others = [mapping for mapping in mappings if mapping is not None] or [{}]
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _count(index: dict[str, Any], outcome: Outcome, file: int) -> None:
    record, layout = outcome.sample.record, outcome.sample.layout
    index["read"] += 1
    if layout not in index["layouts"]:
        index["layouts"].append(layout)
    if len(record.values) > len(layout) and len(index["unused"]) < _COLUMNS_LISTED:
        index["unused"] += [c for c in record.values if c not in index["unused"] and c not in layout.values()]
    for kind, reasons in (("dropped", filter(None, [outcome.dropped])), ("notes", sorted(outcome.notes))):
        for reason in reasons:
            count, places = index[kind].get(reason, (0, []))
            index[kind][reason] = count + 1, [*places, (file, record.line)][:3]
