"""What all sections of a recipe share: strict keys, short forms, and paths that know where they were written."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.json_schema import GetJsonSchemaHandler, JsonSchemaValue

from areno.textfile import plain_name


class FileText(str):
    """A string from a recipe file. If it turns out to be a path, it is relative to `folder`."""

    folder: Path


def locate(path: str) -> str:
    """The absolute form of a path from a recipe file or, for any other string, from the working directory."""
    folder = path.folder if isinstance(path, FileText) else Path.cwd()
    place = folder / os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for a name such as ~draft.csv)
    if "\\" in path and not place.exists():  # written on Windows
        place = folder / path.replace("\\", "/")
    # Links are not followed: in a download cache they lead to files without a suffix.
    return os.path.normpath(place)


def _path(value: Any) -> Any:
    if isinstance(value, Path):
        value = str(value)
    return locate(value) if isinstance(value, str) and value else value


def _path_or_hub_id(value: Any) -> Any:
    is_path = isinstance(value, str) and (value.startswith((".", "~")) or os.path.isdir(locate(value)))  # noqa: PTH112
    return _path(value) if is_path or isinstance(value, Path) else value


def _one_or_more(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


LocalPath = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
FolderOrHubId = Annotated[str, Field(min_length=1), BeforeValidator(_path_or_hub_id)]


def at_most(limit: int) -> AfterValidator:
    """A bound that lies beyond any use and short of an overflow. It is told only to someone who passes it."""

    def check(value: float) -> float:
        if value > limit:
            raise ValueError(f"is too large; the most is {limit:,}")
        return value

    return AfterValidator(check)


class OneOrMore:
    """Annotates a list whose single item may be written without the brackets."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return BeforeValidator(_one_or_more).__get_pydantic_core_schema__(source, handler)

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core_schema)
        return {"anyOf": [schema["items"], schema]}


def alternatives(annotation: Any) -> Iterator[Any]:
    """The plain types and literal values that an annotation allows, through unions and lists."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin in (None, dict):
        yield origin or annotation
    else:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from alternatives(argument)


class Section(BaseModel):
    """A mapping with known keys. A key's docstring is its description in the JSON Schema and the reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    short_for: ClassVar[str | None] = None
    """The key that a bare value stands for: `model: gpt2` is `model: {name: gpt2}`."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if cls.short_for is None or isinstance(value, dict | cls) else {cls.short_for: value}

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        allowed = list(alternatives(cls.model_fields[str(info.field_name)].annotation))
        if isinstance(value, bool) and (int in allowed or float in allowed):
            raise ValueError  # pydantic would take `true` for the number 1
        if isinstance(value, str) and plain_name(value) in allowed:
            return plain_name(value)
        return value

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core_schema)
        if cls.short_for is None:
            return schema
        short = handler.resolve_ref_schema(schema)["properties"][cls.short_for]
        return {"anyOf": [{key: short[key] for key in ("type", "anyOf") if key in short}, schema]}
