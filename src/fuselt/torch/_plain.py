"""Layers in ordinary PyTorch operations, for whatever fuselt's kernels cannot do.

PyTorch can differentiate these to any order, transform them, trace them, and run them on any device
or tensor subclass. _routing.py decides when a call comes here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from fuselt._api.bindings import Binding
from fuselt._operations.checks import result_width
from fuselt._problem.activations import Activation
from fuselt._problem.tracing.traced import TracedActivation
from fuselt.torch import _formulas, _recipes

_GELU_TANH = partial(functional.gelu, approximate="tanh")
# PyTorch's form of each built-in activation. For a gated one, this is the function of the gate.
_BUILT_IN: dict[str, Callable[..., Tensor]] = {
    "identity": lambda z: z,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": _GELU_TANH,
    "silu": functional.silu,
    "mish": functional.mish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "swiglu": functional.silu,
    "geglu": functional.gelu,
    "geglu_tanh": _GELU_TANH,
}
_HALVES = (torch.float16, torch.bfloat16)
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


def _is_autocast(x: Tensor) -> bool:
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _converted(tensor: Any, dtype: torch.dtype) -> Any:
    """Convert only if that changes the type, since an exported conversion refuses autocast."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def pre_activation(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return ``x @ weight.T + bias`` in this type."""
    return functional.linear(
        _converted(x, dtype), _converted(weight, dtype), _converted(bias, dtype)
    )


def activated(binding: Binding, z: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply the activation, and return the result in this type."""
    activation = binding.activation
    if isinstance(activation, TracedActivation):
        work = torch.promote_types(z.dtype, torch.float32)
        z = _converted(z, work)
        values = (_converted(v, work) if isinstance(v, Tensor) else v for v in binding.values)
        y = _formulas.evaluate(activation, z.chunk(2, -1) if activation.gated else [z], values)
    elif activation.gated:
        gate, up = z.chunk(2, -1)
        y = _BUILT_IN[activation.name](gate) * up
    elif activation.parameters:
        y = _BUILT_IN[activation.name](z, binding.by_name()["slope"])
    else:
        y = _BUILT_IN[activation.name](z)
    return cast(Tensor, _converted(y, dtype))


def layer(
    binding: Binding, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """Compute ``activation(x @ weight.T + bias) + residual``."""
    dtype = x.dtype
    is_uniform = weight.dtype == dtype and (bias is None or bias.dtype == dtype)
    dtype = dtype if is_uniform else torch.promote_types(dtype, weight.dtype)
    widens = dtype in _HALVES and _rounding_spoils(binding.activation, dtype)
    if (is_uniform and not widens) or (dtype != torch.float64 and _is_autocast(x)):
        z = functional.linear(x, weight, bias)
        dtype = z.dtype
    elif widens and type(weight) in ORDINARY_TYPES:
        z = pre_activation(x, weight, _converted(bias, dtype), torch.float32)
    else:
        z = pre_activation(x, weight, bias, dtype)
    y = activated(binding, z, dtype)
    return y if residual is None else y + residual


def _rounding_spoils(activation: Activation, half: torch.dtype) -> bool:
    """Return True if fuselt's kernels would not round the pre-activation to this type."""
    return activation.needs_exact_sums or (activation.shrinks_sums and half == torch.float16)


def network(activations: Sequence[Any], *operands: Any, layer: Any = layer) -> Tensor:
    """Run `layer(activation, x, weight, bias)` for each layer. See _network.py for the operands."""
    y: Tensor = operands[0]
    depth = len(operands) // 2
    for index in range(1, depth + 1):
        y = layer(activations[int(index == depth)], y, operands[index], operands[depth + index])
    return y


def writable(y: Tensor) -> Tensor:
    """Return a result that may be changed in place, as that of fuselt's kernels may.

    Some of PyTorch's activations, such as ReLU, keep their result for the backward pass.
    """
    return y.clone() if hasattr(type(y.grad_fn), "_saved_result") else y


def traced_layer(
    activation: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """Run `layer` for a tracer, which can record only tensors, numbers and strings."""
    y: Tensor = layer_from_recipe(x, weight, bias, residual, *_recipes.encoded(activation))
    return y


# torch.compile cannot follow a `Binding`, and FX cannot branch on a dtype. So each records a call
# of this function. torch.compile and torch.export then expand that into PyTorch's operations.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@torch.fx.wrap
def layer_from_recipe(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *recipe: Any
) -> Tensor:
    """Run `layer` with an activation that `_recipes.encoded` has encoded."""
    binding = _recipes.decoded(*recipe)
    if binding.activation.gated:  # PyTorch would broadcast two halves of unequal widths
        result_width(int(weight.shape[0]), binding.activation, "weight")
    return writable(layer(binding, x, weight, bias, residual))


def gradients(
    function: Callable[..., Tensor], needs: Sequence[bool], dy: Tensor, *operands: Any
) -> tuple[Tensor | None, ...]:
    """Run `function` again, and return each operand's gradient, or None where `needs` is false.

    If autograd is recording, the gradients can be differentiated in turn.
    """
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Each gradient must count only this use of its operand, though `x` may depend on the weight
        # and layers may share one. So it is taken with respect to a new view.
        views = [t.view_as(t) if need else t for t, need in zip(operands, needs, strict=True)]
        wanted = [view for view, need in zip(views, needs, strict=True) if need]
        y = function(*views)
        if not (wanted and y.requires_grad):
            return (None,) * len(operands)
        found = iter(
            torch.autograd.grad(y, wanted, dy, create_graph=creates_graph, allow_unused=True)
        )
    return tuple(next(found) if need else None for need in needs)
