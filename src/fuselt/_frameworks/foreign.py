"""Other frameworks' CUDA arrays as CuPy views, with our work ordered after the producer's."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fuselt._dtypes import BFLOAT16, E4M3, E5M2, Array, DType, storage
from fuselt._libraries import require_gpu
from fuselt._problem.sizes import static
from fuselt._problem.views import dense_strides
from fuselt._runtime.driver import is_capturing

_DEVICE_MEMORY, _MANAGED_MEMORY = 2, 13  # DLPack's device types
_LEGACY_STREAM, _PER_THREAD_STREAM, _NO_ORDERING = 1, 2, -1
_READ_ONLY, _IS_COPIED = 1, 2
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
    is_copy: bool = False


def as_array(
    name: str, value: Any, *, is_written: bool = False, float8: DType | None = None
) -> Array:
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
    ndarray = getattr(sys.modules.get("cupy"), "ndarray", None)
    if ndarray is not None and isinstance(value, ndarray):
        # A subclass may redefine any attribute, as cupyx.distributed's does.
        plain = value if type(value) is ndarray else ndarray.view(value, type=ndarray)
        if plain.size and not plain.data.ptr:
            raise _no_memory(name, value)
        return plain
    if getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} requires gradients, which fuselt cannot record; pass {name}.detach(), "
            "and use fuselt.linear_vjp for gradients"
        )
    export = _export(name, value)
    if not export.address and 0 not in export.shape:
        raise _no_memory(name, value)
    if is_written and export.is_copy:
        raise ValueError(
            f"{name} is a {type(value).__name__} that exports a copy of itself, so it would not "
            "get the result; pass an array that can be written, or none to get a new one"
        )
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


def _no_memory(name: str, value: Any) -> TypeError:
    return TypeError(
        f"{name} is a {type(value).__name__} that has elements but no memory of its own; pass an "
        f"array that is on one GPU, such as cupy.asarray({name}.get()) for a distributed one"
    )


def _export(name: str, value: Any) -> _Export:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    if hasattr(value, "__dlpack_device__"):
        if value.__dlpack_device__()[0] not in (_DEVICE_MEMORY, _MANAGED_MEMORY):
            raise TypeError(
                f"{name} is a {kind} that is not on a CUDA device; move it there, "
                "or pass NumPy arrays only"
            )
        if getattr(value, "is_neg", bool)():  # PyTorch exports these without their sign
            raise ValueError(f"{name} is negated lazily; pass {name}.resolve_neg()")
        if getattr(value, "is_conj", bool)():
            raise ValueError(f"{name} is conjugated lazily; pass {name}.resolve_conj()")
        return _from_dlpack(name, value)
    if hasattr(value, "__cuda_array_interface__"):
        return _from_interface(name, value)
    raise TypeError(
        f"{name} is a {kind}; pass a CuPy array (cupy.asarray makes one), another CUDA array, "
        "or NumPy arrays only"
    )


def _shared(stream: int) -> int:
    """Return a stream that every framework and thread understands, and that orders `stream`.

    PyTorch refuses the per-thread default stream, and its number means another stream in each
    thread. The legacy stream synchronises with all of those.
    """
    return _LEGACY_STREAM if stream in (0, _PER_THREAD_STREAM) else stream


def _from_dlpack(name: str, value: Any) -> _Export:
    require_gpu()
    import cupy

    stream = cupy.cuda.get_current_stream().ptr
    # A capture cannot wait for work outside it; the graph's launch is what must be ordered.
    ordering = _NO_ORDERING if is_capturing(stream) else _shared(stream)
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
    shape, strides = tuple(tensor.shape[axis] for axis in axes), None
    if tensor.strides:  # CuPy divides a negative stride as if unsigned; wrapping undoes that
        strides = [ctypes.c_int64(tensor.strides[axis] * dtype.itemsize).value for axis in axes]
    address = tensor.data + tensor.byte_offset if tensor.data else 0
    # Any GPU can use managed memory, whose `device_id` is always 0.
    is_managed = tensor.device_type == _MANAGED_MEMORY
    device = cupy.cuda.runtime.getDevice() if is_managed else tensor.device_id
    is_read_only, is_copy = bool(flags & _READ_ONLY), bool(flags & _IS_COPIED)
    return _Export(address, dtype, shape, strides, device, is_read_only, capsule, is_copy)


def _from_interface(name: str, value: Any) -> _Export:
    require_gpu()
    import cupy

    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array; fill its masked elements first")
    ours, theirs = cupy.cuda.get_current_stream(), interface.get("stream")
    theirs = None if theirs is None else _shared(theirs)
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
    strides = export.strides or tuple(
        map(static, dense_strides(export.shape, export.dtype.itemsize))
    )
    reaches = [(size - 1) * stride for size, stride in zip(export.shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + export.dtype.itemsize
    memory = cupy.cuda.UnownedMemory(export.address - before, size, export.owner, export.device)
    pointer = cupy.cuda.MemoryPointer(memory, before)
    return cupy.ndarray(export.shape, export.dtype, pointer, tuple(strides))
