"""Plain text, as documents."""

from collections.abc import Iterator

from areno.data.readers.record import Known, Opener, Record

DOCUMENT_CHARACTERS = 1_000_000
"""A longer text file is read as several documents, so that memory stays small."""


def starts_with_json(opener: Opener) -> bool:
    with opener() as file:
        first = file.readline(1 << 20)
    is_cut = len(first) == 1 << 20
    return first.strip().startswith(('{"', '[{"')) and (is_cut or first.strip().endswith(("}", "]")))


def read_text(opener: Opener, name: str, known: Known) -> Iterator[Record]:
    line, text = 1, ""
    with opener() as file:
        while more := file.read(DOCUMENT_CHARACTERS):
            text += more
            end = len(text) if len(more) < DOCUMENT_CHARACTERS else _last_break(text)
            yield Record({"text": text[:end]}, name, line)
            line, text = line + text.count("\n", 0, end), text[end:]
    if text:
        yield Record({"text": text}, name, line)


def _last_break(text: str) -> int:
    ends = (text.rfind(gap, len(text) // 2) + len(gap) for gap in ("\n\n", "\n", " ") if gap in text[len(text) // 2 :])
    return next(ends, len(text))
