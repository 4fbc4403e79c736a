"""Every kept training row as a line of JSON, for checking by other tools."""

import json
from pathlib import Path

from areno.data.dataset import Dataset
from areno.data.preparation import Prepared
from areno.errors import InputError


def dump_rows(data: Prepared, path: Path) -> int:
    """Writes each row of `data.train`'s files once, in file order, whatever their weights. Gives their number."""
    rows = Dataset(data.train.stores)
    held_out = set(data.eval.picks.tolist()) if data.eval and data.eval.stores is rows.stores else set()
    try:
        with path.open("w") as file:
            for row in rows:
                entry: dict[str, object] = {}
                for prefix, sequence in zip(("", "rejected_"), row.sequences, strict=False):
                    entry |= {f"{prefix}input_ids": sequence.ids.tolist(), f"{prefix}labels": sequence.labels.tolist()}
                entry |= {"line": row.line, "file": row.file, "held_out": row.index in held_out}
                file.write(json.dumps(entry) + "\n")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}.") from None
    return len(rows)
