"""The two walks in a row of trees, laid out in tiles (`areno.ops.branches`).

A program takes some jobs, each a trunk or a leaf, and walks a job's runs one after another with the steps of walks.py.
Forwards, a run starts from the state that its parent has left in FORKS. Backwards, it starts from the sum of the
gradients that its children have left there, added in their order. So one launch takes the trunks and another the
leaves, which run side by side: forwards after the trunks, and backwards before them.
"""

import triton
import triton.language as tl

from areno.ops.delta_rule.walks import block_of_state, walk_steps
from areno.ops.launch import Relaunched

TRUNKS, LEAVES = 0, 1
"""The two kinds of job."""


@triton.jit
def _job(JOBS: tl.tensor, number: int, tiles: int) -> tuple[tl.tensor, tl.tensor]:
    """Its first run, and one past its last. Past the last job there are none."""
    return tl.load(JOBS + tl.minimum(number, tiles)), tl.load(JOBS + tl.minimum(number + 1, tiles))


@triton.jit
def _walk_runs(
    Q: tl.tensor, K: tl.tensor, X: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    TILES: tl.tuple, FORKS: tl.tensor, OUT: tl.tensor, STATES: tl.tensor, length: int, chunks: int, kind: int,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, PER_TILE: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """FORKS is [tiles · heads, DK, DV]. A state lies at its run's last tile, and a gradient at the first."""
    BLOCKS: tl.constexpr = (DV + VALUES - 1) // VALUES
    PARENTS, ENDS, RUNS, JOBS = TILES
    head, start = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * VALUES
    THROUGH += head.to(tl.int64) * chunks
    number, tiles = tl.program_id(1), chunks // PER_TILE
    JOBS += kind * (tiles + 1)
    low, high = _job(JOBS, number, tiles)
    while low < high:
        run = RUNS + 2 * (high - 1 if REVERSE else low)
        first, end = tl.load(run), tl.load(run + 1)
        parent, continued = tl.load(PARENTS + first), tl.load(ENDS + first)

        state = tl.zeros((VALUES, KEYS), tl.float32)
        if REVERSE:
            child = end
            while child < continued:
                place, inside = block_of_state(child * HEADS + head, start, DK, DV, KEYS, VALUES)
                state += tl.load(FORKS + place, inside, 0.0)
                child = tl.load(ENDS + child)
        elif parent >= 0:
            place, inside = block_of_state(parent * HEADS + head, start, DK, DV, KEYS, VALUES)
            state = tl.load(FORKS + place, inside, 0.0)
        begin = chunks - end * PER_TILE if REVERSE else first * PER_TILE
        state = walk_steps(
            Q, K, X, A, P, FACTOR, THROUGH, OUT, STATES, state, head, 0, head, start,
            begin, begin, begin + (end - first) * PER_TILE, length, length, 0, chunks,
            Q_STRIDE, K_STRIDE, X_STRIDE, OUT_STRIDE, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, REVERSE,
        )  # fmt: skip
        if parent >= 0 if REVERSE else continued > end:
            place, inside = block_of_state((first if REVERSE else end - 1) * HEADS + head, start, DK, DV, KEYS, VALUES)
            tl.store(FORKS + place, state, inside)
        tl.debug_barrier()  # other threads may read that for the next run

        if REVERSE:
            high -= 1
        else:
            low += 1
        if low == high:
            number += tl.num_programs(1)
            low, high = _job(JOBS, number, tiles)


@Relaunched
@triton.jit(do_not_specialize=["length", "chunks", "kind", "first_walk"])
def walk_trees(
    Q: tl.tensor, K: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor, TILES: tl.tuple,
    V: tl.tensor, FORKS: tl.tensor, OUT: tl.tensor, STATES: tl.tensor,
    DO: tl.tensor, D_FORKS: tl.tensor, D_V: tl.tensor, D_STATES: tl.tensor,
    length: int, chunks: int, kind: int, first_walk: int, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, PER_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """As `walk_rows`, on one row in one piece, for the jobs of one `kind`. Walk 0 goes forwards, and walk 1 back.

    TILES is (parents, ends, runs, jobs). A tile has PER_TILE chunks.
    """
    if first_walk + tl.program_id(2) == 0:
        _walk_runs(
            Q, K, V, A, P, FACTOR, THROUGH, TILES, FORKS, OUT, STATES, length, chunks, kind, Q_STRIDE, K_STRIDE,
            V_STRIDE, OUT_STRIDE, HEADS, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, PER_TILE, False,
        )  # fmt: skip
    elif DO is not None:
        _walk_runs(
            Q, K, DO, A, P, FACTOR, THROUGH, TILES, D_FORKS, D_V, D_STATES, length, chunks, kind, Q_STRIDE, K_STRIDE,
            DO_STRIDE, DV_STRIDE, HEADS, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, PER_TILE, True,
        )  # fmt: skip
