"""The sizes that are too large for one cuBLAS call, and the axis along which to cut each."""

import math

from fuselt._backends.cublas.defects import INT8_REFUSED, INT32_LIMIT, MOST_INT8_ROWS, WIDE_OPERAND
from fuselt._dtypes import FLOAT32, INT8
from fuselt._plan.builder import SCRATCH_FLOOR, Builder
from fuselt._problem.problem import Axis, Problem, axis_of
from fuselt._problem.sizes import upper
from fuselt._problem.views import merged_stride
from fuselt._rewrites.pieces import largest_batch_axis

MAX_BATCHES = 65535
# M and N are limited to about 65,535 tiles, a grid's limit, of the smallest common tile size. This
# also avoids the defect `long-gemv` (see defects.py).
MAX_M_OR_N = 1 << 21
MAX_K = 1 << 26  # keeps a leading dimension of the widest type under 2**31 bytes
_FEW_LAUNCHES = 16  # the most launches that a loop over batch axes may take


def axis_past_limits(builder: Builder, problem: Problem) -> Axis | None:
    """Return an axis that must be cut before cuBLAS can take the problem."""
    (m, n, k), batch = problem.max_mnk, [upper(size) for size in problem.batch_shape]
    is_invariant = builder.options.batch_invariant and not problem.k_varies
    if is_invariant:
        # The split of N must not depend on M, so assume the worst case: the weight is copied, and a
        # float32 weight is copied as three bfloat16 matrices.
        copied_bytes = 6 if problem.dtype == FLOAT32 else problem.dtype.itemsize
        if n > 1 and n * k * copied_bytes > SCRATCH_FLOOR // 3:
            return "n"
    if math.prod(batch) > MAX_BATCHES:
        return largest_batch_axis(problem)
    if max(m, n) > MAX_M_OR_N:
        return "m" if m > MAX_M_OR_N else "n"
    if k > MAX_K:
        return "k"
    for name, view in problem.views():
        spans = view.max_spans
        is_copied = max(view.max_strides[-2:]) >= INT32_LIMIT or (
            is_invariant and name != "b" and view.is_column_major
        )
        if sum(spans) // view.dtype.itemsize + 1 >= INT32_LIMIT and not is_copied:
            WIDE_OPERAND.record(builder)
            return axis_of(name, spans.index(max(spans)) - len(spans))
    return None


def axis_to_loop_over(problem: Problem) -> Axis | None:
    """Return the shortest batch axis to loop over, or None if no loop is needed or it is too long.

    A loop is needed if the batch axes cannot be merged into the single stride that cuBLAS takes.
    """
    batch, matrices = problem.a.max_shape[:-2], (problem.a, problem.b, problem.out)
    if all(merged_stride(view.shape[:-2], view.strides[:-2]) is not None for view in matrices):
        return None
    is_short = math.prod(batch) // max(batch) <= _FEW_LAUNCHES
    return batch.index(min(batch)) - len(batch) - 2 if is_short else None


def axis_of_refused_int8(builder: Builder, problem: Problem) -> Axis | None:
    """Return the axis to cut, if the defect `int8-refused` may be why there is no algorithm."""
    is_exposed = problem.batch_shape or upper(problem.m) > MOST_INT8_ROWS
    if not (problem.dtype == INT8 and is_exposed and INT8_REFUSED.affects(builder.target)):
        return None
    INT8_REFUSED.record(builder)
    return largest_batch_axis(problem) if problem.batch_shape else "m"
