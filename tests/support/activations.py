"""The activations and their derivatives in float64, written apart from the library's own."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

POINTWISE = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "mish", "leaky_relu")
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
ACTIVATIONS = (*POINTWISE, *GATED)


class Function(NamedTuple):
    """An activation, with what is needed to carry an error through it."""

    value: Callable
    derivative: Callable
    steepest: float  # the largest |derivative|
    kink: float | None = None  # the derivative's jump at 0; None if smooth, with |f''| <= 1


def _normal_cdf(z):
    tails = np.fromiter(map(math.erfc, (-z / math.sqrt(2)).ravel().tolist()), np.float64, z.size)
    return 0.5 * tails.reshape(z.shape)


def _sigmoid(z):
    small = np.exp(-np.abs(z))
    return np.where(z >= 0, 1, small) / (1 + small)


def _gelu_derivative(z):
    return _normal_cdf(z) + z * np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _tanh_gate(z):
    return _sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z))


def _gelu_tanh_derivative(z):
    gate, rest = _tanh_gate(z), _tanh_gate(-z)
    return gate + z * gate * rest * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * z * z)


def _mish_gate(z):
    return np.tanh(np.logaddexp(0, z))


def _tanh_derivative(z):
    return 4 * _sigmoid(2 * z) * _sigmoid(-2 * z)


def _mish_derivative(z):
    return _mish_gate(z) + z * _tanh_derivative(np.logaddexp(0, z)) * _sigmoid(z)


def _leaky_relu(slope):
    return Function(
        lambda z: np.where(z > 0, z, slope * z),
        lambda z: np.where(z > 0, 1.0, slope),
        max(1, abs(slope)),
        abs(1 - slope),
    )


_FUNCTIONS = {
    "relu": Function(lambda z: np.maximum(z, 0), lambda z: np.where(z > 0, 1.0, 0.0), 1, 1),
    "leaky_relu": _leaky_relu(0.01),
    "gelu": Function(lambda z: z * _normal_cdf(z), _gelu_derivative, 1.13),
    "gelu_tanh": Function(lambda z: z * _tanh_gate(z), _gelu_tanh_derivative, 1.13),
    "silu": Function(
        lambda z: z * _sigmoid(z), lambda z: _sigmoid(z) * (1 + z * _sigmoid(-z)), 1.1
    ),
    "sigmoid": Function(_sigmoid, lambda z: _sigmoid(z) * _sigmoid(-z), 0.25),
    "tanh": Function(np.tanh, _tanh_derivative, 1),
    "mish": Function(lambda z: z * _mish_gate(z), _mish_derivative, 1.09),
}


def function_of(activation):
    """Return the `Function` of an activation; for a gated one, that of its gate."""
    if isinstance(activation, tuple):
        return _leaky_relu(activation[1])
    return _FUNCTIONS[GATED.get(activation, activation)]
