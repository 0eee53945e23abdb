"""A network on a GPU as PyTorch custom operators, which work as those of _operators.py do.

PyTorch gives no gradients to a list that holds None. So an operator takes the operands that are
present as `tensors`, and a flag for each operand as `present`. _network.py has their order.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fuselt.torch import _checks, _cuda, _network, _operators, _options, _plain, _recipes, _routing

# The arguments that both operators take: the operands, and the two activations.
_NETWORK = (
    "Tensor[] tensors, bool[] present, str recipe, float[] numbers, Tensor[] arrays, "
    "str output_recipe, float[] output_numbers, Tensor[] output_arrays"
)


def _spread(values: Iterable[Any], flags: Sequence[bool], absent: Any = None) -> tuple[Any, ...]:
    """Return the next of the values for each flag that is true, and `absent` for the others."""
    remaining = iter(values)
    return tuple(next(remaining) if flag else absent for flag in flags)


def _unpacked(tensors: list[Tensor], present: list[bool], *encoded: Any) -> tuple[Any, Any]:
    """Return the `Network` and its operands, from the arguments that `_NETWORK` names."""
    activations = _recipes.decoded(*encoded[:3]), _recipes.decoded(*encoded[3:])
    return _network.Network(len(present) // 2, *activations), _spread(tensors, present)


def mlp(operands: Sequence[Any], activations: tuple[Any, Any], saves: bool) -> Tensor:
    """Run the forward operator. With `saves`, it also saves what the backward pass needs."""
    tensors = [each for each in operands if each is not None]
    present = [each is not None for each in operands]
    encoded = *_recipes.encoded(activations[0]), *_recipes.encoded(activations[1])
    y: Tensor = _forward(tensors, present, *encoded, saves, _options.text)[0]
    return y


@torch.library.custom_op(
    "fuselt::mlp",
    mutates_args=(),
    schema=f"({_NETWORK}, bool saves, str options) -> (Tensor, Tensor)",
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *packed, saves, options = arguments
    outputs = _network.forward(_options.from_text(options), *_unpacked(*packed), saves=saves)
    return outputs["out"], outputs["saved"] if saves else outputs["out"].new_empty(0)


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Ask the operation for the results of one row, so that only the widths are specialised."""
    *packed, saves, _ = arguments
    network, (x, *parameters) = _unpacked(*packed)
    operation = network.forward_dispatcher(saves=saves).operation
    values = network.values_of([x.new_empty(x.shape[-1:]), *parameters])
    # A formula's arrays may have rows, and do not affect the results' shapes or types.
    values |= dict.fromkeys(operation.may_lack_rows, x.new_empty(()))
    results: dict[str, Any] = _checks.check_operation(operation, values)
    y, *saved = (
        x.new_empty((*x.shape[:-1], *shape), dtype=_cuda.torch_type(dtype))
        for shape, dtype in results.values()
    )
    return y, saved[0] if saves else y.new_empty(0)


@torch.library.custom_op(
    "fuselt::mlp_backward",
    mutates_args=(),
    schema=f"(Tensor dy, Tensor saved, {_NETWORK}, bool[] needs, str options) -> Tensor[]",
)
def _backward(dy: Tensor, saved: Tensor, *arguments: Any) -> list[Tensor]:
    """Return only the gradients that are needed. `needs` has a flag for each operand."""
    *packed, needs, options = arguments
    settings, (network, operands) = _options.from_text(options), _unpacked(*packed)
    gradients = _network.backward(settings, network, needs, dy, saved, *operands)
    return [each for each in gradients if each is not None]


@_backward.register_fake
def _(_: Tensor, __: Tensor, tensors: list[Tensor], present: list[bool], *rest: Any) -> Any:
    needed = compress(_spread(tensors, present), rest[-2])
    return [like.new_empty(like.shape) for like in needed]


def _keep(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.present, *encoded, _, ctx.options = inputs
    ctx.hidden, arrays, ctx.last, output_arrays = encoded[:2], encoded[2], encoded[3:5], encoded[5]
    ctx.array_count = len(arrays)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *tensors, *arrays, *output_arrays)  # as `_autograd` does


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    nothing = _operators.no_gradients(ctx)
    if dy is None:
        return nothing
    (saved, *kept), count = ctx.saved_tensors, sum(ctx.present)
    hidden = *ctx.hidden, kept[count : count + ctx.array_count]
    packed = kept[:count], ctx.present, *hidden, *ctx.last, kept[count + ctx.array_count :]
    needs = _spread(ctx.needs_input_grad[0], ctx.present, False)
    if _routing.needs_plain_backward(dy):
        network, operands = _unpacked(*packed)
        found = _plain.gradients(partial(_plain.network, network.bindings), needs, dy, *operands)
    else:
        found = _spread(_backward(dy, saved, *packed, [*needs], ctx.options), needs)
    return [*compress(found, ctx.present)], *nothing[1:]


_forward.register_autograd(_gradients, setup_context=_keep)


def _layer_flops(shapes: list[torch.Size], present: list[bool]) -> list[int]:
    return [_operators.product_flops(shapes[0], each) for each in shapes[1 : len(present) // 2 + 1]]


@register_flop_formula(torch.ops.fuselt.mlp)
def _(shapes: list[torch.Size], present: list[bool], *_: Any, **__: Any) -> int:
    return sum(_layer_flops(shapes, present))


@register_flop_formula(torch.ops.fuselt.mlp_backward)
def _(
    _: Any, __: Any, shapes: list[torch.Size], present: list[bool], *rest: Any, **___: Any
) -> int:
    layers, needs = _layer_flops(shapes, present), rest[-2]
    weights, biases = needs[1 : len(layers) + 1], needs[len(layers) + 1 :]
    # A layer's input needs a gradient if `x` does, or any parameter before it.
    return sum(
        flops * (weights[i] + any([needs[0], *weights[:i], *biases[:i]]))
        for i, flops in enumerate(layers)
    )
