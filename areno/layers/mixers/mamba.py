"""The Mamba-2 mixer, as six families of models build it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from areno.layers.backbone import by_name
from areno.layers.linear import project
from areno.layers.mlp import activation_name
from areno.layers.role import Role, can_bypass, has_cache, has_foreign_forward, stock
from areno.ops import decoding
from areno.ops.attention.documents import tiles_of
from areno.ops.backend import use_triton_products
from areno.ops.branches import Tiles
from areno.ops.convolution import causal_conv1d
from areno.ops.convolution.branches import convolution_along_branches
from areno.ops.gated_norm import Norm, gated_rms_norm
from areno.ops.picks import pick
from areno.ops.state_space import ssd
from areno.ops.state_space.arguments import MAX_STATE_SIZE, Steps
from areno.ops.state_space.branches import ssd_along_branches

MIXER_TARGETS = ("in_proj", "out_proj")


@dataclass(frozen=True)
class Mamba2Mixer(Role):
    """out_proj(norm(ssd(conv(x, B, C), dt), gate)), where in_proj gives [gate, x, B, C, dt].

    The convolution and the scan both stop at document borders. Sizes, limits and the norm's groups are read from the
    module, not the config: the families, and the versions of transformers, derive them in different ways.
    """

    name = "Mamba-2 mixer"

    multipliers: bool = False
    """Whether `ssm_in_multiplier` and `mup_vector` scale the projection's input and output, as in Falcon-H1."""

    def objection(self, module: Any) -> str | None:
        if activation_name(module.act) != "silu":
            return f"there is no kernel for a convolution with {type(module.act).__name__}"
        if module.ssm_state_size > MAX_STATE_SIZE:
            return f"its state size of {module.ssm_state_size} is over {MAX_STATE_SIZE}"
        return "its convolution is offloaded" if has_foreign_forward(module.conv1d) else None

    def reach(self, module: Any) -> int:
        return module.conv1d.weight.shape[2] - 1

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = by_name(module, args, kwargs) if len(args) > 1 else kwargs
        hidden = args[0] if len(args) == 1 else kwargs.pop("hidden_states")
        if has_cache(kwargs):
            return stock(module)(hidden, **kwargs)
        mask, documents = kwargs.get("attention_mask"), kwargs.get("documents")
        seq_idx = kwargs.get("seq_idx") if documents is None else documents.seq_idx

        if mask is not None:
            mask = mask[..., None].bool()
            hidden = hidden * mask
        projected = project(hidden * module.ssm_in_multiplier if self.multipliers else hidden, module.in_proj)
        if self.multipliers:
            projected = projected * module.mup_vector.to(projected.dtype)
        if continuation := kwargs.get("continuation"):
            mixed = _continue(module, projected, continuation)
        elif tiles := tiles_of(documents):
            mixed = _mix_branches(module, projected, tiles)
        else:
            mixed = _mix(module, projected, mask, seq_idx)
        return project(mixed.to(hidden.dtype), module.out_proj)


@torch.compiler.disable
def _mix(module: Any, projected: Tensor, mask: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    """What lies between the projections. `torch.compile` cannot trace its writes to slices, and has nothing to fuse."""
    norm = _norm_options(module)
    # The joined kernels find a token by the stride of the length, which says nothing where the length is 1.
    if norm is None or not use_triton_products(projected) or projected.numel() == 0 or projected.shape[1] == 1:
        return _mix_op_by_op(module, projected, mask, seq_idx, norm)
    from areno.ops.state_space.mixer import FusedMixer, Layout

    layout = Layout(module.num_heads, module.head_dim, module.n_groups, module.ssm_state_size)
    return FusedMixer.apply(
        projected, module.conv1d.weight, module.conv1d.bias, module.A_log, module.D, module.dt_bias,
        getattr(module.norm, "weight", None), mask, seq_idx, layout, Steps(True, *module.time_step_limit), norm,
    )  # fmt: skip


def _mix_op_by_op(
    module: Any, projected: Tensor, mask: Tensor | None, seq_idx: Tensor | None, norm: Norm | None
) -> Tensor:
    gate, xBC, dt = _split_projection(module, projected)
    xBC = causal_conv1d(xBC, module.conv1d.weight[:, 0], module.conv1d.bias, seq_idx=seq_idx)
    x, B, C = _split_heads(module, xBC if mask is None else xBC * mask)
    y = ssd(
        x, dt, -module.A_log.float().exp(), B, C, D=module.D,
        dt_bias=module.dt_bias, dt_softplus=True, dt_limit=module.time_step_limit, seq_idx=seq_idx,
    )  # fmt: skip
    return _gated(module, y.flatten(2), gate, norm)


def _continue(module: Any, projected: Tensor, continuation: decoding.Continuation) -> Tensor:
    """`_mix` in the sampler."""
    gate, xBC, dt = _split_projection(module, projected)
    x, B, C = _split_heads(module, decoding.convolve(xBC, module.conv1d.weight[:, 0], module.conv1d.bias, continuation))
    decay = decoding.Decay(module.A_log, module.dt_bias, module.time_step_limit)
    y = decoding.ssd(x, dt, B, C, module.D, decay, continuation)
    return _gated(module, y.flatten(2), gate, _norm_options(module))


def _split_projection(module: Any, projected: Tensor) -> tuple[Tensor, ...]:
    """(gate, xBC, dt)"""
    return projected.split([module.intermediate_size, len(module.conv1d.weight), module.num_heads], -1)


def _split_heads(module: Any, xBC: Tensor) -> tuple[Tensor, ...]:
    """(x, B, C)"""
    x, B, C = xBC.split([module.intermediate_size, *[module.n_groups * module.ssm_state_size] * 2], -1)
    return x.unflatten(-1, (module.num_heads, -1)), *(y.unflatten(-1, (module.n_groups, -1)) for y in (B, C))


def _gated(module: Any, y: Tensor, gate: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return module.norm(y, gate)
    weight = getattr(module.norm, "weight", None)
    return gated_rms_norm(y, gate, weight, norm.eps, group_size=norm.group_size, norm_before_gate=norm.before_gate)


def _mix_branches(module: Any, projected: Tensor, tiles: Tiles) -> Tensor:
    """`_mix` where the documents are trees."""
    gate, xBC, dt = _split_projection(module, projected)
    xBC = convolution_along_branches(xBC, module.conv1d.weight[:, 0], module.conv1d.bias, tiles)
    x, B, C = _split_heads(module, xBC)
    y = ssd_along_branches(
        x, pick(dt, tiles.spread), -module.A_log.float().exp(), B, C, tiles,
        D=module.D, dt_bias=module.dt_bias, dt_limit=module.time_step_limit,
    )  # fmt: skip
    return _gated(module, pick(y.flatten(2), tiles.collected), gate, _norm_options(module))


def _norm_options(mixer: Any) -> Norm | None:
    """None if the norm has a hook or a wrapper, and so must be called."""
    norm, width = mixer.norm, mixer.intermediate_size
    if isinstance(norm, nn.Identity):  # Falcon-H1 may have the gate alone
        return Norm(0.0, width, before_gate=False)
    if not can_bypass(norm) or next(norm.children(), None) is not None:
        return None
    group_size = getattr(norm, "group_size", None) or width // getattr(norm, "n_groups", 1)
    return Norm(norm.variance_epsilon, group_size, getattr(norm, "norm_before_gate", False))


def redraw_mixers(model: nn.Module) -> None:
    """For a plugin's tiny model. Under fresh weights the scan moves the logits by 1e-5, and any fault in it hides."""
    for module in model.modules():
        if isinstance(getattr(module, "A_log", None), Tensor):
            mixer: Any = module
            with torch.no_grad():
                mixer.in_proj.weight.normal_(std=0.15)
                mixer.conv1d.weight.normal_(std=0.5)
                mixer.D.normal_(std=0.3)
                mixer.dt_bias.uniform_(-7, -1)
                mixer.A_log.uniform_(-2, 1)
