"""What the default float32 promises on tensor cores, against float64 and against cuBLAS.

docs/precision.md states the contract. Each test runs both ways of splitting the weight.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fuselt
from support import complex64, each, fetch, float32, widen
from support.routes import as_bf16x3, as_exact_parts, in_pieces, taking

pytestmark = pytest.mark.gpu

M, N = 256, 384
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(params=[False, True], ids=["split in the kernel", "presplit"])
def multiply(request, hopper, take):
    """A function that returns `x @ w.T` from the tensor cores."""
    chosen = take("cooperative 128x128", 2, presplits=request.param)

    def product(x, w, route=as_exact_parts):
        with taking(route, *[chosen] * (x.dtype == float32)):
            return fetch(fuselt.linear(*hopper.put_all(x, w)))

    return product


def errors_of(result, x, w):
    """Return the error's norm and its worst value, each relative to the sums of |x||w|."""
    shares = abs(widen(result) - widen(x) @ widen(w).T) / (abs(widen(x)) @ abs(widen(w)).T)
    return np.linalg.norm(shares), shares.max()


def assert_as_accurate_as_cublas(hopper, multiply, x, w):
    with fuselt.options(backend="cublaslt", allow_split_k=False):
        theirs = errors_of(fetch(fuselt.linear(*hopper.put_all(x, w))), x, w)
    ours = errors_of(multiply(x, w), x, w)
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]


def moderate(random, rows, k, *, positive):
    """Return values from 1/2 to 2 in magnitude, which stay normal under any scale used here."""
    return random.uniform(0.5, 2, (rows, k)) * (
        1 if positive else random.choice([-1, 1], (rows, k))
    )


@settings(max_examples=25)
@given(
    seed=SEEDS,
    k=st.sampled_from([32, 33, 64, 250, 1024, 4096]),
    positive=st.booleans(),
    exponent=st.integers(-125, 125),
    of_sums=st.integers(-120, 110),
)
def test_any_magnitude(hopper, multiply, seed, k, positive, exponent, of_sums):
    random = np.random.default_rng(seed)
    x, w = (moderate(random, rows, k, positive=positive) for rows in (M, N))
    x, w = np.ldexp(x, exponent), np.ldexp(w, np.clip(of_sums - exponent, -125, 125))
    assert_as_accurate_as_cublas(hopper, multiply, x.astype(float32), w.astype(float32))


@settings(max_examples=10)
@given(seed=SEEDS, k=st.sampled_from([32, 250, 1024]), spread=st.integers(0, 125))
def test_magnitudes_that_vary_along_a_row(hopper, multiply, seed, k, spread):
    random = np.random.default_rng(seed)
    x, w = (moderate(random, rows, k, positive=False) for rows in (M, N))
    exponents = random.integers(-spread, spread + 1, k)
    x, w = np.ldexp(x, exponents), np.ldexp(w, -exponents)
    assert_as_accurate_as_cublas(hopper, multiply, x.astype(float32), w.astype(float32))


@each("k", [16, 500])
def test_complex64(hopper, multiply, k):
    random = np.random.default_rng(k)
    x, w = (random.normal(size=(rows, 2 * k)).astype(float32).view(complex64) for rows in (M, N))
    assert_as_accurate_as_cublas(hopper, multiply, x, w)


@settings(max_examples=5)
@given(seed=SEEDS)
def test_a_permutation_moves_any_finite_value_exactly(multiply, seed):
    random = np.random.default_rng(seed)
    x = random.integers(0, 2**32, (M, N), np.uint32).view(float32)  # subnormals too
    x[~np.isfinite(x)] = np.finfo(float32).max
    x[::2] = np.where(abs(x[::2]) < 1e20, x[::2], 1)  # these rows never take the slow path
    order = random.permutation(N)
    permutation = np.eye(N, dtype=float32)[order]
    np.testing.assert_array_equal(multiply(x, permutation), x[:, order])
    np.testing.assert_array_equal(multiply(permutation, x), x[:, order].T)


@each("bits", [(9, 9), (16, 2), (2, 16)])
def test_integers_whose_sums_float32_can_hold_are_exact(multiply, bits):
    random = np.random.default_rng(0)
    x, w = (random.integers(-(2**b), 2**b, (n, 64)) for b, n in zip(bits, (M, N), strict=True))
    np.testing.assert_array_equal(multiply(x.astype(float32), w.astype(float32)), x @ w.T)


@each("share", [0.0005, 0.01, 0.3])
@each("precision", ["ieee", "bf16x3"])
def test_infinities_and_nan_are_where_ieee_puts_them(multiply, precision, share):
    random = np.random.default_rng(0)
    x, w = (1e3 * random.normal(size=(rows, 100)).astype(float32) for rows in (M, N))
    for matrix in (x, w):
        for value in (np.inf, -np.inf, 0, 1):
            matrix[random.random(matrix.shape) < share] = value
        matrix[random.random(matrix.shape) < 0.001] = np.nan
    with np.errstate(invalid="ignore"):
        terms = widen(x)[:, None] * widen(w)
        expected, size = terms.sum(-1), abs(terms).sum(-1)
    with fuselt.options(fp32_precision=precision):
        result = multiply(x, w, as_exact_parts if precision == "ieee" else as_bf16x3)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~is_finite], expected[~is_finite])
    bound = (2**-22 if precision == "ieee" else 2**-15) * size[is_finite]
    assert (abs(result[is_finite] - expected[is_finite]) <= bound).all()


def test_complex_infinities_survive_a_cut_of_k(hopper):
    a, b = np.ones((2048, 4352), complex64), np.full((4352, 2048), 1 + 1j, complex64)
    a[0, 0] = np.inf
    with taking(as_exact_parts, in_pieces):
        result = fetch(fuselt.matmul(*hopper.put_all(a, b)))
    assert (result[0] == complex(np.inf, np.inf)).all()
    assert (result[1:] == 4352 + 4352j).all()


def test_a_sum_overflows_only_where_float32_does(multiply):
    x, w = np.zeros((M, 64), float32), np.ones((N, 64), float32)
    x[0, :2], x[1, :2], x[2, :2], x[3, 0] = 3e38, (3e38, -3e38), -3e38, 1e30
    np.testing.assert_array_equal(
        multiply(x, w)[:5, 0], float32.type([np.inf, 0, -np.inf, 1e30, 0])
    )


def test_a_row_keeps_its_bits_beside_one_that_takes_the_slow_path(multiply):
    random = np.random.default_rng(0)
    x, w = (random.normal(size=(rows, 200)).astype(float32) for rows in (M, N))
    alone = multiply(x, w)
    x[::2, ::7], w[::2, ::5] = 1e37, np.inf
    np.testing.assert_array_equal(multiply(x, w)[1::2, 1::2], alone[1::2, 1::2])
