"""Where a Gated DeltaNet mixer's tensors lie in its wide projection."""

from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """A projected token is [q: hk dk | k: hk dk | v: h dv | z: h dv]."""

    hk: int
    dk: int
    h: int
    dv: int

    def split(self, projected: Tensor) -> tuple[Tensor, ...]:
        """q, k and v together, which go through the convolution, and the output's gate z."""
        values = self.h * self.dv
        return projected.split_with_sizes([2 * self.hk * self.dk + values, values], 2)

    def heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split_with_sizes([self.hk * self.dk, self.hk * self.dk, self.h * self.dv], 2)
        return q.unflatten(2, (self.hk, self.dk)), k.unflatten(2, (self.hk, self.dk)), v.unflatten(2, (self.h, self.dv))
