"""The `backward` that `fuselt.linear_vjp` returns: its arguments, and what it remembers."""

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
    check_vjp,
    complex64,
    each,
    expect_gradients,
    fetch,
    float16,
    float32,
    float64,
    gpu,
    integers,
    layer,
    normal,
    on,
    result_shape,
    same_bits,
)
from support.data import ones

NAMES = ("x", "weight", "bias")


def assert_gradients(gradients, expected, needs=NAMES):
    for name in NAMES:
        if name in needs:
            assert_within(getattr(gradients, name), expected[name], name)
        else:
            assert getattr(gradients, name) is None


@each("activation", [None, "relu", "swiglu"])
def test_only_the_needed_gradients_are_returned(backend, activation):
    values = layer(24, 40, 48, float16)
    dy = integers(result_shape((24, 48), activation), float16, 5)
    expected = expect_gradients(*values, dy, activation=activation)
    _, backward = fuselt.linear_vjp(*backend.put_all(*values), activation=activation)
    seed = backend.put(dy)
    for count in range(4):
        for needs in itertools.combinations(NAMES, count):
            assert_gradients(backward(seed, needs=needs), expected, needs)


@each("activation", [None, *ACTIVATIONS])
@on("host", "auto", "gemm")
def test_y_may_be_overwritten_and_backward_called_again(backend, activation):
    values = layer(24, 40, 48, float32)
    y, backward = fuselt.linear_vjp(*backend.put_all(*values), activation=activation)
    backend.assign(y, blank(y.shape, float32))
    seeds = [integers(y.shape, float32, seed) for seed in (5, 6)]
    results = [backward(backend.put(dy)) for dy in seeds]
    for gradients, dy in zip(results, seeds, strict=True):
        assert_gradients(gradients, expect_gradients(*values, dy, activation=activation))


@on("host", "auto")
def test_y_itself_may_be_dy(backend):
    values = layer(24, 40, 48, float32)
    y, backward = fuselt.linear_vjp(*backend.put_all(*values), activation="relu")
    dy = fetch(y)
    assert_gradients(backward(y), expect_gradients(*values, dy, activation="relu"))
    assert_equal(y, dy)


@on("host", "auto")
def test_layers_of_one_shape_each_keep_their_own(backend):
    layers, dy = (
        [layer(24, 40, 48, float16, seed) for seed in range(3)],
        integers((24, 48), float16),
    )
    pending = [fuselt.linear_vjp(*backend.put_all(*v), activation="gelu")[1] for v in layers]
    for values, backward in zip(layers[::-1], pending[::-1], strict=True):
        assert_gradients(
            backward(backend.put(dy)), expect_gradients(*values, dy, activation="gelu")
        )


@each("layout", ["c", "transposed", "stepped"])
@each("types", [(float16, float16), (float16, float32), (bfloat16, float32), (float64, float64)])
def test_gradients_go_into_given_arrays(backend, types, layout):
    values, dy = layer(72, 40, 48, types[0]), integers((72, 48), types[0], 5)
    layouts = {"dweight": layout, "dbias": layout}
    for param_scale in (1.0, -0.125, 0.3):
        settings = {"activation": "relu", "param_scale": param_scale, "layouts": layouts}
        given = {"dweight": blank((48, 40), types[1]), "dbias": blank((48,), types[1])}
        check_vjp(backend, *values, dy, **given, **settings)
        given = {"dweight": integers((48, 40), types[1], 6), "dbias": normal((48,), types[1], 7)}
        check_vjp(backend, *values, dy, **given, **settings, accumulate=True)


def test_param_scale_leaves_the_gradient_of_x_alone(backend):
    check_vjp(
        backend, *layer(24, 40, 48, float32), integers((24, 48), float32, 5), param_scale=0.25
    )


@each("dtype", HALF)
def test_scaling_and_accumulating_come_before_rounding(backend, dtype):
    x, weight, bias, dy = (
        np.ones(shape, dtype) for shape in [(4097, 24), (24, 24), 24, (4097, 24)]
    )
    _, backward = fuselt.linear_vjp(*backend.put_all(x, weight, bias))
    dweight, dbias = backend.put_all(np.full((24, 24), -4096, dtype), np.full(24, -4096, dtype))
    backward(backend.put(dy), dweight=dweight, dbias=dbias, accumulate=True)
    assert_equal(dweight, 1)
    assert_equal(dbias, 1)
    # Unscaled, these sums are far beyond float16.
    gradients = backward(backend.put(np.full((4097, 24), 1024, dtype)), param_scale=2.0**-22)
    assert_equal(gradients.weight, 1)
    assert_equal(gradients.bias, 1)


@on("auto")
def test_neither_an_accumulated_nor_an_unneeded_gradient_is_allocated(backend):
    x, weight, bias = backend.put_all(*layer(32, 2048, 2048, float16))
    with fuselt.options(workspace_bytes=2**20):
        _, backward = fuselt.linear_vjp(x, weight, bias, activation="relu")
    dy, dweight = backend.put_all(np.ones((32, 2048), float16), np.zeros((2048, 2048), float32))
    with gpu.allocations() as sizes:
        backward(dy, needs=("weight",), dweight=dweight, accumulate=True)
        backward(dy, needs=("bias",))
    assert max(sizes) < weight.nbytes


@on("auto")
def test_it_saves_no_more_than_the_activation_needs(backend):
    arrays = backend.put_all(*layer(512, 64, 1024, float16))
    pool = gpu.cupy.get_default_memory_pool()
    for activation, most in [(None, 0), ("relu", 2**20), ("gelu", 2**20), ("swiglu", 2**20)]:
        fuselt.linear_vjp(*arrays, activation=activation)
        before = pool.used_bytes()
        y, backward = fuselt.linear_vjp(*arrays, activation=activation)
        assert pool.used_bytes() - before <= y.nbytes + most
        del y, backward


@on("auto")
def test_it_uses_the_options_of_the_forward_call(backend):
    gpu.require_capability(80, "TF32")
    arrays = backend.put_all(*layer(512, 512, 512, float32, exact=False))
    dy = backend.put(normal((512, 512), float32, 5))
    _, plain = fuselt.linear_vjp(*arrays)
    with fuselt.options(fp32_precision="tf32"):
        _, rough = fuselt.linear_vjp(*arrays)
        inside = {"plain": plain(dy), "rough": rough(dy)}
    for name in ("x", "weight"):
        assert same_bits(getattr(plain(dy), name), getattr(inside["plain"], name))
        assert same_bits(getattr(rough(dy), name), getattr(inside["rough"], name))
        assert not same_bits(getattr(inside["plain"], name), getattr(inside["rough"], name))


BAD = {
    "dy has too few rows": ({"dy": ones(5, 4)}, ValueError, "dy"),
    "dy is transposed": ({"dy": ones(4, 6)}, ValueError, "dy"),
    "dy is a list": ({"dy": [[1.0] * 4] * 6}, TypeError, "dy"),
    "dy is complex": ({"dy": ones(6, 4, dtype=complex64)}, TypeError, "dy"),
    "misspelt need": ({"needs": ("x", "wieght")}, ValueError, "wieght.*weight"),
    "dweight is transposed": ({"dweight": ones(8, 4)}, ValueError, "dweight"),
    "dweight holds integers": ({"dweight": ones(4, 8, dtype=np.int32)}, TypeError, "dweight"),
    "dweight repeats": ({"dweight": np.broadcast_to(ones(8), (4, 8))}, ValueError, "dweight"),
    "dbias is too long": ({"dbias": ones(5)}, ValueError, "dbias"),
    "dbias holds integers": ({"dbias": ones(4, dtype=np.int32)}, TypeError, "dbias"),
    "nothing to add to": (
        {"dweight": None, "dbias": None, "accumulate": True},
        ValueError,
        "accumulate",
    ),
    "param_scale is text": ({"param_scale": "2"}, TypeError, "param_scale"),
}


@each("case", BAD)
@on("host", "auto")
def test_bad_arguments_are_refused_before_anything_is_written(backend, case):
    changes, error, message = BAD[case]
    _, backward = fuselt.linear_vjp(*backend.put_all(*layer(6, 8, 4, float32)), activation="relu")
    arguments = {"dy": ones(6, 4), "dweight": ones(4, 8), "dbias": ones(4)} | changes
    arena = Arena(backend, {k: v for k, v in arguments.items() if isinstance(v, np.ndarray)})
    with pytest.raises(error, match=message):
        backward(**arguments | arena.arrays)
    arena.assert_unchanged()


@on("host", "auto")
def test_only_real_floating_point_layers_have_gradients(backend):
    x, weight, _ = backend.put_all(*layer(6, 8, 4, float32))
    with pytest.raises(TypeError, match="complex64"):
        fuselt.linear_vjp(*backend.put_all(*layer(6, 8, 4, complex64)))
    with pytest.raises(TypeError, match="int8"):
        fuselt.linear_vjp(*backend.put_all(ones(6, 8, dtype=np.int8), ones(4, 8, dtype=np.int8)))
    with pytest.raises(TypeError, match="weight"):
        fuselt.linear_vjp(x, fuselt.quantize(weight, "int8"))
