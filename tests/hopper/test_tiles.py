"""Every tile, and every way in and out of the kernel, over several waves of tiles."""

import numpy as np
import pytest

import fuselt
from fuselt._backends.hopper.tiles import FLOAT32_ONLY_TILES, TILES
from support import (
    ACTIVATIONS,
    HALF,
    assert_within,
    bfloat16,
    check_linear,
    check_matmul,
    check_vjp,
    each,
    expect_linear,
    float16,
    float32,
    float64,
    integers,
    layer,
    normal,
    relative_error,
    result_shape,
    same_bits,
    widen,
)
from support.routes import as_bf16x3, fused_by_hopper, on_hopper, taking

pytestmark = pytest.mark.gpu

DEPTH = 64 * 17 + 24  # more stages than any ring has, and a ragged last one
KINDS = ["pingpong 128x128", "cooperative 128x256"]


@each("tile", [name for name, tile in TILES.items() if tile not in FLOAT32_ONLY_TILES])
def test_each_tile_is_exact_and_rounds_like_the_others(hopper, take, tile):
    size = (2 * 256 + 67, DEPTH, 4 * 256 + 8)
    exact, rounded = layer(*size, float16), layer(*size, float16, exact=False)
    take(KINDS[0], 1)
    expected = fuselt.linear(*hopper.put_all(*rounded), activation="gelu")
    for cluster in (1, 2):
        with taking(fused_by_hopper, take(tile, cluster)):
            check_linear(hopper, *exact, activation="gelu", layouts={"out": "padded"})
            assert same_bits(fuselt.linear(*hopper.put_all(*rounded), activation="gelu"), expected)


@each("orders", [("transposed", "c"), ("c", "transposed"), ("transposed", "transposed")])
@each("activation", [None, "swiglu"])
@each("tile", KINDS)
def test_either_matrix_in_either_order(hopper, take, tile, activation, orders):
    values = layer(584, DEPTH, 1040, bfloat16, exact=False)
    for cluster in (1, 2):
        with taking(fused_by_hopper, take(tile, cluster)):
            layouts = dict(zip(("x", "weight"), orders, strict=True))
            result = check_linear(hopper, *values, activation=activation, layouts=layouts)
        assert same_bits(result, fuselt.linear(*hopper.put_all(*values), activation=activation))


@each("layout", ["c", "odd", "shifted_1", "transposed", "reversed"])
@each("out_dtype", [float16, float32])
@each("tile", KINDS)
def test_any_result_is_written_in_place(hopper, take, tile, out_dtype, layout):
    x, weight, bias = layer(300, 72, 1001 if layout == "c" else 1000, float16)
    with taking(fused_by_hopper, take(tile, 2)):
        check_linear(hopper, x, weight, bias, out_dtype=out_dtype, layouts={"out": layout})


@each(
    "case",
    [
        (float16, (300, 520), "c"),
        (float16, (300, 520), "odd"),
        (float16, (300, 1), "c"),
        (float16, (520,), "stepped"),
        (float32, (300, 520), "c"),
        (float64, (300, 520), "c"),
        (np.dtype(np.int8), (300, 520), "padded"),
    ],
)
@each("tile", KINDS)
def test_a_residual_and_c_of_any_type_and_layout(hopper, take, tile, case):
    dtype, shape, layout = case
    x, weight, bias = layer(300, 136, 520, float16)
    term = integers(shape, dtype, 4, limit=9)
    with taking(fused_by_hopper, take(tile, 1)):
        layouts = {"residual": layout, "c": layout, "out": "c", "b": "transposed"}
        check_linear(hopper, x, weight, bias, activation="relu", residual=term, layouts=layouts)
        check_matmul(hopper, x, weight.T, c=term, alpha=-2, beta=0.5, bias=bias, layouts=layouts)


@each("n", [528, 520])
def test_c_under_a_gate_whose_second_half_may_not_be_aligned(hopper, n):
    x, weight, _ = layer(300, 72, n, float16)
    with taking(fused_by_hopper):
        check_matmul(
            hopper,
            x,
            weight.T,
            c=integers((300, n), float16),
            activation="swiglu",
            layouts={"b": "transposed"},
        )


@each("tile", KINDS)
def test_ragged_edges_are_added_to_in_place_only_once(hopper, take, tile):
    x, weight, bias = layer(700, 72, 776, float16)
    term = integers((700, 776), float16, 4, limit=9)
    arrays, out = hopper.put_all(x, weight, bias), hopper.put(term)
    with taking(fused_by_hopper, take(tile, 2)):
        fuselt.linear(*arrays, activation="relu", residual=out, out=out)
    assert_within(out, expect_linear(x, weight, bias, activation="relu", residual=term))


@each("activation", ACTIVATIONS)
def test_each_activation_with_a_residual_and_with_gradients(hopper, take, activation):
    dtype = HALF[ACTIVATIONS.index(activation) % 2]
    for tile, n in zip(KINDS, (528, 522), strict=True):
        values, shape = layer(264, 136, n, dtype), result_shape((264, n), activation)
        with taking(fused_by_hopper, take(tile, 2)):
            check_linear(hopper, *values, activation=activation, residual=integers(shape, dtype))
        check_vjp(hopper, *values, integers(shape, dtype, 5), activation=activation)


@each(
    "shapes",
    [
        ((5, 200, 72), (5, 72, 136)),
        ((200, 72), (5, 72, 136)),
        ((3, 1, 200, 72), (1, 4, 72, 136)),
        ((2, 1, 3, 70, 72), (1, 2, 1, 72, 136)),
    ],
)
@each("cluster", [1, 2])
def test_batches_and_broadcasts(hopper, take, cluster, shapes):
    a, b = (integers(shape, float16, seed) for seed, shape in enumerate(shapes))
    c, bias = integers((a.shape[-2], 136), float16, 2), integers((136,), float16, 3)
    with taking(on_hopper, take(KINDS[0], cluster)):
        check_matmul(hopper, a, b, c=c, bias=bias, layouts={"out": "padded"})


@each("k", [1, 7, 8, 63, 64, 65, 1001])
def test_what_lies_past_a_ragged_k_is_not_summed(hopper, k):
    values = layer(130, k, 72, float16)
    with taking(fused_by_hopper):  # the gaps hold NaN
        check_linear(hopper, *values, layouts={"x": "padded", "weight": "padded"})
    with taking(on_hopper):
        check_linear(hopper, *values, layouts={"x": "odd_transposed", "weight": "reversed"})


@each("tile", KINDS)
def test_tf32_rounds_its_operands_and_does_not_truncate_them(hopper, take, tile):
    x, weight = (np.abs(normal((n, 520), float32, n)) for n in (300, 264))
    with fuselt.options(fp32_precision="tf32"), taking(fused_by_hopper, take(tile, 2)):
        result = check_linear(hopper, x, weight, activation="relu")
    assert relative_error(result, widen(x) @ widen(weight).T) < 1e-4  # truncation gives 7e-4


def test_tf32_keeps_nan_and_infinity(hopper):
    x, weight = np.ones((8, 8), float32), np.ones((8, 8), float32)
    x.view(np.uint32)[:4, 0] = 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000
    with fuselt.options(fp32_precision="tf32"):
        result = fuselt.linear(*hopper.put_all(x, weight)).get()
    np.testing.assert_array_equal(result[:, 0], [np.nan] * 3 + [np.inf] + [8] * 4)


@each("k", [520, 4200])
@each("activation", ["gelu", "swiglu"])
def test_bf16x3_fuses_its_activation(hopper, take, activation, k):
    values = layer(136, k, 144, float32, exact=False)
    chosen = take("cooperative 128x64", 1)
    with fuselt.options(fp32_precision="bf16x3"), taking(fused_by_hopper, as_bf16x3, chosen):
        check_linear(hopper, *values, activation=activation)
