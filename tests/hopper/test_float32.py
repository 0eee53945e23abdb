"""float32 and complex64 on the tensor cores: every tile, order, epilogue and way to split."""

import numpy as np
import pytest

import fuselt
from fuselt._backends.hopper.tiles import FLOAT32_TILES, PRESPLIT_TILES
from support import (
    bfloat16,
    check_linear,
    check_matmul,
    check_vjp,
    complex64,
    each,
    fetch,
    float16,
    float32,
    integers,
    layer,
    normal,
    relative_error,
    result_shape,
    same_bits,
    widen,
)
from support.routes import as_bf16x3, as_exact_parts, assert_takes, in_pieces, taking

pytestmark = pytest.mark.gpu

DEPTH = 32 * 35 + 12  # more stages than a ring or a run of bf16x3 has, and a ragged last one
TILE = "cooperative 128x128"
SCHEDULES = [
    *((str(tile), False) for tile in FLOAT32_TILES),
    *((str(tile), True) for tile in PRESPLIT_TILES),
]
ROUTES = {"ieee": as_exact_parts, "bf16x3": as_bf16x3}


@pytest.fixture(params=ROUTES)
def in_parts(request):
    """Each precision in turn. The value checks that a call multiplies that many parts."""
    with fuselt.options(fp32_precision=request.param):
        yield ROUTES[request.param]


@each("schedule", SCHEDULES)
def test_each_tile_is_exact_and_rounds_like_the_others(hopper, take, in_parts, schedule):
    size, (tile, presplits) = (2 * 256 + 67, DEPTH, 2 * 256 + 12), schedule
    exact, rounded = layer(*size, float32), layer(*size, float32, exact=False)
    take(TILE, 1)
    expected = check_linear(hopper, *rounded, activation="relu")
    for cluster in (1, 2):
        with taking(in_parts, take(tile, cluster, presplits=presplits)):
            check_linear(hopper, *exact, activation="relu", layouts={"out": "padded"})
            assert same_bits(fuselt.linear(*hopper.put_all(*rounded), activation="relu"), expected)


@each("orders", [("transposed", "c"), ("c", "transposed"), ("transposed", "transposed")])
@each("activation", [None, "swiglu"])
@each("presplits", [False, True])
def test_either_matrix_in_either_order(hopper, take, in_parts, presplits, activation, orders):
    values, layouts = layer(584, DEPTH, 528, float32, exact=False), ("x", "weight")
    for cluster in (1, 2):
        with taking(in_parts, take(TILE, cluster, presplits=presplits)):
            given = dict(zip(layouts, orders, strict=True))
            result = check_linear(hopper, *values, activation=activation, layouts=given)
        assert same_bits(result, fuselt.linear(*hopper.put_all(*values), activation=activation))


@each("layout", ["odd", "odd_transposed", "reversed", "stepped"])
@each("k", [32, 33, 1001])
@each("presplits", [False, True])
def test_ragged_sizes_and_strides(hopper, take, presplits, k, layout):
    values = layer(131, k, 2 * 77, float32)
    with taking(as_exact_parts, take(TILE, 2, presplits=presplits)):  # the gaps hold NaN
        check_linear(hopper, *values, activation="swiglu", layouts={"x": layout, "weight": layout})


@each("dtype", [float16, bfloat16, np.dtype(np.int8)])
@each("presplits", [False, True])
def test_one_matrix_of_a_narrower_type(hopper, take, presplits, dtype):
    wide, narrow = normal((200, 72), float32), integers((136, 72), dtype, 1)
    with taking(as_exact_parts, take(TILE, 1, presplits=presplits)):
        check_linear(hopper, wide, narrow)
        check_linear(hopper, narrow, wide)


@each("shapes", [((5, 200, 72), (5, 72, 136)), ((3, 1, 200, 72), (1, 4, 72, 136))])
@each("presplits", [False, True])
def test_batches_with_the_whole_epilogue(hopper, take, presplits, shapes):
    a, b = (integers(shape, float32, seed) for seed, shape in enumerate(shapes))
    terms = {"c": integers((200, 136), float32, 2), "bias": integers((136,), float32, 3)}
    with taking(as_exact_parts, take(TILE, 2, presplits=presplits)):
        check_matmul(hopper, a, b, **terms, alpha=-2, beta=0.5, activation="tanh")


@each("activation", ["relu", "tanh", "geglu"])
@each("presplits", [False, True])
def test_training(hopper, take, in_parts, presplits, activation):
    values, shape = layer(264, 136, 272, float32), result_shape((264, 272), activation)
    chosen = take(TILE, 1, presplits=presplits)
    check_vjp(hopper, *values, integers(shape, float32, 5), activation=activation)
    forward = fuselt.explain(fuselt.linear_vjp, *hopper.put_all(*values), activation=activation)
    assert_takes(forward, in_parts, chosen)


@each("reduction", ["argmin", "sum"])
@each("presplits", [False, True])
def test_reductions_over_several_tiles(hopper, take, in_parts, presplits, reduction):
    x, weight, bias = layer(2100, 72, 3000, float32)
    a, b, term = hopper.put_all(x, weight, bias)
    chosen = take(TILE, 2, presplits=presplits)
    assert_takes(fuselt.explain(fuselt.matmul_reduce, a, b.T, reduction), in_parts, chosen)
    expected = getattr(widen(x) @ widen(weight).T + bias, reduction)(axis=1)
    result = fetch(fuselt.matmul_reduce(a, b.T, reduction, bias=term))
    np.testing.assert_allclose(result, expected, rtol=0, atol=0 if reduction == "argmin" else 1e-2)


@each("activation", [None, "relu", "swiglu"])
@each("n", [264, 70])
@each(
    "case",
    [(float32, TILE, False), (float32, TILE, True), (float16, "pingpong 64x128", False)],
)
def test_split_k_is_exact_and_repeats_its_bits(hopper, take, case, n, activation):
    dtype, tile, presplits = case
    exact, rounded = (layer(200, DEPTH, n, dtype, exact=each) for each in (True, False))
    residual = integers(result_shape((200, n), activation), dtype, 4)
    with taking(take(tile, 2, splits=6, presplits=presplits)):
        check_linear(hopper, *exact, activation=activation, residual=residual)
        first, second = (check_linear(hopper, *rounded, activation=activation) for _ in "12")
    assert same_bits(first, second)
    check_vjp(hopper, *exact, residual, activation=activation)


def test_a_gram_matrix_of_many_rows_splits_k_at_every_length(hopper):
    for rows in (40_001, 40_960):
        x = integers((rows, 64), float32)
        with taking(as_exact_parts, lambda plan: "splits of K" in str(plan)):
            check_matmul(hopper, x.T, x, layouts={"a": "transposed"})


@each("layouts", [("c", "c"), ("c", "transposed"), ("transposed", "odd"), ("stepped", "c")])
@each("size", [(264, 136, 200), (131, 37, 67)])
def test_complex64(hopper, in_parts, size, layouts):
    (m, k, n), orders = size, dict(zip("ab", layouts, strict=True))
    for make in (integers, normal):
        a, b, c = (make(s, complex64, seed) for seed, s in enumerate([(m, k), (k, n), (m, n)]))
        with taking(in_parts):
            check_matmul(hopper, a, b, bias=c[0], layouts=orders)
            check_matmul(hopper, a, b, c=c, alpha=1 - 2j, beta=0.5j, layouts=orders)


def test_complex64_by_a_real_matrix_and_in_batches(hopper):
    a, b = integers((3, 130, 40), complex64), integers((3, 40, 72), float32, 1)
    with taking(as_exact_parts):
        check_matmul(hopper, a, b)
        check_matmul(hopper, b.mT, a.mT)


@pytest.mark.slow
@each("size", [(256, 4096, 8200), (256, 140_000, 256)])
def test_a_weight_whose_parts_exceed_the_scratch_is_cut(hopper, take, size):
    x, weight, bias = layer(*size, float32, exact=False)
    arrays = hopper.put_all(x, weight, bias)
    chosen = take(TILE, 1, presplits=True)
    with taking(as_exact_parts, in_pieces, chosen):
        result = fetch(fuselt.linear(*arrays, activation="relu"))
    assert fuselt.explain(fuselt.linear, *arrays).scratch_bytes <= 256 << 20
    exact = np.maximum(widen(x[::16]) @ widen(weight).T + bias, 0)
    assert relative_error(result[::16], exact) < 2e-6
