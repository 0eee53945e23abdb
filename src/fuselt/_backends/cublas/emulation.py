"""cuBLASLt's own emulation of float32 and float64, under the option `allow_cublas_emulation`.

A GEMM is first offered to the heuristic with the emulated compute type and the performant strategy,
under which cuBLASLt puts an emulating algorithm first only if it expects a gain. In every other
case the GEMM is planned exactly as it is with the option off.
"""

from fuselt import lt
from fuselt._backends.cublas.algorithms import NoAlgorithmError, choose_algorithm
from fuselt._backends.cublas.defects import spoiling
from fuselt._backends.cublas.gemm import Gemm, GemmAxis
from fuselt._backends.cublas.runtime.library import Library
from fuselt._dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64
from fuselt._errors import CublasError
from fuselt._plan.builder import Builder, Context
from fuselt._plan.precision import may_split
from fuselt._plan.target import Target

# Fixed-point emulation keeps sliced copies of the matrices and of the result in its workspace, so
# the usual limit would rule it out. From 13.5.1, cuBLAS itself stays under this one. A step gets
# only as much as its algorithm asks for.
_MOST_WORKSPACE = 8 << 30


def choose_arithmetic(
    builder: Builder, gemm: Gemm, row_axis: GemmAxis, tuned: str | None
) -> tuple[Gemm, lt.Algorithm]:
    """Return `gemm`, or its emulated form where that is allowed and faster, with an algorithm."""
    emulated = _emulated_form(builder.context, gemm)
    if emulated is not None and _is_sound(builder, emulated):
        try:
            # The scope drops the notes and warnings about algorithms that will not run.
            with builder.scope():
                return emulated, _emulating_algorithm(builder, emulated, row_axis, tuned)
        except (NoAlgorithmError, CublasError):
            builder.note("cuBLASLt offers no faster emulation of this product")
    return gemm, choose_algorithm(builder, gemm, row_axis, tuned)


def _emulated_form(context: Context, gemm: Gemm) -> Gemm | None:
    """Return `gemm` with an emulated compute type, or None if it may not or cannot have one."""
    options = context.options
    # Fixed-point emulation splits a long K internally, and takes its number of bits from all the
    # rows. An algorithm reports neither, so the options that forbid those rule emulation out.
    if not options.allow_cublas_emulation or not may_split(options) or context.saves_memory:
        return None
    compute_type = _emulated_type(context.target, gemm)
    if compute_type is None:
        return None
    limit = _MOST_WORKSPACE if options.workspace_bytes is None else options.workspace_bytes
    return gemm._replace(compute_type=compute_type, workspace_limit=limit)


def _emulated_type(target: Target, gemm: Gemm) -> lt.ComputeType | None:
    """Return the compute type in which this cuBLAS can emulate `gemm` on this GPU, if any."""
    version, capability = target.cublas_version, target.capability
    if gemm.a.dtype in (FLOAT64, COMPLEX128) and version >= (13, 1) and capability >= (8, 0):
        return lt.ComputeType.COMPUTE_64F_EMULATED_FIXEDPOINT
    # TF32 is faster already, and the pedantic type is what keeps NVIDIA_TF32_OVERRIDE out.
    is_plain = gemm.compute_type == lt.ComputeType.COMPUTE_32F
    has_bf16x9 = version >= (12, 9) and capability in ((10, 0), (10, 3))
    if gemm.a.dtype in (FLOAT32, COMPLEX64) and is_plain and has_bf16x9:
        return lt.ComputeType.COMPUTE_32F_EMULATED_16BFX9
    return None


def _is_sound(builder: Builder, emulated: Gemm) -> bool:
    """Return False, and record why, if a defect spoils `emulated` whatever its algorithm is."""
    defects = spoiling(builder.target, emulated, None)
    for defect in defects:
        defect.record(builder)
    return not defects


def _emulating_algorithm(
    builder: Builder, emulated: Gemm, row_axis: GemmAxis, tuned: str | None
) -> lt.Algorithm:
    """Return the best algorithm for `emulated`, or raise if that one does not emulate."""
    # Look at the heuristic's first answer before choosing, since choosing may run a trial, and the
    # verdict on a native algorithm under this compute type must not change the native plan.
    offered = builder.context.gpu.state(Library).heuristics(emulated, 1)
    if offered and offered[0].floating_point_emulation_support:
        algorithm = choose_algorithm(builder, emulated, row_axis, tuned)
        if algorithm.floating_point_emulation_support:
            return algorithm
    raise NoAlgorithmError(emulated)
