"""Float64 values with a bound on how far a correct computation may stray from each.

Every tolerance follows from the types, K and the activation's slope. Where the operands are small
multiples of a power of two, no order of summation rounds, and the bound is zero.
"""

import dataclasses
from typing import NamedTuple

import ml_dtypes
import numpy as np

from support.activations import function_of
from support.arrays import fetch
from support.data import complex128, float32, float64, widen


def epsilon(dtype):
    """Return the relative error of truncating to a type, which is twice that of rounding."""
    return float(ml_dtypes.finfo(dtype).eps)


class Arithmetic(NamedTuple):
    """How a product may be computed."""

    addition: float  # the relative error of one addition; tensor cores truncate
    term: float = 0.0  # the relative error of each term, where operands are cut short first
    passes: int = 1  # how many terms are summed for each place along K
    underflow: float = 0.0  # the absolute error of one addition


@dataclasses.dataclass(frozen=True)
class Bounded:
    """Exact values, their error bounds and, once stored, the type that holds them."""

    value: np.ndarray
    error: np.ndarray
    dtype: np.dtype | None = None

    @classmethod
    def exactly(cls, array):
        value = widen(array)
        return cls(value, np.zeros(value.shape))

    def map(self, rearrange):
        """Slice, reshape or transpose."""
        return Bounded(rearrange(self.value), rearrange(self.error), self.dtype)

    def split(self, count):
        """Cut the last axis into equal parts, such as the branches of a gated activation."""
        parts = zip(np.split(self.value, count, -1), np.split(self.error, count, -1), strict=True)
        return [Bounded(value, error) for value, error in parts]

    @classmethod
    def joined(cls, parts):
        """Undo `split`."""
        value = np.concatenate([part.value for part in parts], -1)
        return cls(value, np.concatenate([part.error for part in parts], -1))

    def __add__(self, other):
        return Bounded(self.value + other.value, self.error + other.error)

    def __mul__(self, other):
        error = self.error * (np.abs(other.value) + other.error) + np.abs(self.value) * other.error
        return Bounded(self.value * other.value, error)

    def loosened(self, error):
        return Bounded(self.value, self.error + error)

    def rounded(self, dtype):
        """Allow one rounding to nearest, which may pass through float32 on its way to a half."""
        unit = epsilon(dtype) / 2 + (epsilon(float32) if dtype.itemsize == 2 else 0)
        tiny = float(ml_dtypes.finfo(dtype).smallest_subnormal)
        worst = unit * (np.abs(self.value) + self.error) + tiny
        known = np.abs(widen(self.value.astype(dtype)) - self.value)
        return Bounded(self.value, self.error + np.where(self.error == 0, known, worst), dtype)


def working_type(*dtypes):
    """Return the narrowest type in which a call with these types may do its arithmetic."""
    wide = all(dtype in (float64, complex128) for dtype in dtypes)
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.dtype(np.complex128 if wide else np.complex64)
    return float64 if wide else float32


def _grain(values):
    """Return the power of two of which all values are small multiples, or 0 if there is none."""
    values = np.ravel(values, order="K")
    if values.dtype.kind == "c":
        values = np.concatenate([values.real, values.imag])
    for sample in (values[:16], values):  # a few values usually settle it
        scaled = sample * 256.0
        if not np.all((scaled == np.rint(scaled)) & (np.abs(scaled) < 2**30)):
            return 0.0
    bits = int(np.bitwise_or.reduce(np.abs(scaled).astype(np.int32)))
    lowest = bits & -bits
    if bits == 0:
        return 1.0
    return lowest / 256 if bits < 256 * lowest else 0.0  # eight bits fit every type


def _largest(values):
    return float(np.abs(values).max(initial=0))


def product(a, b, arithmetic, *, alpha=1.0, addends=()):
    """Bound `alpha * (a @ b)` plus each `scale * array` of `addends`, summed in any order."""
    a, b, k = widen(a), widen(b), a.shape[-1]
    addends = [(scale, widen(array)) for scale, array in addends if array is not None and scale]
    value = np.asarray(alpha * (a @ b) + sum(scale * array for scale, array in addends))

    grains = [_grain(scale) * _grain(array) for scale, array in addends]
    grain = min([_grain(alpha) * _grain(a) * _grain(b), *grains])
    room = 4 if value.dtype.kind == "c" else 1  # a complex term is several real ones
    exact_below = grain / arithmetic.addition / room
    most = abs(alpha) * k * _largest(a) * _largest(b)
    if most + sum(abs(scale) * _largest(array) for scale, array in addends) < exact_below:
        return Bounded(value, np.zeros(value.shape))

    size = abs(alpha) * (np.abs(a) @ np.abs(b))
    size = size + sum(abs(scale) * np.abs(array) for scale, array in addends)
    operations = arithmetic.passes * k + 4  # and the scalings and addends
    error = room * (arithmetic.term + operations * arithmetic.addition) * size
    error = error + operations * arithmetic.underflow
    return Bounded(value, np.where(size < exact_below, 0.0, error))


def activate(z, activation, working):
    """Bound an activation, or a gated one's gate, evaluated in the type `working`."""
    function = function_of(activation)
    value = function.value(z.value)
    error = function.steepest * z.error
    if activation != "relu":
        # A few operations, each good to an ulp or two. `z * (1 + erf)` and its like cancel for
        # negative z, which costs ulps of z until the function saturates.
        error = error + 8 * epsilon(working) * (np.abs(value) + np.minimum(np.abs(z.value), 8))
    if activation == "gelu_tanh" and working == float32:
        error = error + 2.0**-16 * np.abs(z.value)  # the library uses the GPU's approximate tanh
    return Bounded(value, error)


def differentiate(z, activation, dtype):
    """Bound an activation's derivative, taken from `z` or from the output saved as `dtype`."""
    function = function_of(activation)
    value = function.derivative(z.value)
    if function.kink is not None:
        either_side = (z.error > 0) & (np.abs(z.value) <= z.error)
        slope_error = epsilon(working_type(dtype)) * np.abs(value) * (activation != "relu")
        return Bounded(value, function.kink * either_side + slope_error)
    error = z.error + 8 * epsilon(working_type(dtype)) * (1 + np.minimum(np.abs(z.value), 8))
    if activation in ("sigmoid", "tanh"):
        error = error + epsilon(dtype)  # y * (1 - y) and 1 - y * y, of a rounded y
    return Bounded(value, error)


def assert_within(array, expected, label="result"):
    """Check an array's shape, dtype and every element against a `Bounded`."""
    got = fetch(array)
    assert got.shape == expected.value.shape, f"the shape of {label}"
    assert expected.dtype is None or got.dtype == expected.dtype, f"the dtype of {label}"
    with np.errstate(all="ignore"):
        got, value = widen(got), expected.value
        right = np.abs(got - value) <= expected.error
        if not right.all():
            right = right | (got == value) | (np.isnan(got) & np.isnan(value))
    if not right.all():
        wrong = np.argwhere(~right)
        first, last = tuple(wrong[0].tolist()), tuple(wrong[-1].tolist())
        raise AssertionError(
            f"{len(wrong)} elements of {label} {got.shape} are wrong, from {first} to {last}: the "
            f"first is {got[first]}, not {value[first]} within {expected.error[first]:.3g}"
        )


def assert_equal(array, values, label="result"):
    """Check that an array holds exactly `values`, which may broadcast. NaN equals NaN."""
    values = np.broadcast_to(widen(values), array.shape)
    assert_within(array, Bounded(values, np.broadcast_to(0.0, array.shape)), label)


def relative_error(array, exact):
    """Return the norm of the error over the norm of the exact values."""
    return float(np.linalg.norm(widen(fetch(array)) - exact) / np.linalg.norm(exact))
