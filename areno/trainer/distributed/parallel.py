"""How several devices hold one model. Each way leaves the mean of the devices' gradients on every device."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from socket import gethostname
from tempfile import gettempdir
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from areno import compat
from areno.errors import InputError
from areno.layers.four_bit_experts import four_bit_experts_in
from areno.models.shared_weights import SharedWeights
from areno.trainer.distributed.devices import Devices
from areno.trainer.scorer import Scorer


def load_for_sharding(load: Callable[[SharedWeights | None], Any], devices: Devices) -> Any:
    """The model that `load` makes, in memory that a machine's processes share."""
    if devices.count == 1:
        return load(None)
    folder, loaded = Path(gettempdir(), f"areno-{gethostname()}-{devices.on_main(uuid4)}"), []
    try:
        devices.each(lambda: folder.mkdir(0o700, exist_ok=True))
        devices.each(lambda: loaded.append(load(SharedWeights(folder))))
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # a file lasts for as long as it is mapped
    return loaded.pop()


def shard(scorer: Scorer, devices: Devices) -> None:
    """FSDP2: each device keeps a part of every weight, and gathers a layer's weights while that layer runs."""
    if len({weight.dtype for weight in scorer.parameters() if weight.requires_grad}) > 1:
        raise InputError(
            "train.parallel: fsdp takes one dtype, and some weights need float32. Set train.storage: float32"
        )
    if not dist.is_initialized():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(devices.device.type, (devices.count,))
    _expose_four_bit_weights(scorer.model, devices.device)
    if not (compat.FSDP_TAKES_INTEGERS or all(weight.is_floating_point() for weight in scorer.parameters())):
        raise InputError(
            "train.parallel: fsdp needs torch 2.13 for 4-bit experts. Upgrade, or set model.quantize_experts: false"
        )
    for layer in _layers(scorer.model):
        fully_shard(layer, mesh=mesh)
    # The embeddings and the head stay with the root, because the fused loss reads the head's weight from outside it.
    fully_shard(scorer, mesh=mesh, reshard_after_forward=True)


def _expose_four_bit_weights(model: nn.Module, device: torch.device) -> None:
    """FSDP shards only plain parameters. So bitsandbytes' codes pose as floats, and its scales stay with the layer."""
    for experts in four_bit_experts_in(model):
        for name, scales in list(experts.named_buffers(recurse=False)):
            setattr(experts, name, nn.Parameter(scales, requires_grad=False))
    for name, weight in list(model.named_parameters()):
        if (state := getattr(weight, "quant_state", None)) is not None:
            layer: Any = model.get_submodule(name.removesuffix(".weight"))
            state.to(device)
            layer.quant_state, layer.quant_storage = state, torch.bfloat16
            layer.weight = nn.Parameter(weight.data.flatten().view(torch.bfloat16)[:, None], requires_grad=False)


def _layers(model: nn.Module) -> list[nn.Module]:
    """The decoder layers, less those that share a weight: the root holds them."""
    names = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    stack: Iterable[nn.Module] = max(
        (module for module in model.modules() if isinstance(module, nn.ModuleList)),
        key=lambda layers: sum(weight.numel() for weight in layers.parameters()),
        default=[],
    )
    return [layer for layer in stack if all(names[weight] == 1 for weight in layer.parameters())]


@contextmanager
def unsharded(scorer: Scorer, *, layers: bool = True) -> Iterator[None]:
    """Whole weights on every device, so that each can run as many forward passes as it likes.

    Without the `layers`, the model need not fit on one device, but all devices must run the same number of passes.
    """
    modules = [module for module in (scorer.modules() if layers else [scorer]) if isinstance(module, FSDPModule)]
    for module in modules:
        module.set_reshard_after_forward(False, recurse=False)
        module.unshard()
    try:
        yield
    finally:
        for module in modules:
            module.set_reshard_after_forward(True, recurse=False)
            module.reshard()


def replicate(scorer: Scorer, *, has_unused_weights: bool) -> DistributedDataParallel:
    """DDP: a copy of the model on each device. The copies are equal already, having been made from one seed."""
    return DistributedDataParallel(
        scorer,
        init_sync=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=has_unused_weights,
        **compat.ddp_without_buffers(),
    )


def holding_gradients(module: nn.Module, hold: bool) -> AbstractContextManager[None]:
    """DDP need exchange gradients only after a step's last micro-batch."""
    return module.no_sync() if hold and isinstance(module, DistributedDataParallel) else nullcontext()


def average_gradients(scorer: Scorer, devices: Devices) -> None:
    """What DDP's hooks would do, had the backward pass not been a CUDA graph."""
    gradients = [weight.grad for weight in scorer.parameters() if weight.grad is not None]
    mean = devices.sum(torch.cat([gradient.flatten() for gradient in gradients])).div_(devices.count)
    parts = mean.split([gradient.numel() for gradient in gradients])
    compat.foreach_copy_(gradients, [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)])
