"""The model card. It is made to be published, so it names no local path and quotes no row."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from areno.data import thinking_mode
from areno.engine import auto_class
from areno.models.base import load_config
from areno.recipe.schema import Model
from areno.runs.folder import RunFolder


def write_card(run: RunFolder, folder: Path, form: str, name: str) -> None:
    recipe, record = run.recipe, run.record
    base = Path(recipe.model.name)
    evaluations = [line["eval_loss"] for line in run.metrics() if line.get("eval_loss") is not None]
    templates = Environment(loader=PackageLoader("areno.export", "."), undefined=StrictUndefined, trim_blocks=True)
    card = templates.get_template("card.jinja").render(
        name=name,
        form=form,
        recipe=recipe,
        record=record,
        base=base.name if base.is_absolute() else recipe.model.name,
        on_hub=not base.is_absolute() and recipe.model.init == "pretrained",
        evaluations=evaluations,
        loader=_loader(folder, form, recipe.model.trust_remote_code),
        thinking=thinking_mode(record["data"]),
        variables=recipe.data.template_options | record["data"].get("template", {}).get("defaults", {}),
    )
    (folder / "README.md").write_text(card + "\n", encoding="utf-8")


def _loader(folder: Path, form: str, trust_remote_code: bool) -> str | None:
    """The auto class that gives the published class. Those for causal language models drop some models' towers."""
    if form == "adapter":
        task = json.loads((folder / "adapter_config.json").read_bytes())["task_type"]
        return "AutoPeftModelForCausalLM" if task else "AutoPeftModel"
    if form == "merged":
        return auto_class(load_config(Model(name=str(folder), trust_remote_code=trust_remote_code))).__name__
    return None
