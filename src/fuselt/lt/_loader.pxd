from libc.stdint cimport int64_t, uint64_t


cdef extern from "fuselt_cublas.h" nogil:
    ctypedef void* cudaStream_t
    ctypedef void* cublasHandle_t
    ctypedef void* cublasLtHandle_t
    ctypedef void* cublasLtMatmulDesc_t
    ctypedef void* cublasLtMatrixLayout_t
    ctypedef void* cublasLtMatmulPreference_t
    ctypedef void* cublasLtEmulationDesc_t

    ctypedef enum libraryPropertyType:
        MAJOR_VERSION
        MINOR_VERSION
        PATCH_LEVEL

    ctypedef enum cudaDataType_t:
        CUDA_R_32F
        CUDA_R_64F
        CUDA_R_16F
        CUDA_R_8I
        CUDA_C_32F
        CUDA_C_64F
        CUDA_R_32I
        CUDA_R_16BF
        CUDA_R_8F_E4M3
        CUDA_R_8F_E5M2

    ctypedef enum cublasStatus_t:
        CUBLAS_STATUS_SUCCESS
        CUBLAS_STATUS_NOT_INITIALIZED
        CUBLAS_STATUS_ALLOC_FAILED
        CUBLAS_STATUS_INVALID_VALUE
        CUBLAS_STATUS_ARCH_MISMATCH
        CUBLAS_STATUS_MAPPING_ERROR
        CUBLAS_STATUS_EXECUTION_FAILED
        CUBLAS_STATUS_INTERNAL_ERROR
        CUBLAS_STATUS_NOT_SUPPORTED

    ctypedef enum cublasOperation_t:
        CUBLAS_OP_N
        CUBLAS_OP_T
        CUBLAS_OP_C

    ctypedef enum cublasComputeType_t:
        CUBLAS_COMPUTE_16F
        CUBLAS_COMPUTE_16F_PEDANTIC
        CUBLAS_COMPUTE_32F
        CUBLAS_COMPUTE_64F
        CUBLAS_COMPUTE_64F_PEDANTIC
        CUBLAS_COMPUTE_32I
        CUBLAS_COMPUTE_32I_PEDANTIC

    ctypedef enum cublasMath_t:
        CUBLAS_DEFAULT_MATH

    ctypedef enum cublasGemmAlgo_t:
        CUBLAS_GEMM_DEFAULT

    ctypedef enum cublasLtPointerMode_t:
        CUBLASLT_POINTER_MODE_HOST
        CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST

    ctypedef enum cublasLtMatmulDescAttributes_t:
        CUBLASLT_MATMUL_DESC_COMPUTE_TYPE
        CUBLASLT_MATMUL_DESC_SCALE_TYPE
        CUBLASLT_MATMUL_DESC_POINTER_MODE
        CUBLASLT_MATMUL_DESC_TRANSA
        CUBLASLT_MATMUL_DESC_TRANSB
        CUBLASLT_MATMUL_DESC_EPILOGUE
        CUBLASLT_MATMUL_DESC_BIAS_POINTER
        CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE
        CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER
        CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD
        CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE
        CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE
        CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET
        CUBLASLT_MATMUL_DESC_A_SCALE_POINTER
        CUBLASLT_MATMUL_DESC_B_SCALE_POINTER
        CUBLASLT_MATMUL_DESC_C_SCALE_POINTER
        CUBLASLT_MATMUL_DESC_D_SCALE_POINTER
        CUBLASLT_MATMUL_DESC_AMAX_D_POINTER
        CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE
        CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_POINTER
        CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER
        CUBLASLT_MATMUL_DESC_FAST_ACCUM
        CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE
        CUBLASLT_MATMUL_DESC_A_SCALE_MODE
        CUBLASLT_MATMUL_DESC_B_SCALE_MODE
        CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR

    ctypedef enum cublasLtEmulationDescAttributes_t:
        CUBLASLT_EMULATION_DESC_STRATEGY
        CUBLASLT_EMULATION_DESC_SPECIAL_VALUES_SUPPORT
        CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_CONTROL
        CUBLASLT_EMULATION_DESC_FIXEDPOINT_MAX_MANTISSA_BIT_COUNT
        CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_BIT_OFFSET
        CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_BIT_COUNT_POINTER

    ctypedef enum cublasLtMatrixLayoutAttribute_t:
        CUBLASLT_MATRIX_LAYOUT_TYPE
        CUBLASLT_MATRIX_LAYOUT_ORDER
        CUBLASLT_MATRIX_LAYOUT_ROWS
        CUBLASLT_MATRIX_LAYOUT_COLS
        CUBLASLT_MATRIX_LAYOUT_LD
        CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT
        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET
        CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET

    ctypedef enum cublasLtMatmulPreferenceAttributes_t:
        CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
        CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES
        CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT
        CUBLASLT_MATMUL_PREF_IMPL_MASK

    ctypedef enum cublasLtMatmulAlgoConfigAttributes_t:
        CUBLASLT_ALGO_CONFIG_ID
        CUBLASLT_ALGO_CONFIG_TILE_ID
        CUBLASLT_ALGO_CONFIG_SPLITK_NUM
        CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME
        CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING
        CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION
        CUBLASLT_ALGO_CONFIG_STAGES_ID
        CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID
        CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID

    ctypedef enum cublasLtMatmulAlgoCapAttributes_t:
        CUBLASLT_ALGO_CAP_FLOATING_POINT_EMULATION_SUPPORT

    ctypedef struct cublasLtMatmulAlgo_t:
        uint64_t data[8]

    ctypedef struct cublasLtMatmulHeuristicResult_t:
        cublasLtMatmulAlgo_t algo
        size_t workspaceSize
        cublasStatus_t state
        float wavesCount

    ctypedef struct CublasApi:
        cublasStatus_t (*cublasLtGetProperty)(libraryPropertyType which, int* value) noexcept nogil
        cublasStatus_t (*cublasLtCreate)(cublasLtHandle_t* handle) noexcept nogil
        cublasStatus_t (*cublasLtDestroy)(cublasLtHandle_t handle) noexcept nogil
        cublasStatus_t (*cublasLtMatmulDescCreate)(
            cublasLtMatmulDesc_t* created, cublasComputeType_t compute_type,
            cudaDataType_t scale_type) noexcept nogil
        cublasStatus_t (*cublasLtMatmulDescDestroy)(cublasLtMatmulDesc_t owner) noexcept nogil
        cublasStatus_t (*cublasLtMatmulDescSetAttribute)(
            cublasLtMatmulDesc_t owner, cublasLtMatmulDescAttributes_t attribute, const void* value,
            size_t size) noexcept nogil
        cublasStatus_t (*cublasLtMatmulDescGetAttribute)(
            cublasLtMatmulDesc_t owner, cublasLtMatmulDescAttributes_t attribute, void* value,
            size_t size, size_t* written) noexcept nogil
        cublasStatus_t (*cublasLtMatrixLayoutCreate)(
            cublasLtMatrixLayout_t* created, cudaDataType_t data_type, uint64_t rows, uint64_t cols,
            int64_t ld) noexcept nogil
        cublasStatus_t (*cublasLtMatrixLayoutDestroy)(cublasLtMatrixLayout_t owner) noexcept nogil
        cublasStatus_t (*cublasLtMatrixLayoutSetAttribute)(
            cublasLtMatrixLayout_t owner, cublasLtMatrixLayoutAttribute_t attribute,
            const void* value, size_t size) noexcept nogil
        cublasStatus_t (*cublasLtMatrixLayoutGetAttribute)(
            cublasLtMatrixLayout_t owner, cublasLtMatrixLayoutAttribute_t attribute, void* value,
            size_t size, size_t* written) noexcept nogil
        cublasStatus_t (*cublasLtMatmulPreferenceCreate)(
            cublasLtMatmulPreference_t* created) noexcept nogil
        cublasStatus_t (*cublasLtMatmulPreferenceDestroy)(
            cublasLtMatmulPreference_t owner) noexcept nogil
        cublasStatus_t (*cublasLtMatmulPreferenceSetAttribute)(
            cublasLtMatmulPreference_t owner, cublasLtMatmulPreferenceAttributes_t attribute,
            const void* value, size_t size) noexcept nogil
        cublasStatus_t (*cublasLtMatmulPreferenceGetAttribute)(
            cublasLtMatmulPreference_t owner, cublasLtMatmulPreferenceAttributes_t attribute,
            void* value, size_t size, size_t* written) noexcept nogil
        cublasStatus_t (*cublasLtMatmulAlgoConfigGetAttribute)(
            const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute,
            void* value, size_t size, size_t* written) noexcept nogil
        cublasStatus_t (*cublasLtMatmulAlgoCapGetAttribute)(
            const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulAlgoCapAttributes_t attribute,
            void* value, size_t size, size_t* written) noexcept nogil
        cublasStatus_t (*cublasLtMatmulAlgoGetHeuristic)(
            cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, cublasLtMatrixLayout_t a,
            cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
            cublasLtMatmulPreference_t preference, int wanted,
            cublasLtMatmulHeuristicResult_t* results, int* found) noexcept nogil
        cublasStatus_t (*cublasLtMatmulAlgoCheck)(
            cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, cublasLtMatrixLayout_t a,
            cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
            const cublasLtMatmulAlgo_t* algorithm,
            cublasLtMatmulHeuristicResult_t* result) noexcept nogil
        cublasStatus_t (*cublasLtMatmul)(
            cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, const void* alpha,
            const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
            cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
            cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
            const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
            cudaStream_t stream) noexcept nogil

        cublasStatus_t (*cublasLtEmulationDescCreate)(
            cublasLtEmulationDesc_t* created) noexcept nogil
        cublasStatus_t (*cublasLtEmulationDescDestroy)(cublasLtEmulationDesc_t owner) noexcept nogil
        cublasStatus_t (*cublasLtEmulationDescSetAttribute)(
            cublasLtEmulationDesc_t owner, cublasLtEmulationDescAttributes_t attribute,
            const void* value, size_t size) noexcept nogil
        cublasStatus_t (*cublasLtEmulationDescGetAttribute)(
            cublasLtEmulationDesc_t owner, cublasLtEmulationDescAttributes_t attribute, void* value,
            size_t size, size_t* written) noexcept nogil

        cublasStatus_t (*cublasCreate_v2)(cublasHandle_t* handle) noexcept nogil
        cublasStatus_t (*cublasDestroy_v2)(cublasHandle_t handle) noexcept nogil
        cublasStatus_t (*cublasSetStream_v2)(
            cublasHandle_t handle, cudaStream_t stream) noexcept nogil
        cublasStatus_t (*cublasSetWorkspace_v2)(
            cublasHandle_t handle, void* workspace, size_t size) noexcept nogil
        cublasStatus_t (*cublasSetMathMode)(cublasHandle_t handle, cublasMath_t mode) noexcept nogil
        cublasStatus_t (*cublasSetSmCountTarget)(cublasHandle_t handle, int count) noexcept nogil
        cublasStatus_t (*cublasGemmEx_64)(
            cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
            int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType_t a_type,
            int64_t lda, const void* b, cudaDataType_t b_type, int64_t ldb, const void* beta,
            void* c, cudaDataType_t c_type, int64_t ldc, cublasComputeType_t compute_type,
            cublasGemmAlgo_t algorithm) noexcept nogil
        cublasStatus_t (*cublasGemmStridedBatchedEx_64)(
            cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
            int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType_t a_type,
            int64_t lda, long long stride_a, const void* b, cudaDataType_t b_type, int64_t ldb,
            long long stride_b, const void* beta, void* c, cudaDataType_t c_type, int64_t ldc,
            long long stride_c, int64_t batch_count, cublasComputeType_t compute_type,
            cublasGemmAlgo_t algorithm) noexcept nogil


# All three return the same table of function pointers, and load their library at first use. The
# cuBLASLt entries are valid after any of the calls, and the cuBLAS entries only after `cublas()`.
# The emulation descriptor's are valid only after `emulation()`, which raises before cuBLAS 13.1.
cdef const CublasApi* cublaslt() except NULL
cdef const CublasApi* cublas() except NULL
cdef const CublasApi* emulation() except NULL

# Raises CublasError unless `status`, which the function named `call` returned, is success.
cdef int check(int status, str call) except -1
