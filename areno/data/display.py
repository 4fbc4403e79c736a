"""A data summary and encoded rows, for people to read."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.text import Text

from areno.data.images.image import with_names
from areno.data.rows import TokenSequence
from areno.notices import printable

OPEN, CLOSE = "⟦", "⟧"

_BAR = 30
_SPAN_CHARACTERS = 600


def highlighted(sequence: TokenSequence, tokenizer: Any) -> Text:
    """The decoded tokens, the trained ones in colour and in brackets. A long span loses its middle."""
    shown, decode, end = Text(), partial(tokenizer.decode, clean_up_tokenization_spaces=False), 0
    for trained, tokens in groupby(sequence.trained):
        span = sequence[end : (end := end + len(list(tokens)))]
        text = printable(with_names(span.ids.tolist(), span.images, decode))
        if len(text) > _SPAN_CHARACTERS:
            text = f"{text[: _SPAN_CHARACTERS // 2]} [...] {text[-_SPAN_CHARACTERS // 2 :]}"
        shown.append(f"{OPEN}{text}{CLOSE}" if trained else text, "green" if trained else "dim")
    return shown


def describe_source(source: dict[str, Any]) -> str:
    first, *others = source["files"]
    name = nearby(first) + (f" and {len(others):,} more" if others else "")
    layouts = " or ".join(
        ", ".join(part if part == column else f"{column} as {part}" for part, column in layout.items())
        for layout in source["layouts"]
    )
    unused = f"; other columns: {', '.join(source['unused'][:20])}" if source["unused"] else ""
    return f"{name}: {source['read']:,} rows read, {source['kept']:,} kept ({layouts}{unused})"


def describe_changes(part: dict[str, Any]) -> Iterator[str]:
    for kind, verb in (("dropped", " dropped"), ("notes", "")):
        for reason, tally in part[kind].items():
            rows = f"{tally['count']:,} row{'s' * (tally['count'] > 1)}"
            more = ", ..." if tally["count"] > len(tally["first"]) else ""
            yield f"{rows}{verb}: {reason} ({', '.join(map(nearby, tally['first']))}{more})"


def describe(part: dict[str, Any]) -> Iterator[str]:
    """The lines that tell of the `train` or `eval` part of a summary."""
    yield from map(describe_source, part["sources"])
    yield from describe_changes(part)
    trained = f", {part['trained_tokens']:,} trained ({part['trained_tokens'] / part['tokens']:.0%})"
    yield f"{part['tokens']:,} tokens{trained if part['trained_tokens'] else ''}; {part['duplicates']:,} duplicate rows"
    if images := part.get("images"):
        yield f"{images['count']:,} images, which take {images['tokens']:,} of those tokens"
    yield f"lengths, up to {part['longest']:,} tokens:"
    most = max(bin_["rows"] for bin_ in part["histogram"])
    for bin_ in part["histogram"]:
        bar = "#" * -(-bin_["rows"] * _BAR // most)
        yield f"{bin_['from']:>8,} - {bin_['to']:<7,} {bar:{_BAR}} {bin_['rows']:,}"


def nearby(place: str) -> str:
    """A path, relative to the working directory if it is inside it."""
    return place.removeprefix(f"{Path.cwd()}/")
