"""A thin binding to cuBLASLt's matmul and cuBLAS's gemm.

The binding mirrors the C API, so NVIDIA's manual is its reference: matrices are column-major,
enumerators lose their prefixes, and descriptor attributes are keyword arguments and properties. It
applies no policy: there is no fallback here, and no workaround for known cuBLAS defects.
"""

from fuselt.lt._blas import BlasHandle
from fuselt.lt._descriptors import (
    Algorithm,
    EmulationDescriptor,
    MatmulDescriptor,
    MatmulPreference,
    MatrixLayout,
)
from fuselt.lt._enums import (
    ComputeType,
    DataType,
    EmulationStrategy,
    Epilogue,
    MantissaControl,
    MathMode,
    MatrixScale,
    Operation,
    Order,
    PointerMode,
    ReductionScheme,
    SpecialValuesSupport,
    Status,
)
from fuselt.lt._handle import Handle
from fuselt.lt._loader import version

__all__ = [
    "Algorithm",
    "BlasHandle",
    "ComputeType",
    "DataType",
    "EmulationDescriptor",
    "EmulationStrategy",
    "Epilogue",
    "Handle",
    "MantissaControl",
    "MathMode",
    "MatmulDescriptor",
    "MatmulPreference",
    "MatrixLayout",
    "MatrixScale",
    "Operation",
    "Order",
    "PointerMode",
    "ReductionScheme",
    "SpecialValuesSupport",
    "Status",
    "version",
]
