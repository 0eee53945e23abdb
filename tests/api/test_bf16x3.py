"""float32 as three bfloat16 products: nearly float32's accuracy, and only where that is faster."""

import numpy as np
import pytest

import fuselt
from support import (
    DEVICES,
    assert_within,
    check_linear,
    check_matmul,
    check_vjp,
    each,
    expect_linear,
    fetch,
    float32,
    gpu,
    layer,
    normal,
    on,
    relative_error,
    result_shape,
    same_bits,
    widen,
)
from support.routes import as_bf16x3, assert_training_takes, taking

pytestmark = pytest.mark.slow

LARGE = (2048, 768, 1024)


@pytest.fixture(autouse=True)
def _bf16x3():
    with fuselt.options(fp32_precision="bf16x3"):
        yield


def sampled_error(result, a, b, bias=0):
    """Return the relative error norm of `a @ b + bias`, on a grid that reaches both far edges."""
    rows, columns = (np.linspace(0, size - 1, 96).astype(int) for size in result.shape)
    exact = widen(a[rows]) @ widen(b[:, columns]) + np.broadcast_to(bias, result.shape[1:])[columns]
    return relative_error(fetch(result)[np.ix_(rows, columns)], exact)


@each("size", [(4096, 768, 3072), (4096, 4096, 4096), (2051, 1001, 1023)])
@on("cublaslt", "hopper")
def test_the_error_on_normal_data(backend, size):
    x, weight, bias = layer(*size, float32, exact=False)
    arrays = backend.put_all(x, weight, bias)
    with taking(as_bf16x3):
        assert sampled_error(fuselt.linear(*arrays), x, weight.T, bias) <= 1e-5
        assert sampled_error(fuselt.Linear(*arrays[1:])(arrays[0]), x, weight.T, bias) <= 1e-5


@each("size", [(1024, 16384, 1024), (384, 16384, 384)])
@on("cublaslt", "hopper")
def test_the_error_of_a_long_sum_of_positive_terms(backend, size):
    m, k, n = size
    x, weight = np.split(np.random.default_rng(0).random((m + n, k), float32), [m])
    arrays = backend.put_all(x, weight)
    with taking(as_bf16x3):
        assert sampled_error(fuselt.linear(*arrays), x, weight.T) <= 2e-5
        assert sampled_error(fuselt.Linear(arrays[1])(arrays[0]), x, weight.T) <= 2e-5


@on("cublaslt", "hopper")
def test_the_error_of_the_gradients(backend):
    x, weight, _ = layer(4096, 768, 3072, float32, exact=False)
    dy = normal((4096, 3072), float32, 5)
    *arrays, seed = backend.put_all(x, weight, dy)
    assert_training_takes(*arrays, seed, as_bf16x3)
    gradients = fuselt.linear_vjp(*arrays)[1](seed)
    assert sampled_error(gradients.x, dy, weight) <= 1e-5
    assert sampled_error(gradients.weight, dy.T, x) <= 1e-5


@on("auto")
def test_it_runs_only_where_it_is_faster(backend):
    gpu.require_hopper("where splitting pays")
    for size, split in [((4096, 768, 3072), True), ((24, 32, 24), False), ((1, 1024, 1024), False)]:
        x, weight, bias = backend.put_all(*layer(*size, float32, exact=False))
        assert as_bf16x3(fuselt.explain(fuselt.linear, x, weight, bias)) == split
        allowed, gradients = fuselt.linear(x, weight, bias), fuselt.linear_vjp(x, weight)[1]
        with fuselt.options(fp32_precision="ieee"):
            y, ieee_gradients = fuselt.linear(x, weight, bias), fuselt.linear_vjp(x, weight)[1]
        assert same_bits(allowed, y) != split
        assert same_bits(gradients(y).weight, ieee_gradients(y).weight) != split


@on("host", *DEVICES)
def test_it_is_a_permission_on_every_backend(backend):
    size = (1024, 512, 1024) if backend.on_gpu else (64, 512, 64)
    routes = [as_bf16x3] if backend.name in ("auto", "cublaslt", "hopper") else []
    with taking(*routes):
        check_linear(backend, *layer(*size, float32, exact=False), activation="relu")


@each("activation", [None, "gelu_tanh", "silu", "swiglu"])
@on("cublaslt", "hopper")
def test_epilogues(backend, activation):
    residual = normal(result_shape(LARGE[::2], activation)[1:], float32, 4)
    values = layer(*LARGE, float32)
    with taking(as_bf16x3):
        check_linear(
            backend, *values, activation=activation, residual=residual, layouts={"out": "c"}
        )


@each("layout", ["transposed", "odd", "reversed"])
@on("cublaslt", "hopper")
def test_both_parts_of_each_value_count_in_any_layout(backend, layout):
    """Values of 12 bits times values of two: the three products then give the exact sum."""
    x, weight, _ = layer(*LARGE, float32)
    for first, second in [(x * 2049, weight), (x, weight * 2049)]:
        with taking(as_bf16x3):
            y = fuselt.linear(backend.put(first, layout), backend.put(second, layout))
        assert sampled_error(y, first, second.T) == 0


@on("cublaslt", "hopper")
def test_a_long_sum_applies_its_epilogue_once(backend):
    x, weight, bias = layer(512, 8200, 1024, float32)
    c = normal((512, 1024), float32, 4).round()
    settings = {"alpha": 0.5, "beta": -2, "activation": "relu", "layouts": {"out": "c"}}
    with taking(as_bf16x3):
        check_matmul(backend, x, weight.T, c=c, bias=bias, **settings)


@on("cublaslt", "hopper")
def test_batches(backend):
    a, b = normal((3, 768, 768), float32, 1), normal((3, 768, 768), float32, 2)
    with taking(as_bf16x3):
        y = fuselt.matmul(*backend.put_all(a, b))
    assert max(sampled_error(y[i], a[i], b[i]) for i in range(3)) <= 1e-5


@on("cublaslt", "hopper")
def test_accumulated_gradients(backend):
    values, dy = layer(*LARGE, float32), normal(LARGE[::2], float32, 5).round()
    dweight = normal((1024, 768), float32, 6).round()
    check_vjp(backend, *values[:2], None, dy, activation="relu", dweight=dweight, accumulate=True)
    assert_training_takes(*backend.put_all(*values[:2], dy), as_bf16x3)


@on("cublaslt", "hopper")
def test_infinities_and_nan_spoil_their_own_rows_only(backend):
    x, weight, bias = layer(*LARGE, float32, exact=False)
    x[0, 5], x[1, -1], x[2, 0] = np.nan, np.inf, -np.inf
    with taking(as_bf16x3):
        y = fetch(fuselt.linear(*backend.put_all(x, weight, bias)))
    assert np.isnan(y[0]).all()
    assert not np.isfinite(y[1:3]).any()
    assert np.isfinite(y[3:]).all()
    assert_within(y[3:32], expect_linear(x[3:32], weight, bias))


@on("cublaslt", "hopper")
def test_the_whole_range_of_float32(backend):
    """The largest float32 rounds to infinity in bfloat16."""
    x, weight, _ = layer(*LARGE, float32, exact=False)
    x[0] *= 1e30
    x[1] *= 1e-25
    x[2, 7] = np.finfo(float32).max
    with taking(as_bf16x3):
        y = fuselt.linear(*backend.put_all(x, weight))
    assert_within(y[:8], expect_linear(x[:8], weight))
