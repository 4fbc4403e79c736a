"""The Gated DeltaNet mixer: the linear attention of Qwen3-Next, Qwen3.5 and Qwen 4."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from areno.layers.backbone import by_name
from areno.layers.linear import join, project
from areno.layers.role import Role, can_bypass, has_cache, has_foreign_forward, stock, too_wide
from areno.ops import decoding, stash
from areno.ops.attention.documents import Documents, tiles_of
from areno.ops.backend import use_triton_products, widen
from areno.ops.convolution import causal_conv1d
from areno.ops.convolution.branches import convolution_along_branches
from areno.ops.delta_rule import LARGEST_HEAD, gated_delta_rule
from areno.ops.delta_rule.branches import delta_rule_along_branches
from areno.ops.delta_rule.layout import Layout
from areno.ops.gated_norm import apply_gated_norm
from areno.ops.gated_norm.reference import GATES, Norm
from areno.ops.picks import pick

SHUT = -80.0
"""As b and a, it makes a token leave the state as it is."""
LONGEST_WHOLE, TILE_TOKENS = 2**15, 2**14
"""Where checkpoints are offloaded, a longer row goes through in tiles. Whole, a token takes 130 kB in Qwen3.5-4B."""


@dataclass(frozen=True)
class GatedDeltaNet(Role):
    """out_proj(norm(rule(conv(q, k, v), g(a), σ(b))) · gate(z)), where one product gives q, k, v and z.

    b and a have a product of their own. Their few columns would leave every row of the wide one badly aligned.

    The convolution and the rule both stop at document borders.
    """

    name = "Gated DeltaNet mixer"

    qkvz: tuple[str, ...] = ("in_proj_qkv", "in_proj_z")
    ba: tuple[str, ...] = ("in_proj_b", "in_proj_a")
    by_key_head: bool = False
    """Whether they give [q, k, v, z] and [b, a] for one key head after another, as in Qwen3-Next."""

    def objection(self, module: Any) -> str | None:
        if module.activation != "silu" or module.conv1d.bias is not None:
            return "there is no kernel for its convolution"
        if module.norm.activation not in GATES:
            return f"there is no kernel for a norm gated by {module.norm.activation}"
        return "its convolution is offloaded" if has_foreign_forward(module.conv1d) else None

    def caveat(self, module: Any) -> str | None:
        return too_wide(max(module.head_k_dim, module.head_v_dim), LARGEST_HEAD)

    def reach(self, module: Any) -> int:
        return module.conv1d.weight.shape[2] - 1

    def prepare(self, module: Any) -> None:
        for names in (self.qkvz, self.ba):
            join(*[getattr(module, name) for name in names])

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = by_name(module, args, kwargs) if len(args) > 1 else kwargs
        hidden = args[0] if len(args) == 1 else kwargs.pop("hidden_states")
        if has_cache(kwargs):
            return stock(module)(hidden, **kwargs)
        documents = kwargs.get("documents")
        if documents is None and kwargs.get("seq_idx") is not None:
            documents = Documents.from_seq_idx(kwargs["seq_idx"])
        if (mask := kwargs.get("attention_mask")) is not None:
            hidden = hidden * mask[..., None].bool()

        layout = Layout(module.num_k_heads, module.head_k_dim, module.num_v_heads, module.head_v_dim)
        if (
            hidden.shape[1] > LONGEST_WHOLE
            and (layer := stash.current())
            and layer.offloads
            and not tiles_of(documents)
        ):
            return self._in_tiles(module, hidden, layout, documents)
        projected, ba = self._projected(module, hidden, layout)
        if continuation := kwargs.get("continuation"):
            return project(_continue(module, projected, ba, layout, continuation), module.out_proj)
        return project(_mix(module, projected, ba, layout, documents), module.out_proj)

    def _projected(self, module: Any, hidden: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        projected, ba = (project(hidden, *[getattr(module, name) for name in names]) for names in (self.qkvz, self.ba))
        if self.by_key_head:
            group = layout.h // layout.hk
            projected = _regrouped(projected, [layout.dk, layout.dk, group * layout.dv, group * layout.dv])
            ba = _regrouped(ba, [group, group])
        return projected, ba

    def _in_tiles(self, module: Any, hidden: Tensor, layout: Layout, documents: Documents | None) -> Tensor:
        """Each tile has a checkpoint, and goes on from the state and the last few tokens of the one before it."""
        seq_idx = hidden.new_zeros(hidden.shape[:2], dtype=torch.int32) if documents is None else documents.seq_idx
        outputs, state, lead = [], None, hidden[:, :0]
        for start, own in zip(range(0, hidden.shape[1], TILE_TOKENS), hidden.split(TILE_TOKENS, 1), strict=True):
            tile = partial(self._tile, module, layout, seq_idx[:, start - lead.shape[1] : start + TILE_TOKENS])
            out, state = checkpoint(tile, lead, own, state, use_reentrant=False)
            outputs.append(out)
            lead = own[:, -self.reach(module) :]
        return torch.cat(outputs, 1)

    def _tile(
        self, module: Any, layout: Layout, seq_idx: Tensor, lead: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (projected, ba), first = self._projected(module, torch.cat([lead, hidden], 1), layout), lead.shape[1]
        qkv, z = layout.split(projected)
        q, k, v = layout.heads(causal_conv1d(qkv, module.conv1d.weight[:, 0], seq_idx=seq_idx)[:, first:])
        if state is not None:
            state = state * (seq_idx[:, first] == seq_idx[:, first - 1]).view(-1, 1, 1, 1)
        o, state = gated_delta_rule(
            q, k, v, *_decay_and_beta(module, ba[:, first:]), normalize_qk=True, seq_idx=seq_idx[:, first:],
            initial_state=state, return_final_state=True,
        )  # fmt: skip
        return project(_gated(module, o, z[:, first:], _norm_options(module)), module.out_proj), state


def _regrouped(projected: Tensor, widths: list[int]) -> Tensor:
    """From parts of these widths for one key head after another, to each part of all the heads."""
    parts = projected.unflatten(2, (-1, sum(widths))).split(widths, 3)
    return torch.cat([part.flatten(2) for part in parts], 2)


@torch.compiler.disable
def _mix(module: Any, projected: Tensor, ba: Tensor, layout: Layout, documents: Documents | None) -> Tensor:
    """What lies between the projections. `torch.compile` cannot trace its writes to slices, and has nothing to fuse."""
    norm, taps = _norm_options(module), module.conv1d.weight[:, 0]
    if tiles := tiles_of(documents):
        ba = pick(ba, tiles.spread).where(tiles.own, SHUT)
    # The joined kernels find a token by the stride of the length, which says nothing where the length is 1.
    fits = max(layout.dk, layout.dv) <= LARGEST_HEAD and projected.shape[1] > 1 and projected.numel() > 0
    if use_triton_products(projected) and fits and norm is not None and projected.dtype != torch.float16:
        from areno.ops.delta_rule.mixer import FusedMixer

        return FusedMixer.apply(
            projected, ba, taps, module.A_log, module.dt_bias, module.norm.weight, documents, layout, norm
        )

    (qkv, z), (g, beta) = layout.split(projected), _decay_and_beta(module, ba)
    if tiles:
        o = delta_rule_along_branches(*layout.heads(convolution_along_branches(qkv, taps, None, tiles)), g, beta, tiles)
        o = pick(o.flatten(2), tiles.collected).unflatten(2, o.shape[2:])
    else:
        seq_idx = None if documents is None else documents.seq_idx
        q, k, v = layout.heads(causal_conv1d(qkv, taps, seq_idx=seq_idx))
        o = gated_delta_rule(q, k, v, g, beta, normalize_qk=True, seq_idx=seq_idx)
    return _gated(module, o, z, norm)


def _decay_and_beta(module: Any, ba: Tensor) -> tuple[Tensor, Tensor]:
    b, a = widen(ba).chunk(2, 2)
    return -widen(module.A_log).exp() * F.softplus(a + module.dt_bias), b.sigmoid()


def _continue(
    module: Any, projected: Tensor, ba: Tensor, layout: Layout, continuation: decoding.Continuation
) -> Tensor:
    """`_mix` in the sampler."""
    (qkv, z), (b, a) = layout.split(projected), ba.chunk(2, 2)
    q, k, v = layout.heads(decoding.convolve(qkv, module.conv1d.weight[:, 0], None, continuation))
    o = decoding.gated_delta_rule(q, k, v, a, b, decoding.Decay(module.A_log, module.dt_bias), continuation)
    return _gated(module, o, z, _norm_options(module))


def _gated(module: Any, o: Tensor, z: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return module.norm(o.reshape(-1, o.shape[3]), z.reshape(-1, o.shape[3])).view(z.shape)
    return apply_gated_norm(o.flatten(2), z, module.norm.weight, norm)


def _norm_options(module: Any) -> Norm | None:
    """None if the norm has a hook or a wrapper, and so must be called."""
    if not can_bypass(module.norm) or next(module.norm.children(), None) is not None:
        return None
    return Norm(module.norm.variance_epsilon, module.head_v_dim, before_gate=True, gate=module.norm.activation)


def redraw_mixers(model: nn.Module) -> None:
    """For a plugin's tiny model. Fresh heads forget within a token or two, which would hide a fault in the state."""
    for module in model.modules():
        if isinstance(getattr(module, "A_log", None), Tensor):
            mixer: Any = module
            with torch.no_grad():
                mixer.dt_bias.uniform_(-4, 0)
                mixer.A_log.uniform_(-2, 0)
