"""Avoiding a cuBLAS defect in one type by multiplying in a wider type that holds it exactly."""

from collections.abc import Callable

from fuselt._dtypes import COMPLEX64, COMPLEX128, FLOAT8S, FLOAT16, FLOAT32, FLOAT64, HALVES, INT8
from fuselt._plan.builder import Builder
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import static, upper
from fuselt._rewrites.pieces import cut

_WIDER_TYPES = {
    **dict.fromkeys((INT8, *FLOAT8S), FLOAT16),
    **dict.fromkeys(HALVES, FLOAT32),
    FLOAT32: FLOAT64,  # these two meet a defect only as TF32
    COMPLEX64: COMPLEX128,
}
_MOST_EXACT_K = 1024  # float32 holds any sum of this many int8 products, which is at most 2**24


def run_in_wider_type(builder: Builder, problem: Problem, plan: Callable[[Problem], None]) -> None:
    """Call `plan` on the problem in the next wider type. The backend converts the matrices."""
    wider = _WIDER_TYPES[problem.dtype]
    builder.note(f"multiplies {problem.dtype} as {wider}")

    def plan_widened(piece: Problem) -> None:
        plan(piece._replace(dtype=wider))

    must_be_exact = problem.dtype == INT8 and not problem.epilogue.is_scaled
    if must_be_exact and upper(problem.k) > _MOST_EXACT_K:
        k = static(problem.k)
        cut(builder, problem, "k", [*range(0, k, _MOST_EXACT_K), k], plan_widened)
    else:
        plan_widened(problem)
