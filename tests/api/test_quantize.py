"""`fuselt.quantize` and `fuselt.Quantized`."""

import numpy as np
import pytest

import fuselt
from support import (
    REAL,
    Arena,
    assert_equal,
    assert_within,
    bfloat16,
    complex64,
    each,
    fetch,
    float16,
    float32,
    integers,
    normal,
    on,
    widen,
)
from support.bounds import Bounded, epsilon
from support.quantized import (
    CODES,
    E4M3,
    FORMATS,
    INT8,
    LARGEST,
    codes_of,
    encode,
    from_codes,
    scales_of,
)

PER = ["tensor", "row"]


def grid(name):
    """Return every finite value of a format, in order."""
    values = widen(np.arange(256, dtype=np.uint8).view(CODES[name]))
    return np.unique(values[np.abs(values) <= LARGEST[name]])


def check_quantize(backend, values, name, per, layout="c"):
    arena = Arena(backend, {"array": values}, {"array": layout})
    quantized = fuselt.quantize(arena["array"], name, per=per)
    assert (quantized.format, quantized.dtype, quantized.shape) == (
        name,
        values.dtype,
        values.shape,
    )
    assert isinstance(quantized.data, backend.xp.ndarray)
    assert quantized.data.dtype == (np.int8 if name == INT8 else np.uint8)
    assert quantized.data.shape == values.shape

    largest = np.abs(widen(values)).max(axis=-1 if per == "row" else None, initial=0)
    scale = np.asarray(np.where(largest == 0, 1, largest / LARGEST[name]))
    assert_within(quantized.scale, Bounded(scale, 2 * epsilon(float32) * scale, float32), "scale")

    # Dividing, or multiplying by a reciprocal, in float32 may tip a value that is nearly a tie.
    scaled, points = widen(values) / scales_of(quantized), grid(name)
    above = np.searchsorted(points, scaled).clip(1, len(points) - 1)
    nearest = np.minimum(np.abs(points[above] - scaled), np.abs(points[above - 1] - scaled))
    slack = 8 * epsilon(float32) * np.abs(scaled)
    assert_within(codes_of(quantized), Bounded(scaled, nearest + slack), "data")
    arena.assert_unchanged()
    return quantized


@each("per", PER)
@each("name", FORMATS)
@each("dtype", REAL)
@on("host", "auto")
def test_each_value_goes_to_the_nearest_code(backend, dtype, name, per):
    rows = 2.0 ** integers((20, 1), float32, 1, limit=6)
    for k in (256, 77):
        check_quantize(backend, (normal((20, k), float32) * rows).astype(dtype), name, per)


@each("per", PER)
@each(
    "shape",
    [
        (1,),
        (70,),
        (1, 1),
        (2, 3, 40),
        (3, 4104),
        (2, 70001),
        (70001, 3),
        (520, 1032),
        (0, 8),
        (3, 0),
    ],
)
@on("host", "auto")
def test_shapes(backend, shape, per):
    values = normal(shape, float16)
    if values.size:
        values.reshape(-1)[-1] = -9  # the largest magnitude is negative, and last
    check_quantize(backend, values, E4M3, per)


@each("per", PER)
@each("layout", ["transposed", "fortran", "odd", "stepped", "reversed", "shifted_1"])
@on("host", "auto")
def test_layouts(backend, layout, per):
    values = normal((2, 9, 48), bfloat16)
    check_quantize(backend, values, INT8, per, layout)
    check_quantize(backend, np.broadcast_to(values[:, :1], values.shape), INT8, per, layout)


@each("per", PER)
@each("name", FORMATS)
@on("host", "auto")
def test_ties_go_to_the_even_code(backend, name, per):
    points = grid(name)  # these include the format's largest, so the scale is exactly 1
    values = np.concatenate([points, (points[:-1] + points[1:]) / 2])[None]
    quantized = fuselt.quantize(backend.put(values.astype(float32)), name, per=per)
    assert_equal(quantized.scale, 1)
    assert_equal(codes_of(quantized), widen(encode(values, name).view(CODES[name])))


@each("name", FORMATS)
@on("host", "auto")
def test_zeros_have_a_scale_of_one(backend, name):
    values = normal((3, 40), float16)
    values[1] = 0
    assert fetch(check_quantize(backend, values, name, "row").scale)[1] == 1
    assert fetch(check_quantize(backend, np.zeros_like(values), name, "tensor").scale) == 1


@each("name", FORMATS)
@on("host", "auto")
def test_the_largest_value_saturates_whatever_its_scale_rounds_to(backend, name):
    sizes = np.geomspace(1e-30, 3e38, 500)
    values = (sizes[:, None] * [1, -1, 0.3]).astype(float32)
    quantized = check_quantize(backend, values, name, "row")
    assert_equal(codes_of(quantized)[:, :2], [LARGEST[name], -LARGEST[name]])


@each("name", FORMATS)
@on("host", "auto")
def test_nan_is_not_lost_and_stays_in_its_row(backend, name):
    values = normal((3, 40), float32)
    values[1, 7] = np.nan
    restored = fetch(fuselt.quantize(backend.put(values), name, per="row").dequantize())
    assert np.isnan(restored[1, 7])
    assert np.isfinite(restored[::2]).all()


@each("per", PER)
@each("name", FORMATS)
@each("dtype", [float16, float32])
@on("host", "auto")
def test_dequantize_multiplies_data_by_scale(backend, dtype, name, per):
    quantized = fuselt.quantize(backend.put(normal((2, 5, 77), dtype)), name, per=per)
    expected = Bounded.exactly(codes_of(quantized) * scales_of(quantized))
    assert_within(quantized.dequantize(), expected.rounded(float32).rounded(dtype))


@each("name", FORMATS)
@on("host", "auto")
def test_a_checkpoint_s_data_and_scales(backend, name):
    values = np.stack([grid(name)] * 3)
    for scale in (0.25, [0.5, 1, 4]):
        quantized = from_codes(backend, values, scale, name, np.float32, "transposed")
        assert (quantized.shape, quantized.dtype, quantized.format) == (values.shape, float32, name)
        assert_equal(quantized.dequantize(), values * np.reshape(scale, (-1, 1)))


@on("host", "auto")
def test_quantize_refuses(backend):
    array = backend.put(normal((4, 8), float32))
    with pytest.raises(ValueError, match=r"float8_e4m3.*float8_e4m3fn"):
        fuselt.quantize(array, "float8_e4m3")
    with pytest.raises(ValueError, match=r"per.*rows.*row"):
        fuselt.quantize(array, INT8, per="rows")
    with pytest.raises(TypeError, match="list"):
        fuselt.quantize([1.0, 2.0], INT8)
    for dtype in (np.dtype(np.int32), complex64):
        with pytest.raises(TypeError, match=dtype.name):
            fuselt.quantize(backend.put(np.ones((4, 8), dtype)), INT8)


@on("host", "auto")
def test_quantized_refuses(backend):
    data, wide, scale, columns, whole = backend.put_all(
        np.ones((4, 8), np.uint8),
        np.ones((4, 8), float32),
        np.ones(4, float32),
        np.ones(8, float32),
        np.ones(4, np.int32),
    )
    for arguments, error, message in [
        ((wide, scale, E4M3, float16), TypeError, "data.*uint8"),
        ((data, scale, INT8, float16), TypeError, "data.*int8"),
        ((data, columns, E4M3, float16), ValueError, "scale"),
        ((data, whole, E4M3, float16), TypeError, "scale.*float32"),
        ((data, scale, "fp8", float16), ValueError, "format"),
        ((data, scale, E4M3, np.int32), TypeError, "dtype"),
    ]:
        with pytest.raises(error, match=message):
            fuselt.Quantized(*arguments)


@each("name", FORMATS)
@on("host", "auto")
def test_a_format_may_be_a_type_or_a_dtype(backend, name):
    array = backend.put(normal((4, 8), float32))
    by_name = fuselt.quantize(array, name)
    for format in (np.dtype(name), np.dtype(name).type):
        made = fuselt.quantize(array, format)
        wrapped = fuselt.Quantized(by_name.data, by_name.scale, format=format, dtype=float32)
        for quantized in (made, wrapped):
            assert quantized.format == name
            assert_equal(quantized.dequantize(), fetch(by_name.dequantize()))


@each("format", [np.uint8, float16, int, np.integer, None, 8])
def test_any_other_type_is_no_format(format):
    with pytest.raises(TypeError, match=r"format=.*Choose from.*int8"):
        fuselt.quantize(normal((4, 8), float32), format)
