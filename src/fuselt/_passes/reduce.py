"""Row reductions in two steps: a partial result for each group of columns, and then a merge."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fuselt._dtypes import INT32, DType
from fuselt._jit.arguments import Extent, Matrix, epilogue_arguments
from fuselt._jit.formulas import EpilogueFormula
from fuselt._jit.kernel import Constant
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import THREADS, add_kernel, all_aligned, vector_arrays, vector_width
from fuselt._plan.steps import LaunchShape
from fuselt._plan.work import activation_instructions, elementwise_work
from fuselt._problem.epilogue import Epilogue, Reduction
from fuselt._problem.sizes import ceil_div, ceil_power, upper
from fuselt._problem.views import View

PASS_GROUP_WIDTH = 1024  # the columns per group when reduce_rows.cu computes the partial results
_PER_THREAD = 16  # a row gets one merging thread for about this many partial results


class Partials(NamedTuple):
    """The kernel argument `partials`; see reduction.cuh."""

    values: Matrix
    extras: Matrix
    width: int


class Groups(NamedTuple):
    """The scratch that holds one partial result for every `width` columns of each row."""

    reduction: Reduction
    values: View
    extras: View  # the indices for argmax and argmin, or the sums for logsumexp
    width: int

    @property
    def constants(self) -> dict[str, Constant]:
        """The compile-time constants that select the reduction in reduction.cuh."""
        reduction = self.reduction
        return {
            "IS_SUM": reduction == "sum",
            "IS_LOGSUMEXP": reduction == "logsumexp",
            "SEEKS_MAX": reduction in ("max", "argmax", "logsumexp"),
            "FINDS_INDEX": reduction.startswith("arg"),
        }

    def arguments(self, first_column: int = 0) -> dict[str, Partials]:
        """Return the arguments of a kernel that starts at `first_column`, a multiple of `width`."""
        first, views = first_column // self.width, (self.values, self.extras)
        values, extras = (Matrix.of(v.sliced(-1, first, upper(v.shape[-1]))) for v in views)
        return {"partials": Partials(values, extras, self.width)}


def _block_for(lanes: int, tasks: int) -> LaunchShape:
    return LaunchShape((ceil_div(tasks * lanes, THREADS), 1, 1), (lanes, THREADS // lanes, 1))


@contextmanager
def reduced_in_groups(builder: Builder, epilogue: Epilogue, width: int) -> Iterator[Groups]:
    """Yield scratch for the `with` body's kernels to fill, then add the kernel that merges it.

    The order of the merge depends only on the number of columns and on `width`.
    """
    reduction, out, reduced = epilogue.reduction, epilogue.out, epilogue.array("reduced")
    assert reduction is not None
    assert reduced is not None
    count = max(1, ceil_div(upper(out.shape[-1]), width))
    lanes = min(THREADS, ceil_power(ceil_div(count, _PER_THREAD)))

    def scratch(dtype: DType) -> View:
        return builder.scratch((*out.shape[:-1], count), dtype, column_major=lanes == 1)

    values = extras = scratch(out.dtype)
    if reduction not in ("sum", "max", "min"):
        extras = scratch(out.dtype if reduction == "logsumexp" else INT32)
    groups = Groups(reduction, values, extras, width)
    yield groups
    result = reduced._replace(shape=(*reduced.shape[:-1], 1))
    add_kernel(
        builder,
        Path(__file__).with_name("combine_partials.cu"),
        _block_for(lanes, result.max_elements),
        constants={"Work": out.dtype, "Result": result.dtype, "ALIGNED": False, **groups.constants},
        arguments={"extent": Extent.of(out.shape), "out": Matrix.of(result), **groups.arguments()},
        writes=[result],
        work=lambda: elementwise_work(builder.target, "merge", [values, extras]),
        summary=f"each row's {reduction}, from its groups of {width} columns",
    )


def reduce_rows(
    builder: Builder, epilogue: Epilogue, product: View, groups: Groups, first_column: int
) -> None:
    """Add the kernel that applies the epilogue to a piece of the product and fills `groups`."""
    (*rows, columns), width = epilogue.out.max_shape, vector_width(product.dtype)
    lanes = min(32, ceil_power(ceil_div(columns, 4 * width)))
    is_aligned = all_aligned(
        [*vector_arrays(epilogue), product], width * epilogue.activation.branches
    )
    add_kernel(
        builder,
        Path(__file__).with_name("reduce_rows.cu"),
        _block_for(lanes, math.prod(rows) * ceil_div(columns, groups.width)),
        constants={
            "Source": product.dtype,
            "VECTOR_WIDTH": width,
            "ALIGNED": is_aligned,
            **groups.constants,
        },
        arguments={
            "extent": Extent.of(epilogue.out.shape),
            "epilogue": epilogue_arguments(epilogue),
            "product": Matrix.of(product),
            **groups.arguments(first_column),
        },
        writes=[groups.values],
        work=lambda: elementwise_work(
            builder.target,
            "reduce",
            [product],
            product.max_elements * activation_instructions(epilogue, product.dtype),
        ),
        summary=str(epilogue),
        formula=EpilogueFormula.of(epilogue, product.dtype, epilogue.out.dtype),
    )
