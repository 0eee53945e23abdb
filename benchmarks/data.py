"""Random operands on the GPU, and views of them for PyTorch.

Everything here is a memory copy: each distinct CuPy kernel would cost a compilation.
"""

from typing import Any

import cupy
import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from benchmarks import device

# Large arrays repeat a block of this many values. It is prime, so that rows still differ.
PERIOD = 262_147


def random(
    shape: tuple[int, ...], dtype: str, *, seed: int, scale: float = 1.0, positive: bool = False
) -> cupy.ndarray:
    """Draw normal or uniform [0, 1) values, times scale. A seed is one set in every dtype."""
    device.stream()
    array = cupy.empty(shape, np.dtype(dtype))
    generator = np.random.default_rng(seed)
    draw = generator.random if positive else generator.standard_normal
    block = (draw(min(array.size, PERIOD)) * scale).astype(dtype)
    array.reshape(-1)[: block.size].set(block)
    filled = block.nbytes
    while filled < array.nbytes:
        step = min(filled, array.nbytes - filled)
        (array.data + filled).copy_from_device_async(array.data, step)
        filled += step
    return array


def operands(m: int, k: int, n: int, dtype: str) -> tuple[cupy.ndarray, cupy.ndarray, cupy.ndarray]:
    """Return an input, a weight and a bias, scaled so that the activation sees values near 1."""
    return (
        random((m, k), dtype, seed=1),
        random((n, k), dtype, seed=2, scale=k**-0.5),
        random((n,), dtype, seed=3, scale=0.5),
    )


def copy(array: cupy.ndarray) -> cupy.ndarray:
    """Return a copy of a contiguous array."""
    device.stream()
    result = cupy.empty(array.shape, array.dtype)
    result.data.copy_from_device_async(array.data, array.nbytes)
    return result


def poison(array: cupy.ndarray) -> None:
    """Fill a dense array with ones, which are NaN in every float type.

    Otherwise a result's memory, recycled, would hand the right answer to the next contender.
    """
    array.data.memset_async(0xFF, array.nbytes)


def to_torch(array: cupy.ndarray, dtype: str | None = None) -> Any:
    """View a contiguous array as a tensor, so that both sides read the same addresses."""
    torch = device.load_torch()
    # As bytes, because DLPack between these two does not carry every dtype.
    raw = torch.from_dlpack(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, dtype or array.dtype.name)).view(array.shape)


def to_cupy(result: Any) -> cupy.ndarray:
    """Any contender's result as a CuPy array."""
    if isinstance(result, cupy.ndarray):
        return result
    tensor = result.detach().contiguous()
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), tensor.nbytes, tensor)
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0))
