"""Turning a batch of small GEMMs that share a matrix into fewer, larger GEMMs.

A batch axis along which `b` is broadcast can become part of M, and one along which `a` is broadcast
can become part of N. In this file, `side` is "m" or "n".
"""

from collections.abc import Callable, Iterator

from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._passes.copy import copy
from fuselt._plan.builder import Builder
from fuselt._problem.problem import Axis, Problem, axis_of
from fuselt._problem.sizes import times, upper
from fuselt._problem.views import View, merged_stride
from fuselt._rewrites.batches import simplify_batches, without_axis
from fuselt._rewrites.unfusing import epilogue_in_a_pass

# The epilogue's vectors along N, which must be the same for every row and every batch.
_COLUMN_VECTORS = ("bias", "column_scale")


def _position(name: str, side: Axis) -> int | None:
    return next((at for at in (-2, -1) if axis_of(name, at) == side), None)


def _with_axis(view: View, at: int, source: View, source_at: int) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[at], strides[at] = source.shape[source_at], source.strides[source_at]
    return view.with_axes(shape, strides)


def _shared_axes(problem: Problem) -> Iterator[tuple[int, Axis]]:
    """Yield each batch axis that can be merged into M or N, and which one, longest axis first."""
    shape = problem.batch_shape
    for axis in sorted(range(len(shape)), key=lambda axis: -upper(shape[axis])):
        if problem.b.strides[axis] == 0:
            yield axis, "m"
        elif problem.a.strides[axis] == 0 and not problem.activation.gated:
            yield axis, "n"


def _joined(problem: Problem, axis: int, side: Axis, *, is_outer: bool) -> Problem | None:
    """Merge a batch axis into M or N, or return None if the strides forbid it."""
    changes = {}
    for name, view in problem.views():
        shape, strides = list(view.shape), list(view.strides)
        if (at := _position(name, side)) is not None:
            pair = (axis, at) if is_outer else (at, axis)
            stride = merged_stride([shape[i] for i in pair], [strides[i] for i in pair])
            if stride is None:
                return None
            shape[at], strides[at] = times(shape[at], shape[axis]), stride
        changes[name] = without_axis(view.with_axes(shape, strides), axis)
    return problem.with_views(**changes)


def _exchanged(problem: Problem, axis: int, side: Axis) -> Problem | None:
    """Swap a batch axis with M or N, or return None unless that makes M or N larger."""
    if upper(problem.batch_shape[axis]) <= upper(problem.size_of(side)):
        return None
    if side == "n" and any(name in problem.epilogue for name in _COLUMN_VECTORS):
        return None
    changes = {}
    for name, view in problem.views():
        if (at := _position(name, side)) is not None:
            changes[name] = _with_axis(_with_axis(view, at, view, axis), axis, view, at)
        else:
            shape = list(view.shape)
            shape[axis] = problem.size_of(side)
            changes[name] = view.with_axes(shape, view.strides)
    return problem.with_views(**changes)


def _keeps_a_dense_axis(old: Problem, new: Problem) -> bool:
    """Return True if each matrix that has a contiguous axis in `old` also has one in `new`."""

    def is_dense(view: View) -> bool:
        return view.has_contiguous_rows or view.transposed().has_contiguous_rows

    pairs = ((old.a, new.a), (old.b, new.b), (old.out, new.out))
    return all(is_dense(after) or not is_dense(before) for before, after in pairs)


def regroup(problem: Problem) -> Problem:
    """Return the same problem with the largest M and N that its strides allow."""
    shared = list(_shared_axes(problem))
    joined = (_joined(problem, *each, is_outer=order) for each in shared for order in (True, False))
    exchanged = (_exchanged(problem, *each) for each in shared)
    for changed in filter(None, (*joined, *exchanged)):
        if _keeps_a_dense_axis(problem, changed):
            return regroup(simplify_batches(changed))
    return problem


def _unmerged(problem: Problem) -> dict[str, View]:
    views = {name: view for name, view in problem.views() if _position(name, "m") is not None}
    return {name: view for name, view in views.items() if view.as_matrix() is None}


def can_fold_with_passes(problem: Problem) -> bool:
    """Return True if the whole batch shares `b`, and an elementwise kernel can run the epilogue."""
    epilogue = problem.epilogue
    is_plain = not (epilogue.saves or epilogue.is_scaled or problem.activation.gated)
    return is_plain and bool(problem.batch_shape) and not any(problem.b.strides[:-2])


def fold_with_passes(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan` on a problem whose batch axes can all be merged into M.

    If the strides of `a` prevent that, `a` is copied first. If those of an epilogue operand do, an
    elementwise kernel after the GEMM handles that operand.
    """
    builder.note("folds the batch into rows, at the price of an elementwise kernel")
    unmerged, epilogue = _unmerged(problem), problem.epilogue
    if "a" in unmerged:
        rows = builder.scratch(problem.a.shape, problem.dtype)
        copy(builder, unmerged.pop("a"), rows, "x, as one matrix")
        problem = problem.with_views(a=rows)
    if not unmerged:
        plan(problem)
    elif set(unmerged) == {"residual"} and problem.may_round_z:
        plan(problem.with_epilogue(epilogue.up_to_z(problem.out)))
        apply_epilogue(builder, epilogue.from_z(), problem.out, problem.accumulator)
    else:
        epilogue_in_a_pass(builder, problem, plan)
