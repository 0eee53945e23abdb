"""What every call does first: validate its operands, apply autocast, and pick a route.

An eager call that needs no gradient goes straight to the dispatcher, and eager training goes
through _autograd.py. Under torch.compile, a tracer or a dispatch mode, and for tensor subclasses,
the call goes through a custom operator, so that PyTorch can see it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fuselt.torch import _layer

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def inspect(
    function: str, names: Sequence[str], required: Any, optional: Any, arrays: Any
) -> tuple[bool, bool]:
    """Validate the operands of `function`, and return two flags.

    The first is true if every operand is exactly a `Tensor` or a `Parameter`, not a subclass. The
    second is true if autograd must record the call. `names` names the required operands and then
    the optional ones, and `arrays` are those of the formulas.
    """
    is_plain, needs_graph, records = True, False, torch.is_grad_enabled()
    if forward_ad._current_level >= 0:
        _layer.refuse_tangents(*required, *optional, *arrays)
    for tensor in required:
        if type(tensor) not in _PLAIN_TYPES:
            is_plain = False
    for tensor in optional:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            is_plain = False
    if not is_plain:
        for index, tensor in enumerate(required + optional):
            if tensor is not None or index < len(required):
                _require_tensor(function, names[index], tensor)
    if records:
        for tensor in required + optional:
            if tensor is not None and tensor.requires_grad:
                needs_graph = True
                break
    for array in arrays:
        _require_tensor(function, "a formula's array", array)
        is_plain = is_plain and type(array) in _PLAIN_TYPES
        if records and array.requires_grad:
            _layer.refuse_array_gradient()
    return is_plain, needs_graph


def _require_tensor(function: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}; pass a tensor, or use fuselt.{function} for "
            "others"
        )


def autocast(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `x`, weights and biases as autocast would give them to PyTorch's own `linear`."""
    device = "cuda" if operands[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return operands
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        each if each is None or each.dtype == torch.float64 or not each.is_floating_point()
        else each.to(dtype)
        for each in operands
    )  # fmt: skip


def needs_operator(is_plain: bool) -> bool:
    """Return True if a call outside torch.compile must go through a custom operator.

    torch.jit.trace and a `TorchDispatchMode` must see every operation, as must a tensor subclass.
    """
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "fuselt has no rules for torch.func's transforms; pass the batch in x's leading axes "
            "and use torch.autograd.grad, or use torch.nn.functional"
        )
    return not is_plain or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def operator_saves(needs_graph: bool) -> bool:
    """Return True if the forward operator should save what the backward pass needs.

    torch.jit.trace checks its graph by tracing again under no_grad, so under that tracer the graph
    must not depend on the grad mode.
    """
    return needs_graph and (torch.compiler.is_compiling() or not torch._C._is_tracing())
