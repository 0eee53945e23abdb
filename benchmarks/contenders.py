"""A generated call as fuselt, PyTorch and CuPy would make it, on operands that they share."""

import functools
from collections.abc import Mapping
from typing import Any

import cupy
import numpy as np

import fuselt
from benchmarks import data, device, peers, timing
from benchmarks.calls import Call
from benchmarks.run import PEER_LENIENCY, Run

POOL_BYTES = 2 << 30
TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 1e-4, "complex64": 1e-4}
DOUBLE_TOLERANCE = 1e-11

Arrays = Mapping[str, Any]


@functools.cache
def _pool(dtype: str) -> tuple[cupy.ndarray, Any]:
    """Return the memory of one type's operands. The values are small, so that no sum overflows."""
    real = {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)
    pool = data.random((POOL_BYTES // np.dtype(real).itemsize,), real, seed=1, scale=0.125)
    device.stream().synchronize()
    return pool.view(dtype), data.to_torch(pool, dtype if real == dtype else real)


def operands_of(call: Call) -> tuple[Arrays, Arrays]:
    """Return the call's operands as CuPy's arrays, and as tensors in the same memory."""
    (pool, reals), start, arrays, tensors = _pool(call.dtype), 0, {}, {}
    flat = reals.view(getattr(device.load_torch(), call.dtype))
    for name, layout in call.operands.items():
        strides = [stride * pool.itemsize for stride in layout.strides]
        memory = pool.data + start * pool.itemsize
        arrays[name] = cupy.ndarray(layout.shape, pool.dtype, memory, strides)
        tensors[name] = flat.as_strided(layout.shape, layout.strides, start)
        span = sum(
            (size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True)
        )
        start += span // 512 * 512 + 512
    return arrays, tensors


def with_fuselt(activation: str | None, operands: Arrays) -> timing.Call:
    given = dict(operands)
    if (dy := given.pop("dy", None)) is not None:
        return lambda: fuselt.linear_vjp(**given, activation=activation)[1](dy)
    function = fuselt.linear if "x" in given else fuselt.matmul
    return functools.partial(function, **given, activation=activation)


def with_torch(activation: str | None, operands: Arrays) -> timing.Call:
    torch = device.load_torch()
    x, weight, bias, residual, dy, a, b, c = map(
        operands.get, ("x", "weight", "bias", "residual", "dy", "a", "b", "c")
    )
    functional, aten = torch.nn.functional, torch.ops.aten
    activate, in_place = peers.torch_activation(activation), peers.torch_in_place(activation)

    def layer() -> Any:
        y = in_place(functional.linear(x, weight, bias))
        return y if residual is None else y.add_(residual)

    def step() -> Any:  # what autograd would launch
        y = activate(z := functional.linear(x, weight, bias))
        saved = y if activation == "tanh" else z
        dz = getattr(aten, f"{activation}_backward")(dy, saved) if activation else dy
        return dz @ weight, dz.T @ x, dz.sum(0)

    def product() -> Any:
        if c is None:
            return a @ b
        return torch.addmm(c, a, b) if a.ndim == 2 else (a @ b).add_(c)

    return product if x is None else layer if dy is None else step


def with_torch_fused(activation: str | None, operands: Arrays) -> timing.Call | None:
    """Return None unless PyTorch can have cuBLASLt add the bias and apply ReLU."""
    x, weight, bias, residual = map(operands.get, ("x", "weight", "bias", "residual"))
    if activation != "relu" or bias is None or not (x.ndim == 2 or x.is_contiguous()):
        return None
    fused, rows = device.load_torch()._addmm_activation, x.flatten(0, -2)

    def layer() -> Any:
        y = fused(bias, rows, weight.T).unflatten(0, x.shape[:-1])
        return y if residual is None else y.add_(residual)

    return layer


def with_cupy(activation: str | None, operands: Arrays) -> timing.Call | None:
    """Return None where CuPy lacks the type, or for more than a product, terms and a last ReLU."""
    a, b, *terms = operands.values()
    is_simple = activation is None or (activation == "relu" and "residual" not in operands)
    if not is_simple or "dy" in operands or a.dtype.name == "bfloat16":
        return None
    b = b.T if "x" in operands else b

    def product() -> cupy.ndarray:
        y = a.dot(b) if b.ndim <= 2 else a @ b
        for term in terms:
            y += term
        return cupy.maximum(y, 0, out=y) if activation else y

    return product


def error_of(result: Any, expected: Any) -> float:
    if isinstance(expected, tuple):
        return max(map(error_of, result, expected))
    if isinstance(result, cupy.ndarray):
        result = data.to_torch(cupy.ascontiguousarray(result)).view(result.shape)
    return float((result - expected).abs().max() / max(expected.abs().max(), 0.1))


def checked(run: Run, call: Call) -> dict[str, timing.Call]:
    """Return the contenders whose result is that of PyTorch in double precision."""
    torch, (arrays, tensors) = device.load_torch(), operands_of(call)
    wide = torch.complex128 if "complex" in call.dtype else torch.float64
    expected = with_torch(call.activation, {n: t.to(wide) for n, t in tensors.items()})()
    contenders = {
        "fuselt": with_fuselt(call.activation, arrays),
        "torch": with_torch(call.activation, tensors),
        "torch fused": with_torch_fused(call.activation, tensors),
        "cupy": with_cupy(call.activation, arrays),
    }
    builders = {name: (lambda f=each: f) for name, each in contenders.items() if each}
    tolerance = TOLERANCES.get(call.dtype, DOUBLE_TOLERANCE) * PEER_LENIENCY ** ("dy" in arrays)
    return run.checked(str(call), builders, lambda result: error_of(result, expected), tolerance)
