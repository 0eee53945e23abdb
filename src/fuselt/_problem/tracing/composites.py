"""Functions for user-defined activations that are built from the primitives in functions.py."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_MOST_MULTIPLIED_POWER = 16
_MOST_SINC_SERIES = 0.25  # up to this angle, six Taylor terms reach float64's precision


def _inverse_square_root(x: Any) -> Any:
    # Match pow(x, -0.5), which is 0 at -inf and +inf at -0.0. Adding 0.0 turns -0.0 into 0.0.
    return np.where(x == -math.inf, 0, 1 / np.sqrt(x + 0.0))


def by_multiplying(base: Any, exponent: object) -> Any:
    """Return `base ** exponent` without calling the slow `pow`, or None if that is not possible.

    The exponent must be a constant: 0.5, -0.5 or a small integer.
    """
    if not isinstance(exponent, int | float) or not abs(exponent) <= _MOST_MULTIPLIED_POWER:
        return None
    if exponent == -0.5:
        return _inverse_square_root(base)
    if exponent < 0:
        # Take the reciprocal first, which avoids overflow in the derivative for more inputs.
        return by_multiplying(1 / base, -exponent)
    if exponent in (0, 0.5, 1):
        return np.sqrt(base) if exponent == 0.5 else base if exponent else np.ones_like(base)
    if exponent % 1:
        return None
    half = by_multiplying(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **by_name: Any) -> Any:
    least, most = by_name.get("min", a_min), by_name.get("max", a_max)
    a = a if least is None else np.maximum(a, least)
    return a if most is None else np.minimum(a, most)


def _round(a: Any, decimals: Any = None) -> Any:
    if decimals is not None:
        raise TypeError("in a formula, round takes no decimals; scale the value, and use np.rint")
    return np.rint(a)


def _is_past_zero(rest: Any, divisor: Any) -> Any:
    """Return whether `rest`, from C's fmod, has the opposite sign to Python's remainder."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    # A zero remainder must take the divisor's sign. Setting the sign by arithmetic preserves the
    # derivative.
    signed = np.where(b < 0, -(0.0 - rest), rest + 0.0)
    return np.where(_is_past_zero(rest, b), rest + b, signed)


def _floor_divide(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where(b == 0, a / b, np.rint((a - rest) / b) - _is_past_zero(rest, b))


def _expit(x: Any) -> Any:
    # The exponent is never positive, so that neither the value nor its derivative overflows.
    small = np.exp(np.where(x < 0, x, -x))
    return np.where(x < 0, small, 1) / (1 + small)


def _sinc(x: Any) -> Any:
    # The derivative of sin(x) / x suffers cancellation near 0, so use the Taylor series there.
    angle, series = math.pi * x, 1 / math.factorial(11)
    for power in range(8, -1, -2):
        series = 1 / math.factorial(power + 1) - angle * angle * series
    return np.where(abs(angle) < _MOST_SINC_SERIES, series, np.sin(angle) / angle)


def _ignoring_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, choose(a, b)))


KEYWORDS = {
    "clip": ("a_min", "a_max", "min", "max"),
    "full_like": ("fill_value",),
    **dict.fromkeys(("round", "around"), ("decimals",)),
}

# These functions receive numbers: a boolean argument is converted to 0 or 1 first.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "fabs": np.absolute,
    "fix": np.trunc,
    "true_divide": np.divide,
    "float_power": np.power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, np.rint(x))),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "fmax": _ignoring_nan(np.maximum),
    "fmin": _ignoring_nan(np.minimum),
    "logaddexp2": lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "expit": _expit,
    "sinc": _sinc,
    "clip": _clip,
    "isnan": lambda x: np.not_equal(x, x),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "zeros_like": lambda _: 0,
    "ones_like": lambda _: 1,
    "full_like": lambda _, fill_value: fill_value,
    **dict.fromkeys(("round", "around"), _round),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
}
