"""Ordinary inputs that other libraries get wrong, each with others of its kind.

The traps that need much memory, a graph or batch invariance are in those topics' files.
"""

import functools
import itertools

import numpy as np
import pytest

import fuselt
from support import (
    HALF,
    REAL,
    assert_equal,
    assert_within,
    bfloat16,
    blank,
    check_linear,
    check_matmul,
    each,
    expect_linear,
    fetch,
    float16,
    float32,
    float64,
    integers,
    layer,
)
from support.routes import assert_takes, on_library, splitting_k

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")

WITH_ALGORITHMS = ("auto", "cublaslt")


@each("k", [11528, 14088])
@each("dtype", HALF)
def test_split_k_keeps_the_last_terms(backend, dtype, k):
    for (m, n), stored in itertools.product([(1, 8), (24, 8), (24, 32)], ["c", "transposed"]):
        x = np.zeros((m, k), dtype)
        x[:, :8] = x[:, -8:] = 1
        x, bias = backend.put_all(x, np.zeros(n, dtype))
        weight = backend.put(np.ones((n, k), dtype), stored)
        if backend.name in WITH_ALGORITHMS:  # which may escape the defect by not splitting
            assert_takes(fuselt.explain(fuselt.linear, x, weight, bias), on_library)
        assert_equal(fuselt.linear(x, weight, bias), 16)
        assert_equal(fuselt.linear(x, weight, bias, activation="relu"), 16)
        assert_equal(fuselt.linear(x, weight, out_dtype=float32), 16)
        assert_equal(fuselt.Linear(weight, bias)(x), 16)
        assert_equal(fuselt.matmul(weight, x.T), 16)


@each("size", [(4, 4), (4, 8), (32, 32)])
def test_partial_sums_do_not_overflow(backend, size):
    m, n = size
    weight = np.ones((n, 32768), float16)
    weight[:, 16384:] = -1
    weight, bias = backend.put_all(weight, np.zeros(n, float16))
    largest, round_number = (backend.put(np.full((m, 32768), v, float16)) for v in (65504, 32768))
    if backend.name in WITH_ALGORITHMS:  # the narrowest results may have kernels of their own
        plan = fuselt.explain(fuselt.linear, largest, weight)
        assert_takes(plan, splitting_k if size == (32, 32) else on_library)
    for b in (bias, None):
        assert np.isfinite(fetch(fuselt.linear(largest, weight, b))).all()
        assert_equal(fuselt.linear(round_number, weight, b), 0)


def sums_to_4097(m, k, n, dtype):
    """Return `x` and `weight` whose product is 4097, which both half types round to 4096."""
    used = 2 ** (k.bit_length() - 1)
    weight = np.zeros((n, k))
    weight[:, :used] = 4096 / used
    weight[:, 0] += 1
    return np.ones((m, k), dtype), weight.astype(dtype)


@each(
    "size",
    [(4, 32768, 8), (32, 32768, 32), (40, 64, 48), (33, 67, 35), (2, 64, 520), (8200, 33, 8)],
)
@each("dtype", HALF)
def test_the_bias_is_added_before_rounding(backend, dtype, size):
    m, _, n = size
    x, weight, bias = backend.put_all(*sums_to_4097(*size, dtype), np.full(n, -4096, dtype))
    assert_equal(fuselt.linear(x, weight, bias), 1)
    assert_equal(fuselt.Linear(weight, bias)(x), 1)
    for activation in ("relu", "leaky_relu"):
        assert_equal(fuselt.linear(x, weight, bias, activation=activation), 1)
    assert_equal(fuselt.linear(x, weight, bias, residual=backend.put(np.ones((m, n), dtype))), 2)
    for layout in ("fortran", "stepped", "shifted_1"):
        out = backend.put(blank((m, n), dtype), layout)
        assert_equal(fuselt.linear(x, weight, bias, out=out), 1, f"the {layout} result")


@each("dtype", HALF)
def test_c_and_the_bias_are_added_before_rounding(backend, dtype):
    x, weight = backend.put_all(*sums_to_4097(40, 64, 48, dtype))
    minus, one = backend.put_all(np.full((40, 48), -4096, dtype), np.ones((40, 48), dtype))
    for rows in (slice(None), 0):  # a whole c, and a broadcast one
        assert_equal(fuselt.matmul(x, weight.T, c=minus[rows]), 1)
        assert_equal(fuselt.matmul(x, weight.T, c=minus[rows], bias=one[0]), 2)
        assert_equal(fuselt.matmul(x, weight.T, c=one[rows], bias=minus[0]), 2)


@each("size", [(64, 64, 64), (1, 64, 64), (33, 64, 35)])
def test_scales_have_the_right_type_under_float16_accumulation(backend, size):
    m, k, n = size
    shapes = [(m, k), (n, k), (n,), (m, n)]
    x, weight, bias, c = backend.put_all(*(np.ones(shape, float16) for shape in shapes))
    with fuselt.options(allow_fp16_accumulation=True):
        assert_equal(fuselt.linear(x, weight, bias), 65)
        assert_equal(fuselt.linear(x, weight, bias, activation="relu", residual=c), 66)
        assert_equal(fuselt.linear(x, weight, bias, out_dtype=float32), 65)
        assert_equal(fuselt.matmul(x, weight.T, c=c, alpha=0.5, beta=3, bias=bias), 36)


@each("size", [(4096, 63, 256), (8, 1, 8)])
@each("dtype", REAL)
def test_relu_keeps_nan(backend, dtype, size):
    m, k, n = size
    x = np.ones((m, k), dtype)
    x[0, 0] = np.nan
    x, weight, bias = backend.put_all(x, np.ones((n, k), dtype), np.zeros(n, dtype))
    expected = np.full((m, 1), float(k))
    expected[0] = np.nan
    for b in (bias, None):
        assert_equal(fuselt.linear(x, weight, b, activation="relu"), expected)


@each("dtype", REAL)
def test_relu_keeps_nan_whichever_algorithm_runs(backend, dtype):
    sizes = itertools.product([1, 24, 300], [2, 63, 68, 256, 2056], [1, 30, 136])
    for index, size in enumerate(sizes):
        x, weight, bias = layer(*size, dtype)
        x[-1, -1] = weight[0, 0] = bias[-1] = np.nan
        layouts = {"weight": ["c", "transposed"][index % 2]}
        check_linear(backend, x, weight, bias, activation="relu", layouts=layouts)


@each("size", [(1, 8, 8), (32, 64, 32)])
def test_the_two_gelus_are_different_functions(backend, size):
    m, k, n = size
    x, weight, bias = backend.put_all(
        np.zeros((m, k), float32), np.ones((n, k), float32), np.full(n, -2.7, float32)
    )
    exact = fetch(fuselt.linear(x, weight, bias, activation="gelu"))
    approximate = fetch(fuselt.linear(x, weight, bias, activation="gelu_tanh"))
    assert exact == pytest.approx(-0.0093608, abs=2.7 * 2.0**-21)
    assert approximate == pytest.approx(-0.0088876, abs=2.7 * 2.0**-16)


@each("bias_dtype", REAL)
@each("dtype", HALF)
def test_a_bias_of_another_type_than_the_result(backend, dtype, bias_dtype):
    bias, weight = backend.put_all(np.arange(32).astype(bias_dtype), np.ones((32, 64), dtype))
    for rows, out_dtype in itertools.product([16, 40], [float32, dtype]):
        y = fuselt.linear(
            backend.put(np.zeros((rows, 64), dtype)), weight, bias, out_dtype=out_dtype
        )
        assert y.dtype == out_dtype
        assert_equal(y, np.arange(32))


@each("n", [8, 32])
@each("dtype", [float32, bfloat16])
def test_the_bias_runs_along_the_rows_of_a_square_result(backend, dtype, n):
    x, weight = backend.put_all(np.zeros((n, n), dtype), np.ones((n, n), dtype))
    values = np.arange(1, n + 1).astype(dtype)
    biases = [(values, layout) for layout in ("c", "stepped", "reversed")]
    biases.append((np.broadcast_to(values[2], (n,)), "c"))
    for (bias, layout), order in itertools.product(biases, ["c", "fortran"]):
        out = backend.put(blank((n, n), dtype), order)
        assert_equal(fuselt.linear(x, weight, backend.put(bias, layout), out=out), bias)


def test_out_may_be_the_input(backend):
    x, weight = backend.put_all(np.ones((999, 999), float64), np.ones((999, 999), float64))
    assert fuselt.linear(x, weight, out=x) is x
    assert_equal(x, 999)


@each("size", [(512, 512, 512), (3, 512, 520), (24, 16384, 24), (33, 35, 37)])
@each("dtype", [float16, float32])
def test_what_out_held_is_never_read(backend, dtype, size):
    m, k, n = size
    x, weight, bias = backend.put_all(*(np.ones(s, dtype) for s in [(m, k), (n, k), (n,)]))
    zero = backend.put(np.zeros(n, dtype))
    assert_equal(fuselt.linear(x, weight, out=backend.blank((m, n), dtype)), k)
    y = fuselt.linear(x, weight, zero, activation="relu", out=backend.blank((m, n), dtype))
    assert_equal(y, k)
    y = fuselt.matmul(x, weight.T, alpha=0, beta=2, bias=bias, out=backend.blank((m, n), dtype))
    assert_equal(y, 1)


@functools.cache
def wide_layer():
    x, weight, bias = layer((26, 1), 2560, 5120, float16)
    return {"x": x, "weight": weight, "bias": bias}, expect_linear(x, weight, bias)


@pytest.mark.slow
def test_a_plan_for_aligned_addresses_is_not_used_on_others(backend):
    values, expected = wide_layer()
    values = {**values, "out": blank((26, 1, 5120), float16)}
    aligned = {name: backend.put(array) for name, array in values.items()}
    assert_within(fuselt.linear(**aligned), expected)
    for name, layout in itertools.product(values, ["shifted_1", "shifted_2"]):
        backend.assign(aligned["out"], values["out"])
        y = fuselt.linear(**{**aligned, name: backend.put(values[name], layout)})
        assert_within(y, expected, f"the result with {name} {layout}")


@each("size", [(8, 1, 4), (8, 4, 1), (1, 4, 8), (1, 1, 4), (4, 1, 1), (1, 4, 1), (40, 1, 24)])
@each("dtype", [float16, float32])
def test_axes_of_size_one_in_either_order(backend, dtype, size):
    x, weight, bias = layer(*size, dtype)
    for orders in itertools.product(["c", "fortran"], repeat=3):
        layouts = dict(zip(["x", "weight", "out"], orders, strict=True))
        check_linear(backend, x, weight, bias, layouts=layouts)


@each("dtype", REAL)
def test_empty_operands(backend, dtype):
    x, weight = backend.put_all(np.ones((0, 5), dtype), np.ones((10, 5), dtype))
    assert fuselt.linear(x, weight).shape == (0, 10)
    x, weight, bias = backend.put_all(
        np.ones((3, 0), dtype), np.ones((2, 0), dtype), np.array([-1, 2], dtype)
    )
    assert_equal(fuselt.linear(x, weight, bias, activation="relu"), [[0, 2]] * 3)


@pytest.mark.slow
@each("dtype", [float16, float32])
def test_an_outer_product_with_more_than_32768_columns(backend, dtype):
    x, weight, bias = layer(1024, 1, 32769, dtype)
    y = fetch(fuselt.linear(*backend.put_all(x, weight, bias)))
    bits = np.dtype(f"u{dtype.itemsize}")
    for value in np.unique(x):  # five values, so the whole reference is five rows
        rows = y[x[:, 0] == value]
        assert_within(rows[0], expect_linear(np.array([value]), weight, bias))
        assert (rows.view(bits) == rows[0].view(bits)).all()


@each("dtype", [float16, float32])
def test_a_slice_of_a_row_longer_than_32768(backend, dtype):
    a, b = integers((10, 1), dtype, 1), integers((1, 32769), dtype, 2)
    y = fuselt.matmul(backend.put(a), backend.put(b)[:, 16384:32768])
    assert_equal(y, a * b[:, 16384:32768])


@each("size", [(70001, 2, 3), (3, 2, 70001), (3, 70001, 2), (32769, 8, 8), (8, 8, 32776)])
@each("dtype", [float16, float32])
def test_any_dimension_may_pass_16_bits(backend, dtype, size):
    x, weight, bias = layer(*size, dtype)
    check_linear(backend, x, weight, bias, activation="relu", layouts={"out": "c"})
    check_linear(backend, x, weight, bias, activation="gelu", layouts={"x": "stepped"})


def test_more_than_65535_batches(backend):
    a = backend.tile(np.ones((1, 225, 4), float32), 65536)
    b = backend.tile(np.ones((1, 4, 1), float32), 65536)
    y = fetch(fuselt.matmul(a, b))
    assert y.shape == (65536, 225, 1)
    assert (y == 4).all()


@each("batches", [(65535,), (65537,), (3, 44000)])
@each("dtype", [float16, float32])
def test_each_of_many_batches_gets_its_own_product(backend, dtype, batches):
    a, b = integers((*batches, 2, 3), dtype, 1), integers((batches[-1], 3, 2), dtype, 2)
    check_matmul(backend, a, b, bias=integers((2,), dtype, 3), activation="relu")


@each("size", [(2, 23, 128), (74, 80, 73), (8280, 30, 1), (40, 64, 48), (24, 8200, 24)])
@each("dtype", HALF)
def test_the_bias_is_added_before_rounding_under_gelu(backend, dtype, size):
    m, k, n = size
    weight = np.zeros((n, k), dtype)
    weight[:, 0], weight[:, -1] = 4096, 9  # gelu_tanh(9) is 9
    operands = backend.put_all(np.ones((m, k), dtype), weight, np.full(n, -4096, dtype))
    assert_equal(fuselt.linear(*operands, activation="gelu_tanh"), 9)
