"""The formats of quantized checkpoints: which stored tensors make up a weight, and what its values are.

transformers can dequantize these too, but only a whole model at once, and it then saves them as something else.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from areno.errors import InputError

Parts = dict[str, str]
"""The stored tensors of one weight, by what each is to it."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_BNB_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")


@dataclass(frozen=True)
class Format:
    name: str
    parts_of: Callable[[str], tuple[str, Parts] | None]
    """Given the name of a weight's scales: the weight's name, and the names that its parts may have."""
    decode: Callable[[dict[str, Tensor]], Tensor]

    def weights(self, stored: Collection[str]) -> dict[str, Parts]:
        """The quantized weights among these tensors."""
        named = filter(None, map(self.parts_of, stored))
        found = {name: {key: part for key, part in parts.items() if part in stored} for name, parts in named}
        return {name: parts for name, parts in found.items() if "values" in parts}


def quantization_of(config: Any) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, which is empty if it has none."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def drop_quantization(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def format_of(config: Any, name: str) -> Format | None:
    """None for a checkpoint that is not quantized. Raises for one that can be neither trained nor merged."""
    if not (settings := quantization_of(config)):
        return None
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        if find_spec("bitsandbytes") is None:
            raise InputError(f"model: {name} is quantized with bitsandbytes. Run `pip install bitsandbytes`")
        if settings.get("load_in_4bit"):
            return Format("bnb-4bit", _bnb4_parts, _bnb4)
        return Format("bnb-8bit", _bnb8_parts, lambda parts: parts["values"] * (parts["scales"][:, None] / 127))
    if method in ("fp8", "mxfp8"):
        return Format("FP8", _fp8_parts, lambda parts: _fp8(parts, settings.get("weight_block_size")))
    if method == "mxfp4":
        return Format("MXFP4", _mxfp4_parts, _mxfp4)
    raise InputError(
        f"model: {name} is quantized with {method or 'an unknown method'}, which areno can neither train nor merge. "
        "Name the model that it was made from, with `model.quantize: nf4` if memory is short, and quantize the export"
    )


def _bnb4_parts(stored: str) -> tuple[str, Parts] | None:
    if not stored.endswith(".absmax"):
        return None
    name = stored.removesuffix(".absmax")
    return name, {"values": name} | {part: f"{name}.{part}" for part in (*_BNB_PARTS, *_BNB_STATES)}


def _bnb4(parts: dict[str, Tensor]) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    values = parts.pop("values")
    return dequantize_4bit(values, QuantState.from_dict(parts, values.device))


def _bnb8_parts(stored: str) -> tuple[str, Parts] | None:
    layer, _, last = stored.rpartition(".")
    parts = {"values": f"{layer}.weight", "scales": stored, "order": f"{layer}.weight_format"}
    return (parts["values"], parts) if last == "SCB" else None


def _fp8_parts(stored: str) -> tuple[str, Parts] | None:
    layer, _, last = stored.rpartition(".")
    if last != "scale" and not last.endswith("_scale_inv"):
        return None
    name = f"{layer}.weight" if last == "scale" else stored.removesuffix("_scale_inv")
    inputs = f"{layer}.activation_scale" if name.endswith(".weight") else f"{name}_activation_scale"
    return name, {"values": name, "scales": stored, "input scale": inputs}


def _fp8(parts: dict[str, Tensor], block: list[int] | None) -> Tensor:
    """A scale for each block of a matrix, whose last blocks may be cut short. DeepSeek-V4's experts are in FP4."""
    values, scales = parts["values"], _scales(parts["scales"])
    values = values.to(torch.float32, copy=True) if values.is_floating_point() else _fp4(values)
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    for axis, stated in zip((-2, -1), block or (1, 1), strict=True):
        size, count = values.shape[axis], scales.shape[axis]
        if count > 1:
            width = stated if math.ceil(size / stated) == count else size // count
            scales = scales.repeat_interleave(width, axis).narrow(axis, 0, size)
    return values.mul_(scales)


def _mxfp4_parts(stored: str) -> tuple[str, Parts] | None:
    name = stored.removesuffix("_scales")
    return (name, {"values": f"{name}_blocks", "scales": stored}) if name != stored else None


def _mxfp4(parts: dict[str, Tensor]) -> Tensor:
    """From blocks [experts, out, in / 32, 16] to [experts, in, out], in bfloat16, which holds the values exactly."""
    experts = zip(parts["values"], parts["scales"], strict=True)
    return torch.stack([(_fp4(x) * _scales(scales)[..., None]).flatten(1).T.bfloat16() for x, scales in experts])


def _fp4(packed: Tensor) -> Tensor:
    """Two values in a byte, the first in its low half. The highest of a value's four bits is its sign."""
    table, codes = torch.tensor([*_E2M1, *(-value for value in _E2M1)]), packed.view(torch.uint8).int()
    return table[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]


def _scales(stored: Tensor) -> Tensor:
    """A byte is the exponent of a power of two."""
    return (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()
