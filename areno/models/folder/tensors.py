"""A checkpoint's tensors under their stored names. The files are mapped, so a tensor takes memory only while used."""

from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from areno.models.folder.quantized import Format, Parts

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Tensors:
    def __init__(self, files: Iterable[Path], quantization: Format | None = None) -> None:
        self.format = quantization
        self._files: dict[str, Path] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        """Of each stored tensor. None is for integers, and for floats of fewer than 16 bits."""
        for path in files:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self._files[name], self.dtypes[name] = path, _FLOATS.get(file.get_slice(name).get_dtype())
        self.quantized: dict[str, Parts] = quantization.weights(self._files) if quantization else {}
        parts = {part for parts in self.quantized.values() for part in parts.values()}
        self.names: list[str] = sorted(self._files.keys() - parts | self.quantized.keys())
        """As they would be if nothing were quantized."""

    def stored(self, names: Iterable[str]) -> dict[str, Tensor]:
        """As they are in the files, where a quantized weight is several tensors."""
        parts = [part for name in names for part in self.quantized.get(name, {"values": name}).values()]
        found: dict[str, Tensor] = {}
        for path, together in groupby(sorted(parts, key=self._files.__getitem__), self._files.__getitem__):
            with safe_open(path, "pt") as file:
                found |= {part: file.get_tensor(part) for part in together}
        return found

    def read(
        self, names: list[str], dtype: torch.dtype = torch.float32, keep: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """With the quantized ones dequantized, to `dtype`. `keep` may move each of those before the next is made."""
        stored = self.stored(names)

        def decoded(parts: Parts) -> Tensor:
            assert self.format
            weight = self.format.decode({key: stored[part] for key, part in parts.items()}).to(dtype)
            return keep(weight) if keep else weight

        return {name: decoded(self.quantized[name]) if name in self.quantized else stored[name] for name in names}
