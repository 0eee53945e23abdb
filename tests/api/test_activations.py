"""Every activation: one function on every backend, right out to the ends of the number line."""

import ml_dtypes
import numpy as np
import pytest

import fuselt
from support import (
    ACTIVATIONS,
    GATED,
    POINTWISE,
    REAL,
    assert_equal,
    assert_within,
    bfloat16,
    check_linear,
    each,
    expect_linear,
    fetch,
    float16,
    float32,
    float64,
    layer,
    normal,
    result_shape,
    widen,
)

AT_MINUS_ONE_AND_TWO = {
    "relu": [0, 2],
    "leaky_relu": [-0.01, 2],
    "gelu": [-0.158655253931, 1.954499736104],
    "gelu_tanh": [-0.158808009392, 1.954597694088],
    "silu": [-0.268941421370, 1.761594155956],
    "sigmoid": [0.268941421370, 0.880797077978],
    "tanh": [-0.761594155956, 0.964027580076],
    "mish": [-0.303401461374, 1.943958959534],
}


def apply(backend, activation, values):
    """Return the activation of `values`, which a layer passes on as its bias, 16 times each."""
    bias = np.repeat(values, 16)
    x, weight = np.zeros((20, 8), bias.dtype), np.ones((len(bias), 8), bias.dtype)
    y = fetch(fuselt.linear(*backend.put_all(x, weight, bias), activation=activation))
    assert_equal(y, np.repeat(y[0, ::16], 16))
    return widen(y[0, ::16])


@each("activation", POINTWISE)
def test_known_values(backend, activation):
    y = apply(backend, activation, np.array([-1.0, 2.0]))
    assert y.tolist() == pytest.approx(AT_MINUS_ONE_AND_TWO[activation], abs=1e-12)


@each("activation", GATED)
def test_the_first_half_gates_the_second(backend, activation):
    y = apply(backend, activation, np.array([-1.0, 2.0, 10.0, -100.0]))
    gate = AT_MINUS_ONE_AND_TWO[GATED[activation]]
    assert y.tolist() == pytest.approx([10 * gate[0], -100 * gate[1]], abs=1e-10)


@each("activation", ACTIVATIONS)
@each("dtype", REAL)
def test_the_whole_curve(backend, dtype, activation):
    """The sums are exact, so the activation's own error is all that is allowed."""
    x = (np.arange(-96, 96) / 4).reshape(-1, 1) * np.eye(1, 8)
    weight, bias = np.ones((32, 8)), np.arange(32) / 128
    values = [array.astype(dtype) for array in (x, weight, bias)]
    check_linear(backend, *values, activation=activation)


@each("activation", ACTIVATIONS)
def test_with_a_residual_at_aligned_and_odd_widths(backend, activation):
    for dtype, (m, k, n) in [
        (float32, (24, 48, 64)),
        (float16, (24, 48, 64)),
        (float16, (19, 33, 54)),
    ]:
        residual = normal(result_shape((m, n), activation), dtype, 4)
        values = layer(m, k, n, dtype, exact=False)
        check_linear(
            backend, *values, activation=activation, residual=residual, layouts={"out": "c"}
        )


@each("dtype", [float16, float64])
def test_each_call_has_its_own_slope(backend, dtype):
    values = layer(20, 24, 32, dtype)
    for slope in (0.2, 0, 1, -0.5, 3.0, np.float32(0.25), 0.01):
        check_linear(backend, *values, activation=("leaky_relu", slope))
    check_linear(backend, *values, activation="leaky_relu")


def large(dtype):
    """Return arguments from where float32's exp overflows to the type's largest."""
    largest = float(ml_dtypes.finfo(dtype).max)
    candidates = [89, 128, 712, 1e4, 1e10, 1e14, 1e20, 1e30, 1e120, 1e200, largest]
    return np.array([value for value in candidates if value <= largest]).astype(dtype)


@each("activation", POINTWISE)
@each("dtype", REAL)
def test_large_arguments_saturate(backend, dtype, activation):
    z = widen(large(dtype))
    if (activation, dtype) == ("gelu_tanh", bfloat16) and backend.name in ("auto", "cublaslt"):
        z = z[z < 2.0**127]  # a stated limit: the library's epilogue doubles before it halves
    above, below = np.split(apply(backend, activation, np.concatenate([z, -z]).astype(dtype)), 2)
    ulps = 4 * float(ml_dtypes.finfo(dtype).eps)
    top = np.ones_like(z) if activation in ("sigmoid", "tanh") else z
    bottom = {"tanh": -top, "leaky_relu": -0.01 * z}.get(activation, np.zeros_like(z))
    assert above == pytest.approx(top, rel=ulps)
    assert below == pytest.approx(bottom, rel=ulps, abs=1e-30)  # 89 * exp(-89) is 2e-37


@each("activation", GATED)
@each("dtype", REAL)
def test_large_gates_saturate(backend, dtype, activation):
    z = widen(large(dtype))
    values = np.concatenate([z, -z, np.full(2 * len(z), 0.5)]).astype(dtype)
    expected = np.concatenate([z / 2, np.zeros_like(z)])
    ulps = 4 * float(ml_dtypes.finfo(dtype).eps)
    assert apply(backend, activation, values) == pytest.approx(expected, rel=ulps, abs=1e-30)


@each("activation", POINTWISE)
@each("dtype", REAL)
def test_infinities_and_nan(backend, dtype, activation):
    values = np.array([np.inf, -np.inf, np.nan, 0] * 4).astype(dtype)
    y = apply(backend, activation, values).reshape(4, 4)
    assert_equal(y[:, 0], 1 if activation in ("sigmoid", "tanh") else np.inf)
    limits = {"relu": 0, "leaky_relu": -np.inf, "sigmoid": 0, "tanh": -1}
    if activation in limits:
        assert_equal(y[:, 1], limits[activation])
    else:  # infinity times a gate of zero
        assert ((y[:, 1] == 0) | np.isnan(y[:, 1])).all()
    assert_equal(y[:, 2], np.nan)
    assert y[:, 3] == pytest.approx(0.5 if activation == "sigmoid" else 0, abs=2.0**-21)


@each("activation", ACTIVATIONS)
@each("dtype", [float16, float32])
def test_nan_spreads_exactly_as_far_as_it_should(backend, dtype, activation):
    for rows in (3, 24):
        x, weight, bias = layer(rows, 72, 48, dtype)
        residual = normal(result_shape((rows, 48), activation), dtype, 4)
        x[1, 70] = weight[5, 0] = weight[40, 9] = bias[11] = residual[2, 20] = np.nan
        expected = expect_linear(x, weight, bias, activation=activation, residual=residual)
        *arrays, residual = backend.put_all(x, weight, bias, residual)
        assert_within(fuselt.linear(*arrays, activation=activation, residual=residual), expected)
