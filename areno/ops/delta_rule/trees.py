"""The two walks in a row of trees, laid out in tiles (`areno.ops.branches`).

A program takes some whole trees, and walks their runs one after another with the steps of walks.py. Forwards it goes in
their order, and a run starts from the state that its parent has left in FORKS. Backwards it goes the other way, and the
children add up the gradient of that state in the same place. One program does both the writing and the reading, so the
sums have a fixed order.
"""

import triton
import triton.language as tl

from areno.ops.delta_rule.walks import block_of_state, segment, walk_steps
from areno.ops.launch import Relaunched


@triton.jit
def _walk_runs(
    Q: tl.tensor, K: tl.tensor, X: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor,
    TILES: tl.tuple, FORKS: tl.tensor, OUT: tl.tensor, STATES: tl.tensor, length: int, chunks: int,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, PER_TILE: tl.constexpr, REVERSE: tl.constexpr,
) -> None:  # fmt: skip
    """FORKS is [tiles · heads, DK, DV]. Only a tile that ends a run with children uses its place."""
    BLOCKS: tl.constexpr = (DV + VALUES - 1) // VALUES
    PARENTS, ENDS, BOUNDS, LATER = TILES
    head, start = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * VALUES
    THROUGH += head.to(tl.int64) * chunks
    _, low, high = segment(LATER, chunks // PER_TILE, False)
    while low < high:
        tile = high - 1 if REVERSE else low
        first, end = tl.load(BOUNDS + 2 * tile), tl.load(BOUNDS + 2 * tile + 1)
        parent, continued = tl.load(PARENTS + first), tl.load(ENDS + first)
        own = tl.where(continued > end, end - 1, -1)
        source, target = own if REVERSE else parent, parent if REVERSE else own

        state = tl.zeros((VALUES, KEYS), tl.float32)
        if source >= 0:
            place, inside = block_of_state(source * HEADS + head, start, DK, DV, KEYS, VALUES)
            state = tl.load(FORKS + place, inside, 0.0)
        begin = chunks - end * PER_TILE if REVERSE else first * PER_TILE
        state = walk_steps(
            Q, K, X, A, P, FACTOR, THROUGH, OUT, STATES, state, head, 0, head, start,
            begin, begin, begin + (end - first) * PER_TILE, length, length, 0, chunks,
            Q_STRIDE, K_STRIDE, X_STRIDE, OUT_STRIDE, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, REVERSE,
        )  # fmt: skip
        if target >= 0:
            place, inside = block_of_state(target * HEADS + head, start, DK, DV, KEYS, VALUES)
            if REVERSE:  # noqa: SIM102 (one is known when compiling, the other when running)
                if continued < tl.load(ENDS + parent):  # a later child has been here
                    state += tl.load(FORKS + place, inside, 0.0)
            tl.debug_barrier()  # another thread may hold a copy of the same element, and still have to read it
            tl.store(FORKS + place, state, inside)
        tl.debug_barrier()
        if REVERSE:
            high = first
        else:
            low = end


@Relaunched
@triton.jit(do_not_specialize=["length", "chunks"])
def walk_trees(
    Q: tl.tensor, K: tl.tensor, A: tl.tensor, P: tl.tensor, FACTOR: tl.tensor, THROUGH: tl.tensor, TILES: tl.tuple,
    V: tl.tensor, FORKS: tl.tensor, OUT: tl.tensor, STATES: tl.tensor,
    DO: tl.tensor, D_FORKS: tl.tensor, D_V: tl.tensor, D_STATES: tl.tensor,
    length: int, chunks: int, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, DO_STRIDE: tl.constexpr, DV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr, PER_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """As `walk_rows`, on one row in one piece. TILES is (parents, ends, bounds, later). A tile has PER_TILE chunks."""
    if tl.program_id(2) == tl.num_programs(2) - 1:
        _walk_runs(
            Q, K, V, A, P, FACTOR, THROUGH, TILES, FORKS, OUT, STATES, length, chunks, Q_STRIDE, K_STRIDE,
            V_STRIDE, OUT_STRIDE, HEADS, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, PER_TILE, False,
        )  # fmt: skip
    elif DO is not None:
        _walk_runs(
            Q, K, DO, A, P, FACTOR, THROUGH, TILES, D_FORKS, D_V, D_STATES, length, chunks, Q_STRIDE, K_STRIDE,
            DO_STRIDE, DV_STRIDE, HEADS, GROUP, DK, DV, KEYS, VALUES, CHUNK, STAGES, PER_TILE, True,
        )  # fmt: skip
