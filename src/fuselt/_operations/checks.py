"""Argument validation. Each error names the argument, its value and how to fix it."""

from contextlib import suppress
from typing import Any

import numpy as np

from fuselt._dtypes import (
    COMPLEXES,
    FLOAT8S,
    INT8,
    INT32,
    REALS,
    Array,
    DType,
    is_integral,
    promote,
)
from fuselt._operations.base import Arrays
from fuselt._problem.activations import IDENTITY, Activation
from fuselt._problem.sizes import Size, static

_FLOATING = "float16, bfloat16, float32 or float64"


def is_from_torch(value: Any) -> bool:
    """Return whether `value` may be a PyTorch dtype, without importing PyTorch."""
    return type(value).__module__ == "torch"


def without_torch(value: Any) -> Any:
    """Convert a PyTorch dtype to its name, which NumPy accepts. Return other values unchanged."""
    return str(value).removeprefix("torch.") if is_from_torch(value) else value


def parse_dtype(name: str, value: Any) -> DType:
    """Return the dtype that an argument names."""
    if value is not None:  # np.dtype(None) would give float64
        with suppress(TypeError, ValueError):
            dtype: DType = np.dtype(without_torch(value))
            return dtype
    raise TypeError(f"{name}={value!r} is not a dtype; pass one such as 'float32'")


def require_real(name: str, dtype: DType) -> None:
    """Raise unless `dtype` is float16, bfloat16, float32 or float64."""
    if dtype not in REALS:
        raise TypeError(f"{name} has dtype {dtype}; convert it to {_FLOATING}")


def require_floating(name: str, dtype: DType) -> None:
    """Raise unless `dtype` is a real or complex floating-point type."""
    if dtype not in COMPLEXES:
        require_real(name, dtype)


def require_numbers(arrays: Arrays) -> None:
    """Raise if any array has a dtype that the kernels cannot read."""
    for name, array in arrays.items():
        dtype = array.dtype
        if not (dtype in REALS or dtype in COMPLEXES or (is_integral(dtype) and dtype.isnative)):
            remedy = (
                "wrap it in fuselt.Quantized" if dtype in FLOAT8S else f"convert it to {_FLOATING}"
            )
            raise TypeError(f"{name} has dtype {dtype}; {remedy}")


def require_not_complex(arrays: Arrays) -> None:
    """Raise unless every array is of an integer type or a real floating-point type."""
    for name, array in arrays.items():
        if not is_integral(array.dtype):
            require_real(name, array.dtype)


def require_dy(dy: Array, shape: tuple[Size, ...]) -> None:
    """Raise unless `dy` can be the gradient of a result of this shape."""
    require_real("dy", dy.dtype)
    if dy.shape != shape:
        raise ValueError(f"dy has shape {dy.shape}; pass the shape of the result, {shape}")


def product_type(arrays: Arrays, first: str, second: str, *, is_bare: bool) -> DType:
    """Return the default output dtype for the product of the operands `first` and `second`.

    `is_bare` means that there is no activation and no scaling, which an int32 output requires.
    """
    types = arrays[first].dtype, arrays[second].dtype
    if types == (INT8, INT8) and is_bare and set(arrays) <= {first, second, "out"}:
        return INT32
    if all(map(is_integral, types)):
        raise TypeError(
            f"{first} and {second} have dtypes {types[0]} and {types[1]}; convert one to a "
            "floating type (int8 by int8 gives int32, with no other operand, scaling or activation)"
        )
    return promote(*types)


def result_type(
    arrays: Arrays, out_dtype: DType | None, default: DType, activation: Activation
) -> DType:
    """Return the validated output dtype: `out_dtype`, else the dtype of `out`, else `default`."""
    for name in activation.array_parameters.values():
        if arrays[name].dtype in COMPLEXES:
            raise TypeError(f"{name} has dtype {arrays[name].dtype}; pass a real array")
    out = arrays.get("out")
    if out is not None and out_dtype is not None and out.dtype != out_dtype:
        raise TypeError(
            f"out has dtype {out.dtype} but out_dtype is {out_dtype}; make them agree or drop one"
        )
    result: DType = out.dtype if out is not None else default if out_dtype is None else out_dtype
    argument = "out_dtype is" if out is None else "out has dtype"
    if default == INT32:
        if result != INT32:
            raise TypeError(
                f"{argument} {result}, but int8 by int8 gives int32; convert afterwards"
            )
    elif result in COMPLEXES:
        if activation is not IDENTITY:
            raise TypeError(
                f"activation={activation.name!r} is not defined for a {result} result; "
                "pass real operands or no activation"
            )
    elif result not in REALS:
        raise TypeError(f"{argument} {result}; use {_FLOATING}, complex64 or complex128")
    else:
        for name, array in arrays.items():
            if array.dtype in COMPLEXES:
                raise TypeError(
                    f"{name} has dtype {array.dtype} but the result is {result}, which would drop "
                    "the imaginary parts; make out or out_dtype complex"
                )
    return result


def result_width(columns: Size, activation: Activation, name: str) -> Size:
    """Return the output's column count for a GEMM with N = `columns`. Gating halves it."""
    if not activation.gated:
        return columns
    if static(columns) % 2:
        raise ValueError(
            f"activation={activation.name!r} splits the product in halves, but {name} gives it "
            f"{columns} columns; pass an even number"
        )
    return static(columns) // 2


def require_layer(weight: Array, bias: Array | None) -> None:
    """Raise if the weight is not a matrix, or if the bias does not match the weight."""
    if len(weight.shape) != 2:
        raise ValueError(
            f"weight has shape {weight.shape}; pass a matrix (out_features, in_features), "
            "or use fuselt.matmul"
        )
    require_bias(bias, weight.shape[0])


def require_bias(bias: Array | None, columns: Size) -> None:
    """Raise unless the bias is absent or has one value for each column."""
    if bias is not None and bias.shape not in ((columns,), (1, columns)):
        raise ValueError(
            f"bias has shape {bias.shape}; pass one value for each column of the product, "
            f"as ({columns},) or (1, {columns})"
        )


def require_broadcast(arrays: Arrays, name: str, shape: tuple[Size, ...]) -> None:
    """Raise if the operand `name` is present and does not broadcast to `shape`."""
    if name not in arrays:
        return
    own = arrays[name].shape
    fits = all(size in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False))
    if len(own) > len(shape) or not fits:
        raise ValueError(f"{name} has shape {own}; pass one that broadcasts to {shape}")


def require_parameters(arrays: Arrays, activation: Activation, shape: tuple[Size, ...]) -> None:
    """Raise if an array parameter of the activation does not broadcast to the output's `shape`."""
    for name in activation.array_parameters.values():
        require_broadcast(arrays, name, shape)
