from fuselt.lt._loader cimport cublasLtHandle_t


cdef class Handle:
    cdef cublasLtHandle_t pointer
