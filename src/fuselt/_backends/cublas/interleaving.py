"""Writing directly to a wide result whose rows are not 16-byte aligned, with no padded copy.

The misalignment repeats every `period` rows, so rows i, i + period, i + 2 * period and so on share
it. Such rows are a row class. With a few columns trimmed from each end, a row class is an aligned
matrix that cuBLASLt can write. The cost is one GEMM for each class, which reads all of `b`.
"""

from fuselt._backends.cublas.fusion import LIBRARY_ACTIVATIONS
from fuselt._backends.cublas.padding import GemmForm, copies_needed
from fuselt._dtypes import HALVES
from fuselt._passes.copy import copy
from fuselt._plan.builder import Builder
from fuselt._problem.activations import IDENTITY
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import require_static, static, strided_count, upper
from fuselt._problem.views import VECTOR_BYTES, View, alignment_of

_VECTOR = 8  # 16-bit elements in 16 bytes


def _period(problem: Problem) -> int:
    return VECTOR_BYTES // alignment_of(problem.out.strides[-2])


def applies(problem: Problem, form: GemmForm) -> bool:
    """Return True if only `out` is misaligned, and cuBLASLt can fuse the whole epilogue."""
    out = problem.out
    return (
        not problem.batch_shape
        and out.dtype == problem.dtype
        and out.dtype in HALVES
        and problem.activation in (IDENTITY, *LIBRARY_ACTIVATIONS)
        and set(problem.epilogue.operands) <= {"out", "bias", "alpha"}
        and not problem.epilogue.alpha_is_zero
        and not any((form.a_is_column_major, form.b_is_column_major, form.out_is_column_major))
        and out.has_contiguous_rows
        and upper(out.strides[-2]) > 0
        and _period(problem) > 1
        and out.base_alignment == VECTOR_BYTES
        and min(problem.max_mnk[:2]) >= 16 * _VECTOR
        and set(copies_needed(problem, form._replace(n=problem.n))) == {"out"}
    )


def _row_class(view: View, first: int, period: int) -> View:
    stride = static(view.strides[0])
    shape = (strided_count(view.shape[0], first, period), view.shape[1])
    return view._replace(
        shape=shape, strides=(period * stride, view.strides[1]), offset=view.offset + first * stride
    )


def rewrite(builder: Builder, problem: Problem) -> tuple[list[Problem], list[Problem]]:
    """Return two lists of GEMMs: those of the row classes, and those of the first and last columns.

    The lists have a few columns in common, which are written twice.
    """
    builder.note("runs one GEMM for each row alignment, so that the result is not copied")
    require_static(
        problem.n, *problem.a.strides, *problem.out.strides, *problem.out.dynamic_offsets
    )
    out, period, n = problem.out, _period(problem), static(problem.n)
    width = (n - _VECTOR + 1) // _VECTOR * _VECTOR
    shifted = None
    if bias := problem.epilogue.array("bias"):
        shifted = builder.scratch((_VECTOR, width), out.dtype)
        shifts = bias.with_axes(shifted.shape, (bias.strides[-1],) * 2)
        copy(builder, shifts, shifted, "the bias, once from each of its first 8 elements")
    classes = []
    for first in range(period):
        start = -(out.offset + first * static(out.strides[0])) % VECTOR_BYTES // 2
        piece = problem.piece("n", start, start + width)
        a, part = _row_class(piece.a, first, period), _row_class(piece.out, first, period)
        bias = shifted and shifted.sliced(-2, start, start + 1).broadcast(part.shape)
        classes.append(piece.with_views(a=a, out=part, bias=bias))
    return classes, [problem.piece("n", 0, _VECTOR), problem.piece("n", width, n)]
