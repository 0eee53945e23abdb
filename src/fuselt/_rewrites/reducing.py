"""Splitting a GEMM with a row reduction into pieces, so that M x N values are never stored."""

import math
from collections.abc import Callable
from contextlib import suppress

from fuselt._errors import UnsupportedError
from fuselt._passes.reduce import PASS_GROUP_WIDTH, reduce_rows, reduced_in_groups
from fuselt._plan.builder import Builder, OverBudgetError
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Axis, Problem
from fuselt._problem.sizes import ceil_div, static, upper
from fuselt._rewrites.pieces import cut_in_half, largest_batch_axis

# This limit on the output elements per launch keeps every kernel's tile count from overflowing.
_MOST_BAND_ELEMENTS = 1 << 30
_PIECE_BYTES, _MANY_PIECES = 64 << 20, 1024
# A piece covers at least this many columns. If it is still too large, M is split instead.
_LEAST_COLUMNS = 8 * PASS_GROUP_WIDTH


def _rows(problem: Problem) -> int:
    return math.prod(problem.out.max_shape[:-1])


def is_too_much_for_passes(problem: Problem) -> bool:
    """Return True if `reduce_in_a_pass` would need too many launches or too much scratch.

    A gated activation needs all N columns at once, so one whole row must fit in a piece.
    """
    row_bytes = upper(problem.n) * problem.accumulator.itemsize
    is_too_wide = problem.activation.gated and row_bytes > _PIECE_BYTES
    return is_too_wide or _rows(problem) * row_bytes > _MANY_PIECES * _PIECE_BYTES


def in_bands(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan` on ranges of rows, halving each until it fits one launch and the scratch."""
    if problem.out.max_elements <= _MOST_BAND_ELEMENTS or _rows(problem) == 1:
        with suppress(OverBudgetError), builder.scope():
            plan(problem)
            return
    if _rows(problem) == 1:
        raise UnsupportedError(
            "one row of this reduction needs more scratch than is allowed; pass fewer columns"
        )
    builder.note("works in pieces, a range of rows at a time")
    axis: Axis = largest_batch_axis(problem) if upper(problem.batches) > 1 else "m"
    cut_in_half(builder, problem, axis, lambda band: in_bands(builder, band, plan))


def reduce_in_a_pass(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan` on a GEMM without an epilogue for each range of columns, and reduce its output.

    Each GEMM writes its accumulators to scratch. A separate kernel then applies the epilogue and
    computes partial results for each row, and a last kernel merges them.
    """
    n = upper(problem.n)
    columns = _PIECE_BYTES // problem.accumulator.itemsize // _rows(problem)
    if columns < (n if problem.activation.gated else min(n, _LEAST_COLUMNS)):
        raise OverBudgetError
    if builder.options.batch_invariant and not problem.activation.gated:
        columns = _LEAST_COLUMNS  # under `batch_invariant`, the split of N must not depend on M
    count = ceil_div(n, max(columns - columns % PASS_GROUP_WIDTH, 1)) if columns < n else 1
    width = ceil_div(ceil_div(n, count), PASS_GROUP_WIDTH) * PASS_GROUP_WIDTH

    def reduce_columns(start: int, stop: int) -> None:
        piece = problem if count == 1 else problem.piece("n", start, min(stop, static(problem.n)))
        with builder.scope():
            sums = builder.scratch(piece.product_shape, problem.accumulator)
            plan(piece.with_epilogue(Epilogue.of(out=sums)))
            reduce_rows(builder, piece.epilogue, sums, groups, start)

    if count > 1:
        builder.note("works in pieces, to bound its scratch")
    with reduced_in_groups(builder, problem.epilogue, PASS_GROUP_WIDTH) as groups:
        if n:
            builder.for_each_range([*range(0, n, width), n], reduce_columns)
