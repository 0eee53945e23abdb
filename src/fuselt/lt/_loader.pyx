"""Looks up cuBLAS and cuBLASLt functions at first use, and turns their statuses into errors."""

from posix.dlfcn cimport dlsym

from libc.string cimport memcpy

from fuselt._libraries import installation, loading
from fuselt._errors import CublasError, LibraryNotFoundError, UnsupportedError
from fuselt.lt._enums import Status

# Two threads may both fill in the table: they write the same addresses, so no lock is needed.
cdef CublasApi api
cdef bint has_cublaslt = False
cdef bint has_cublas = False
cdef bint has_emulation = False


cdef const CublasApi* cublaslt() except NULL:
    global has_cublaslt
    if not has_cublaslt:
        bind_cublaslt(loading.load("cublasLt"))
        has_cublaslt = True
    return &api


cdef const CublasApi* cublas() except NULL:
    global has_cublas
    if not has_cublas:
        cublaslt()
        bind_cublas(loading.load("cublas"))
        has_cublas = True
    return &api


cdef const CublasApi* emulation() except NULL:
    global has_emulation
    if not has_emulation:
        if version() < (13, 1):
            raise UnsupportedError(
                f"cuBLAS {'.'.join(map(str, version()))} has no emulation descriptor: "
                "install cuBLAS 13.1 or later, which needs CUDA 13"
            )
        bind_emulation(loading.load("cublasLt"))
        has_emulation = True
    return &api


cdef int check(int status, str call) except -1:
    if status == CUBLAS_STATUS_SUCCESS:
        return 0
    try:
        known = Status(status)
    except ValueError:
        raise CublasError(f"{call} returned the unknown status {status}", status) from None
    raise CublasError(f"{call} returned CUBLAS_STATUS_{known.name}", known)


def version():
    """Return the version of the cuBLASLt library in use, loading it if need be.

    Returns
    -------
    tuple of int
        Major, minor and patch. This is cuBLAS's own number, which differs from the toolkit's.
    """
    return (read_property(MAJOR_VERSION), read_property(MINOR_VERSION), read_property(PATCH_LEVEL))


cdef int read_property(libraryPropertyType which) except -1:
    cdef int value = 0
    check(cublaslt().cublasLtGetProperty(which, &value), "cublasLtGetProperty")
    return value


cdef int bind(library, void* slot, str name) except -1:
    cdef void* function = dlsym(<void*><size_t>library.handle, name.encode())
    if function == NULL:
        raise LibraryNotFoundError(f"{library.path} has no {name}. {installation.install_hint()}")
    memcpy(slot, &function, sizeof(function))
    return 0


cdef int bind_cublaslt(library) except -1:
    bind(library, &api.cublasLtGetProperty, "cublasLtGetProperty")
    bind(library, &api.cublasLtCreate, "cublasLtCreate")
    bind(library, &api.cublasLtDestroy, "cublasLtDestroy")
    bind(library, &api.cublasLtMatmulDescCreate, "cublasLtMatmulDescCreate")
    bind(library, &api.cublasLtMatmulDescDestroy, "cublasLtMatmulDescDestroy")
    bind(library, &api.cublasLtMatmulDescSetAttribute, "cublasLtMatmulDescSetAttribute")
    bind(library, &api.cublasLtMatmulDescGetAttribute, "cublasLtMatmulDescGetAttribute")
    bind(library, &api.cublasLtMatrixLayoutCreate, "cublasLtMatrixLayoutCreate")
    bind(library, &api.cublasLtMatrixLayoutDestroy, "cublasLtMatrixLayoutDestroy")
    bind(library, &api.cublasLtMatrixLayoutSetAttribute, "cublasLtMatrixLayoutSetAttribute")
    bind(library, &api.cublasLtMatrixLayoutGetAttribute, "cublasLtMatrixLayoutGetAttribute")
    bind(library, &api.cublasLtMatmulPreferenceCreate, "cublasLtMatmulPreferenceCreate")
    bind(library, &api.cublasLtMatmulPreferenceDestroy, "cublasLtMatmulPreferenceDestroy")
    bind(library, &api.cublasLtMatmulPreferenceSetAttribute,
         "cublasLtMatmulPreferenceSetAttribute")
    bind(library, &api.cublasLtMatmulPreferenceGetAttribute,
         "cublasLtMatmulPreferenceGetAttribute")
    bind(library, &api.cublasLtMatmulAlgoConfigGetAttribute,
         "cublasLtMatmulAlgoConfigGetAttribute")
    bind(library, &api.cublasLtMatmulAlgoCapGetAttribute, "cublasLtMatmulAlgoCapGetAttribute")
    bind(library, &api.cublasLtMatmulAlgoGetHeuristic, "cublasLtMatmulAlgoGetHeuristic")
    bind(library, &api.cublasLtMatmulAlgoCheck, "cublasLtMatmulAlgoCheck")
    bind(library, &api.cublasLtMatmul, "cublasLtMatmul")
    return 0


cdef int bind_emulation(library) except -1:
    bind(library, &api.cublasLtEmulationDescCreate, "cublasLtEmulationDescCreate")
    bind(library, &api.cublasLtEmulationDescDestroy, "cublasLtEmulationDescDestroy")
    bind(library, &api.cublasLtEmulationDescSetAttribute, "cublasLtEmulationDescSetAttribute")
    bind(library, &api.cublasLtEmulationDescGetAttribute, "cublasLtEmulationDescGetAttribute")
    return 0


cdef int bind_cublas(library) except -1:
    bind(library, &api.cublasCreate_v2, "cublasCreate_v2")
    bind(library, &api.cublasDestroy_v2, "cublasDestroy_v2")
    bind(library, &api.cublasSetStream_v2, "cublasSetStream_v2")
    bind(library, &api.cublasSetWorkspace_v2, "cublasSetWorkspace_v2")
    bind(library, &api.cublasSetMathMode, "cublasSetMathMode")
    bind(library, &api.cublasSetSmCountTarget, "cublasSetSmCountTarget")
    bind(library, &api.cublasGemmEx_64, "cublasGemmEx_64")
    bind(library, &api.cublasGemmStridedBatchedEx_64, "cublasGemmStridedBatchedEx_64")
    return 0
