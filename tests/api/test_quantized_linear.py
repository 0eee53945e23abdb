"""`linear` and `Linear` on quantised operands."""

import itertools

import numpy as np
import pytest

import fuselt
from support import (
    ACTIVATIONS,
    HALF,
    Arena,
    assert_equal,
    assert_within,
    bfloat16,
    blank,
    each,
    fetch,
    float16,
    float32,
    gpu,
    integers,
    layer,
    normal,
    on,
    relative_error,
    result_shape,
    same_bits,
    widen,
)
from support.quantized import (
    E4M3,
    E5M2,
    FORMATS,
    INT8,
    expect_quantized,
    from_codes,
    require_format,
)

CAPABLE = ("host", "auto", "cublaslt", "reference")
PAIRS = [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (INT8, INT8)]
PER = ["tensor", "row"]


def exact_operand(backend, shape, name, per, dtype, seed, layout="c"):
    """Return small integer codes, whose products are exact, under scales that differ by row."""
    scale = (integers(shape[:-1] if per == "row" else (), float32, seed, limit=3) + 4.5) / 16
    return from_codes(backend, integers(shape, float32, seed), scale, name, dtype, layout)


def check(backend, x, weight, bias=None, *, residual=None, out=None, prepared=False, **settings):
    expected = expect_quantized(x, weight, bias, residual=residual, **settings)
    target = blank(expected.value.shape, expected.dtype) if out else None
    arena = Arena(backend, {"bias": bias, "residual": residual, "out": target}, {"out": out})
    if prepared:
        call = fuselt.Linear(weight, arena["bias"], activation=settings.pop("activation", None))
        y = call(x, residual=arena["residual"], out=arena["out"], **settings)
    else:
        y = fuselt.linear(x, weight, **arena.arrays, **settings)
    assert_within(y, expected)
    arena.assert_unchanged(but=["out"] if out else [])


@each("per", list(itertools.product(PER, PER)))
@each("names", PAIRS)
@on(*CAPABLE)
def test_every_pair_of_formats_and_scales_at_any_size(backend, names, per):
    require_format(backend, *names)
    for rows, k, n in [
        ((64,), 256, 128),
        ((1,), 144, 32),
        ((3, 7), 77, 35),
        ((), 5, 3),
        ((40,), 1, 1),
    ]:
        x = exact_operand(backend, (*rows, k), names[0], per[0], bfloat16, 1)
        weight = exact_operand(backend, (n, k), names[1], per[1], bfloat16, 2)
        check(backend, x, weight)
        check(backend, x, weight, normal((n,), bfloat16, 3), activation="relu", out="c")
        check(backend, x, weight, normal((n,), bfloat16, 3), prepared=True)


@each("per", PER)
@on("gemm")
def test_int8_on_plain_gemm(backend, per):
    for m, k, n in [(64, 256, 128), (21, 77, 35)]:
        x = exact_operand(backend, (m, k), INT8, per, float16, 1)
        weight = exact_operand(backend, (n, k), INT8, per, float16, 2)
        check(backend, x, weight, normal((n,), float16, 3), activation="relu", out="c")


@each("activation", ACTIVATIONS)
@each("name", [E4M3, INT8])
@on("host", "auto")
def test_every_epilogue(backend, name, activation):
    require_format(backend, name)
    for per, (m, k, n) in zip(PER, [(48, 64, 96), (19, 50, 54)], strict=True):
        x = exact_operand(backend, (m, k), name, per, float16, 1)
        weight = exact_operand(backend, (n, k), name, per, float16, 2)
        residual = normal(result_shape((m, n), activation), float16, 4)
        check(
            backend, x, weight, normal((n,), float16, 3), activation=activation, residual=residual
        )


@each("per", PER)
@each("name", [E4M3, INT8])
@on(*CAPABLE)
def test_the_result_has_x_s_original_type_unless_told_otherwise(backend, name, per):
    """A float32 result also shows a bias that went through bfloat16."""
    require_format(backend, name)
    weight = exact_operand(backend, (48, 64), name, per, bfloat16, 2)
    for dtype, out_dtype in [
        (float16, None),
        (float32, None),
        (bfloat16, float32),
        (float32, float16),
    ]:
        x = exact_operand(backend, (32, 64), name, per, dtype, 1)
        check(backend, x, weight, normal((48,), float32, 3), out_dtype=out_dtype)


@each("per", PER)
@each("name", [E4M3, INT8])
@each("dtype", HALF)
@on(*CAPABLE)
def test_the_bias_is_added_before_rounding(backend, dtype, name, per):
    require_format(backend, name)
    scale = np.ones(32 if per == "row" else ())
    codes = np.zeros((32, 80))
    codes[:, :64], codes[:, -1] = 32, 1  # sums to 2049, which both half types round
    x, weight = (from_codes(backend, c, scale, name, dtype) for c in (np.ones((32, 80)), codes))
    bias = backend.put(np.full(32, -2048, dtype))
    assert_equal(fuselt.linear(x, weight, bias), 1)
    assert_equal(fuselt.linear(x, weight, bias, activation="leaky_relu"), 1)


@each("layout", ["transposed", "odd", "stepped", "reversed", "shifted_1"])
@each("name", [E4M3, INT8])
@on("host", "auto")
def test_any_layout_of_data_scales_and_out(backend, name, layout):
    require_format(backend, name)
    x = exact_operand(backend, (32, 64), name, "row", float16, 1, layout)
    weight = exact_operand(backend, (48, 64), name, "row", float16, 2, layout)
    check(backend, x, weight, out=layout)
    moved = (
        fuselt.Quantized(q.data, backend.put(fetch(q.scale), layout), name, float16)
        for q in (x, weight)
    )
    check(backend, *moved)


@each("size", [(0, 32, 16), (8, 0, 16), (8, 32, 0)])
@each("name", [E4M3, INT8])
@on("host", "auto")
def test_empty_operands(backend, name, size):
    require_format(backend, name)
    m, k, n = size
    x = exact_operand(backend, (m, k), name, "row", float16, 1)
    weight = exact_operand(backend, (n, k), name, "row", float16, 2)
    check(backend, x, weight, normal((n,), float16, 3), activation="relu")


@each("per", PER)
@each("name", FORMATS)
@on(*CAPABLE)
def test_a_float_x_is_quantized_by_row(backend, name, per):
    require_format(backend, name)
    for rows, k, n in [((48,), 256, 64), ((2, 9), 77, 35), ((1,), 128, 64)]:
        values = layer(rows, k, n, bfloat16, exact=False)
        x, weight, bias = backend.put_all(*values)
        weight = fuselt.quantize(weight, name, per=per)
        quantized = fuselt.quantize(x, INT8 if name == INT8 else E4M3, per="row")
        y, of_codes = (
            fuselt.linear(each, weight, bias, activation="relu") for each in (x, quantized)
        )
        # "auto" may give the two calls different kernels, whose sums of FP8 round differently.
        assert same_bits(y, of_codes) or (backend.name == "auto" and name != INT8)
        expected = expect_quantized(quantized, weight, values[2], activation="relu")
        assert_within(y, expected)
        assert_within(fuselt.Linear(weight, bias, activation="relu")(x), expected)


@pytest.mark.slow
@each("size", [(512, 4096, 512), (300, 1001, 1023)])
@each("name", FORMATS)
@on("auto")
def test_large_layers_match_the_dequantized_product(backend, name, size):
    require_format(backend, name)
    x, weight, _ = backend.put_all(*layer(*size, bfloat16, exact=False))
    weight = fuselt.quantize(weight, name, per="row")
    expected = expect_quantized(
        fuselt.quantize(x, INT8 if name == INT8 else E4M3, per="row"), weight, out_dtype=float32
    )
    y = fuselt.linear(x, weight, out_dtype=float32)
    assert_within(y, expected)
    # That bound is for errors that all fall one way. Those of 128 terms add up as a random walk.
    assert relative_error(y, expected.value) < np.sqrt(128) * 2.0**-13


@each("name", [E4M3, INT8])
@on("host", "auto")
def test_changing_row_counts(backend, name):
    require_format(backend, name)
    values = layer(70, 77, 35, float16, exact=False)
    x, weight, bias = backend.put_all(*values)
    weight = fuselt.quantize(weight, name, per="row")
    expected = expect_quantized(fuselt.quantize(x, name, per="row"), weight, values[2])
    prepared = fuselt.Linear(weight, bias)
    for rows in (66, 70, 1, 65, 17, 0, 69):
        part = expected.map(lambda array, rows=rows: array[:rows])
        assert_within(fuselt.linear(x[:rows], weight, bias), part)
        assert_within(prepared(x[:rows]), part)


@each("name", [E4M3, INT8])
@on("host", "auto")
def test_nan_in_a_row_of_x_reaches_that_row_only(backend, name):
    require_format(backend, name)
    x, weight, bias = layer(32, 64, 48, float16, exact=False)
    x[3, 5], x[4] = np.nan, 0
    x, weight, on_device = backend.put_all(x, weight, bias)
    weight = fuselt.quantize(weight, name, per="row")
    y = widen(fetch(fuselt.linear(x, weight, on_device, activation="relu")))
    assert np.isnan(y[3]).all()
    assert np.isfinite(np.delete(y, 3, axis=0)).all()
    assert_equal(y[4], np.maximum(widen(bias), 0))


@on("host", "auto")
def test_a_layer_keeps_its_own_codes_and_scales(backend):
    x = exact_operand(backend, (32, 64), INT8, "row", float16, 1)
    weight = exact_operand(backend, (48, 64), INT8, "row", float16, 2)
    prepared, expected = fuselt.Linear(weight), expect_quantized(x, weight)
    assert (prepared.in_features, prepared.out_features, prepared.dtype) == (64, 48, float16)
    backend.assign(weight.data, np.zeros((48, 64), np.int8))
    backend.assign(weight.scale, blank((48,), float32))
    assert_within(prepared(x), expected)


@on("auto", "cublaslt")
def test_fast_accumulation_loses_precision_only_while_it_is_allowed(backend):
    gpu.require_hopper("FP8 accumulation")
    x, weight = (
        fuselt.quantize(backend.put(np.abs(normal((256, 8192), float32, seed))), E4M3)
        for seed in (1, 2)
    )
    expected, before = expect_quantized(x, weight), fuselt.linear(x, weight)
    assert_within(before, expected)
    with fuselt.options(fp8_fast_accumulation=True):
        during = fuselt.linear(x, weight)
        assert_within(during, expect_quantized(x, weight))
    assert relative_error(during, expected.value) > relative_error(before, expected.value)
    assert same_bits(fuselt.linear(x, weight), before)


@on("host", "auto")
def test_bad_combinations_are_refused(backend):
    x, weight = (exact_operand(backend, (32, 64), E5M2, "tensor", float16, seed) for seed in (1, 2))
    arena = Arena(backend, {"out": blank((32, 32), float16)})
    with pytest.raises((TypeError, ValueError, fuselt.UnsupportedError), match="e5m2"):
        fuselt.linear(x, weight, out=arena["out"])
    with pytest.raises(ValueError, match="weight"):
        fuselt.linear(backend.put(np.ones((32, 48), float16)), weight, out=arena["out"])
    arena.assert_unchanged()


@on("gemm")
def test_plain_gemm_refuses_fp8(backend):
    gpu.require_capability(89, "an FP8 product")
    x, weight = (exact_operand(backend, (32, 64), E4M3, "tensor", float16, seed) for seed in (1, 2))
    with pytest.raises(fuselt.UnsupportedError, match="gemm"):
        fuselt.linear(x, weight)
