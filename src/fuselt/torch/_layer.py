"""The layer's fused forward and backward passes on a GPU, without autograd."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fuselt._api.bindings import Binding
from fuselt._dispatch.dispatcher import Dispatcher
from fuselt._settings import Settings
from fuselt.torch import _checks, _cuda, _options

Gradients: TypeAlias = tuple[Tensor | None, ...]  # of `x`, the weight and the bias


def values_of(
    binding: Binding, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> dict[str, Any]:
    """Return the operands and the activation's parameters by name."""
    _checks.require_floating(x, weight)
    return {"x": x, "weight": weight, "bias": bias, "residual": residual, **binding.by_name()}


def check(binding: Binding, *operands: Any) -> None:
    """Raise the errors of `forward`, for a call that runs as plain PyTorch."""

    def check_all() -> None:
        operation = _cuda.forward_dispatcher(binding, saves=False).operation
        _checks.check_operation(operation, values_of(binding, *operands))

    _checks.check_once(binding.activation, operands + binding.arrays, check_all)


def run_checked(
    dispatcher: Dispatcher, settings: Settings, values: dict[str, Any], explains: bool = False
) -> Any:
    """Call `_cuda.run`, and raise a PyTorch-specific message for an error if one applies.

    Checking only after a failure costs a valid call nothing.
    """
    try:
        return _cuda.run(dispatcher, settings, values, explains=explains)
    except (TypeError, ValueError):
        _checks.check_tensors(values)
        raise


def forward(
    settings: Settings,
    binding: Binding,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    saves: bool,
    explains: bool = False,
) -> Any:
    """Return the result as "out" and, if `saves` is true, what `backward` needs as "saved".

    Some activations save nothing. If `explains` is true, return the plan instead of running it.
    """
    values = values_of(binding, x, weight, bias, residual)
    settings = _options.with_tf32_switch(settings, (x.dtype, weight.dtype))
    return run_checked(_cuda.forward_dispatcher(binding, saves=saves), settings, values, explains)


def backward(
    settings: Settings,
    binding: Binding,
    needs: Sequence[bool],
    dy: Tensor,
    saved: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Gradients:
    """Return the gradients of `x`, the weight and the bias, with None where `needs` is false."""
    settings = _options.with_tf32_switch(settings, (x.dtype, weight.dtype))
    dy = dy.resolve_neg() if dy.is_neg() else dy
    values = {"dy": dy, "saved": saved, "x": x, "weight": weight, "param_scale": 1.0}
    dispatcher = _cuda.backward_dispatcher(binding, needs, bias)
    return tuple(_cuda.run(dispatcher, settings, values | binding.by_name()).values())
