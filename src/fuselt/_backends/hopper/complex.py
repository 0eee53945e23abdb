"""A complex64 product as one float32 product, with twice the N and twice the K.

The rows of `a` and of the result are read as real and imaginary parts in turn. presplit.cu turns
each element `u + iv` of `b` into the block `[[u, -v], [v, u]]`. That takes the same four
multiplications for each term as complex arithmetic does, so the rounding errors are alike too.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fuselt._dtypes import COMPLEX64, FLOAT32
from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._plan.builder import Builder
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import times
from fuselt._problem.variables import ONE
from fuselt._problem.views import View


def _has_real_form(operand: object) -> bool:
    if not isinstance(operand, View):
        return operand == ONE  # the pieces of a cut K add to the running sum with this `beta`
    return operand.dtype == COMPLEX64 and operand.has_contiguous_rows


@contextmanager
def as_real(builder: Builder, problem: Problem) -> Iterator[Problem]:
    """Yield the real product for a problem whose `a` has contiguous rows, and then finish it.

    The real `b` is never stored, so its view gives only the shape.
    """
    if problem.dtype != COMPLEX64:
        yield problem
        return
    a, epilogue = problem.a.as_real(), problem.epilogue
    shape = (*problem.batch_shape, times(problem.n, 2), a.shape[-1])
    real = Problem(a, a.with_axes(shape, [0] * len(shape)), FLOAT32, epilogue)
    if all(map(_has_real_form, epilogue.operands.values())):
        yield real.with_epilogue(epilogue.mapped(View.as_real))
        return
    # A complex alpha or beta mixes the real and imaginary parts, which a real epilogue cannot do.
    sums = builder.scratch(problem.product_shape, COMPLEX64)
    yield real.with_epilogue(Epilogue.of(out=sums.as_real()))
    apply_epilogue(builder, epilogue, sums, COMPLEX64)
