"""What the precision options mean for one GEMM."""

from fuselt import lt
from fuselt._dtypes import COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from fuselt._options import Options
from fuselt._problem.problem import Problem

INVARIANT_ROWS = 512  # under batch_invariant, every M runs the plan that is chosen for this M

_COMPUTE_TYPES = {
    FLOAT16: lt.ComputeType.COMPUTE_16F,
    FLOAT32: lt.ComputeType.COMPUTE_32F,
    COMPLEX64: lt.ComputeType.COMPUTE_32F,
    FLOAT64: lt.ComputeType.COMPUTE_64F,
    COMPLEX128: lt.ComputeType.COMPUTE_64F,
    INT32: lt.ComputeType.COMPUTE_32I,
}


def full_compute_type(accumulator: DType) -> lt.ComputeType:
    """Return the compute type that accumulates in `accumulator` and does not round the inputs."""
    return _COMPUTE_TYPES[accumulator]


def sum_type(options: Options, problem: Problem) -> DType:
    """Return the accumulator type that the options ask for."""
    all_float16 = {problem.dtype, problem.a.dtype, problem.b.dtype, problem.out.dtype} == {FLOAT16}
    may_overflow = problem.epilogue.exceeds_float16 or problem.epilogue.is_scaled
    is_allowed = options.allow_fp16_accumulation and all_float16 and not may_overflow
    return FLOAT16 if is_allowed else problem.accumulator


def uses_tf32(options: Options, problem: Problem) -> bool:
    """Return True if the matrices may be rounded to TF32."""
    return options.fp32_precision == "tf32" and problem.dtype in (FLOAT32, COMPLEX64)


def compute_type(options: Options, problem: Problem) -> lt.ComputeType:
    """Return the compute type that the options ask for."""
    if uses_tf32(options, problem):
        return lt.ComputeType.COMPUTE_32F_FAST_TF32
    return full_compute_type(sum_type(options, problem))


def may_split(options: Options) -> bool:
    """Return True if the options allow split-K."""
    return options.allow_split_k and not options.batch_invariant
