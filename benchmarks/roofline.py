"""The GPU's ceilings, measured in the run, and the least time that they leave a layer."""

import functools

import numpy as np

import fuselt
from benchmarks import data, timing
from benchmarks.problems import Shape


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written per microsecond by a large device-to-device copy."""
    source = data.random((2**28,), "float16", seed=0)
    target = data.copy(source)
    copy = functools.partial(target.data.copy_from_device_async, source.data, source.nbytes)
    # Not in a graph, where a copy may be given to a slower engine.
    return 2 * source.nbytes / timing.device_times({"copy": copy}, eager=["copy"])["copy"].median


@functools.cache
def arithmetic_rate(dtype: str) -> float:
    """Operations per microsecond in a large cuBLAS product, at its best: before power limits it."""
    m, k, n = 8192, 4096, 4096
    x, weight, _ = data.operands(m, k, n, dtype)
    with fuselt.options(backend="cublaslt"):
        times = timing.device_times({"product": lambda: fuselt.linear(x, weight)}, rounds=3)
    return 2 * m * k * n / times["product"].best


def floor_us(shape: Shape) -> float:
    """Return the time to do the arithmetic, or to move each array once, whichever is more."""
    m, k, n = shape.m, shape.k, shape.n
    traffic = (m * k + n * k + n + m * shape.width) * np.dtype(shape.dtype).itemsize
    return max(2 * m * k * n / arithmetic_rate(shape.dtype), traffic / copy_bandwidth())
