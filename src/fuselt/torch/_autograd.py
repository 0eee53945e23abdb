"""The layer and the network as autograd functions, for eager training.

This has much less host overhead than the custom operators of _operators.py.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fuselt._api.bindings import Binding
from fuselt._api.formulas import ActivationArgument
from fuselt._settings import Settings
from fuselt.torch import _layer, _network, _network_operators, _operators


def _stand_in(x: Tensor, weight: Tensor) -> Tensor | None:
    """Return a placeholder to save instead of `x`, if the weight that multiplies `x` is frozen.

    Only the weight's gradient reads the values of `x`. So with a frozen weight, a placeholder of
    the same shape with zero strides is saved, and `x` can be freed. The placeholder must be an
    output so that it stays connected to `x` in the autograd graph, and a second derivative with
    respect to `x` still raises an error.
    """
    return None if weight.requires_grad else x.new_empty_strided(x.shape, (0,) * x.ndim)


def _needs_operator(dy: Tensor) -> bool:
    """Validate `dy`, and return True if the backward pass must go through a custom operator.

    A tensor subclass or a ZeroTensor may have no memory to read until PyTorch's dispatcher has
    handled it.
    """
    if forward_ad._current_level >= 0:
        _layer.refuse_tangents(dy)
    return type(dy) is not Tensor or dy._is_zerotensor()


def _run(backward: Callable[..., _layer.Gradients], *arguments: Any) -> _layer.Gradients:
    """Run a backward pass, inside `_Gradients` if autograd is recording."""
    record: Callable[..., _layer.Gradients] = _Gradients.apply
    return record(backward, *arguments) if torch.is_grad_enabled() else backward(*arguments)


class Layer(torch.autograd.Function):
    """The fused layer. Its backward pass runs with the same options as its forward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: ActivationArgument,
        binding: Binding,
        settings: Settings,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result and, if the weight is frozen, a placeholder for `x`."""
        ctx.settings, ctx.activation, ctx.binding = settings, activation, binding
        y, saved = _layer.forward(settings, binding, x, weight, bias, residual, saves=True)
        stand_in = _stand_in(x, weight)
        x = x if stand_in is None else stand_in
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(saved, x, weight, bias, *binding.arrays)
        return y, stand_in

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        """Return the gradients. Autograd sums the gradient of a broadcast residual to its shape."""
        if dy is None:
            return (None,) * 7
        # `saved_tensors` also has the activation formula's arrays, but only so that autograd raises
        # an error if they were modified in place.
        operands: Any = (ctx.needs_input_grad[:3], dy, *ctx.saved_tensors[:4])
        if _needs_operator(dy):
            gradients = _operators.backward(ctx.settings, ctx.activation, *operands)
        else:
            gradients = _run(_layer.backward, ctx.settings, ctx.binding, *operands)
        return (*gradients, dy if ctx.needs_input_grad[3] else None, None, None, None)


class Network(torch.autograd.Function):
    """Several layers on a GPU. _network.py has the order of the operands."""

    @staticmethod
    def forward(
        ctx: Any, settings: Settings, network: _network.Network, *operands: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result and, if the first weight is frozen, a placeholder for `x`."""
        ctx.settings, ctx.network = settings, network
        outputs = _network.forward(settings, network, operands, saves=True)
        stand_in = _stand_in(*operands[:2])
        x = operands[0] if stand_in is None else stand_in
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(outputs["saved"], x, *operands[1:], *network.arrays)
        return outputs["out"], stand_in

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        """Return the gradients."""
        needs = ctx.needs_input_grad[2:]
        if dy is None:
            return (None,) * (2 + len(needs))
        arguments: Any = (
            ctx.settings,
            ctx.network,
            needs,
            dy,
            *ctx.saved_tensors[: 1 + len(needs)],
        )
        if _needs_operator(dy):
            return (None, None, *_network_operators.backward(*arguments))
        return (None, None, *_run(_network.backward, *arguments))


# `apply` without its Python wrapper. The wrapper is needed only for torch.func's transforms, which
# _routing.py rejects.
_Apply = Callable[..., tuple[Tensor, Tensor | None]]
apply_layer: _Apply = super(torch.autograd.Function, Layer).apply
apply_network: _Apply = super(torch.autograd.Function, Network).apply


class _Gradients(torch.autograd.Function):
    """The backward pass under `create_graph=True`.

    Differentiating its results raises an error. Otherwise autograd would silently treat the
    gradients as constants.
    """

    @staticmethod
    def forward(_: Any, backward: Callable[..., _layer.Gradients], *arguments: Any) -> Any:
        return backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        _layer.refuse_second_derivative()
