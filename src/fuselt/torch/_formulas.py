"""A user's formula in ordinary PyTorch operations."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fuselt._problem.activations import Math, Value
from fuselt._problem.tracing.expression import Expression
from fuselt._problem.tracing.functions import FUNCTIONS
from fuselt._problem.tracing.traced import SUMS, TracedActivation, derivatives_of
from fuselt._problem.tracing.tracer import Trace

# The functions that PyTorch does not have under NumPy's names.
_OTHERS: dict[str, Callable[..., Tensor]] = {
    "power": torch.pow,
    "cbrt": lambda x: torch.copysign(x.abs().double() ** (1 / 3), x).to(x.dtype),
    "rint": torch.round,
    "equal": torch.eq,
}
# These take a Python number as it is, which saves a launch.
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {"unfused_add": torch.add, "multiply": torch.mul}
# These never turn finite numbers of an ordinary size into an infinite value or derivative.
_WELL_BEHAVED = frozenset(
    {"negative", "absolute", "add", "subtract", "multiply", "sin", "cos", "tanh", "arctan", "erf"}
)


class _TorchMath(Math):
    """Computes on tensors of the type and device of `like`. A constant stays a Python number."""

    def __init__(self, like: Tensor) -> None:
        self._like = like

    def apply(self, function: str, *terms: Any) -> Tensor:
        if function in _ARITHMETIC and any(isinstance(term, Tensor) for term in terms):
            return _ARITHMETIC[function](*(terms if isinstance(terms[0], Tensor) else terms[::-1]))
        count = FUNCTIONS[function].condition_terms
        compute = _ARITHMETIC.get(function) or _OTHERS.get(function) or getattr(torch, function)
        return compute(*terms[:count], *map(self.tensor, terms[count:]))

    def number(self, value: Any) -> Any:
        return value

    def round_to_result(self, z: Any) -> Any:
        return z

    def tensor(self, value: Any) -> Tensor:
        """Return a number as a tensor, with no copy from the host, which a CUDA graph refuses."""
        if isinstance(value, Tensor):
            return value
        overflows = abs(value) > torch.finfo(self._like.dtype).max
        return self._like.new_full((), math.inf * value if overflows else value)


def _chain(m: Math, left: Value, right: Value) -> Value:
    """Return `Math.chain`'s product, in a form whose derivative is right where a factor is 0."""
    zero = m.number(0)
    # Each factor is cleared before the product, so that a NaN cannot reach the other's derivative.
    safe_left = m.where((right == 0) & ~(m.magnitude(left) < math.inf), zero, left)
    return safe_left * m.where((left == 0) & ~(m.magnitude(right) < math.inf), zero, right)


class _RepeatedTrace(Trace):
    """Records a derivative that may be differentiated again."""

    chain = _chain


@lru_cache(maxsize=1024)
def _derivative(expression: Expression, label: str) -> Expression:
    return derivatives_of(expression, [label], _RepeatedTrace())


def _value(expression: Expression, labels: Sequence[str], inputs: Sequence[Any]) -> Tensor:
    """Evaluate an expression, in the shape of its first input."""
    m = _TorchMath(inputs[0])
    (y,) = expression.evaluate(m, dict(zip(labels, inputs, strict=True)))
    is_whole = isinstance(y, Tensor) and y.shape == inputs[0].shape
    is_new = all(y is not each for each in inputs)
    return y if is_whole and is_new else m.tensor(y).expand_as(inputs[0]).clone()


class _Formula(torch.autograd.Function):
    """An expression with the derivatives that fuselt's kernels would give it, to any order.

    PyTorch's own derivative of `where(z > 0, sqrt(z), 0)` is NaN for a negative `z`, because it
    multiplies the NaN on the side that is not selected by 0.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(expression: Expression, labels: Sequence[str], *inputs: Any) -> Tensor:
        return _value(expression, labels, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.expression, ctx.labels, *values = inputs
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in values]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in values))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [
            n if t is None else t for t, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)
        ]

        def gradient(label: str) -> Any:
            slope = _apply(_derivative(ctx.expression, label), ctx.labels, *inputs)
            return _chain(_TorchMath(dy), slope, dy)

        needs = zip(ctx.labels, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradient(label) if need else None for label, need in needs)


_apply: Callable[..., Tensor] = _Formula.apply


@lru_cache(maxsize=256)
def _suits_autograd(activation: TracedActivation) -> bool:
    """Return True if PyTorch's own derivatives, which are faster, agree with `_Formula`'s."""
    nodes = activation.expression.nodes
    reads_z = any(node.label in SUMS for node in nodes)  # or else the result would have no gradient
    return reads_z and all(node.function in _WELL_BEHAVED for node in nodes if node.terms)


def evaluate(activation: TracedActivation, z: Sequence[Tensor], values: Iterable[Any]) -> Tensor:
    """Apply a formula, given the values of its parameters, to the pre-activations `z`."""
    arguments = activation.expression, (*SUMS[: len(z)], *activation.parameters)
    # Forward mode and exported graphs have PyTorch's own derivatives.
    if (
        _suits_autograd(activation)
        or forward_ad._current_level >= 0
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
    ):
        return _value(*arguments, [*z, *values])
    return _apply(*arguments, *z, *values)
