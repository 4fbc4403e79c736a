"""samples.json: a few prompts of the data, with the model's answers before and after training."""

import json
import logging
from pathlib import Path
from typing import Any, Literal

from areno.runs import atomic

log = logging.getLogger(__name__)

FILE = "samples.json"


def save_samples(run: Path, moment: Literal["before", "after"], answered: list[dict[str, Any]]) -> None:
    """Adds each `answer` to the file, under its `prompt` and `reference`. After training, also shows the first."""
    earlier = {sample["prompt"]: sample for sample in saved_samples(run)}
    samples = [
        earlier.get(new["prompt"], {key: new[key] for key in new if key != "answer"}) | {moment: new["answer"]}
        for new in answered
    ]
    if not samples:
        return
    atomic.write_text(run / FILE, json.dumps(samples, indent=2) + "\n")
    if moment == "after":
        keys = [key for key in ("prompt", "before", "after") if key in samples[0]]
        log.info("\n%s\n", "\n".join(f"  {key:8}{_one_line(samples[0][key])}" for key in keys))


def saved_samples(run: Path) -> list[dict[str, Any]]:
    """Each has a prompt and a reference, any `images` as data URIs, and `before` and `after` as far as the run got."""
    file = run / FILE
    return json.loads(file.read_text(encoding="utf-8")) if file.is_file() else []


def _one_line(text: str) -> str:
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return line if len(line) <= 300 else f"{line[:300]} …"
