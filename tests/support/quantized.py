"""The quantised formats, and what a product of quantised operands must give."""

import ml_dtypes
import numpy as np

import fuselt
from support import gpu
from support.arrays import fetch
from support.bounds import Arithmetic, Bounded, epsilon, product
from support.data import float32, widen
from support.expected import finish

E4M3, E5M2, INT8 = FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8")
INT4 = "int4"
LARGEST = {E4M3: 448, E5M2: 57344, INT8: 127}
CODES = {E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2, INT8: np.int8}


def require_format(backend, *formats):
    """Skip where the hardware may lack FP8, or its scales per row."""
    if backend.on_gpu and set(formats) != {INT8}:
        gpu.require_capability(90, "FP8 in all its forms")


def encode(values, name):
    """Round to the nearest code, ties to even, and return what `Quantized.data` would hold."""
    if name == INT8:
        return np.rint(values).astype(np.int8)
    return np.asarray(values).astype(CODES[name]).view(np.uint8)


def codes_of(quantized):
    """Return a `Quantized`'s data as float64, unscaled."""
    return widen(fetch(quantized.data).view(CODES[quantized.format]))


def scales_of(quantized):
    """Return its scales as float64, shaped to broadcast over its data."""
    return widen(fetch(quantized.scale))[..., None]


def from_codes(backend, values, scale, name, dtype, layout="c"):
    """Build a `Quantized` as from a checkpoint."""
    data, scale = backend.put(encode(widen(values), name), layout), np.asarray(scale, float32)
    return fuselt.Quantized(data, backend.put(scale), name, dtype)


@np.errstate(all="ignore")
def expect_quantized(x, weight, bias=None, *, activation=None, residual=None, out_dtype=None):
    """Bound `fuselt.linear` of two `Quantized` operands; the others are NumPy arrays."""
    dtype = np.dtype(out_dtype or x.dtype)
    a, b = codes_of(x), codes_of(weight).T
    if x.format == INT8:
        z = Bounded.exactly(a @ b)
    else:
        # Tensor cores keep 13 bits of an FP8 sum. Unless that is left to run on, it moves to a
        # float32 total every 128 terms.
        k = max(len(b), 1)
        run = k if fuselt.get_options().fp8_fast_accumulation else min(k, 128)
        z = product(a, b, Arithmetic(2.0**-13))
        z = Bounded(z.value, z.error * min(1, (run + 4 + k / 1024) / (k + 4)))
    z = z * Bounded.exactly(scales_of(x) * scales_of(weight)[..., 0])
    term = Bounded.exactly(np.zeros(1) if bias is None else bias.astype(dtype).reshape(-1))
    z = (z + term).loosened(4 * epsilon(float32) * (np.abs(z.value) + np.abs(term.value)))
    return finish(z, activation, residual, float32, dtype)
