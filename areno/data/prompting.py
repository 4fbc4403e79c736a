"""How a run prompts its model, from training through to the template and the stop tokens that it is saved with.

The data's summary keeps this under `template`, so it is part of run.json:

preamble          the Jinja that goes before the saved chat template, or ""
defaults          the template variables that the run was trained with, for servers that set their own
thinking          null, or the template's `switch`, its `default` when saved, and the turns trained `on` and `off`
date              null, or the day that the template wrote into the prompts
old_run           whether areno 0.1.0 began the run, and so all of it is trained in the template's default mode
"""

import copy
import datetime
import re
from pathlib import Path
from typing import Any

from areno.data.chat.preamble import WRITTEN_AS_TEXT, preamble
from areno.data.chat.reasoning import THINK
from areno.data.dataset import Dataset
from areno.data.encoder import CORRECTED, Encoder
from areno.data.store import shared
from areno.recipe import Recipe

Summary = dict[str, Any]
"""`Prepared.summary`, which is `data` in run.json."""


def as_trained(tokenizer: Any, recipe: Recipe, summary: Summary) -> Encoder:
    """What a run's result is used and saved with: the encoder's `tokenizer`, `stop_ids` and `pad_id`.

    That tokenizer's chat template gives the prompts of training without being passed any variable. `tokenizer` is the
    run's own, from before or after training, and stays as it is.
    """
    added = _recorded(recipe, summary)["preamble"]
    return Encoder(_with_preamble(tokenizer, added, added), recipe.data.template_options)


def encoder_for(recipe: Recipe, tokenizer: Any, earlier: Summary | None) -> Encoder:
    """With a run's summary, the encoder that gives that run's ids again, on any day and from its saved template."""
    if earlier is None:
        return Encoder(tokenizer, recipe.data.template_options)
    recorded = _recorded(recipe, earlier)
    return Encoder(
        _with_preamble(tokenizer, recorded["preamble"], ""),
        recipe.data.template_options,
        date=datetime.date.fromisoformat(recorded["date"]) if recorded["date"] else None,
        for_old_run=recorded["old_run"],
    )


def only_corrected(earlier: Summary, summary: Summary) -> bool:
    """Whether a run of areno 0.1.0 has the rows that it had, of which some now get other tokens."""
    before, now = ([part for part in (own["train"], own["eval"]) if part] for own in (earlier, summary))

    def counts(parts: list[dict[str, Any]]) -> list[Any]:
        return [(part["rows"], [(own["read"], own["kept"]) for own in part["sources"]]) for part in parts]

    is_corrected = any(CORRECTED in part["notes"] for part in now)
    return "template" not in earlier and is_corrected and counts(before) == counts(now)


def summarize_template(encoder: Encoder, train: Dataset, calls_tools: bool) -> dict[str, Any]:
    """A model that `calls_tools` in training is saved with a template for that, though no row of the data shows it."""
    template, indexes = encoder.template, [store.index for store in train.stores]
    # A longer value is data, such as a document, even where every row has the same.
    common = {name: value for name, value in shared(own["variables"] for own in indexes).items() if _is_word(value)}
    defaults, thinking = _read_by(encoder.tokenizer, template.options | common), None
    off, on = train.column("modes").sum(axis=0).tolist()
    if template.switch and (on or off):
        mode = template.options.get(template.switch, template.thinks_by_default) if on and off else bool(on)
        defaults[template.switch] = mode
        thinking = {"switch": template.switch, "default": mode, "on": on, "off": off}
    steps = frozenset(step for index in indexes for step in index["steps"])
    steps |= template.tool_use.steps if calls_tools else frozenset()
    changed = {
        name: own for name, own in defaults.items() if (name, own) != (template.switch, template.thinks_by_default)
    }
    return {
        "preamble": preamble(steps, template.markers, changed),
        "defaults": {name: own for name, own in defaults.items() if own is not None},
        "thinking": thinking,
        "date": template.date and template.date.isoformat(),
        "old_run": encoder.for_old_run,
    }


def thinking_mode(summary: Summary) -> str | None:
    """The mode that was trained, in words, if the template has two."""
    if not (thinking := summary.get("template", {}).get("thinking")):
        return None
    if not (thinking["on"] and thinking["off"]):
        return f"{'on' if thinking['on'] else 'off'} in every turn, which the saved chat template defaults to"
    default = {True: "on", False: "off", None: "neither"}[thinking["default"]]
    counts = f"on in {thinking['on']:,} turns and off in {thinking['off']:,}"
    return f"{counts}; the saved chat template defaults to {default}, and `{thinking['switch']}` chooses"


def _recorded(recipe: Recipe, summary: Summary) -> dict[str, Any]:
    """A run of areno 0.1.0 has no such record. Its notes tell what it wrote as text, and its files when it began."""
    if "template" in summary:
        return summary["template"]
    notes = summary["train"]["notes"]
    steps = frozenset(step for step in WRITTEN_AS_TEXT if any(note.startswith(f"{step} written") for note in notes))
    days = (datetime.date.fromtimestamp(file.stat().st_mtime).isoformat() for file in Path(recipe.output).glob("*"))
    defaults = {name: value for name, value in recipe.data.template_options.items() if name.isidentifier()}
    return {"preamble": preamble(steps, THINK, defaults), "date": min(days, default=None), "old_run": True}


def _with_preamble(tokenizer: Any, old: str, new: str) -> Any:
    """A copy in which `new` takes the place of `old`. Some tokenizers have several templates, by name."""
    changed, template = copy.copy(tokenizer), tokenizer.chat_template
    if isinstance(template, dict):
        changed.chat_template = {name: new + own.removeprefix(old) for name, own in template.items()}
    else:
        changed.chat_template = new + template.removeprefix(old)
    return changed


def _read_by(tokenizer: Any, variables: dict[str, Any]) -> dict[str, Any]:
    names = set(re.findall(r"[^\W\d]\w*", str(tokenizer.chat_template)))
    return {name: value for name, value in variables.items() if name in names}


def _is_word(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())
