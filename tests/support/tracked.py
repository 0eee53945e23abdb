"""Running a formula in float64 with a bound on its error, and on that of its derivative."""

import functools
import itertools
import math

import numpy as np

from support.data import float64, widen

# CUDA and NumPy document up to 5 ulp, to which the error of the float64 reference is added.
FUNCTION_ULPS = 8
_EXACT = ("negative", "absolute", "maximum", "minimum", "sign", "floor")
_ULPS = dict.fromkeys(_EXACT, 0) | dict.fromkeys(("add", "subtract", "multiply"), 1)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_NEAR_A_ZERO = 1e-12  # the absolute error of a float32 sine or cosine of a huge angle


def _share(difference):
    return (np.sign(difference) + 1) * 0.5


# From the terms, the derivative by each.
_PARTIALS = {
    "negative": lambda _: (-1,),
    "absolute": lambda x: (np.sign(x),),
    "add": lambda *_: (1, 1),
    "subtract": lambda *_: (1, -1),
    "multiply": lambda a, b: (b, a),
    "divide": lambda a, b: (1 / b, -(a / b) / b),
    "maximum": lambda a, b: (_share(a - b), _share(b - a)),
    "minimum": lambda a, b: (_share(b - a), _share(a - b)),
    "hypot": lambda a, b: (a / np.hypot(a, b), b / np.hypot(a, b)),
    "logaddexp": lambda a, b: (np.exp(-np.logaddexp(0, b - a)), np.exp(-np.logaddexp(0, a - b))),
    "floor": lambda _: (0,),
    "sqrt": lambda x: (0.5 / np.sqrt(x),),
    "exp": lambda x: (np.exp(x),),
    "log": lambda x: (1 / x,),
    "log1p": lambda x: (1 / (1 + x),),
    "sin": lambda x: (np.cos(x),),
    "cos": lambda x: (-np.sin(x),),
    "tanh": lambda x: (1 / (np.cosh(x) * np.cosh(x)),),
    "arctan": lambda x: (1 / (1 + x * x),),
    "erf": lambda x: (2 / math.sqrt(math.pi) * np.exp(-x * x),),
}


class Tracked(np.lib.mixins.NDArrayOperatorsMixin):
    """Float64 values, with a running bound on the error of computing them in the type `work`.

    A condition's error is 1 where it could go either way. `slope` is the derivative by one input.
    """

    def __init__(self, value, error, work, slope=None):
        self.value, self.work, self.slope = value, work, slope
        self.error = np.where(np.isnan(error), np.inf, error)

    @classmethod
    def of(cls, term, work):
        """Return a constant or a parameter, which is converted to `work`."""
        if isinstance(term, Tracked):
            return term
        value = widen(term)
        return cls(value, np.abs(widen(value.astype(work)) - value), work)

    def __array_ufunc__(self, ufunc, _, *terms):
        name, terms = ufunc.__name__, [Tracked.of(term, self.work) for term in terms]
        value = ufunc(*(term.value for term in terms))
        if value.dtype == bool:
            doubt = sum(term.error for term in terms)
            is_near = name not in _COMPARISONS or np.abs(terms[0].value - terms[1].value) <= doubt
            return Tracked(value, 1.0 * ((doubt > 0) & is_near), self.work)
        # The errors are small enough that a function strays furthest at a corner of their box.
        corners = itertools.product(*((t.value - t.error, t.value + t.error) for t in terms))
        error = functools.reduce(np.maximum, (np.abs(ufunc(*each) - value) for each in corners))
        info, ulps = np.finfo(self.work), _ULPS.get(name, FUNCTION_ULPS)
        error = error + ulps * (info.eps * (np.abs(value) + error) + info.smallest_subnormal)
        error = error + _NEAR_A_ZERO * (name in ("sin", "cos") and self.work != float64)
        if all(term.slope is None for term in terms):
            return Tracked(value, error, self.work)
        partials = _PARTIALS[name](*(Tracked(t.value, t.error, self.work) for t in terms))
        parts = [t.slope * p for t, p in zip(terms, partials, strict=True) if t.slope is not None]
        return Tracked(value, error, self.work, sum(parts[1:], parts[0]))

    def __array_function__(self, function, _, terms, __):
        assert function is np.where
        chosen, yes, no = (Tracked.of(term, self.work) for term in terms)
        either = np.abs(yes.value - no.value) + yes.error + no.error
        error = np.where(chosen.error > 0, either, np.where(chosen.value, yes.error, no.error))
        slope = None
        if yes.slope is not None or no.slope is not None:
            slope = np.where(chosen, *(0 if t.slope is None else t.slope for t in (yes, no)))
        return Tracked(np.where(chosen.value, yes.value, no.value), error, self.work, slope)
