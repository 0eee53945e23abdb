"""Which types go in, which comes out, and in which the sum is taken."""

import itertools

import numpy as np
import pytest

import fuselt
from support import (
    COMPLEX,
    HALF,
    REAL,
    assert_equal,
    bfloat16,
    blank,
    check_linear,
    check_matmul,
    complex64,
    complex128,
    each,
    float16,
    float32,
    float64,
    integers,
    layer,
    normal,
    on,
)

PROMOTIONS = [
    (float16, bfloat16, float32),
    (float16, float32, float32),
    (bfloat16, float32, float32),
    (float16, float64, float64),
    (bfloat16, float64, float64),
    (float32, float64, float64),
    (float16, complex64, complex64),
    (float32, complex64, complex64),
    (float64, complex64, complex128),
    (complex64, complex128, complex128),
]


@each("types", PROMOTIONS)
def test_two_matrices_are_promoted(backend, types):
    *operands, result = types
    for first, second in itertools.permutations(operands):
        x, weight = normal((20, 24), first, 1), normal((17, 24), second, 2)
        assert check_linear(backend, x, weight).dtype == result
        assert check_matmul(backend, x, weight.T).dtype == result


@each("types", [("int8", float16), ("bool", float32), ("uint8", float32), ("int32", float64)])
def test_an_integer_matrix_is_promoted_by_a_float_one(backend, types):
    whole, dtype = types
    counts = np.abs(integers((20, 24), np.int32, 1)).astype(whole)
    weight = normal((17, 24), dtype, 2)
    assert check_linear(backend, counts, weight).dtype == dtype
    assert check_linear(backend, weight, counts).dtype == dtype


@each("dtype", COMPLEX)
def test_complex_layers(backend, dtype):
    x, weight, bias = layer((2, 20), 24, 17, dtype, exact=False)
    check_linear(backend, x, weight, bias, residual=normal((20, 17), dtype, 4))


@each("types", list(itertools.permutations(REAL, 2)))
def test_out_dtype_or_out_sets_the_result_type(backend, types):
    dtype, result = types
    x, weight, bias = layer(20, 72, 24, dtype, exact=False)
    check_linear(backend, x, weight, bias, out_dtype=result)
    check_linear(backend, x, weight, bias, out_dtype=result, layouts={"out": "odd"})


@on("host", "auto")
def test_out_dtype_is_anything_that_names_a_dtype(backend):
    x, weight, _ = backend.put_all(*layer(4, 8, 8, float16))
    for spelling in (np.float32, float32, "float32", "f4"):
        assert fuselt.linear(x, weight, out_dtype=spelling).dtype == float32
        out = backend.blank((4, 8), float32)
        assert fuselt.linear(x, weight, out=out, out_dtype=spelling) is out


@each("other", [float32, float64, "int32"])
def test_other_operands_do_not_promote_the_result(backend, other):
    x, weight, _ = layer(20, 24, 32, float16)
    bias, whole = integers((32,), other, 3), integers((20, 32), other, 4)
    assert check_linear(backend, x, weight, bias, residual=whole).dtype == float16
    assert check_matmul(backend, x, weight.T, bias=bias, c=whole).dtype == float16


@each("rows", [2, 24])
def test_other_operands_are_converted_to_the_result_type_first(backend, rows):
    """2049 is 2048 in float16, and the product is -2048."""
    x, weight, odd = backend.put_all(
        np.ones((rows, 64), float16),
        np.full((24, 64), -32, float16),
        np.full((rows, 24), 2049, float32),
    )
    assert_equal(fuselt.linear(x, weight, odd[0]), 0)
    assert_equal(fuselt.linear(x, weight, residual=odd), 0)
    assert_equal(fuselt.matmul(x, weight.T, c=odd), 0)
    assert_equal(fuselt.linear(x, weight, odd[0], out_dtype=float32), 1)


@each("rows", [2, 24])
@each("types", [(float32, float16, 20), (float32, bfloat16, 20), (float64, float32, 40)])
def test_a_narrow_result_does_not_narrow_the_matrices_or_the_sum(backend, types, rows):
    dtype, result, bits = types
    x, weight = np.zeros((rows, 64), dtype), np.zeros((24, 64), dtype)
    x[:, 0], x[:, -1] = 2**bits + 1, 2**bits
    weight[:, 0], weight[:, -1] = 1, -1
    assert_equal(fuselt.linear(*backend.put_all(x, weight), out_dtype=result), 1)


@each("dtype", HALF)
def test_half_matrices_are_summed_in_float32(backend, dtype):
    x, weight = backend.put_all(np.ones((24, 4099), dtype), np.ones((24, 4099), dtype))
    assert_equal(fuselt.linear(x, weight, out_dtype=float32), 4099)


def test_float16_with_bfloat16_keeps_the_precision_of_one_and_the_range_of_the_other(backend):
    x, weight = np.full((20, 1), 2047, float16), np.full((24, 1), 2.0**100, bfloat16)
    assert_equal(fuselt.linear(*backend.put_all(x, weight)), 2047 * 2.0**100)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@each("rows", [2, 24])
def test_a_result_beyond_its_type_is_infinite(backend, rows):
    weight = np.full((24, 64), 256, float16)
    weight[::2] = -256
    x, weight = backend.put_all(np.full((rows, 64), 256, float16), weight)
    assert_equal(fuselt.linear(x, weight), [-np.inf, np.inf] * 12)
    assert_equal(fuselt.linear(x, weight, out_dtype=float32), [-(2.0**22), 2.0**22] * 12)


@each("dtype", [float32, float64])
def test_subnormal_numbers_are_not_flushed(backend, dtype):
    tiny = np.full(24, 64 * np.finfo(dtype).smallest_subnormal, dtype)
    x, weight, bias = backend.put_all(np.zeros((20, 8), dtype), np.ones((24, 8), dtype), tiny)
    out = backend.put(blank((20, 24), dtype))
    fuselt.linear(x, weight, bias, activation="leaky_relu", residual=bias, out=out)
    assert_equal(out, 2 * tiny)
