"""`fuselt.torch.linear`, which takes the route with the least host overhead: see _routing.py."""

from typing import Any

import torch
from torch import Tensor

from fuselt._api.bindings import binding_of
from fuselt._api.formulas import ActivationArgument
from fuselt._operations.checks import require_broadcast
from fuselt._settings import current_settings
from fuselt.torch import _autograd, _cuda, _layer, _operators, _options, _recipes, _routing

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
    either fuselt's option or PyTorch's TF32 switch allows it. CPU tensors are computed with
    ordinary PyTorch operations. Only first derivatives are supported.

    Parameters
    ----------
    x : Tensor, shape (..., K)
    weight : Tensor, shape (N, K)
    bias : Tensor, shape (N,), optional
    activation : str, tuple or formula, optional
        As for `fuselt.linear`. A formula's arrays are tensors, and get no gradient.
    residual : Tensor, optional
        Added after the activation. It broadcasts to the result, and types promote as for `+`.
    """
    is_compiling = torch.compiler.is_compiling()
    binding = None if is_compiling else binding_of(activation)  # torch.compile cannot trace Cython
    arrays = _recipes.arrays_of(activation) if binding is None else binding.arrays
    is_plain, needs_graph = _routing.inspect(
        "linear", _NAMES, (x, weight), (bias, residual), arrays
    )
    if x.is_nested and is_plain:  # nn.TransformerEncoder nests its input if given a padding mask
        y = _nested_linear(x, weight, bias, activation)
        return y if residual is None else y + residual
    x, weight, bias = _routing.autocast((x, weight, bias))
    if residual is not None and residual.dtype != x.dtype:
        y = linear(x, weight, bias, activation=activation)
        require_broadcast({"residual": residual}, "residual", y.shape)
        return y + residual
    if binding is None or _routing.needs_operator(is_plain):
        saves = _routing.operator_saves(needs_graph)
        return _operators.linear(x, weight, bias, residual, activation, saves)
    settings = _options.for_forward()
    if needs_graph:
        return _autograd.apply_layer(x, weight, bias, residual, activation, binding, settings)[0]
    return _layer.forward(settings, binding, x, weight, bias, residual, saves=False)[0]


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
    """Return the plan of the forward pass, for `explain`."""
    binding = binding_of(activation)
    _, saves = _routing.inspect("linear", _NAMES, (x, weight), (bias, residual), binding.arrays)
    x, weight, bias = _routing.autocast((x, weight, bias))
    fused = residual if residual is not None and residual.dtype == x.dtype else None
    values = _layer.values_of(binding, x, weight, bias, fused)
    _layer.check_tensors(values)
    dispatcher = _cuda.forward_dispatcher(binding, saves=saves)
    if x.is_cuda:
        settings = _options.with_tf32_switch(current_settings(), (x.dtype, weight.dtype))
        return _cuda.run(dispatcher, settings, values, explains=True)
    _layer.check_as_on_gpu(dispatcher, values)
    return None


linear._plan = plan_linear  # type: ignore[attr-defined]
