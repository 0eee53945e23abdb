"""The C API's enumerations. The tests compare every value with NVIDIA's headers."""

from enum import IntEnum, IntFlag


class Status(IntEnum):
    """What a call returned: `cublasStatus_t`, without ``CUBLAS_STATUS_``."""

    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    MAPPING_ERROR = 11
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15
    LICENSE_ERROR = 16


class DataType(IntEnum):
    """The type of an element, real or complex: `cudaDataType_t`, without ``CUDA_``."""

    R_32F = 0
    R_64F = 1
    R_16F = 2
    R_8I = 3
    C_32F = 4
    C_64F = 5
    C_16F = 6
    C_8I = 7
    R_8U = 8
    R_32I = 10
    R_16BF = 14
    C_16BF = 15
    R_8F_E4M3 = 28
    R_8F_E5M2 = 29
    R_4F_E2M1 = 33


class ComputeType(IntEnum):
    """The multiply and accumulate precision: `cublasComputeType_t`, without ``CUBLAS_``."""

    COMPUTE_16F = 64
    COMPUTE_16F_PEDANTIC = 65
    COMPUTE_32F = 68
    COMPUTE_32F_PEDANTIC = 69
    COMPUTE_64F = 70
    COMPUTE_64F_PEDANTIC = 71
    COMPUTE_32I = 72
    COMPUTE_32I_PEDANTIC = 73
    COMPUTE_32F_FAST_16F = 74
    COMPUTE_32F_FAST_16BF = 75
    COMPUTE_32F_FAST_TF32 = 77
    COMPUTE_32F_EMULATED_16BFX9 = 78
    COMPUTE_64F_EMULATED_FIXEDPOINT = 79


class EmulationStrategy(IntEnum):
    """When to emulate: `cublasEmulationStrategy_t`, without ``CUBLAS_EMULATION_STRATEGY_``.

    PERFORMANT emulates where cuBLAS expects a gain, and EAGER wherever it can. DEFAULT follows the
    environment variable ``CUBLAS_EMULATION_STRATEGY``, and is otherwise PERFORMANT.
    """

    DEFAULT = 0
    PERFORMANT = 1
    EAGER = 2


class MantissaControl(IntEnum):
    """How fixed-point emulation decides how many bits to keep.

    This is `cudaEmulationMantissaControl_t`, without ``CUDA_EMULATION_MANTISSA_CONTROL_``. DYNAMIC
    keeps as many as the data needs for float64's accuracy. FIXED promises no such accuracy.
    """

    DYNAMIC = 0
    FIXED = 1


class SpecialValuesSupport(IntFlag):
    """A mask of the special values that emulation must get right.

    This is `cudaEmulationSpecialValuesSupport_t`, without
    ``CUDA_EMULATION_SPECIAL_VALUES_SUPPORT_``.
    """

    NONE = 0
    INFINITY = 1
    NAN = 2
    DEFAULT = 0xFFFF


class Operation(IntEnum):
    """Plain, transposed or conjugate-transposed: `cublasOperation_t`, without ``CUBLAS_OP_``."""

    N = 0
    T = 1
    C = 2


class Order(IntEnum):
    """How a matrix lies in memory: `cublasLtOrder_t`, without ``CUBLASLT_ORDER_``."""

    COL = 0
    ROW = 1
    COL32 = 2
    COL4_4R2_8C = 3
    COL32_2R_4R4 = 4


class Epilogue(IntEnum):
    """What is fused after the product: `cublasLtEpilogue_t`, without ``CUBLASLT_EPILOGUE_``.

    GELU is the tanh approximation. The AUX forms also write what DRELU and DGELU later read.
    """

    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36
    RELU_AUX = 130
    RELU_AUX_BIAS = 134
    DRELU = 136
    DRELU_BGRAD = 152
    GELU_AUX = 160
    GELU_AUX_BIAS = 164
    DGELU = 192
    DGELU_BGRAD = 208
    BGRADA = 256
    BGRADB = 512


class ReductionScheme(IntFlag):
    """How split-K reduces its partial sums, or a mask of the allowed schemes.

    This is `cublasLtReductionScheme_t`, without ``CUBLASLT_REDUCTION_SCHEME_``. INPLACE and
    OUTPUT_TYPE hold the partial sums in the output's type, where they can overflow.
    """

    NONE = 0
    INPLACE = 1
    COMPUTE_TYPE = 2
    OUTPUT_TYPE = 4
    MASK = 7


class PointerMode(IntEnum):
    """Where alpha and beta are: `cublasLtPointerMode_t`, without ``CUBLASLT_POINTER_MODE_``."""

    HOST = 0
    DEVICE = 1
    DEVICE_VECTOR = 2
    ALPHA_DEVICE_VECTOR_BETA_ZERO = 3
    ALPHA_DEVICE_VECTOR_BETA_HOST = 4


class MatrixScale(IntEnum):
    """The granularity and type of the scale factors of an FP8 or FP4 matrix.

    This is `cublasLtMatmulMatrixScale_t`, without ``CUBLASLT_MATMUL_MATRIX_SCALE_``. The last
    three need cuBLAS 12.9.
    """

    SCALAR_32F = 0
    VEC16_UE4M3 = 1
    VEC32_UE8M0 = 2
    OUTER_VEC_32F = 3
    VEC128_32F = 4
    BLK128x128_32F = 5


class MathMode(IntEnum):
    """The math mode of cuBLAS gemm: `cublasMath_t`, without ``CUBLAS_`` or ``CUBLAS_MATH_``.

    DISALLOW_REDUCED_PRECISION_REDUCTION is a flag: combine it with any other by ``|``.
    """

    DEFAULT_MATH = 0
    PEDANTIC_MATH = 2
    TF32_TENSOR_OP_MATH = 3
    FP32_EMULATED_BF16X9_MATH = 4
    FP64_EMULATED_FIXEDPOINT_MATH = 8
    DISALLOW_REDUCED_PRECISION_REDUCTION = 16
