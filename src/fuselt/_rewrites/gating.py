"""Running a gated activation in an elementwise kernel, for a GEMM that cannot fuse it."""

from collections.abc import Callable

from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._plan.builder import Builder
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import round_up, static
from fuselt._problem.views import VECTOR_BYTES
from fuselt._rewrites.unfusing import epilogue_in_a_pass


def gate_in_a_pass(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan` on a GEMM that writes to scratch, then add a kernel that applies the gate.

    The GEMM's output is twice as wide as the final result. It is the pre-activation `z` if that may
    be rounded to the output dtype, and otherwise the unrounded accumulators.
    """
    if not problem.may_round_z:
        epilogue_in_a_pass(builder, problem, plan, spare_copies=2)
        return
    n = static(problem.n)
    padded = round_up(n, VECTOR_BYTES)
    z = builder.scratch((*problem.product_shape[:-1], padded), problem.out.dtype)
    builder.require_room(2 * z.max_bytes)
    z = z._replace(shape=problem.product_shape, padding=(0, padded - n))
    plan(problem.with_epilogue(problem.epilogue.up_to_z(z)))
    apply_epilogue(builder, problem.epilogue.from_z(), z, problem.accumulator)
