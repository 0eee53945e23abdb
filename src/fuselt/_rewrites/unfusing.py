"""Running a whole epilogue in an elementwise kernel, after a GEMM that has none."""

from collections.abc import Callable

from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._plan.builder import Builder
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem


def epilogue_in_a_pass(
    builder: Builder, problem: Problem, plan: Callable[[Problem], None], *, spare_copies: int = 0
) -> None:
    """Call `plan` on a GEMM that writes its accumulators to scratch, then apply the epilogue.

    Raise `OverBudgetError` unless `plan` is left room for `spare_copies` more arrays of that size.
    """
    sums = builder.scratch(problem.product_shape, problem.accumulator)
    builder.require_room(spare_copies * sums.max_bytes)
    plan(problem.with_epilogue(Epilogue.of(out=sums)))
    apply_epilogue(builder, problem.epilogue, sums, problem.accumulator)
