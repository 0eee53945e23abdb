# cython: boundscheck=False, wraparound=False, cdivision=True
"""Executing a `LibraryStep`: one call of cublasLtMatmul or of cuBLAS gemm.

Each call's addresses, dynamic sizes, alpha and beta come from its `Frame`; see
_runtime/launches.pyx.
"""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

cimport fuselt.lt._loader as abi
from fuselt._runtime.launches cimport WORKSPACE_SLOT, ArgumentWords, Frame, Launch
from fuselt.lt._descriptors cimport Algorithm, MatmulDescriptor, MatrixLayout
from fuselt.lt._handle cimport Handle
from fuselt.lt._loader cimport CublasApi, check, cublaslt
from fuselt.lt._scalars cimport HostScalar, pack_scalar

from fuselt import lt
from fuselt._backends.cublas.defects import spoils_some_k
from fuselt._backends.cublas.gemm import OPTIONAL_WORKSPACE
from fuselt._backends.cublas.runtime.descriptors import DATA_TYPES, descriptors_for
from fuselt._backends.cublas.runtime.library import Library
from fuselt._problem.sizes import Dynamic

cdef enum:
    WORDS = 11  # 8-byte fields in `Arguments`
    MOST_DYNAMIC_ATTRIBUTES = 20  # the four `Layout.sizes` and the batch count, for A, B, C and D


cdef struct Arguments:  # `Addresses`, then alpha and beta
    void* a
    void* b
    void* c
    void* d
    void* bias
    void* a_scale
    void* b_scale
    double alpha_real, alpha_imag, beta_real, beta_imag


cdef class LibraryLaunch(Launch):
    cdef object step, library, slots
    cdef ArgumentWords unbound
    cdef tuple dynamic_sizes

    def __init__(self, step, device, slots):
        self.step, self.library, self.slots = step, device.state(Library), slots
        self.unbound = ArgumentWords((*step.addresses, *step.alpha, *step.beta), slots)
        self.dynamic_sizes = step.gemm.variables

    cdef inline Arguments arguments(self, const Frame* frame) noexcept:
        cdef int64_t words[WORDS]
        cdef Arguments named
        self.unbound.fill(frame, words)
        memcpy(&named, words, sizeof(named))
        return named

    cdef dict sizes_in(self, const Frame* frame):
        """Return this call's values of the step's dynamic sizes."""
        sizes = {}
        for name in self.dynamic_sizes:
            sizes[name] = frame.values[<int>self.slots[name]]
        return sizes


cdef class GemmLaunch(LibraryLaunch):
    """A call of cuBLAS gemm, which chooses its own algorithm."""

    cdef object handle

    cdef int load(self) except -1:
        self.handle = self.library.blas_handle
        return 0

    cdef int run(self, const Frame* frame) except -1:
        cdef Arguments bound = self.arguments(frame)
        gemm = self.step.gemm.at(self.sizes_in(frame))
        self.handle.gemm(
            gemm.transa, gemm.transb, gemm.m, gemm.n, gemm.k,
            number(bound.alpha_real, bound.alpha_imag),
            <size_t>bound.a, DATA_TYPES[gemm.a.dtype], gemm.a.ld,
            <size_t>bound.b, DATA_TYPES[gemm.b.dtype], gemm.b.ld,
            number(bound.beta_real, bound.beta_imag),
            <size_t>bound.d, DATA_TYPES[gemm.d.dtype], gemm.d.ld,
            gemm.compute_type,
            batch_count=gemm.batches,
            stride_a=gemm.a.batch_stride,
            stride_b=gemm.b.batch_stride,
            stride_c=gemm.d.batch_stride,
            math_mode=lt.MathMode.DISALLOW_REDUCED_PRECISION_REDUCTION,
            sm_count_target=gemm.sm_count_target,
            workspace=frame.values[<int>WORKSPACE_SLOT] if gemm.workspace_limit else None,
            workspace_bytes=gemm.workspace_limit,
            stream=frame.stream,
        )
        return 0


cdef object number(double real, double imag):
    return complex(real, imag) if imag else real


cdef struct DynamicAttribute:  # an attribute of a matrix layout that may change between calls
    abi.cublasLtMatrixLayout_t layout
    abi.cublasLtMatrixLayoutAttribute_t name
    int64_t value  # the value last written to the layout, or -1 before the first write


cdef tuple SIZE_ATTRIBUTES = (  # `Layout.sizes`, then the batch count
    abi.CUBLASLT_MATRIX_LAYOUT_ROWS,
    abi.CUBLASLT_MATRIX_LAYOUT_COLS,
    abi.CUBLASLT_MATRIX_LAYOUT_LD,
    abi.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
    abi.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
)


cdef class DescriptorSet:
    """The cuBLASLt descriptors of one matmul.

    They hold a call's sizes and pointers, so only one call at a time may use a set.
    """

    cdef tuple owners
    cdef abi.cublasLtMatmulDesc_t operation
    cdef abi.cublasLtMatrixLayout_t layouts[4]
    cdef DynamicAttribute dynamic[MOST_DYNAMIC_ATTRIBUTES]
    cdef ArgumentWords unbound  # computes the value of each entry of `dynamic` for a call
    cdef void* bias
    cdef Algorithm exact_algorithm  # for the sizes that the layouts hold, or None if not chosen yet

    def __init__(self, gemm, slots):
        cdef int i
        self.owners, sizes = tuple(descriptors_for(gemm)), []
        self.operation = (<MatmulDescriptor>self.owners[0]).pointer
        for i, layout in enumerate((gemm.a, gemm.b, gemm.c, gemm.d)):
            self.layouts[i] = (<MatrixLayout>self.owners[i + 1]).pointer
            for size, name in zip((*layout.sizes, gemm.batches), SIZE_ATTRIBUTES):
                if isinstance(size, Dynamic):
                    self.dynamic[len(sizes)] = DynamicAttribute(self.layouts[i], name, -1)
                    sizes.append(size)
        self.unbound = ArgumentWords(sizes, slots)

    cdef int set_sizes(self, const CublasApi* api, const Frame* frame) except -1:
        cdef DynamicAttribute* attribute
        cdef int64_t values[MOST_DYNAMIC_ATTRIBUTES]
        cdef int i, status
        self.unbound.fill(frame, values)
        for i in range(self.unbound.word_count):
            attribute = &self.dynamic[i]
            if values[i] == attribute.value:
                continue
            attribute.value, self.exact_algorithm = values[i], None
            # The batch count is an int32. The host is little-endian, so the first four bytes of the
            # int64 hold that value.
            status = api.cublasLtMatrixLayoutSetAttribute(
                attribute.layout, attribute.name, &values[i],
                sizeof(int32_t) if attribute.name == abi.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT
                else sizeof(int64_t),
            )
            check(status, "cublasLtMatrixLayoutSetAttribute")
        return 0

    cdef inline int set_pointer(
        self, const CublasApi* api, abi.cublasLtMatmulDescAttributes_t attribute, void* pointer
    ) except -1:
        cdef int status = 0
        if pointer != NULL:
            status = api.cublasLtMatmulDescSetAttribute(
                self.operation, attribute, &pointer, sizeof(pointer)
            )
        return check(status, "cublasLtMatmulDescSetAttribute") if status else 0


cdef class MatmulLaunch(LibraryLaunch):
    """A call of cublasLtMatmul, with the plan's algorithm or with one for the exact sizes."""

    cdef const CublasApi* api
    cdef abi.cublasLtHandle_t handle
    cdef abi.cublasLtMatmulAlgo_t algorithm
    cdef bint has_exact_algorithms
    cdef size_t workspace_bytes, most_workspace
    cdef int scale_type
    # `spoils_k` is None, or a function that returns True for a K at which this algorithm hits a
    # known defect. `k` computes a call's K.
    cdef object spoils_k
    cdef ArgumentWords k
    cdef DescriptorSet idle

    def __init__(self, step, device, slots):
        super().__init__(step, device, slots)
        self.api = cublaslt()
        self.handle = (<Handle?>self.library.handle).pointer
        self.algorithm = (<Algorithm?>step.algorithm).value
        self.has_exact_algorithms = step.exact_algorithms is not None
        self.workspace_bytes = step.workspace_bytes
        self.most_workspace = max(step.workspace_bytes, OPTIONAL_WORKSPACE)
        self.scale_type = DATA_TYPES[step.gemm.scale_type]
        self.spoils_k = spoils_some_k(self.library.target, step.gemm, step.algorithm)
        self.k = ArgumentWords([step.gemm.k], slots)

    cdef inline DescriptorSet take_descriptors(self, const Frame* frame):
        cdef DescriptorSet descriptors = self.idle
        self.idle = None
        if descriptors is None:  # this is the first call, or another thread is using the idle set
            descriptors = DescriptorSet(self.step.gemm, self.slots)
        descriptors.set_sizes(self.api, frame)
        return descriptors

    cdef bint is_valid_for(self, const Frame* frame) except -1:
        cdef abi.cublasLtMatmulHeuristicResult_t result
        cdef int64_t k
        cdef int status
        if not self.dynamic_sizes:
            return True
        self.k.fill(frame, &k)
        if self.spoils_k is not None and self.spoils_k(k):
            return False
        cdef DescriptorSet held = self.take_descriptors(frame)
        with nogil:
            status = self.api.cublasLtMatmulAlgoCheck(
                self.handle, held.operation, held.layouts[0], held.layouts[1], held.layouts[2],
                held.layouts[3], &self.algorithm, &result,
            )
        self.idle = held
        return status == 0 and result.workspaceSize <= self.most_workspace

    cdef int run(self, const Frame* frame) except -1:
        cdef Arguments bound = self.arguments(frame)
        cdef HostScalar alpha, beta
        cdef void* workspace = NULL
        cdef int status
        if self.workspace_bytes:
            workspace = <void*>frame.values[<int>WORKSPACE_SLOT]
        pack_scalar(&alpha, self.scale_type, bound.alpha_real, bound.alpha_imag)
        pack_scalar(&beta, self.scale_type, bound.beta_real, bound.beta_imag)
        cdef DescriptorSet held = self.take_descriptors(frame)
        cdef const abi.cublasLtMatmulAlgo_t* algorithm = &self.algorithm
        if self.has_exact_algorithms and held.exact_algorithm is None:
            held.exact_algorithm = self.step.exact_algorithm(self.sizes_in(frame))
        if held.exact_algorithm is not None:
            algorithm = &held.exact_algorithm.value
        if bound.bias != held.bias:
            held.set_pointer(self.api, abi.CUBLASLT_MATMUL_DESC_BIAS_POINTER, bound.bias)
            held.bias = bound.bias
        held.set_pointer(self.api, abi.CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, bound.a_scale)
        held.set_pointer(self.api, abi.CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, bound.b_scale)
        with nogil:
            status = self.api.cublasLtMatmul(
                self.handle, held.operation,
                &alpha, bound.a, held.layouts[0], bound.b, held.layouts[1],
                &beta, bound.c, held.layouts[2], bound.d, held.layouts[3],
                algorithm, workspace, self.workspace_bytes, <abi.cudaStream_t>frame.stream,
            )
        self.idle = held
        return check(status, "cublasLtMatmul") if status else 0
