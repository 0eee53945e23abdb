"""A complex64 product as one float32 product, with twice the N and twice the K.

The rows of `a` and of the result are read as real and imaginary parts in turn. Each element
`u + iv` of `b` becomes the block `[[u, -v], [v, u]]`. That takes the same four multiplications for
each term as complex arithmetic does, so the rounding errors are the same too.
"""

from collections.abc import Callable

from fuselt._dtypes import COMPLEX64, FLOAT32
from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._passes.copy import aligned_copy
from fuselt._passes.expand_complex import expanded
from fuselt._plan.builder import Builder
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.variables import SCRATCH
from fuselt._problem.views import View, dense_strides


def _has_real_form(operand: object) -> bool:
    return isinstance(operand, View) and operand.dtype == COMPLEX64 and operand.has_contiguous_rows


def like_real(problem: Problem) -> Problem:
    """Return a bare product of the size that `run_as_real` poses, for estimates only."""

    def matrix(rows: int, columns: int) -> View:
        shape = (*problem.a.max_shape[:-2], rows, 2 * columns)
        return View(SCRATCH, FLOAT32, shape, dense_strides(shape, FLOAT32.itemsize))

    m, n, k = problem.max_mnk
    epilogue = Epilogue.of(out=matrix(m, n))
    return Problem(matrix(m, k), matrix(2 * n, k), FLOAT32, epilogue, k_varies=problem.k_varies)


def run_as_real(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Expand `b`, and `plan` the real product."""
    builder.note("complex64 runs as one float32 product")
    a, b, epilogue = problem.a, expanded(builder, problem.b), problem.epilogue
    builder.require_room()
    if not _has_real_form(a):
        a = aligned_copy(builder, "x", a, COMPLEX64, (problem.m, problem.k), column_major=False)
    real = Problem(a.as_real(), b, FLOAT32, epilogue, k_varies=problem.k_varies)
    if all(map(_has_real_form, epilogue.operands.values())):
        plan(real.with_epilogue(epilogue.mapped(View.as_real)))
        return
    # A complex alpha or beta mixes the real and imaginary parts, which a real epilogue cannot do.
    sums = builder.scratch(problem.product_shape, COMPLEX64)
    plan(real.with_epilogue(Epilogue.of(out=sums.as_real())))
    apply_epilogue(builder, epilogue, sums, COMPLEX64)
