"""What cuBLASLt can do, for the backends that must judge whether they would beat it."""

from fuselt._plan.kernels import all_aligned
from fuselt._problem.activations import GELU_TANH, IDENTITY, RELU
from fuselt._problem.problem import Problem


def library_has_activation(problem: Problem) -> bool:
    """Say whether it could apply the activation itself."""
    return problem.activation in (IDENTITY, RELU, GELU_TANH)


def library_has_epilogue(problem: Problem) -> bool:
    """Say whether it could leave nothing for a pass."""
    epilogue = problem.epilogue
    adds_after_activation = problem.activation is not IDENTITY and "residual" in epilogue
    return library_has_activation(problem) and not (adds_after_activation or epilogue.saves)


def library_is_at_its_best(problem: Problem) -> bool:
    """Say whether it would do it all in one launch of an aligned kernel."""
    return library_has_epilogue(problem) and all_aligned([problem.a, problem.b, problem.out], 8)
