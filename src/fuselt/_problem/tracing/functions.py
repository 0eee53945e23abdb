"""The elementwise operations that can be recorded from a Python activation or epilogue.

Each has a NumPy form, a CUDA form and its derivatives.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fuselt._dtypes import Array

_RANGE_STARTS = (7 * (127 - 12) << 20, 7 * (127 + 14) << 20)  # must match math.cuh


class Function(NamedTuple):
    """One elementwise primitive. Its arguments and result are numbers, unless marked as boolean."""

    on_host: Callable[..., Any]
    cuda: str  # a CUDA expression with `{}` for each argument; the helpers are in math.cuh
    instructions: int = 1  # estimated GPU instructions, in float32
    # Called as partials(result, *arguments), and returns the derivative with respect to each
    # argument. None if all the derivatives are 0.
    partials: Callable[..., tuple[Any, ...]] | None = None
    gives_condition: bool = False  # the result is boolean
    condition_terms: int = 0  # the number of leading arguments that are boolean


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    """Vectorise a function from `math` that NumPy lacks."""
    in_double = np.vectorize(function, otypes=[np.float64])
    return lambda x: in_double(x.astype(np.float64)).astype(x.dtype)


def _times_both(x: Array, first: Array, second: Array) -> Array:
    is_in_order = np.abs(first) < np.abs(second)
    return x * np.where(is_in_order, first, second) * np.where(is_in_order, second, first)


def _compress_range(x: Array) -> Array:
    """Compute `compress_range` of math.cuh with NumPy."""
    size = np.abs(x).astype(np.float32)
    low, high = (((size.view(np.int32) >> 3) + start).view(np.float32) for start in _RANGE_STARTS)
    return np.copysign(np.maximum(np.minimum(size, high), low), x)


def _expand_range(x: Array) -> Array:
    """Compute `expand_range` of math.cuh with NumPy."""
    size = np.abs(x).astype(np.float32)
    start = np.where(size < 1, *_RANGE_STARTS).astype(np.int32)
    is_compressed = ((size > 0) & (size < 2.0**-12)) | ((size > 2.0**14) & np.isfinite(size))
    expanded = np.asarray((size.view(np.int32) - start) << 3).view(np.float32)
    return np.where(is_compressed, np.copysign(expanded, x), x)


def _share(x: Any) -> Any:
    """Return sigmoid(x), the derivative of logaddexp(a, b) with respect to a at x = a - b."""
    return np.exp(-np.logaddexp(0, -x))


def _inverse_root(a: Any, b: Any) -> Any:
    return 1 / np.sqrt(a * b)


def _greater_share(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the partial derivatives of max(a, b). At a tie, both are 0.5."""
    return np.where(a == b, 0.5, ~(a < b)), np.where(a == b, 0.5, ~(b < a))


def _power_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return np.where(b == 0, 0, b * a ** (b - 1)), np.where(a == 0, 0, y * np.log(a))


def _angle_partials(_: Any, a: Any, b: Any) -> tuple[Any, Any]:
    radius = np.hypot(a, b)
    return b / radius / radius, -a / radius / radius


def _test(on_host: Callable[..., Any], cuda: str, condition_terms: int = 0) -> Function:
    return Function(on_host, cuda, gives_condition=True, condition_terms=condition_terms)


_LN2, _LN10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)

# Keyed by the name of the NumPy or SciPy ufunc.
UFUNCS = {
    "negative": Function(np.negative, "-{}", 0, lambda *_: (-1,)),
    "absolute": Function(np.abs, "fabs({})", 0, lambda _, x: (np.sign(x),)),
    "add": Function(np.add, "{} + {}", 1, lambda *_: (1, 1)),
    "subtract": Function(np.subtract, "{} - {}", 1, lambda *_: (1, -1)),
    "multiply": Function(np.multiply, "{} * {}", 1, lambda _, a, b: (b, a)),
    "divide": Function(np.divide, "quotient({}, {})", 7, lambda y, _, b: (1 / b, -y / b)),
    "power": Function(np.power, "pow({}, {})", 60, _power_partials),
    "fmod": Function(np.fmod, "fmod({}, {})", 40, lambda y, a, b: (1, np.rint((y - a) / b))),
    "sqrt": Function(np.sqrt, "sqrt({})", 8, lambda y, _: (0.5 / y,)),
    "cbrt": Function(np.cbrt, "cbrt({})", 14, lambda y, _: (1 / (3 * y * y),)),
    "hypot": Function(np.hypot, "hypot({}, {})", 22, lambda y, a, b: (a / y, b / y)),
    "exp": Function(np.exp, "exp({})", 8, lambda y, _: (y,)),
    "exp2": Function(np.exp2, "exp2({})", 4, lambda y, _: (y * _LN2,)),
    "expm1": Function(np.expm1, "expm1({})", 24, lambda _, x: (np.exp(x),)),
    "log": Function(np.log, "log({})", 24, lambda _, x: (1 / x,)),
    "log2": Function(np.log2, "log2({})", 26, lambda _, x: (1 / _LN2 / x,)),
    "log10": Function(np.log10, "log10({})", 26, lambda _, x: (1 / _LN10 / x,)),
    "log1p": Function(np.log1p, "log1p({})", 28, lambda _, x: (1 / (1 + x),)),
    "logaddexp": Function(
        np.logaddexp, "log_add_exp({}, {})", 40, lambda _, a, b: (_share(a - b), _share(b - a))
    ),
    "sin": Function(np.sin, "angles.sine({})", 16, lambda _, x: (np.cos(x),)),
    "cos": Function(np.cos, "angles.cosine({})", 16, lambda _, x: (-np.sin(x),)),
    "tan": Function(np.tan, "tan({})", 40, lambda y, _: (1 + y * y,)),
    "arcsin": Function(np.arcsin, "asin({})", 24, lambda _, x: (_inverse_root(1 - x, 1 + x),)),
    "arccos": Function(np.arccos, "acos({})", 24, lambda _, x: (-_inverse_root(1 - x, 1 + x),)),
    "arctan": Function(np.arctan, "atan({})", 20, lambda _, x: (1 / (1 + x * x),)),
    "arctan2": Function(np.arctan2, "atan2({}, {})", 44, _angle_partials),
    "sinh": Function(np.sinh, "sinh({})", 24, lambda _, x: (np.cosh(x),)),
    "cosh": Function(np.cosh, "cosh({})", 16, lambda _, x: (np.sinh(x),)),
    "tanh": Function(np.tanh, "tanh({})", 16, lambda _, x: (np.cosh(x) ** -2,)),
    "arcsinh": Function(np.arcsinh, "asinh({})", 46, lambda _, x: (1 / np.hypot(x, 1),)),
    "arccosh": Function(
        np.arccosh, "acosh({})", 46, lambda _, x: (1 / np.sqrt(x - 1) / np.sqrt(x + 1),)
    ),
    "arctanh": Function(np.arctanh, "atanh({})", 36, lambda _, x: (1 / ((1 - x) * (1 + x)),)),
    "erf": Function(
        _from_math(math.erf), "erf({})", 24, lambda _, x: (_ERF_SLOPE * np.exp(-x * x),)
    ),
    "erfc": Function(
        _from_math(math.erfc), "erfc({})", 46, lambda _, x: (-_ERF_SLOPE * np.exp(-x * x),)
    ),
    "maximum": Function(np.maximum, "at_least({}, {})", 1, lambda _, a, b: _greater_share(a, b)),
    "minimum": Function(np.minimum, "at_most({}, {})", 1, lambda _, a, b: _greater_share(b, a)),
    "copysign": Function(
        np.copysign, "copysign({}, {})", 1, lambda y, a, _: (np.sign(y) * np.sign(a), 0)
    ),
    "floor": Function(np.floor, "floor({})", 2),
    "ceil": Function(np.ceil, "ceil({})", 2),
    "trunc": Function(np.trunc, "trunc({})", 2),
    "rint": Function(np.rint, "rint({})", 2),
    "less": _test(np.less, "{} < {}"),
    "less_equal": _test(np.less_equal, "{} <= {}"),
    "greater": _test(np.greater, "{} > {}"),
    "greater_equal": _test(np.greater_equal, "{} >= {}"),
    "equal": _test(np.equal, "{} == {}"),
    "not_equal": _test(np.not_equal, "{} != {}"),
    "signbit": _test(np.signbit, "signbit({}) != 0"),
    "logical_not": _test(np.logical_not, "!{}", 1),
    "logical_and": _test(np.logical_and, "{} && {}", 2),
    "logical_or": _test(np.logical_or, "{} || {}", 2),
    "logical_xor": _test(np.logical_xor, "{} != {}", 2),
}

# The ufuncs, and the primitives behind the methods of `activations.Math`. Most of those are used
# only by the built-in activations and the epilogue.
FUNCTIONS = UFUNCS | {
    "where": Function(
        np.where, "{} ? {} : {}", 1, lambda _, chosen, *__: (0, chosen, ~chosen), condition_terms=1
    ),
    "unfused_add": Function(np.add, "add({}, {})", 1, lambda *_: (1, 1)),
    "multiply_add": Function(lambda a, b, addend: addend + a * b, "multiply_add({}, {}, {})"),
    "quick_divide": Function(np.divide, "quick_divide({}, {})"),
    "quick_exp": Function(np.exp, "quick_exp({})"),
    "quick_exp2": Function(np.exp2, "quick_exp2({})"),
    "times_both": Function(_times_both, "times_both({}, {}, {})", 5),
    "compress_range": Function(_compress_range, "compress_range({})", 7),
    "expand_range": Function(_expand_range, "expand_range({})", 7),
    "capped_magnitude": Function(lambda z, cap: np.fmin(np.abs(z), cap), "fmin(fabs({}), {})"),
    "normal_tail": Function(
        _from_math(lambda distance: 0.5 * math.erfc(distance * math.sqrt(0.5))), "normal_tail({})"
    ),
}
