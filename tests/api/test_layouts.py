"""Any strides and offset, for every operand and for `out`."""

import numpy as np

import fuselt
from support import (
    LAYOUTS,
    assert_within,
    bfloat16,
    check_linear,
    check_matmul,
    complex64,
    each,
    expect_linear,
    float16,
    float32,
    float64,
    integers,
    layer,
)

LINEAR = ("x", "weight", "bias", "residual", "out")
MATMUL = ("a", "b", "c", "bias", "out")


@each("layout", LAYOUTS)
@each("dtype", [float16, float32])
def test_one_operand_of_linear_at_a_time(backend, dtype, layout):
    for m, k, n in [(24, 40, 32), (5, 72, 19)]:
        values, residual = layer(m, k, n, dtype), integers((m, n), dtype, 4)
        for name in LINEAR:
            extra = residual if name == "residual" else None
            check_linear(
                backend, *values, activation="relu", residual=extra, layouts={name: layout}
            )


@each("layout", LAYOUTS)
@each("dtype", [bfloat16, float64])
def test_every_operand_of_linear_at_once(backend, dtype, layout):
    layouts = dict.fromkeys(LINEAR, layout)
    values = layer((3, 7), 40, 48, dtype)
    for activation, width in [(None, 48), ("gelu", 48), ("swiglu", 24)]:
        residual = integers((3, 7, width), dtype, 4)
        check_linear(backend, *values, activation=activation, residual=residual, layouts=layouts)


@each("layout", LAYOUTS)
def test_one_operand_of_a_batched_matmul_at_a_time(backend, layout):
    a, b = integers((2, 3, 20, 24), float16, 1), integers((2, 3, 24, 32), float16, 2)
    c, bias = integers((2, 3, 20, 32), float16, 3), integers((32,), float16, 4)
    for name in MATMUL:
        check_matmul(backend, a, b, c=c, beta=-1, bias=bias, layouts={name: layout})


@each("layout", LAYOUTS)
@each("dtype", [float32, complex64])
def test_every_operand_of_matmul_at_once(backend, dtype, layout):
    layouts = dict.fromkeys(MATMUL, layout)
    a, b = integers((3, 20, 9), dtype, 1), integers((3, 9, 18), dtype, 2)
    c, bias = integers((3, 20, 18), dtype, 3), integers((18,), dtype, 4)
    check_matmul(backend, a, b, c=c, bias=bias, layouts=layouts)
    check_matmul(backend, a[0, 0], b, c=c[:, 0], layouts=layouts)
    check_matmul(backend, a, b[0, :, 0], c=c[..., 0], layouts=layouts)


def repeated(values, axis):
    """Return an array of the same shape whose stride along `axis` is zero."""
    return np.broadcast_to(values.take([1], axis), values.shape)


@each("dtype", [float16, float32])
def test_zero_strides_in_linear(backend, dtype):
    x, weight, bias = layer((3, 8), 72, 32, dtype)
    values = {"x": x, "weight": weight, "bias": bias, "residual": integers((3, 8, 32), dtype, 4)}
    for name, array in values.items():
        for axis in range(array.ndim):
            check_linear(backend, **{**values, name: repeated(array, axis)})
        check_linear(backend, **{**values, name: np.broadcast_to(dtype.type(2), array.shape)})


@each("dtype", [float16, float32])
def test_zero_strides_in_matmul(backend, dtype):
    shapes = {"a": (2, 3, 20, 24), "b": (2, 3, 24, 32), "c": (2, 3, 20, 32)}
    values = {name: integers(shape, dtype, shape) for name, shape in shapes.items()}
    for name, array in values.items():
        for axis in range(4):
            check_matmul(backend, **{**values, name: repeated(array, axis)}, beta=2)


@each("hop", [1, 8, 31])
@each("dtype", [float16, float32])
def test_the_rows_of_an_input_may_overlap(backend, dtype, hop):
    """Sliding windows, as in a convolution."""
    signal = integers((40 * hop + 64,), dtype)
    _, weight, bias = layer(1, 64, 24, dtype)
    geometry = {"shape": (40, 64), "strides": (hop * dtype.itemsize, dtype.itemsize)}
    frames = np.lib.stride_tricks.as_strided(signal, **geometry)
    x = backend.xp.lib.stride_tricks.as_strided(backend.put(signal), **geometry)
    w, b = backend.put_all(weight, bias)
    assert_within(fuselt.linear(x, w, b), expect_linear(frames, weight, bias))
    assert_within(fuselt.linear(w, x), expect_linear(weight, frames))


@each("size", [(1, 72, 24), (24, 1, 24), (24, 72, 1), ((1, 24, 1), 72, 24)])
def test_the_stride_of_an_axis_of_size_one_means_nothing(backend, size):
    values = layer(*size, float16)
    for layout in ("odd", "odd_transposed", "reversed", "skipped_rows", "stepped"):
        for name in ("x", "weight", "out"):
            check_linear(backend, *values, layouts={name: layout})
