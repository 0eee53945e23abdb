"""The built-in activations and their gradients, each defined once for the CPU and the GPU.

Each definition is elementwise Python code written against the abstract `Math` interface. The host
backend runs that code on NumPy arrays, and `_jit` runs it on symbols to generate CUDA source.
Throughout, `z` is the pre-activation and `dy` is the gradient of the activation's output.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, TypeAlias

from fuselt._errors import suggest

Value: TypeAlias = Any

DEFAULT_SLOPE = 0.01
_SATURATED = 1e4  # beyond this |z|, every gate function below is exactly 0 or 1, even in float64
_NORMAL_REACH = 40.0  # beyond this |z|, the normal CDF is exactly 0 or 1, even in float64
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _method(function: str) -> Callable[..., Value]:
    return lambda m, *terms: m.apply(function, *terms)


class Math(ABC):
    """The elementwise functions available to activations and to the epilogue.

    The operators `+`, `-`, `*`, `~` and the comparisons work directly on the values. One
    implementation computes on NumPy arrays, and another records the operations for code generation.
    """

    @abstractmethod
    def apply(self, function: str, *terms: Value) -> Value:
        """Apply `FUNCTIONS[function]`, from tracing/functions.py, to the arguments `terms`."""

    @abstractmethod
    def number(self, value: Value) -> Value:
        """Convert a constant to this implementation's kind of value."""

    @abstractmethod
    def round_to_result(self, z: Value) -> Value:
        """Round `z` to the nearest value of the output dtype, but keep it in the compute type."""

    where, tanh, magnitude = _method("where"), _method("tanh"), _method("absolute")
    at_least, at_most = _method("maximum"), _method("minimum")  # NaN stays NaN
    capped_magnitude = _method("capped_magnitude")  # NaN becomes the cap
    normal_tail = _method("normal_tail")  # 1 - normal CDF, for arguments from 0 to _NORMAL_REACH
    # For a half-precision output, these three use the GPU's approximate instructions, which flush
    # subnormals to zero. `divide` needs a divisor of at least 1.
    divide, exp, exp2 = _method("quick_divide"), _method("quick_exp"), _method("quick_exp2")
    # The compiler may or may not contract `*` and `+` into an FMA. `add` is never contracted and
    # `multiply_add` is an explicit FMA, so every kernel rounds in the same way.
    add, multiply_add = _method("unfused_add"), _method("multiply_add")
    times_both = _method("times_both")  # multiplies by two scales, with no intermediate overflow
    compress_range, expand_range = _method("compress_range"), _method("expand_range")

    def chain(self, left: Value, right: Value) -> Value:
        """Multiply two derivatives, giving 0 if either is 0, even if the other is infinite or NaN.

        The side of a `where` that is not selected gets a derivative of 0, and an infinity or NaN on
        that side must not reach the gradient.
        """
        return self.where((left == 0) | (right == 0), 0, left * right)


@dataclass(frozen=True, eq=False, kw_only=True)
class Activation(ABC):
    """An elementwise function of the pre-activation `z` and of parameters supplied by each call.

    A gated activation, such as SwiGLU, splits the GEMM's N columns into two halves, called
    branches, and combines one element from each into one output element. Any other activation has a
    single branch, which covers all N columns.
    """

    name: str
    instructions: float  # estimated instructions per element, for a half-precision output
    gated: bool = False  # takes one `z` from each half of the GEMM's columns
    sign_suffices: bool = False  # the gradient depends only on whether z <= 0
    needs_exact_sums: bool = False  # may amplify the error of rounding `z` to the output dtype
    shrinks_sums: bool = False  # a `z` that overflows the output dtype may give a finite output
    parameters: tuple[str, ...] = ()
    # Maps each parameter that is an array to its name among the operation's operands.
    array_parameters: Mapping[str, str] = field(default_factory=dict)

    @property
    def exact_instructions(self) -> float:
        """Estimated instructions per element for a float32 output, which uses no approximations."""
        return 2.5 * self.instructions

    @property
    def derivative_instructions(self) -> float:
        """Estimated instructions per element to evaluate `derivatives`."""
        return self.instructions

    @property
    def is_user_defined(self) -> bool:
        """Whether a program may make any number of activations like this one."""
        return False

    @property
    def key(self) -> str:
        """The string that identifies this activation in the tuning file."""
        return self.name

    @property
    def number_parameters(self) -> tuple[str, ...]:
        """The names of the scalar parameters, except `slope`, which every call passes anyway."""
        return tuple(p for p in self.parameters if p not in self.array_parameters and p != "slope")

    @property
    def branches(self) -> int:
        """The number of GEMM columns that produce one output column: 2 if gated, otherwise 1."""
        return 2 if self.gated else 1

    @abstractmethod
    def forward(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> Value:
        """Return the activation's output, given one pre-activation from each branch."""

    @abstractmethod
    def backward(
        self, m: Math, z: Sequence[Value], dy: Value, parameters: Sequence[Value]
    ) -> list[Value]:
        """Return the gradient of each branch's `z`, given the output's gradient `dy`."""

    def derivatives(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> list[Value]:
        """Return the derivative of the output with respect to each branch's `z`."""
        return self.backward(m, z, m.number(1), parameters)


@dataclass(frozen=True, eq=False, kw_only=True)
class BuiltIn(Activation):
    """An activation that users select by name. If gated, it computes `value(z[0]) * z[1]`."""

    value: Callable[..., Value]  # called as value(m, z, *parameters)
    gradient: Callable[..., Value]  # called as gradient(m, z, dy, *parameters)

    def forward(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> Value:
        y = self.value(m, z[0], *parameters)
        return y * z[1] if self.gated else y

    def backward(
        self, m: Math, z: Sequence[Value], dy: Value, parameters: Sequence[Value]
    ) -> list[Value]:
        if not self.gated:
            return [self.gradient(m, z[0], dy, *parameters)]
        gate, up = z
        return [self.gradient(m, gate, dy * up, *parameters), dy * self.value(m, gate, *parameters)]


def _sigmoid(m: Math, z: Value) -> Value:
    return m.divide(1, 1 + m.exp(-z))


def _sigmoid_and_slope(m: Math, z: Value) -> tuple[Value, Value]:
    """Return `s = sigmoid(z)` and its derivative `s * (1 - s)`, without cancellation in `1 - s`."""
    small = m.exp(-m.magnitude(z))
    upper = m.divide(1, 1 + small)
    lower = small * upper
    return m.where(z < 0, lower, upper), lower * upper


def _self_gated(
    name: str,
    gate: Callable[[Math, Value], Value],
    gate_and_slope: Callable[[Math, Value], tuple[Value, Value]],
    instructions: float,
) -> BuiltIn:
    """Define the activation `z * gate(z)`, where `gate` rises from 0 to 1.

    `z` is clamped where the gate saturates, so that an infinite `z` is never multiplied by 0.
    """

    def value(m: Math, z: Value) -> Value:
        z = m.at_least(z, -_SATURATED)
        return z * gate(m, z)

    def gradient(m: Math, z: Value, dy: Value) -> Value:
        z = m.at_most(m.at_least(z, -_SATURATED), _SATURATED)
        opening, slope = gate_and_slope(m, z)
        return dy * (opening + z * slope)

    return BuiltIn(name=name, value=value, gradient=gradient, instructions=instructions)


def _gelu(m: Math, z: Value) -> Value:
    distance = m.capped_magnitude(z, _NORMAL_REACH)
    return m.multiply_add(-distance, m.normal_tail(distance), m.at_least(z, 0))


def _gelu_gradient(m: Math, z: Value, dy: Value) -> Value:
    distance = m.capped_magnitude(z, _NORMAL_REACH)
    density = m.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    on_the_left = m.multiply_add(-distance, density, m.normal_tail(distance))
    return dy * m.where(z < 0, on_the_left, 1 - on_the_left)


def _tanh_gate(m: Math, z: Value) -> Value:
    scale = -_GELU_SCALE / math.log(2)  # for exp2, which needs one multiply fewer than exp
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
    # Clamp z at 40, where the derivative is far below float64's precision and exp(z) squared still
    # fits in float32.
    power = m.exp(m.where(z > 40, 40, z))
    grown = power * (power + 2)
    share = m.divide(1, grown + 2)
    # For z > 0, `share` is below 0.2, so the subtraction does not cancel.
    opening = m.where(z > 0, 1 - 2 * share, grown * share)
    return opening, 4 * (power * share) * ((power + 1) * share)


def _tanh_gradient(m: Math, z: Value, dy: Value) -> Value:
    return dy * (4 * _sigmoid_and_slope(m, 2 * z)[1])


IDENTITY = BuiltIn(
    name="identity", value=lambda _, z: z, gradient=lambda _, __, dy: dy, instructions=0
)
RELU = BuiltIn(
    name="relu",
    value=lambda m, z: m.at_least(z, 0),
    gradient=lambda m, z, dy: m.where(z <= 0, 0, dy),
    instructions=0,
    sign_suffices=True,
)
LEAKY_RELU = BuiltIn(
    name="leaky_relu",
    value=lambda m, z, slope: m.where(z < 0, slope * z, z),
    gradient=lambda m, z, dy, slope: m.where(z <= 0, slope * dy, dy),
    instructions=0,
    sign_suffices=True,
    shrinks_sums=True,
    parameters=("slope",),
)
GELU = BuiltIn(name="gelu", value=_gelu, gradient=_gelu_gradient, instructions=11)
GELU_TANH = _self_gated("gelu_tanh", _tanh_gate, _tanh_gate_and_slope, instructions=6.6)
_SILU = _self_gated("silu", _sigmoid, _sigmoid_and_slope, instructions=5.5)

ACTIVATIONS = {
    activation.name: activation
    for activation in (
        RELU,
        LEAKY_RELU,
        GELU,
        GELU_TANH,
        _SILU,
        _self_gated("mish", _mish_gate, _mish_gate_and_slope, instructions=11),
        BuiltIn(
            name="sigmoid",
            value=_sigmoid,
            gradient=lambda m, z, dy: dy * _sigmoid_and_slope(m, z)[1],
            instructions=5.5,
        ),
        BuiltIn(
            name="tanh", value=lambda m, z: m.tanh(z), gradient=_tanh_gradient, instructions=11
        ),
        replace(_SILU, name="swiglu", gated=True, shrinks_sums=True),
        replace(GELU, name="geglu", gated=True, shrinks_sums=True),
        replace(GELU_TANH, name="geglu_tanh", gated=True, shrinks_sums=True),
    )
}


def parse_activation(argument: object) -> tuple[Activation, float]:
    """Parse a built-in `activation=` argument. Return the activation and the leaky ReLU slope."""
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
        "pass None, a name such as 'relu', ('leaky_relu', slope) or fuselt.activation(function)"
    )
