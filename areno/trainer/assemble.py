"""From a recipe to a model that is ready for its first step: loaded, fused, checked, placed and planned."""

import hashlib
import logging
from functools import partial
from typing import Any

import torch

from areno.data.batch import collate
from areno.data.prefixes import Sharing
from areno.engine import Needs, packing_leak, patch
from areno.engine.patching import patch_model
from areno.engine.registry import unwrapped
from areno.engine.wrappers import towers_aside
from areno.errors import InputError
from areno.layers.four_bit_experts import uncounted_weights
from areno.models.adapters import check_adapters
from areno.models.base import reading
from areno.models.context import check_context
from areno.models.folder.source import commit_of, pinned
from areno.models.load import trainable_model
from areno.models.precision import chosen_dtype, chosen_storage
from areno.models.vision.inputs import two_way_keyword
from areno.models.vision.tower import tower_of
from areno.objectives.objective import Objective
from areno.recipe import Recipe, method_of
from areno.runs.origin import origin_of
from areno.trainer.distributed import parallel
from areno.trainer.distributed.devices import Devices
from areno.trainer.fitting import check_fit
from areno.trainer.graphs import Shape
from areno.trainer.learner import Learner
from areno.trainer.memory import GRAIN, MemoryPlan, filler, plan_memory
from areno.trainer.optim.guard import GuardedOptimizer
from areno.trainer.released import is_released
from areno.trainer.schedule import Schedule
from areno.trainer.scorer import Scorer
from areno.trainer.sharing import choose_sharing

log = logging.getLogger(__name__)


def assemble(
    recipe: Recipe,
    tokenizer: Any,
    objective: Objective,
    schedule: Schedule,
    devices: Devices,
    earlier: dict[str, Any] | None,
    has_images: bool = False,
) -> tuple[Learner, GuardedOptimizer, dict[str, Any]]:
    """Gives the learner, its optimiser, and the facts about them for run.json. `earlier` is that of a run to resume."""
    device, sharded = devices.device, recipe.train.parallel == "fsdp"
    dtype = chosen_dtype(recipe.model, device)
    # A run resumes as it began, and areno 0.1.0 knew only float32.
    storage = getattr(torch, earlier.get("storage", "float32")) if earlier else chosen_storage(recipe, dtype, device)
    if storage not in (dtype, torch.float32):
        raise InputError(f"cannot resume: the run's weights are in bfloat16, and {devices.name} computes in {dtype}")
    home = torch.device("cpu") if sharded else device  # a model to be sharded need not fit on one device
    with reading("model", recipe.model.name):
        commit = (earlier and earlier["model_revision"]) or commit_of(recipe.model)
    recipe = recipe.model_copy(update={"model": pinned(recipe.model, commit)})
    # A run of areno 0.1.0 trained no such rows, and its checkpoints have none.
    written = earlier.get("added_targets", []) if earlier else schedule.data.added_targets
    devices.each(partial(check_fit, recipe, schedule.data, tokenizer, devices, storage))
    load = partial(trainable_model, recipe, tokenizer, dtype, home, written, storage)
    model = parallel.load_for_sharding(load, devices) if sharded else load()
    objective.prepare(model)
    others = objective.load_frozen(dtype, device)
    for own in (model, *others.values()):
        check_context(own, recipe, schedule.data.longest)
    facts = {
        "device": devices.name,
        "processes": devices.count,
        "dtype": str(dtype).removeprefix("torch."),
        "storage": str(storage).removeprefix("torch."),
        "model_class": type(unwrapped(model)).__name__,
        "model_revision": commit,
        "drawn_on": home.type if recipe.model.init == "random" else None,
        "added_targets": written,
        "frozen_hash": frozen_hash(model),
        **{f"{role}_hash": frozen_hash(other) for role, other in others.items()},
        "origin": origin_of(recipe.model, commit),
        "parameters": model.num_parameters() + uncounted_weights(model),
        "trainable_parameters": model.num_parameters(only_trainable=True),
    }
    if earlier and not (is_released(earlier) and towers_aside(unwrapped(model))):  # then the hash covered the towers
        _check_same_base(earlier, facts, recipe)
    for role in others:
        if earlier and earlier["dtype"] == facts["dtype"] and earlier[f"{role}_hash"] != facts[f"{role}_hash"]:
            raise InputError(f"cannot resume: the {role} has other weights than the run started with. Put those back")

    fused = patch_model(model, moves_weights=not sharded) if recipe.engine.patch else None
    log.info("%s", fused or "nothing is fused, because engine.patch is false")
    facts["patch"] = {"patched": dict(fused.patched if fused else {}), "skipped": dict(fused.skipped if fused else {})}
    leak = packing_leak(model) if recipe.data.packing else None
    capturable = bool(fused and fused.capturable)
    for role, other in others.items():
        capturable &= recipe.engine.patch and patch(other).capturable
        if recipe.data.packing and not leak and (leak := packing_leak(other)):
            leak = f"in the {role}, {leak}"
    two_way = has_images and two_way_keyword(model.config) is not None
    if recipe.data.packing and two_way and (not fused or fused.skipped):
        leak = "only the fused attention lets an image's tokens see each other in a packed row"
    if leak:
        log.warning("rows are padded instead of packed: %s", leak)

    scorer = Scorer(model, dtype, objective.needs, repeatable=recipe.engine.repeatable)
    scorer.tower = tower_of(model) if has_images else None
    if recipe.lora and recipe.lora.vision and not (scorer.tower and scorer.tower.trains):
        lack = "model.adapter has no layers in the tower" if has_images else "no row has an image"
        raise InputError(f"lora.vision: {lack}, so the tower would learn nothing; remove it")
    if not recipe.lora and dtype != storage:
        # Autocast leaves a lookup alone, and the residual stream would stay in float32 from there on.
        model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.to(dtype))
    if sharded:
        parallel.shard(scorer, devices)
    has_unused_weights = _try_adapters(scorer, device)
    packing = recipe.data.packing and not leak
    scorers = {"model": scorer} | {role: Scorer(other, dtype, Needs()) for role, other in others.items()}
    sharing = choose_sharing(recipe, schedule, devices, scorers, earlier, packing=packing, has_images=has_images)
    optimizer = GuardedOptimizer(model, recipe.train, dtype)

    plan = _earlier_plan(earlier, recipe, facts, sharing) or plan_memory(
        recipe,
        scorer,
        schedule,
        devices,
        packing=packing,
        sharing=sharing,
        capturable=capturable and not two_way and not (scorer.tower and scorer.tower.trains),
    )
    plan.apply(model)
    learner = Learner(scorer, tokenizer, devices, plan)
    learner.remainders = optimizer.remainders()
    if plan.cuda_graphs:
        longest = recipe.data.max_length + method_of(recipe).new_tokens
        learner.capture(filler(min(GRAIN, schedule.data.longest)), longest)
    if recipe.engine.cuda_graphs is True and not learner.plan.cuda_graphs:
        log.warning(
            "no CUDA graphs: they need a GPU, a fused model that never waits for it, and packing, "
            "and rule out fsdp, offloaded checkpoints, and checkpoints together with dropout or long rows"
        )
    if devices.joined and not sharded and not learner.graphs:
        learner.trained = parallel.replicate(scorer, has_unused_weights=has_unused_weights)
    log.info("%s", _describe(facts, learner.plan))
    return learner, optimizer, facts


def frozen_hash(model: Any) -> str:
    """Of a few values from each frozen weight. A checkpoint holds none of those, and counts on them."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad and weight.is_floating_point()]
    picks = [weight.flatten()[:: weight.numel() // 61 + 1].float() for weight in frozen]
    return hashlib.sha256(torch.cat(picks).cpu().numpy().tobytes() if picks else b"").hexdigest()[:16]


def _check_same_base(earlier: dict[str, Any], facts: dict[str, Any], recipe: Recipe) -> None:
    is_random = recipe.model.init == "random"
    comparable = earlier["dtype"] == facts["dtype"] or is_random  # another dtype rounds the same weights differently
    if comparable and earlier["frozen_hash"] != facts["frozen_hash"]:
        cause = f"they were drawn on {earlier['drawn_on']}" if is_random else f"{recipe.model.name} has changed"
        raise InputError(f"cannot resume: the frozen weights are not those that the run started with; {cause}")
    for key, fingerprint in earlier.get("origin", {}).items():
        if fingerprint != facts["origin"][key]:
            raise InputError(f"cannot resume: model.{key} has other weights than those that the run started from")


def _try_adapters(scorer: Scorer, device: torch.device) -> bool:
    """One short pass, to see that every adapter learns. Gives whether some weight, such as an indexer's, is unused."""
    scorer.rehearse(collate([filler(16)], target_count=16).to(device))
    check_adapters(scorer.model)
    return any(weight.requires_grad and weight.grad is None for weight in scorer.parameters())


def _earlier_plan(
    earlier: dict[str, Any] | None, recipe: Recipe, facts: dict[str, Any], sharing: Sharing | None
) -> MemoryPlan | None:
    """Another plan would add the same numbers in another order, so a resumed run keeps its own if it can."""
    if not earlier or any(earlier[key] != facts[key] for key in ("device", "processes", "patch")):
        return None
    before, now = earlier["recipe"], recipe.model_dump(mode="json")
    keys = [("train", "micro_batch_tokens"), ("train", "checkpointing"), ("train", "parallel")]
    keys += [("data", "packing"), ("engine", "cuda_graphs")]
    if any(before[section][key] != now[section][key] for section, key in keys):
        return None
    plan = earlier["plan"]
    if plan.get("sharing") != (sharing and list(sharing)):
        return None
    shapes = tuple(Shape(*shape) for shape in plan["cuda_graphs"])
    return MemoryPlan(**plan | {"cuda_graphs": shapes, "sharing": sharing})


def _describe(facts: dict[str, Any], plan: MemoryPlan) -> str:
    devices = f"{facts['processes']} x {facts['device']}" if facts["processes"] > 1 else facts["device"]
    how = [f"{'packed' if plan.packing else 'padded'} micro-batches of up to {plan.micro_batch_tokens:,} tokens"]
    if plan.sharing:
        how.append("shared prefixes")
    if plan.checkpointing:
        how.append("offloaded checkpointing" if plan.checkpointing == "offload" else "activation checkpointing")
    if plan.kept_layers:
        how[-1] += f" of all but the last {plan.kept_layers} layers"
    if plan.keeps_attention:
        how.append("attention's outputs kept on the host")
    if plan.cuda_graphs:
        how.append(f"{len(plan.cuda_graphs)} CUDA graphs")
    kept = ", stored in bfloat16 with compensated updates," if facts["storage"] == "bfloat16" else ""
    return (
        f"training {facts['trainable_parameters']:,} of {facts['parameters']:,} weights{kept} "
        f"on {devices} in {facts['dtype']}: {', '.join(how)}"
    )
