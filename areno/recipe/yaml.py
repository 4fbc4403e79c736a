"""YAML 1.2 to plain values, keeping the line of each and refusing what would be silently lost or take forever."""

import re
from itertools import accumulate
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from areno.errors import InputError
from areno.recipe.values import FileText
from areno.textfile import open_text, plain_name

MAX_CHARACTERS = 200_000
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""After aliases are expanded."""

Key = tuple[str | int, ...]

_TYPED = ("null", "bool", "int", "float")
_FREE_FORM = {("model", "config"), ("data", "template_options")}  # their keys are someone else's, and stay as typed
_BEFORE_VALUE = re.compile(r"\s*(-\s+)?([\w-]+:\s+)?")


class Document:
    """`values` is the content, and `lines` the line of each key and list item. Strings remember `folder`."""

    def __init__(self, text: str, name: str, folder: Path, under: Key = ()) -> None:
        self.name, self._folder, self._count = name, folder, 0
        self.lines: dict[Key, int] = {}
        self._yaml = YAML(typ="safe", pure=True)
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{name}: longer than a recipe's limit of {MAX_CHARACTERS:,} characters. Is it a recipe?")
        text = _tidy(text)
        too_deep = InputError(f"{name}: nests deeper than the limit of {MAX_DEPTH} levels.")
        # The parser slows down with every open bracket, so they are counted first.
        if any(depth > 2 * MAX_DEPTH for depth in accumulate((c in "[{") - (c in "]}") for c in text)):
            raise too_deep
        try:
            root = self._yaml.compose(text)
        except RecursionError:
            raise too_deep from None
        except YAMLError as error:
            raise InputError(_explain(error, text, name)) from None
        self.values = None if root is None else self._convert(root, under, 0)

    @classmethod
    def read(cls, path: Path) -> "Document":
        with open_text(path) as file:
            return cls(file.read(MAX_CHARACTERS + 1), str(path), path.resolve().parent)

    def _refuse(self, node: Node, problem: str) -> InputError:
        return InputError(f"{self.name}:{node.start_mark.line + 1}: {problem}")

    def _convert(self, node: Node, key: Key, depth: int) -> Any:
        self._count += 1
        if depth > MAX_DEPTH:
            raise self._refuse(node, f"nests deeper than the limit of {MAX_DEPTH} levels.")
        if self._count > MAX_VALUES:
            raise self._refuse(node, f"its aliases expand to more than the limit of {MAX_VALUES:,} values.")
        kind = str(node.tag).removeprefix("tag:yaml.org,2002:")
        if kind not in (*_TYPED, "str", "timestamp", "value", "map", "seq"):
            raise self._refuse(node, f"the tag {node.tag} means nothing in a recipe. Remove it, or add quotes.")
        if isinstance(node, MappingNode):
            return self._mapping(node, key, depth)
        if not isinstance(node, ScalarNode):
            self.lines |= {(*key, index): item.start_mark.line + 1 for index, item in enumerate(node.value)}
            return [self._convert(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if kind in _TYPED:
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise self._refuse(node, f"{node.value[:40]!r} is no {kind}.") from None
        text = FileText(node.value)
        text.folder = self._folder
        return text

    def _mapping(self, node: MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for name_node, value in node.value:
            if not isinstance(name_node, ScalarNode):
                raise self._refuse(name_node, "a key must be a plain name.")
            if name_node.value == "<<":
                bases = self._convert(value, key, depth + 1)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._refuse(name_node, "<< merges mappings only.")
                    merged = base | merged
                continue
            name = key_name(key, name_node.value)
            if name in seen:
                raise self._refuse(name_node, f"`{name}` is already set on line {seen[name]}. Keep one of the two.")
            seen[name] = name_node.start_mark.line + 1
            # A key with nothing after it, such as a section whose lines are all commented out, is not set.
            if value.value != "" or value.style or key[:2] in _FREE_FORM:
                own[name] = self._convert(value, (*key, name), depth + 1)
        self.lines |= {(*key, name): line for name, line in seen.items()}
        return merged | own


def _tidy(text: str) -> str:
    """Undoes what pasting from a web page or a chatbot adds: a code fence, no-break spaces, tabs. Lines stay."""
    lines = [line.rstrip() for line in text.rstrip("\x1a").split("\n")]
    # Beside lines that are indented with spaces, a tab's width is anyone's guess.
    blanks = str.maketrans(dict.fromkeys("\u00a0" if any(line[:1] == " " for line in lines) else "\u00a0\t", " "))
    tidied = (_BEFORE_VALUE.sub(lambda match: match[0].translate(blanks), line, count=1) for line in lines)
    return "\n".join("" if line.startswith("```") else line for line in tidied)


def key_name(parent: Key, name: str) -> str:
    return name if parent[:2] in _FREE_FORM else plain_name(name)


def _explain(error: YAMLError, text: str, name: str) -> str:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        return f"{name}:{line}: not valid YAML: {str(error).splitlines()[0]}."
    lines = text.split("\n")
    # An unclosed quote or bracket is noticed long after the place to mend.
    unclosed = error.context_mark and any(word in (error.context or "") for word in ("flow", "quoted", "simple key"))
    line = (error.context_mark if unclosed else error.problem_mark).line
    source = lines[min(line, len(lines) - 1)]
    if "\t" in source:
        remedy = "Use spaces, not tabs."
    elif "\\" in source:
        remedy = "Write a path with / or in 'single quotes'."
    elif unclosed:
        remedy = "Close each quote and bracket, and put a space after a key's colon."
    else:
        remedy = "Check the indentation, and put quotes around a value that starts with * or holds ': '."
    return f"{name}:{line + 1}: not valid YAML: {error.problem}.\n  {source.strip()[:100]}\n{remedy}"
