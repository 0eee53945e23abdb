"""`fuselt.torch.linear`, which takes the route with the least host overhead: see _routing.py."""

from typing import Any

import torch
from torch import Tensor

from fuselt._api.bindings import binding_of
from fuselt._api.formulas import ActivationArgument
from fuselt._operations.checks import require_broadcast
from fuselt._settings import current_settings
from fuselt.torch import (
    _autograd,
    _layer,
    _operators,
    _options,
    _plain,
    _recipes,
    _routing,
    _second_order,
)

_NAMES = ("x", "weight", "bias", "residual")


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationArgument = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Compute ``activation(x @ weight.T + bias) + residual``, in one launch where possible.

    The call uses PyTorch's current stream and allocator, and fuselt's options. TF32 is allowed if
    either fuselt's option or PyTorch's TF32 switch allows it. Whatever fuselt's kernels cannot do,
    such as a second derivative or a call on the CPU, runs as ordinary PyTorch operations.

    Parameters
    ----------
    x : Tensor, shape (..., K)
    weight : Tensor, shape (N, K)
    bias : Tensor, shape (N,), optional
    activation : str, tuple or formula, optional
        As for `fuselt.linear`. A formula's arrays are tensors.
    residual : Tensor, optional
        Added after the activation. It broadcasts to the result, and types promote as for `+`.
    """
    is_compiling = torch.compiler.is_compiling()
    binding = None if is_compiling else binding_of(activation)  # torch.compile cannot trace Cython
    arrays = _recipes.arrays_of(activation) if binding is None else binding.arrays
    why_plain, needs_graph = _routing.inspect(
        "linear", _NAMES, (x, weight), (bias, residual), arrays
    )
    if why_plain in (_routing.TRACED, _routing.SUBCLASS) or (why_plain and is_compiling):
        return _plain.traced_layer(activation, x, weight, bias, residual)
    if x.is_nested:  # nn.TransformerEncoder nests its input if given a padding mask
        y = _nested_linear(x, weight, bias, activation)
        return y if residual is None else y + residual
    attributes = _second_order.count_call(weight) if needs_graph and binding else None
    if why_plain and binding:
        _layer.check(binding, x, weight, bias, residual)
        y = _plain.layer(binding, x, weight, bias, residual)
        # A copy in every layer would slow a small physics-informed step by several percent.
        return y if why_plain == _routing.SECOND_ORDER else _plain.writable(y)
    x, weight, bias = _routing.autocast((x, weight, bias))
    fused = residual if residual is None or residual.dtype == x.dtype else None
    if binding is None or _routing.is_under_a_mode():
        y = _operators.linear(x, weight, bias, fused, activation, needs_graph)
    elif needs_graph:
        settings = _options.for_forward()
        y = _autograd.apply_layer(x, weight, bias, fused, binding, settings, attributes)[0]
    else:
        settings = _options.for_forward()
        y = _layer.forward(settings, binding, x, weight, bias, fused, saves=False)["out"]
    if residual is None or residual is fused:
        return y
    require_broadcast({"residual": residual}, "residual", y.shape)
    return y + residual


def _nested_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: ActivationArgument
) -> Tensor:
    """Run the rows of all the sequences in a strided nested tensor as one matrix."""
    if x.dim() != 3 or any(array.ndim > 1 for array in _recipes.arrays_of(activation)):
        raise ValueError(
            "a nested x must hold matrices, and a formula's arrays must be the same for every row; "
            "pass x.to_padded_tensor(0.0)"
        )
    sequences = x.unbind()
    y = linear(torch.cat(sequences), weight, bias, activation=activation)
    return torch.nested.as_nested_tensor([*y.split_with_sizes([len(each) for each in sequences])])


def plan_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationArgument = None,
    residual: Tensor | None = None,
) -> Any:
    """Return the plan of the forward pass, or why it runs as plain PyTorch, for `explain`."""
    binding = binding_of(activation)
    why_plain, saves = _routing.inspect(
        "linear", _NAMES, (x, weight), (bias, residual), binding.arrays
    )
    if why_plain != _routing.SUBCLASS:
        _layer.check(binding, x, weight, bias, residual)
    if why_plain:
        return None if why_plain == _routing.NOT_ON_A_GPU else why_plain
    x, weight, bias = _routing.autocast((x, weight, bias))
    fused = residual if residual is None or residual.dtype == x.dtype else None
    settings = current_settings()
    return _layer.forward(settings, binding, x, weight, bias, fused, saves=saves, explains=True)


linear._plan = plan_linear  # type: ignore[attr-defined]
