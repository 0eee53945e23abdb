"""`fuselt.linear_vjp`: values and gradients."""

import ml_dtypes
import numpy as np
import pytest

import fuselt
from support import (
    ACTIVATIONS,
    HALF,
    POINTWISE,
    REAL,
    assert_equal,
    assert_within,
    bfloat16,
    blank,
    check_vjp,
    each,
    expect_gradients,
    fetch,
    float16,
    float32,
    float64,
    integers,
    layer,
    normal,
    on,
    result_shape,
    same_bits,
    widen,
)
from support.checks import derivative

EVERY = [None, *ACTIVATIONS, ("leaky_relu", -0.5)]


def test_a_small_layer_by_hand(backend):
    x, weight, bias, dy = backend.put_all(
        np.float32([[1, 2], [3, -4]]),
        np.float32([[1, 0], [0, 1], [1, 1]]),
        np.float32([0, 1, 0]),
        np.float32([[1, 2, 3], [4, 5, 6]]),
    )
    y, backward = fuselt.linear_vjp(x, weight, bias, activation="relu")
    gradients = backward(dy)
    assert isinstance(gradients, fuselt.Gradients)
    assert_equal(y, [[1, 3, 3], [3, 0, 0]])
    assert_equal(gradients.x, [[4, 5], [4, 0]])
    assert_equal(gradients.weight, [[13, -14], [2, 4], [3, 6]])
    assert_equal(gradients.bias, [5, 2, 3])


@each("activation", EVERY)
@each("dtype", REAL)
def test_every_activation_matches_float64(backend, dtype, activation):
    for rows, k, n, exact in [((40,), 48, 64, True), ((3, 7), 19, 38, False)]:
        dy = (integers if exact else normal)(result_shape((*rows, n), activation), dtype, 5)
        check_vjp(backend, *layer(rows, k, n, dtype, exact=exact), dy, activation=activation)


@each("activation", EVERY)
@on("host", "auto")
def test_float64_gradients_match_finite_differences(backend, activation):
    values = list(layer(9, 6, 8, float64, exact=False))
    dy = normal(result_shape((9, 8), activation), float64, 5)
    _, backward = fuselt.linear_vjp(*backend.put_all(*values), activation=activation)
    gradients = backward(backend.put(dy))

    def loss(index, change):
        moved = [array + change if i == index else array for i, array in enumerate(values)]
        return np.sum(dy * fetch(fuselt.linear(*backend.put_all(*moved), activation=activation)))

    # A central difference is off by about step**2 for curvature and 1e-16 / step for rounding,
    # for each of the 72 terms of the loss.
    step = 1e-6
    for index, name in enumerate(["x", "weight", "bias"]):
        for seed in range(3):
            direction = normal(values[index].shape, float64, (6, seed))
            slope = (loss(index, step * direction) - loss(index, -step * direction)) / (2 * step)
            predicted = np.sum(fetch(getattr(gradients, name)) * direction)
            assert predicted == pytest.approx(slope, abs=1e-7), name


@each("activation", [None, "relu", "gelu", "swiglu"])
@each("size", [((), 8, 6), (1, 1, 2), (1, 72, 40), (40, 1, 2), (33, 264, 2), (300, 72, 520)])
def test_sizes_with_and_without_a_bias(backend, size, activation):
    x, weight, bias = layer(*size, float16)
    dy = integers(result_shape((*x.shape[:-1], len(weight)), activation), float16, 5)
    for b in (None, bias, bias[None]) if len(weight) < 100 else [bias]:
        check_vjp(backend, x, weight, b, dy, activation=activation)


@each("activation", [None, "relu", "geglu"])
@each("size", [(0, 8, 6), ((2, 0), 8, 6), (5, 0, 6), (5, 8, 0)])
def test_empty_operands_give_zero_gradients(backend, size, activation):
    x, weight, bias = layer(*size, float16)
    dy = integers(result_shape((*x.shape[:-1], len(weight)), activation), float16, 5)
    check_vjp(backend, x, weight, bias, dy, activation=activation)
    given = {"dweight": blank(weight.shape, float32), "dbias": blank(bias.shape, float32)}
    check_vjp(backend, x, weight, bias, dy, activation=activation, **given)
    given = {"dweight": normal(weight.shape, float32, 6), "dbias": normal(bias.shape, float32, 7)}
    check_vjp(backend, x, weight, bias, dy, activation=activation, **given, accumulate=True)


@each("layout", ["transposed", "odd", "stepped", "reversed", "shifted_1"])
@each("activation", [None, "relu", "swiglu"])
def test_any_layout_of_each_operand(backend, activation, layout):
    values = layer((3, 8), 40, 48, float16)
    dy = integers(result_shape((3, 8, 48), activation), float16, 5)
    for name in ("x", "weight", "bias", "dy"):
        check_vjp(backend, *values, dy, activation=activation, layouts={name: layout})


@each("activation", [None, "relu"])
def test_the_gradient_of_a_sum_is_broadcast_ones(backend, activation):
    dy = np.broadcast_to(float32.type(1), (3, 8, 48))
    check_vjp(backend, *layer((3, 8), 40, 48, float32), dy, activation=activation)


@each("shape", [(1, 4104), (7, 70001), (33, 1), (300, 264), (4099, 33), (70001, 1), (70001, 8)])
@each("dtype", [bfloat16, float32])
@on("host", "auto")
def test_the_bias_gradient_is_exact_at_every_kind_of_shape(backend, dtype, shape):
    x, weight, bias = layer(shape[0], 8, shape[1], dtype)
    dy = integers(shape, dtype, 5)
    active = widen(x) @ widen(weight).T + widen(bias) > 0
    arrays, seeds = backend.put_all(x, weight, bias), [backend.put(dy), backend.put(dy, "fortran")]
    for activation, passed in [(None, widen(dy)), ("relu", widen(dy) * active)]:
        _, backward = fuselt.linear_vjp(*arrays, activation=activation)
        for seed in seeds:
            dbias = backend.blank(bias.shape, float32)
            backward(seed, needs=("bias",), dbias=dbias)
            assert_equal(dbias, passed.sum(axis=0))


@each("dtype", HALF)
def test_sums_over_rows_are_taken_in_float32(backend, dtype):
    """In a half type, adding ones stops at 256 or 2048."""
    x, weight, bias, dy = (
        np.ones(shape, dtype) for shape in [(8192, 24), (24, 24), 24, (8192, 24)]
    )
    gradients = fuselt.linear_vjp(*backend.put_all(x, weight, bias))[1](backend.put(dy))
    assert_equal(gradients.weight, 8192)
    assert_equal(gradients.bias, 8192)


@each("activation", [None, "gelu"])
@each("size", [(20011, 40, 24), (600, 136, 1032)])
@on("auto", "gemm")
def test_gradients_have_the_same_bits_on_every_run(backend, size, activation):
    arrays = backend.put_all(*layer(*size, float32, exact=False))
    dy = backend.put(normal(size[::2], float32, 5))
    first, *rest = (fuselt.linear_vjp(*arrays, activation=activation)[1](dy) for _ in range(4))
    for name in ("x", "weight", "bias"):
        assert all(same_bits(getattr(other, name), getattr(first, name)) for other in rest), name


@each("dtype", [float16, float64])
def test_the_derivative_at_a_kink_is_the_left_one(backend, dtype):
    z = np.array([-1, -0.0, 0, 2.0**-14, 1], dtype)
    assert_equal(derivative(backend, "relu", z), [0, 0, 0, 1, 1])
    for slope in (0.25, -0.25, 0):
        assert_equal(derivative(backend, ("leaky_relu", slope), z), [slope] * 3 + [1, 1])


@each("activation", POINTWISE)
@each("dtype", REAL)
@on("host", "auto")
def test_derivatives_saturate_at_large_arguments(backend, dtype, activation):
    largest = float(ml_dtypes.finfo(dtype).max)
    z = np.array(
        [value for value in (89, 712, 1e4, 1e14, 1e20, 1e120, largest) if value <= largest]
    )
    above, below = np.split(
        derivative(backend, activation, np.concatenate([z, -z]).astype(dtype)), 2
    )
    epsilon = float(ml_dtypes.finfo(dtype).eps)
    assert above == pytest.approx(0 if activation in ("sigmoid", "tanh") else 1, abs=4 * epsilon)
    assert below == pytest.approx(0.01 * (activation == "leaky_relu"), rel=epsilon, abs=1e-30)


@each("activation", [None, "gelu"])
@on("host", "auto")
def test_nan_in_dy_reaches_its_row_and_column_only(backend, activation):
    values, dy = layer(24, 40, 32, float16), integers((24, 32), float16, 5)
    dy[3, 5] = np.nan
    check_vjp(backend, *values, dy, activation=activation)


@each("types", [(float16, float32), (float32, bfloat16)])
@on("host", "auto")
def test_each_gradient_has_the_type_of_its_operand(backend, types):
    x, weight, bias = layer(24, 40, 32, float32)
    values, dy = (x.astype(types[0]), weight.astype(types[1]), bias), integers((24, 32), float32, 5)
    gradients = fuselt.linear_vjp(*backend.put_all(*values), activation="relu")[1](backend.put(dy))
    for name, expected in expect_gradients(*values, dy, activation="relu").items():
        assert_within(getattr(gradients, name), expected, name)


@on("host", "auto")
def test_a_float32_bias_under_half_matrices_has_a_float32_gradient(backend):
    x, weight, bias = layer(24, 40, 32, float16)
    check_vjp(backend, x, weight, bias.astype(float32), integers((24, 32), float16, 5))
