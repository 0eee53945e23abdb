"""A network on a GPU as PyTorch custom operators, which work as those of _operators.py do.

PyTorch gives no gradients to a list that holds None. So an operator takes the operands that are
present as `tensors`, and a flag for each operand as `present`. _network.py has their order.
"""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fuselt._settings import Settings
from fuselt.torch import _cuda, _layer, _network, _operators, _options, _recipes


def _packed(operands: Sequence[Any], activations: tuple[Any, Any]) -> tuple[Any, ...]:
    """Return the arguments that both operators take, from `tensors` to `output_arrays`."""
    return (
        [each for each in operands if each is not None],
        [each is not None for each in operands],
        *_recipes.encoded(activations[0]),
        *_recipes.encoded(activations[1]),
    )


def _spread(values: Iterable[Any], flags: Sequence[bool], absent: Any = None) -> tuple[Any, ...]:
    """Return the next of the values for each flag that is true, and `absent` for the others."""
    remaining = iter(values)
    return tuple(next(remaining) if flag else absent for flag in flags)


def _network_of(present: list[bool], *encoded: Any) -> _network.Network:
    activations = _recipes.decoded(*encoded[:3]), _recipes.decoded(*encoded[3:])
    return _network.Network(len(present) // 2, *activations)


def mlp(operands: Sequence[Any], activations: tuple[Any, Any], saves: bool) -> Tensor:
    """Run the forward operator. With `saves`, it also saves what the backward pass needs."""
    y: Tensor = _forward(*_packed(operands, activations), saves, _options.text)[0]
    return y


def backward(
    settings: Settings,
    network: _network.Network,
    needs: Sequence[bool],
    dy: Tensor,
    saved: Tensor,
    *operands: Any,
) -> _layer.Gradients:
    """Run the backward operator. Return each operand's gradient, or None where `needs` is false."""
    packed, options = _packed(operands, network.activations), _options.to_text(settings)
    return _spread(_backward(dy, saved, *packed, [*needs], options), needs)


@torch.library.custom_op("fuselt::mlp", mutates_args=())
def _forward(
    tensors: list[Tensor],
    present: list[bool],
    recipe: str,
    numbers: list[float],
    arrays: list[Tensor],
    output_recipe: str,
    output_numbers: list[float],
    output_arrays: list[Tensor],
    saves: bool,
    options: str,
) -> tuple[Tensor, Tensor]:
    _operators.refuse_hidden_tangents(*tensors, *arrays, *output_arrays)
    encoded = recipe, numbers, arrays, output_recipe, output_numbers, output_arrays
    settings, network = _options.from_text(options), _network_of(present, *encoded)
    outputs = _network.forward(settings, network, _spread(tensors, present), saves=saves)
    return outputs["out"], outputs["saved"] if saves else outputs["out"].new_empty(0)


@_forward.register_fake
def _(tensors: list[Tensor], present: list[bool], *rest: Any) -> tuple[Tensor, Tensor]:
    """Ask the operation for the results of one row, so that only the widths are specialised."""
    (*encoded, saves, _), x = rest, tensors[0]
    network = _network_of(present, *encoded)
    dispatcher = network.forward_dispatcher(saves=saves)
    values = network.values_of(_spread([x.new_empty(x.shape[-1:]), *tensors[1:]], present))
    # A formula's arrays may have rows, and do not affect the results' shapes or types.
    values |= dict.fromkeys(dispatcher.operation.may_lack_rows, x.new_empty(()))
    results: dict[str, Any] = _layer.check_as_on_gpu(dispatcher, values)
    y, *saved = (
        x.new_empty((*x.shape[:-1], *shape), dtype=_cuda.torch_type(dtype))
        for shape, dtype in results.values()
    )
    return y, saved[0] if saves else y.new_empty(0)


@torch.library.custom_op("fuselt::mlp_backward", mutates_args=())
def _backward(
    dy: Tensor,
    saved: Tensor,
    tensors: list[Tensor],
    present: list[bool],
    recipe: str,
    numbers: list[float],
    arrays: list[Tensor],
    output_recipe: str,
    output_numbers: list[float],
    output_arrays: list[Tensor],
    needs: list[bool],
    options: str,
) -> list[Tensor]:
    """Return only the gradients that are needed. `needs` has a flag for each operand."""
    encoded = recipe, numbers, arrays, output_recipe, output_numbers, output_arrays
    settings, network = _options.from_text(options), _network_of(present, *encoded)
    gradients = _network.backward(settings, network, needs, dy, saved, *_spread(tensors, present))
    return [each for each in gradients if each is not None]


@_backward.register_fake
def _(_: Tensor, __: Tensor, tensors: list[Tensor], present: list[bool], *rest: Any) -> Any:
    needed = compress(_spread(tensors, present), rest[-2])
    return [like.new_empty(like.shape) for like in needed]


def _keep(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    tensors, ctx.present, *encoded, ctx.has_saved, options = inputs
    ctx.hidden, arrays, ctx.last, output_arrays = encoded[:2], encoded[2], encoded[3:5], encoded[5]
    ctx.array_count = len(arrays)
    _operators.prepare_context(ctx, output, [*arrays, *output_arrays], options)
    ctx.save_for_backward(output[1], *tensors, *arrays, *output_arrays)  # as `_autograd` does


def _gradients(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    nothing = _operators.no_gradients(ctx)
    if dy is None:
        return nothing
    (saved, *kept), count = ctx.saved_tensors, sum(ctx.present)
    hidden = *ctx.hidden, kept[count : count + ctx.array_count]
    packed = kept[:count], ctx.present, *hidden, *ctx.last, kept[count + ctx.array_count :]
    if not ctx.has_saved:  # the graph was traced for inference, so rerun forward and save
        saved = _forward(*packed, True, ctx.options)[1]
    needs = ctx.needs_input_grad[0]
    gradients = _backward(dy, saved, *packed, [*_spread(needs, ctx.present, False)], ctx.options)
    return [*_spread(gradients, needs)], *nothing[1:]


_forward.register_autograd(_gradients, setup_context=_keep)
_backward.register_autograd(_layer.refuse_second_derivative)
