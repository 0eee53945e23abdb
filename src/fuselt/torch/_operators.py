"""The layer as PyTorch custom operators, for torch.compile, export, tracers and dispatch modes.

An operator cannot take a Python object, so the activation is passed as _recipes.py describes, and
fuselt's options are passed as a string. That string is empty in an exported graph, which uses the
options in force when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from fuselt._api.formulas import ActivationArgument
from fuselt._problem.activations import IDENTITY
from fuselt._settings import Settings
from fuselt.torch import _layer, _options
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


def backward(
    settings: Settings,
    activation: ActivationArgument,
    needs: Sequence[bool],
    dy: Tensor,
    saved: Tensor | None,
    *operands: Tensor | None,
) -> _layer.Gradients:
    """Run the backward operator. `operands` are `x`, the weight and the bias.

    Return the gradient of each, with None where `needs` is false.
    """
    z = dy.new_empty(0) if saved is None else saved
    options = _options.to_text(settings)
    return _needed(_backward(dy, z, *operands, *encoded(activation), [*needs], options), needs)


def _needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> _layer.Gradients:
    return tuple(each if need else None for each, need in zip(gradients, needs, strict=True))


def refuse_hidden_tangents(*values: Any) -> None:
    """Raise an error if an operator's input has a forward-mode tangent.

    An exported graph does not go through the checks of the public functions. Inside an operator,
    the tangents are visible only once autograd's dispatch keys are enabled again.
    """
    if forward_ad._current_level >= 0:
        exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
        with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
            _layer.refuse_tangents(*values)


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
    options: str = "",
) -> tuple[Tensor, Tensor]:
    refuse_hidden_tangents(x, weight, bias, residual, *arrays)
    settings, binding = _options.from_text(options), decoded(recipe, numbers, arrays)
    y, saved = _layer.forward(settings, binding, x, weight, bias, residual, saves=saves)
    return y, y.new_empty(0) if saved is None else saved


@_forward.register_fake
def _(x: Tensor, weight: Tensor, _: Any, __: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    recipe, numbers, arrays, saves = rest[:4]
    activation, columns = decoded(recipe, numbers, arrays).activation, weight.shape[0]
    dtype = torch.promote_types(x.dtype, weight.dtype)
    y = x.new_empty((*x.shape[:-1], columns // activation.branches), dtype=dtype)
    if activation is IDENTITY or not saves:
        return y, y.new_empty(0)
    if not x.is_cuda:
        unrounded = torch.promote_types(dtype, torch.float32)
        return y, x.new_empty((*x.shape[:-1], columns), dtype=unrounded)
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
    options: str = "",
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


def prepare_context(
    ctx: Any, output: tuple[Tensor, Tensor], arrays: list[Tensor], options: str
) -> None:
    """Set up the autograd context of a forward operator, apart from its saved tensors."""
    if any(array.requires_grad for array in arrays):  # in a graph that was traced for inference
        _layer.refuse_array_gradient()
    # An exported graph passes no options, so record the current options for the backward pass. Do
    # not record them while torch.compile traces that graph: no guard would notice a later change.
    ctx.options = options if options or is_fake(output[0]) else _options.text
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def no_gradients(ctx: Any) -> tuple[Any, ...]:
    """Return None for each of an operator's inputs, in a list for a list of tensors."""
    needs = ctx.needs_input_grad
    return tuple([None] * len(need) if isinstance(need, list) else None for need in needs)


def _keep(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, ctx.recipe, ctx.numbers, arrays, ctx.has_saved, options = inputs
    prepare_context(ctx, output, arrays, options)
    # Save the same tensors as `_autograd.Layer`. An activation checkpoint compares the number of
    # saved tensors, and its recomputation may go through that class instead of this operator.
    ctx.save_for_backward(output[1] if ctx.recipe else None, x, weight, bias, *arrays)


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    (saved, x, weight, bias, *arrays), needs = ctx.saved_tensors, ctx.needs_input_grad
    nothing = no_gradients(ctx)
    if dy is None:
        return nothing
    activation = ctx.recipe, ctx.numbers, arrays
    if saved is None:
        saved = dy.new_empty(0)
    elif not ctx.has_saved:  # the graph was traced for inference, so rerun forward and save
        saved = _forward(x, weight, bias, None, *activation, True, ctx.options)[1]
    gradients = (*_backward(dy, saved, x, weight, bias, *activation, [*needs[:3]], ctx.options), dy)
    return (*_needed(gradients, needs[:4]), *nothing[4:])


_forward.register_autograd(_gradients, setup_context=_keep)
_backward.register_autograd(_layer.refuse_second_derivative)
