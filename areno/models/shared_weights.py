"""Weights that the processes of one machine hold once between them, until FSDP gives each its shard.

A weight that is used as it is stored stays mapped from the checkpoint, and so is shared already. One that changes as it
loads (cast, stacked, quantized or dequantized) goes into a file as soon as it is made, and is mapped from there.
"""

import ctypes
import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate.utils import patch_environment
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from areno.errors import InputError


@dataclass(frozen=True)
class SharedWeights:
    folder: Path
    """The same in all processes. A file is named by its contents, so they need agree on nothing else."""

    def mapped(self, weight: Tensor) -> Tensor:
        """The same values, from a file. Writing to the result changes only this process's copy."""
        is_borrowed = not weight.untyped_storage().resizable()
        if is_borrowed or not weight.is_cpu or not weight.numel():
            return weight
        _return_freed_memory()
        contents = weight.detach().contiguous().flatten().view(torch.uint8).numpy().data
        path = self.folder / hashlib.sha256(contents).hexdigest()
        try:
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    path.with_suffix(".draft").write_bytes(contents)
                    path.with_suffix(".draft").rename(path)
        except OSError as error:
            raise InputError(
                f"train.parallel: fsdp keeps converted weights in {self.folder.parent} while the model loads: {error}. "
                "Make room there, or set TMPDIR to a folder with room for the model"
            ) from error
        return torch.from_file(str(path), shared=False, size=weight.numel(), dtype=weight.dtype).view(weight.shape)

    @contextmanager
    def as_they_load(self) -> Iterator[None]:
        """Inside, each weight that a module is given moves to its file, before transformers makes the next."""

        def move(module: nn.Module, name: str, weight: nn.Parameter) -> None:
            weight.data = self.mapped(weight.data)

        in_turn = patch_environment(HF_DEACTIVATE_ASYNC_LOAD=1)  # or its threads would cast them all at once
        with in_turn, register_module_parameter_registration_hook(move):
            yield


def _return_freed_memory() -> None:
    """glibc keeps freed blocks below 32 MB, and seldom reuses them for tensors: a process would hold every weight."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
