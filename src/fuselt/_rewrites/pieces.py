"""Cutting a problem along one axis, and doing the pieces in turn."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from fuselt._plan.builder import Builder
from fuselt._problem.problem import Axis, Problem
from fuselt._problem.sizes import round_up, static, upper
from fuselt._problem.variables import ONE
from fuselt._rewrites.unfusing import epilogue_in_a_pass

# Cutting K may need an M x N array of accumulators. So K is cut only if it is `_LONG_K` times both
# M and N, and if the scratch has room for `_ROOM_FOR_SUMS` such arrays, which allows for padding.
_LONG_K, _ROOM_FOR_SUMS = 8, 4


def largest_batch_axis(problem: Problem) -> int:
    """Return the batch axis that has the most matrices."""
    shape = [upper(size) for size in problem.batch_shape]
    return shape.index(max(shape)) - len(shape) - 2


def axis_of_rows(problem: Problem) -> Axis:
    """Return the axis to cut for fewer rows: a batch axis if there are several matrices, else M."""
    return largest_batch_axis(problem) if upper(problem.batches) > 1 else "m"


def axis_to_save_scratch(builder: Builder, problem: Problem) -> Axis:
    """Return the axis whose halving frees the most scratch."""
    if problem.batch_shape:
        return largest_batch_axis(problem)
    m, n, k = problem.max_mnk
    is_invariant = builder.options.batch_invariant and not problem.k_varies
    if m > 1 and (problem.activation.gated or is_invariant):
        return "m"
    sums = 0 if _can_accumulate_in_out(problem) else m * n * problem.accumulator.itemsize
    if k > _LONG_K * max(m, n) and builder.has_room(_ROOM_FOR_SUMS * sums):
        return "k"
    return "m" if m >= n else "n"


def cut_in_half(
    builder: Builder, problem: Problem, axis: Axis, plan: Callable[[Problem], None]
) -> None:
    """Call `plan` on each half of an axis. The second starts on a tile boundary if possible."""
    size = static(problem.size_of(axis))
    tile = next(tile for tile in (256, 16, 1) if size >= 2 * tile)
    cut(builder, problem, axis, [0, round_up(size // 2, tile), size], plan)


def cut(
    builder: Builder,
    problem: Problem,
    axis: Axis,
    bounds: list[int],
    plan: Callable[[Problem], None],
) -> None:
    """Call `plan` on each range of `axis` between consecutive entries of `bounds`."""
    if axis != "k" or len(bounds) == 2:
        builder.for_each_range(bounds, lambda start, stop: plan(problem.piece(axis, start, stop)))
    elif _can_accumulate_in_out(problem):
        for piece in _accumulating_pieces(problem, bounds):
            plan(piece)
    else:
        epilogue_in_a_pass(
            builder, problem, lambda bare: cut(builder, bare, axis, bounds, plan), spare_copies=2
        )


def _can_accumulate_in_out(problem: Problem) -> bool:
    """Say whether `out` can hold the running sum between pieces of K."""
    epilogue = problem.epilogue
    return (
        problem.out.dtype == problem.accumulator
        and not problem.activation.gated
        and problem.out != epilogue.array("residual")
        and not epilogue.is_scaled
    )


def _accumulating_pieces(problem: Problem, bounds: list[int]) -> Iterator[Problem]:
    """Cut K, each piece adding to `out`. The first takes `c`, the last the rest of the epilogue."""
    for start, stop in pairwise(bounds):
        epilogue = problem.epilogue
        if start > 0:
            epilogue = epilogue.with_operands(c=problem.out, beta=ONE)
        if stop < bounds[-1]:
            epilogue = epilogue.up_to_z(problem.out).with_operands(bias=None)
        yield problem.piece("k", start, stop).with_epilogue(epilogue)
