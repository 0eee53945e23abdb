"""Saving values for the backward pass in an elementwise kernel, when the GEMM cannot do so."""

from collections.abc import Callable
from functools import partial

from fuselt._passes.apply_epilogue import apply_epilogue
from fuselt._plan.builder import Builder, OverBudgetError
from fuselt._problem.activations import RELU
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._rewrites.pieces import axis_of_rows, cut_in_half
from fuselt._rewrites.unfusing import epilogue_in_a_pass


def save_from_unrounded_sums(
    builder: Builder, problem: Problem, plan: Callable[[Problem], None]
) -> None:
    """Call `plan` on a GEMM without an epilogue, then run the epilogue as an elementwise kernel.

    The GEMM writes its accumulators to scratch. If they do not fit, the rows or the batch are split
    in half until they do.
    """
    try:
        with builder.scope():
            epilogue_in_a_pass(builder, problem, plan)
    except OverBudgetError:
        axis = axis_of_rows(problem)
        if problem.size_of(axis) == 1:
            raise
        builder.note("works in pieces, to bound its scratch")
        cut_in_half(builder, problem, axis, partial(save_from_unrounded_sums, builder, plan=plan))


def save_in_a_pass(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan` on a GEMM that writes the pre-activation `z`, then add a kernel for the rest."""
    epilogue = problem.epilogue
    signs, z = epilogue.array("saved_signs"), epilogue.array("saved_z") or problem.out
    if problem.activation is RELU and not ("residual" in epilogue or "saved_z" in epilogue):
        # Whether z <= 0 can still be read from relu(z), so the GEMM can fuse the ReLU.
        plan(problem.with_views(saved_signs=None))
        rest = Epilogue.of(saved_signs=signs)
    else:
        plan(problem.with_epilogue(epilogue.up_to_z(z)))
        rest = epilogue.from_z().with_operands(saved_signs=signs)
    # Flatten the batch if possible, since a batch of short matrices would leave threads idle.
    if signs and all(view.as_matrix() for view in (z, *dict(rest.arrays()).values())):
        rest, z = rest.mapped(lambda view: view.as_matrix() or view), z.as_matrix() or z
    apply_epilogue(builder, rest, z, problem.accumulator)
