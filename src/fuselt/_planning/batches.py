"""Fewer batch axes: those of size 1 go, neighbours merge, and shared weights fold into rows."""

import math
from functools import partial
from typing import Any

from fuselt._planning.problem import Problem
from fuselt._planning.sizes import fixed
from fuselt._planning.views import View, merged_stride


def _merged(
    problem: Problem, start: int, stop: int, *, skip: tuple[str, ...] = ()
) -> Problem | None:
    """Merge the axes `start:stop` of all views; those in `skip` must not vary, and lose them."""
    changes: dict[str, Any] = {}
    for name, view in problem.views():
        shape, strides = view.shape, view.strides
        if name in skip:
            if strides[start]:
                return None
            changes[name] = _without_axis(view, start)
            continue
        stride = merged_stride(shape[start:stop], strides[start:stop])
        if stride is None:
            return None
        size = math.prod(map(fixed, shape[start:stop]))
        changes[name] = view.relaid(
            (*shape[:start], size, *shape[stop:]), (*strides[:start], stride, *strides[stop:])
        )
    return problem._replace(**changes)


def _without_axis(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view.relaid(shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :])


def simplify_batches(problem: Problem) -> Problem:
    """Return the same problem with as few batch axes as its strides allow."""
    for axis in reversed(range(len(problem.batch_shape))):
        if problem.batch_shape[axis] == 1:
            problem = problem.mapped(partial(_without_axis, axis=axis))
    for axis in reversed(range(len(problem.batch_shape) - 1)):
        problem = _merged(problem, axis, axis + 2) or problem
    while rank := len(problem.batch_shape):
        folded = _merged(problem, rank - 1, rank + 1, skip=("b", "b_parts"))
        if folded is None:
            break
        problem = folded
    return problem
