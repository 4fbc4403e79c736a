"""Keeping what a message says from being taken for the conversation's structure.

A control token's spelling in a message is swapped for an alias before the template sees it. In the rendered text,
the true spellings are then the template's own. Swapping once more gives the messages their text back and the
template's tokens the aliases, and a second tokenizer that knows the tokens by their aliases alone does the rest.
An alias is as long as its token, so positions in the text hold throughout.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from areno.errors import InputError

_RARE_IDEOGRAPHS = 0x20000  # printable, so that neither JSON nor `repr` in a template rewrites them

Encoded = tuple[list[int], list[tuple[int, int]]]
"""Token ids, and where in the text each starts and ends."""


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the spellings; nothing, if there are none."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def check_characters(text: str) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise InputError(f"the text holds {half[0]!a}, which is half of a character. Complete or remove it.")


class ControlTokens:
    def __init__(self, backend: Tokenizer, tokens: dict[int, AddedToken]) -> None:
        self._backend, self._tokens = backend, tokens
        spellings = [token.content for token in tokens.values()]
        self._aliases = {text: chr(_RARE_IDEOGRAPHS + i) + text[1:] for i, text in enumerate(spellings)}
        self._swaps = self._aliases | {alias: text for text, alias in self._aliases.items()}
        self.pattern = any_of(spellings)
        self._alias_pattern, self._either = any_of(self._aliases.values()), any_of(self._swaps)

    def hide(self, value: Any) -> Any:
        """A copy of messages or tools in which no string spells a control token."""
        if isinstance(value, str):
            check_characters(value)
            return self.pattern.sub(lambda match: self._aliases[match[0]], value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def has_hidden(self, text: str) -> bool:
        return not text.isascii() and self._alias_pattern.search(text) is not None

    def reset(self) -> None:
        """Clears the settings that transformers leaves on the tokenizer from its last call."""
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False

    def tokenize(self, text: str) -> Encoded:
        """Tokenizes rendered text: its control tokens as such, and what was hidden as ordinary text."""
        self.reset()
        if self.has_hidden(text):
            return self._tokenize_hidden(text)
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def tokenize_plain(self, texts: list[str]) -> list[list[int]]:
        """The same ids for many texts at once, in none of which anything is hidden."""
        self.reset()
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _tokenize_hidden(self, text: str) -> Encoded:
        tokenizer, true_ids = self._aliased
        swapped = self._either.sub(lambda match: self._swaps[match[0]], text)
        encoding = tokenizer.encode(swapped, add_special_tokens=False)
        # A unigram model has its special tokens among its ordinary pieces too, and may pick one.
        for token in self._tokens.keys() & set(encoding.ids):
            if (spelling := self._tokens[token].content) in self.pattern.findall(swapped):
                raise InputError(f"a message spells {spelling}, which this tokenizer cannot write as text. Remove it.")
        return [true_ids.get(token, token) for token in encoding.ids], encoding.offsets

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        tokenizer = Tokenizer.from_str(self._backend.to_str())

        def respelt(token: AddedToken, content: str, special: bool) -> AddedToken:
            flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
            return AddedToken(content, special=special, **flags)

        tokens = self._tokens.values()
        tokenizer.add_special_tokens([respelt(token, token.content, True) for token in tokens if not token.special])
        tokenizer.add_tokens([respelt(token, self._aliases[token.content], False) for token in tokens])
        tokenizer.encode_special_tokens = True  # which means: as text
        ids = {token.content: alias_id for alias_id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {ids[self._aliases[token.content]]: true_id for true_id, token in self._tokens.items()}
