"""The recipe's keys as people and editors see them: the JSON Schema, and each key's type in words."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from areno.recipe.schema import Recipe
from areno.recipe.values import Section, alternatives

SCHEMA_FILE = Path(__file__).with_name("schema.json")
"""`json_schema()`, for editors."""

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_WORDS = {"integer": "a whole number", "number": "a number", "string": "text", "object": "a mapping"}


@cache
def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Recipe.model_json_schema()}


def section_at(section: type[Section] | None, name: str | int) -> type[Section] | None:
    """The kind of mapping that a key holds, if it is one with known keys. A list's items share the list's."""
    if section is None or isinstance(name, int):
        return section
    options = alternatives(section.model_fields[name].annotation) if name in section.model_fields else ()
    return next((option for option in options if isinstance(option, type) and issubclass(option, Section)), None)


def takes_list(section: type[Section] | None, name: str | int) -> bool:
    if section is None or name not in section.model_fields:
        return False
    return "a list" in _options(key_schema(section, str(name)))


def dotted_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, type[Section], str]]:
    """Every key, with the section that has it and its name there."""
    for name in section.model_fields:
        yield prefix + name, section, name
        if inner := section_at(section, name):
            yield from dotted_keys(inner, f"{prefix}{name}.")


def key_schema(section: type[Section], name: str) -> dict[str, Any]:
    schema = json_schema() if section is Recipe else json_schema()["$defs"][section.__name__]
    return schema.get("anyOf", [schema])[-1]["properties"][name]


def expected(section: type[Section], name: str) -> str:
    """What a key takes, such as "`auto` or a whole number > 0"."""
    *others, last = dict.fromkeys(_options(key_schema(section, name)))
    return f"{', '.join(others)} or {last}" if others else last


def _options(schema: dict[str, Any]) -> Iterator[str]:
    if "$ref" in schema:
        yield from _options(json_schema()["$defs"][schema["$ref"].rpartition("/")[2]])
    elif "anyOf" in schema:
        for option in schema["anyOf"]:
            yield from _options(option)
    elif "enum" in schema or "const" in schema or schema["type"] == "boolean":
        values = [schema["const"]] if "const" in schema else schema.get("enum", [True, False])
        yield from (f"`{value if isinstance(value, str) else json.dumps(value)}`" for value in values)
    elif "examples" in schema:
        yield from (f"`{example}`" for example in schema["examples"])
    elif schema["type"] == "array":
        yield "a list"
    elif schema["type"] != "null":
        bounds = " and ".join(f"{sign} {schema[bound]}" for bound, sign in _BOUNDS.items() if bound in schema)
        yield f"{_WORDS[schema['type']]} {bounds}".strip()
