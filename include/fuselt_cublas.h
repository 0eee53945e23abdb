/* The part of the cuBLAS and cuBLASLt ABI that fuselt calls. It is the same in CUDA 12 and 13,
 * except that older libraries lack the names that concern emulation.
 *
 * It stands in for NVIDIA's headers, so that building needs no CUDA toolkit, and cannot be
 * included beside them. tests/lt/test_header.py compares every value, size and signature with
 * theirs. Enumerators that only Python passes on are in src/fuselt/lt/_enums.py. */
#ifndef FUSELT_CUBLAS_H
#define FUSELT_CUBLAS_H

#include <stddef.h>
#include <stdint.h>

typedef struct CUstream_st* cudaStream_t;
typedef struct cublasContext* cublasHandle_t;
typedef struct cublasLtContext* cublasLtHandle_t;
typedef struct fuseltMatmulDesc* cublasLtMatmulDesc_t;
typedef struct fuseltMatrixLayout* cublasLtMatrixLayout_t;
typedef struct fuseltMatmulPreference* cublasLtMatmulPreference_t;
typedef struct fuseltEmulationDesc* cublasLtEmulationDesc_t;

typedef enum {
    MAJOR_VERSION = 0,
    MINOR_VERSION = 1,
    PATCH_LEVEL = 2,
} libraryPropertyType;

typedef enum {
    CUDA_R_32F = 0,
    CUDA_R_64F = 1,
    CUDA_R_16F = 2,
    CUDA_R_8I = 3,
    CUDA_C_32F = 4,
    CUDA_C_64F = 5,
    CUDA_R_32I = 10,
    CUDA_R_16BF = 14,
    CUDA_R_8F_E4M3 = 28,
    CUDA_R_8F_E5M2 = 29,
} cudaDataType_t;

typedef enum {
    CUBLAS_STATUS_SUCCESS = 0,
    CUBLAS_STATUS_NOT_INITIALIZED = 1,
    CUBLAS_STATUS_ALLOC_FAILED = 3,
    CUBLAS_STATUS_INVALID_VALUE = 7,
    CUBLAS_STATUS_ARCH_MISMATCH = 8,
    CUBLAS_STATUS_MAPPING_ERROR = 11,
    CUBLAS_STATUS_EXECUTION_FAILED = 13,
    CUBLAS_STATUS_INTERNAL_ERROR = 14,
    CUBLAS_STATUS_NOT_SUPPORTED = 15,
} cublasStatus_t;

typedef enum {
    CUBLAS_OP_N = 0,
    CUBLAS_OP_T = 1,
    CUBLAS_OP_C = 2,
} cublasOperation_t;

typedef enum {
    CUBLAS_COMPUTE_16F = 64,
    CUBLAS_COMPUTE_16F_PEDANTIC = 65,
    CUBLAS_COMPUTE_32F = 68,
    CUBLAS_COMPUTE_64F = 70,
    CUBLAS_COMPUTE_64F_PEDANTIC = 71,
    CUBLAS_COMPUTE_32I = 72,
    CUBLAS_COMPUTE_32I_PEDANTIC = 73,
} cublasComputeType_t;

typedef enum {
    CUBLAS_DEFAULT_MATH = 0,
} cublasMath_t;

typedef enum {
    CUBLAS_GEMM_DEFAULT = -1,
} cublasGemmAlgo_t;

typedef enum {
    CUBLASLT_POINTER_MODE_HOST = 0,
    CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST = 4,
} cublasLtPointerMode_t;

typedef enum {
    CUBLASLT_MATMUL_DESC_COMPUTE_TYPE = 0,
    CUBLASLT_MATMUL_DESC_SCALE_TYPE = 1,
    CUBLASLT_MATMUL_DESC_POINTER_MODE = 2,
    CUBLASLT_MATMUL_DESC_TRANSA = 3,
    CUBLASLT_MATMUL_DESC_TRANSB = 4,
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7,
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8,
    CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE = 10,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER = 11,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD = 12,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE = 13,
    CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE = 14,
    CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET = 15,
    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17,
    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18,
    CUBLASLT_MATMUL_DESC_C_SCALE_POINTER = 19,
    CUBLASLT_MATMUL_DESC_D_SCALE_POINTER = 20,
    CUBLASLT_MATMUL_DESC_AMAX_D_POINTER = 21,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE = 22,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_POINTER = 23,
    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER = 24,
    CUBLASLT_MATMUL_DESC_FAST_ACCUM = 25,
    CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE = 26,
    CUBLASLT_MATMUL_DESC_A_SCALE_MODE = 31,
    CUBLASLT_MATMUL_DESC_B_SCALE_MODE = 32,
    CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR = 38,
} cublasLtMatmulDescAttributes_t;

typedef enum {
    CUBLASLT_EMULATION_DESC_STRATEGY = 0,
    CUBLASLT_EMULATION_DESC_SPECIAL_VALUES_SUPPORT = 1,
    CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_CONTROL = 2,
    CUBLASLT_EMULATION_DESC_FIXEDPOINT_MAX_MANTISSA_BIT_COUNT = 3,
    CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_BIT_OFFSET = 4,
    CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_BIT_COUNT_POINTER = 5,
} cublasLtEmulationDescAttributes_t;

typedef enum {
    CUBLASLT_MATRIX_LAYOUT_TYPE = 0,
    CUBLASLT_MATRIX_LAYOUT_ORDER = 1,
    CUBLASLT_MATRIX_LAYOUT_ROWS = 2,
    CUBLASLT_MATRIX_LAYOUT_COLS = 3,
    CUBLASLT_MATRIX_LAYOUT_LD = 4,
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5,
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6,
    CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET = 7,
} cublasLtMatrixLayoutAttribute_t;

typedef enum {
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1,
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8,
    CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT = 9,
    CUBLASLT_MATMUL_PREF_IMPL_MASK = 12,
} cublasLtMatmulPreferenceAttributes_t;

typedef enum {
    CUBLASLT_ALGO_CONFIG_ID = 0,
    CUBLASLT_ALGO_CONFIG_TILE_ID = 1,
    CUBLASLT_ALGO_CONFIG_SPLITK_NUM = 2,
    CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME = 3,
    CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING = 4,
    CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION = 5,
    CUBLASLT_ALGO_CONFIG_STAGES_ID = 6,
    CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID = 7,
    CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID = 8,
} cublasLtMatmulAlgoConfigAttributes_t;

typedef enum {
    CUBLASLT_ALGO_CAP_FLOATING_POINT_EMULATION_SUPPORT = 22,
} cublasLtMatmulAlgoCapAttributes_t;

typedef struct {
    uint64_t data[8];
} cublasLtMatmulAlgo_t;

typedef struct {
    cublasLtMatmulAlgo_t algo;
    size_t workspaceSize;
    cublasStatus_t state;
    float wavesCount;
    int reserved[4];
} cublasLtMatmulHeuristicResult_t;

/* Room for alpha or beta of any scale type, aligned like the widest, cuDoubleComplex. */
typedef struct {
    double parts[2];
} __attribute__((aligned(16))) FuseltScalar;

/* The functions, which are looked up at run time. */
typedef struct {
    /* In libcublasLt. */
    cublasStatus_t (*cublasLtGetProperty)(libraryPropertyType which, int* value);
    cublasStatus_t (*cublasLtCreate)(cublasLtHandle_t* handle);
    cublasStatus_t (*cublasLtDestroy)(cublasLtHandle_t handle);
    cublasStatus_t (*cublasLtMatmulDescCreate)(
        cublasLtMatmulDesc_t* created, cublasComputeType_t compute_type, cudaDataType_t scale_type);
    cublasStatus_t (*cublasLtMatmulDescDestroy)(cublasLtMatmulDesc_t owner);
    cublasStatus_t (*cublasLtMatmulDescSetAttribute)(
        cublasLtMatmulDesc_t owner, cublasLtMatmulDescAttributes_t attribute, const void* value,
        size_t size);
    cublasStatus_t (*cublasLtMatmulDescGetAttribute)(
        cublasLtMatmulDesc_t owner, cublasLtMatmulDescAttributes_t attribute, void* value,
        size_t size, size_t* written);
    cublasStatus_t (*cublasLtMatrixLayoutCreate)(
        cublasLtMatrixLayout_t* created, cudaDataType_t data_type, uint64_t rows, uint64_t cols,
        int64_t ld);
    cublasStatus_t (*cublasLtMatrixLayoutDestroy)(cublasLtMatrixLayout_t owner);
    cublasStatus_t (*cublasLtMatrixLayoutSetAttribute)(
        cublasLtMatrixLayout_t owner, cublasLtMatrixLayoutAttribute_t attribute, const void* value,
        size_t size);
    cublasStatus_t (*cublasLtMatrixLayoutGetAttribute)(
        cublasLtMatrixLayout_t owner, cublasLtMatrixLayoutAttribute_t attribute, void* value,
        size_t size, size_t* written);
    cublasStatus_t (*cublasLtMatmulPreferenceCreate)(cublasLtMatmulPreference_t* created);
    cublasStatus_t (*cublasLtMatmulPreferenceDestroy)(cublasLtMatmulPreference_t owner);
    cublasStatus_t (*cublasLtMatmulPreferenceSetAttribute)(
        cublasLtMatmulPreference_t owner, cublasLtMatmulPreferenceAttributes_t attribute,
        const void* value, size_t size);
    cublasStatus_t (*cublasLtMatmulPreferenceGetAttribute)(
        cublasLtMatmulPreference_t owner, cublasLtMatmulPreferenceAttributes_t attribute,
        void* value, size_t size, size_t* written);
    cublasStatus_t (*cublasLtMatmulAlgoConfigGetAttribute)(
        const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute,
        void* value, size_t size, size_t* written);
    cublasStatus_t (*cublasLtMatmulAlgoCapGetAttribute)(
        const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulAlgoCapAttributes_t attribute,
        void* value, size_t size, size_t* written);
    cublasStatus_t (*cublasLtMatmulAlgoGetHeuristic)(
        cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, cublasLtMatrixLayout_t a,
        cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
        cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t* results,
        int* found);
    cublasStatus_t (*cublasLtMatmulAlgoCheck)(
        cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, cublasLtMatrixLayout_t a,
        cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
        const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulHeuristicResult_t* result);
    cublasStatus_t (*cublasLtMatmul)(
        cublasLtHandle_t handle, cublasLtMatmulDesc_t descriptor, const void* alpha, const void* a,
        cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
        const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
        cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
        size_t workspace_bytes, cudaStream_t stream);

    /* In libcublasLt from 13.1. */
    cublasStatus_t (*cublasLtEmulationDescCreate)(cublasLtEmulationDesc_t* created);
    cublasStatus_t (*cublasLtEmulationDescDestroy)(cublasLtEmulationDesc_t owner);
    cublasStatus_t (*cublasLtEmulationDescSetAttribute)(
        cublasLtEmulationDesc_t owner, cublasLtEmulationDescAttributes_t attribute,
        const void* value, size_t size);
    cublasStatus_t (*cublasLtEmulationDescGetAttribute)(
        cublasLtEmulationDesc_t owner, cublasLtEmulationDescAttributes_t attribute, void* value,
        size_t size, size_t* written);

    /* In libcublas. */
    cublasStatus_t (*cublasCreate_v2)(cublasHandle_t* handle);
    cublasStatus_t (*cublasDestroy_v2)(cublasHandle_t handle);
    cublasStatus_t (*cublasSetStream_v2)(cublasHandle_t handle, cudaStream_t stream);
    cublasStatus_t (*cublasSetWorkspace_v2)(cublasHandle_t handle, void* workspace, size_t size);
    cublasStatus_t (*cublasSetMathMode)(cublasHandle_t handle, cublasMath_t mode);
    cublasStatus_t (*cublasSetSmCountTarget)(cublasHandle_t handle, int count);
    cublasStatus_t (*cublasGemmEx_64)(
        cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
        int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType_t a_type, int64_t lda,
        const void* b, cudaDataType_t b_type, int64_t ldb, const void* beta, void* c,
        cudaDataType_t c_type, int64_t ldc, cublasComputeType_t compute_type,
        cublasGemmAlgo_t algorithm);
    cublasStatus_t (*cublasGemmStridedBatchedEx_64)(
        cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
        int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType_t a_type, int64_t lda,
        long long stride_a, const void* b, cudaDataType_t b_type, int64_t ldb, long long stride_b,
        const void* beta, void* c, cudaDataType_t c_type, int64_t ldc, long long stride_c,
        int64_t batch_count, cublasComputeType_t compute_type, cublasGemmAlgo_t algorithm);
} CublasApi;

#endif
