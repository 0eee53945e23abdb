"""The tiles of tiled.cu, and how each lays out a block's shared memory."""

import math
from typing import NamedTuple

from fuselt._backends.direct.tiling import load_width
from fuselt._dtypes import COMPLEX128, FLOAT32, FLOAT64, HALVES, DType, accumulator
from fuselt._plan.builder import Context
from fuselt._plan.kernels import THREADS, all_aligned, vector_arrays
from fuselt._plan.precision import may_split
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size, ceil_div, divisor, upper
from fuselt._problem.views import VECTOR_BYTES, View

SUMS_PADDING = 8

_SHARED_BYTES = 96 << 10  # every GPU from compute capability 8.0 gives a block this much
_MOST_STAGES = 4
_MOST_ACCUMULATOR_BYTES = 256  # of a thread's registers
_MAX_K = 1 << 30  # the kernel counts K in 32 bits
_LEAST_ROW_BYTES = 128  # of a stage


class BlockTile(NamedTuple):
    """The part of the result that a block computes, and that of each of its warps."""

    m: int
    n: int
    warp_m: int
    warp_n: int

    @property
    def slices(self) -> int:
        """How many warps split K between them."""
        return THREADS // 32 // (self.m // self.warp_m * self.n // self.warp_n)

    def stage_k(self, dtype: DType) -> int:
        """Return the length along K of one pipeline stage."""
        least = 16 if dtype in HALVES else 8 if dtype == FLOAT32 else 4  # for each warp
        return max(least * self.slices, _LEAST_ROW_BYTES // dtype.itemsize)

    def count(self, problem: Problem) -> int:
        """Return how many of these tiles cover the result."""
        *batch, rows, columns = problem.out.max_shape
        across = ceil_div(columns * problem.activation.branches, self.n)
        return math.prod(batch) * ceil_div(rows, self.m) * across

    def __str__(self) -> str:
        return f"{self.m}x{self.n}/{self.slices}"


TILES = {
    str(tile): tile
    for tile in (
        BlockTile(16, 32, 16, 32),
        BlockTile(32, 32, 16, 32),
        BlockTile(32, 32, 32, 32),
        BlockTile(32, 64, 16, 32),
        BlockTile(64, 64, 16, 32),
        BlockTile(64, 64, 32, 32),
        BlockTile(128, 64, 32, 32),
    )
}
_GENERAL_TILES = [TILES[name] for name in ("16x32/8", "32x32/4", "64x64/1", "128x64/1")]


def has_many_alignments(problem: Problem) -> bool:
    """Say whether this is a batch of half-precision matrices, as in attention.

    Their sizes change from call to call, and each alignment of theirs needs a kernel of its own.
    """
    return problem.dtype in HALVES and bool(problem.batch_shape)


def general_tiles(problem: Problem) -> list[BlockTile]:
    """Return the tiles whose kernels serve so many calls that they are always worth compiling."""
    return _GENERAL_TILES[2:] if has_many_alignments(problem) else _GENERAL_TILES


def tiles_for(context: Context, problem: Problem) -> list[BlockTile]:
    """Return the tiles that can run the problem."""
    if context.target.capability < (8, 0) or upper(problem.k) > _MAX_K:
        return []
    most = 32 * _MOST_ACCUMULATOR_BYTES // problem.accumulator.itemsize
    tiles = (tile for tile in TILES.values() if tile.warp_m * tile.warp_n <= most)
    return [tile for tile in tiles if tile.slices == 1 or may_split(context.options)]


class PanelForm(NamedTuple):
    """How one matrix is copied to shared memory; see shared_panel.cuh."""

    is_k_major: bool
    width: int  # the elements in one copy

    @classmethod
    def of(cls, view: View, rows: Size) -> "PanelForm":
        """Describe a matrix that has that many rows, or in each half if it is gated."""
        if view.prefers_column_major:
            return cls(False, load_width(view.transposed(), rows))
        return cls(True, load_width(view, view.shape[-1]))

    def general_for_halves(self) -> "PanelForm":
        """Narrow 8-byte copies of a half type to 4 bytes. Narrowing the others would be slow."""
        return self._replace(width=2) if self.width == 4 else self

    def shape(self, rows: int, stage_k: int, dtype: DType) -> tuple[int, int]:
        """Return a stage's lines and their pitch, which frees a warp's loads of bank conflicts."""
        padding = {FLOAT64: 4, COMPLEX128: 4 if self.is_k_major else 2}
        lines, length = (rows, stage_k) if self.is_k_major else (stage_k, rows)
        return lines, length + padding.get(dtype, VECTOR_BYTES // dtype.itemsize)


class TiledLayout(NamedTuple):
    """A tile, with the widths of its loads and stores."""

    tile: BlockTile
    a: PanelForm
    b: PanelForm
    vector_width: int  # the elements of the result that a thread finishes at a time
    is_general: bool = False  # it is one of a few that between them serve every alignment

    @classmethod
    def of(cls, problem: Problem, tile: BlockTile) -> "TiledLayout":
        """Take the widest accesses that the alignments allow."""
        width = VECTOR_BYTES // problem.out.dtype.itemsize
        a, b = PanelForm.of(problem.a, problem.m), PanelForm.of(problem.b, problem.out.shape[-1])
        is_busy = tile.m * tile.n // problem.activation.branches >= width * THREADS
        is_whole = divisor(problem.out.shape[-1]) % width == 0
        has_vectors = is_busy and is_whole and all_aligned(vector_arrays(problem.epilogue), width)
        return cls(tile, a, b, width if has_vectors else 1)

    def general(self, dtype: DType) -> "TiledLayout":
        """Narrow the accesses to those of the nearest general kernel."""
        tile, a, b, vector_width, _ = self
        if dtype in HALVES:
            a, b = a.general_for_halves(), b.general_for_halves()
        elif min(a.width, b.width) * dtype.itemsize < VECTOR_BYTES:
            a, b, vector_width = a._replace(width=1), b._replace(width=1), 1
        return TiledLayout(tile, a, b, vector_width, is_general=True)


class SharedMemory(NamedTuple):
    """A ring of pipeline stages. The accumulators reuse the same memory afterwards."""

    stages: int
    total_bytes: int

    @classmethod
    def of(cls, layout: TiledLayout, dtype: DType) -> "SharedMemory":
        """Take as many stages as fit."""
        tile, stage_k = layout.tile, layout.tile.stage_k(dtype)
        shapes = layout.a.shape(tile.m, stage_k, dtype), layout.b.shape(tile.n, stage_k, dtype)
        stage = sum(map(math.prod, shapes)) * dtype.itemsize
        stages = min(_SHARED_BYTES // stage, _MOST_STAGES)
        sums = tile.slices * tile.m * (tile.n + SUMS_PADDING) * accumulator(dtype).itemsize
        return cls(stages, max(stages * stage, sums))


def blocks_per_sm(tile: BlockTile, dtype: DType) -> int:
    """Return how many blocks the compiler must leave registers for."""
    return 3 if tile.warp_m * tile.warp_n * accumulator(dtype).itemsize <= 32 * 64 else 2
