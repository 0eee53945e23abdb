"""Expresses an activation's gradient as an `Activation`, to fuse it into the GEMM that makes dy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from fuselt._dtypes import DType
from fuselt._problem.activations import ACTIVATIONS, RELU, Activation, BuiltIn, Math, Value
from fuselt._problem.saved import gradients_from_saved

SAVED_OPERAND = "saved"


def _from_output(name: str, gradient: Callable[..., Value]) -> tuple[Activation, Activation]:
    activation, label = ACTIVATIONS[name], f"{name} from its output"
    return activation, BuiltIn(
        name=label, value=activation.value, gradient=gradient, instructions=2
    )


# A network keeps each hidden layer's output anyway, to compute the next layer's weight gradient.
# These activations' derivatives follow from that output, so `z` need not be saved too. Each maps to
# a variant whose `gradient` takes the output in place of `z`.
FROM_OUTPUT = dict(
    [
        _from_output("relu", RELU.gradient),
        _from_output("tanh", lambda _, y, dy: dy * ((1 - y) * (1 + y))),
        _from_output("sigmoid", lambda _, y, dy: dy * (y * (1 - y))),
    ]
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gradient(Activation):
    """Computes `dz` from `dy` for the activation `of`. Its first parameter is the saved array.

    If `of` is gated, `dz` is twice as wide as `dy`, so this cannot run in a GEMM's epilogue.
    """

    of: Activation
    result: DType  # of the forward pass

    @property
    def is_user_defined(self) -> bool:
        return self.of.is_user_defined

    @property
    def key(self) -> str:
        return f"gradient({self.of.key.replace(' ', '')})"

    def forward(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> Value:
        saved, *others = parameters
        return gradients_from_saved(m, self.of, self.result, [saved], z[0], others)[0]

    def backward(
        self, m: Math, z: Sequence[Value], dy: Value, parameters: Sequence[Value]
    ) -> list[Value]:
        """Return the gradient of `z`, in which this activation is linear."""
        return [self.forward(m, [dy], parameters)]


@lru_cache(maxsize=256)
def reading_values(activation: Activation) -> Activation:
    """Return the activation, with a gradient that reads saved values and not a mask of signs."""
    return replace(activation, sign_suffices=False) if activation.sign_suffices else activation


@lru_cache(maxsize=256)
def gradient_of(activation: Activation, result: DType) -> Gradient:
    """Return the activation that applies `activation`'s gradient."""
    return Gradient(
        name=f"the gradient of {activation.name}",
        instructions=activation.derivative_instructions + 1,
        parameters=(SAVED_OPERAND, *activation.parameters),
        array_parameters={SAVED_OPERAND: SAVED_OPERAND, **activation.array_parameters},
        of=activation,
        result=result,
    )
