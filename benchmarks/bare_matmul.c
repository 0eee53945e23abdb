/* cublasLtMatmul in a C loop: the least that any binding could cost the host.
 *
 * It computes relu(x @ weight.T + bias) in float16 with the heuristic's first algorithm. The
 * declarations are its own, so that nothing of fuselt is in the yardstick.
 */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

enum { R_32F = 0, R_16F = 2, COMPUTE_32F = 68, OP_T = 1, EPILOGUE_RELU_BIAS = 6 };
enum { DESC_TRANSA = 3, DESC_EPILOGUE = 7, DESC_BIAS_POINTER = 8 };
enum { PREF_MAX_WORKSPACE_BYTES = 1, PREF_REDUCTION_SCHEME_MASK = 3, REDUCE_IN_COMPUTE_TYPE = 2 };
enum { STATUS_NOT_SUPPORTED = 15 };

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int state;
    float waves;
    int reserved[4];
} Heuristic;

typedef int Create(void **);
typedef int DescCreate(void **, int, int);
typedef int LayoutCreate(void **, int, uint64_t, uint64_t, int64_t);
typedef int SetAttribute(void *, int, const void *, size_t);
typedef int GetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, Heuristic *,
                         int *);
typedef int Matmul(void *, void *, const void *, const void *, void *, const void *, void *,
                   const void *, const void *, void *, void *, void *, const void *, void *, size_t,
                   void *);

/* One problem, which lives as long as the process. */
static Matmul *matmul;
static void *handle, *descriptor, *weight_layout, *x_layout, *out_layout;
static Heuristic choice;
static size_t workspace_limit;

#define TRY(type, name, ...)                                        \
    do {                                                            \
        int status = ((type *)dlsym(library, #name))(__VA_ARGS__);  \
        if (status) return status;                                  \
    } while (0)

/* Returns a cuBLAS status. `library` is dlopen's handle for cuBLASLt. */
int prepare(void *library, int m, int k, int n, void *bias, size_t workspace_bytes) {
    const int32_t transpose = OP_T;
    const uint32_t epilogue = EPILOGUE_RELU_BIAS, mask = REDUCE_IN_COMPUTE_TYPE;
    const uint64_t limit = workspace_limit = workspace_bytes;
    void *preference;
    int found = 0;

    TRY(DescCreate, cublasLtMatmulDescCreate, &descriptor, COMPUTE_32F, R_32F);
    TRY(SetAttribute, cublasLtMatmulDescSetAttribute, descriptor, DESC_TRANSA, &transpose, 4);
    TRY(SetAttribute, cublasLtMatmulDescSetAttribute, descriptor, DESC_EPILOGUE, &epilogue, 4);
    TRY(SetAttribute, cublasLtMatmulDescSetAttribute, descriptor, DESC_BIAS_POINTER, &bias, 8);
    /* Column-major, so this is the transposed product: the weight comes first. */
    TRY(LayoutCreate, cublasLtMatrixLayoutCreate, &weight_layout, R_16F, k, n, k);
    TRY(LayoutCreate, cublasLtMatrixLayoutCreate, &x_layout, R_16F, k, m, k);
    TRY(LayoutCreate, cublasLtMatrixLayoutCreate, &out_layout, R_16F, n, m, n);
    TRY(Create, cublasLtMatmulPreferenceCreate, &preference);
    TRY(SetAttribute, cublasLtMatmulPreferenceSetAttribute, preference, PREF_MAX_WORKSPACE_BYTES,
        &limit, 8);
    TRY(SetAttribute, cublasLtMatmulPreferenceSetAttribute, preference, PREF_REDUCTION_SCHEME_MASK,
        &mask, 4);
    TRY(Create, cublasLtCreate, &handle);
    TRY(GetHeuristic, cublasLtMatmulAlgoGetHeuristic, handle, descriptor, weight_layout, x_layout,
        out_layout, out_layout, preference, 1, &choice, &found);
    matmul = (Matmul *)dlsym(library, "cublasLtMatmul");
    return found ? choice.state : STATUS_NOT_SUPPORTED;
}

/* Returns the first status that is not success. */
int repeat(void *x, void *weight, void *out, void *workspace, void *stream, int count) {
    const float one = 1, zero = 0;
    int status = 0;
    while (count-- && !status)
        status = matmul(handle, descriptor, &one, weight, weight_layout, x, x_layout, &zero, out,
                        out_layout, out, out_layout, choice.algorithm, workspace, workspace_limit,
                        stream);
    return status;
}
