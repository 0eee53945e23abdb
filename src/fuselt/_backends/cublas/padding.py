"""Padding a problem's sizes, since cuBLAS's tensor-core kernels need 16-byte alignment."""

from typing import NamedTuple

from fuselt._backends.cublas.layouts import MatrixForm, without_copy
from fuselt._dtypes import FLOAT32, HALVES
from fuselt._options import Options
from fuselt._plan.builder import Context
from fuselt._plan.precision import uses_tf32
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size, may_be_aligned, padded, static, upper
from fuselt._problem.views import VECTOR_BYTES, View


class GemmForm(NamedTuple):
    """The sizes, padded or not, and the storage orders in which cuBLAS receives a problem."""

    m: Size
    n: Size
    k: Size
    a_is_column_major: bool
    b_is_column_major: bool
    out_is_column_major: bool
    is_padded: bool  # contiguous axes are rounded up to 16 bytes, and every row is aligned

    @property
    def a(self) -> MatrixForm:
        """The form of `a`."""
        return MatrixForm(self.m, self.k, self.a_is_column_major, is_aligned=self.is_padded)

    @property
    def b(self) -> MatrixForm:
        """The form of `b`."""
        return MatrixForm(self.n, self.k, self.b_is_column_major, is_aligned=self.is_padded)

    @property
    def out(self) -> MatrixForm:
        """The form of the result, and of what is added to it."""
        return MatrixForm(self.m, self.n, self.out_is_column_major, is_aligned=self.is_padded)


def is_required(options: Options, problem: Problem) -> bool:
    """Return True if padding is compulsory, as for 8-bit types and under `batch_invariant`."""
    return problem.dtype.itemsize == 1 or options.batch_invariant


def gemm_form(options: Options, problem: Problem, *, is_padded: bool) -> GemmForm:
    """Choose each matrix's storage order and, with `is_padded`, round up its contiguous axis."""
    a_by_columns, b_by_columns = problem.a.prefers_column_major, problem.b.prefers_column_major
    out_by_columns = problem.out.is_column_major
    if is_required(options, problem):
        a_by_columns &= problem.k_varies
        b_by_columns &= problem.dtype.itemsize > 1
        out_by_columns = False

    def side(size: Size, is_contiguous: bool) -> Size:
        vector = VECTOR_BYTES // problem.dtype.itemsize
        if not (is_padded and is_contiguous):
            return size
        return padded(static(size) if may_be_aligned(size, vector) else size, vector)

    return GemmForm(
        side(problem.m, a_by_columns or out_by_columns),
        side(problem.n, b_by_columns or not out_by_columns),
        side(problem.k, not (a_by_columns and b_by_columns)),
        a_by_columns,
        b_by_columns,
        out_by_columns,
        is_padded,
    )


def copies_needed(problem: Problem, form: GemmForm) -> dict[str, View]:
    """Return the matrices that must be copied to match `form`."""
    matrices = {
        "a": (problem.a, problem.dtype, form.a),
        "b": (problem.b, problem.dtype, form.b),
        "out": (problem.out, problem.out.dtype, form.out),
    }
    return {name: matrix[0] for name, matrix in matrices.items() if without_copy(*matrix) is None}


def may_gain(context: Context, problem: Problem) -> bool:
    """Return True if padding could give a faster kernel, and there is memory for the copies."""
    is_real_tf32 = problem.dtype == FLOAT32 and uses_tf32(context.options, problem)
    needs_alignment = problem.dtype in HALVES or is_real_tf32
    if not needs_alignment or context.saves_memory:
        return False
    plain, aligned = (gemm_form(context.options, problem, is_padded=each) for each in (False, True))
    copies_more = copies_needed(problem, aligned).keys() - copies_needed(problem, plain).keys()
    return plain[:3] != aligned[:3] or bool(copies_more)


def can_split_off_odd_columns(problem: Problem, form: GemmForm) -> bool:
    """Return True if a separate GEMM for the last few columns would avoid a copy of `b`."""
    if form.b_is_column_major or form.n == problem.n or problem.b.padding[0]:
        return False
    usable = without_copy(problem.b, problem.dtype, MatrixForm(problem.n, form.k, False, True))
    return usable is not None and upper(problem.n) > VECTOR_BYTES
