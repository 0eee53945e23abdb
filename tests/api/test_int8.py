"""Plain int8 by int8 gives exact int32."""

import numpy as np
import pytest

import fuselt
from support import Arena, assert_equal, blank, each, float32, on, widen


def codes(shape, seed):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


@each(
    "shapes",
    [
        ((64, 256), (256, 128)),
        ((33, 77), (77, 35)),
        ((1, 136), (136, 40)),
        ((40, 136), (136, 1)),
        ((20, 1), (1, 24)),
        ((64,), (64,)),
        ((64,), (2, 64, 12)),
        ((3, 20, 32), (3, 32, 16)),
        ((2, 1, 5, 7), (3, 7, 6)),
        ((0, 8), (8, 4)),
        ((4, 0), (0, 4)),
    ],
)
def test_shapes(backend, shapes):
    a, b = codes(shapes[0], 1), codes(shapes[1], 2)
    exact = widen(a) @ widen(b)
    for stored in ("c", "transposed"):
        y = fuselt.matmul(backend.put(a), backend.put(b, stored))
        assert (y.dtype, y.shape) == (np.int32, exact.shape)
        assert_equal(y, exact)


@each("layout", ["transposed", "padded", "odd", "stepped", "reversed", "shifted_1", "shifted_4"])
def test_any_layout_of_each_operand(backend, layout):
    x, weight = codes((32, 64), 1), codes((48, 64), 2)
    values = {"x": x, "weight": weight, "out": blank((32, 48), np.int32)}
    for name in values:
        arena = Arena(backend, values, {name: layout})
        assert fuselt.linear(**arena.arrays) is arena["out"]
        assert_equal(arena.assert_unchanged(but=["out"])["out"], widen(x) @ widen(weight).T)


@each("size", [(2, 8), (24, 32)])
def test_sums_beyond_float32_s_integers_are_exact(backend, size):
    a, b = np.full((size[0], 70001), 127, np.int8), np.full((size[1], 70001), -127, np.int8)
    a, b = backend.put_all(a, b)
    assert_equal(fuselt.matmul(a, b.T), -127 * 127 * 70001)


@each("name", ["bias", "c", "alpha", "activation", "out_dtype"])
@on("host", "auto")
def test_anything_more_is_refused(backend, name):
    a, b = backend.put_all(codes((8, 8), 1), codes((8, 8), 2))
    extra = {"bias": a[0], "c": a, "alpha": 2, "activation": "relu", "out_dtype": float32}
    with pytest.raises(TypeError, match="int8"):
        fuselt.matmul(a, b, **{name: extra[name]})
