"""`Linear`, the module."""

from typing import Any, Self

import torch
from torch import Tensor

from fuselt._api.bindings import binding_of
from fuselt._api.formulas import ActivationArgument
from fuselt._operations.checks import result_width
from fuselt.torch._functional import linear, plan_linear


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear`, with the same state, whose activation runs inside the product.

    Under a gated activation the result has half of `out_features`, which counts the weight's rows.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationArgument = None,
    ) -> None:
        result_width(out_features, binding_of(activation).activation, "out_features")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    @classmethod
    def from_module(cls, linear: torch.nn.Linear, *, activation: ActivationArgument = None) -> Self:
        """Return a layer that shares the parameters of `linear`."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; pass a torch.nn.Linear")
        parameters = dict(linear.named_parameters(recurse=False))
        if "weight" not in parameters or torch.nn.parameter.is_lazy(linear.weight):
            raise ValueError(
                "linear's weight is computed, or not yet made, so it cannot be shared; call "
                "fuselt.torch.linear(x, linear.weight, linear.bias) instead"
            )
        is_plain = getattr(linear.forward, "__func__", None) is torch.nn.Linear.forward
        if not is_plain or linear._forward_hooks or linear._forward_pre_hooks:
            raise ValueError(
                "linear has its own forward or forward hooks, which the new layer would lose; "
                "pass a plain torch.nn.Linear, and add any hooks to the result"
            )
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, linear.bias is not None, "meta", activation=activation)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:  # noqa: A002
        """Compute ``activation(input @ weight.T + bias) + residual``."""
        return linear(input, self.weight, self.bias, activation=self.activation, residual=residual)

    def _plan(self, input: Tensor, residual: Tensor | None) -> Any:  # noqa: A002
        operands = input, self.weight, self.bias
        return plan_linear(*operands, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        """Return what `repr` shows between its parentheses."""
        return f"{super().extra_repr()}, activation={self.activation!r}"
