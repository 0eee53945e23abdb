"""Operands, results and strides past 2**31 elements.

The data repeats every `PERIOD` rows and is exact, so the result must repeat too. Its first period
is compared with float64, and one kernel compares the rest with that. The period is prime, so an
index that wraps at a power of two cannot land on an equal row.
"""

import numpy as np
import pytest

import fuselt
from support import (
    DEVICES,
    assert_equal,
    assert_within,
    blank,
    each,
    expect_linear,
    expect_matmul,
    fetch,
    float16,
    float32,
    gpu,
    integers,
    layer,
    on,
    widen,
)
from support.gpu import cupy
from support.routes import as_bf16x3, fused_by_skinny, in_pieces, padding, taking

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("huge")]

PERIOD = 251
MANY = 2**23 + 40  # this many rows of 264 are 2.2e9 elements


@pytest.fixture(autouse=True)
def _room(backend):
    if backend.on_gpu and cupy.cuda.runtime.memGetInfo()[1] < 30 * 2**30:
        pytest.skip("needs a GPU with 32 GB of memory")


def assert_repeats(result, expected):
    period = len(expected.value)
    assert_within(result[:period], expected)
    assert gpu.repeats(result, period), "the later rows differ from the first"


@each("size", [(16, 264), (264, 24)])
@on(*DEVICES)
def test_a_huge_result_or_input(backend, size):
    x, weight, bias = layer(PERIOD, *size, float16)
    residual = integers(bias.shape, float16, 4)
    arrays = backend.tile(x, MANY), *backend.put_all(weight, bias)
    out = backend.blank((MANY, len(weight)), float16)
    fuselt.linear(*arrays, activation="relu", residual=backend.put(residual), out=out)
    assert_repeats(out, expect_linear(x, weight, bias, activation="relu", residual=residual))


@on("auto")
def test_a_huge_result_of_a_short_odd_sum(backend):
    x, weight, bias = layer(PERIOD, 27, 264, float16)
    with taking(fused_by_skinny):
        y = fuselt.linear(backend.tile(x, MANY), *backend.put_all(weight, bias), activation="relu")
    assert_repeats(y, expect_linear(x, weight, bias, activation="relu"))


@each("rows", [2, 24])
@on(*DEVICES)
def test_a_huge_weight(backend, rows):
    x, weight, bias = layer(rows, 264, PERIOD, float16)
    y = fuselt.linear(backend.put(x), backend.tile(weight, MANY), backend.tile(bias, MANY))
    expected = expect_linear(x, weight, bias)
    for row in (0, rows // 2, rows - 1):
        assert_repeats(y[row], expected.map(lambda array, row=row: array[row]))


@on("auto")
def test_a_huge_quantized_weight_by_rows_that_are_far_apart(backend):
    x, weight = integers((3, 8192), float16), integers((PERIOD, 8192), np.int8, 1)
    codes, scale = backend.tile(weight, 2**19 + 40), backend.put(np.ones((), float32))
    stored = fuselt.Quantized(codes, scale, "int8", float16)
    with taking(fused_by_skinny):
        y = fuselt.linear(spread(backend, x, 2**30 + 64), stored, quantize_input=False)
    expected = expect_linear(x, weight.astype(float16))
    for row in range(3):
        assert_repeats(y[row], expected.map(lambda array, row=row: array[row]))


@on(*DEVICES)
def test_a_huge_input_with_a_negative_stride(backend):
    x, weight, bias = layer(PERIOD, 264, 24, float16)
    y = fuselt.linear(backend.tile(x, MANY)[::-1], *backend.put_all(weight, bias))
    assert_repeats(y, expect_linear(x[(MANY - 1 - np.arange(PERIOD)) % PERIOD], weight, bias))


@on(*DEVICES)
def test_a_huge_result_of_many_batches(backend):
    a, b = integers((7, 176, 8), float16, 1), integers((7, 8, 176), float16, 2)
    bias = integers((176,), float16, 3)
    batches = backend.tile(a, 70001), backend.tile(b, 70001)
    out = backend.blank((70001, 176, 176), float16)
    fuselt.matmul(*batches, bias=backend.put(bias), activation="relu", out=out)
    assert_repeats(out, expect_matmul(a, b, bias=bias, activation="relu"))


@on("auto")
def test_more_than_2_to_the_31_rows_are_right_or_refused_at_once(backend):
    x, weight, bias = layer(PERIOD, 2, 1, float16, seed=1)
    weight[...] = [1, -2]
    out = backend.blank((2**31 + 5, 1), float16)
    try:
        fuselt.linear(backend.tile(x, len(out)), *backend.put_all(weight, bias), out=out)
    except (ValueError, fuselt.UnsupportedError):
        assert_equal(out[:1], np.nan)
        assert gpu.repeats(out, 1)
    else:
        assert_repeats(out, expect_linear(x, weight, bias))


def spread(backend, values, stride):
    """Return a copy of `values` whose first axis has `stride` elements between its steps."""
    memory = backend.xp.empty((len(values), stride), values.dtype)
    view = memory[:, : values[0].size].reshape(values.shape)
    assert view.strides[0] == stride * values.itemsize
    for index, part in enumerate(values):
        backend.assign(view[index], part)
    return view


def gathered(array):
    return np.stack([fetch(array[index]) for index in range(len(array))])


@each("rows", [(3, 2**30 + 64), (24, 2**27 + 64)])
def test_huge_row_strides(backend, rows):
    count, stride = rows
    x, weight, bias = layer(count, 256, 256, float16)
    far, near, w, b = spread(backend, x, stride), *backend.put_all(x, weight, bias)
    expected = expect_linear(x, weight, bias)
    assert_within(fuselt.linear(far, w, b), expected, "with x far apart")
    assert_within(fuselt.linear(far[::-1], w, b), expected.map(np.flipud), "with x reversed")
    assert_within(fuselt.linear(w, far), expect_linear(weight, x), "with the weight far apart")
    assert_within(fuselt.matmul(far.T, near), expect_matmul(x.T, x), "with the terms far apart")
    with_residual = expect_linear(x, weight, bias, residual=x)
    assert_within(fuselt.linear(near, w, b, residual=far), with_residual, "with the residual")
    assert_within(fuselt.matmul(near, w.T, bias=b, c=far), with_residual, "with c")
    fuselt.linear(near, w, b, out=far)
    assert_within(gathered(far), expected, "out")


def test_a_huge_batch_stride(backend):
    a, b = integers((3, 24, 32), float16, 1), integers((3, 32, 32), float16, 2)
    far, expected = spread(backend, a, 2**30 + 64), expect_matmul(a, b)
    assert_within(fuselt.matmul(far, backend.put(b)), expected)
    fuselt.matmul(*backend.put_all(a, b), out=far)
    assert_within(gathered(far), expected, "out")


def assert_scratch_is_bounded(explanation, *arrays):
    assert explanation.scratch_bytes <= max(2**28, sum(array.nbytes for array in arrays) / 4)


@pytest.mark.usefixtures("without_hopper_or_direct")
@on("auto")
def test_padding_works_in_pieces(backend):
    x, weight, bias = layer(PERIOD, 1001, 1023, float16)
    arrays = backend.tile(x, 300_007), *backend.put_all(weight, bias)
    with taking(padding, in_pieces):
        y = fuselt.linear(*arrays, activation="relu")
    assert_repeats(y, expect_linear(x, weight, bias, activation="relu"))
    assert_scratch_is_bounded(fuselt.explain(fuselt.linear, *arrays, activation="relu"), *arrays, y)


@pytest.mark.usefixtures("without_hopper_or_direct")
@on("auto")
def test_padding_a_large_weight_works_in_pieces(backend):
    x, weight, bias = layer(1024, 1001, PERIOD, float16)
    arrays = backend.put(x), backend.tile(weight, 300_007), backend.tile(bias, 300_007)
    with taking(padding, in_pieces):
        y, expected = fuselt.linear(*arrays), expect_linear(x, weight, bias)
    for row in (0, 1, 511, 1023):
        assert_repeats(y[row], expected.map(lambda array, row=row: array[row]))
    assert_scratch_is_bounded(fuselt.explain(fuselt.linear, *arrays), *arrays, y)


@on("hopper")
def test_hopper_copies_x_in_pieces(backend):
    x, weight, bias = layer(PERIOD, 1001, 1023, float16)
    arrays = backend.tile(x, 300_007), *backend.put_all(weight, bias)
    with taking(in_pieces):
        y = fuselt.linear(*arrays, activation="relu")
    assert_repeats(y, expect_linear(x, weight, bias, activation="relu"))
    assert_scratch_is_bounded(fuselt.explain(fuselt.linear, *arrays, activation="relu"), *arrays, y)


@on("cublaslt", "hopper")
def test_bf16x3_bounds_its_scratch(backend):
    """`hopper` splits `x` in registers, so only the library's route has to cut it."""
    routes = [as_bf16x3] + [in_pieces] * (backend.name == "cublaslt")
    x, weight, bias = layer(PERIOD, 1024, 1024, float32)
    arrays = backend.tile(x, 150_001), *backend.put_all(weight, bias)
    with fuselt.options(fp32_precision="bf16x3"):
        with taking(*routes):
            y = fuselt.linear(*arrays)
        assert_scratch_is_bounded(fuselt.explain(fuselt.linear, *arrays), *arrays, y)
    assert_repeats(y, expect_linear(x, weight, bias))


@on("auto")
def test_huge_gradients(backend):
    _, weight, bias = layer(1, 16, 264, float16)
    x, dy = (integers((PERIOD, width), float16, width, limit=1) for width in (16, 264))
    arrays = backend.tile(x, MANY), *backend.put_all(weight, bias)
    backward = fuselt.linear_vjp(*arrays, activation="relu")[1]
    dweight, dbias = backend.put_all(blank(weight.shape, float32), blank(bias.shape, float32))
    dx = backward(backend.tile(dy, MANY), dweight=dweight, dbias=dbias).x

    dz = widen(dy) * (expect_linear(x, weight, bias).value > 0)
    copies = np.bincount(np.arange(MANY) % PERIOD)[:, None]
    assert_equal(dweight, (copies * dz).T @ widen(x))  # exact: no sum passes 2**24
    assert_equal(dbias, (copies * dz).sum(axis=0))
    assert_equal(dx[:PERIOD], dz @ widen(weight))
    assert gpu.repeats(dx, PERIOD)


@each("per", ["row", "tensor"])
@on("auto")
def test_quantizing_a_huge_array(backend, per):
    block = integers((PERIOD, 264), float16, limit=127)
    block[:, 0] = 127
    array = backend.tile(block, MANY)
    last = np.zeros(264, float16)
    last[-1] = 254  # the largest value is in the very last place
    backend.assign(array[-1], last)
    quantized = fuselt.quantize(array, "int8", per=per)

    scale = 1 if per == "row" else 2
    assert_equal(quantized.data[:PERIOD], np.rint(widen(block) / scale))
    assert gpu.repeats(quantized.data[:-1], PERIOD)
    assert_equal(quantized.data[-1], last / 2)
    if per == "row":
        assert_equal(quantized.scale[-2:], [1, 2])
    else:
        assert_equal(quantized.scale, 2)
