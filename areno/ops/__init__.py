"""Fused operations on tensors, each with a PyTorch reference and Triton kernels.

All are differentiable in every floating-point tensor, compute in float32 and round once, never overwrite an argument,
and repeat bit for bit. `ARENO_BACKEND=auto|triton|torch` picks the path.
"""

from areno.ops.activation import gelu, gelu_and_mul, gelu_tanh_and_mul, sigmoid, silu, silu_and_mul, softplus
from areno.ops.logprobs import linear_logprobs
from areno.ops.norm import rms_norm
from areno.ops.rotary import rope

__all__ = [
    "gelu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "linear_logprobs",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "silu_and_mul",
    "softplus",
]
