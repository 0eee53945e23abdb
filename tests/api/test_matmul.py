"""`fuselt.matmul`: NumPy's shape rules, scaling, and complex numbers."""

import numpy as np

import fuselt
from support import (
    COMPLEX,
    REAL,
    assert_equal,
    check_matmul,
    complex64,
    each,
    float16,
    float32,
    float64,
    integers,
    normal,
)

SHAPES = [
    ((24,), (24,)),
    ((24,), (24, 40)),
    ((20, 24), (24,)),
    ((24,), (3, 24, 40)),
    ((3, 20, 24), (24,)),
    ((2, 3, 20, 24), (24,)),
    ((20, 24), (24, 40)),
    ((20, 1), (1, 40)),
    ((3, 20, 24), (24, 40)),
    ((20, 24), (3, 24, 40)),
    ((3, 20, 24), (3, 24, 40)),
    ((1, 20, 24), (3, 24, 40)),
    ((3, 20, 24), (1, 24, 40)),
    ((3, 5, 1), (3, 1, 7)),
    ((4, 1, 9), (4, 9, 1)),
    ((2, 3, 20, 24), (2, 3, 24, 40)),
    ((2, 1, 20, 24), (1, 3, 24, 40)),
    ((2, 3, 5, 7), (3, 7, 6)),
    ((2, 3, 5, 7), (2, 1, 7, 6)),
    ((2, 1, 3, 1, 2, 5, 7), (1, 2, 1, 3, 1, 7, 6)),
    ((0, 5, 7), (7, 6)),
    ((0, 5, 7), (1, 7, 6)),
    ((2, 0, 7), (2, 7, 6)),
    ((2, 5, 7), (2, 7, 0)),
    ((2, 5, 0), (2, 0, 6)),
    ((0,), (0,)),
]


def test_a_small_product_by_hand(backend):
    a, b, c, bias = backend.put_all(
        np.float32([[1, 2], [3, 4]]),
        np.float32([[1, 0, -1], [0, 1, -1]]),
        np.float32([[1, 1, 1], [2, 2, 2]]),
        np.float32([10, 20, 0]),
    )
    assert_equal(fuselt.matmul(a, b), [[1, 2, -3], [3, 4, -7]])
    assert_equal(fuselt.matmul(a, b, c=c), [[2, 3, -2], [5, 6, -5]])
    y = fuselt.matmul(a, b, c=c, alpha=2, beta=-1, bias=bias, activation="relu")
    assert_equal(y, [[11, 23, 0], [14, 26, 0]])


@each("shapes", SHAPES)
def test_shapes_follow_numpy(backend, shapes):
    for dtype in (float16, float64):
        a, b = integers(shapes[0], dtype, 1), integers(shapes[1], dtype, 2)
        shape = check_matmul(backend, a, b).shape
        c = integers(shape, dtype, 3)
        bias = integers(shape[-1:], dtype, 4) if b.ndim > 1 else None
        settings = {"c": c, "alpha": 0.5, "beta": -2, "bias": bias, "activation": "relu"}
        check_matmul(backend, a, b, **settings, layouts={"out": "c"})


@each("shape", [(20, 24), (3, 20, 24)])
def test_with_a_vector_on_the_right_the_bias_runs_along_the_result(backend, shape):
    a, b = integers(shape, float32, 1), integers((24,), float32, 2)
    check_matmul(backend, a, b, bias=integers((20,), float32, 3), activation="relu")


@each("dtype", REAL + COMPLEX)
def test_alpha_and_beta(backend, dtype):
    a, b = normal((20, 72), dtype, 1), normal((72, 40), dtype, 2, scale=0.125)
    c, bias = normal((20, 40), dtype, 3), normal((40,), dtype, 4)
    for alpha, beta in [(1, 1), (0.1, 1), (1, -0.3), (-1.7, 2.9), (0, 0.7), (1.3, 0), (1, 1)]:
        check_matmul(backend, a, b, alpha=alpha, beta=beta)
        check_matmul(backend, a, b, alpha=alpha, beta=beta, c=c)
        check_matmul(backend, a, b, alpha=alpha, beta=beta, bias=bias)
        check_matmul(backend, a, b, alpha=alpha, beta=beta, c=c, bias=bias)


def test_scalars_may_be_numpy_numbers(backend):
    a, b, c = backend.put_all(*(np.ones((4, 4), float32),) * 3)
    assert_equal(fuselt.matmul(a, b, c=c, alpha=np.float32(0.5), beta=np.int64(3)), 5)


def test_alpha_scales_a_sum_that_the_result_type_could_not_hold(backend):
    a, b = np.full((24, 64), 256, float16), np.full((64, 24), 256, float16)
    assert_equal(fuselt.matmul(*backend.put_all(a, b), alpha=2.0**-30), 2.0**-8)


@each("activation", [None, "relu", "gelu"])
@each("dtype", [float16, float32])
def test_c_is_not_read_when_beta_is_zero(backend, dtype, activation):
    a, b = integers((20, 24), dtype, 1), integers((24, 40), dtype, 2)
    for shape in [(20, 40), (40,), (20, 1)]:
        settings = {"bias": integers((40,), dtype, 3), "activation": activation}
        check_matmul(backend, a, b, c=integers(shape, dtype, 4), beta=1, **settings)
        check_matmul(backend, a, b, c=np.full(shape, np.nan, dtype), beta=0, **settings)


@each("shape", [(), (1,), (40,), (20, 1), (20, 40), (3, 1, 1), (3, 1, 40), (2, 1, 20, 40)])
def test_c_broadcasts(backend, shape):
    a, c = integers((2, 3, 20, 24), float16, 1), integers(shape, float16, 3, limit=9)
    for b in (integers((24, 40), float16, 2), integers((2, 3, 24, 40), float16, 2)):
        check_matmul(backend, a, b, c=c, beta=2)
        check_matmul(backend, a, b, c=c, bias=integers((1, 40), float16, 4), activation="relu")


@each("activation", [None, "relu", "gelu_tanh", "silu", "swiglu"])
@each("dtype", [float16, float32])
def test_batches_with_an_epilogue(backend, dtype, activation):
    a, b = normal((5, 40, 64), dtype, 1), normal((5, 64, 48), dtype, 2, scale=0.125)
    bias, c = normal((48,), dtype, 3), normal((5, 40, 48), dtype, 4)
    check_matmul(backend, a, b, bias=bias, activation=activation)
    check_matmul(backend, a, b, bias=bias, activation=activation, c=c, alpha=0.7, beta=-0.4)


@each("dtype", [float16, float32])
def test_attention_heads_that_are_views_of_one_projection(backend, dtype):
    values = integers((2, 20, 3, 4, 16), dtype)  # batch, token, query or key or value, head, width

    def heads(packed):
        return packed[:, :, 0].transpose(0, 2, 1, 3), packed[:, :, 1].transpose(0, 2, 3, 1)

    scores = fuselt.matmul(*heads(backend.put(values)), alpha=0.25)
    assert_equal(scores, 0.25 * np.matmul(*heads(values.astype(float64))))


@each("dtype", COMPLEX)
def test_complex_products_are_not_conjugated(backend, dtype):
    a, b = integers((3, 20, 24), dtype, 1), integers((3, 24, 17), dtype, 2)
    for first in ("c", "transposed"):
        for second in ("c", "transposed"):
            check_matmul(backend, a, b, layouts={"a": first, "b": second})
    check_matmul(backend, a[0, 0], b[0, :, 0])


@each("dtype", COMPLEX)
def test_complex_alpha_and_beta(backend, dtype):
    a, b = integers((20, 24), dtype, 1), integers((24, 17), dtype, 2)
    c, bias = integers((20, 17), dtype, 3), integers((17,), dtype, 4)
    check_matmul(backend, a, b, c=c, alpha=2 - 1j, beta=0.5j, bias=bias)
    check_matmul(backend, a[:, :0], b[:0], c=c, alpha=2 - 1j, beta=0.5j, bias=bias)


def test_a_real_matrix_times_a_complex_one(backend):
    a, b = normal((20, 24), float32, 1), normal((24, 17), complex64, 2)
    check_matmul(backend, a, b, bias=normal((17,), float32, 3))
    check_matmul(backend, b.T, a.T, c=normal((17, 20), float32, 4))
