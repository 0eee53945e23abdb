"""Reference layers in plain NumPy or CuPy, with test data and an error measure.

The activations are deliberately written out again here, so that fuselt's results are not checked
against fuselt's own definitions.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fuselt._dtypes import Array, DType, accumulator

Operands: TypeAlias = tuple[Array, Array, Array]  # x, weight and bias

_PERIOD = 262_147  # large arrays repeat with this period, a prime so that their rows differ
_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)

_FORMULAS: dict[str | None, Callable[[Any, Array], Array]] = {
    None: lambda _, z: z,
    "relu": lambda xp, z: xp.maximum(z, 0),
    "leaky_relu": lambda xp, z: xp.maximum(z, 0.01 * z),
    "gelu": lambda xp, z: 0.5 * z * (1 + xp.erf(z * math.sqrt(0.5))),
    "gelu_tanh": lambda xp, z: (
        0.5 * z * (1 + xp.tanh(_ROOT_2_OVER_PI * (z + 0.044715 * z * z * z)))
    ),
    "silu": lambda xp, z: z / (1 + xp.exp(-z)),
    "mish": lambda xp, z: z * xp.tanh(xp.log1p(xp.exp(z))),
    "sigmoid": lambda xp, z: 1 / (1 + xp.exp(-z)),
    "tanh": lambda xp, z: xp.tanh(z),
}
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def expression(module: Any, erf: Any, activation: str | None) -> Callable[..., Array]:
    """Return the layer as a function of `x`, `weight` and `bias`, in NumPy or CuPy."""
    names = ("maximum", "tanh", "exp", "log1p")
    xp = SimpleNamespace(erf=erf, **{name: getattr(module, name) for name in names})
    if activation not in _GATES:
        formula = _FORMULAS[activation]
        return lambda x, weight, bias: formula(xp, x @ weight.T + bias)
    gate = _FORMULAS[_GATES[activation]]

    def gated(x: Array, weight: Array, bias: Array) -> Array:
        z, half = x @ weight.T + bias, len(weight) // 2
        return gate(xp, z[:, :half]) * z[:, half:]

    return gated


def in_float64(operands: Operands, activation: str | None) -> Array:
    """Return the reference result for NumPy operands, computed in float64."""
    layer = expression(np, np.vectorize(math.erf, otypes=[np.float64]), activation)
    with np.errstate(all="ignore"):
        return layer(*(array.astype(np.float64) for array in operands))


def normal_operands(m: int, k: int, n: int, dtype: DType) -> Operands:
    """Draw normally distributed operands, scaled so that pre-activations are of order 1."""
    generator = np.random.default_rng(0)

    def draw(scale: float, *shape: int) -> Array:
        values = generator.normal(scale=scale, size=min(math.prod(shape), _PERIOD))
        return np.resize(values.astype(dtype), shape)

    return draw(1, m, k), draw(k**-0.5, n, k), draw(0.5, n)


def error_of(result: Array, expected: Array) -> float:
    """Return the RMS error, divided by the RMS of `expected` or by 1, whichever is larger.

    The floor of 1 keeps a small output whose dot products happen to cancel from looking wrong. The
    error is infinite unless `result` has the infinities and NaN of `expected`, and no others.
    """
    result, is_number = result.astype(np.float64), np.isfinite(expected)
    has_the_others = np.array_equal(result[~is_number], expected[~is_number], equal_nan=True)
    if not (has_the_others and np.isfinite(result[is_number]).all()):
        return math.inf
    size = max(float(np.linalg.norm(expected[is_number])), math.sqrt(expected.size))
    return float(np.linalg.norm(result[is_number] - expected[is_number]) / size)


def tolerance(dtype: DType, k: int) -> float:
    """Return the limit for `error_of`: a few roundings, plus the error of accumulating over K."""
    rounding, addition = (float(ml_dtypes.finfo(t).eps) for t in (dtype, accumulator(dtype)))
    return 2 * rounding + 16 * addition * math.sqrt(k)
