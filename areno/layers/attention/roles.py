"""Self-attention that keeps packed documents apart without a mask."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from areno import compat
from areno.layers.attention.two_way import TwoWay
from areno.layers.linear import join, project
from areno.layers.norm import epsilon, fusable_norm, weight_of
from areno.layers.role import Role, has_cache, stock, too_wide
from areno.ops import decoding
from areno.ops.attention import LARGEST_HEAD, causal_attention
from areno.ops.attention.documents import Documents
from areno.ops.decoding import Continuation
from areno.ops.gated_norm import Norm, apply_gated_norm
from areno.ops.rotary import rope, split_and_rope
from areno.ops.rotary.reference import HeadNorm, Heads, split_heads

Tables = tuple[Tensor, Tensor]
"""cos and sin."""


@dataclass(frozen=True)
class Attention(Role):
    """The module's own forward around our attention function. Suits whatever uses transformers' attention registry.

    The backbone passes `documents` in place of a mask: the borders, or None where each row is one document.
    """

    name = "attention"

    def objection(self, module: Any) -> str | None:
        return None if getattr(module, "is_causal", True) else "it is not causal"

    def caveat(self, module: Any) -> str | None:
        return too_wide(getattr(module, "head_dim", 0), LARGEST_HEAD)

    def capturable(self, module: Any) -> bool:
        """Where our kernels do not serve, attention goes document by document, and the host must know the borders."""
        return not getattr(module, "attention_dropout", 0) and self.caveat(module) is None

    def longest_continued(self, module: Any) -> float:
        return 0 if self.caveat(module) else super().longest_continued(module)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        if "documents" not in kwargs:
            return stock(module)(*args, **kwargs)
        return stock(_calling_our_attention(module))(*args, **kwargs)


@dataclass(frozen=True)
class RotaryAttention(Attention):
    """Llama's attention and its kin, fused from the projections on."""

    name = "rotary attention"

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """The three projections, or the one that gives all three."""
    qk_norm: bool = False
    """Whether `q_norm` and `k_norm` come before the rotation, on each head or on all together."""
    window: str | None = None
    """Where the module keeps its sliding window, such as "config.sliding_window"."""
    softcap: str | None = None
    """Where it keeps the soft cap of its scores."""
    rotates: str | None = None
    """Where it says whether this layer rotates at all."""
    output_gate: bool = False
    """Whether the query's projection follows each head with a gate, whose sigmoid scales that head's output."""
    gate: str | None = None
    """A projection of its own for such gates, with an output for each head or each channel. A layer may have None."""
    norms: tuple[str, str] = ("q_norm", "k_norm")
    """The norms that `qk_norm` speaks of."""
    output: str = "o_proj"
    """The last projection."""
    query_scale: Callable[[Any, Any], Tensor | float] | None = None
    """A further factor on the queries, from the module and `position_ids`: a number, or [batch, length]."""
    sinks: str | None = None
    """Where the module keeps each head's score that joins the softmax without a value."""

    def projections(self, module: Any) -> list[nn.Module]:
        return [getattr(module, name) for name in self.qkv]

    def prepare(self, module: Any) -> None:
        join(*self.projections(module))

    def forward(  # type: ignore[override]
        self, module: Any, hidden_states: Tensor, position_embeddings: Any = None, attention_mask: Any = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        if has_cache(kwargs):
            return stock(module)(
                hidden_states, position_embeddings=position_embeddings, attention_mask=attention_mask, **kwargs
            )
        tables = position_embeddings if self.rotates is None or getattr(module, self.rotates) else None
        q, k, v, gate = self.heads(module, hidden_states, tables, kwargs)
        dropout = getattr(module, "attention_dropout", 0.0) if module.training else 0.0
        options = {"scaling": module.scaling, "dropout": dropout}
        if self.query_scale is not None:
            factor = self.query_scale(module, kwargs.get("position_ids"))
            if isinstance(factor, Tensor):
                q = q * factor[..., None, None].to(q.dtype)
            else:
                options["scaling"] = module.scaling * factor
        for option, path in (("sliding_window", self.window), ("softcap", self.softcap), ("s_aux", self.sinks)):
            if path is not None:
                options[option] = attrgetter(path)(module)
        function = self.function(module, hidden_states, tables, kwargs)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out, weights = function(module, q, k, v, attention_mask, **options, **kwargs)
        if self.gate is not None and (projection := getattr(module, self.gate)) is not None:
            gate = project(hidden_states, projection).unflatten(-1, (out.shape[-2], -1))
        return project(_gated(out, gate), getattr(module, self.output)), weights

    def function(
        self, module: Any, hidden: Tensor, tables: Tables | None, kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        """The attention function for this call."""
        return attend if "documents" in kwargs else _stock_function(module)

    def heads(self, module: Any, hidden: Tensor, tables: Tables | None, kwargs: dict[str, Any]) -> Heads:
        """Projected, normalised and rotated by the `tables`, if there are any."""
        qkv = project(hidden, *self.projections(module)).unflatten(-1, (-1, module.head_dim))
        kv_heads = qkv.shape[-2] // (module.num_key_value_groups * (2 if self.output_gate else 1) + 2)
        q_norm, k_norm = (getattr(module, name) if self.qk_norm else None for name in self.norms)
        norm = head_norm(q_norm, k_norm, qkv) if self.qk_norm else None
        if tables is not None and (norm or not self.qk_norm):
            return split_and_rope(qkv, *tables, kv_heads, norm, self.output_gate)
        q, k, v, gate = split_heads(qkv, kv_heads, self.output_gate)
        if self.qk_norm:
            q, k = _normalised(q, q_norm), _normalised(k, k_norm)
        return Heads(q, k, v, gate) if tables is None else Heads(rope(q, *tables), rope(k, *tables), v, gate)


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, documents: Documents | None,
    scaling: float | None = None, dropout: float = 0.0, sliding_window: int | None = None,
    softcap: float | None = None, s_aux: Tensor | None = None, two_way: TwoWay | None = None,
    continuation: Continuation | None = None, shared_as: str | None = None, **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """An attention function as transformers spells them, on [batch, heads, length, dim].

    Layers whose keys and values are `shared_as` one name keep one copy of them in the sampler's cache.
    """
    if softcap is not None and compat.attention_name(getattr(module.config, "original", module.config)) == "sdpa":
        softcap = None  # transformers' SDPA path leaves it out, and a patch never changes the maths
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    if continuation is not None:
        scoring = decoding.Scoring(scale, sliding_window, softcap, s_aux)
        return decoding.attend(q, k, v, continuation, scoring, shared_as).contiguous(), None
    out = causal_attention(
        q, k, v, documents, scale=scale, window=sliding_window, softcap=softcap, sinks=s_aux, dropout=dropout
    )
    if two_way is not None:
        out = two_way.corrected(out, q, k, v, scale, sliding_window, dropout)
    return out.contiguous(), None


AttentionInterface.register("areno", attend)


def _calling_our_attention(module: Any) -> Any:
    """A second instance with the module's own weights and children, whose config names `attend`.

    The module itself and its config stay as they are, since other threads and other models may be using them.
    """
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), config=compat.ConfigWithAttention(module.config, "areno"))
    return twin


def _stock_function(module: Any) -> Any:
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return ALL_ATTENTION_FUNCTIONS.get_interface(compat.attention_name(module.config), eager)


def head_norm(q: Any, k: Any, heads: Tensor) -> HeadNorm | None:
    """The norms of the queries and the keys, if the rotation's kernel can apply them."""
    role = fusable_norm(q)
    if role is None or role != fusable_norm(k) or epsilon(q) != epsilon(k):
        return None
    query, key = weight_of(q, heads), weight_of(k, heads)
    return HeadNorm(query, key, epsilon(q), role.offset) if len(query) == len(key) == heads.shape[-1] else None


def _gated(heads: Tensor, gate: Tensor | None) -> Tensor:
    """The heads side by side, each times the sigmoid of its gate [..., heads, dim or 1]."""
    if gate is None:
        return heads.flatten(-2)
    if gate.shape[-1] == 1:
        return (heads * gate.sigmoid()).flatten(-2)
    out = heads.flatten(-2)
    return apply_gated_norm(out, gate.flatten(-2), None, Norm(0.0, out.shape[-1], False, "sigmoid"))


def _normalised(heads: Tensor, norm: Any) -> Tensor:
    per_head = len(weight_of(norm, heads)) == heads.shape[-1]
    return norm(heads if per_head else heads.flatten(-2)).reshape(heads.shape).to(heads.dtype)
