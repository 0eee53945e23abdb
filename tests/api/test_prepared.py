"""`fuselt.Linear`: a layer that keeps its own copies."""

import numpy as np
import pytest

import fuselt
from support import (
    ACTIVATIONS,
    REAL,
    Arena,
    assert_within,
    blank,
    check_linear,
    complex64,
    each,
    expect_linear,
    float16,
    float32,
    gpu,
    integers,
    layer,
    normal,
    on,
    result_shape,
    run_threads,
    same_bits,
)
from support.routes import as_bf16x3, assert_spares_the_weight, padding


@on("host", "auto")
def test_its_attributes(backend):
    _, weight, bias = backend.put_all(*layer(1, 13, 6, float16))
    plain = fuselt.Linear(weight)
    assert (plain.in_features, plain.out_features) == (13, 6)
    assert (plain.dtype, plain.activation) == (float16, None)
    assert fuselt.Linear(weight, bias, activation="gelu").activation == "gelu"
    assert fuselt.Linear(weight, activation=("leaky_relu", 0.2)).activation == ("leaky_relu", 0.2)


@each("dtype", [*REAL, complex64])
def test_it_computes_what_linear_does(backend, dtype):
    for size in [(1, 64, 48), (5, 7, 3), ((2, 17), 33, 65), (64, 256, 256), (0, 5, 3), (4, 0, 3)]:
        x, weight, bias = layer(*size, dtype, exact=False)
        check_linear(backend, x, weight, prepared=True)
        check_linear(backend, x, weight, bias, prepared=True, layouts={"out": "odd"})


@each("activation", [*ACTIVATIONS, ("leaky_relu", 0.3)])
def test_every_activation_with_a_residual(backend, activation):
    for size in [(24, 48, 64), (19, 33, 54)]:
        residual = normal(result_shape(size[::2], activation), float16, 4)
        values = layer(*size, float16)
        check_linear(backend, *values, activation=activation, residual=residual, prepared=True)


@each("layout", ["transposed", "odd", "stepped", "reversed", "shifted_1"])
def test_its_parameters_may_have_any_layout(backend, layout):
    x, weight, bias = layer(20, 40, 24, float16)
    layouts = {"weight": layout, "bias": layout}
    check_linear(backend, x, weight, bias[None], layouts=layouts, prepared=True)


def test_its_input_and_result_may_have_other_types(backend):
    x, weight, _ = layer(20, 40, 24, float16, exact=False)
    bias = normal((24,), float32, 3)  # which must not be rounded to the weight's type for good
    prepared = fuselt.Linear(*backend.put_all(weight, bias))
    for dtype, out_dtype in [(float16, None), (float16, float32), (float32, None), (float16, None)]:
        y = prepared(backend.put(x.astype(dtype)), out_dtype=out_dtype)
        assert_within(y, expect_linear(x.astype(dtype), weight, bias, out_dtype=out_dtype))


@each("size", [(24, 64, 32), (24, 63, 31)])
def test_it_keeps_its_own_copies(backend, size):
    values = layer(*size, float16)
    x, weight, bias = backend.put_all(*values)
    prepared = fuselt.Linear(weight, bias, activation="relu")
    backend.assign(weight, blank(weight.shape, float16))
    backend.assign(bias, blank(bias.shape, float16))
    assert_within(prepared(x), expect_linear(*values, activation="relu"))


def test_layers_of_one_shape_keep_apart_at_every_row_count(backend):
    x = integers((300, 67), float16)
    parameters = [layer(1, 67, 45, float16, seed)[1:] for seed in range(3)]
    layers = [fuselt.Linear(*backend.put_all(*pair)) for pair in parameters]
    on_device = backend.put(x)
    for rows in (300, 1, 17, 0, 16, 299):
        for prepared, pair in zip(layers, parameters, strict=True):
            assert_within(prepared(on_device[:rows]), expect_linear(x[:rows], *pair))


@pytest.mark.usefixtures("without_hopper_or_direct")
@on("auto")
def test_it_follows_the_options_of_each_call(backend):
    values = layer(1024, 1024, 1024, float32, exact=False)
    x, weight, bias = backend.put_all(*values)
    with fuselt.options(fp32_precision="bf16x3"):
        prepared = fuselt.Linear(weight, bias)
        prepared(x)
        assert_spares_the_weight(prepared, x, weight, as_bf16x3)
    for changes in ({}, {"fp32_precision": "tf32"}, {"backend": "gemm"}, {}):
        with fuselt.options(**changes):
            assert same_bits(prepared(x), fuselt.linear(x, weight, bias))


# A weight is padded when the layer is made, and split at its first call under bf16x3.
FORMS = {float16: padding, float32: as_bf16x3}


@pytest.mark.usefixtures("without_hopper_or_direct")
@each("dtype", FORMS)
@on("auto")
def test_a_form_prepared_on_a_busy_stream_is_safe_on_another(backend, dtype):
    values = layer(2048, 1001, 1023, dtype)
    x, weight, bias = backend.put_all(*values)
    prepared, first, second = fuselt.Linear(weight, bias), gpu.new_stream(), gpu.new_stream()
    gpu.synchronize()
    with fuselt.options(fp32_precision="bf16x3"):
        # Load the kernels with other weights, which also leaves wrong values in the freed memory.
        with first:
            fuselt.Linear(backend.blank(weight.shape, dtype), bias)(x)
        gpu.synchronize()
        with first:
            gpu.delay()
            if FORMS[dtype] is padding:
                prepared = fuselt.Linear(weight, bias)
            early = prepared(x)
        with second:
            late = prepared(x)
        gpu.synchronize()
        assert_spares_the_weight(prepared, x, weight, FORMS[dtype])
        expected = expect_linear(*values)
    assert_within(early, expected)
    assert_within(late, expected)


@pytest.mark.usefixtures("without_hopper_or_direct")
@each("dtype", FORMS)
@on("auto")
def test_threads_may_make_its_first_calls_together(backend, dtype):
    values = layer(2048, 1001, 1023, dtype)
    x, weight, bias = backend.put_all(*values)
    prepared = fuselt.Linear(weight, bias)
    gpu.synchronize()

    def work(_):
        with fuselt.options(fp32_precision="bf16x3"), gpu.new_stream() as stream:
            y = prepared(x)
            stream.synchronize()
        return y

    first, *rest = run_threads(8, work)
    with fuselt.options(fp32_precision="bf16x3"):
        assert_spares_the_weight(prepared, x, weight, FORMS[dtype])
        assert_within(first, expect_linear(*values))
    assert all(same_bits(y, first) for y in rest)


@on("host", "auto")
def test_bad_parameters_are_refused_when_it_is_made(backend):
    _, weight, bias = backend.put_all(*layer(1, 8, 5, float32))
    with pytest.raises(ValueError, match="weight"):
        fuselt.Linear(weight[0])
    with pytest.raises(TypeError, match="weight"):
        fuselt.Linear([[1.0]])
    with pytest.raises(ValueError, match="bias"):
        fuselt.Linear(weight, bias[:4])
    with pytest.raises(ValueError, match="relu"):
        fuselt.Linear(weight, bias, activation="rleu")
    with pytest.raises(ValueError, match="swiglu"):
        fuselt.Linear(weight, bias, activation="swiglu")


@on("host", "auto")
def test_a_bad_call_writes_nothing(backend):
    x, weight, bias = layer(6, 9, 5, float16)
    wide = np.ones((6, 16), float16)  # as wide as a padded weight might be
    arena = Arena(backend, {"x": x, "wide": wide, "out": blank((6, 5), float16)})
    prepared = fuselt.Linear(*backend.put_all(weight, bias))
    with pytest.raises(ValueError, match=r"\bx\b"):
        prepared(arena["wide"], out=arena["out"])
    with pytest.raises(ValueError, match=r"\bout\b"):
        prepared(arena["x"], out=arena["wide"][:, :8])
    with pytest.raises(ValueError, match=r"\bresidual\b"):
        prepared(arena["x"], residual=arena["wide"], out=arena["out"])
    arena.assert_unchanged()
