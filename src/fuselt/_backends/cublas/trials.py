"""What must be tried before an epilogue is fused, and the small `Gemm` that it is tried on.

That one keeps all that selects a kernel: K, types, transposes, alignments and epilogue.
Only M, N and the batch count shrink. It is also the verdict's key, so a verdict is a function of
its key, and no result depends on which call met a configuration first.
"""

from typing import NamedTuple

from fuselt import lt
from fuselt._backends.cublas.defects import LATE_BIAS, RELU_LOSES_NAN, Defect
from fuselt._backends.cublas.gemm import Gemm, Layout
from fuselt._problem.sizes import Size, round_up, static, upper
from fuselt._problem.views import VECTOR_BYTES

# A longer side is cut to the first of these that fits: 272 is one whole tile and a ragged one.
_SIDES = (272, 64, 16)
_MOST_OPERAND_BYTES = 8 << 20
_NARROW_SCHEMES = (lt.ReductionScheme.INPLACE, lt.ReductionScheme.OUTPUT_TYPE)


class Experiment(NamedTuple):
    """One launch, in which every element has the same sum and terms, and must equal `expected`."""

    defect: Defect  # what a wrong result shows
    product: float
    bias: float
    c: float
    beta: float
    expected: float


# No half type holds the product, and the terms all but cancel it, so an early rounding shows. The
# results are large enough for ReLU and GELU to leave them as they are.
PRODUCT = -32760.0
_NAN = float("nan")


def experiments_for(gemm: Gemm, algorithm: lt.Algorithm) -> list[Experiment]:
    """Return the launches that `algorithm` must get right before it is trusted with `gemm`."""
    experiments = []
    beta = float(gemm.addend is not None)
    if gemm.epilogue & (lt.Epilogue.RELU | lt.Epilogue.GELU):
        experiments.append(Experiment(RELU_LOSES_NAN, _NAN, 0, 0, beta, _NAN))
    if gemm.d.dtype == gemm.scale_type or algorithm.reduction_scheme in _NARROW_SCHEMES:
        return experiments  # there is no rounding, or the options have allowed an early one
    if gemm.epilogue & lt.Epilogue.BIAS:
        experiments.append(Experiment(LATE_BIAS, PRODUCT, 32768, 4, beta, 8 + 4 * beta))
    if gemm.addend == "c":  # a residual may come late; a kernel may treat a beta of 1 apart
        experiments += [Experiment(LATE_BIAS, PRODUCT, 0, 32768 / b, b, 8) for b in (1, 2)]
    return experiments


def trial_gemm(gemm: Gemm) -> Gemm:
    """Return the small one that stands for `gemm`, and for all its row counts."""
    k = static(gemm.k)
    longest = max(_MOST_OPERAND_BYTES // (k * gemm.a.dtype.itemsize), _SIDES[-1])

    def cut(size: Size, *, is_contiguous: bool) -> int:
        side = next((side for side in _SIDES if side <= min(upper(size), longest)), None)
        # Along memory, the remainder decides how wide the accesses can be.
        remainder = upper(size) % 16 if is_contiguous else 0
        return upper(size) if side is None else side + remainder

    m, n = cut(gemm.m, is_contiguous=True), cut(gemm.n, is_contiguous=gemm.transb)
    batches = min(upper(gemm.batches), 2)

    def compact(layout: Layout, rows: int, columns: int) -> Layout:
        vector = VECTOR_BYTES // layout.dtype.itemsize
        ld = rows + (upper(layout.ld) - rows) % vector
        stride = round_up(ld * columns, vector) + upper(layout.batch_stride) % vector
        return Layout(layout.dtype, rows, columns, ld, stride * (batches > 1), layout.alignment)

    return gemm._replace(
        a=compact(gemm.a, *((k, m) if gemm.transa else (m, k))),
        b=compact(gemm.b, *((n, k) if gemm.transb else (k, n))),
        c=compact(gemm.c, m, n),
        d=compact(gemm.d, m, n),
        batches=batches,
        reduction_mask=lt.ReductionScheme.MASK,  # these two only steer the heuristic
        workspace_limit=0,
    )
