"""The processes of a run, one to a device, and what they tell each other. A run on one device is the same, with one."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor
from torch.distributed.tensor import DTensor

from areno.errors import InputError
from areno.trainer.distributed.launch import STORE
from areno.trainer.distributed.network import name_gloo_interface

T = TypeVar("T")


class Devices:
    """Joins the processes that `areno train --devices`, torchrun or `accelerate launch` started."""

    def __init__(self) -> None:
        needed, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if 0 < gpus < needed:
            raise InputError(f"{needed} processes need a GPU each, and this machine has {gpus}")
        name_gloo_interface()
        if STORE in os.environ and not dist.is_initialized():
            rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            dist.init_process_group(store=dist.FileStore(os.environ[STORE], count), rank=rank, world_size=count)
        accelerator = Accelerator(cpu=not torch.accelerator.is_available())
        self.device: torch.device = accelerator.device
        self.rank: int = accelerator.process_index
        self.count: int = accelerator.num_processes
        self.joined = dist.is_initialized() and "RANK" in os.environ
        """Whether a launcher made a group of them, be it a group of one."""
        # Python objects travel between the hosts, so that agreeing on something never waits for a GPU.
        self._hosts = dist.new_group(backend="gloo") if self.joined else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` in every process and gives all the results to all. An error in one is raised in all."""
        if not self.joined:
            return [work()]
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, (result, failure), group=self._hosts)
        for raised in [failure, *(theirs for _, theirs in outcomes)]:  # its own first, which has the traceback
            if raised is not None:
                raise raised
        return [result for result, _ in outcomes]

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` in the first process, and gives its result or its error to all."""
        return self.each(work if self.is_main else lambda: None)[0]  # type: ignore[arg-type,return-value]

    def any(self, flag: bool) -> bool:
        if not self.joined:
            return flag
        votes = torch.tensor(int(flag))
        dist.all_reduce(votes, group=self._hosts)
        return bool(votes)

    def sum(self, values: Tensor) -> Tensor:
        """Adds up a tensor over the devices, in place."""
        if self.joined:
            dist.all_reduce(values)
        return values


def leave() -> None:
    """Ends the group of processes, if there is one."""
    if dist.is_initialized():
        dist.destroy_process_group()


def whole(tensor: Tensor) -> Tensor:
    """A tensor with all its shards, if FSDP has split it. Every process must ask at the same time."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
