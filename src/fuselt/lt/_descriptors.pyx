"""The objects that describe a matmul to cuBLASLt. None of them needs a GPU.

Their C calls only copy a few bytes on the host, so they do not release the GIL.
"""

from libc.stdint cimport int32_t
from libc.string cimport memcpy

from fuselt.lt cimport _loader as c
from fuselt.lt._loader cimport check, cublaslt, emulation

from fuselt.lt._attributes import Attribute
from fuselt.lt._enums import (
    ComputeType,
    DataType,
    EmulationStrategy,
    Epilogue,
    MantissaControl,
    MatrixScale,
    Operation,
    Order,
    PointerMode,
    ReductionScheme,
    SpecialValuesSupport,
)
from fuselt.lt._loader import version


cdef class EmulationDescriptor(AttributeOwner):
    """The settings of an emulated compute type. Owns a `cublasLtEmulationDesc_t`.

    Pass it to a `MatmulDescriptor` as ``emulation_descriptor``.

    Parameters
    ----------
    **attributes
        Any ``CUBLASLT_EMULATION_DESC_*`` attribute, in lower case. Those that start with
        ``fixedpoint`` are only for float64. ``fixedpoint_mantissa_bit_count_pointer`` is an int32
        on the device. cuBLASLt writes there how many mantissa bits it used, or -1 if it ran
        natively.

    Raises
    ------
    UnsupportedError
        If cuBLAS is older than 13.1.
    """

    strategy = Attribute(c.CUBLASLT_EMULATION_DESC_STRATEGY, "i", EmulationStrategy)
    special_values_support = Attribute(
        c.CUBLASLT_EMULATION_DESC_SPECIAL_VALUES_SUPPORT, "i", SpecialValuesSupport
    )
    fixedpoint_mantissa_control = Attribute(
        c.CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_CONTROL, "i", MantissaControl
    )
    fixedpoint_max_mantissa_bit_count = Attribute(
        c.CUBLASLT_EMULATION_DESC_FIXEDPOINT_MAX_MANTISSA_BIT_COUNT, "i"
    )
    fixedpoint_mantissa_bit_offset = Attribute(
        c.CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_BIT_OFFSET, "i"
    )
    fixedpoint_mantissa_bit_count_pointer = Attribute(
        c.CUBLASLT_EMULATION_DESC_FIXEDPOINT_MANTISSA_BIT_COUNT_POINTER, "P"
    )

    def __cinit__(self, **attributes):
        cdef int status = emulation().cublasLtEmulationDescCreate(&self.pointer)
        check(status, "cublasLtEmulationDescCreate")
        self.update(attributes)

    def __dealloc__(self):
        if self.pointer != NULL:
            emulation().cublasLtEmulationDescDestroy(self.pointer)

    cdef int read(self, int attribute, void* value, size_t size) except -1:
        cdef size_t written
        cdef int status = emulation().cublasLtEmulationDescGetAttribute(
            self.pointer, <c.cublasLtEmulationDescAttributes_t>attribute, value, size, &written
        )
        return check(status, "cublasLtEmulationDescGetAttribute")

    cdef int write(self, int attribute, const void* value, size_t size) except -1:
        cdef int status = emulation().cublasLtEmulationDescSetAttribute(
            self.pointer, <c.cublasLtEmulationDescAttributes_t>attribute, value, size
        )
        return check(status, "cublasLtEmulationDescSetAttribute")


class EmulationAttribute(Attribute):
    """An attribute whose value is an `EmulationDescriptor` or None.

    cuBLASLt stores only the descriptor's address, so the owner keeps the object alive. Reading the
    attribute makes no C call, which would fail before cuBLAS 13.1.
    """

    def __get__(self, AttributeOwner owner, owner_type=None):
        return self if owner is None else owner.buffers.get(self.name)

    def __set__(self, AttributeOwner owner not None, value):
        cdef c.cublasLtEmulationDesc_t pointer = NULL
        if isinstance(value, EmulationDescriptor):
            pointer = (<EmulationDescriptor>value).pointer
        elif value is not None:
            raise TypeError(f"{self.name} is {value!r}: pass an EmulationDescriptor, or None")
        if value is not owner.buffers.get(self.name):
            owner.write(self.number, &pointer, sizeof(pointer))
            owner.buffers[self.name] = value


cdef class MatmulDescriptor(AttributeOwner):
    """The operation: its types, transposes and epilogue. Owns a `cublasLtMatmulDesc_t`.

    Parameters
    ----------
    compute_type : ComputeType
        The precision of the multiplications and of the accumulators.
    scale_type : DataType
        The type of alpha and beta.
    **attributes
        Any ``CUBLASLT_MATMUL_DESC_*`` attribute that this class has as a property, in lower case.
        A pointer is given as a device array, which is then kept alive, or as an address.

    Notes
    -----
    The descriptor holds the bias and scale pointers, so threads that use different pointers need a
    descriptor each.
    """

    compute_type = Attribute(c.CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, "i", ComputeType)
    scale_type = Attribute(c.CUBLASLT_MATMUL_DESC_SCALE_TYPE, "i", DataType)
    pointer_mode = Attribute(c.CUBLASLT_MATMUL_DESC_POINTER_MODE, "i", PointerMode)
    transa = Attribute(c.CUBLASLT_MATMUL_DESC_TRANSA, "i", Operation)
    transb = Attribute(c.CUBLASLT_MATMUL_DESC_TRANSB, "i", Operation)
    epilogue = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE, "I", Epilogue)
    bias_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_BIAS_POINTER, "P")
    bias_batch_stride = Attribute(c.CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, "q")
    bias_data_type = Attribute(c.CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, "i", DataType)
    epilogue_aux_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, "P")
    epilogue_aux_ld = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, "q")
    epilogue_aux_batch_stride = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE, "q")
    epilogue_aux_data_type = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, "i", DataType)
    epilogue_aux_scale_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_SCALE_POINTER, "P")
    epilogue_aux_amax_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER, "P")
    alpha_vector_batch_stride = Attribute(c.CUBLASLT_MATMUL_DESC_ALPHA_VECTOR_BATCH_STRIDE, "q")
    sm_count_target = Attribute(c.CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, "i")
    fast_accum = Attribute(c.CUBLASLT_MATMUL_DESC_FAST_ACCUM, "b", bool)
    a_scale_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, "P")
    b_scale_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, "P")
    c_scale_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, "P")
    d_scale_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, "P")
    amax_d_pointer = Attribute(c.CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, "P")
    a_scale_mode = Attribute(c.CUBLASLT_MATMUL_DESC_A_SCALE_MODE, "i", MatrixScale)
    b_scale_mode = Attribute(c.CUBLASLT_MATMUL_DESC_B_SCALE_MODE, "i", MatrixScale)
    emulation_descriptor = EmulationAttribute(c.CUBLASLT_MATMUL_DESC_EMULATION_DESCRIPTOR, "P")

    def __cinit__(self, compute_type, scale_type, **attributes):
        self.validate({"compute_type": compute_type, "scale_type": scale_type})
        cdef int status = cublaslt().cublasLtMatmulDescCreate(
            &self.pointer, <c.cublasComputeType_t>compute_type, <c.cudaDataType_t>scale_type
        )
        check(status, "cublasLtMatmulDescCreate")
        self.update(attributes)

    def __dealloc__(self):
        if self.pointer != NULL:
            cublaslt().cublasLtMatmulDescDestroy(self.pointer)

    cdef int read(self, int attribute, void* value, size_t size) except -1:
        cdef size_t written
        cdef int status = cublaslt().cublasLtMatmulDescGetAttribute(
            self.pointer, <c.cublasLtMatmulDescAttributes_t>attribute, value, size, &written
        )
        return check(status, "cublasLtMatmulDescGetAttribute")

    cdef int write(self, int attribute, const void* value, size_t size) except -1:
        cdef int status = cublaslt().cublasLtMatmulDescSetAttribute(
            self.pointer, <c.cublasLtMatmulDescAttributes_t>attribute, value, size
        )
        return check(status, "cublasLtMatmulDescSetAttribute")


cdef class MatrixLayout(AttributeOwner):
    """How one matrix is stored, before any transpose. Owns a `cublasLtMatrixLayout_t`.

    Parameters
    ----------
    type : DataType
        The element type.
    rows, cols : int
        The numbers of rows and columns.
    ld : int
        The leading dimension: the stride between columns (rows, under `Order.ROW`), in elements.
    **attributes
        ``order``, ``batch_count``, ``strided_batch_offset`` (in elements) or ``plane_offset``.
    """

    type = Attribute(c.CUBLASLT_MATRIX_LAYOUT_TYPE, "I", DataType)
    rows = Attribute(c.CUBLASLT_MATRIX_LAYOUT_ROWS, "Q")
    cols = Attribute(c.CUBLASLT_MATRIX_LAYOUT_COLS, "Q")
    ld = Attribute(c.CUBLASLT_MATRIX_LAYOUT_LD, "q")
    order = Attribute(c.CUBLASLT_MATRIX_LAYOUT_ORDER, "i", Order)
    batch_count = Attribute(c.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, "i")
    strided_batch_offset = Attribute(c.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, "q")
    plane_offset = Attribute(c.CUBLASLT_MATRIX_LAYOUT_PLANE_OFFSET, "q")

    def __cinit__(self, type, rows, cols, ld, **attributes):
        self.validate({"type": type, "rows": rows, "cols": cols, "ld": ld})
        cdef int status = cublaslt().cublasLtMatrixLayoutCreate(
            &self.pointer, <c.cudaDataType_t>type, rows, cols, ld
        )
        check(status, "cublasLtMatrixLayoutCreate")
        self.update(attributes)

    def __dealloc__(self):
        if self.pointer != NULL:
            cublaslt().cublasLtMatrixLayoutDestroy(self.pointer)

    cdef int read(self, int attribute, void* value, size_t size) except -1:
        cdef size_t written
        cdef int status = cublaslt().cublasLtMatrixLayoutGetAttribute(
            self.pointer, <c.cublasLtMatrixLayoutAttribute_t>attribute, value, size, &written
        )
        return check(status, "cublasLtMatrixLayoutGetAttribute")

    cdef int write(self, int attribute, const void* value, size_t size) except -1:
        cdef int status = cublaslt().cublasLtMatrixLayoutSetAttribute(
            self.pointer, <c.cublasLtMatrixLayoutAttribute_t>attribute, value, size
        )
        return check(status, "cublasLtMatrixLayoutSetAttribute")


cdef class MatmulPreference(AttributeOwner):
    """Limits on the algorithms that the heuristic returns. Owns a `cublasLtMatmulPreference_t`.

    Parameters
    ----------
    **attributes
        ``max_workspace_bytes`` (default 0), ``reduction_scheme_mask`` (default: every scheme),
        ``min_alignment_a_bytes`` and the same for b, c and d (default 256: lower them to the actual
        pointers' alignment), ``max_waves_count`` or ``impl_mask``.
    """

    max_workspace_bytes = Attribute(c.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, "Q")
    reduction_scheme_mask = Attribute(
        c.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, "I", ReductionScheme
    )
    min_alignment_a_bytes = Attribute(c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, "I")
    min_alignment_b_bytes = Attribute(c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, "I")
    min_alignment_c_bytes = Attribute(c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, "I")
    min_alignment_d_bytes = Attribute(c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, "I")
    max_waves_count = Attribute(c.CUBLASLT_MATMUL_PREF_MAX_WAVES_COUNT, "f")
    impl_mask = Attribute(c.CUBLASLT_MATMUL_PREF_IMPL_MASK, "Q")

    def __cinit__(self, **attributes):
        cdef int status = cublaslt().cublasLtMatmulPreferenceCreate(&self.pointer)
        check(status, "cublasLtMatmulPreferenceCreate")
        self.update(attributes)

    def __dealloc__(self):
        if self.pointer != NULL:
            cublaslt().cublasLtMatmulPreferenceDestroy(self.pointer)

    cdef int read(self, int attribute, void* value, size_t size) except -1:
        cdef size_t written
        cdef int status = cublaslt().cublasLtMatmulPreferenceGetAttribute(
            self.pointer, <c.cublasLtMatmulPreferenceAttributes_t>attribute, value, size, &written
        )
        return check(status, "cublasLtMatmulPreferenceGetAttribute")

    cdef int write(self, int attribute, const void* value, size_t size) except -1:
        cdef int status = cublaslt().cublasLtMatmulPreferenceSetAttribute(
            self.pointer, <c.cublasLtMatmulPreferenceAttributes_t>attribute, value, size
        )
        return check(status, "cublasLtMatmulPreferenceSetAttribute")


cdef class Algorithm(AttributeOwner):
    """A kernel and its configuration: an immutable `cublasLtMatmulAlgo_t`.

    Get one from `Handle.heuristics`, `Handle.check` or `Algorithm.from_bytes`. Two algorithms are
    equal when their `to_bytes` are equal.

    Attributes
    ----------
    id, tile_id, stages_id, split_k, reduction_scheme : int
        The ``CUBLASLT_ALGO_CONFIG_*`` attributes; `split_k` is ``SPLITK_NUM``.
    cta_swizzling, custom_option, inner_shape_id, cluster_shape_id : int
        The remaining ``CUBLASLT_ALGO_CONFIG_*`` attributes.
    workspace_bytes : int
        The workspace needed for the problem that was passed to `heuristics` or `check`.
    waves : float
        The number of waves of thread blocks on that problem; 1.0 fills the GPU exactly once.
    """

    id = Attribute(c.CUBLASLT_ALGO_CONFIG_ID, "i")
    tile_id = Attribute(c.CUBLASLT_ALGO_CONFIG_TILE_ID, "I")
    stages_id = Attribute(c.CUBLASLT_ALGO_CONFIG_STAGES_ID, "I")
    split_k = Attribute(c.CUBLASLT_ALGO_CONFIG_SPLITK_NUM, "i")
    reduction_scheme = Attribute(c.CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, "I", ReductionScheme)
    cta_swizzling = Attribute(c.CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, "I")
    custom_option = Attribute(c.CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, "I")
    inner_shape_id = Attribute(c.CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, "H")
    cluster_shape_id = Attribute(c.CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, "H")

    def __init__(self):
        raise TypeError("get an Algorithm from Handle.heuristics or Algorithm.from_bytes")

    @property
    def floating_point_emulation_support(self):
        """Whether the algorithm emulates floating-point arithmetic with narrower types.

        The heuristic may offer native algorithms for an emulated compute type, and this tells them
        apart. It is False before cuBLAS 12.9, which has no emulation.
        """
        if version() < (12, 9):
            return False
        cdef int32_t value = 0
        cdef size_t written
        cdef int status = cublaslt().cublasLtMatmulAlgoCapGetAttribute(
            &self.value, c.CUBLASLT_ALGO_CAP_FLOATING_POINT_EMULATION_SUPPORT, &value,
            sizeof(value), &written,
        )
        check(status, "cublasLtMatmulAlgoCapGetAttribute")
        return value != 0

    @classmethod
    def from_bytes(cls, data):
        """Rebuild an algorithm from `to_bytes`, saved under the same cuBLASLt version.

        Pass the result through `Handle.check` before use. `check` validates it and fills in
        `workspace_bytes` and `waves`, which are 0 until then.
        """
        cdef Algorithm algorithm = Algorithm.__new__(Algorithm)
        cdef bytes raw = memoryview(data).tobytes()
        if len(raw) != sizeof(algorithm.value):
            raise ValueError(
                f"data has {len(raw)} bytes: pass the {sizeof(algorithm.value)} of to_bytes()"
            )
        memcpy(&algorithm.value, <const char*>raw, sizeof(algorithm.value))
        return algorithm

    def to_bytes(self):
        """Return the 64 bytes of the C structure, valid only for this cuBLASLt version."""
        return (<const char*>&self.value)[:sizeof(self.value)]

    def __eq__(self, other):
        if not isinstance(other, Algorithm):
            return NotImplemented
        return self.to_bytes() == other.to_bytes()

    def __hash__(self):
        return hash(self.to_bytes())

    def __reduce__(self):
        return Algorithm.from_bytes, (self.to_bytes(),), (self.workspace_bytes, self.waves)

    def __setstate__(self, state):
        self.workspace_bytes, self.waves = state

    def __repr__(self):
        return (
            f"Algorithm(id={self.id}, tile_id={self.tile_id}, stages_id={self.stages_id}, "
            f"split_k={self.split_k}, reduction_scheme={self.reduction_scheme.name}, "
            f"custom_option={self.custom_option}, workspace_bytes={self.workspace_bytes})"
        )

    cdef int read(self, int attribute, void* value, size_t size) except -1:
        cdef size_t written
        cdef int status = cublaslt().cublasLtMatmulAlgoConfigGetAttribute(
            &self.value, <c.cublasLtMatmulAlgoConfigAttributes_t>attribute, value, size, &written
        )
        return check(status, "cublasLtMatmulAlgoConfigGetAttribute")
