"""Writes the JSON Schema and the key tables of docs/recipe.md from areno/recipe/schema.py. Run it after a change."""

import json
from collections.abc import Iterator
from pathlib import Path

from areno.recipe.keys import SCHEMA_FILE, dotted_keys, expected, json_schema, key_schema, section_at
from areno.recipe.schema import Recipe
from areno.recipe.values import Section

PAGE = Path(__file__).parents[1] / "docs" / "recipe.md"
MARK = "<!-- From here on, scripts/recipe_reference.py writes this page. -->\n"


def files() -> dict[Path, str]:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return {
        SCHEMA_FILE: json.dumps(json_schema(), indent=1) + "\n",
        PAGE: introduction + MARK + "\n".join(_tables()) + "\n",
    }


def _tables() -> Iterator[str]:
    places: dict[type[Section], list[str]] = {Recipe: []}
    for dotted, section, name in dotted_keys():
        if inner := section_at(section, name):
            places.setdefault(inner, []).append(f"`{dotted}`")
    for section, keys in places.items():
        yield f"\n### {', '.join(keys) or 'Top level'}\n"
        if section.short_for:
            yield f"A bare value stands for `{section.short_for}`.\n"
        yield "| Key | Takes | Default | Meaning |\n| --- | --- | --- | --- |"
        for name in section.model_fields:
            meaning = " ".join(key_schema(section, name)["description"].split())
            yield f"| `{name}` | {expected(section, name)} | {_default(section, name)} | {meaning} |"


def _default(section: type[Section], name: str) -> str:
    if section.model_fields[name].is_required():
        return "required"
    value = key_schema(section, name).get("default")
    if value is None or isinstance(value, dict | list):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value).removesuffix('.0')}`"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
