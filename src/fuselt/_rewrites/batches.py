"""Reducing the number of batch axes.

Axes of size 1 are dropped, and adjacent axes are merged. If the matrices along an axis all share
one weight, that axis is merged into M.
"""

from functools import partial

from fuselt._problem.problem import Problem
from fuselt._problem.sizes import size_product
from fuselt._problem.views import View, merged_stride


def _merged(problem: Problem, axis: int, *, shared: tuple[str, ...] = ()) -> Problem | None:
    """Merge an axis with the next in every view, or return None if the strides forbid it.

    The views named in `shared` must not vary along the axis, and simply lose it.
    """
    changes, pair = {}, slice(axis, axis + 2)
    if any(view.strides[axis] for name, view in problem.views() if name in shared):
        return None
    for name, view in problem.views():
        shape, strides = list(view.shape), list(view.strides)
        if name in shared:
            changes[name] = without_axis(view, axis)
        elif (stride := merged_stride(shape[pair], strides[pair])) is None:
            return None
        else:
            shape[pair], strides[pair] = [size_product(view.shape[pair])], [stride]
            changes[name] = view.with_axes(shape, strides)
    return problem.with_views(**changes)


def without_axis(view: View, axis: int) -> View:
    """Drop a batch axis whose size is 1 or whose stride is 0."""
    shape, strides = view.shape, view.strides
    return view.with_axes(shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :])


def simplify_batches(problem: Problem) -> Problem:
    """Return the same problem with as few batch axes as its strides allow."""
    for axis in reversed(range(len(problem.batch_shape))):
        if problem.batch_shape[axis] == 1:
            problem = problem.mapped(partial(without_axis, axis=axis))
    for axis in reversed(range(len(problem.batch_shape) - 1)):
        problem = _merged(problem, axis) or problem
    while rank := len(problem.batch_shape):
        folded = _merged(problem, rank - 1, shared=("b", "b_parts", "v"))
        if folded is None:
            break
        problem = folded
    return problem
