"""The known defects of cuBLAS and cuBLASLt: when each strikes, where, and how we know."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fuselt import lt
from fuselt._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from fuselt._planning.plan import Gemm, Target, splits_sum

Version: TypeAlias = tuple[int, ...]
Span: TypeAlias = tuple[Version, Version]  # from the first, up to but not including the second
ANY: Span = ((0,), (1000,))

INT32_LIMIT = 2**31
MOST_SPLITS = 256  # more than any GPU has multiprocessors
_HOPPER_ALGORITHM = 66
_STAGE_BYTES = 128  # of the summed axis, in one stage of algorithm 66's pipeline

# What benchmarks/sweep_epilogues.py found faithful, by compute capability and library version.
_FAITHFUL_EPILOGUES = {
    ((9, 0), (13, 1)): frozenset({11, 12, 13, 14, 16, 41, 42, 43, 55, 56, 63, 66}),
}
_SWEPT_TYPES = (FLOAT16, BFLOAT16, FLOAT32)
_SPLIT_ADDS_BIAS_FIRST = frozenset({11, 12, 14, 41, 42, _HOPPER_ALGORITHM})


@dataclass(frozen=True)
class Defect:
    """One defect.

    `strikes` says whether it spoils a `Gemm` under an algorithm, and `escape` what the choice of
    algorithms does then. Defects without a `strikes` are avoided by the shape of the plan.
    """

    name: str
    description: str
    source: str
    versions: tuple[Span, ...] = (ANY,)
    capabilities: Span = ANY
    strikes: Callable[[Target, Gemm, lt.Algorithm], bool] | None = None
    escape: Literal["another algorithm", "a smaller epilogue"] = "another algorithm"

    def affects(self, target: Target) -> bool:
        """Say whether this GPU and library have the defect, or are not known to be free of it."""
        first, stop = self.capabilities
        return first <= target.capability < stop and any(
            first <= target.cublas_version < stop for first, stop in self.versions
        )

    def __str__(self) -> str:
        return f"avoids the library defect '{self.name}': {self.description}"


def split_drops_tail(depth: int, itemsize: int, splits: int) -> bool:
    """Say whether algorithm 66 would leave out the last terms of a sum split so many ways."""
    stage = _STAGE_BYTES // itemsize
    return depth % splits != 0 and depth >= splits and depth // splits % stage == 0


def _drops_tail(_: Target, gemm: Gemm, algorithm: lt.Algorithm) -> bool:
    return algorithm.id == _HOPPER_ALGORITHM and split_drops_tail(
        gemm.depth, gemm.a.dtype.itemsize, max(1, abs(algorithm.split_k))
    )


def _has_wide_stride(_: Target, gemm: Gemm, __: lt.Algorithm) -> bool:
    return any(m.ld * m.dtype.itemsize >= INT32_LIMIT for m in (gemm.a, gemm.b, gemm.c, gemm.d))


def _is_faithful(target: Target, gemm: Gemm, algorithm: lt.Algorithm) -> bool:
    faithful = _FAITHFUL_EPILOGUES.get((target.capability, target.cublas_version[:2]), frozenset())
    return algorithm.id in faithful and gemm.a.dtype in _SWEPT_TYPES


def _may_lose_nan(target: Target, gemm: Gemm, algorithm: lt.Algorithm) -> bool:
    return bool(gemm.epilogue & lt.Epilogue.RELU) and not _is_faithful(target, gemm, algorithm)


def _adds_bias_late(target: Target, gemm: Gemm, algorithm: lt.Algorithm) -> bool:
    if not (gemm.epilogue & lt.Epilogue.BIAS and gemm.d.dtype != gemm.scale_type):
        return False
    if algorithm.reduction_scheme in (lt.ReductionScheme.INPLACE, lt.ReductionScheme.OUTPUT_TYPE):
        return False  # the options have allowed narrow partial sums
    if splits_sum(algorithm) and algorithm.id not in _SPLIT_ADDS_BIAS_FIRST:
        return True
    if gemm.epilogue & lt.Epilogue.GELU and algorithm.id != _HOPPER_ALGORITHM:
        return True
    return gemm.adds_c and not _is_faithful(target, gemm, algorithm)


def _sums_in_output_type(_: Target, gemm: Gemm, algorithm: lt.Algorithm) -> bool:
    if not gemm.reduction_mask:
        return splits_sum(algorithm)
    return bool(int(algorithm.reduction_scheme) & ~int(gemm.reduction_mask))


def _has_coarse_gelu(_: Target, gemm: Gemm, __: lt.Algorithm) -> bool:
    return bool(gemm.epilogue & lt.Epilogue.GELU) and gemm.d.dtype == FLOAT64


_RELEASE_NOTES = "NVIDIA's release notes"
_MEASURED = "measured on Hopper with cuBLAS 13.1"

SPLIT_K_TAIL = Defect(
    "split-k-tail",
    "algorithm 66 with split-K drops the end of K, under plain gemm too",
    f"{_RELEASE_NOTES}; {_MEASURED}",
    versions=(((12, 6, 3), (13, 8)),),
    capabilities=((9, 0), (12, 0)),
    strikes=_drops_tail,
)
WIDE_STRIDE = Defect(
    "wide-stride",
    "a leading dimension of 2**31 bytes or more makes kernels fault",
    f"{_RELEASE_NOTES}; {_MEASURED}",
    strikes=_has_wide_stride,
)
WIDE_OPERAND = Defect(
    "wide-operand",
    "an offered algorithm can fail on an operand that spans 2**31 elements",
    "a public report against cuBLAS 13.6",
)
UNALIGNED_BIAS = Defect(
    "unaligned-bias",
    "a bias aligned to under 16 bytes can fault",
    "a public report on compute capability 7.5",
)
QUERY_IN_CAPTURE = Defect(
    "query-in-capture",
    "asking for an algorithm during a stream capture spoils the capture",
    _RELEASE_NOTES,
    versions=(((13, 5, 1), (13, 6, 1)),),
)
GEMM_ROUNDS_EARLY = Defect(
    "gemm-rounds-early",
    "plain gemm can round a half-precision product before it adds C, whatever its math mode",
    _MEASURED,
)
ROUNDS_BEFORE_ADDING = Defect(
    "rounds-before-adding",
    "when C is D, a half-precision product is rounded before it is added",
    _MEASURED,
)
BROADCAST_C = Defect(
    "broadcast-c",
    "C with a leading dimension of 0 gives wrong results",
    _RELEASE_NOTES,
    versions=(((0,), (13, 3)),),
)

DEFECTS = (
    SPLIT_K_TAIL,
    WIDE_STRIDE,
    Defect(
        "narrow-partial-sums",
        "some split-K schemes hold partial sums in the output type, where they overflow",
        _MEASURED,
        strikes=_sums_in_output_type,
    ),
    Defect(
        "relu-loses-nan",
        "the ReLU epilogue turns NaN into 0, except in algorithms known to keep it",
        _MEASURED,
        strikes=_may_lose_nan,
        escape="a smaller epilogue",
    ),
    Defect(
        "late-bias",
        "with split-K, C or GELU, many algorithms round the sum before they add the bias",
        _MEASURED,
        strikes=_adds_bias_late,
        escape="a smaller epilogue",
    ),
    Defect(
        "coarse-gelu",
        "the float64 GELU epilogue is good to 2e-10 only",
        _MEASURED,
        strikes=_has_coarse_gelu,
        escape="a smaller epilogue",
    ),
    WIDE_OPERAND,
    UNALIGNED_BIAS,
    QUERY_IN_CAPTURE,
    GEMM_ROUNDS_EARLY,
    ROUNDS_BEFORE_ADDING,
    BROADCAST_C,
)


def striking(target: Target, gemm: Gemm, algorithm: lt.Algorithm) -> list[Defect]:
    """Return the defects that would spoil `gemm` under `algorithm`."""
    return [
        defect
        for defect in DEFECTS
        if defect.strikes and defect.strikes(target, gemm, algorithm) and defect.affects(target)
    ]
