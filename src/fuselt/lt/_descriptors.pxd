from fuselt.lt._attributes cimport AttributeOwner
from fuselt.lt._loader cimport (
    cublasLtEmulationDesc_t,
    cublasLtMatmulAlgo_t,
    cublasLtMatmulDesc_t,
    cublasLtMatmulPreference_t,
    cublasLtMatrixLayout_t,
)


cdef class EmulationDescriptor(AttributeOwner):
    cdef cublasLtEmulationDesc_t pointer


cdef class MatmulDescriptor(AttributeOwner):
    cdef cublasLtMatmulDesc_t pointer


cdef class MatrixLayout(AttributeOwner):
    cdef cublasLtMatrixLayout_t pointer


cdef class MatmulPreference(AttributeOwner):
    cdef cublasLtMatmulPreference_t pointer


cdef class Algorithm(AttributeOwner):
    cdef cublasLtMatmulAlgo_t value
    cdef readonly size_t workspace_bytes
    cdef readonly float waves
