"""Checking the arrays that a caller passes to be written: their shapes, and that none overlap."""

from types import SimpleNamespace

import numpy as np

from fuselt._dtypes import Array
from fuselt._operations.base import Arrays
from fuselt._problem.sizes import Size
from fuselt._problem.views import View

_MOST_ENUMERATED = 1 << 24


def require_output(arrays: Arrays, name: str, shape: tuple[Size, ...]) -> None:
    """Raise if the caller's output `name` has the wrong shape, is read-only or overlaps itself."""
    if name not in arrays:
        return
    out = arrays[name]
    if out.shape != shape:
        raise ValueError(f"{name} has shape {out.shape}; pass one of shape {shape}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{name} is read-only; pass an array that can be written")
    if not isinstance(out, View) and _overlaps_itself(out):
        raise ValueError(
            f"{name} has shape {out.shape} and strides {out.strides}, so its elements may share "
            "memory; pass an array in which each has its own"
        )


def require_disjoint(arrays: Arrays, first: str, second: str) -> None:
    """Raise if two of the caller's outputs share memory. Interleaved elements are allowed."""
    pair = [arrays[name] for name in (first, second) if name in arrays]
    if (
        len(pair) == 2
        and not isinstance(pair[0], View)
        and np.shares_memory(*map(_at_address, pair))
    ):
        raise ValueError(
            f"{first} and {second} share memory; pass arrays that have no element in common"
        )


def _at_address(array: Array) -> Array:
    """Return a NumPy array with the same address and layout as `array`, for overlap tests.

    The address may be in GPU memory, so the returned array must never be read.
    """
    if isinstance(array, np.ndarray):
        return array
    interface = {
        "data": (array.data.ptr or 1, True),  # an empty array's pointer is null
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(array: Array) -> bool:
    if array.size == 0:
        return False
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach, tangled = array.itemsize, 0
    for index, (stride, size) in enumerate(axes):
        if stride < reach:
            tangled = index + 1
        reach += stride * (size - 1)
    # Axes whose strides interleave do not necessarily collide, so enumerate their offsets to find
    # out.
    offsets = np.zeros(1, np.int64)
    for stride, size in axes[:tangled]:
        if stride == 0 or offsets.size * size > _MOST_ENUMERATED:
            return True
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    return bool((np.diff(np.sort(offsets)) < array.itemsize).any())
