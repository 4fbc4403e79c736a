"""Tool calls in a model's answer: reading them in its chat template's own syntax, and comparing them.

Few tokenizers say how their calls are to be read, so the syntax is learnt from the template: it renders some made-up
calls, and the text around their names, keys and values is taken down. A way of reading counts only if it then gives
back another call exactly. The templates in use write a call in one of three ways:

    as one JSON object       <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
    as a name, then JSON     to=functions.f<|message|>{"x": 1}
    as keys and values       <function=f><parameter=x>1</parameter></function>, or [f(x=1)]
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from areno.data import Encoder, prompt_and_answer
from areno.errors import InputError

Tools = Sequence[dict[str, Any]] | None


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | None
    """None where the call is begun and cannot be read."""


class Match(NamedTuple):
    """How the calls that were made agree with those that were expected, in any order."""

    total: int
    """The larger of their two numbers, so that a call too many counts as a missing one does."""
    named: int
    """The calls of the right tool."""
    exact: int
    """Those that also have the right arguments."""


def compare(made: Sequence[Call], expected: Sequence[Call]) -> Match:
    def paired(agree: Callable[[Call, Call], bool]) -> int:
        left = list(expected)
        for call in made:
            if places := [place for place, other in enumerate(left) if agree(call, other)]:
                del left[places[0]]
        return len(expected) - len(left)

    exact = paired(lambda call, other: call.arguments is not None and _same(list(call), list(other)))
    return Match(max(len(made), len(expected)), paired(lambda call, other: call.name == other.name), exact)


def _same(one: Any, other: Any) -> bool:
    """As JSON values: 1 is 1.0, but neither "1" nor true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)


Reader = Callable[[str, Tools], list[Call]]
"""Gives the calls in an answer's text, which has no stop token. Where a syntax writes the text "7" as it does the
number, the tools' definitions decide, and without them it is the number."""
Render = Callable[..., str]

_NAME, _OTHER, _KEY, _SECOND_KEY, _TEXT, _NUMBER = "zq_name", "zq_other", "zq_a", "zq_b", "zq_text", 70707
_TRIAL = Call("get_time", {"city": "São Paulo, BR", "days": 2, "exact": True, "hours": [1.5, "noon"]})
_WORD = r"([\w.-]+)"
_UNREADABLE = (ValueError, SyntaxError, LookupError, TypeError, RecursionError)


def call_reader(encoder: Encoder) -> Reader | None:
    """The reader of the calls as this encoder writes them, or None if their syntax is not understood."""

    def render(*calls: Call) -> str:
        listed = [{"type": "function", "function": call._asdict()} for call in calls]
        turn: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": listed}
        messages = [{"role": "user", "content": "Hello"}, turn]
        [sequences] = encoder.encode([encoder.render_conversation(messages)])
        _, answer = prompt_and_answer(sequences[-1])
        ids = list(takewhile(lambda token: token not in encoder.stop_ids, answer))
        return _after_reasoning(encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    for learn in (lambda render: _published(encoder.tokenizer), _objects, _named_json, _Pairs):
        with suppress(InputError, *_UNREADABLE):
            read = learn(render)
            if read(render(_TRIAL), None) == [_TRIAL]:
                return lambda text, tools: read(_after_reasoning(text), tools)
    return None


def _after_reasoning(text: str) -> str:
    """A call that the model only thinks about is not made."""
    return re.split(r"</think>|\[/THINK\]", text)[-1].partition("<think>")[0]


def _published(tokenizer: Any) -> Reader:
    """By the tokenizer's own `response_template`."""

    def read(text: str, tools: Tools) -> list[Call]:
        if not getattr(tokenizer, "response_template", None):
            return []
        try:
            calls = tokenizer.parse_response(text, prefix="", tools=tools).get("tool_calls") or []
            return [_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        except _UNREADABLE:
            return [Call("", None)]

    return read


def _objects(render: Render) -> Reader:
    text = render(Call(_NAME, {_KEY: _NUMBER}))
    start = text.rindex("{", 0, text.index(_NAME))
    keys = {json.dumps(value): key for key, value in _json_at(text, start)[0].items()}
    name, arguments, lead = keys[json.dumps(_NAME)], keys[json.dumps({_KEY: _NUMBER})], _lead(text[:start])
    opening = re.compile(_spaced(lead))
    following = re.compile(r"\s*[,;]?\s*(?=\{)")

    def read(text: str, tools: Tools) -> list[Call]:
        calls, at = [], 0
        while found := (at and following.match(text, at)) or (opening.search(text, at) if lead or not at else None):
            try:
                value, at = _json_at(text, found.end())
                calls.append(_call(value[name], value.get(arguments, {}) if lead else value[arguments]))
            except _UNREADABLE:
                if not lead:  # where nothing marks a call, this is plain text
                    break
                calls.append(Call("", None))
                at = max(at, found.end() + 1)
        return calls

    return read


def _named_json(render: Render) -> Reader:
    text = render(Call(_NAME, {}))
    opening = re.compile(_spaced(_lead(text[: text.rindex(_NAME)])) + _WORD + r"[^{]*")

    def read(text: str, tools: Tools) -> list[Call]:
        calls, at = [], 0
        while found := opening.search(text, at):
            try:
                arguments, at = _json_at(text, found.end())
            except _UNREADABLE:
                arguments, at = None, found.end()
            calls.append(_call(found[1], arguments))
        return calls

    return read


class _Pairs:
    """LEAD name FIRST key ASSIGN value BETWEEN key ASSIGN value CLOSE. A text value may stand in quotes."""

    def __init__(self, render: Render) -> None:
        call = Call(_NAME, {_KEY: _NUMBER, _SECOND_KEY: _NUMBER})
        head, _, rest = render(call).rpartition(_NAME)
        first, assign, between, _, _ = re.split(f"{_KEY}|{_SECOND_KEY}|{_NUMBER}", rest)
        self.quote = render(Call(_NAME, {_KEY: _TEXT})).split(_KEY + assign)[1].split(_TEXT)[0]
        close, separator = _ending(render, call, str(_NUMBER))
        empty, _ = _ending(render, Call(_NAME, {}), _NAME)
        self.opening = re.compile(_spaced(_lead(head)) + _WORD)
        self.following = re.compile(_spaced(separator) + _WORD)
        # White space at the start of an unquoted value belongs to it, but for what the template puts there.
        padding = r"\s*" if self.quote else f"(?:{re.escape(assign[len(assign.rstrip()) :])})?"
        key = r"([\w.-]+?)" + _spaced(assign).removesuffix(r"\s*") + padding
        self.first = re.compile(f"{_spaced(first)}{key}|{_spaced(empty)}")
        self.further = re.compile(f"{_spaced(between)}{key}|{_spaced(close)}")
        self.margin = between[: len(between) - len(between.lstrip())]

    def __call__(self, text: str, tools: Tools) -> list[Call]:
        calls, at = [], 0
        while found := (at and self.following.match(text, at)) or self.opening.search(text, at):
            try:
                arguments, at = self._arguments(text, found.end(), _text_parameters(tools, found[1]))
            except _UNREADABLE:
                arguments, at = None, found.end()
            calls.append(Call(found[1], arguments))
        return calls

    def _arguments(self, text: str, at: int, texts: set[str]) -> tuple[Any, int]:
        arguments, found = {}, self.first.match(text, at)
        while found and (key := found[1]):
            if self.quote:
                arguments[key], at = _literal_at(text, found.end(), self.quote)
                found = self.further.match(text, at)
            elif following := self.further.search(text, found.end()):
                end = following.start() + len(following[0]) - len(following[0].lstrip())
                value, found = text[found.end() : end].removesuffix(self.margin), following
                arguments[key] = value if key in texts else _typed(value)
            else:
                found = None
        if not found:
            raise ValueError("the call does not end")
        return arguments, found.end()


def _ending(render: Render, call: Call, last: str) -> tuple[str, str]:
    """What ends a call after its `last` part, and what then leads to the next call's name."""
    alone = render(call).rpartition(last)[2]
    with suppress(InputError, ValueError):  # some templates take one call in a turn
        text = render(call, Call(_OTHER, {}))
        joined = text[: text.rindex(_OTHER)].rpartition(last)[2]
        close = commonprefix([alone, joined])  # noqa: RUF071 (these are no paths)
        return close, joined[len(close) :]
    return alone, "\0"


def _lead(head: str) -> str:
    """The last tag before a call's name or object, with what follows it."""
    return head[max(head.rfind("<"), 0) :].strip()


def _spaced(text: str) -> str:
    """A pattern for the template's text, with any white space at its ends and where it has some."""
    return r"\s*".join(["", *map(re.escape, text.split()), ""])


def _call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):  # as OpenAI's interface has them
        arguments = _typed(arguments)
    return Call(str(name), arguments if isinstance(arguments, dict) else None)


def _text_parameters(tools: Tools, name: str) -> set[str]:
    for function in (tool.get("function", tool) for tool in tools or ()):
        if function.get("name") == name:
            properties = (function.get("parameters") or {}).get("properties") or {}
            return {key for key, schema in properties.items() if schema.get("type") == "string"}
    return set()


def _json_at(text: str, start: int) -> tuple[Any, int]:
    return json.JSONDecoder(strict=False).raw_decode(text, start)


def _typed(text: str) -> Any:
    """The value that unquoted text spells, or else that text."""
    with suppress(*_UNREADABLE):
        value, end = _literal_at(text, 0, '"')
        if not text[end:].strip() and not isinstance(value, str):
            return value
    return text


def _literal_at(text: str, start: int, quote: str) -> tuple[Any, int]:
    """A value as JSON or Python writes it, or with keys that have no quotes and with a token for a quote."""
    pieces, depth = [], 0
    for piece, end in _json_pieces(text, start, quote):
        pieces.append(piece)
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if not depth:
            return json.loads("".join(pieces)), end
    raise ValueError("the value does not end")


def _json_pieces(text: str, at: int, quote: str) -> Iterator[tuple[str, int]]:
    token = re.escape(quote) if len(quote) > 1 else "(?!)"
    piece = re.compile(
        rf"""\s*(?:{token}(?P<raw>.*?){token}|(?P<json>"(?:[^"\\]|\\.)*")|(?P<python>'(?:[^'\\]|\\.)*')"""
        r"|(?<=[{,])(?P<key>[\w.-]+)(?=:)|(?P<bare>[][{},:]|[\w.+-]+))",
        re.DOTALL,
    )
    while found := piece.match(text, at):
        kind, at = found.lastgroup, found.end()
        if kind == "bare":
            yield {"True": "true", "False": "false", "None": "null"}.get(found[kind], found[kind]), at
        elif kind == "json":
            yield json.dumps(_json_at(found[kind], 0)[0]), at
        else:
            value = ast.literal_eval(found[kind].replace("\n", r"\n")) if kind == "python" else found[str(kind)]
            yield json.dumps(value), at
