"""Cutting a top-k search into pieces, along k or along the product's columns.

Here k is the number of results in each row, `Problem.t`, and not the GEMM's K. A *run* is a sorted
list of one row's best values within a *group* of adjacent columns.
"""

from collections.abc import Callable

from fuselt._passes.reducers import slice_width
from fuselt._passes.select import ROUND, Runs, longest_buffer, merge_runs, select_rows
from fuselt._plan.builder import Builder
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, round_up, upper
from fuselt._rewrites.reducing import (
    LEAST_COLUMNS,
    for_each_piece,
    piece_width,
    stored_sums,
)

_BLOCKS_PER_SM = 8
_LEAST_COLUMNS_PER_K = 4  # a group has at least 4k columns, or the merge would do most of the work
# A piece that is sorted whole counts as this many bytes for each value. With the merges' runs it
# takes up to three times as many, which the scratch budget has room for.
_SORTED_BYTES = 64
# Whatever the budget, one row can be searched with this much scratch for each of its best k.
BYTES_PER_KEPT = 512


def select_in_slices(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan`, which fuses a search, for as many of the best k at a time as fit in registers.

    Each slice computes the product again, and must get the same bits. So all are equally wide,
    which gives them the same kernel, and the last may overlap the one before.
    """
    k, width = problem.t, slice_width(problem)

    def plan_slice(start: int, _: int) -> None:
        start = min(start, k - width)
        with builder.scope():
            plan(problem.piece("t", start, start + width)._replace(continues=start > 0))

    if k > width:
        builder.note(f"finds {width} of the best at a time")
    builder.for_each_range(range(0, k + width, width), plan_slice)


def select_in_a_pass(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Find each row's best k, from pieces of the product that `plan` computes."""
    can_filter = problem.t + ROUND <= longest_buffer(builder.target, problem)
    (_filter_pieces if can_filter else _sort_pieces)(builder, problem, plan)


def _filter_pieces(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Keep a few runs for each row, which every piece improves, and merge them at the end."""
    least = _LEAST_COLUMNS_PER_K * problem.t
    width = piece_width(builder, problem, problem.accumulator.itemsize, max(LEAST_COLUMNS, least))
    columns = min(width, upper(problem.out.shape[-1]))
    wanted = ceil_div(_BLOCKS_PER_SM * builder.target.sm_count, problem.max_rows)
    group_width = round_up(max(ceil_div(columns, wanted), least), ROUND)
    runs = Runs.in_scratch(builder, problem, ceil_div(columns, group_width), problem.t)

    def filter_piece(piece: Problem, start: int) -> None:
        sums = stored_sums(builder, piece, plan)
        is_last = start + width >= upper(problem.out.shape[-1])
        select_rows(
            builder, piece, sums, runs, group_width, start, continues=start > 0, sorts=is_last
        )

    for_each_piece(builder, problem, width, filter_piece)
    merge_runs(builder, problem, runs, Runs.of_result(problem))


def _sort_pieces(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Merge-sort each piece, and merge its best k with those of the earlier pieces."""
    k, group_width = problem.t, longest_buffer(builder.target, problem)
    width = piece_width(builder, problem, _SORTED_BYTES, max(LEAST_COLUMNS, k))
    count = ceil_div(min(width, upper(problem.out.shape[-1])), group_width)
    result = Runs.of_result(problem)

    def sort_piece(piece: Problem, start: int) -> None:
        runs = Runs.in_scratch(builder, problem, count, min(k, group_width))
        with builder.scope():
            sums = stored_sums(builder, piece, plan)
            select_rows(builder, piece, sums, runs, group_width, start, continues=False)
        if start == 0:
            merge_runs(builder, problem, runs, result)
            return
        pair = Runs.in_scratch(builder, problem, 2, k)
        merge_runs(builder, problem, result, pair.only(0))
        merge_runs(builder, problem, runs, pair.only(1))
        merge_runs(builder, problem, pair, result)

    for_each_piece(builder, problem, width, sort_piece)
