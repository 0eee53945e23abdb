"""How direct.cu divides a problem among threads.

Each thread computes one output tile, called an item. Of `a` and `b`, the tall matrix is the one
with more rows.
"""

import math
from typing import NamedTuple

from fuselt._plan.builder import Context
from fuselt._plan.kernels import THREADS
from fuselt._plan.precision import may_split
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size, ceil_div, ceil_power, divisor, floor_power, upper
from fuselt._problem.views import View

LINE_BYTES, SECTOR_BYTES = 128, 32  # the sizes of a cache line and of a sector
_ACCUMULATOR_BYTES, _LOAD_BYTES = 128, 192  # each thread's register budgets
_THREADS_PER_SM = 768  # enough to hide the memory latency
_TILED_THREADS_PER_SM = 192  # with fewer threads than this, a smaller tile finishes sooner
_K_PER_THREAD = 10  # under split-K, each thread should get at least this much of K
_TINY_MATRIX, _TINY_K = 64, 16
_SHORT_K_BYTES = 64  # up to this row length, split-K gains nothing
_NEAR_BYTES = 32  # up to this stride along K, lanes along K coalesce even if column-major
_LEAST_ITEMS = 8  # the tiles per block when neighbouring tiles read neighbouring elements
_MOST_WARPS = 64  # the limit of blockDim.z
_ROUNDS_PER_LAUNCH = 6  # a second launch takes as long as this many round trips to memory
_MOST_GENERAL_SIDE = 4


class Panel(NamedTuple):
    """The fragment of one matrix that a thread loads at a time."""

    rows: int
    along_k: bool  # each load is a vector along K
    down: int  # otherwise each load is a vector of this many rows

    def bytes_per_k(self, itemsize: int) -> int:
        """Return the register bytes per element of K. A load fills at least one register."""
        return self.rows * (itemsize if self.along_k or self.down > 1 else max(itemsize, 4))


class Tiling(NamedTuple):
    """The tile of the result that each thread of direct.cu computes, and the split of K."""

    a: Panel
    b: Panel
    goes_down: bool  # neighbouring threads take tiles along M, rather than along N
    depth: int  # a panel's length along K
    unroll: int
    items: int  # the number of tiles in the whole result
    lanes: int  # the split-K count within a warp
    warps: int  # the split-K count across a block's warps
    parts: int  # the split-K count across blocks
    is_general: bool  # see `tiling_of`

    @property
    def slices(self) -> int:
        """The number of threads in a block that split one tile's K."""
        return self.lanes * self.warps


def load_width(view: View, length: Size) -> int:
    """Return how many elements of a row one load can take."""
    itemsize = view.dtype.itemsize
    if view.strides[-1] != itemsize:
        return 1
    return math.gcd(view.alignment() // itemsize or 1, divisor(length))


def _sides(context: Context, problem: Problem, elements: int, few: int, down: int) -> list[int]:
    """Return how many rows the tile takes from the short matrix, and from the tall one.

    `elements` is the size of the result, and `few` is the short matrix's row count. One load can
    read `down` consecutive rows of the tall matrix.
    """
    threads = elements * max(1, upper(problem.k) // _K_PER_THREAD)
    most = min(
        _ACCUMULATOR_BYTES // problem.accumulator.itemsize // problem.activation.branches,
        threads // (_TILED_THREADS_PER_SM * context.target.sm_count),
    )
    if math.prod(problem.out.max_shape[-2:]) <= _TINY_MATRIX and upper(problem.k) <= _TINY_K:
        most = min(most, 4)  # so that a warp's accesses stay within a few matrices
    elif upper(problem.k) * problem.dtype.itemsize <= _SHORT_K_BYTES:
        most = min(most // 2, 16)  # one thread stores its whole tile, which is most of the work
    sides, whole = [1, 1], ceil_power(few)
    wishes = [(1, down), (0, min(whole, 4)), (1, 4 if few > 2 else 1), (0, min(whole, 8))]
    for which, wanted in wishes:
        sides[which] = max(sides[which], min(wanted, floor_power(most // sides[1 - which])))
    return sides


def _splits(
    context: Context, items: int, loads: int, load_bytes: int, unroll: int, *, along_k: bool
) -> tuple[int, int, int]:
    """Split K over lanes, warps and blocks: just enough to fill the GPU and coalesce loads."""
    wanted = _THREADS_PER_SM * context.target.sm_count // items
    if along_k:
        least, most = min(LINE_BYTES // load_bytes, 32, floor_power(loads // 2)), THREADS
    else:
        together = min(ceil_power(items), _LEAST_ITEMS, ceil_div(SECTOR_BYTES, load_bytes))
        least, most = 1, min(THREADS // together, _MOST_WARPS)
    slices = min(max(floor_power(wanted), least), most, ceil_power(ceil_div(loads, unroll)))
    lanes, rounds = min(slices, 32) if along_k else 1, loads // (slices * unroll)
    has_parts = rounds > _ROUNDS_PER_LAUNCH and not context.saves_memory
    parts = min(wanted // slices, rounds + 1) if has_parts else 1
    return lanes, slices // lanes, max(1, parts)


def tiling_of(
    context: Context, problem: Problem, *, by_rows: bool = False, is_general: bool = False
) -> Tiling:
    """Choose each thread's tile, and how K is split.

    With `by_rows`, use the M = 1 tiling for every row. With `is_general`, use one of a few square
    tiles that load single elements, so that one kernel serves any alignment.
    """
    (m, _, k), columns, itemsize = problem.max_mnk, problem.out.shape[-1], problem.dtype.itemsize
    n = upper(columns)
    matrices = (problem.a, problem.b)
    vectors = [1 if is_general else load_width(view, problem.k) for view in matrices]
    downs = [
        1 if is_general else load_width(view.transposed(), rows)
        for view, rows in zip(matrices, (problem.m, columns), strict=True)
    ]
    tall_is_a = m > n and not by_rows
    elements, few = (n, 1) if by_rows else (problem.out.max_elements, min(m, n))
    sides = _sides(context, problem, elements, few, downs[not tall_is_a])[:: -1 if tall_is_a else 1]
    if is_general:
        sides = [min(*sides, _MOST_GENERAL_SIDE)] * 2
    tall = matrices[not tall_is_a]
    along_k = not tall.is_column_major or abs(tall.max_strides[-1]) <= _NEAR_BYTES

    depth = min((each for each in vectors if each > 1), default=1)
    depth = depth if along_k else min(depth, 4)
    a, b = (
        Panel(side, vector > 1, 1 if vector > 1 else min(side, down))
        for side, vector, down in zip(sides, vectors, downs, strict=True)
    )
    branches, loads = problem.activation.branches, ceil_div(k, depth)
    held = depth * (a.bytes_per_k(itemsize) + branches * b.bytes_per_k(itemsize))
    wanted = (4 if loads <= 4 else 8) if is_general else ceil_power(loads)
    unroll = min(floor_power(_LOAD_BYTES // held), 8, wanted)
    items = upper(problem.batches) * ceil_div(m, a.rows) * ceil_div(n, b.rows)
    splits = (1, 1, 1)
    if may_split(context.options) and k * itemsize > _SHORT_K_BYTES:
        load_bytes = itemsize * (depth if along_k else 1)
        splits = _splits(context, items, loads, load_bytes, unroll, along_k=along_k)
    # Neighbouring tiles share the tall matrix's rows if the lanes run along K. Otherwise they take
    # neighbouring rows, so that the warp's loads coalesce.
    goes_down = not tall_is_a and splits[0] > 1 if along_k else tall_is_a
    return Tiling(a, b, goes_down, depth, unroll, items, *splits, is_general)
