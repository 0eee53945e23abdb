"""`fuselt.linear`: shapes, the epilogue, and repeatability."""

import numpy as np

import fuselt
from support import (
    HALF,
    REAL,
    assert_equal,
    assert_within,
    bfloat16,
    check_linear,
    each,
    expect_linear,
    float16,
    float32,
    integers,
    layer,
    normal,
    on,
    same_bits,
)

SIZES = [(1, 1, 1), (1, 64, 48), (5, 7, 3), (17, 33, 65), (64, 256, 256), (130, 520, 72)]


def test_a_small_layer_by_hand(backend):
    x, weight, bias, residual = backend.put_all(
        np.float32([[1, 2, 3], [-1, 0, 1]]),
        np.float32([[1, 0, -1], [2, 1, 0]]),
        np.float32([1, -1]),
        np.float32([[10, 20], [30, 40]]),
    )
    assert_equal(fuselt.linear(x, weight), [[-2, 4], [-2, -2]])
    assert_equal(fuselt.linear(x, weight, bias), [[-1, 3], [-1, -3]])
    assert_equal(fuselt.linear(x, weight, bias, activation="relu"), [[0, 3], [0, 0]])
    y = fuselt.linear(x, weight, bias, activation="relu", residual=residual)
    assert_equal(y, [[10, 23], [30, 40]])


@each("exact", [True, False])
@each("dtype", REAL)
def test_sizes_with_the_weight_stored_either_way(backend, dtype, exact):
    for size in SIZES:
        x, weight, bias = layer(*size, dtype, exact=exact)
        for stored in ("c", "transposed"):
            check_linear(backend, x, weight, layouts={"weight": stored})
            check_linear(backend, x, weight, bias, layouts={"weight": stored})


@each("activation", [None, "relu", "gelu_tanh", "gelu"])
@each("dtype", REAL)
def test_every_combination_of_bias_residual_and_out(backend, dtype, activation):
    x, weight, bias = layer(40, 96, 56, dtype, exact=False)
    for b in (None, bias):
        for residual in (None, normal((40, 56), dtype, 4)):
            for layouts in ({}, {"out": "c"}):
                check_linear(
                    backend, x, weight, b, activation=activation, residual=residual, layouts=layouts
                )


@each("rows", [(), (1,), (3, 7), (2, 1, 9), (2, 3, 1, 4), (1, 1, 1, 1, 1, 1, 2, 1, 3)])
def test_leading_dimensions(backend, rows):
    x, weight, bias = layer(rows, 24, 40, float16)
    residual = integers((*rows, 40), float16, 4)
    check_linear(backend, x, weight, bias, activation="relu", residual=residual)
    check_linear(backend, x, weight, bias, activation="relu", layouts={"out": "c"})


@each("shape", [(), (1,), (24,), (1, 24), (20, 1), (20, 24), (3, 1, 1), (3, 1, 24), (3, 20, 1)])
def test_the_residual_broadcasts(backend, shape):
    x, weight, bias = layer((3, 20), 16, 24, float32)
    residual = normal(shape, float32, 4)
    for activation in (None, "relu"):
        check_linear(backend, x, weight, bias, activation=activation, residual=residual)


@each("rows", [(), (1,), (20,), (2, 20)])
def test_the_bias_may_be_a_row(backend, rows):
    x, weight, bias = layer(rows, 16, 24, float16)
    check_linear(backend, x, weight, bias[None], activation="relu")


@each("activation", [None, "relu", "gelu"])
@each("dtype", HALF)
def test_half_inputs_give_an_unrounded_float32_result(backend, dtype, activation):
    x, weight, bias = layer(33, 200, 40, dtype, exact=False)
    for layouts in ({}, {"out": "c"}):
        check_linear(
            backend, x, weight, bias, activation=activation, out_dtype=float32, layouts=layouts
        )


@each("size", [(0, 5, 10), (4, 5, 0), (0, 0, 0), (0, 0, 4), ((2, 0, 3), 8, 8), ((0, 2), 8, 8)])
def test_empty_results(backend, size):
    x, weight, bias = layer(*size, float16)
    for activation in (None, "gelu", "swiglu"):
        for layouts in ({}, {"out": "c"}):
            check_linear(backend, x, weight, bias, activation=activation, layouts=layouts)


@each("activation", [None, "relu", "sigmoid", "swiglu"])
@each("dtype", [float16, float32])
def test_an_empty_sum_leaves_the_epilogue(backend, dtype, activation):
    x, weight, bias = layer(20, 0, 24, dtype)
    check_linear(backend, x, weight, activation=activation, layouts={"out": "odd"})
    residual = normal((20, 1), dtype, 4)
    check_linear(backend, x, weight, bias, activation=activation, residual=residual)


@each("dtype", [float16, float32])
def test_changing_row_counts(backend, dtype):
    """Sizes share plans, so visit both sides of each power of two, out of order."""
    values = layer(1030, 136, 72, dtype)
    expected = expect_linear(*values, activation="relu")
    x, weight, bias = backend.put_all(*values)
    counts = sorted({2**power + change for power in range(11) for change in (-1, 0, 1, 5)})
    for rows in np.random.default_rng(0).permutation(counts).tolist():
        out = backend.blank((rows + 1, 72), dtype)
        fuselt.linear(x[:rows], weight, bias, activation="relu", out=out[:rows])
        assert_within(out[:rows], expected.map(lambda array, rows=rows: array[:rows]))
        assert_equal(out[rows], np.nan, "the row after the result")


def test_a_second_call_uses_its_own_operands(backend):
    for seed in range(3):
        x, weight, bias = layer(32, 64, 48, float16, seed)
        residual = integers((32, 48), float16, seed)
        check_linear(backend, x, weight, bias, activation="relu", residual=residual)
        check_linear(backend, x, weight, activation="relu")


@each("size", [(3, 4096, 40), (48, 8192, 40), (200, 264, 136)])
@each("dtype", [bfloat16, float32])
def test_the_same_call_gives_the_same_bits(backend, dtype, size):
    x, weight, bias = backend.put_all(*layer(*size, dtype, exact=False))
    first = fuselt.linear(x, weight, bias)
    for rows in (1, len(x) - 1, len(x) // 2):
        fuselt.linear(x[:rows], weight, bias)
        assert same_bits(fuselt.linear(x, weight, bias), first)


@on("auto", "cublaslt")
def test_the_bits_do_not_depend_on_which_row_count_came_first(backend):
    x, weight, bias = backend.put_all(*layer(250, 6152, 88, float32, exact=False))
    counts = [33, 40, 47, 64, 65, 100, 128, 129, 250]

    def results(order, workspace_bytes):
        with fuselt.options(workspace_bytes=workspace_bytes):
            return {rows: fuselt.linear(x[:rows], weight, bias) for rows in order}

    # Limits that differ by too little to matter to an algorithm, but share no cached plan.
    rising, falling = results(counts, 2**24 + 1), results(counts[::-1], 2**24 + 2)
    assert [rows for rows in counts if not same_bits(rising[rows], falling[rows])] == []
