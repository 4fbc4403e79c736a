"""Pydantic's findings as one message: for each mistake its place, its key and the remedy."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from areno.recipe.keys import dotted_keys, expected, section_at
from areno.recipe.schema import Recipe
from areno.recipe.values import Section
from areno.recipe.yaml import Key

# What other trainers call our keys.
_ELSEWHERE = {
    "base_model": "model",
    "model_name": "model",
    "model_name_or_path": "model",
    "dataset": "data.train",
    "datasets": "data.train",
    "val_set_size": "data.eval",
    "validation": "data.eval",
    "test": "data.eval",
    "sequence_len": "data.max_length",
    "max_seq_length": "data.max_length",
    "r": "lora.rank",
    "lora_r": "lora.rank",
    "target_modules": "lora.targets",
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "gradient_accumulation_steps": "train.batch_size",
    "per_device_train_batch_size": "train.batch_size",
    "output_dir": "output",
}
_SHOWN = 5


def explain(error: ValidationError, values: dict[str, Any], place_of: Callable[[Key], str]) -> str:
    findings: dict[Key, str] = {}
    details = error.errors()
    if any(detail["type"] == "extra_forbidden" for detail in details):  # a misspelt key is also a missing one
        details = [detail for detail in details if detail["type"] != "missing"]
    for detail in details:
        key, value = _follow(detail["loc"], values)
        reason = str(detail.get("ctx", {}).get("error", ""))
        if detail["type"] == "extra_forbidden":
            findings[key] = _unknown(key)
        elif detail["type"] == "missing":
            key = (*key, detail["loc"][-1])
            findings[key] = f"is missing. {_section(key).model_fields[str(key[-1])].description}"
        elif reason:
            # A check across sections names the key to blame.
            if not key:
                blamed, _, reason = reason.partition(": ")
                key = tuple(blamed.split("."))
            findings[key] = reason
        else:
            findings.setdefault(key, _wrong_value(key, value))
    # Where a key takes one of several forms, the form that fits furthest is the one that was meant.
    deepest = [key for key in findings if not any(other != key and other[: len(key)] == key for other in findings)]
    lines = [f"{place_of(key)}: {'.'.join(map(str, key))}: {findings[key]}" for key in deepest]
    return "\n".join(lines[:_SHOWN] + [f"and {len(lines) - _SHOWN} more"] * (len(lines) > _SHOWN))


def _follow(location: Key, values: Any) -> tuple[Key, Any]:
    """The part of pydantic's location that the user wrote, without its names of union members and short forms."""
    key: list[str | int] = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (isinstance(values, list) and isinstance(part, int)):
            key.append(part)
            values = values[part]  # type: ignore[index]
    return tuple(key), values


def _section(key: Key) -> type[Section]:
    """The section that has the key's last name."""
    section: type[Section] = Recipe
    for name in [part for part in key if isinstance(part, str)][:-1]:
        section = section_at(section, name) or section
    return section


def _unknown(key: Key) -> str:
    name, section = str(key[-1]), _section(key)
    if "." not in name and (near := get_close_matches(name, section.model_fields, n=1, cutoff=0.66)):
        return f"unknown key. Did you mean `{near[0]}`?"
    homes: dict[str, str] = {}
    for dotted, _, known in sorted(dotted_keys(), key=lambda entry: entry[0].count(".")):
        homes = {known: dotted, dotted: dotted} | homes
    homes |= _ELSEWHERE
    if near := get_close_matches(name, homes, n=1, cutoff=0.75):
        parent, _, last = homes[near[0]].rpartition(".")
        return f"unknown key. Did you mean `{last}`, {f'indented under `{parent}`' if parent else 'at the top level'}?"
    return f"unknown key. The keys here are {', '.join(section.model_fields)}."


def _wrong_value(key: Key, value: Any) -> str:
    section, name = _section(key), [part for part in key if isinstance(part, str)][-1]
    if name not in section.model_fields:
        return "is not valid here."
    wanted = expected(section, name)
    message = f"expected {wanted}, not {'null' if value is None else repr(value)[:60]}."
    if isinstance(value, str) and (near := get_close_matches(value, re.findall(r"`(\w+)`", wanted), n=1)):
        return f"{message} Did you mean `{near[0]}`?"
    if isinstance(value, str) and re.fullmatch(r"[\d.,' ]+%?", value):
        return f"{message} Write a number like 0.05, 2048 or 2e-4."
    if type(value) in (int, float) and wanted.startswith("text"):
        return f"{message} If it is a name, put it in quotes."
    return message
