"""The gradients of q, k, g and beta, once the walks have found U and dV. One program takes one chunk of one head.

With those two known, the rule is plain linear attention, and no system is left to solve. The keys write U to the state.
The queries read it, under the upstream gradient dO. The keys read it too, before they write, under -dV. So with S the
state that enters the chunk, and dS the gradient of the one that leaves it:

    D = tril(dO Uᵀ ⊙ Γ)              dQ = since ⊙ dO Sᵀ + D K
    M = tril(-dV Uᵀ ⊙ Γ, -1)         dK = -since ⊙ dV Sᵀ + M K   +   until ⊙ U dSᵀ + Dᵀ Q + Mᵀ K
    dbeta = Σ dV ⊙ U / beta²                   as a reader                      as a writer

g_t scales all that was written before t and is read from t on. A vector's product with its own gradient is its share of
the loss, so dg_t adds the readers' shares from t on and takes away those of the writers from t on.
"""

import triton
import triton.language as tl

from areno.ops.delta_rule.tokens import FACTORS, LEVEL, NORM_K, NORM_Q, READ_K, READ_Q, WRITE, decayed, load_tokens
from areno.ops.device import dot, narrow, store
from areno.ops.heads import load_head, store_head
from areno.ops.launch import Relaunched


@triton.jit
def _share(x: tl.tensor, dx: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * dx.to(tl.float32), 1)


@triton.jit
def _through_norm(x: tl.tensor, dx: tl.tensor, share: tl.tensor, norm: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """dx was found as if the norm were a constant. A normalised vector has no gradient along itself."""
    if NORMALIZE:
        dx -= x.to(tl.float32) * (share * norm * norm)[:, None]
    return dx


@triton.jit
def _add_in_document(a: tl.tensor, a_begin: tl.tensor, b: tl.tensor, b_begin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The shares of another document would cancel only up to rounding, and what is left would be a leak."""
    return tl.where(a_begin == b_begin, a + b, b), b_begin


@Relaunched
@triton.jit(do_not_specialize=["length", "padded", "earlier", "chunks"])
def chunk_gradients(
    Q: tl.tensor, K: tl.tensor, U: tl.tensor, DO: tl.tensor, D_V: tl.tensor, STATES: tl.tensor, D_STATES: tl.tensor,
    BETA: tl.tensor, STARTS: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    D_Q: tl.tensor, D_K: tl.tensor, D_G: tl.tensor, D_BETA: tl.tensor,
    length: int, padded: int, earlier: int, chunks: int,
    SCALE: tl.constexpr, NORMALIZE: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    U_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr, DQK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """D_Q and D_K have all the heads, for the caller to sum over each group. U may lie where D_K goes."""
    head, chunk, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.program_id(1)
    sequence, first, index = row * HEADS + head, (earlier + chunk) * CHUNK, tl.arange(0, CHUNK)
    own, shared = (row, head, first, 0), (row, head // GROUP, first, 0)
    border, place = (sequence * chunks + chunk, 0, 0, 0), sequence.to(tl.int64) * padded + first
    FACTOR += place * FACTORS + index
    norm_q, norm_k = tl.load(FACTOR + NORM_Q * CHUNK), tl.load(FACTOR + NORM_K * CHUNK)
    read_q, read_k = tl.load(FACTOR + READ_Q * CHUNK), tl.load(FACTOR + READ_K * CHUNK)
    write, level = tl.load(FACTOR + WRITE * CHUNK), tl.load(FACTOR + LEVEL * CHUNK)
    at, inside, beta, begin = load_tokens(BETA, STARTS, row, head, first, length, HEADS, CHUNK)
    state = load_head(STATES, border, DV, DK, DK, VALUES, KEYS)
    d_state = load_head(D_STATES, border, DV, DK, DK, VALUES, KEYS)
    u = load_head(U, own, length, U_STRIDE, DV, CHUNK, VALUES)
    do = load_head(DO, own, length, DO_STRIDE, DV, CHUNK, VALUES)
    crossing = tl.load(THROUGH + place // CHUNK) * tl.sum(state.to(tl.float32) * d_state.to(tl.float32))
    writers = level - tl.log2(norm_k)

    # The order of what follows spares registers and shared memory: D is used up before M is made.
    dq = dot(do, state) * read_q[:, None]
    k = load_head(K, shared, length, K_STRIDE, DK, CHUNK, KEYS)
    q = load_head(Q, shared, length, Q_STRIDE, DK, CHUNK, KEYS)
    D = narrow(dot(do, tl.trans(u)) * SCALE * decayed(level + tl.log2(norm_q), writers, begin, 0), u.dtype)
    dq = dot(D, k, dq)
    query_reads = _share(q, dq)
    store_head(D_Q, own, length, DQK_STRIDE, DK, _through_norm(q, dq, query_reads, norm_q, NORMALIZE))
    dv = load_head(D_V, own, length, DV_STRIDE, DV, CHUNK, VALUES)
    dk = dot(tl.trans(D), q)

    M = dot(dv, tl.trans(u))
    d_beta = tl.sum(tl.where(index[:, None] == index[None, :], M, 0.0), 1) / beta / beta
    M = narrow(-M * decayed(level + tl.log2(norm_k), writers, begin, 1), u.dtype)
    dk = dot(tl.trans(M), k, dk)
    read = dot(M, k, dot(dv, state) * -read_k[:, None])
    key_writes, key_reads = _share(k, dk), _share(k, read)
    dk += read
    d_state = load_head(D_STATES, border, DV, DK, DK, VALUES, KEYS)
    leaving = dot(u, d_state) * write[:, None]
    leaving_writes = _share(k, leaving)
    dk = _through_norm(k, dk + leaving, key_reads + key_writes + leaving_writes, norm_k, NORMALIZE)
    store_head(D_K, own, length, DQK_STRIDE, DK, dk)

    later, _ = tl.associative_scan((query_reads + key_reads - key_writes, begin), 0, _add_in_document, reverse=True)
    dg = later + (tl.cumsum(leaving_writes, 0) - leaving_writes) + crossing
    store(D_G + at, tl.where(begin == index, 0.0, dg), inside)
    store(D_BETA + at, d_beta, inside)
