"""The two walks along a row, which carry a state from chunk to chunk on the chip. Forwards:

    U = A (V - read_k ⊙ K S)        O = read_q ⊙ Q S + P U        S ← through · S + Kᵀ (write ⊙ U)

Backwards, with dS the gradient of the state that leaves the chunk:

    dV = Aᵀ (Pᵀ dO + write ⊙ K dS)        dS ← through · dS + Qᵀ (read_q ⊙ dO) - Kᵀ (read_k ⊙ dV)

The columns of S do not mix, so a program takes some of them. It holds everything transposed, as [values, ...]. That way
each result is the left operand of the next product, which stays in registers, and each right operand is a tile from
memory that can be fetched ahead.

No state gets through a chunk that has a document border. A packed row is cut there, into segments that run side by side.
"""

import triton
import triton.language as tl

from areno.ops.delta_rule.tokens import FACTORS, READ_K, READ_Q, WRITE
from areno.ops.device import dot, narrow, store
from areno.ops.heads import load_head, store_head
from areno.ops.launch import Relaunched


@triton.jit
def _next_cut(THROUGH: tl.tensor, start: int, chunks: int, REVERSE: tl.constexpr) -> tl.tensor:
    """The first step of a walk, from `start` on, that lets no state through. Failing that, its last step."""
    cut = chunks - 1
    for first in range(start, chunks, 512):
        step = first + tl.arange(0, 512)
        through = tl.load(THROUGH + (chunks - 1 - step if REVERSE else step), step < chunks, 0.0)
        cut = tl.minimum(cut, tl.min(tl.where(through == 0, step, chunks)))
    return cut


@triton.jit
def _segment(THROUGH: tl.tensor, chunks: int, REVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(begin, own, end): this program walks the steps [begin, end) and writes the results of [own, end).

    A segment runs from one cut to the next. It repeats the step of the first, only to learn the state that leaves it.
    """
    segment, share = tl.program_id(1), tl.cdiv(chunks, tl.num_programs(1))
    end = _next_cut(THROUGH, (segment + 1) * share, chunks, REVERSE) + 1
    own = tl.where(segment == 0, 0, _next_cut(THROUGH, segment * share, chunks, REVERSE) + 1)
    return tl.where(own < end, tl.maximum(own - 1, 0), end), own, end


@triton.jit
def _factor(
    FACTOR: tl.tensor, sequence: int, chunk: int, chunks: int, ROW: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    return load_head(FACTOR, (sequence, 0, chunk * FACTORS + ROW, 0), chunks * FACTORS, CHUNK, CHUNK, 1, CHUNK)


@triton.jit
def _block_of_state(
    sequence: tl.tensor, start: int, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask [VALUES, KEYS] of this program's columns in a caller's state, [b · h, DK, DV]."""
    value, key = start + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    return sequence * (DK * DV) + key * DV + value, (value < DV) & (key < DK)


@Relaunched
@triton.jit(do_not_specialize=["length", "padded"])
def walk_forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    INITIAL: tl.tensor, FINAL: tl.tensor, OUT: tl.tensor, STATES: tl.tensor, length: int, padded: int,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes O to OUT. For the backward pass, given STATES, it writes U instead, and the state that enters each span."""
    BLOCKS: tl.constexpr = (DV + VALUES - 1) // VALUES
    sequence, start = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * VALUES
    row, head, chunks = sequence // HEADS, sequence % HEADS, padded // CHUNK
    THROUGH += sequence.to(tl.int64) * chunks
    begin, own, end = _segment(THROUGH, chunks, False)
    in_state, inside = _block_of_state(sequence.to(tl.int64), start, DK, DV, KEYS, VALUES)
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if INITIAL is not None:
        state = tl.load(INITIAL + in_state, inside & (own == 0), 0.0).to(tl.float32)

    for chunk in tl.range(begin, end, num_stages=STAGES):
        first = chunk * CHUNK
        k = load_head(K, (row, head // GROUP, first, 0), length, K_STRIDE, DK, CHUNK, KEYS)
        v = load_head(V, (row, head, first, start), length, V_STRIDE, DV, CHUNK, VALUES)
        a = load_head(A, (sequence, 0, first, 0), padded, CHUNK, CHUNK, CHUNK, CHUNK)
        entering = narrow(state, k.dtype)
        missing = tl.trans(v).to(tl.float32) - dot(entering, tl.trans(k)) * _factor(
            FACTOR, sequence, chunk, chunks, READ_K, CHUNK
        )
        u = dot(narrow(missing, k.dtype), tl.trans(a))
        if STATES is None:
            q = load_head(Q, (row, head // GROUP, first, 0), length, Q_STRIDE, DK, CHUNK, KEYS)
            p = load_head(P, (sequence, 0, first, 0), padded, CHUNK, CHUNK, CHUNK, CHUNK)
            out = dot(
                narrow(u, k.dtype),
                tl.trans(p),
                dot(entering, tl.trans(q)) * _factor(FACTOR, sequence, chunk, chunks, READ_Q, CHUNK),
            )
        else:
            out = u
            if (chunk >= own) & (first % SPAN == 0):
                store_head(STATES, (sequence * (padded // SPAN) + first // SPAN, 0, start, 0), DV, DK, DK, state)
        state = dot(
            narrow(u * _factor(FACTOR, sequence, chunk, chunks, WRITE, CHUNK), k.dtype),
            k,
            state * tl.load(THROUGH + chunk),
        )
        store_head(
            OUT, (row, head, tl.where(chunk >= own, first, length), start), length, OUT_STRIDE, DV, tl.trans(out)
        )
    if FINAL is not None:
        store(FINAL + in_state, state, inside & (own < end) & (end == chunks))


@Relaunched
@triton.jit(do_not_specialize=["length", "padded"])
def walk_backward(
    Q: tl.tensor, K: tl.tensor, DO: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    D_FINAL: tl.tensor, D_INITIAL: tl.tensor, D_V: tl.tensor, D_STATES: tl.tensor, length: int, padded: int,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dV, and the gradient of the state that leaves each span."""
    BLOCKS: tl.constexpr = (DV + VALUES - 1) // VALUES
    sequence, start = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * VALUES
    row, head, chunks = sequence // HEADS, sequence % HEADS, padded // CHUNK
    THROUGH += sequence.to(tl.int64) * chunks
    begin, own, end = _segment(THROUGH, chunks, True)
    in_state, inside = _block_of_state(sequence.to(tl.int64), start, DK, DV, KEYS, VALUES)
    d_state = tl.zeros((VALUES, KEYS), tl.float32)
    if D_FINAL is not None:
        d_state = tl.load(D_FINAL + in_state, inside & (own == 0), 0.0).to(tl.float32)

    for step in tl.range(begin, end, num_stages=STAGES):
        chunk = chunks - 1 - step
        first = chunk * CHUNK
        q = load_head(Q, (row, head // GROUP, first, 0), length, Q_STRIDE, DK, CHUNK, KEYS)
        k = load_head(K, (row, head // GROUP, first, 0), length, K_STRIDE, DK, CHUNK, KEYS)
        do = tl.trans(load_head(DO, (row, head, first, start), length, DO_STRIDE, DV, CHUNK, VALUES))
        a = load_head(A, (sequence, 0, first, 0), padded, CHUNK, CHUNK, CHUNK, CHUNK)
        p = load_head(P, (sequence, 0, first, 0), padded, CHUNK, CHUNK, CHUNK, CHUNK)
        if (step >= own) & (step * CHUNK % SPAN == 0):
            store_head(D_STATES, (sequence * (padded // SPAN) + first // SPAN, 0, start, 0), DV, DK, DK, d_state)
        du = dot(
            do, p, dot(narrow(d_state, k.dtype), tl.trans(k)) * _factor(FACTOR, sequence, chunk, chunks, WRITE, CHUNK)
        )
        dv = dot(narrow(du, k.dtype), a)
        d_state *= tl.load(THROUGH + chunk)
        d_state = dot(
            narrow(do.to(tl.float32) * _factor(FACTOR, sequence, chunk, chunks, READ_Q, CHUNK), k.dtype), q, d_state
        )
        d_state = dot(narrow(dv * -_factor(FACTOR, sequence, chunk, chunks, READ_K, CHUNK), k.dtype), k, d_state)
        store_head(D_V, (row, head, tl.where(step >= own, first, length), start), length, DV_STRIDE, DV, tl.trans(dv))
    if D_INITIAL is not None:
        store(D_INITIAL + in_state, d_state, inside & (own < end) & (end == chunks))
