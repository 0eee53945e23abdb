"""Converting a planned `Gemm` to cuBLASLt's descriptors."""

from functools import cache
from typing import Any, NamedTuple

from fuselt import _dtypes, lt
from fuselt._backends.cublas.gemm import Gemm
from fuselt._problem.sizes import upper

DATA_TYPES = {
    _dtypes.FLOAT16: lt.DataType.R_16F,
    _dtypes.BFLOAT16: lt.DataType.R_16BF,
    _dtypes.FLOAT32: lt.DataType.R_32F,
    _dtypes.FLOAT64: lt.DataType.R_64F,
    _dtypes.COMPLEX64: lt.DataType.C_32F,
    _dtypes.COMPLEX128: lt.DataType.C_64F,
    _dtypes.INT8: lt.DataType.R_8I,
    _dtypes.INT32: lt.DataType.R_32I,
    _dtypes.E4M3: lt.DataType.R_8F_E4M3,
    _dtypes.E5M2: lt.DataType.R_8F_E5M2,
}

# A placeholder for the bias and scale pointers, whose alignment cuBLASLt's heuristic reads. The
# real pointers are always aligned to at least this many bytes.
_ALIGNED_ADDRESS = 16

_EMULATED_TYPES = (
    lt.ComputeType.COMPUTE_32F_EMULATED_16BFX9,
    lt.ComputeType.COMPUTE_64F_EMULATED_FIXEDPOINT,
)


class Descriptors(NamedTuple):
    """The arguments that describe a matmul, in the order in which `lt.Handle` takes them."""

    operation: lt.MatmulDescriptor
    a: lt.MatrixLayout
    b: lt.MatrixLayout
    c: lt.MatrixLayout
    d: lt.MatrixLayout


@cache
def _emulation_descriptor() -> lt.EmulationDescriptor | None:
    """Return the settings that all emulated GEMMs share, or None if cuBLAS is too old for any.

    The strategy is named so that CUBLAS_EMULATION_STRATEGY cannot make it eager. The defaults keep
    infinities and NaN, and as many bits as float64's accuracy needs.
    """
    if lt.version() < (13, 1):
        return None
    return lt.EmulationDescriptor(strategy=lt.EmulationStrategy.PERFORMANT)


def descriptors_for(gemm: Gemm) -> Descriptors:
    """Return new descriptors, with placeholder pointers and dynamic sizes at their upper bounds."""
    attributes: dict[str, Any] = {
        "transa": int(gemm.transa),
        "transb": int(gemm.transb),
        "epilogue": gemm.epilogue,
        "sm_count_target": gemm.sm_count_target,
        "fast_accum": gemm.fast_accumulation,
    }
    if gemm.epilogue & lt.Epilogue.BIAS:
        attributes["bias_pointer"] = _ALIGNED_ADDRESS
    if gemm.scaling is not None:
        attributes["a_scale_pointer"] = attributes["b_scale_pointer"] = _ALIGNED_ADDRESS
    if gemm.scaling == lt.MatrixScale.OUTER_VEC_32F:
        attributes["a_scale_mode"] = attributes["b_scale_mode"] = gemm.scaling
    elif gemm.scaling == lt.MatrixScale.BLK128x128_32F:
        attributes["a_scale_mode"] = gemm.scaling
        attributes["b_scale_mode"] = lt.MatrixScale.VEC128_32F
    if gemm.compute_type in _EMULATED_TYPES:
        attributes["emulation_descriptor"] = _emulation_descriptor()
    layouts = []
    for matrix in (gemm.a, gemm.b, gemm.c, gemm.d):
        rows, columns, ld, batch_stride = map(upper, matrix.sizes)
        layout = lt.MatrixLayout(DATA_TYPES[matrix.dtype], rows, columns, ld)
        if gemm.batches != 1:
            layout.batch_count = upper(gemm.batches)
            layout.strided_batch_offset = batch_stride
        layouts.append(layout)
    operation = lt.MatmulDescriptor(gemm.compute_type, DATA_TYPES[gemm.scale_type], **attributes)
    return Descriptors(operation, *layouts)


def preference_for(gemm: Gemm) -> lt.MatmulPreference:
    """Return the limits for the heuristic: workspace, split-K reduction schemes and alignments."""
    return lt.MatmulPreference(
        max_workspace_bytes=gemm.workspace_limit,
        reduction_scheme_mask=gemm.reduction_mask,
        min_alignment_a_bytes=gemm.a.alignment,
        min_alignment_b_bytes=gemm.b.alignment,
        min_alignment_c_bytes=gemm.c.alignment,
        min_alignment_d_bytes=gemm.d.alignment,
    )
