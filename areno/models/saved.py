"""What `areno eval` and `areno chat` are pointed at: a run, or any model or adapter."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from areno.data import Encoder, as_trained, load_tokenizer
from areno.engine import patch
from areno.errors import InputError
from areno.layers.four_bit_experts import four_bit_experts_in
from areno.models.adapter_base import changes_in
from areno.models.load import load_run, plain_model, run_tokenizer
from areno.models.precision import chosen_dtype, default_device
from areno.recipe import Recipe, load_recipe
from areno.recipe.stored import record_in
from areno.runs.folder import RunFolder


@dataclass
class SavedModel:
    recipe: Recipe
    run: RunFolder | None

    @classmethod
    def open(cls, name: str, base: str | None = None) -> "SavedModel":
        """`name` is a run folder, a folder with a model or an adapter, or a model's hub id. `base` is an adapter's."""
        path = Path(name)
        if record_in(path):
            run = RunFolder.open(path, base)
            return cls(run.recipe, run)
        model: dict[str, Any] = {"name": name}
        if (adapter := path / "adapter_config.json").is_file():
            config = json.loads(adapter.read_bytes())
            under = (
                {"name": base}
                if base
                else {"name": config["base_model_name_or_path"], "revision": config.get("revision")}
            )
            model = under | changes_in(path) | {"adapter": name}
        elif base:
            raise InputError(f"--base is for a run or an adapter, and {name} is neither")
        elif not (path / "config.json").is_file() and _is_local(path):
            raise InputError(f"there is no run or model at {name}. Give the `output` folder of `areno train`")
        return cls(load_recipe({"model": model, "data": "none"}), None)

    @cached_property
    def encoder(self) -> Encoder:
        if self.run:
            return as_trained(run_tokenizer(self.run), self.recipe, self.run.record["data"])
        return Encoder(load_tokenizer(self.recipe), self.recipe.data.template_options)

    @property
    def device(self) -> torch.device:
        return default_device()

    @property
    def dtype(self) -> torch.dtype:
        return chosen_dtype(self.recipe.model, self.device)

    def load(self, *, tuned: bool = True) -> Any:
        """The model, ready to generate. Without `tuned`, the one that the run started from."""
        if self.run:
            model = load_run(self.run, tuned=tuned)
        else:
            model = plain_model(self.recipe, self.encoder.tokenizer, self.dtype, self.device)
        if self.recipe.engine.patch or four_bit_experts_in(model):  # whose own forward unpacks one expert after another
            patch(model)
        return model


def _is_local(path: Path) -> bool:
    """Whether a name is meant as a path. A misspelt run, such as runs/tuend, is not to be asked of the hub."""
    return path.is_absolute() or not path.parts or len(path.parts) > 2 or Path(path.parts[0]).exists()
