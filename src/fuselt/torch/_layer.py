"""The layer's forward and backward passes on real tensors, on any device and without autograd."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from torch import Tensor, strided
from torch.autograd import forward_ad

from fuselt._api.bindings import Binding
from fuselt._dispatch.dispatcher import Dispatcher
from fuselt._errors import UnsupportedError
from fuselt._operations.base import Result
from fuselt._settings import Settings
from fuselt.torch import _cuda, _options, _plain

Gradients: TypeAlias = tuple[Tensor | None, ...]  # of `x`, the weight and the bias


def refuse_second_derivative(*_: Any) -> NoReturn:
    """Raise the error for a second derivative. This serves as the backward of the backward pass."""
    raise UnsupportedError(
        "a layer of fuselt.torch has no second derivative; use torch.nn.functional.linear and "
        "PyTorch's activation for this layer"
    )


def refuse_tangents(*values: Any) -> None:
    """Raise an error if a tensor has a forward-mode tangent, which a kernel would drop."""
    unpack: Any = forward_ad.unpack_dual
    if any(isinstance(value, Tensor) and unpack(value).tangent is not None for value in values):
        raise NotImplementedError("fuselt has no forward-mode derivative; use torch.nn.functional")


def refuse_array_gradient() -> NoReturn:
    """Raise the error for a formula's array that requires a gradient."""
    raise TypeError(
        "a formula's array requires a gradient, which it would not get; pass its .detach()"
    )


def require_floating(x: Tensor, weight: Tensor) -> None:
    """Raise an error unless both have real floating types."""
    if not (x.is_floating_point() and weight.is_floating_point()):
        raise TypeError(
            f"x and weight have dtypes {x.dtype} and {weight.dtype}; convert both to a real "
            "floating type"
        )


def values_of(
    binding: Binding, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None
) -> dict[str, Any]:
    """Return the operands and the activation's parameters by name."""
    require_floating(x, weight)
    return {"x": x, "weight": weight, "bias": bias, "residual": residual, **binding.by_name()}


def check_tensors(values: dict[str, Any]) -> None:
    """Raise an error unless the tensors are dense, on one device, and neither complex nor FP8."""
    device = values["x"].device
    for name, value in values.items():
        if not isinstance(value, Tensor):
            continue
        if value.device != device:
            raise ValueError(f"{name} is on {value.device} but x is on {device}; move one with .to")
        if value.layout is not strided:
            raise TypeError(f"{name} has layout {value.layout}; pass {name}.to_dense()")
        if value.is_complex() or (value.is_floating_point() and value.element_size() == 1):
            raise TypeError(f"{name} has dtype {value.dtype}; convert it to one such as float16")


def check_as_on_gpu(dispatcher: Dispatcher, values: dict[str, Any]) -> dict[str, Result]:
    """Apply the GPU path's checks to any tensors, and return each output's shape and dtype."""
    stand_ins = {
        name: np.broadcast_to(np.empty((), _cuda.numpy_type(value.dtype)), [*map(int, value.shape)])
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    return dispatcher.operation.check(stand_ins)


def run_checked(
    dispatcher: Dispatcher, settings: Settings, values: dict[str, Any], explains: bool = False
) -> Any:
    """Call `_cuda.run`, and raise a PyTorch-specific message for an error if one applies.

    Checking only after a failure costs a valid call nothing.
    """
    try:
        return _cuda.run(dispatcher, settings, values, explains=explains)
    except (TypeError, ValueError):
        check_tensors(values)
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
) -> tuple[Tensor, Tensor | None]:
    """Return the result and, if `saves` is true, what `backward` needs of the pre-activation."""
    values = values_of(binding, x, weight, bias, residual)
    dispatcher = _cuda.forward_dispatcher(binding, saves=saves)
    if x.is_cuda:
        settings = _options.with_tf32_switch(settings, (x.dtype, weight.dtype))
        outputs = run_checked(dispatcher, settings, values)
        return outputs["out"], outputs.get("saved")
    check_tensors(values)
    check_as_on_gpu(dispatcher, values)
    y, z = _plain.forward(binding, x, weight, bias, residual)
    return y, z if saves else None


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
    if not x.is_cuda:
        return _plain.backward(binding, needs, dy, saved, (x, weight, bias))
    settings = _options.with_tf32_switch(settings, (x.dtype, weight.dtype))
    dy = dy.resolve_neg() if dy.is_neg() else dy
    values = {"dy": dy, "saved": saved, "x": x, "weight": weight, "param_scale": 1.0}
    dispatcher = _cuda.backward_dispatcher(binding, needs, bias)
    return tuple(_cuda.run(dispatcher, settings, values | binding.by_name()).values())
