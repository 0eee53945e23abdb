"""The known defects of cuBLAS and cuBLASLt, with the versions and GPUs that each affects.

"Plain gemm" means cuBLAS's `cublasGemmEx`, which does not reveal which algorithm it runs. An
`algorithm` of None stands for plain gemm throughout this module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from fuselt import lt
from fuselt._backends.cublas.gemm import Gemm, uses_split_k
from fuselt._dtypes import COMPLEX128, FLOAT8S, FLOAT64, HALVES, INT8
from fuselt._plan.builder import Builder
from fuselt._plan.target import Target
from fuselt._problem.sizes import Dynamic, upper

Version: TypeAlias = tuple[int, ...]
Span: TypeAlias = tuple[Version, Version]  # a half-open range, [first, stop)
ANY: Span = ((0,), (1000,))

INT32_LIMIT = 2**31
MOST_INT8_ROWS = 65536
_MOST_SPLITS = 256  # an upper bound on the split-K count: more than any GPU has SMs
_TMA_ALGORITHM = 66  # the algorithm ID of cuBLASLt's TMA kernels for Hopper and Blackwell
_STAGE_BYTES = 128  # bytes of K per pipeline stage of algorithm 66, if `_STAGE_K` has no entry
# Elements of K per pipeline stage, by CUBLASLT_ALGO_CONFIG_STAGES_ID.
_STAGE_K = {32: 8, 33: 16, 34: 32, 35: 64, 36: 128, 37: 256, 38: 768}
_SMALL_CLUSTERS = (2, 3, 5)  # the CLUSTER_SHAPE_ID values for clusters of one or two blocks
_DGX_SPARK = (12, 1)  # its compute capability
_MOST_GEMV_ELEMENTS = 3_145_680


@dataclass(frozen=True)
class Defect:
    """One known bug in cuBLAS or cuBLASLt.

    `spoils(target, gemm, algorithm)` returns True if running `gemm` with that algorithm would hit
    the bug. A defect with no `spoils` function is handled in another way: the planner avoids it
    when it builds the steps, a test run on the GPU detects it (see trials.py), or the launch
    returns an error and the call falls back to another backend. For a defect with no known trigger,
    the user only gets a warning.
    """

    name: str
    description: str
    source: str
    versions: tuple[Span, ...] = (ANY,)
    capabilities: tuple[Span, ...] = (ANY,)
    spoils: Callable[[Target, Gemm, lt.Algorithm | None], bool] | None = None
    needs_upgrade: bool = False  # no fast plan reliably avoids the defect, so warn the user once

    def affects(self, target: Target) -> bool:
        """Return True if the target's GPU and cuBLAS version have the defect, or may have it."""
        return any(first <= target.capability < stop for first, stop in self.capabilities) and any(
            first <= target.cublas_version < stop for first, stop in self.versions
        )

    def record(self, builder: Builder) -> None:
        """Add this defect to the plan's explanation, and to its warnings if `needs_upgrade`."""
        builder.note(str(self))
        if self.needs_upgrade:
            builder.warnings.add(self._warning(builder.target))

    def _warning(self, target: Target) -> str:
        """Return the warning for an affected target, with the nearest version that is fixed."""
        version = target.cublas_version
        fixed = min(stop for _, stop in self.versions if stop > version)
        remedy = f"install cuBLAS {_dotted(fixed)} or a later release that has the fix"
        if self.spoils:
            remedy = f"fuselt takes a slower route around it. To restore the speed, {remedy}"
        if fixed[0] > version[0]:
            remedy += f", which needs CUDA {fixed[0]}"
        return (
            f"cuBLAS {_dotted(version)} has the defect '{self.name}' on {target.name}: "
            f"{self.description}; {remedy}"
        )

    def __str__(self) -> str:
        verb = "is exposed to" if self.needs_upgrade and not self.spoils else "avoids"
        return f"{verb} the cuBLAS defect '{self.name}': {self.description}"


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _may_be_tma(gemm: Gemm, algorithm: lt.Algorithm | None) -> bool:
    """Return True if the call may run algorithm 66.

    Plain gemm hides its choice, so assume algorithm 66 for all 8-bit, 16-bit and TF32 products.
    """
    if algorithm is not None:
        return algorithm.id == _TMA_ALGORITHM
    return gemm.a.dtype.itemsize <= 2 or gemm.compute_type == lt.ComputeType.COMPUTE_32F_FAST_TF32


def split_drops_tail(k: int, stage: int, splits: int) -> bool:
    """Return True if algorithm 66 with split-K would drop the last `k % splits` elements of K.

    `stage` is the number of elements of K in one pipeline stage.
    """
    return k % splits != 0 and k >= splits and k // splits % stage == 0


def _stage_and_splits(gemm: Gemm, algorithm: lt.Algorithm) -> tuple[int, int]:
    stage = _STAGE_K.get(algorithm.stages_id, _STAGE_BYTES // gemm.a.dtype.itemsize)
    return stage, max(1, abs(algorithm.split_k))


def _drops_tail(_: Target, gemm: Gemm, algorithm: lt.Algorithm | None) -> bool:
    if not _may_be_tma(gemm, algorithm):
        return False
    if algorithm is not None:  # `spoils_some_k` covers the smaller values of a dynamic K
        return split_drops_tail(upper(gemm.k), *_stage_and_splits(gemm, algorithm))
    stage = _STAGE_BYTES // gemm.a.dtype.itemsize
    counts = range(2, _MOST_SPLITS + 1) if gemm.workspace_limit else ()
    return any(isinstance(gemm.k, Dynamic) or split_drops_tail(gemm.k, stage, n) for n in counts)


def _has_wide_stride(_: Target, gemm: Gemm, __: lt.Algorithm | None) -> bool:
    matrices = (gemm.a, gemm.b, gemm.c, gemm.d)
    return any(upper(each.ld) * each.dtype.itemsize >= INT32_LIMIT for each in matrices)


def _sums_in_output_type(_: Target, gemm: Gemm, algorithm: lt.Algorithm | None) -> bool:
    if algorithm is None:
        return False  # plain gemm is called with DISALLOW_REDUCED_PRECISION_REDUCTION
    if not gemm.reduction_mask:
        return uses_split_k(algorithm)
    return bool(int(algorithm.reduction_scheme) & ~int(gemm.reduction_mask))


def _has_coarse_gelu(_: Target, gemm: Gemm, __: lt.Algorithm | None) -> bool:
    return bool(gemm.epilogue & lt.Epilogue.GELU) and gemm.d.dtype == FLOAT64


def _has_large_clusters(target: Target, gemm: Gemm, algorithm: lt.Algorithm | None) -> bool:
    if algorithm is None or not target.is_mps_share:
        return False  # under MPS, the gemm backend declines any problem that could hit this defect
    return algorithm.id == _TMA_ALGORITHM and algorithm.cluster_shape_id not in _SMALL_CLUSTERS


def _may_fault_on_small_gpus(target: Target, gemm: Gemm, _: lt.Algorithm | None) -> bool:
    # NVIDIA's notes name only GeForce cards. An L4 or an RTX PRO 6000 has the same chips and runs
    # the same kernels, so this does not check the card's name.
    return gemm.a.dtype in FLOAT8S or (gemm.a.dtype in HALVES and target.capability == _DGX_SPARK)


def _is_long_gemv(_: Target, gemm: Gemm, __: lt.Algorithm | None) -> bool:
    short, long = sorted(map(upper, (gemm.m, gemm.n)))
    return short == 1 and long > _MOST_GEMV_ELEMENTS and gemm.addend is not None


def _is_fixed_point(_: Target, gemm: Gemm, __: lt.Algorithm | None) -> bool:
    return gemm.compute_type == lt.ComputeType.COMPUTE_64F_EMULATED_FIXEDPOINT


def _overflows_emulated_index(target: Target, gemm: Gemm, algorithm: lt.Algorithm | None) -> bool:
    m, n = upper(gemm.m), upper(gemm.n)
    is_exposed = _is_fixed_point(target, gemm, algorithm) and gemm.a.dtype == COMPLEX128
    return is_exposed and 2 * m * n + m >= 2**32


_RELEASE_NOTES = "NVIDIA's release notes"
_MEASURED = "measured on Hopper with cuBLAS 13.1"

SPLIT_K_TAIL = Defect(
    "split-k-tail",
    "algorithm 66 with split-K drops the end of K, under plain gemm too",
    f"{_RELEASE_NOTES}; {_MEASURED}",
    versions=(((12, 6, 3), (13, 8)),),
    capabilities=(((9, 0), (12, 0)),),
    spoils=_drops_tail,
)
WIDE_STRIDE = Defect(
    "wide-stride",
    "a leading dimension of 2**31 bytes or more makes kernels fault",
    f"{_RELEASE_NOTES}; {_MEASURED}",
    spoils=_has_wide_stride,
)
RELU_LOSES_NAN = Defect(
    "relu-loses-nan", "in some configurations the ReLU epilogue turns NaN into 0", _MEASURED
)
LATE_BIAS = Defect(
    "late-bias", "some configurations round the sum before they add the bias or C", _MEASURED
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
    "asking for an algorithm while a blocking stream is capturing spoils the capture",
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
SHARED_BATCH = Defect(
    "shared-batch",
    "a small input whose batch stride is 0, or overlaps, is read out of bounds",
    f"{_RELEASE_NOTES}, 6040940",
    versions=(((13, 1), (13, 6, 1)),),
    capabilities=(((12, 0), (12, 2)),),
)
INT8_REFUSED = Defect(
    "int8-refused",
    "an int8 product of over 65,536 rows, or in batches, may be refused",
    f"{_RELEASE_NOTES}, 5541380",
    versions=(((13, 0, 2), (13, 2)),),
)
EARLY_SCALES = Defect(
    "early-scales",
    "scalars in device memory may be read before the kernel ahead has finished",
    f"{_RELEASE_NOTES}, CUB-10409",
    versions=(((13, 1), (13, 6, 1)),),
    capabilities=(((10, 0), (11, 0)), ((12, 0), (13, 0))),
)
MPS_CLUSTERS = Defect(
    "mps-clusters",
    "on a share of a GPU under MPS, algorithm 66 in clusters of four or more blocks leaves "
    "part of the result unwritten, under plain gemm too",
    "a public report that quotes NVIDIA's release notes, 6862950",
    capabilities=(((9, 0), (10, 0)),),
    spoils=_has_large_clusters,
)
UNEXPLAINED_FAULTS = Defect(
    "unexplained-faults",
    "illegal accesses are reported on GeForce RTX 50 cards, with no known trigger",
    "a public report, conda-forge/pytorch-cpu-feedstock#521",
    versions=(((13, 5, 1), (13, 6)),),
    capabilities=(((12, 0), (12, 1)),),
    needs_upgrade=True,
)

DEFECTS = (
    SPLIT_K_TAIL,
    WIDE_STRIDE,
    Defect(
        "narrow-partial-sums",
        "some split-K schemes hold partial sums in the output type, where they overflow",
        _MEASURED,
        spoils=_sums_in_output_type,
    ),
    RELU_LOSES_NAN,
    LATE_BIAS,
    Defect(
        "coarse-gelu",
        "the float64 GELU epilogue is good to 2e-10 only",
        _MEASURED,
        spoils=_has_coarse_gelu,
    ),
    WIDE_OPERAND,
    UNALIGNED_BIAS,
    QUERY_IN_CAPTURE,
    GEMM_ROUNDS_EARLY,
    ROUNDS_BEFORE_ADDING,
    BROADCAST_C,
    SHARED_BATCH,
    INT8_REFUSED,
    EARLY_SCALES,
    MPS_CLUSTERS,
    Defect(
        "long-gemv",
        "a matrix by a vector is wrong if it adds C to over 3,145,680 results",
        f"{_RELEASE_NOTES}, CUB-10445",
        versions=(((13, 6), (13, 7)),),
        capabilities=(((12, 0), (12, 2)),),
        spoils=_is_long_gemv,
    ),
    Defect(
        "gemv-refused",
        "a matrix by a vector may be refused when it is launched",
        _RELEASE_NOTES,
        versions=(((13, 5, 1), (13, 6, 1)),),
    ),
    Defect(
        "fp8-launch",
        "an FP8 launch may fail in a process that sees two GeForce cards",
        f"{_RELEASE_NOTES}, CUB-9487",
        versions=(((0,), (13, 2)),),
        capabilities=(((12, 0), (13, 0)),),
    ),
    Defect(
        "tensor-memory",
        "algorithm 66 gives wrong results beside another kernel that uses Tensor Memory, under "
        "plain gemm too",
        f"{_RELEASE_NOTES}, 5807900",
        versions=(
            ((12, 8), (12, 8, 5)),
            ((12, 9), (12, 9, 2)),
            ((13, 0), (13, 1, 1)),
            ((13, 2), (13, 2, 2)),
        ),
        capabilities=(((10, 0), (12, 0)),),
        spoils=lambda _, gemm, algorithm: _may_be_tma(gemm, algorithm),
        needs_upgrade=True,
    ),
    Defect(
        "illegal-access",
        "FP8 on GeForce-class chips, and half types on DGX Spark, can make illegal accesses",
        f"{_RELEASE_NOTES}, 5846563",
        versions=(((0,), (13, 3)),),
        capabilities=(((8, 9), (9, 0)), ((12, 0), (13, 0))),
        spoils=_may_fault_on_small_gpus,
        needs_upgrade=True,
    ),
    Defect(
        "int8-wrong",
        "an int8 product may be wrong",
        f"{_RELEASE_NOTES}, CUB-8874",
        versions=(((0,), (13, 0, 2)),),
        spoils=lambda _, gemm, __: gemm.a.dtype == INT8,
        needs_upgrade=True,
    ),
    UNEXPLAINED_FAULTS,
    # NVIDIA's notes say "Blackwell", and name no fix. Compute capability 12.x is left out because
    # it has no Tensor Memory for another kernel to allocate.
    Defect(
        "emulation-tensor-memory",
        "emulated float64 can be wrong, or corrupt data, beside another kernel that allocates "
        "Tensor Memory",
        f"{_RELEASE_NOTES}, CUB-9633",
        capabilities=(((10, 0), (12, 0)),),
        spoils=_is_fixed_point,
    ),
    Defect(
        "emulation-overflow",
        "emulated complex128 overflows an index on a result of about 2**31 elements or more",
        f"{_RELEASE_NOTES}, 5720478",
        versions=(((13, 1), (13, 3)),),
        spoils=_overflows_emulated_index,
    ),
    # The settings in runtime/descriptors.py keep every plan away from the next two.
    Defect(
        "emulation-few-bits",
        "emulated float64 can fail to launch if it keeps 7 mantissa bits or fewer",
        f"{_RELEASE_NOTES}, 5692684",
        versions=(((13, 1), (13, 2, 1)),),
    ),
    Defect(
        "emulation-gemv",
        "under eager emulation, a conjugated complex128 matrix by a vector is wrong if the result "
        "is strided",
        f"{_RELEASE_NOTES}, 6207926",
        versions=(((13, 1), (13, 7)),),
    ),
)


def spoils_some_k(
    target: Target, gemm: Gemm, algorithm: lt.Algorithm
) -> Callable[[int], bool] | None:
    """Return a function that is true for each K at which `algorithm` drops the end of K.

    Return None if the algorithm is not exposed to that defect, `split-k-tail`. A plan serves a
    range of sizes, and `spoiling` checks only the largest. This is the only algorithm defect that
    can hit a smaller size while sparing the largest, so it must be checked for each call's actual
    K.
    """
    stage, splits = _stage_and_splits(gemm, algorithm)
    is_exposed = SPLIT_K_TAIL.affects(target) and _may_be_tma(gemm, algorithm) and splits > 1
    return partial(split_drops_tail, stage=stage, splits=splits) if is_exposed else None


def spoiling(target: Target, gemm: Gemm, algorithm: lt.Algorithm | None) -> list[Defect]:
    """Return the known defects that `gemm` would hit with `algorithm`, or with plain gemm."""
    return [
        defect
        for defect in DEFECTS
        if defect.spoils and defect.affects(target) and defect.spoils(target, gemm, algorithm)
    ]
