"""Every activation, defined once.

A definition is a formula over an abstract `Math`. The host backend evaluates it on NumPy
arrays, and `_jit` traces it into CUDA source.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol, TypeAlias

from fuselt._errors import suggest

Value: TypeAlias = Any
ActivationArgument: TypeAlias = str | tuple[str, float] | None

DEFAULT_SLOPE = 0.01
_SATURATED = 1e4  # every gate below is exactly 0 or 1 from here on, in float64 too
_NORMAL_REACH = 40.0  # and so is the normal distribution's, from here
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


class Math(Protocol):
    """What a formula may use besides `+`, `-`, `*`, `~` and comparisons."""

    def where(self, condition: Value, yes: Value, no: Value, /) -> Value: ...
    def divide(self, top: Value, bottom: Value, /) -> Value: ...
    def exp(self, z: Value, /) -> Value: ...
    def exp2(self, z: Value, /) -> Value: ...
    def tanh(self, z: Value, /) -> Value: ...
    def at_least(self, z: Value, bound: float, /) -> Value: ...  # NaN stays NaN
    def capped_magnitude(self, z: Value, cap: float, /) -> Value: ...  # NaN becomes the cap
    def normal_tail(self, distance: Value, /) -> Value: ...  # from 0 to _NORMAL_REACH
    def round_to_result(self, z: Value, /) -> Value: ...

    # A compiler may fuse `+` with any `*` before it. These two round the same in every kernel.
    def add(self, left: Value, right: Value, /) -> Value: ...
    def multiply_add(self, left: Value, right: Value, addend: Value, /) -> Value: ...


@dataclass(frozen=True, eq=False)
class Activation:
    """`value(m, z, *parameters)`, and the `gradient(m, z, dy, *parameters)` that it passes back."""

    name: str
    value: Callable[..., Value]
    gradient: Callable[..., Value]
    gated: bool = False  # the first half of the columns, activated, multiplies the second
    sign_suffices: bool = False  # the gradient depends only on whether z <= 0
    parameters: tuple[str, ...] = ()

    @property
    def branches(self) -> int:
        """How many of the product's columns go into one of the result's."""
        return 2 if self.gated else 1

    def forward(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> Value:
        """Return the result for one `z` from each branch."""
        y = self.value(m, z[0], *parameters)
        return y * z[1] if self.gated else y

    def backward(
        self, m: Math, z: Sequence[Value], dy: Value, parameters: Sequence[Value]
    ) -> list[Value]:
        """Return the gradient of each branch's `z`."""
        if not self.gated:
            return [self.gradient(m, z[0], dy, *parameters)]
        gate, up = z
        return [self.gradient(m, gate, dy * up, *parameters), dy * self.value(m, gate, *parameters)]


def _sigmoid(m: Math, z: Value) -> Value:
    return m.divide(1, 1 + m.exp(-z))


def _sigmoid_and_slope(m: Math, z: Value) -> tuple[Value, Value]:
    """Return the logistic function `s` and `s * (1 - s)`, with no subtraction to cancel."""
    small = m.exp(m.where(z < 0, z, -z))
    upper = m.divide(1, 1 + small)
    lower = small * upper
    return m.where(z < 0, lower, upper), lower * upper


def _self_gated(
    name: str,
    gate: Callable[[Math, Value], Value],
    gate_and_slope: Callable[[Math, Value], tuple[Value, Value]],
    *,
    gated: bool = False,
) -> Activation:
    """Define `z * gate(z)` for a gate that rises from 0 to 1, never forming infinity times 0."""

    def value(m: Math, z: Value) -> Value:
        z = m.at_least(z, -_SATURATED)
        return z * gate(m, z)

    def gradient(m: Math, z: Value, dy: Value) -> Value:
        z = m.where(z < -_SATURATED, -_SATURATED, m.where(z > _SATURATED, _SATURATED, z))
        opening, slope = gate_and_slope(m, z)
        return dy * (opening + z * slope)

    return Activation(name, value, gradient, gated)


def _gelu(m: Math, z: Value) -> Value:
    distance = m.capped_magnitude(z, _NORMAL_REACH)
    return m.multiply_add(-distance, m.normal_tail(distance), m.at_least(z, 0))


def _gelu_gradient(m: Math, z: Value, dy: Value) -> Value:
    distance = m.capped_magnitude(z, _NORMAL_REACH)
    density = m.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    on_the_left = m.multiply_add(-distance, density, m.normal_tail(distance))
    return dy * m.where(z < 0, on_the_left, 1 - on_the_left)


def _tanh_gate(m: Math, z: Value) -> Value:
    scale = -_GELU_SCALE / math.log(2)  # in base 2, which saves a multiplication
    return m.divide(1, 1 + m.exp2(z * (scale + scale * _GELU_CUBIC * z * z)))


def _tanh_gate_and_slope(m: Math, z: Value) -> tuple[Value, Value]:
    opening, slope = _sigmoid_and_slope(m, z * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * z * z))
    return opening, slope * (_GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * z * z)


def _mish_gate(m: Math, z: Value) -> Value:
    """Return tanh(softplus(z)), which is 1 to float64's precision from z = 20 on."""
    power = m.exp(m.where(z > 20, 20, z))
    grown = power * (power + 2)
    return m.where(z > 20, 1, m.divide(grown, grown + 2))


def _mish_gate_and_slope(m: Math, z: Value) -> tuple[Value, Value]:
    # At 40 the slope is far below float64's precision, and the square still fits float32.
    power = m.exp(m.where(z > 40, 40, z))
    grown = power * (power + 2)
    share = m.divide(1, grown + 2)
    opening = m.where(z > 0, 1 - 2 * share, grown * share)  # the share is under 0.2 there
    return opening, 4 * (power * share) * ((power + 1) * share)


IDENTITY = Activation("identity", lambda _, z: z, lambda _, __, dy: dy)
RELU = Activation(
    "relu",
    lambda m, z: m.at_least(z, 0),
    lambda m, z, dy: m.where(z <= 0, 0, dy),
    sign_suffices=True,
)
LEAKY_RELU = Activation(
    "leaky_relu",
    lambda m, z, slope: m.where(z < 0, slope * z, z),
    lambda m, z, dy, slope: m.where(z <= 0, slope * dy, dy),
    sign_suffices=True,
    parameters=("slope",),
)
GELU_TANH = _self_gated("gelu_tanh", _tanh_gate, _tanh_gate_and_slope)

ACTIVATIONS = {
    activation.name: activation
    for activation in (
        RELU,
        LEAKY_RELU,
        Activation("gelu", _gelu, _gelu_gradient),
        GELU_TANH,
        _self_gated("silu", _sigmoid, _sigmoid_and_slope),
        _self_gated("mish", _mish_gate, _mish_gate_and_slope),
        Activation("sigmoid", _sigmoid, lambda m, z, dy: dy * _sigmoid_and_slope(m, z)[1]),
        Activation(
            "tanh",
            lambda m, z: m.tanh(z),
            lambda m, z, dy: dy * (4 * _sigmoid_and_slope(m, 2 * z)[1]),
        ),
        _self_gated("swiglu", _sigmoid, _sigmoid_and_slope, gated=True),
        Activation("geglu", _gelu, _gelu_gradient, gated=True),
        _self_gated("geglu_tanh", _tanh_gate, _tanh_gate_and_slope, gated=True),
    )
}


def parse_activation(argument: object) -> tuple[Activation, float]:
    """Return the activation that a caller named, and its slope."""
    if argument is None:
        return IDENTITY, DEFAULT_SLOPE
    match argument:
        case str():
            if argument not in ACTIVATIONS:
                remedy = suggest(argument, ACTIVATIONS, slips_only=True)
                raise ValueError(f"activation={argument!r} is unknown: {remedy}")
            return ACTIVATIONS[argument], DEFAULT_SLOPE
        case (str() as name, Real() as slope):
            if parse_activation(name)[0] is not LEAKY_RELU:
                raise ValueError(
                    f"activation={argument!r}: only 'leaky_relu' takes a slope; pass {name!r} alone"
                )
            if not math.isfinite(slope):
                raise ValueError(f"activation={argument!r}: pass a finite slope")
            return LEAKY_RELU, float(slope)
    raise TypeError(
        f"activation={argument!r} is not a name; "
        "pass None, a name such as 'relu', or ('leaky_relu', slope)"
    )
