"""The `host` backend: the same formulas on NumPy arrays."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuselt._dtypes import (
    FLOAT32,
    FORMAT_LIMITS,
    INT8,
    Array,
    DType,
    accumulator,
    storage,
    work_type,
)
from fuselt._operations.base import Arrays, Numbers
from fuselt._problem.activations import Activation
from fuselt._problem.epilogue import ROLES, evaluate, role_of

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class _NumpyMath:
    """The formulas' `Math`, for a result of the type `result`."""

    where: Callable[..., Any] = staticmethod(np.where)
    divide: Callable[..., Any] = staticmethod(np.divide)
    exp: Callable[..., Any] = staticmethod(np.exp)
    exp2: Callable[..., Any] = staticmethod(np.exp2)
    tanh: Callable[..., Any] = staticmethod(np.tanh)
    at_least: Callable[..., Any] = staticmethod(np.maximum)
    add: Callable[..., Any] = staticmethod(np.add)

    def __init__(self, result: DType) -> None:
        self._result = result

    def capped_magnitude(self, z: Array, cap: float) -> Array:
        return np.fmin(np.abs(z), cap)

    def normal_tail(self, distance: Array) -> Array:
        return (0.5 * _erfc(distance.astype(np.float64) * math.sqrt(0.5))).astype(distance.dtype)

    def round_to_result(self, z: Array) -> Array:
        return z.astype(self._result).astype(z.dtype)

    def multiply_add(self, left: Array, right: Array, addend: Array) -> Array:
        return addend + left * right


def multiply(a: Array, b: Array, dtype: DType) -> Array:
    """Return `a @ b`, summed in the accumulator of `dtype`."""
    if dtype == INT8:  # float64 holds these sums exactly, and has a fast product
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)
    wide = accumulator(dtype)
    a, b = (matrix.astype(dtype, copy=False).astype(wide, copy=False) for matrix in (a, b))
    return a @ b


def _branches(activation: Activation, z: Array) -> list[Array]:
    return np.split(z, 2, axis=-1) if activation.gated else [z]


def apply_epilogue(
    product: Array, activation: Activation, arrays: Arrays, scalars: Mapping[str, complex]
) -> None:
    """Fill the epilogue's outputs. Its operands are those of `arrays` and `scalars` with a role."""
    result = arrays["out"].dtype
    product = np.asarray(product).astype(work_type(product.dtype, result))

    def read(name: str, branch: int) -> Array:
        if name in scalars:
            return scalars[name]
        role = role_of(name)
        values = (arrays[name].astype(result) if role.is_addend else arrays[name]).astype(
            product.dtype
        )
        if not role.belongs_to_z:
            return values
        values = values.reshape(values.shape[max(0, values.ndim - product.ndim) :])  # a bias's 1
        return _branches(activation, np.broadcast_to(values, product.shape))[branch]

    names = ROLES.keys() & {*arrays, *scalars}
    outputs = evaluate(_NumpyMath(result), activation, names, _branches(activation, product), read)
    for name, branches in outputs.items():
        values = np.concatenate(branches, axis=-1) if len(branches) > 1 else branches[0]
        arrays[name][...] = np.packbits(values, -1, "little") if role_of(name).is_bits else values


def activation_backward(activation: Activation, z: Array, dy: Array, scalars: Numbers) -> Array:
    """Return the gradient of `z`."""
    parameters = [scalars[name] for name in activation.parameters]
    dz = activation.backward(_NumpyMath(z.dtype), _branches(activation, z), dy, parameters)
    return np.concatenate(dz, axis=-1)


def quantize(array: Array, format: DType, *, per_row: bool) -> tuple[Array, Array]:
    """Return the stored values, and the scale with a last axis of 1 if it is per row."""
    values, limit = array.astype(FLOAT32), np.float32(FORMAT_LIMITS[format])
    largest = np.abs(values).max(axis=-1 if per_row else None, keepdims=per_row, initial=0)
    scale = np.where(largest == 0, 1, np.maximum(largest / limit, np.finfo(FLOAT32).tiny))
    quotients = np.clip(values / scale, -limit, limit)
    if format == INT8:
        quotients = np.rint(np.nan_to_num(quotients))
    return quotients.astype(format).view(storage(format)), scale
