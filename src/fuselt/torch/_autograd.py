"""The layer and the network as autograd functions, for eager training.

This has much less host overhead than the custom operators of _operators.py. Each backward pass runs
with the options of its forward pass, or as plain PyTorch if fuselt's kernels cannot do it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuselt._api.bindings import Binding
from fuselt._problem.saved import saves_pre_activation
from fuselt._settings import Settings
from fuselt.torch import _cuda, _layer, _network, _plain, _routing, _second_order
from fuselt.torch._checkpoints import hooks_are_installed


def _start_backward(ctx: Any, dy: Tensor) -> bool:
    """Record any second derivative, and return True if the pass must run as plain PyTorch."""
    if torch.is_grad_enabled() and ctx.weight_attributes is not None:
        _second_order.record(ctx.weight_attributes)
        ctx.weight_attributes = None  # a Hessian passes through one call many times
    # A subclass or a ZeroTensor may have no memory until PyTorch's dispatcher has handled it.
    return _routing.needs_plain_backward(dy) or type(dy) is not Tensor or dy._is_zerotensor()


def _zeros_with_derivative(tensor: Tensor) -> Tensor:
    """Return zeros that autograd takes for a copy of `tensor`."""
    zeros = tensor.clone()
    zeros.detach().zero_()
    return zeros


def _plain_layer_without_x(
    binding: Binding, saved: Tensor | None, stand_in: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Rebuild a layer with a frozen weight, as its saved pre-activation plus a layer of zeros."""
    dtype = torch.promote_types(stand_in.dtype, weight.dtype)
    bias = None if bias is None else _zeros_with_derivative(bias)
    z = _plain.pre_activation(_zeros_with_derivative(stand_in), weight, bias, dtype)
    if saved is not None and binding.activation.sign_suffices:  # 1 or 0 serves as well as the value
        bits = saved.unsqueeze(-1) >> torch.arange(8, dtype=saved.dtype, device=saved.device) & 1
        saved = bits.flatten(-2)[..., : len(weight)]
    return _plain.activated(binding, z if saved is None else z + saved, dtype)


class Layer(torch.autograd.Function):
    """The fused layer."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        binding: Binding,
        settings: Settings,
        weight_attributes: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result, and a stand-in for `x` if that need not be kept.

        With a frozen weight no derivative reads `x`, so a stand-in with zero strides is saved, and
        `x` can be freed. The stand-in is an output, through which a second derivative reaches `x`.
        """
        ctx.settings, ctx.binding, ctx.weight_attributes = settings, binding, weight_attributes
        outputs = _layer.forward(settings, binding, x, weight, bias, residual, saves=True)
        y, stand_in = outputs["out"], None
        ctx.keeps_x = (
            weight.requires_grad
            or not saves_pre_activation(binding.activation, _cuda.numpy_type(y.dtype))
            # What a checkpoint recomputes may be read by a call that has kept `x`.
            or hooks_are_installed()
        )
        if not ctx.keeps_x:
            x = stand_in = x.new_empty_strided(x.shape, (0,) * x.ndim)
        ctx.set_materialize_grads(False)
        # The formula's arrays are saved only so that autograd notices a change in place.
        ctx.save_for_backward(outputs.get("saved"), x, weight, bias, *binding.arrays)
        return y, stand_in

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradients. `dx` is the stand-in's, which only a second derivative gives.

        Autograd sums the gradient of a broadcast residual to its shape.
        """
        needs = ctx.needs_input_grad
        if dy is None:
            return dx, *(None,) * 6
        saved, *operands = ctx.saved_tensors[:4]
        if not _start_backward(ctx, dy):
            gradients = _layer.backward(ctx.settings, ctx.binding, needs[:3], dy, saved, *operands)
        elif ctx.keeps_x:
            gradients = _plain.gradients(
                partial(_plain.layer, ctx.binding), needs[:3], dy, *operands
            )
        else:
            layer = partial(_plain_layer_without_x, ctx.binding, saved)
            gradients = _plain.gradients(layer, needs[:3], dy, *operands)
        if gradients[0] is not None:
            dx = gradients[0] if dx is None else gradients[0] + dx
        return dx, *gradients[1:], dy if needs[3] else None, None, None, None


class Network(torch.autograd.Function):
    """Several layers. _network.py has the order of the operands."""

    @staticmethod
    def forward(
        ctx: Any,
        settings: Settings,
        network: _network.Network,
        weight_attributes: dict[str, Any],
        *operands: Any,
    ) -> Tensor:
        """Return the result."""
        ctx.settings, ctx.network, ctx.weight_attributes = settings, network, weight_attributes
        outputs = _network.forward(settings, network, operands, saves=True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(outputs["saved"], *operands, *network.arrays)
        y: Tensor = outputs["out"]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        """Return the gradients."""
        needs, network = ctx.needs_input_grad[3:], ctx.network
        if dy is None:
            return (None,) * (3 + len(needs))
        saved, *operands = ctx.saved_tensors[: 1 + len(needs)]
        if _start_backward(ctx, dy):
            layers = partial(_plain.network, network.bindings)
            return None, None, None, *_plain.gradients(layers, needs, dy, *operands)
        gradients = _network.backward(ctx.settings, network, needs, dy, saved, *operands)
        return None, None, None, *gradients


# `apply` without its Python wrapper, which only torch.func's transforms need. They never come here.
apply_layer: Callable[..., tuple[Tensor, Any]] = super(torch.autograd.Function, Layer).apply
apply_network: Callable[..., Tensor] = super(torch.autograd.Function, Network).apply
