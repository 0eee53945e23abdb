"""A quantised layer whose `x` has scales in blocks, a band of rows at a time.

Such an `x` is quantised or dequantised into scratch, whose size must be bounded. The later rewrites
that cut a GEMM into pieces cannot cut its block scales. So a tall `x` is cut into bands here,
before a route is chosen.
"""

from collections.abc import Callable

from fuselt._plan.builder import Builder
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ceil_div, round_up, static

BAND_ELEMENTS = 1 << 27  # the most elements of `x` in one band
_TALLEST_TILE = 256  # bands are multiples of this many rows, so that only the last has ragged tiles
_BY_ROW = ("a", "a_scale", "a_zero_point")  # the arrays of `x`, which are cut with its rows


def needs_bands(problem: QuantizedProblem) -> bool:
    """Say whether `x` is a matrix in blocks of one row, and too large for one band."""
    scheme, (m, _, k) = problem.multiplied_x, problem.max_mnk
    has_blocks = scheme is not None and scheme.block is not None and scheme.block[0] == 1
    return has_blocks and problem.x_data.ndim == 2 and m > _TALLEST_TILE and m * k > BAND_ELEMENTS


def in_row_bands(
    builder: Builder, problem: QuantizedProblem, plan: Callable[[QuantizedProblem], None]
) -> None:
    """Cut the problem into bands of nearly equal height, and call `plan` on each."""
    m, k = static(problem.x_data.shape[0]), problem.max_mnk[2]
    most = max(1, BAND_ELEMENTS // k // _TALLEST_TILE) * _TALLEST_TILE
    height = round_up(ceil_div(m, ceil_div(m, most)), _TALLEST_TILE)

    def plan_band(start: int, stop: int) -> None:
        matrices = {name: view for name, view in problem.views() if name in _BY_ROW}
        views = {**matrices, **dict(problem.epilogue.arrays())}
        band = {name: view.sliced(-2, start, stop) for name, view in views.items()}
        with builder.scope():
            plan(problem.with_views(**band))

    builder.note("works in pieces, to bound its scratch")
    builder.for_each_range([*range(0, m, height), m], plan_band)
