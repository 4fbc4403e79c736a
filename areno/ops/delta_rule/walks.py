"""The two walks along a row, which carry a state from chunk to chunk on the chip. Forwards:

    U = A (V - read_k ⊙ K S)        O = read_q ⊙ Q S + P U        S ← through · S + Kᵀ (write ⊙ U)

Backwards, with dS the gradient of the state that leaves the chunk:

    dV = Aᵀ (Pᵀ dO + write ⊙ K dS)        dS ← through · dS + Qᵀ (read_q ⊙ dO) - Kᵀ (read_k ⊙ dV)

The columns of S do not mix, so a program takes some of them. It holds everything transposed, as [values, ...]. That way
each result is the left operand of the next product, which stays in registers, and each right operand is a tile from
memory that can be fetched ahead.

No state gets through a chunk that has a document border. A packed row is cut there into segments that run side by side.
"""

import triton
import triton.language as tl

from areno.ops.delta_rule.tokens import FACTORS, READ_K, READ_Q, WRITE
from areno.ops.device import both, dot, narrow, store
from areno.ops.heads import load_head, store_head
from areno.ops.launch import Relaunched


@triton.jit
def _nearest_cut(THROUGH: tl.tensor, target: int, chunks: int, REVERSE: tl.constexpr) -> tl.tensor:
    """Among the steps of a walk that let no state through, and its last one, the nearest to `target`."""
    before, after = -chunks, chunks - 1
    for first in range(0, chunks, 512):
        step = first + tl.arange(0, 512)
        is_cut = tl.load(THROUGH + (chunks - 1 - step if REVERSE else step), step < chunks, 1.0) == 0
        before = tl.maximum(before, tl.max(tl.where(is_cut & (step < target), step, -chunks)))
        after = tl.minimum(after, tl.min(tl.where(is_cut & (step >= target), step, chunks)))
    return tl.where(target - before < after - target, before, after)


@triton.jit
def _segment(THROUGH: tl.tensor, chunks: int, REVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(begin, own, end): this program walks the steps [begin, end) and writes the results of [own, end).

    A segment runs from one cut to the next. It repeats the step of the first, only to learn the state that leaves it.
    """
    number, share = tl.program_id(1), tl.cdiv(chunks, tl.num_programs(1))
    end = _nearest_cut(THROUGH, (number + 1) * share, chunks, REVERSE) + 1
    own = tl.where(number == 0, 0, _nearest_cut(THROUGH, number * share, chunks, REVERSE) + 1)
    return tl.where(own < end, tl.maximum(own - 1, 0), end), own, end


@triton.jit
def _factor(
    FACTOR: tl.tensor, sequence: int, first: int, padded: int, ROW: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    place = (sequence, 0, first // CHUNK * FACTORS + ROW, 0)
    return load_head(FACTOR, place, padded // CHUNK * FACTORS, CHUNK, CHUNK, 1, CHUNK)


@triton.jit
def block_of_state(
    sequence: tl.tensor, start: int, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask [VALUES, KEYS] of this program's columns in a caller's state, [b · h, DK, DV]."""
    value, key = start + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    return sequence.to(tl.int64) * (DK * DV) + key * DV + value, (value < DV) & (key < DK)


@triton.jit
def walk_steps(
    Q: tl.tensor, K: tl.tensor, X: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    OUT: tl.tensor, STATES: tl.tensor, state: tl.tensor, sequence: int, row: int, head: int, start: int,
    begin: int, own: int, end: int, length: int, padded: int, earlier: int, chunks: int,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, REVERSE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The columns of `state` from `start` on, carried over the steps [begin, end). The rest is as in `_walk`."""
    for step in tl.range(begin, end, num_stages=STAGES):
        chunk = chunks - 1 - step if REVERSE else step
        first, through = (earlier + chunk) * CHUNK, tl.load(THROUGH + chunk)
        k = load_head(K, (row, head // GROUP, first, 0), length, K_STRIDE, DK, CHUNK, KEYS)
        x = tl.trans(load_head(X, (row, head, first, start), length, X_STRIDE, DV, CHUNK, VALUES))
        a = load_head(A, (sequence, 0, first, 0), padded, CHUNK, CHUNK, CHUNK, CHUNK)
        read_k = _factor(FACTOR, sequence, first, padded, READ_K, CHUNK)
        write = _factor(FACTOR, sequence, first, padded, WRITE, CHUNK)
        if REVERSE or STATES is None:
            q = load_head(Q, (row, head // GROUP, first, 0), length, Q_STRIDE, DK, CHUNK, KEYS)
            p = load_head(P, (sequence, 0, first, 0), padded, CHUNK, CHUNK, CHUNK, CHUNK)
            read_q = _factor(FACTOR, sequence, first, padded, READ_Q, CHUNK)
        brought = narrow(state, k.dtype)
        # The repeated step stores past the end, which is nowhere. Triton cannot pipeline a store under an `if`.
        if STATES is not None:
            place = (sequence * chunks + chunk, 0, tl.where(step >= own, start, DV), 0)
            store_head(STATES, place, DV, DK, DK, brought)

        if REVERSE:
            out = dot(narrow(dot(x, p, dot(brought, tl.trans(k)) * write), k.dtype), a)
            state = dot(narrow(x.to(tl.float32) * read_q, k.dtype), q, state * through)
            state = dot(narrow(out * -read_k, k.dtype), k, state)
        else:
            out = dot(narrow(x.to(tl.float32) - dot(brought, tl.trans(k)) * read_k, k.dtype), tl.trans(a))
            written = narrow(out * write, k.dtype)
            if STATES is None:
                out = dot(narrow(out, k.dtype), tl.trans(p), dot(brought, tl.trans(q)) * read_q)
            state = dot(written, k, state * through)
        store_head(OUT, (row, head, tl.where(step >= own, first, length), start), length, OUT_STRIDE, DV, tl.trans(out))
    return state


@triton.jit
def _walk(
    Q: tl.tensor, K: tl.tensor, X: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    FIRST: tl.tensor, LAST: tl.tensor, OUT: tl.tensor, STATES: tl.tensor,
    length: int, padded: int, earlier: int, chunks: int,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """Over `chunks` chunks after the `earlier` ones, from the state FIRST to LAST. STATES gets each step's first.

    Forwards X is V, and OUT gets O, or U if there are STATES. In REVERSE, X is dO and OUT gets dV.
    """
    BLOCKS: tl.constexpr = (DV + VALUES - 1) // VALUES
    sequence, start = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * VALUES
    row, head = sequence // HEADS, sequence % HEADS
    THROUGH += sequence.to(tl.int64) * (padded // CHUNK) + earlier
    begin, own, end = _segment(THROUGH, chunks, REVERSE)
    in_state, inside = block_of_state(sequence, start, DK, DV, KEYS, VALUES)
    state = tl.zeros((VALUES, KEYS), tl.float32)
    if FIRST is not None:
        state = tl.load(FIRST + in_state, both(inside, own == 0), 0.0).to(tl.float32)
    state = walk_steps(
        Q, K, X, A, P, FACTOR, THROUGH, OUT, STATES, state, sequence, row, head, start,
        begin, own, end, length, padded, earlier, chunks,
        Q_STRIDE, K_STRIDE, X_STRIDE, OUT_STRIDE, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, REVERSE,
    )  # fmt: skip
    if LAST is not None:
        store(LAST + in_state, state, both(inside, (own < end) & (end == chunks)))


@Relaunched
@triton.jit(do_not_specialize=["length", "padded", "earlier", "chunks"])
def walk_rows(
    Q: tl.tensor, K: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    V: tl.tensor, INITIAL: tl.tensor, FINAL: tl.tensor, OUT: tl.tensor, STATES: tl.tensor,
    DO: tl.tensor, D_FINAL: tl.tensor, D_INITIAL: tl.tensor, D_V: tl.tensor, D_STATES: tl.tensor,
    length: int, padded: int, earlier: int, chunks: int, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The forward walk and, given DO, the backward one beside it. Neither needs the other."""
    if tl.program_id(2) == tl.num_programs(2) - 1:
        _walk(
            Q, K, V, A, P, FACTOR, THROUGH, INITIAL, FINAL, OUT, STATES, length, padded, earlier, chunks,
            Q_STRIDE, K_STRIDE, V_STRIDE, OUT_STRIDE, HEADS, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, False,
        )  # fmt: skip
    elif DO is not None:
        _walk(
            Q, K, DO, A, P, FACTOR, THROUGH, D_FINAL, D_INITIAL, D_V, D_STATES, length, padded, earlier, chunks,
            Q_STRIDE, K_STRIDE, DO_STRIDE, DV_STRIDE, HEADS, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, True,
        )  # fmt: skip
