"""The fused layer as PyTorch custom operators, for torch.compile and dispatch modes.

An operator cannot take a Python object, so the activation is passed as _recipes.py describes, and
fuselt's options are passed as a string.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fuselt._api.formulas import ActivationArgument
from fuselt._problem.activations import IDENTITY
from fuselt.torch import _layer, _options, _plain, _routing
from fuselt.torch._recipes import decoded, encoded


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: ActivationArgument,
    saves: bool,
) -> Tensor:
    """Run the forward operator. With `saves`, it also saves what the backward pass needs."""
    y: Tensor = _forward(x, weight, bias, residual, *encoded(activation), saves, _options.text)[0]
    return y


# An operator cannot return None, so it returns an empty tensor instead.
@torch.library.custom_op("fuselt::linear", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    recipe: str,
    numbers: list[float],
    arrays: list[Tensor],
    saves: bool,
    options: str,
) -> tuple[Tensor, Tensor]:
    settings, binding = _options.from_text(options), decoded(recipe, numbers, arrays)
    outputs = _layer.forward(settings, binding, x, weight, bias, residual, saves=saves)
    y, saved = outputs["out"], outputs.get("saved")
    return y, y.new_empty(0) if saved is None else saved


@_forward.register_fake
def _(x: Tensor, weight: Tensor, _: Any, __: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    recipe, numbers, arrays, saves = rest[:4]
    activation, columns = decoded(recipe, numbers, arrays).activation, weight.shape[0]
    dtype = torch.promote_types(x.dtype, weight.dtype)
    y = x.new_empty((*x.shape[:-1], columns // activation.branches), dtype=dtype)
    if activation is IDENTITY or not saves:
        return y, y.new_empty(0)
    if activation.sign_suffices:
        return y, x.new_empty((*x.shape[:-1], (columns + 7) // 8), dtype=torch.uint8)
    return y, y.new_empty((*x.shape[:-1], columns))


@torch.library.custom_op("fuselt::linear_backward", mutates_args=())
def _backward(
    dy: Tensor,
    saved: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    numbers: list[float],
    arrays: list[Tensor],
    needs: list[bool],
    options: str,
) -> tuple[Tensor, Tensor, Tensor]:
    settings, binding = _options.from_text(options), decoded(recipe, numbers, arrays)
    z = None if binding.activation is IDENTITY else saved
    gradients = _layer.backward(settings, binding, needs, dy, z, x, weight, bias)
    dx, dweight, dbias = (dy.new_empty(0) if each is None else each for each in gradients)
    return dx, dweight, dbias


@_backward.register_fake
def _(dy: Tensor, _: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    operands, needs = rest[:3], rest[6]
    pairs = zip(operands, needs, strict=True)
    return tuple(like.new_empty(like.shape) if need else dy.new_empty(0) for like, need in pairs)


def no_gradients(ctx: Any) -> tuple[Any, ...]:
    """Return None for each of an operator's inputs, in a list for a list of tensors."""
    needs = ctx.needs_input_grad
    return tuple([None] * len(need) if isinstance(need, list) else None for need in needs)


def _keep(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, ctx.recipe, ctx.numbers, arrays, _, ctx.options = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    # Save what `_autograd.Layer` saves under a checkpoint, whose recomputation may go through that
    # class instead of this operator.
    ctx.save_for_backward(output[1] if ctx.recipe else None, x, weight, bias, *arrays)


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    (saved, x, weight, bias, *arrays), needs = ctx.saved_tensors, ctx.needs_input_grad
    nothing, activation = no_gradients(ctx), (ctx.recipe, ctx.numbers, arrays)
    if dy is None:
        return nothing
    if _routing.needs_plain_backward(dy):
        layer = partial(_plain.layer, decoded(*activation))
        found = _plain.gradients(layer, needs[:3], dy, x, weight, bias)
    else:
        saved = dy.new_empty(0) if saved is None else saved
        found = _backward(dy, saved, x, weight, bias, *activation, [*needs[:3]], ctx.options)
    pairs = zip((*found, dy), needs, strict=False)
    return *(each if need else None for each, need in pairs), *nothing[4:]


_forward.register_autograd(_gradients, setup_context=_keep)


def product_flops(x: torch.Size, weight: torch.Size) -> int:
    """Return the FLOPs of the product of this weight with all the rows of `x`, given shapes."""
    return 2 * math.prod(x[:-1]) * math.prod(weight)


@register_flop_formula(torch.ops.fuselt.linear)
def _(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return product_flops(x, weight)


@register_flop_formula(torch.ops.fuselt.linear_backward)
def _(_: Any, __: Any, x: torch.Size, weight: torch.Size, *rest: Any, **___: Any) -> int:
    needs_x, needs_weight, _ = rest[-2]
    return product_flops(x, weight) * sum((needs_x, needs_weight))
