"""Qwen 4's residual streams. They lie side by side, [batch, length, streams · width], and gates read and write them."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from areno.layers.backbone import by_name
from areno.layers.linear import project
from areno.layers.norm import RMSNorm, epsilon
from areno.layers.reads import where_read
from areno.layers.role import Role, has_foreign_forward, stock
from areno.ops.attention.documents import Documents, tiles_of
from areno.ops.convolution import causal_conv1d
from areno.ops.convolution.branches import tile_by_tile
from areno.ops.norm import rms_norm
from areno.ops.picks import pick


@dataclass(frozen=True)
class StreamNorm(RMSNorm):
    """A module that has a `group_size` normalises each stream by itself."""

    def forward(self, module: Any, hidden_states: Tensor) -> Tensor:
        if module.group_size is None:
            return super().forward(module, hidden_states)
        streams = zip(hidden_states.split(module.group_size, -1), module.weight.split(module.group_size), strict=True)
        return torch.cat([rms_norm(x, weight, epsilon(module), offset=self.offset) for x, weight in streams], -1)


@dataclass(frozen=True)
class GatedStreamsDecoder(Role):
    """The mixer and then the MLP each read a mix of the streams, and add their result to each stream under a gate."""

    name = "gated streams layer"

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = by_name(module, args, kwargs)
        if "documents" not in kwargs:
            return stock(module)(**kwargs)
        streams, ids = kwargs.pop("hidden_states"), kwargs.pop("ple_input_ids", None)
        padding = kwargs.pop("conv_mask", None)
        if getattr(module, "ple", None) is not None:
            streams = streams + module.ple(streams, ids, None, documents=kwargs["documents"])

        read, streams, gates = module.attn_hyper_connection(streams)
        if hasattr(module, "linear_attn"):
            mixed = module.linear_attn(read, **{**kwargs, "attention_mask": padding})
        else:
            mixed, _ = module.self_attn(read, **kwargs)

        def finish(streams: Tensor) -> Tensor:
            read, streams, gates = module.mlp_hyper_connection(streams)
            return _written(streams, module.mlp(read), gates)

        return where_read(module, kwargs["documents"], finish, _written(streams, mixed, gates))


def _written(streams: Tensor, branch: Tensor, gates: Tensor) -> Tensor:
    return streams.unflatten(-1, (gates.shape[-1], -1)).addcmul(branch.unsqueeze(-2), gates.unsqueeze(-1)).flatten(-2)


@dataclass(frozen=True)
class NGramMemory(Role):
    """y + silu(conv(norm(y))), where y is an embedding of the last few ids, gated by how well it suits each stream.

    Neither the n-grams nor the convolution reach into an earlier document.
    """

    name = "n-gram memory"

    def objection(self, module: Any) -> str | None:
        return "its convolution is offloaded" if has_foreign_forward(module.conv1d) else None

    def capturable(self, module: Any) -> bool:
        """The table may be kept on the host."""
        return module.ple_embedding.ngram_embedding.weight.device == module.conv1d.weight.device

    def longest_continued(self, module: Any) -> float:
        return 0

    def reach(self, module: Any) -> int:
        return max((module.conv1d.weight.shape[2] - 1) * module.conv1d.dilation[0], module.ple_embedding.context_len)

    def forward(self, module: Any, *args: Any, **kwargs: Any) -> Tensor:
        documents = kwargs.pop("documents", None)
        if documents is None:
            return stock(module)(*args, **kwargs)
        streams, ids = args[:2]
        embedded = _embed_ngrams(module.ple_embedding, ids, documents)
        query, key = module.norm_query(streams), module.norm_key(project(embedded, module.key_proj))
        match = (query * key).unflatten(-1, (module.hc_count, -1)).sum(-1, keepdim=True) / math.sqrt(module.hidden_size)
        gates = torch.sigmoid(match.sign() * match.abs().clamp(min=1e-6).sqrt())
        recalled = (gates * project(embedded, module.value_proj).unsqueeze(-2)).flatten(-2)
        normed = module.norm_conv(recalled)
        if tiles := tiles_of(documents):
            mixed = tile_by_tile(partial(_dilated_convolution, module.conv1d), normed, tiles)
            return recalled + pick(mixed, tiles.collected)
        return recalled + _dilated_convolution(module.conv1d, normed, documents.seq_idx)


def _embed_ngrams(embedding: Any, ids: Tensor, documents: Documents) -> Tensor:
    """Each token's n-gram becomes a row of its own. What lies before its document reads as end of text."""
    back = torch.arange(embedding.ngram_size, device=ids.device) - embedding.context_len
    places = torch.arange(ids.shape[1], device=ids.device)[:, None] + back
    outside = places < documents.starts[..., None]
    if tiles := tiles_of(documents):
        places = tiles.earlier(-back)
        outside = places < 0
    ngrams = ids[:, places.clamp(min=0)].masked_fill(outside, embedding.eos_token_id)
    return embedding(ngrams.flatten(0, 1), None)[:, -1].unflatten(0, ids.shape)


def _dilated_convolution(convolution: Any, x: Tensor, seq_idx: Tensor | None = None) -> Tensor:
    """With a dilation of d it is a plain convolution over every d-th token, so each such sequence becomes a row."""
    (batch, length, _), (dilation,) = x.shape, convolution.dilation

    def in_rows(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, -length % dilation)).unflatten(1, (-1, dilation)).transpose(1, 2).flatten(0, 1)

    seq_idx = None if seq_idx is None else in_rows(seq_idx[..., None])[..., 0]
    y = causal_conv1d(in_rows(x), convolution.weight[:, 0], convolution.bias, seq_idx=seq_idx)
    return y.unflatten(0, (batch, dilation)).transpose(1, 2).flatten(1, 2)[:, :length]
