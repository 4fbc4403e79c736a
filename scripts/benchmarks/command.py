"""Measures rows of the tables in docs/performance.md. Each is printed as it comes, and the tables at the end.

  scripts/benchmark                                   everything
  scripts/benchmark step attention                    two cases
  scripts/benchmark 'step/qwen*/floor,areno' --top 8  some rows, with their slowest kernels
  scripts/benchmark curve/llama-1b shape=llama-8b layers=4 train.lr=1e-4

A row is named CASE/WORK/CONTENDER. Each part takes commas and wildcards, and the later parts may be left out.
KEY=VALUE changes an option of the rows named before it. A key with a dot goes into areno's recipe.

environment:
  BENCHMARK_DATA       the folder of gsm8k-train.jsonl, oasst-preference.jsonl and glaive-toolcall.json
  BENCHMARK_TOKENIZER  a folder or hub id; the default is HuggingFaceTB/SmolLM2-135M-Instruct
  BENCHMARK_PATH_NAME  goes ahead of PYTHONPATH for contenders with NAME in theirs, as in BENCHMARK_PATH_UNSLOTH
"""

import argparse
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

from benchmarks.cases import CASES, Figures
from benchmarks.harness import Row, gpu, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="ROWS [KEY=VALUE ...]")
    parser.add_argument("--list", action="store_true", help="print the rows and their options, and measure nothing")
    parser.add_argument("--tiny", action="store_true", help="shrink the work and run it on the CPU, to find mistakes")
    parser.add_argument("--jobs", type=int, default=8, help="most rows that warm up side by side (default: 8)")
    parser.add_argument("--limit", type=float, default=900, help="most seconds for one row (default: 900)")
    parser.add_argument("--cold", action="store_true", help="give each row empty compiler caches")
    parser.add_argument("--top", type=int, default=0, help="print this many of a row's slowest kernels")
    settings = parser.parse_intermixed_args()
    try:
        rows = select(settings.words or ["*"], settings.tiny)
    except ValueError as error:
        parser.error(str(error))
    if settings.list:
        for row in rows:
            print(f"{row.name:48}", *(f"{key}={value}" for key, value in row.options.items()))
        return
    card, gib = gpu()
    if not card and not all(row.options.get("cpu") for row in rows):
        parser.error("these rows need an NVIDIA GPU, and nvidia-smi finds none. --tiny runs them on the CPU")

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: dict[Row, Figures] = {}
    with suppress(KeyboardInterrupt):  # the rows that are done still get their tables
        for row, figures in run(rows, gib, max(settings.jobs, 1), settings.limit, settings.cold):
            results[row] = figures
            print(f"{row.name}:", "; ".join(f"{title}={figures[title]}" for title in columns([figures])), flush=True)
            for kernel, ms in figures.get("_kernels", [])[: settings.top]:
                print(f"  {ms:9.3f} ms  {kernel[:90]}", flush=True)
    print(*tables({row: results[row] for row in rows if row in results}, card), sep="\n")
    sys.exit(len(results) < len(rows) or any("_failed" in figures for figures in results.values()))


def select(words: list[str], tiny: bool) -> list[Row]:
    groups: list[tuple[str, dict[str, Any]]] = []
    for word in words:
        key, is_option, value = word.partition("=")
        if not is_option:
            groups.append((word, {}))
        elif not groups:
            raise ValueError(f"{word} must follow the rows that it changes")
        else:
            groups[-1][1][key] = value
            with suppress(ValueError):
                groups[-1][1][key] = json.loads(value)
    rows = []
    for pattern, changes in groups:
        if not (found := list(_matching(pattern, changes, tiny))):
            raise ValueError(f"no row is named {pattern}. The cases are {', '.join(CASES)}; --list shows their rows")
        rows += found
    return rows


def _matching(pattern: str, changes: dict[str, Any], tiny: bool) -> Iterator[Row]:
    choices = [part.split(",") for part in pattern.split("/", 2)]
    for name, case in CASES.items():
        for work in case.works:
            label = " ".join([work.name, *(f"{key}={value}" for key, value in changes.items())])
            options = work.options | changes | (case.tiny | {"cpu": True} if tiny else {})
            for contender in work.contenders:
                parts = zip((name, work.name, contender), choices, strict=False)
                if all(any(fnmatchcase(part, choice) for choice in some) for part, some in parts):
                    yield Row(name, label, contender, case.function, options, tiny)


def tables(results: dict[Row, Figures], card: str) -> Iterator[str]:
    """In Markdown, one for each case."""
    for name, case in CASES.items():
        rows = [row for row in results if row.case == name]
        if not rows:
            continue
        for _, alike in groupby(rows, lambda row: row.work) if case.compare else ():
            case.compare({row.contender: results[row] for row in alike})
        titles = columns([results[row] for row in rows])
        yield f"\n{case.title} ({'CPU' if rows[0].options.get('cpu') else card})\n"
        yield f"| Work | Contender | {' | '.join(titles)} |\n{'| --- ' * (len(titles) + 2)}|"
        for row in rows:
            cells = [row.work, row.contender, *(results[row].get(title, "") for title in titles)]
            yield f"| {' | '.join(map(str, cells))} |"


def columns(rows: list[Figures]) -> list[str]:
    titles = dict.fromkeys(title for figures in rows for title in figures if title[0] != "_" and figures[title] != "")
    return sorted(titles, key=lambda title: title == "Notes")
