"""Whether a run computes common prefixes once: what that would save, and whether its models can."""

import logging
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from areno.data.prefixes import Sharing
from areno.errors import InputError
from areno.layers.role import role_of
from areno.recipe import Recipe, method_of
from areno.trainer.distributed.devices import Devices
from areno.trainer.schedule import Schedule
from areno.trainer.scorer import Scorer
from areno.trainer.sharing.probe import sharing_fault
from areno.trainer.sharing.saving import LEAST_SAVING, saving, shortest_prefix

log = logging.getLogger(__name__)


def choose_sharing(
    recipe: Recipe, schedule: Schedule, devices: Devices, scorers: dict[str, Scorer], earlier: dict[str, Any] | None,
    *, packing: bool, has_images: bool,
) -> Sharing | None:  # fmt: skip
    """The same on all devices. `scorers` hold the models that read the batches, by their roles, as they will run.

    `earlier` is the record of a run to resume. Under `auto`, it goes on with sharing or without, as it began.
    """
    is_auto = recipe.engine.share_prefixes == "auto"
    if ruled_out(recipe, has_images) or (is_auto and earlier and not earlier["plan"].get("sharing")):
        return None
    sharing, limited_by = sharing_for([scorer.model for scorer in scorers.values()], shortest_prefix(recipe))
    saved = saving(recipe, schedule, sharing, devices.count)
    if is_auto and not earlier and saved.work < LEAST_SAVING:
        return None

    longest = schedule.data.longest + method_of(recipe).new_tokens
    obstacle: str | None
    if not packing:
        obstacle = "the rows are not packed"
    elif sharing.longest == 0:
        obstacle = "the model's attention is not fused"
    elif sharing.longest and longest > sharing.longest:
        obstacle = f"the {limited_by} treats sequences of over {sharing.longest:,} tokens otherwise than short ones"
        obstacle += f", and one may have {longest:,}"
    else:  # each device deals out the rows for itself, so one that disagreed would train on the wrong ones
        obstacle = next(filter(None, devices.each(partial(_first_fault, scorers, sharing))), None)
    if obstacle:
        _refuse_if_demanded(recipe, obstacle)
        log.warning("%.0f%% of the tokens repeat a prefix, but are computed again: %s", 100 * saved.tokens, obstacle)
    return None if obstacle else sharing


def ruled_out(recipe: Recipe, has_images: bool) -> str | None:
    """Why no model could share in this run."""
    settings = {
        "engine.share_prefixes": recipe.engine.share_prefixes,
        "engine.patch": recipe.engine.patch,
        "data.packing": recipe.data.packing,
    }
    obstacle = next((f"{key} is false" for key, value in settings.items() if not value), None)
    if not obstacle and has_images:
        obstacle = "the data has images, which their ids do not tell apart"
        _refuse_if_demanded(recipe, obstacle)
    return obstacle


def sharing_for(models: Iterable[Any], shortest: int) -> tuple[Sharing, str]:
    """What the models' roles ask of a batch, and the name of the role that allows the shortest sequences."""
    limits, reaches = [], []
    for model in models:
        roles = [(role, module) for module in model.modules() if (role := role_of(module))]
        limits += [(role.longest_shared(module), role.name) for role, module in roles] or [(0, "stock model")]
        reaches += [reach for role, module in roles if (reach := role.reach(module)) is not None]
    longest, name = min(limits)
    return Sharing(shortest, None if longest == math.inf else int(longest), max(reaches, default=None)), name


def _first_fault(scorers: dict[str, Scorer], sharing: Sharing) -> str | None:
    faults = ((role, sharing_fault(scorer, sharing)) for role, scorer in scorers.items())
    return next((f"in the {role}, {fault}" for role, fault in faults if fault), None)


def _refuse_if_demanded(recipe: Recipe, obstacle: str) -> None:
    if recipe.engine.share_prefixes is True:
        raise InputError(f"engine.share_prefixes: true is not possible here: {obstacle}. Set it to auto")
