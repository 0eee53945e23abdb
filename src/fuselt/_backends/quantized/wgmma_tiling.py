"""The sizes of quantized_wgmma.cu, which must agree with wgmma_layout.cuh."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from fuselt._backends.quantized.tile import LayerTile, input_code
from fuselt._jit.wgmma import SLAB
from fuselt._plan.target import Target
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ceil_div, floor_power, round_up

MOST_QUANTIZED_ROWS = 16  # the kernel quantises each row of `x` with at least one warp
LEAST_STEP = 32  # the smallest group along K: the weight is decoded 32 elements at a time

_LONGEST_STEP = 128  # FP8's reduced-precision accumulators are added to float32 after this much K
_ROWS_OF_CODES = (8, 16, 32, 48, 64, 96, 128)  # the choices for the rows of an 8-bit `x` per block
_ROW_LIMITS = (64, 96, 128)  # M is cut into the fewest equal tiles that are within each of these
_SLICES = (1, 2, 3, 4, 6, 8)  # the choices for the blocks per cluster, which split K
# The choices for a block's warpgroups: (along N, along K).
_WARPGROUPS = ((1, 2), (2, 1), (3, 1), (1, 4), (2, 2), (4, 1))
# The block shapes for an unquantised `x`, by the rows of `x` per block. Each is (warpgroups along
# N, warpgroups along K, blocks per SM). Every shape is compiled again for each epilogue, so they
# are few: more of them would gain about 1% on average.
#
# While one tile covers M, the grid does not change with M, so a layer keeps to one shape of each
# height however many are offered.
FEW_ROWS_SHAPES = {
    8: [(1, 2, 2)],
    16: [(1, 2, 2)],
    32: [(1, 2, 2), (3, 1, 1)],
    64: [(1, 2, 1), (2, 1, 1), (3, 1, 1)],
}
# With more rows, a layer would use every shape at some M, so it gets only those that suit its N. A
# wide layer is one whose tiles of 64 weight rows outnumber the SMs.
NARROW_LAYER_SHAPES = {64: [(1, 2, 1)], 96: [(1, 2, 1), (3, 1, 1)], 128: [(2, 1, 1)]}
WIDE_LAYER_SHAPES = {64: [(2, 1, 1)], 96: [(3, 1, 1)], 128: [(2, 1, 1)]}
# The most rows of `x` that fit in registers, by (blocks per SM, warpgroups per block).
_MOST_ROWS = {(1, 2): 128, (1, 3): 96, (1, 4): 32, (2, 2): 32}
_MOST_HELD_VECTORS = 20  # the most vectors of `x` that a thread can hold while it quantises them
_SHARED_BYTES = {1: 225 << 10, 2: 111 << 10}  # per block, by the blocks per SM
_BARRIER_BYTES = 1024
_LEAST_STAGES, _MOST_STAGES = 3, 12


def step_of(problem: QuantizedProblem) -> int:
    """Return the length along K that is multiplied between two uses of the scales."""
    block = problem.weight.scheme.block
    return math.gcd(_LONGEST_STEP, block[1] if block else 0)


def could_quantize(problem: QuantizedProblem) -> bool:
    """Return True if `x` is multiplied in 8 bits, and is small enough to quantise in the kernel."""
    return problem.multiplied_x is not None and problem.max_mnk[0] <= MOST_QUANTIZED_ROWS


def warps_per_row(problem: QuantizedProblem, tile: LayerTile) -> int:
    """Return how many warps would quantise each row of `x`."""
    return floor_power(tile.workers // 32 // problem.max_mnk[0])


def held_vectors(problem: QuantizedProblem, tile: LayerTile) -> int:
    """Return how many vectors of `x` each thread would hold while it quantises."""
    return round_up(ceil_div(tile.split_length, 256 * warps_per_row(problem, tile)), 4)


class SharedMemory(NamedTuple):
    """A block's shared memory: the ring buffer, plus the scales, barriers and quantised `x`."""

    stages: int
    ring_bytes: int
    total_bytes: int


class WgmmaTiling(NamedTuple):
    """How quantized_wgmma.cu divides its work."""

    tile: LayerTile
    stage_k: int  # the elements of K per pipeline stage
    blocks: int  # the blocks per SM

    def __str__(self) -> str:
        return f"{self.tile}, stages of {self.stage_k}, {self.blocks} to an SM"

    def stage_bytes(self, problem: QuantizedProblem, x_rows: int) -> int:
        """Return the bytes in one pipeline stage: the quantised weight, and `x_rows` of `x`."""
        codes = self.tile.n * self.stage_k // problem.weight.scheme.codes_per_byte
        return codes + x_rows * self.stage_k * input_code(problem).itemsize

    def memory(self, problem: QuantizedProblem, *, quantizes: bool) -> SharedMemory:
        """Return the shared memory for as many pipeline stages as fit."""
        tile, has_step_scales = self.tile, not problem.weight.scheme.scales_sums
        stage = self.stage_bytes(problem, 0 if quantizes else tile.rows)
        beside = tile.rows * tile.split_length if quantizes else has_step_scales * 16 * tile.workers
        beside += _BARRIER_BYTES
        stages = min((_SHARED_BYTES[self.blocks] - beside) // stage, _MOST_STAGES)
        return SharedMemory(stages, stages * stage, stages * stage + beside)


def _fits(problem: QuantizedProblem, tiling: WgmmaTiling) -> bool:
    tile, quantizes = tiling.tile, could_quantize(problem)
    if tile.rows > _MOST_ROWS.get((tiling.blocks, tile.workers // 128), 0):
        return False
    if quantizes and (
        tile.rows > tile.workers // 32 or held_vectors(problem, tile) > _MOST_HELD_VECTORS
    ):
        return False
    # The tiling must also fit when a separate kernel quantises `x`, so that both ways can use it
    # and give the same bits.
    memories = (tiling.memory(problem, quantizes=each) for each in {False, quantizes})
    return all(m.stages >= _LEAST_STAGES and m.ring_bytes >= tile.totals_bytes for m in memories)


def _tile_heights(m: int, choices: Collection[int]) -> list[int]:
    """Return the `choices` of rows per block that cover `m` rows with the least padding."""
    needs = (ceil_div(m, ceil_div(m, limit)) for limit in _ROW_LIMITS)
    return sorted({min(rows for rows in choices if rows >= need) for need in needs})


def _block_shapes(target: Target, problem: QuantizedProblem) -> Iterator[WgmmaTiling]:
    """Yield the block shapes that are worth compiling, before K is split."""
    m, n, _ = problem.max_mnk

    def block(rows: int, across: int, shares: int, blocks: int, stage_k: int) -> WgmmaTiling:
        return WgmmaTiling(
            LayerTile(rows, SLAB * across, 128 * across * shares, shares), stage_k, blocks
        )

    def has_whole_steps(tiling: WgmmaTiling) -> bool:
        return 1 <= tiling.stage_k // step_of(problem) // tiling.tile.shares <= 4

    if problem.multiplied_x:
        heights = _tile_heights(m, _ROWS_OF_CODES)
        every = itertools.product(heights, _WARPGROUPS, _SHARED_BYTES, (128, 256, 512))
        yield from filter(has_whole_steps, (block(r, *groups, *rest) for r, groups, *rest in every))
        return
    if m <= max(FEW_ROWS_SHAPES):
        shapes = FEW_ROWS_SHAPES
    else:
        shapes = WIDE_LAYER_SHAPES if n > SLAB * target.sm_count else NARROW_LAYER_SHAPES
    for rows in _tile_heights(m, shapes):
        for shape in shapes[rows]:
            longest_first = filter(has_whole_steps, (block(rows, *shape, k) for k in (256, 128)))
            yield from [tiling for tiling in longest_first if _fits(problem, tiling)][:1]


def tilings(target: Target, problem: QuantizedProblem) -> Iterator[WgmmaTiling]:
    """Yield the tilings that fit in a block, whichever kernel quantises `x`."""
    k = problem.max_mnk[2]
    for shape in _block_shapes(target, problem):
        for splits in _SLICES:
            length = round_up(ceil_div(k, splits), shape.stage_k)
            tiling = shape._replace(tile=shape.tile._replace(split_length=length))
            if ceil_div(k, length) == splits and _fits(problem, tiling):
                yield tiling
