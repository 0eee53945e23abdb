"""A quantised layer as a floating-point GEMM, after dequantising the weight into scratch.

A large weight is taken in bands of its rows, which are bands of the result's columns.

Values may lie outside float16's range although the product does not. So in float16 each row is
divided by a power of two, and the epilogue multiplies that back in, which rounds nothing.
"""

from collections.abc import Callable

from fuselt._dtypes import FLOAT16, FLOAT32
from fuselt._passes.copy import copy
from fuselt._passes.dequantize import dequantize_rows, dequantized, in_stored_order
from fuselt._plan.builder import Builder
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.quantized import Coded, QuantizedProblem
from fuselt._problem.sizes import Size, ceil_div, round_up, static
from fuselt._problem.views import View

BAND_BYTES = 128 << 20
_SMALL_BAND_BYTES = 4 << 20  # when memory is short
_WIDEST_TILE = 256  # bands are multiples of this where possible, to avoid ragged tiles


def _row_factors(builder: Builder, problem: QuantizedProblem, *rows: Size) -> View | None:
    """Reserve scratch for each row's power of two, which only float16 needs."""
    return builder.dense_scratch((*rows, 1), FLOAT32) if problem.dtype == FLOAT16 else None


def _floating_x(builder: Builder, problem: QuantizedProblem) -> tuple[View, View | None]:
    """Return the values of `x`, in the weight's stored column order, and their row factors."""
    x, order, factors = problem.x, problem.weight.order, None
    if isinstance(x, Coded):
        factors = _row_factors(builder, problem, *x.shape[:-1])
        x = dequantized(builder, x, problem.dtype, factors)
    return x if order is None else in_stored_order(builder, x, order), factors


def _band_width(builder: Builder, problem: QuantizedProblem) -> int:
    """Return how many of the result's columns to take at a time."""
    columns, k = static(problem.epilogue.out.shape[-1]), static(problem.weight.shape[-1])
    budget = _SMALL_BAND_BYTES if builder.context.saves_memory else BAND_BYTES
    column_bytes = problem.epilogue.activation.branches * round_up(k, 8) * problem.dtype.itemsize
    most = max(1, budget // max(1, column_bytes))
    if columns <= most:
        return columns
    multiple = _WIDEST_TILE if most >= _WIDEST_TILE else 1
    return round_up(ceil_div(columns, ceil_div(columns, most - most % multiple)), multiple)


def _columns_of(builder: Builder, epilogue: Epilogue, start: int, stop: int) -> Epilogue:
    """Return the epilogue of a band of the result's columns."""
    columns, bias = static(epilogue.out.shape[-1]), epilogue.array("bias")
    if stop - start == columns:
        return epilogue
    band = epilogue.mapped(lambda view: view.sliced(-1, start, stop))
    if bias is None or not epilogue.activation.gated:
        return band
    # A gated band takes columns from both halves of the bias, which must be made adjacent.
    width, row = stop - start, bias.with_axes(bias.shape[-1:], bias.strides[-1:])
    both = builder.dense_scratch((2 * width,), bias.dtype)
    for branch in range(2):
        source = row.sliced(-1, branch * columns + start, branch * columns + stop)
        copy(builder, source, both.sliced(-1, branch * width, (branch + 1) * width), "the bias")
    return band.with_operands(bias=both.broadcast((*bias.shape[:-1], 2 * width)))


def multiply_dequantized(
    builder: Builder, problem: QuantizedProblem, plan: Callable[[Problem], None]
) -> None:
    """Dequantise the operands to the type of `x`, and call `plan` on each band's GEMM."""
    builder.note(f"the weight is dequantised to {problem.dtype} in scratch")
    (x, x_factors), weight = _floating_x(builder, problem), problem.weight
    columns, branches = static(problem.epilogue.out.shape[-1]), problem.epilogue.activation.branches

    def multiply_band(start: int, stop: int) -> None:
        rows = stop - start
        with builder.scope():
            values = builder.scratch((branches * rows, weight.shape[-1]), problem.dtype)
            factors = _row_factors(builder, problem, branches * rows)
            if rows == columns:
                dequantize_rows(builder, weight, 0, values, factors)
            else:
                for branch in range(branches):
                    part = (-2, branch * rows, (branch + 1) * rows)
                    views = values.sliced(*part), factors and factors.sliced(*part)
                    dequantize_rows(builder, weight, branch * columns + start, *views)
            shape = (*x.shape[:-1], branches * rows)
            epilogue = _columns_of(builder, problem.epilogue, start, stop).with_operands(
                row_scale=x_factors and x_factors.broadcast(shape),
                column_scale=factors and factors.transposed().broadcast(shape),
            )
            b = values.broadcast((*x.shape[:-2], *values.shape))
            plan(Problem(x, b, problem.dtype, epilogue))

    bounds = [*range(0, columns, _band_width(builder, problem)), columns]
    builder.for_each_range(bounds, multiply_band)
