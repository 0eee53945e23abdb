"""Layers, quantised arrays, options and errors can be sent to another process."""

import pickle

import pytest

import fuselt
from support import (
    assert_within,
    bfloat16,
    each,
    expect_linear,
    float16,
    float32,
    layer,
    on,
    run_python,
    same_bits,
)
from support.quantized import FORMATS, INT8


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


@each("activation", [None, "swiglu", ("leaky_relu", 0.2)])
@each("dtype", [bfloat16, float32])
@on("host", "auto")
def test_a_layer(backend, dtype, activation):
    x, weight, bias = backend.put_all(*layer(24, 33, 54, dtype, exact=False))
    for b in (bias, None):
        original = fuselt.Linear(weight, b, activation=activation)
        y, copy = original(x), round_trip(original)
        assert (copy.in_features, copy.out_features) == (33, original.out_features)
        assert (copy.dtype, copy.activation) == (dtype, activation)
        assert same_bits(copy(x), y)


@on("host", "auto")
def test_a_layer_sends_only_its_logical_weight(backend):
    x, weight, bias = backend.put_all(*layer(2048 if backend.on_gpu else 2, 1001, 1023, float16))
    prepared = fuselt.Linear(weight, bias)
    prepared(x)
    assert len(pickle.dumps(prepared)) < weight.nbytes + bias.nbytes + 2048


@each("per", ["tensor", "row"])
@each("name", FORMATS)
@on("host", "auto")
def test_a_quantized_array(backend, name, per):
    original = fuselt.quantize(
        backend.put(layer(1, 33, 20, bfloat16, exact=False)[1]), name, per=per
    )
    copy = round_trip(original)
    assert (copy.format, copy.dtype, copy.shape) == (name, bfloat16, (20, 33))
    assert isinstance(copy.data, backend.xp.ndarray)
    assert same_bits(copy.data, original.data)
    assert same_bits(copy.scale, original.scale)


@on("host", "auto")
def test_a_quantized_layer(backend):
    x, weight, bias = backend.put_all(*layer(24, 33, 54, float16, exact=False))
    original = fuselt.Linear(fuselt.quantize(weight, INT8, per="row"), bias, activation="relu")
    y = original(x)
    assert same_bits(round_trip(original)(x), y)


def test_options(tmp_path):
    with fuselt.options(fp32_precision="bf16x3", workspace_bytes=1024, tuning_cache=tmp_path):
        original = fuselt.get_options()
    assert round_trip(original) == original
    assert round_trip(original) != fuselt.get_options()


@pytest.mark.parametrize(
    "original",
    [
        fuselt.FuseltError("what went wrong"),
        fuselt.UnsupportedError("what is needed"),
        fuselt.LibraryNotFoundError("what to install"),
        fuselt.FallbackWarning("what ran instead"),
        fuselt.CublasError("which call failed", 15),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors(original):
    copy = round_trip(original)
    assert (type(copy), str(copy)) == (type(original), str(original))
    assert getattr(copy, "status", None) == getattr(original, "status", None)


@pytest.mark.slow
@on("host", "auto")
def test_a_layer_works_in_another_process(backend, tmp_path):
    values = layer(24, 33, 54, float32, exact=False)
    x, weight, bias = backend.put_all(*values)
    file = tmp_path / "job.pickle"
    file.write_bytes(pickle.dumps((fuselt.Linear(weight, bias, activation="gelu"), x)))
    run_python(
        f"""
        import pathlib, pickle
        file = pathlib.Path({str(file)!r})
        layer, x = pickle.loads(file.read_bytes())
        file.write_bytes(pickle.dumps(layer(x)))
        """
    )
    assert_within(pickle.loads(file.read_bytes()), expect_linear(*values, activation="gelu"))
