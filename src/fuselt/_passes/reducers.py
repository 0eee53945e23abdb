"""The reducers that a GEMM kernel can run on its own results, and what each costs that kernel.

A reducer keeps some state for each row in registers while the kernel sweeps across a span, which is
one group of columns. reducer.cuh describes the interface.
"""

import math
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Literal, NamedTuple

from fuselt._dtypes import FLOAT32, FLOAT64, HALVES, DType, accumulator, promote
from fuselt._passes.chain import chained_in_groups
from fuselt._passes.groups import Groups
from fuselt._passes.reduce import reduced_in_groups
from fuselt._passes.select import selected_in_groups
from fuselt._plan.builder import Builder
from fuselt._plan.work import Counts
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, ceil_power

_LEAST_LIST = 16
_MOST_FMA_COLUMNS = 4  # with a wider `v`, tensor cores are faster, though they pad it to 8 columns
# A lane adds up a span's terms one after another, so a wider span would lose accuracy.
_WIDEST_SUM = 1 << 18
_WIDEST_SPAN = 1 << 30
# Starting a span costs as much as this many columns. A search must fill each row's list again.
_STARTING_COLUMNS, _STARTING_COLUMNS_PER_K = 64, 300
_SHARING_SPANS = 8  # blocks that take the same rows of `a`, so that those stay in L2
_MOST_WAVES = 16  # after this many, the last wave's idle SMs hardly matter


def slice_width(problem: Problem) -> int:
    """Return how many of the best k, or of the columns of `v`, one launch can keep in registers."""
    if problem.v is None:
        most = 128 if problem.dtype in HALVES else 64
        return ceil_div(problem.t, ceil_div(problem.t, most))
    dtype = promote(problem.out.dtype, problem.v.dtype)
    return min(
        problem.t, 64 if dtype in HALVES else 16 if dtype == FLOAT64 != problem.dtype else 32
    )


class Reducer(NamedTuple):
    """One reducer, in a kernel where `lanes` lanes share each row."""

    kind: Literal["one value", "top-k", "chain"]
    lanes: int
    dtype: DType  # of the values, or in which a chain's second product multiplies
    kept: int = 1  # the results for each row
    capacity: int = 1  # the most results that the same compiled kernel can keep
    uses_mma: bool = False

    @classmethod
    def of(cls, problem: Problem, lanes: int, *, splits_float32: bool) -> "Reducer":
        """Choose the reducer. `lanes` is 4 if the values are in the MMA accumulator layout."""
        dtype, kept = problem.out.dtype, slice_width(problem)
        if problem.indices:
            return cls("top-k", lanes, dtype, kept, max(_LEAST_LIST, ceil_power(kept)))
        if problem.v is None:
            return cls("one value", lanes, dtype)
        dtype = promote(dtype, problem.v.dtype)
        mma_is_faster = kept > _MOST_FMA_COLUMNS and (dtype == FLOAT64 or splits_float32)
        uses_mma = lanes == 4 and (dtype in HALVES or mma_is_faster)
        least = 8 if uses_mma else _MOST_FMA_COLUMNS if kept > 1 else 1
        return cls("chain", lanes, dtype, kept, max(least, ceil_power(kept)), uses_mma)

    def registers(self, warp_rows: int) -> int:
        """Return how many registers each lane of a warp with that many rows holds throughout."""
        words, lane_rows = accumulator(self.dtype).itemsize // 4, warp_rows * self.lanes // 32
        if self.kind == "top-k":
            return lane_rows * (self.capacity // self.lanes + 2) * (words + 1)
        if self.kind == "chain":
            return lane_rows * self.capacity * words // (self.lanes if self.uses_mma else 1)
        return lane_rows * (words + 1)

    def temporary_registers(self, warp_rows: int) -> int:
        """Return how many more registers a lane needs while it takes in a tile."""
        if not self.uses_mma or self.dtype == FLOAT64:
            return 0
        return self.registers(warp_rows) * (1 + (self.dtype == FLOAT32)) + warp_rows

    def counts(self, warp_rows: int, tile_columns: int, span_tiles: int) -> Counts:
        """Count one warp's work on an average tile, beyond what a sum takes."""
        elements, lane_rows = warp_rows * tile_columns / 32, warp_rows * self.lanes / 32
        entries = self.kept * math.log1p(tile_columns * span_tiles / self.kept)
        insertions = lane_rows * entries / span_tiles * (self.kind == "top-k")
        products = elements * self.capacity * (self.kind == "chain")
        is_split = self.uses_mma and self.dtype == FLOAT32
        return {
            "insertions": insertions,
            "moved entries": insertions * self.capacity / self.lanes,
            "chained FMAs": products * (not self.uses_mma),
            "chained MMAs": products * self.uses_mma * (6 if is_split else 1),
            "split values": elements * is_split,
        }

    def in_groups(
        self, builder: Builder, problem: Problem, width: int
    ) -> AbstractContextManager[Groups]:
        """Return a context in which to add the GEMM kernel. Leaving it adds the merging kernel."""
        if self.kind == "top-k":
            return selected_in_groups(builder, problem, width, self.capacity)
        if self.kind == "chain":
            return chained_in_groups(builder, problem, width, self.capacity, self.uses_mma)
        return reduced_in_groups(builder, problem.epilogue, width)


class Tiles(NamedTuple):
    """How a kernel's tiles cover a product, and how many spans of them the GPU runs at a time."""

    down: int  # the spans along M, in all the matrices together
    across: int  # the tiles along N
    columns: int  # of each tile
    resident_spans: int
    rereads_a: bool  # the resident spans' rows of `a` would not stay in L2 from tile to tile


@lru_cache(maxsize=1024)
def tiles_per_span(reducer: Reducer, tiles: Tiles) -> int:
    """Return the number of tiles per span with which the kernel is estimated to finish soonest."""
    down, across, columns, resident, rereads_a = tiles
    is_search = reducer.kind == "top-k"
    start = (_STARTING_COLUMNS + is_search * _STARTING_COLUMNS_PER_K * reducer.kept) / columns
    widest = (_WIDEST_SPAN if is_search else _WIDEST_SUM) // columns
    least = max(_SHARING_SPANS if rereads_a else 1, ceil_div(across, widest))
    counts = {max(least, waves * resident // down) for waves in range(_MOST_WAVES + 1)}

    def time(width: int) -> tuple[float, int]:
        return ceil_div(down * ceil_div(across, width), resident) * (width + start), -width

    return min((ceil_div(across, count) for count in counts), key=time)
