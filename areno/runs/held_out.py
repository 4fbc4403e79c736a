"""A run's held-out rows, by source. The run keeps their tokens, so they stay the same whatever becomes of the data."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from areno.data import Dataset, Row, TokenSequence
from areno.data.images.image import Image, digests
from areno.errors import InputError
from areno.recipe import Recipe
from areno.recipe.schema import Source
from areno.runs import atomic

FILE = "held_out_tokens.gz"

HeldOut = dict[str, list[Row]]
"""The rows of each source, under a short name."""


def by_source(rows: Dataset, recipe: Recipe) -> HeldOut:
    names = _names(recipe.data.eval if isinstance(recipe.data.eval, list) else recipe.data.train)
    ends = np.cumsum([len(store) for store in rows.stores])
    held_out: HeldOut = {}
    for row, source in zip(rows, np.searchsorted(ends, rows.picks, side="right"), strict=True):
        held_out.setdefault(names[source], []).append(row)
    return held_out


def save_held_out(run: Path, held_out: HeldOut) -> None:
    """As JSON, a row to a line."""
    with atomic.writing(run / FILE) as draft, gzip.open(draft, "wt", compresslevel=1) as file:
        for source, rows in held_out.items():
            for row in rows:
                file.write(json.dumps({"source": source, **vars(row)}, default=_plain) + "\n")


def saved_held_out(run: Path) -> HeldOut:
    """Empty if the run kept none."""
    held_out: HeldOut = {}
    try:
        with gzip.open(run / FILE) as file:
            for values in map(json.loads, file):
                rows = held_out.setdefault(values.pop("source"), [])
                rows.append(Row(**values | {"sequences": tuple(map(_sequence, values["sequences"]))}))
    except FileNotFoundError:
        pass
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{run / FILE} is damaged. Name the rows to score with --data") from error
    return held_out


def digest_of_held_out(run: Path) -> str:
    """Equal for runs that are scored on the same tokens."""
    sequences = (sequence for rows in saved_held_out(run).values() for row in rows for sequence in row.sequences)
    content = (own.ids.tobytes() + own.trained.tobytes() + digests(own.images) for own in sequences)
    return hashlib.sha256(b"".join(content)).hexdigest()


def _plain(value: TokenSequence) -> dict[str, Any]:
    images = {"images": [image.as_json() for image in value.images]} if value.images else {}
    return {"ids": value.ids.tolist(), "trained": value.trained.astype(int).tolist(), "side": value.side, **images}


def _sequence(values: dict[str, Any]) -> TokenSequence:
    ids, trained = np.array(values["ids"], dtype=np.int32), np.array(values["trained"], dtype=np.bool_)
    return TokenSequence(ids, trained, values["side"], tuple(map(Image.from_json, values.get("images", ()))))


def _names(sources: Sequence[Source]) -> list[str]:
    """Each is as much of the end of a path as tells it from the others."""
    places = [Path(source.path or os.path.join(str(source.hub), source.subset or "")).parts for source in sources]  # noqa: PTH118
    names: list[str] = []
    for number, place in enumerate(places, 1):
        others = [other for other in places if other != place]
        depth = next(n for n in range(1, len(place) + 2) if all(other[-n:] != place[-n:] for other in others))
        name = "/".join(place[-depth:])
        names.append(f"{name}:{number}" if name in names else name)
    return names
