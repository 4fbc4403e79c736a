"""All that a chunk needs and that does not depend on the state. One program takes one chunk of one head.

    A = (I + diag(beta) N)⁻¹ diag(beta)       where N = tril(K Kᵀ ⊙ Γ, -1)
    P = scale · tril(Q Kᵀ ⊙ Γ)

q and k are never normalised in memory: their norms go into A, P and the per-token factors.
"""

import triton
import triton.language as tl

from areno.ops.delta_rule import reference, tokens
from areno.ops.delta_rule.tokens import FACTORS, LEVEL, NORM_K, NORM_Q, READ_K, READ_Q, WRITE
from areno.ops.device import dot, narrow, store
from areno.ops.heads import load_head
from areno.ops.launch import Relaunched

NORM_EPS = tl.constexpr(reference.NORM_EPS)


@triton.jit
def _inverse_norms(products: tl.tensor, eye: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """From the diagonal of X Xᵀ, which spares X itself a trip through the registers."""
    norms = tl.full((products.shape[0],), 1.0, tl.float32)
    if NORMALIZE:
        norms = tl.rsqrt(tl.sum(tl.where(eye, products, 0.0), 1) + NORM_EPS)
    return norms


@triton.jit
def _solve(N: tl.tensor, beta: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """A. The inverse T is found by block substitution: each round joins the inverted blocks on the diagonal in pairs.

    The sums are float32. Their operands may be float16, which has three more bits than bfloat16 but a small range. A
    row of T shrinks with its beta, so the last step, T = I - diag(beta) N T, finds the rows again at full precision.
    """
    index = tl.arange(0, N.shape[0])
    apart = index[:, None] ^ index[None, :]  # its highest bit is the size of the blocks that an entry joins
    below, N = N * -beta[:, None], narrow(N, OPERAND)
    T = tl.where(apart == 0, 1.0, tl.where(apart == 1, below, 0.0))
    below = narrow(below, OPERAND)
    for bit in range(1, N.shape[0].value.bit_length() - 1):
        blocks, joining = narrow(T, OPERAND), tl.where(apart >> bit == 1, below, 0.0).to(OPERAND)
        T = dot(narrow(dot(blocks, joining), OPERAND), blocks, T)
    return tl.where(apart == 0, 1.0, dot(N, narrow(T, OPERAND)) * -beta[:, None]) * beta[None, :]


@Relaunched
@triton.jit(do_not_specialize=["length", "padded"])
def solve_chunks(
    Q: tl.tensor, K: tl.tensor, G: tl.tensor, BETA: tl.tensor, STARTS: tl.tensor,
    A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor, length: int, padded: int,
    SCALE: tl.constexpr, NORMALIZE: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, KEYS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A and P are [b · h, padded, CHUNK], FACTOR is [b · h, chunks, FACTORS, CHUNK] and THROUGH [b · h, chunks]."""
    head, first, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * CHUNK, tl.program_id(1)
    index, sequence = tl.arange(0, CHUNK), row.to(tl.int64) * HEADS + head
    q = load_head(Q, (row, head // GROUP, first, 0), length, Q_STRIDE, DK, CHUNK, KEYS)
    k = load_head(K, (row, head // GROUP, first, 0), length, K_STRIDE, DK, CHUNK, KEYS)
    at, inside, beta, begin = tokens.load_tokens(BETA, STARTS, row, head, first, length, HEADS, CHUNK)
    level = tokens.levels(tl.load(G + at, inside, 0.0).to(tl.float32), begin)
    since, until, through = tokens.border_decays(level, begin)
    i, j = index[:, None], index[None, :]
    norm_q = _inverse_norms(dot(q, tl.trans(q)), i == j, NORMALIZE)
    keys = dot(k, tl.trans(k))
    norm_k = _inverse_norms(keys, i == j, NORMALIZE)

    FACTOR += (sequence * padded + first) * FACTORS + index
    tl.store(FACTOR + READ_Q * CHUNK, since * norm_q * SCALE)
    tl.store(FACTOR + READ_K * CHUNK, since * norm_k)
    tl.store(FACTOR + WRITE * CHUNK, until * norm_k)
    tl.store(FACTOR + NORM_Q * CHUNK, norm_q)
    tl.store(FACTOR + NORM_K * CHUNK, norm_k)
    tl.store(FACTOR + LEVEL * CHUNK, level)
    tl.store(THROUGH + (sequence * padded + first) // CHUNK, through)

    decay = tokens.decayed(level, level - tl.log2(norm_k), begin, 0)
    square = (sequence * padded + first) * CHUNK + (i * CHUNK + j)
    store(P + square, dot(q, tl.trans(k)) * decay * (norm_q * SCALE)[:, None])
    N = tl.where(i > j, keys * decay * norm_k[:, None], 0.0)
    store(A + square, _solve(N, beta, tl.float32 if k.dtype == tl.float32 else tl.float16))
