"""Validating tensors, with errors that name PyTorch's remedies."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuselt._operations.base import Operation, Result
from fuselt.torch import _cuda

_MOST_PASSED = 1024
_passed: set[object] = set()
_form_of = attrgetter("shape", "dtype", "device", "layout")


def require_floating(x: Tensor, weight: Tensor) -> None:
    """Raise an error unless both have real floating types."""
    if not (x.is_floating_point() and weight.is_floating_point()):
        raise TypeError(
            f"x and weight have dtypes {x.dtype} and {weight.dtype}; convert both to a real "
            "floating type"
        )


def check_tensors(values: dict[str, Any]) -> None:
    """Raise an error unless the tensors are dense, on one device, and neither complex nor FP8."""
    device = values["x"].device
    for name, value in values.items():
        if not isinstance(value, Tensor):
            continue
        if value.device != device:
            raise ValueError(f"{name} is on {value.device} but x is on {device}; move one with .to")
        if value.layout is not torch.strided:
            raise TypeError(f"{name} has layout {value.layout}; pass {name}.to_dense()")
        if value.is_complex() or (value.is_floating_point() and value.element_size() == 1):
            raise TypeError(f"{name} has dtype {value.dtype}; convert it to one such as float16")


def check_operation(operation: Operation, values: dict[str, Any]) -> dict[str, Result]:
    """Apply the dispatcher's checks to any tensors, and return each output's shape and dtype."""
    check_tensors(values)
    stand_ins = {
        name: np.broadcast_to(np.empty((), _cuda.numpy_type(value.dtype)), [*map(int, value.shape)])
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    return operation.check(stand_ins)


def check_once(kind: object, tensors: Iterable[Tensor | None], check: Callable[[], object]) -> None:
    """Call `check`, unless it has passed for this kind of call on tensors of the same forms."""
    key = kind, *[None if each is None else _form_of(each) for each in tensors]
    if key not in _passed:
        check()
        if len(_passed) >= _MOST_PASSED:
            _passed.clear()
        _passed.add(key)
