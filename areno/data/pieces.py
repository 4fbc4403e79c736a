"""Tokenizing text piece by piece, with the ids that the whole would get.

A tokenizer starts afresh at each control token, so a conversation can be cut there. Its prompts then share nearly all
their pieces, and each is tokenized once. A piece may still be a whole book, and an encoding takes 200 bytes for each
character. So a long piece goes in overlapping windows, and tokenizing stops when a text is known to be too long.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from areno.data.control import ControlTokens

Ids = NDArray[np.int32]

WINDOW = 100_000
"""In characters."""
_OVERLAP = 1000
"""The characters on either side of a window's part, so that the tokens at its ends are formed as in the whole."""


class Pieces:
    """Keeps the ids of the pieces that it has seen, so make one for each batch of texts.

    The `texts` are tokenized in one call, which uses all cores. Anything else is tokenized when it is asked for.
    """

    def __init__(self, control: ControlTokens, borders: re.Pattern[str], texts: Iterable[str]) -> None:
        self._control, self._borders = control, borders
        pieces = {piece for text in texts if len(text) <= WINDOW for piece in self._split(text)}
        plain = [piece for piece in pieces if not control.has_hidden(piece)]
        self._known = dict(zip(plain, map(_array, control.tokenize_plain(plain)), strict=True))

    def ids(self, text: str, most: float) -> Ids:
        """All of them; or, if there are more than `most`, enough to show that."""
        taken, count = [], 0
        for part in self._parts(text):
            taken.append(part)
            if (count := count + len(part)) > most:
                break
        return np.concatenate(taken)

    def continued(self, prompt: str, answer: str, most: float) -> tuple[Ids, int]:
        """The ids of the prompt as it is tokenized alone, then those of the answer; and the number of the former."""
        first = self.ids(prompt, most)
        if not answer or len(first) > most:
            return first, len(first)
        if starts_with(joined := self.ids(prompt + answer, most), first):
            return joined, len(first)
        # A token spans the border. The answer goes after a character that it does not merge with, because many
        # tokenizers put a space before the first word of a text.
        for anchor in ("\n", "0", ".", ""):
            if starts_with(anchored := self.ids(anchor + answer, most), dropped := self.ids(anchor, most)):
                break
        return np.concatenate([first, anchored[len(dropped) :]]), len(first)

    def _split(self, text: str) -> Iterator[str]:
        start = 0
        for border in self._borders.finditer(text):
            yield text[start : border.start()]
            start = border.start()
        yield text[start:]

    def _parts(self, text: str) -> Iterator[Ids]:
        for piece in self._split(text):
            if len(piece) > WINDOW:
                yield from self._windows(piece)
                continue
            if piece not in self._known:
                self._known[piece] = _array(self._control.tokenize(piece)[0])
            yield self._known[piece]

    def _windows(self, piece: str) -> Iterator[Ids]:
        start = done = 0  # where the window starts, and before which character all tokens have been given
        while True:
            ids, offsets = self._control.tokenize(piece[start : start + WINDOW])
            places = [start + offset for offset, _ in offsets]
            first = bisect_left(places, done)
            if start + WINDOW >= len(piece):
                yield _array(ids[first:])
                return
            done = start + WINDOW - _OVERLAP
            yield _array(ids[first : bisect_left(places, done)])
            # The next starts with a token, so that a long run of one character is cut at the same places.
            start = min([done, *places[bisect_left(places, done - _OVERLAP) :]])


def starts_with(ids: Ids, start: Ids) -> bool:
    return np.array_equal(ids[: len(start)], start)


def _array(ids: list[int]) -> Ids:
    return np.array(ids, dtype=np.int32)
