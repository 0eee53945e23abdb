from typing import Any

from fuselt.lt._attributes import Attribute, AttributeOwner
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

class EmulationDescriptor(AttributeOwner):
    strategy: Attribute[EmulationStrategy, int]
    special_values_support: Attribute[SpecialValuesSupport, int]
    fixedpoint_mantissa_control: Attribute[MantissaControl, int]
    fixedpoint_max_mantissa_bit_count: Attribute[int, int]
    fixedpoint_mantissa_bit_offset: Attribute[int, int]
    fixedpoint_mantissa_bit_count_pointer: Attribute[int, Any]
    def __init__(self, **attributes: Any) -> None: ...

class MatmulDescriptor(AttributeOwner):
    compute_type: Attribute[ComputeType, int]
    scale_type: Attribute[DataType, int]
    pointer_mode: Attribute[PointerMode, int]
    transa: Attribute[Operation, int]
    transb: Attribute[Operation, int]
    epilogue: Attribute[Epilogue, int]
    bias_pointer: Attribute[int, Any]
    bias_batch_stride: Attribute[int, int]
    bias_data_type: Attribute[DataType | int, int]
    epilogue_aux_pointer: Attribute[int, Any]
    epilogue_aux_ld: Attribute[int, int]
    epilogue_aux_batch_stride: Attribute[int, int]
    epilogue_aux_data_type: Attribute[DataType | int, int]
    epilogue_aux_scale_pointer: Attribute[int, Any]
    epilogue_aux_amax_pointer: Attribute[int, Any]
    alpha_vector_batch_stride: Attribute[int, int]
    sm_count_target: Attribute[int, int]
    fast_accum: Attribute[bool, int]
    a_scale_pointer: Attribute[int, Any]
    b_scale_pointer: Attribute[int, Any]
    c_scale_pointer: Attribute[int, Any]
    d_scale_pointer: Attribute[int, Any]
    amax_d_pointer: Attribute[int, Any]
    a_scale_mode: Attribute[MatrixScale, int]
    b_scale_mode: Attribute[MatrixScale, int]
    emulation_descriptor: Attribute[EmulationDescriptor | None, EmulationDescriptor | None]
    def __init__(self, compute_type: int, scale_type: int, **attributes: Any) -> None: ...

class MatrixLayout(AttributeOwner):
    type: Attribute[DataType, int]
    rows: Attribute[int, int]
    cols: Attribute[int, int]
    ld: Attribute[int, int]
    order: Attribute[Order, int]
    batch_count: Attribute[int, int]
    strided_batch_offset: Attribute[int, int]
    plane_offset: Attribute[int, int]
    def __init__(self, type: int, rows: int, cols: int, ld: int, **attributes: int) -> None: ...

class MatmulPreference(AttributeOwner):
    max_workspace_bytes: Attribute[int, int]
    reduction_scheme_mask: Attribute[ReductionScheme, int]
    min_alignment_a_bytes: Attribute[int, int]
    min_alignment_b_bytes: Attribute[int, int]
    min_alignment_c_bytes: Attribute[int, int]
    min_alignment_d_bytes: Attribute[int, int]
    max_waves_count: Attribute[float, float]
    impl_mask: Attribute[int, int]
    def __init__(self, **attributes: float) -> None: ...

class Algorithm(AttributeOwner):
    @property
    def id(self) -> int: ...
    @property
    def tile_id(self) -> int: ...
    @property
    def stages_id(self) -> int: ...
    @property
    def split_k(self) -> int: ...
    @property
    def reduction_scheme(self) -> ReductionScheme: ...
    @property
    def cta_swizzling(self) -> int: ...
    @property
    def custom_option(self) -> int: ...
    @property
    def inner_shape_id(self) -> int: ...
    @property
    def cluster_shape_id(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def waves(self) -> float: ...
    @property
    def floating_point_emulation_support(self) -> bool: ...
    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Algorithm: ...
    def to_bytes(self) -> bytes: ...
    def __eq__(self, other: object) -> bool: ...
    def __hash__(self) -> int: ...
