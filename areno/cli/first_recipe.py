"""A first recipe for a model and some data: short, with a reason beside each choice."""

import json
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from areno.data import Dataset, Sample, load_tokenizer, prepare, samples
from areno.data.layouts import LayoutError, classifier_columns, count_known, find_layout, has_verdict
from areno.data.readers import read_source
from areno.models.base import load_config
from areno.recipe import Recipe, load_recipe, method_of
from areno.recipe.keys import SCHEMA_FILE
from areno.recipe.schema import Columns
from areno.trainer.estimate import Estimate, estimate_run, gigabytes
from areno.trainer.fitting import remedy

LONGEST = 8192
"""Longer rows are left out until the user asks for them."""
MOST_EVAL_ROWS = 500
FEWEST_ROWS_FOR_EVAL = 20


def first_recipe(start: Recipe, path: Path) -> str:
    """The text of a recipe to be saved at `path`. Of `start`, the model, the data and its columns count."""
    start.data.columns = start.data.columns or _classifier_columns(start)
    first = next(samples(start, "train"), None)
    method = _suited_method(first) if first else "sft"
    is_text = first is not None and first.text is not None
    context = getattr(load_config(start.model).get_text_config(), "max_position_embeddings", None) or LONGEST
    limit = min(context, start.data.max_length if is_text else LONGEST)
    recipe = load_recipe({"model": start.model, "method": method, "data": start.data}, [f"data.max_length={limit}"])
    tokenizer = load_tokenizer(recipe)
    rows = prepare(recipe, tokenizer).train

    memory = estimate_run(recipe, rows, tokenizer)
    if not memory.fits and memory.device != "CPU":
        recipe.model.quantize = "nf4"
        memory = estimate_run(recipe, rows, tokenizer)

    folder = path.resolve().parent
    lines = [
        (f"# yaml-language-server: $schema={SCHEMA_FILE.as_uri()}", ""),
        (f"# {_about_memory(recipe, rows, memory)}", ""),
        *_model_lines(recipe, folder),
        (f"method: {method}", method_of(recipe).purpose),
        *_data_lines(recipe, rows, folder),
        ("lora: {rank: 16, alpha: 32}", "`lora: false` trains all weights"),
        *_train_lines(recipe, len(rows)),
        (f"output: {_scalar('runs/' + _run_name(recipe, path))}", "relative to the working directory"),
    ]
    return "".join(f"{line:32}  # {reason}\n" if reason else f"{line}\n" for line, reason in lines)


def _suited_method(first: Sample) -> str:
    is_judged = has_verdict(first.record) and first.answer is not None and "label" not in first.layout
    return "dpo" if first.rejected else "kto" if is_judged else "sft"


def _classifier_columns(recipe: Recipe) -> Columns | None:
    """The text and its label, if the rows have such columns and are no conversations."""
    first = next(read_source(recipe.data.train[0], partial(count_known, ())), None)
    if not first or not (columns := classifier_columns(tuple(first.values))):
        return None
    with suppress(LayoutError):
        if "text" not in find_layout(tuple(first.values), (), method_of(recipe)):
            return None
    return Columns(**columns)


def _about_memory(recipe: Recipe, rows: Dataset, memory: Estimate) -> str:
    facts = f"Needs at least about {gigabytes(memory.least)}; {memory.device} has {gigabytes(memory.available)}."
    return facts if memory.fits else f"{facts} {remedy(recipe, rows, memory)}."


def _model_lines(recipe: Recipe, folder: Path) -> list[tuple[str, str]]:
    name = recipe.model.name
    name = _scalar(f"./{_relative(name, folder)}".replace("./../", "../", 1) if Path(name).is_absolute() else name)
    if recipe.model.quantize == "none":
        return [(f"model: {name}", "")]
    return [("model:", ""), (f"  name: {name}", ""), ("  quantize: nf4", "to fit; needs `pip install bitsandbytes`")]


def _data_lines(recipe: Recipe, rows: Dataset, folder: Path) -> list[tuple[str, str]]:
    data = recipe.data
    lines = [("data:", ""), (f"  train: {_scalar(_relative(str(data.train[0].path), folder))}", f"{len(rows):,} rows")]
    if data.columns:
        pairs = (f"{part}: {_scalar(name)}" for part, name in data.columns.model_dump(exclude_none=True).items())
        reason = "a classifier; without `label`, the text itself is learnt" if data.columns.label else ""
        lines.append((f"  columns: {{{', '.join(pairs)}}}", reason))
    if len(rows) >= FEWEST_ROWS_FOR_EVAL:
        share = float(f"{min(0.1 if len(rows) < 1000 else 0.05, MOST_EVAL_ROWS / len(rows)):.1g}")
        lines.append((f"  eval: {share:g}", f"holds out about {round(share * len(rows)):,} rows; or name a file"))
    max_length = min(data.max_length, max(512, 1 << (rows.longest - 1).bit_length()))
    return [*lines, (f"  max_length: {max_length}", f"the longest row has {rows.longest:,} tokens")]


def _train_lines(recipe: Recipe, rows: int) -> list[tuple[str, str]]:
    # Little data needs more passes and smaller batches to give the optimiser enough steps.
    epochs = min(method_of(recipe).most_epochs, 1 if rows >= 10_000 else 2 if rows >= 1000 else 3)
    batch_size = 4 if rows < 200 else 8 if rows < 2000 else 16
    return [
        ("train:", ""),
        (f"  epochs: {epochs}", "use fewer if the eval loss rises again"),
        (f"  batch_size: {batch_size}", "rows per step; memory does not depend on it"),
        (f"  lr: {recipe.train.lr:.0e}".replace("e-0", "e-"), ""),
    ]


def _run_name(recipe: Recipe, path: Path) -> str:
    data = re.sub(r"\W+", "-", Path(str(recipe.data.train[0].path)).name.partition(".")[0]).strip("-")
    return data if path.stem == "recipe" and data else path.stem


def _relative(path: str, folder: Path) -> str:
    return Path(os.path.relpath(path, folder)).as_posix()


def _scalar(text: str) -> str:
    """Quoted, unless YAML is sure to read it as this very string."""
    plain = re.fullmatch(r"(\.\.?/|[A-Za-z])[\w./-]*", text) and text.lower() not in ("true", "false", "null")
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())
