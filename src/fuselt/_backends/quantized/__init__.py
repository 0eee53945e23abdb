"""Single kernels for a quantised layer, which read the weight's codes and never store its values.

`explain` shows them under the name `skinny`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fuselt._backends.quantized import gemv, wgmma
from fuselt._backends.quantized.tile import MOST_BYTES, is_compact
from fuselt._dtypes import FLOAT64, UINT8
from fuselt._passes.copy import aligned_copy
from fuselt._passes.dequantize import in_stored_order
from fuselt._plan.builder import SCRATCH_FLOOR, Backend, Builder, Candidate, Context
from fuselt._plan.chooser import NoRouteError, ranked
from fuselt._plan.kernels import MAX_GRID
from fuselt._problem.quantized import Coded, QuantizedProblem
from fuselt._problem.sizes import round_up, static
from fuselt._problem.views import VECTOR_BYTES, View

# Each module lists its `tilings_for` a problem, counts the `work` of one, and can `emit` it.
_KERNELS: dict[str, Any] = {"wgmma": wgmma, "gemv": gemv}
# These kernels cannot leave SMs free, so under `sm_carveout` they take only calls that end soon.
_MOST_ROWS_WITH_CARVEOUT = 128


class QuantizedConfig(NamedTuple):
    """A kernel, and the name of one of its tilings. Otherwise the estimates choose both."""

    kernel: str | None = None
    tiling: str | None = None


def _is_aligned(codes: View) -> bool:
    is_whole = (static(codes.shape[-1]) + codes.padding[1]) % VECTOR_BYTES == 0
    return codes.strides[-1] == 1 and codes.alignment() == VECTOR_BYTES and is_whole


def _with_aligned_codes(builder: Builder, problem: QuantizedProblem) -> QuantizedProblem:
    """Copy the weight's codes if their rows are not whole 16-byte vectors."""
    codes = problem.weight.data
    if _is_aligned(codes):
        return problem
    rows, length = map(static, codes.shape)
    shape, as_bytes = (rows, round_up(length, VECTOR_BYTES)), codes._replace(dtype=UINT8)
    copied = aligned_copy(builder, "the weight", as_bytes, UINT8, shape, column_major=False)
    padding = (0, shape[1] - length)
    return problem.with_views(
        b=copied._replace(dtype=codes.dtype, shape=codes.shape, padding=padding)
    )


def _prepared(builder: Builder, problem: QuantizedProblem, kernel: str) -> QuantizedProblem:
    """Add the copies that a kernel needs, and return the problem that it gets."""
    problem = _with_aligned_codes(builder, problem)
    x, order = problem.x, problem.weight.order
    if order is None or _KERNELS[kernel].GATHERS_X or problem.multiplied_x:
        return problem
    assert not isinstance(x, Coded)
    weight = problem.weight._replace(order=None)
    return problem._replace(x=in_stored_order(builder, x, order), weight=weight)


def _as_prepared(context: Context, problem: QuantizedProblem, kernel: str) -> QuantizedProblem:
    """Return what `_prepared` would, without adding to any plan."""
    return _prepared(Builder(context, is_dry=True), problem, kernel)


class QuantizedKernels(Backend[QuantizedProblem]):
    """quantized_wgmma.cu on Hopper, and quantized_gemv.cu from compute capability 8.0."""

    name, key = "skinny", "quantized"
    problem_type = QuantizedProblem
    Config = QuantizedConfig
    can_be_forced = False
    is_tunable = True

    def declines(self, context: Context, problem: QuantizedProblem) -> str | None:
        weight, (m, n, k) = problem.weight, problem.max_mnk
        if context.target.capability < (8, 0):
            return "needs compute capability 8.0"
        if context.options.batch_invariant:
            return "sums in an order that depends on the row count"
        if FLOAT64 in (problem.dtype, problem.epilogue.out.dtype):
            return "has no float64"
        if context.options.sm_carveout and m > _MOST_ROWS_WITH_CARVEOUT:
            return "cannot leave SMs free"
        others = filter(None, (weight.scale, weight.zero_point, weight.order))
        if not all(map(is_compact, others)) or n > 16 * MAX_GRID or k >= MOST_BYTES:
            return "takes no weights this large"
        may_copy = weight.data.max_bytes <= SCRATCH_FLOOR // 2 and not context.saves_memory
        return None if may_copy or _is_aligned(weight.data) else "has no room to align the weight"

    def candidates(self, context: Context, problem: QuantizedProblem) -> Iterator[Candidate]:
        for name, kernel in _KERNELS.items():
            prepared = _as_prepared(context, problem, name)
            tilings = [*kernel.tilings_for(context, prepared)]
            for tiling in tilings:
                work = kernel.work(context.target, prepared, tiling)
                yield Candidate(QuantizedConfig(name, str(tiling)), work)
            # Where wgmma runs with no extra launch, the other kernel is not worth compiling.
            if tilings and problem.weight.order is None:
                return

    def is_valid(self, config: QuantizedConfig) -> bool:
        return config.kernel is None or config.kernel in _KERNELS

    def emit(self, builder: Builder, problem: QuantizedProblem, config: QuantizedConfig) -> None:
        context, name = builder.context, config.kernel or "wgmma"
        tilings = _KERNELS[name].tilings_for(context, _as_prepared(context, problem, name))
        if tiling := next((each for each in tilings if str(each) == config.tiling), None):
            _KERNELS[name].emit(builder, _prepared(builder, problem, name), tiling)
        elif cheapest := ranked(builder.target, self.candidates(context, problem))[:1]:
            self.emit(builder, problem, cheapest[0][1].config)
        else:
            raise NoRouteError
