"""The `skinny` backend: single kernels for products that are mostly memory traffic."""

from collections.abc import Iterator
from typing import NamedTuple

from fuselt._backends.skinny import gemv, small_k, small_k_mma
from fuselt._dtypes import COMPLEXES, HALVES, REALS
from fuselt._plan.builder import Backend, Builder, Candidate, Context
from fuselt._plan.precision import sum_type
from fuselt._problem.problem import Problem

# Each module says whether its kernel `supports` a problem, counts its `work`, and can `emit` it.
_KERNELS = {"small_k": small_k, "gemv": gemv, "small_k_mma": small_k_mma}


def _supporting(context: Context, problem: Problem) -> list[str]:
    return [name for name, kernel in _KERNELS.items() if kernel.supports(context, problem)]


class SkinnyConfig(NamedTuple):
    """With no kernel, the first that supports the problem runs it."""

    kernel: str | None = None


class Skinny(Backend[Problem]):
    """A few rows, a few columns or a small K, with the whole epilogue."""

    name = "skinny"
    Config = SkinnyConfig
    can_be_forced = False
    can_save = True
    is_tunable = True

    def declines(self, context: Context, problem: Problem) -> str | None:
        dtype = problem.dtype
        if context.options.batch_invariant:
            return "accumulates in an order that depends on the row count"
        if not problem.a.dtype == problem.b.dtype == dtype or dtype not in REALS:
            return "takes two matrices of one real type"
        if (
            problem.out.dtype in COMPLEXES
            or sum_type(context.options, problem) != problem.accumulator
        ):
            return "cannot write complex results or accumulate in float16"
        if "saved_signs" in problem.epilogue:
            return "cannot pack the signs that ReLU's backward pass needs into bits"
        if dtype in HALVES and context.target.capability < (8, 0):
            return "needs compute capability 8.0 for half types"
        return (
            None if _supporting(context, problem) else "has no kernel for these sizes and layouts"
        )

    def candidates(self, context: Context, problem: Problem) -> Iterator[Candidate]:
        for name in _supporting(context, problem):
            yield Candidate(SkinnyConfig(name), _KERNELS[name].work(context.target, problem))

    def is_valid(self, config: SkinnyConfig) -> bool:
        return config.kernel is None or config.kernel in _KERNELS

    def emit(self, builder: Builder, problem: Problem, config: SkinnyConfig) -> None:
        names = _supporting(builder.context, problem)
        _KERNELS[config.kernel if config.kernel in names else names[0]].emit(builder, problem)
