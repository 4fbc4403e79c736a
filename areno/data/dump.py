"""Every kept training row as JSON, with a line for each of its sequences, for checking by other tools."""

import json
from itertools import zip_longest
from pathlib import Path

from areno.data.dataset import Dataset
from areno.data.images.image import Image
from areno.data.preparation import Prepared
from areno.errors import InputError


def dump_rows(data: Prepared, path: Path) -> int:
    """Writes each row of `data.train`'s files once, in file order, whatever their weights. Gives their number."""
    rows = Dataset(data.train.stores)
    held_out = set(data.eval.picks.tolist()) if data.eval and data.eval.stores is rows.stores else set()
    try:
        with path.open("w") as file:
            for row in rows:
                about = {"row": row.index, "line": row.line, "file": row.file, "held_out": row.index in held_out}
                about |= {"rejected": True} if row.is_rejected else {}
                for sequences in zip_longest(*row.sides):
                    entry: dict[str, object] = {}
                    for prefix, own in zip(("", "rejected_"), sequences, strict=False):
                        entry[f"{prefix}input_ids"] = own.ids.tolist() if own else []
                        entry[f"{prefix}labels"] = own.labels.tolist() if own else []
                        if own and own.images:
                            entry[f"{prefix}images"] = list(map(_described, own.images))
                    file.write(json.dumps(entry | about) + "\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None
    return len(rows)


def _described(image: Image) -> dict[str, object]:
    return {"name": image.name, "size": image.size, "start": image.start, "tokens": image.token_count}
