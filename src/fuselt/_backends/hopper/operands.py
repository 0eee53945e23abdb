"""Deciding which arrays TMA can address, and copying the matrices that it cannot."""

from typing import NamedTuple

from fuselt._dtypes import COMPLEX64, FLOAT8S, FLOAT32, HALVES, DType
from fuselt._jit.wgmma import SWIZZLE_BYTES
from fuselt._options import Options
from fuselt._passes.copy import aligned_copy
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import all_aligned, suits_tma
from fuselt._problem.epilogue import role_of
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size, divisor, padded, static, upper
from fuselt._problem.views import VECTOR_BYTES, View

_LEAST_BOX_ROWS = 32  # TMA is slow on an MN-major matrix with fewer rows than this
_LEAST_COPIED_K = 1024  # from this K on, it pays to copy such a matrix to K-major order
_PART_COUNTS = {"ieee": 3, "bf16x3": 2, "tf32": 1}


def part_count(options: Options, dtype: DType) -> int:
    """Return how many bfloat16 parts the kernel splits each value into, or 1 if it does not."""
    count = _PART_COUNTS[options.fp32_precision] if dtype in (FLOAT32, COMPLEX64) else 1
    return max(count, 2) if dtype == COMPLEX64 else count  # only the split can read a complex `b`


class Form(NamedTuple):
    """The layout in which the kernel reads one matrix, and whether that takes a copy."""

    is_k_major: bool  # otherwise M or N is the contiguous axis
    is_copied: bool
    straddles: bool = False  # the leading dimension is not a multiple of L2's 128-byte line


def _straddles(view: View) -> bool:
    return divisor(view.strides[-2]) % SWIZZLE_BYTES != 0


def _type_of(view: View, problem: Problem) -> DType:
    """Return the type in which wgmma reads `view`. Each FP8 matrix keeps its own format."""
    return view.dtype if problem.dtype in FLOAT8S else problem.dtype


def _form_of(view: View, problem: Problem, *, must_be_k_major: bool) -> Form:
    has_type = view.dtype == _type_of(view, problem)
    if has_type and suits_tma(view):
        return Form(is_k_major=True, is_copied=False, straddles=_straddles(view))
    is_thin = upper(view.shape[-2]) < _LEAST_BOX_ROWS
    is_long_layer = upper(problem.k) >= _LEAST_COPIED_K and not problem.batch_shape
    if must_be_k_major or (is_thin and is_long_layer):
        return Form(is_k_major=True, is_copied=True)
    if has_type and suits_tma(view.transposed()):
        return Form(is_k_major=False, is_copied=False, straddles=_straddles(view.transposed()))
    return Form(is_k_major=is_thin or not view.prefers_column_major, is_copied=True)


def forms_of(options: Options, problem: Problem) -> tuple[Form, Form]:
    """Return the forms of `a` and `b`."""
    # wgmma reads MN-major operands only in 16-bit types, which a split float32 becomes too.
    is_split = problem.dtype == FLOAT32 and part_count(options, FLOAT32) > 1
    is_fixed = not (problem.dtype in HALVES or is_split)
    # A TMA box must start on a 16-byte boundary, even in the second half of a gated weight.
    splits_a_vector = problem.activation.gated and divisor(problem.out.shape[-1]) % 8 != 0
    return (
        _form_of(problem.a, problem, must_be_k_major=is_fixed),
        _form_of(problem.b, problem, must_be_k_major=is_fixed or splits_a_vector),
    )


def _pitch(size: Size, dtype: DType) -> Size:
    """Pad a short row to 16 bytes, and a long one to 128: TMA is slow across L2's lines."""
    line = SWIZZLE_BYTES // dtype.itemsize
    return padded(size, line if upper(size) > 4 * line else VECTOR_BYTES // dtype.itemsize)


def _in_form(builder: Builder, name: str, view: View, dtype: DType, form: Form) -> View:
    if not form.is_copied:
        return view
    builder.note("a matrix is copied to a type and alignment that TMA can read")
    rows, k = view.shape[-2:]
    shape = (rows, _pitch(k, dtype)) if form.is_k_major else (_pitch(rows, dtype), k)
    duplicate = aligned_copy(builder, name, view, dtype, shape, column_major=not form.is_k_major)
    return duplicate._replace(shape=view.shape)


def with_addressable_matrices(builder: Builder, problem: Problem, *, reads_b: bool) -> Problem:
    """Copy each matrix that TMA cannot read in place, and return the problem on the copies."""
    a_form, b_form = forms_of(builder.options, problem)
    b_form = b_form._replace(is_copied=b_form.is_copied and reads_b)
    b = _in_form(builder, "the weight", problem.b, _type_of(problem.b, problem), b_form)
    if a_form.is_copied:
        builder.require_room()  # if `a` is cut into pieces, each must be worth a launch
    a = _in_form(builder, "x", problem.a, _type_of(problem.a, problem), a_form)
    return problem.with_views(a=a, b=b)


def tma_outputs(problem: Problem) -> list[View]:
    """Return `out` and the saved pre-activation (two halves, if gated), for TMA to store.

    The list is empty unless TMA can store all of them.
    """
    if problem.epilogue.reduction:
        return []
    views = [problem.out]
    if z := problem.epilogue.array("saved_z"):
        width = static(problem.out.shape[-1])
        views += (
            z.sliced(-1, start, start + width) for start in range(0, static(problem.n), width)
        )
    has_whole_vectors = all_aligned(views, VECTOR_BYTES // problem.out.dtype.itemsize)
    return views if has_whole_vectors and all(map(suits_tma, views)) else []


def addends(problem: Problem) -> tuple[dict[str, View], dict[str, View]]:
    """Return the epilogue's inputs that vary along N: the row vectors, and the full matrices."""
    arrays = problem.epilogue.arrays()
    inputs = [(name, v) for name, v in arrays if not role_of(name).is_output and v.strides[-1] != 0]
    return (
        {name: view for name, view in inputs if view.strides[-2] == 0},
        {name: view for name, view in inputs if view.strides[-2] != 0},
    )
