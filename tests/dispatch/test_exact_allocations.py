"""Every kernel on arrays with nothing to spare round them, so that memcheck sees any stray access.

CuPy's pool rounds sizes up and packs arrays together, which would hide one.
"""

import numpy as np
import pytest

import fuselt
from support import bfloat16, each, fetch, float16, float32, integers
from support.gpu import cupy
from support.planning import PADDED, SKINNY, UNPADDED

pytestmark = pytest.mark.gpu

SIZES = [(37, 63, 22), (3, 264, 1040), (1029, 133, 6), (301, 3, 130), (1500, 128, 64)]


@pytest.fixture(params=[SKINNY, PADDED, UNPADDED], ids=["skinny", "padded", "unpadded"])
def put(request, follow):
    """Follow a tuned choice, and allocate each array and each scratch block by itself."""
    follow(request.param)
    with cupy.cuda.using_allocator(None):
        yield lambda arrays: [cupy.asarray(array) for array in arrays]


def signs(shape, dtype, seed):
    """Return -1, 0 and 1, whose sums here are exact in every type and order."""
    return np.sign(integers(shape, dtype, seed))


def layer(m, k, n, dtype):
    return [signs(shape, dtype, seed) for seed, shape in enumerate([(m, k), (n, k), (n,), (m, n)])]


def assert_same(actual, expected, tolerance=0):
    wide = [np.asarray(array, np.float64) for array in (fetch(actual), expected)]
    np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


@each("dtype", [float16, float32])
@each("size", SIZES)
def test_products_and_passes(put, size, dtype):
    host = layer(*size, dtype)
    *operands, residual = put(host)
    expected = fuselt.linear(*host[:3], activation="relu", residual=host[3])
    for backend in ("auto", "reference"):
        with fuselt.options(backend=backend):
            assert_same(fuselt.linear(*operands, activation="relu", residual=residual), expected)
    gated = fuselt.linear(*host[:3], activation="swiglu")
    assert_same(fuselt.linear(*operands, activation="swiglu"), gated, 2 * np.finfo(float16).eps)


@each("size", SIZES)
def test_gradients(put, size):
    host = layer(*size, float16)
    results = []
    for *operands, dy in (put(host), host):
        y, backward = fuselt.linear_vjp(*operands, activation=("leaky_relu", 0.5))
        results.append([y, *backward(dy)])
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)


@each("quantize_input", [False, True])
@each("size", [(3, 1056, 77), (40, 96, 5), (270, 202, 33)])
def test_int4_in_groups(put, size, quantize_input):
    host = layer(*size, float16)[:3]
    host[1][:, 0::64], host[1][:, 1::64] = -5, 10  # so that every scale is 1
    results = []
    for x, weight, bias in (put(host), host):
        quantized = fuselt.quantize(weight, "int4", per=(1, 64))
        y = fuselt.linear(x, quantized, bias, quantize_input=quantize_input)
        results.append([quantized.data, quantized.dequantize(), y])
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected, 2**-10)  # x's scales are rounded


@each("per", ["tensor", "row"])
@each("size", SIZES)
def test_quantising(put, size, per):
    host = layer(*size, bfloat16)[:3]
    results = []
    for x, weight, bias in (put(host), host):
        quantized = fuselt.quantize(weight, "int8", per=per)
        y = fuselt.linear(x, quantized, bias, out_dtype=float32)
        results.append([quantized.data, quantized.dequantize(), y])
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected, 2**-16)  # the scales are rounded to float32


def test_splitting_float32(put):
    host = layer(1029, 1001, 1027, float32)[:3]
    with fuselt.options(fp32_precision="bf16x3", backend="cublaslt"):
        assert "fuselt_split_float32" in str(fuselt.explain(fuselt.linear, *put(host)))
        assert_same(fuselt.linear(*put(host)), fuselt.linear(*host))
