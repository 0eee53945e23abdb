"""Types, and seeded operands as NumPy arrays."""

import math

import ml_dtypes
import numpy as np

float16 = np.dtype(np.float16)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)
complex64 = np.dtype(np.complex64)
complex128 = np.dtype(np.complex128)

HALF = (float16, bfloat16)
REAL = (*HALF, float32, float64)
COMPLEX = (complex64, complex128)

# Larger arrays repeat this many values, to save time. It is prime, so no two rows line up.
_MOST_DRAWS = 262_139


def widen(array):
    """Return the same values as float64 or complex128."""
    array = np.asarray(array)
    return array.astype(complex128 if array.dtype.kind == "c" else float64)


def ones(*shape, dtype=float32):
    return np.ones(shape, dtype)


def _sample(draw, shape, dtype):
    count = min(math.prod(shape), _MOST_DRAWS)
    values = draw(count) + 1j * draw(count) if np.dtype(dtype).kind == "c" else draw(count)
    return np.resize(values.astype(dtype), shape)


def normal(shape, dtype, seed=0, *, scale=1.0):
    """Return normally distributed values that use every bit of the type."""
    rng = np.random.default_rng(seed)
    return _sample(lambda count: rng.standard_normal(count) * scale, shape, dtype)


def integers(shape, dtype, seed=0, *, limit=2, scale=1.0):
    """Return integers from `-limit` to `limit`, times `scale`. Sums of them are exact."""
    rng = np.random.default_rng(seed)
    return _sample(lambda count: rng.integers(-limit, limit + 1, count) * scale, shape, dtype)


def weight_scale(k):
    """Return the power of two that keeps a sum of `k` terms where activations are curved."""
    return 2.0 ** -min(max(k.bit_length() // 2 - 1, 0), 6)


def layer(rows, k, n, dtype, seed=0, *, exact=True):
    """Return `x`, `weight` and `bias`. `rows` is a count, or the leading dimensions.

    Exact data is small multiples of a power of two, where one dropped term shows.
    """
    shape = (*rows, k) if isinstance(rows, tuple) else (rows, k)
    if exact:
        return (
            integers(shape, dtype, (seed, 1)),
            integers((n, k), dtype, (seed, 2), limit=1, scale=weight_scale(k)),
            integers((n,), dtype, (seed, 3), limit=3),
        )
    return (
        normal(shape, dtype, (seed, 1)),
        normal((n, k), dtype, (seed, 2), scale=weight_scale(k)),
        normal((n,), dtype, (seed, 3)),
    )
