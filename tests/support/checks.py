"""Make one call from NumPy operands, and check all that every call promises.

That is the result's shape, dtype, layout and values, and that no other byte near an operand has
changed. `layouts` maps arguments' names to layouts; naming `out` in it passes an `out` of NaN.
"""

import numpy as np

import fuselt
from support.activations import GATED
from support.arrays import Arena, blank, fetch
from support.bounds import assert_within
from support.data import widen
from support.expected import expect_gradients, expect_linear, expect_matmul


def _check(backend, call, operands, expected, layouts, out_dtype):
    if "out" in (layouts or {}):
        arena = Arena(
            backend, {**operands, "out": blank(expected.value.shape, expected.dtype)}, layouts
        )
        assert call(**arena.arrays) is arena["out"]
        got = arena.assert_unchanged(but=["out"])["out"]
    else:
        arena = Arena(backend, operands, layouts)
        result = call(**arena.arrays, out_dtype=out_dtype)
        assert result.shape == () or isinstance(result, backend.xp.ndarray)
        assert result.flags.c_contiguous
        got = fetch(result)
        arena.assert_unchanged()
    assert_within(got, expected)
    return got


def check_linear(
    backend, x, weight, bias=None, *, activation=None, residual=None, out_dtype=None, layouts=None,
    prepared=False,
):  # fmt: skip
    """Check `fuselt.linear`, or `fuselt.Linear` if `prepared`. Return the result."""

    def call(x, weight, bias, **rest):
        if prepared:
            return fuselt.Linear(weight, bias, activation=activation)(x, **rest)
        return fuselt.linear(x, weight, bias, activation=activation, **rest)

    operands = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    expected = expect_linear(**operands, activation=activation, out_dtype=out_dtype)
    return _check(backend, call, operands, expected, layouts, out_dtype)


def check_matmul(backend, a, b, *, c=None, bias=None, out_dtype=None, layouts=None, **settings):
    """Check `fuselt.matmul`; `settings` are `alpha`, `beta` and `activation`. Return the result."""

    def call(a, b, **rest):
        return fuselt.matmul(a, b, **rest, **settings)

    operands = {"a": a, "b": b, "c": c, "bias": bias}
    expected = expect_matmul(**operands, **settings, out_dtype=out_dtype)
    return _check(backend, call, operands, expected, layouts, out_dtype)


def check_vjp(
    backend, x, weight, bias, dy, *, activation=None, dweight=None, dbias=None, layouts=None,
    **settings,
):  # fmt: skip
    """Check `fuselt.linear_vjp` and one `backward`, which is given `settings`."""
    given = {"dweight": dweight, "dbias": dbias}
    arena = Arena(backend, {"x": x, "weight": weight, "bias": bias, "dy": dy, **given}, layouts)
    y, backward = fuselt.linear_vjp(
        arena["x"], arena["weight"], arena["bias"], activation=activation
    )
    gradients = backward(arena["dy"], dweight=arena["dweight"], dbias=arena["dbias"], **settings)

    assert_within(y, expect_linear(x, weight, bias, activation=activation), "y")
    expected = expect_gradients(x, weight, bias, dy, activation=activation, **given, **settings)
    for name, bounded in expected.items():
        gradient = getattr(gradients, name)
        if bounded is None:
            assert gradient is None
            continue
        if given.get(f"d{name}") is not None:
            assert gradient is arena[f"d{name}"]
        assert_within(gradient, bounded, f"the gradient of {name}")
    arena.assert_unchanged(but=[name for name, array in given.items() if array is not None])


def derivative(backend, activation, z):
    """Return the derivative at each of `z`, as the bias gradient of one row."""
    bias = np.concatenate([z, np.ones_like(z)]) if activation in GATED else z
    x, weight = np.zeros((1, 8), z.dtype), np.ones((len(bias), 8), z.dtype)
    _, backward = fuselt.linear_vjp(*backend.put_all(x, weight, bias), activation=activation)
    gradients = backward(backend.put(np.ones_like(z)[None]), needs=("bias",))
    return widen(fetch(gradients.bias))[: len(z)]
