"""Other frameworks' CUDA arrays as CuPy views, with our work ordered after the producer's."""

import ctypes
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fuselt._dtypes import BFLOAT16, E4M3, E5M2, Array, DType, storage
from fuselt._libraries import require_gpu
from fuselt._planning.views import dense_strides
from fuselt._runtime.driver import is_capturing

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's device and managed memory
_LEGACY_STREAM, _NO_ORDERING = 1, -1
_READ_ONLY = 1
_KINDS = {0: "int", 1: "uint", 2: "float", 5: "complex"}
_SPECIAL_TYPES = {4: BFLOAT16, 6: np.dtype(bool), 10: E4M3, 12: E5M2}


class _Tensor(ctypes.Structure):
    _fields_: ClassVar = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _VersionedTensor(ctypes.Structure):
    _fields_: ClassVar = [
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Export(NamedTuple):
    """What a protocol tells. `owner` keeps the memory alive; a device of -1 is looked up."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: Sequence[int] | None
    device: int
    is_read_only: bool
    owner: object


def adopt(name: str, value: Any, *, is_written: bool = False, float8: DType | None = None) -> Array:
    """Return `value` as a NumPy or CuPy array on the same memory.

    An array of the format `float8` is returned as its bytes.
    """
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise TypeError(f"{name} is a masked array; pass {name}.filled(...)")
        array = np.asarray(value)
        return (
            array.view(storage(array.dtype))
            if float8 is not None and array.dtype == float8
            else array
        )
    if type(value).__module__.partition(".")[0] == "cupy" and hasattr(value, "strides"):
        return value
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} requires gradients, which fuselt cannot record; pass {name}.detach(), "
            "and use fuselt.linear_vjp for gradients"
        )
    export = _export(name, value)
    is_immutable = type(value).__module__.startswith("jax")  # its DLPack export does not say so
    if is_written and (export.is_read_only or is_immutable):
        raise ValueError(
            f"{name} is a read-only or immutable {type(value).__name__}; pass an array that can "
            "be written, or none to get a new one"
        )
    if float8 is not None and export.dtype == float8:
        export = export._replace(dtype=storage(float8))
    elif export.dtype in (E4M3, E5M2):
        raise TypeError(
            f"{name} has dtype {export.dtype}; wrap it in fuselt.Quantized of that format"
        )
    return _view(export)


def _export(name: str, value: Any) -> _Export:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    if hasattr(value, "__dlpack_device__"):
        if value.__dlpack_device__()[0] not in _CUDA_DEVICE_TYPES:
            raise TypeError(
                f"{name} is a {kind} that is not on a CUDA device; move it there, "
                "or pass NumPy arrays only"
            )
        if getattr(value, "is_neg", bool)():  # PyTorch exports these without their sign
            raise ValueError(f"{name} is negated lazily; pass {name}.resolve_neg()")
        return _from_dlpack(name, value)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_interface(name, value)
    raise TypeError(
        f"{name} is a {kind}; pass a CuPy array (cupy.asarray makes one), another CUDA array, "
        "or NumPy arrays only"
    )


def _from_dlpack(name: str, value: Any) -> _Export:
    require_gpu()
    import cupy

    stream = cupy.cuda.get_current_stream().ptr
    # A capture cannot wait for work outside it; the graph's launch is what must be ordered.
    ordering = _NO_ORDERING if is_capturing(stream) else stream or _LEGACY_STREAM
    try:
        capsule = value.__dlpack__(stream=ordering, max_version=(1, 0))
    except TypeError:
        capsule = value.__dlpack__(stream=ordering)
    # The capsule is left unconsumed, so that it releases the tensor when it goes.
    label = _capsule_name(capsule)
    pointer, flags = _capsule_pointer(capsule, label), 0
    if label == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(pointer)
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor = _Tensor.from_address(pointer)
    if tensor.lanes != 1 or tensor.code not in _KINDS | _SPECIAL_TYPES:
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to a floating type")
    dtype = _SPECIAL_TYPES.get(tensor.code)
    dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits}") if dtype is None else dtype
    axes = range(tensor.ndim)
    strides = [tensor.strides[axis] * dtype.itemsize for axis in axes] if tensor.strides else None
    address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[i] for i in axes)
    return _Export(
        address, dtype, shape, strides, tensor.device_id, bool(flags & _READ_ONLY), capsule
    )


def _from_interface(name: str, value: Any) -> _Export:
    require_gpu()
    import cupy

    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array; fill its masked elements first")
    ours, theirs = cupy.cuda.get_current_stream(), interface.get("stream")
    if theirs not in (None, ours.ptr or _LEGACY_STREAM) and not is_capturing(ours.ptr):
        ready = cupy.cuda.Event(disable_timing=True)
        cupy.cuda.runtime.eventRecord(ready.ptr, theirs)
        ours.wait_event(ready)
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and "bfloat16" in str(getattr(value, "dtype", "")):
        dtype = BFLOAT16  # the protocol has no name for it
    address, is_read_only = interface["data"]
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return _Export(address or 0, dtype, shape, strides, -1, is_read_only, value)


def _view(export: _Export) -> Array:
    import cupy

    if 0 in export.shape:
        return cupy.ndarray(export.shape, export.dtype)
    strides = export.strides or dense_strides(export.shape, export.dtype.itemsize)
    reaches = [(size - 1) * stride for size, stride in zip(export.shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + export.dtype.itemsize
    memory = cupy.cuda.UnownedMemory(export.address - before, size, export.owner, export.device)
    pointer = cupy.cuda.MemoryPointer(memory, before)
    return cupy.ndarray(export.shape, export.dtype, pointer, tuple(strides))
