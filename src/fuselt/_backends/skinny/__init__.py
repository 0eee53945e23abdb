"""The `skinny` backend: single kernels for products so narrow that they are only memory traffic."""

from collections.abc import Iterator
from typing import NamedTuple

from fuselt._backends.skinny import direct, gemv, small_k, small_k_mma
from fuselt._dtypes import COMPLEXES, HALVES, REALS
from fuselt._plan.builder import Backend, Builder, Context
from fuselt._plan.precision import sum_type
from fuselt._problem.problem import Problem

# Each says whether it `supports` a problem and whether it `wins` there, and can `emit` it.
_KERNELS = {"small_k": small_k, "gemv": gemv, "small_k_mma": small_k_mma, "direct": direct}


def _supporting(context: Context, problem: Problem) -> list[str]:
    is_plain = problem.dtype in REALS and problem.out.dtype in REALS
    kernels = _KERNELS if is_plain else {"direct": direct}
    return [name for name, kernel in kernels.items() if kernel.supports(context, problem)]


class Skinny(Backend):
    """A few rows, a few columns, a small K or small matrices, with the whole epilogue."""

    class Config(NamedTuple):
        """By default, the first kernel that supports the problem."""

        kernel: str | None = None

    name = "skinny"
    can_be_forced = False
    is_tunable = True

    def declines(self, context: Context, problem: Problem) -> str | None:
        dtype = problem.dtype
        if context.options.batch_invariant:
            return "sums in an order that depends on the row count"
        if not problem.a.dtype == problem.b.dtype == dtype or dtype not in (*REALS, *COMPLEXES):
            return "takes two matrices of one floating type"
        if sum_type(context.options, problem) != problem.accumulator:
            return "has no float16 sums"
        if dtype in HALVES and context.target.capability < (8, 0):
            return "needs compute capability 8.0 for half types"
        return (
            None if _supporting(context, problem) else "has no kernel for these sizes and layouts"
        )

    def propose(self, context: Context, problem: Problem) -> Config | None:
        names = _supporting(context, problem)
        return next((self.Config(n) for n in names if _KERNELS[n].wins(context, problem)), None)

    def candidates(self, context: Context, problem: Problem) -> Iterator[Config]:
        return map(self.Config, _supporting(context, problem))

    def is_valid(self, config: Config) -> bool:
        return config.kernel is None or config.kernel in _KERNELS

    def emit(self, builder: Builder, problem: Problem, config: Config) -> None:
        names = _supporting(builder.context, problem)
        builder.note("one dimension is so small that the job is memory traffic")
        _KERNELS[config.kernel if config.kernel in names else names[0]].emit(builder, problem)
