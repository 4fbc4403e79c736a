"""The experts' weights in 4 bits: w = level[code] · scale, rounded to bfloat16, with one scale for a block of a row."""

from typing import NamedTuple

import torch
from torch import Tensor

LEVELS = {
    # The normal quantiles of QLoRA, rounded to bfloat16 so that a kernel unpacks two weights with one product.
    "nf4": (
        -1.0, -0.6953125, -0.5234375, -0.39453125, -0.28515625, -0.1845703125, -0.0908203125, 0.0,
        0.07958984375, 0.1611328125, 0.24609375, 0.337890625, 0.44140625, 0.5625, 0.72265625, 1.0,
    ),
    "mxfp4": (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0),
}  # fmt: skip
SMALLEST_BLOCK, NF4_BLOCK = 32, 64


class FourBit(NamedTuple):
    """[..., out, in] weights, in NF4 or in MXFP4."""

    codes: Tensor
    """[..., out, in / 2], uint8. The first weight of a byte is its low half."""
    scales: Tensor
    """[..., out, in / block]. For NF4 they are bfloat16. For MXFP4 they are uint8, and stand for 2^(scale - 127)."""

    @property
    def format(self) -> str:
        return "mxfp4" if self.scales.dtype == torch.uint8 else "nf4"

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.shape[-1]))

    @property
    def block(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def part(self, index: int | slice) -> "FourBit":
        """One expert, or a range of them."""
        return FourBit(self.codes[index], self.scales[index])

    def to(self, device: torch.device | str) -> "FourBit":
        """A copy, also on the same device: what is mapped from a file need not be aligned."""
        return FourBit(self.codes.to(device, copy=True), self.scales.to(device, copy=True))

    def unpacked(self) -> Tensor:
        levels = torch.tensor(LEVELS[self.format], dtype=torch.bfloat16, device=self.codes.device)
        pairs = torch.cartesian_prod(levels, levels).flip(1).view(torch.int32).flatten()  # the two weights of each byte
        values = pairs.index_select(0, self.codes.flatten().int()).view(torch.bfloat16)
        scales = self.scales if self.format == "nf4" else (self.scales.short() << 7).view(torch.bfloat16)
        return values.view(*scales.shape, self.block).mul_(scales[..., None]).flatten(-2)


def to_nf4(weight: Tensor) -> FourBit:
    """Each of the weights [..., out, in] at its nearest level. `in` is a multiple of `SMALLEST_BLOCK`."""
    blocks = weight.unflatten(-1, (-1, SMALLEST_BLOCK if weight.shape[-1] % NF4_BLOCK else NF4_BLOCK)).float()
    scales = blocks.abs().amax(-1).bfloat16()
    levels = torch.tensor(LEVELS["nf4"], device=weight.device)
    scaled = blocks / scales.float().clamp_min(torch.finfo(torch.float32).tiny)[..., None]
    codes = torch.bucketize(scaled.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True).flatten(-2).byte()
    return FourBit(codes[..., 0::2] | codes[..., 1::2] << 4, scales.contiguous())
