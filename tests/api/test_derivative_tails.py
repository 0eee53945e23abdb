"""Derivatives keep their relative accuracy where an activation saturates."""

import collections
import decimal
import functools
import math
from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest

from fuselt._problem.activations import ACTIVATIONS
from support import GATED, REAL, assert_equal, each, float32, on
from support.activations import function_of
from support.checks import derivative

# Exact in every type. The derivatives' zeros, where no accuracy is relative, lie nearer to 0.
DISTANCES = [*np.arange(3, 20, 1 / 8), *range(20, 44), 64, 80, 160, 320, 640]
TAILS = np.array([*DISTANCES, *(-distance for distance in DISTANCES)])


def sigmoid(z):
    return 1 / (1 + (-z).exp())


def tanh(z):
    return 2 * sigmoid(2 * z) - 1


def cubic(z):
    return Decimal(math.sqrt(8 / math.pi)) * (z + Decimal("0.044715") * z**3)


FUNCTIONS = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "silu": lambda z: z * sigmoid(z),
    "gelu_tanh": lambda z: z * sigmoid(cubic(z)),
    "mish": lambda z: z * (1 - 2 / ((1 + z.exp()) ** 2 + 1)),
}


@functools.cache
def exact(name):
    """Return the derivative at `TAILS` by differences, with more digits than can cancel."""
    function, step = FUNCTIONS[name], Decimal("1e-20")
    with decimal.localcontext(prec=360, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN):
        points = map(Decimal, TAILS.tolist())
        return np.array(
            [float((function(z + step) - function(z - step)) / 2 / step) for z in points]
        )


def assert_accurate(found, name, dtype):
    limits, expected = ml_dtypes.finfo(dtype), exact(name)
    # Near 1 only the last roundings count. Near 0 those of the exponential and the products do,
    # and for gelu_tanh those of the exponent, magnified by its size.
    units = np.full(len(TAILS), 8.0)
    if name == "gelu_tanh":
        units += 4 * np.abs([float(cubic(Decimal(z))) for z in TAILS.tolist()])
    units[expected > 0.5] = 2
    if dtype.itemsize == 2:  # computed in float32 and rounded once
        units[:] = 1
    # Below this the exponential has underflowed, in the type in which it is computed.
    is_normal = np.abs(expected) > 1024 * np.finfo(float32 if dtype.itemsize == 2 else dtype).tiny
    error = np.abs(found - expected) - float(limits.smallest_subnormal)
    is_wrong = is_normal & ~(error <= units * float(limits.eps) * np.abs(expected))
    assert TAILS[is_wrong].tolist() == []


def test_the_derivative_of_tanh_where_tanh_rounds_to_minus_one(backend):
    found = derivative(backend, "tanh", np.full(8, -9.0109, float32))
    assert found == pytest.approx(5.96e-8, rel=1e-3)


@each("activation", [*FUNCTIONS, "swiglu"])
@each("dtype", REAL)
def test_derivatives_are_accurate_in_both_tails(backend, dtype, activation):
    found = derivative(backend, activation, TAILS.astype(dtype))
    assert_accurate(found, GATED.get(activation, activation), dtype)


@each("name", FUNCTIONS)
def test_the_other_tests_reference_does_not_cancel(name):
    assert_accurate(function_of(name).derivative(TAILS), name, np.dtype(np.float64))


@each("activation", [*FUNCTIONS, "swiglu"])
@each("dtype", REAL)
@on("host", "auto")
def test_derivatives_at_infinities_and_nan(backend, dtype, activation):
    z = np.resize(np.array([np.inf, -np.inf, np.nan]), len(TAILS)).astype(dtype)
    found = derivative(backend, activation, z)
    assert_equal(found[:3], [0 if activation in ("sigmoid", "tanh") else 1, 0, np.nan])


@each("name", FUNCTIONS)
def test_a_gradient_costs_one_exponential_and_one_reciprocal(name):
    calls = collections.Counter()

    class Counting:
        where, magnitude = staticmethod(np.where), np.absolute  # these four are cheap
        at_least, at_most = np.maximum, np.minimum

        def __getattr__(self, operation):
            calls[operation] += 1
            return getattr(np, operation)

    ACTIVATIONS[name].gradient(Counting(), np.ones(1), np.ones(1))
    assert calls == {"exp": 1, "divide": 1}
