"""What a data set holds, and what was left out of it, as plain JSON."""

from typing import Any

import numpy as np

from areno.data.dataset import Dataset
from areno.data.store import Store

_BINS = 8


def summarize(train: Dataset, held_out: Dataset | None) -> dict[str, Any]:
    """`train` and `eval` each describe a data set; `overlap` counts the eval rows that training has seen."""
    if held_out is None:
        return {"train": _describe(train, train.stores), "eval": None, "overlap": None}
    own_stores = [] if held_out.stores is train.stores else held_out.stores
    overlap = {
        name: int(np.isin(held_out.column(column), train.column(column)).sum())
        for name, column in (("rows", "digest"), ("prompts", "topic"))
    }
    return {"train": _describe(train, train.stores), "eval": _describe(held_out, own_stores), "overlap": overlap}


def _describe(dataset: Dataset, stores: list[Store]) -> dict[str, Any]:
    once = Dataset(dataset.stores, np.unique(dataset.picks))  # a row that a weight repeats is no duplicate
    images = dict(zip(("count", "tokens"), dataset.column("images").sum(0).tolist(), strict=True))
    return {
        "rows": len(dataset),
        "tokens": int(dataset.token_counts.sum()),
        "trained_tokens": int(dataset.target_counts.sum()),
        **({"images": images} if images["count"] else {}),
        "longest": dataset.longest,
        "histogram": _histogram(dataset),
        "duplicates": len(once) - len(np.unique(once.column("digest"))),
        "dropped": _merged_tally(stores, "dropped"),
        "notes": _merged_tally(stores, "notes"),
        "sources": [
            {
                "files": store.files,
                "kept": len(store),
                **{key: store.index[key] for key in ("read", "layouts", "unused")},
            }
            for store in stores
        ],
    }


def _merged_tally(stores: list[Store], kind: str) -> dict[str, dict[str, Any]]:
    merged: dict[str, dict[str, Any]] = {}
    for store in stores:
        for reason, tally in store.tally(kind).items():
            before = merged.get(reason, {"count": 0, "first": []})
            merged[reason] = {
                "count": before["count"] + tally["count"],
                "first": (before["first"] + tally["first"])[:3],
            }
    return merged


def _histogram(dataset: Dataset) -> list[dict[str, int]]:
    """Rows by the length of their longest sequence, in equal bins whose width is a power of two."""
    width = 1 << (max(dataset.longest - 1, 0) // _BINS).bit_length()
    counts = np.bincount((dataset.column("longest") - 1) // width)
    first = int(np.flatnonzero(counts)[0])
    return [{"from": i * width + 1, "to": (i + 1) * width, "rows": int(counts[i])} for i in range(first, len(counts))]
