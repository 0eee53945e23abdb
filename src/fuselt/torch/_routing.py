"""What every call does first: validate its operands, pick a route, and apply autocast.

| Route | When |
|---|---|
| straight to the dispatcher | the call is eager, and needs no gradient |
| _autograd.py | in eager training |
| a custom operator | torch.compile or a dispatch mode must see the call |
| _plain.py | fuselt's kernels cannot do it; `inspect` gives the reason |
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from fuselt.torch import _second_order
from fuselt.torch._plain import ORDINARY_TYPES

# The reasons to run as plain PyTorch, as `explain` gives them.
TRACED = "the call is being traced"
SUBCLASS = "an operand is a tensor subclass"
NOT_ON_A_GPU = "x is not on a GPU"
SECOND_ORDER = "the weight's recent calls were differentiated twice"
_TRANSFORMED = "a transform of torch.func is active"
_FORWARD_MODE = "an operand has a forward-mode tangent"
_LEARNABLE = "a formula's tensor requires a gradient"


def is_on_gpu(x: Tensor) -> bool:
    """Return True if fuselt's kernels can read `x`."""
    return x.is_cuda


def inspect(
    function: str, names: Sequence[str], required: Any, optional: Any, arrays: Any
) -> tuple[str | None, bool]:
    """Validate the operands of `function`, which start with `x` and a weight.

    Return why the call must run as plain PyTorch, or None; and whether autograd must record it.
    `names` names the required operands and then the optional ones, and `arrays` are those of the
    formulas.
    """
    is_compiling = torch.compiler.is_compiling()
    if _is_exporting() if is_compiling else _is_tracing():
        return TRACED, False
    operands, is_ordinary, needs_graph = required + optional, True, False
    for tensor in required:
        if type(tensor) not in ORDINARY_TYPES:
            is_ordinary = False
    for tensor in optional:
        if tensor is not None and type(tensor) not in ORDINARY_TYPES:
            is_ordinary = False
    if not is_ordinary:
        for index, tensor in enumerate(operands):
            if tensor is not None or index < len(required):
                _require_tensor(function, names[index], tensor)
    for array in arrays:
        _require_tensor(function, "a formula's array", array)
        is_ordinary = is_ordinary and type(array) in ORDINARY_TYPES
    if not is_ordinary:
        return SUBCLASS, False
    if torch._C._are_functorch_transforms_active():
        return _TRANSFORMED, False
    # The compiler's stand-ins for the operands have no tangents.
    if forward_ad._current_level >= 0 and (is_compiling or _has_tangent(*operands, *arrays)):
        return _FORWARD_MODE, False
    if torch.is_grad_enabled():
        for array in arrays:
            if array.requires_grad:
                return _LEARNABLE, False
        for tensor in operands:
            if tensor is not None and tensor.requires_grad:
                needs_graph = True
                break
    if not is_on_gpu(required[0]):
        return NOT_ON_A_GPU, False
    if needs_graph and not is_compiling and _second_order.is_expected(required[1]):
        return SECOND_ORDER, True
    return None, needs_graph


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Ask outside the compiler's trace, where PyTorch 2.11 would answer True for any compiling."""
    return torch.compiler.is_exporting()


def _is_tracing() -> bool:
    return torch._C._is_tracing() or is_fx_symbolic_tracing()


def _require_tensor(function: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}; pass a tensor, or use fuselt.{function} for "
            "others"
        )


def _has_tangent(*tensors: Tensor | None) -> bool:
    """Return True if any has a forward-mode tangent, which a kernel would drop."""
    unpack: Any = forward_ad.unpack_dual
    return any(each is not None and unpack(each).tangent is not None for each in tensors)


def needs_plain_backward(dy: Tensor) -> bool:
    """Return True if the gradients are to be differentiated, or `dy` is a batch under vmap."""
    return (
        torch.is_grad_enabled()
        or not torch._C._has_storage(dy)
        or (forward_ad._current_level >= 0 and _has_tangent(dy))
    )


def is_under_a_mode() -> bool:
    """Return True if a `TorchDispatchMode`, such as `FlopCounterMode`, must see every operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def autocast(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return `x`, weights and biases as autocast would give them to PyTorch's own `linear`."""
    if not torch.is_autocast_enabled("cuda"):
        return operands
    # Autocast has no function that only casts. It does cast the operand of this einsum, which then
    # returns a view. So a parameter is cast once in each autocast region, and shares that copy with
    # PyTorch's own layers.
    dtype = torch.get_autocast_dtype("cuda")
    return tuple(t if t is None or t.dtype == dtype else torch.einsum("...", t) for t in operands)
