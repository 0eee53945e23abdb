"""What the precision options mean for one product."""

from fuselt import lt
from fuselt._dtypes import BFLOAT16, COMPLEX64, COMPLEX128, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from fuselt._options import Options
from fuselt._planning.builder import Builder
from fuselt._planning.problem import Problem

_COMPUTE_TYPES = {
    FLOAT16: lt.ComputeType.COMPUTE_16F,
    FLOAT32: lt.ComputeType.COMPUTE_32F,
    COMPLEX64: lt.ComputeType.COMPUTE_32F,
    FLOAT64: lt.ComputeType.COMPUTE_64F,
    COMPLEX128: lt.ComputeType.COMPUTE_64F,
    INT32: lt.ComputeType.COMPUTE_32I,
}


def full_compute_type(accumulator: DType) -> lt.ComputeType:
    """Return the compute type that sums in `accumulator` and cuts no corner."""
    return _COMPUTE_TYPES[accumulator]


def sum_type(options: Options, problem: Problem) -> DType:
    """Return the type in which the library is asked to sum."""
    all_float16 = problem.a.dtype == problem.b.dtype == problem.out.dtype == FLOAT16
    is_allowed = options.allow_fp16_accumulation and all_float16 and not problem.has_wide_scalars
    return FLOAT16 if is_allowed else problem.accumulator


def uses_tf32(options: Options, problem: Problem) -> bool:
    """Say whether the library may round the matrices to TF32."""
    return options.fp32_precision == "tf32" and problem.dtype == FLOAT32


def compute_type(options: Options, problem: Problem) -> lt.ComputeType:
    """Return the compute type that the library is given."""
    if uses_tf32(options, problem):
        return lt.ComputeType.COMPUTE_32F_FAST_TF32
    return full_compute_type(sum_type(options, problem))


def may_split(options: Options) -> bool:
    """Say whether one sum may be shared out."""
    return options.allow_split_k and not options.batch_invariant


def reduction_mask(options: Options, problem: Problem) -> lt.ReductionScheme:
    """Return the split-K schemes that are allowed."""
    if not may_split(options):
        return lt.ReductionScheme.NONE
    if (problem.dtype == FLOAT16 and options.allow_fp16_reduced_precision_reduction) or (
        problem.dtype == BFLOAT16 and options.allow_bf16_reduced_precision_reduction
    ):
        return lt.ReductionScheme.MASK
    return lt.ReductionScheme.COMPUTE_TYPE


def workspace_limit(builder: Builder) -> int:
    """Return the most workspace that an algorithm may ask for."""
    if builder.frugal:
        return 0
    if builder.options.workspace_bytes is not None:
        return builder.options.workspace_bytes
    return (32 if builder.target.capability >= (9, 0) else 4) << 20


def sm_count_target(builder: Builder) -> int:
    """Return the multiprocessors that the library should plan for; 0 is all of them."""
    carveout = builder.options.sm_carveout
    return max(1, builder.target.multiprocessors - carveout) if carveout else 0
