"""A user's traced function as an `Activation`, with derivatives by automatic differentiation."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from fuselt._problem.activations import Activation, Math, Value
from fuselt._problem.tracing.expression import INPUT, Expression
from fuselt._problem.tracing.functions import FUNCTIONS
from fuselt._problem.tracing.tracer import Symbol, Trace

# The input labels of the pre-activations; only a gated activation uses the second. Inputs have
# fixed labels so that no name chosen by a user reaches the CUDA source.
SUMS = ("z0", "z1")


def parameter_labels(count: int) -> tuple[str, ...]:
    """Return the input labels of `count` parameters, which also name them in the epilogue."""
    return tuple(f"parameter{index}" for index in range(count))


def _chained(trace: Trace, left: Any, right: Any) -> Any:
    """Multiply as `Math.chain` does, but record no operation if a factor is the constant 0 or 1."""
    for factor, other in ((left, right), (right, left)):
        if not isinstance(factor, Symbol):
            return 0 if factor == 0 else other if factor == 1 else trace.number(other) * factor
    return trace.chain(trace.number(left), trace.number(right))


def _derivative(trace: Trace, expression: Expression, values: list[Symbol], label: str) -> Any:
    """Return the derivative of the result with respect to the input `label`, in forward mode."""
    slopes: list[Any] = []
    for node, value in zip(expression.nodes, values, strict=True):
        slope: Any = int(node.function == INPUT and node.label == label)
        if node.terms and (partials := FUNCTIONS[node.function].partials):
            pairs = zip(node.terms, partials(value, *(values[t] for t in node.terms)), strict=True)
            parts = [_chained(trace, slopes[term], partial) for term, partial in pairs]
            parts = [trace.number(p) for p in parts if isinstance(p, Symbol) or p != 0]
            slope = sum(parts[1:], parts[0]) if parts else 0
        slopes.append(slope)
    return slopes[expression.results[0]]


def derivatives_of(expression: Expression, labels: Sequence[str], trace: Trace) -> Expression:
    """Return the derivatives with respect to the inputs `labels`, recorded in the empty `trace`."""
    inputs = {n.label: trace.input(n.label) for n in expression.nodes if n.function == INPUT}
    values = expression.values(trace, inputs)
    return trace.expression(*(_derivative(trace, expression, values, each) for each in labels))


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedActivation(Activation):
    """A user-defined activation, specialised for which of its parameters are arrays."""

    expression: Expression = field(repr=False)
    needs_exact_sums: bool = True

    @property
    def exact_instructions(self) -> float:
        return self.instructions

    @property
    def derivative_instructions(self) -> float:
        return self._derivatives.instructions

    @property
    def is_user_defined(self) -> bool:
        return True

    @cached_property
    def key(self) -> str:
        digest = hashlib.sha256(repr([*map(tuple, self.expression.nodes)]).encode()).hexdigest()
        return f"formula{self.branches}-{digest[:16]}"

    @cached_property
    def _derivatives(self) -> Expression:
        return derivatives_of(self.expression, SUMS[: self.branches], Trace())

    def _inputs(self, z: Sequence[Value], parameters: Sequence[Value]) -> dict[str, Value]:
        return dict([*zip(SUMS, z, strict=False), *zip(self.parameters, parameters, strict=True)])

    def forward(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> Value:
        return self.expression.evaluate(m, self._inputs(z, parameters))[0]

    def backward(
        self, m: Math, z: Sequence[Value], dy: Value, parameters: Sequence[Value]
    ) -> list[Value]:
        return [m.chain(derivative, dy) for derivative in self.derivatives(m, z, parameters)]

    def derivatives(self, m: Math, z: Sequence[Value], parameters: Sequence[Value]) -> list[Value]:
        return self._derivatives.evaluate(m, self._inputs(z, parameters))


# Plans are cached by the identity of the activation object, so a function that is traced again must
# get the same object in order to reuse its plans and kernels.
@lru_cache(maxsize=256)
def traced_activation(
    name: str, expression: Expression, gated: bool, array_names: tuple[str | None, ...]
) -> TracedActivation:
    """Return the activation that evaluates `expression`.

    `array_names` has one entry per parameter: its name if it is an array, or None if it is a
    scalar.
    """
    labels = parameter_labels(len(array_names))
    arrays = zip(labels, array_names, strict=True)
    return TracedActivation(
        name=name,
        expression=expression,
        gated=gated,
        parameters=labels,
        array_parameters={label: f"{name}'s {given}" for label, given in arrays if given},
        instructions=expression.instructions,
    )
