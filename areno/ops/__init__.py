"""Fused operations on tensors, each with a PyTorch reference and Triton kernels.

All are differentiable in every floating-point tensor, compute in float32 and round once, never overwrite an argument,
and repeat bit for bit. `ARENO_BACKEND=auto|triton|torch` picks the path.
"""

from areno.ops import mhc
from areno.ops.activation import gelu, gelu_and_mul, gelu_tanh_and_mul, sigmoid, silu, silu_and_mul, softplus
from areno.ops.convolution import causal_conv1d
from areno.ops.delta_rule import gated_delta_rule
from areno.ops.gated_norm import gated_rms_norm
from areno.ops.logprobs import linear_logprobs
from areno.ops.norm import rms_norm
from areno.ops.rotary import rope
from areno.ops.state_space import ssd
from areno.ops.state_space.stages import ssd_chunk_cumsum, ssd_chunk_scan, ssd_chunk_state, ssd_state_passing

__all__ = [
    "causal_conv1d",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "linear_logprobs",
    "mhc",
    "rms_norm",
    "rope",
    "sigmoid",
    "silu",
    "silu_and_mul",
    "softplus",
    "ssd",
    "ssd_chunk_cumsum",
    "ssd_chunk_scan",
    "ssd_chunk_state",
    "ssd_state_passing",
]
