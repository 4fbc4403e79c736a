"""Whether a run can fit on its device at all, and the setting that would make it fit. No weights are loaded."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
import torch

from areno.data import Dataset
from areno.errors import InputError
from areno.notices import logging_from
from areno.recipe import Recipe
from areno.recipe.schema import Lora
from areno.trainer.distributed.devices import Devices
from areno.trainer.estimate import Estimate, estimate_run, gigabytes


def check_fit(recipe: Recipe, rows: Dataset, tokenizer: Any, devices: Devices, storage: torch.dtype) -> None:
    """Refuses a model that cannot fit. Activations are only a guess, so the planner's trial judges the longest row."""
    as_stored = _changed(recipe, {"train.storage": str(storage).removeprefix("torch.")})
    memory = _quiet_estimate(as_stored, rows, tokenizer)
    resident = (memory.weights + memory.optimizer) / (devices.count if recipe.train.parallel == "fsdp" else 1)
    if resident > _room():
        gc.collect()  # an earlier run of this process may have left its model behind
    if resident > (free := _room()):
        raise InputError(
            f"{recipe.model.name} needs {gigabytes(resident)} for its weights and the optimiser alone, and "
            f"{memory.device} has {gigabytes(free)} free. {remedy(recipe, rows, replace(memory, available=free))}"
        )


def remedy(recipe: Recipe, rows: Dataset, memory: Estimate) -> str:
    """For a recipe whose estimate, `memory`, does not fit: the mildest change whose estimate does."""
    for changes in _leaner(recipe, on_cpu=memory.device == "CPU"):
        with suppress(InputError):  # a change that this model does not take
            if (least := _quiet_estimate(_changed(recipe, changes), rows).least) <= memory.available:
                settings = (f"`{key}: {'true' if key == 'lora' else value}`" for key, value in changes.items())
                return f"With {' and '.join(settings)} it would take about {gigabytes(least)}"
    resident = memory.weights + memory.optimizer
    if resident < memory.available:
        return "A lower `data.max_length` would need less"
    count = math.ceil(resident / max(memory.available - memory.least_activations, memory.available / 2, 1))
    sharding = f", or `train.parallel: fsdp` on {count} such GPUs" if memory.device != "CPU" else ""
    return f"It takes a smaller model{sharding}"


def free_bytes() -> float:
    """What this process may still allocate on its GPU."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    cap = torch.cuda.get_per_process_memory_fraction(torch.cuda.current_device()) * total
    return min(free, cap - torch.cuda.memory_reserved())


def _room() -> int:
    """A GPU that shares the host's memory does not count the file cache as free."""
    if torch.cuda.is_available() and not torch.cuda.get_device_properties().is_integrated:
        return int(free_bytes())
    return psutil.virtual_memory().available + psutil.swap_memory().free


def _quiet_estimate(recipe: Recipe, rows: Dataset, tokenizer: Any = None) -> Estimate:
    """Without the notices of building the model, which come when it is built for good."""
    with logging_from(logging.ERROR, "areno"):
        return estimate_run(recipe, rows, tokenizer)


def _leaner(recipe: Recipe, on_cpu: bool) -> Iterator[dict[str, Any]]:
    """Mildest first."""
    train, lora = recipe.train, {} if recipe.lora else {"lora": Lora()}
    if train.checkpointing != "auto" or train.micro_batch_tokens != "auto":
        yield {"train.checkpointing": "auto", "train.micro_batch_tokens": "auto"}
    is_wide = recipe.model.dtype == "float32" or (on_cpu and recipe.model.dtype == "auto")
    narrow = {"model.dtype": "bfloat16"} if is_wide else {}
    if narrow := narrow | ({} if recipe.lora else {"train.storage": "bfloat16"}):
        yield narrow
    if train.optimizer != "sgd":
        yield {"train.optimizer": "adamw_8bit"}
    if lora:
        yield lora
    yield {**lora, "model.quantize": "nf4"}


def _changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        new = getattr(recipe, section).model_copy(update={name: value}) if name else value
        recipe = recipe.model_copy(update={section: new})
    return recipe
