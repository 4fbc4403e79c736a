"""report.html: one run, or several side by side, as a page that needs no script, font or other file."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean, median
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from areno.evaluation.report import chart
from areno.recipe import Recipe
from areno.runs import atomic
from areno.runs.best import Criterion
from areno.runs.folder import RunFolder
from areno.runs.samples import saved_samples

Curves = dict[str, list[chart.Point]]
Table = dict[str, list[Any]]
"""A row's label, and its value for each run: None where the run has none."""

_FIRST = {"reward": "Reward", "eval_reward": "Eval reward"}
_FIRST |= {"loss": "Loss", "eval_loss": "Eval loss", "tokens_per_second": "Tokens per second"}
_LAST = {"lr": "Learning rate", "grad_norm": "Gradient norm"}


def write_report(runs: Sequence[Path], to: Path) -> None:
    """Writes the page for these run folders, which need not be finished."""
    folders = [RunFolder.holding(run) for run in runs]
    metrics = [folder.metrics() for folder in folders]
    curves = [_curves(lines) for lines in metrics]
    records, recipes = [folder.record for folder in folders], [folder.recipe for folder in folders]
    settings = _side_by_side([recipe.model_dump(mode="json", exclude={"output"}) for recipe in recipes])
    templates = Environment(
        loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = templates.get_template("page.jinja").render(
        names=_names([folder.path for folder in folders]),
        results=_side_by_side([_results(*run) for run in zip(records, recipes, metrics, curves, strict=True)]),
        completions=[_completions(lines) for lines in metrics],
        charts=_charts(curves),
        frame=chart,
        samples=_samples(folders),
        data=_side_by_side([_data(record["data"]) for record in records]),
        fused=_side_by_side([_fused(record.get("patch") or {}) for record in records]),
        differences={key: values for key, values in settings.items() if any(value != values[0] for value in values)},
        recipes=settings,
        machine=_side_by_side([_machine(record) for record in records]),
    )
    with atomic.writing(to) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def is_report(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as page:
        return " · areno</title>".encode() in page.read(2**16)
    return False


def _names(paths: Sequence[Path]) -> list[str]:
    names = [path.resolve().name for path in paths]
    return names if len(set(names)) == len(names) else [str(path) for path in paths]


def _curves(metrics: Sequence[Mapping[str, Any]]) -> Curves:
    curves: Curves = {}
    for line in metrics:
        for key, value in line.items():
            if key != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(key, []).append((line["step"], value))
    return curves


def _charts(curves: Sequence[Curves]) -> list[chart.Chart]:
    """The usual metrics, around whichever ones the method logged."""
    logged = {key: _title(key) for run in curves for key in run if key not in ("tokens", "computed_tokens")}
    titles = _FIRST | {key: title for key, title in logged.items() if key not in _FIRST | _LAST} | _LAST
    return [chart.plot(title, [run.get(key, []) for run in curves]) for key, title in titles.items() if key in logged]


def _title(key: str) -> str:
    metric, slash, source = key.partition("/")
    return metric.replace("_", " ").capitalize() + (f" on {source}" if slash else "")


def _results(
    record: Mapping[str, Any], recipe: Recipe, metrics: Sequence[Mapping[str, Any]], curves: Curves
) -> dict[str, Any]:
    """What decides between runs comes first."""
    done = max((step for curve in curves.values() for step, _ in curve), default=0)
    values = {key: [value for _, value in curve] for key, curve in curves.items()}
    results: dict[str, str | None] = {}
    if best := Criterion.of(recipe).best(metrics):
        when = f"at step {best['step']:,}" if best["step"] else "before training"
        results["Best"] = f"{_title(best['metric'])} {best['value']:.4g}, {when}"
    if rewards := values.get("reward"):
        span = len(rewards) // 10 or 1  # one step's reward is mostly noise
        results["Reward"] = f"{fmean(rewards[:span]):.4g} → {fmean(rewards[-span:]):.4g}"
    evaluated = [key for key in values if key.startswith("eval_")]
    if rewards:  # a policy gradient's loss and its other terms say little, and have their curves
        evaluated = [key for key in evaluated if key.startswith("eval_reward") or key == Criterion.of(recipe).metric]
    for key in evaluated or values.keys() & (set() if rewards else {"loss"}):
        results[_title(key)] = f"{values[key][0]:.4g} → {values[key][-1]:.4g}"
    results["Wall time"] = str(timedelta(seconds=round(record["seconds"]))) if "seconds" in record else None
    results["Peak memory"] = f"{peak / 2**30:.1f} GiB" if (peak := record.get("peak_memory")) else None
    results["Status"] = f"{record['status']}, {done:,} of {record['steps']:,} steps"
    if skipped := sum("skipped" in line for line in metrics):
        results["Skipped steps"] = f"{skipped:,}"
    results["Model"] = recipe.model.name
    trained = f"LoRA rank {recipe.lora.rank}" if recipe.lora else "all weights"
    results["Method"] = f"{recipe.method_name.upper()}, {trained}"
    if "tokens_per_second" in values:
        results["Tokens"] = f"{sum(values['tokens']):,}, at a median of {median(values['tokens_per_second']):,.0f}/s"
    if record.get("trainable_parameters"):
        results["Trained parameters"] = f"{record['trainable_parameters']:,} of {record['parameters']:,}"
    return results


def _completions(metrics: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The first, the middle and the last of the steps that logged some."""
    steps = [line for line in metrics if line.get("completions")]
    return [steps[place] for place in sorted({0, len(steps) // 2, len(steps) - 1})] if steps else []


def _data(summary: Mapping[str, Any]) -> dict[str, str]:
    rows = {}
    for name, title in (("train", "Training"), ("eval", "Held out")):
        if not (split := summary[name]):
            continue
        rows[title] = f"{split['rows']:,} rows, {split['tokens']:,} tokens, {split['trained_tokens']:,} in the loss"
        rows[f"{title}: files"] = "\n".join(file for source in split["sources"] for file in source["files"][:5])
        bins = (f"{part['rows']:,} of {part['from']}–{part['to']}" for part in split["histogram"] if part["rows"])
        rows[f"{title}: rows by tokens"] = f"{', '.join(bins)}; the longest has {split['longest']:,}"
        rows[f"{title}: duplicates"] = f"{split['duplicates'] or ''}"
        for kind, label in (("dropped", "dropped, "), ("notes", "")):
            for reason, tally in split[kind].items():
                rows[f"{title}: {label}{reason}"] = f"{tally['count']:,}, first at {tally['first'][0]}"
    rows["Held out, but also trained on"] = f"{(summary['overlap'] or {}).get('rows') or ''}"
    return {label: text for label, text in rows.items() if text}


def _fused(patch: Mapping[str, Mapping[str, str]]) -> dict[str, int]:
    """Numbers of modules, by role where fused and by reason where not."""
    skipped = (f"Not fused: {reason}" for reason in patch.get("skipped", {}).values())
    return dict(Counter(patch.get("patched", {}).values()) + Counter(skipped))


def _machine(record: Mapping[str, Any]) -> dict[str, Any]:
    keys = ("device", "processes", "dtype", "plan", "versions", "model_revision", "data_hash")
    return {key: record.get(key) for key in keys}


def _samples(folders: Sequence[RunFolder]) -> list[tuple[dict[str, str], dict[int, dict[str, str]]]]:
    """Each distinct prompt, with the answers of the runs that were asked it, by the run's index."""
    asked: dict[str, dict[int, dict[str, str]]] = {}
    for index, folder in enumerate(folders):
        for sample in saved_samples(folder.path):
            asked.setdefault(sample["prompt"], {})[index] = sample
    return [(next(iter(answers.values())), answers) for answers in asked.values()]


def _side_by_side(runs: Sequence[Mapping[str, Any]]) -> Table:
    flat = [dict(_leaves(run)) for run in runs]
    return {key: [run.get(key) for run in flat] for key in dict.fromkeys(key for run in flat for key in run)}


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under dotted keys. A list of one mapping, such as a lone data source, needs no index."""
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _leaves(child, f"{key}.{name}" if key else name)
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        for index, child in enumerate(value):
            yield from _leaves(child, f"{key}.{index}" if len(value) > 1 else key)
    elif value is not None and value != []:
        yield key, ", ".join(map(str, value)) if isinstance(value, list) else value
