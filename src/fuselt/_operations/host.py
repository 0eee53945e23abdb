"""The `host` backend: the same formulas on NumPy arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fuselt._activations import Activation
from fuselt._dtypes import (
    FLOAT32,
    FORMAT_LIMITS,
    INT8,
    Array,
    DType,
    accumulator,
    epilogue_type,
    storage,
)
from fuselt._operations.base import Arrays, Scalars

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class _NumpyMath:
    """The activations' `Math`."""

    where: Callable[..., Any] = staticmethod(np.where)
    divide: Callable[..., Any] = staticmethod(np.divide)
    exp: Callable[..., Any] = staticmethod(np.exp)
    tanh: Callable[..., Any] = staticmethod(np.tanh)

    def __init__(self, slope: float) -> None:
        self.slope = slope

    def normal_cdf(self, z: Array) -> Array:
        return (0.5 * _erfc(z.astype(np.float64) * -math.sqrt(0.5))).astype(z.dtype)


def multiply(a: Array, b: Array, dtype: DType) -> Array:
    """Return `a @ b`, summed in the accumulator of `dtype`."""
    if dtype == INT8:  # float64 holds these sums exactly, and has a fast product
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)
    wide = accumulator(dtype)
    return a.astype(dtype, copy=False).astype(wide, copy=False) @ b.astype(
        dtype, copy=False
    ).astype(wide, copy=False)


def activate(activation: Activation, z: Array, slope: float) -> Array:
    """Return the activation of `z`."""
    if not activation.gated:
        return activation.value(_NumpyMath(slope), z)
    gate, factor = np.split(z, 2, axis=-1)
    return activation.value(_NumpyMath(slope), gate) * factor


def derive(activation: Activation, z: Array, dy: Array, slope: float) -> Array:
    """Return the gradient of `z`."""
    math = _NumpyMath(slope)
    if not activation.gated:
        return activation.gradient(math, z, dy)
    gate, factor = np.split(z, 2, axis=-1)
    halves = activation.gradient(math, gate, dy * factor), dy * activation.value(math, gate)
    return np.concatenate(halves, axis=-1)


def apply_epilogue(
    product: Array, arrays: Arrays, activation: Activation, scalars: Scalars
) -> None:
    """Fill `out` from the product and whichever of `c`, `bias` and `residual` are there."""
    out = arrays["out"]
    wide = epilogue_type(product.dtype, out.dtype)

    def term(name: str) -> Array:
        return arrays[name].astype(out.dtype).astype(wide)

    def factor(number: complex) -> complex | float:
        return number if number.imag else number.real

    z = np.asarray(product).astype(wide)
    if scalars.alpha != 1:
        z = z * factor(scalars.alpha)
    if "c" in arrays and scalars.beta != 0:
        z = z + term("c") * factor(scalars.beta)
    if "bias" in arrays:
        z = z + term("bias").reshape(z.shape[-1:])
    y = activate(activation, z, scalars.slope)
    out[...] = y + term("residual") if "residual" in arrays else y


def quantize(array: Array, format: DType, *, per_row: bool) -> tuple[Array, Array]:
    """Return the stored values, and the scale with a last axis of 1 if it is per row."""
    values, limit = array.astype(FLOAT32), np.float32(FORMAT_LIMITS[format])
    largest = np.abs(values).max(axis=-1 if per_row else None, keepdims=per_row, initial=0)
    scale = np.where(largest == 0, 1, np.maximum(largest / limit, np.finfo(FLOAT32).tiny))
    quotients = np.clip(values / scale, -limit, limit)
    if format == INT8:
        quotients = np.rint(np.nan_to_num(quotients))
    return quotients.astype(format).view(storage(format)), scale
