"""Remembering which weights are differentiated twice, as in a physics-informed loss.

A forward pass cannot know what will be done with its result. If a fused pass is differentiated
twice, it has to be run again in plain PyTorch, so the step is slower than PyTorch's own. Once that
has happened to a weight twice in quick succession, its next calls start in plain PyTorch. A fused
call then finds out whether that is still worthwhile.

The state is one counter among the attributes of the weight, which falls with each training call.
While it is positive, calls start in plain PyTorch. From 0 down to -_SUCCESSION they are fused, and
a second derivative raises it to _PLAIN_CALLS. Below that it is removed. A second derivative of a
weight that has no counter starts one at 0.
"""

from typing import Any

import torch
from torch import Tensor

from fuselt._settings import current_settings
from fuselt.torch._checkpoints import hooks_are_installed

_COUNTER = "_fuselt_plain_calls"
_PLAIN_CALLS = 256  # so that the fused calls in between take under 1% of the time
_SUCCESSION = 8  # calls


def is_expected(weight: Tensor) -> bool:
    """Return True if a training call with this weight should start in plain PyTorch."""
    return (
        vars(weight).get(_COUNTER, 0) > 0
        # A checkpoint must recompute by the route of its forward pass.
        and not hooks_are_installed()
        # The two routes round differently, and these ask for the same bits from every call.
        and not current_settings().options.batch_invariant
        and not torch.are_deterministic_algorithms_enabled()
    )


def count_call(weight: Tensor) -> dict[str, Any]:
    """Count a training call. Return the weight's attributes, for `record`."""
    attributes = vars(weight)
    if _COUNTER in attributes:
        attributes[_COUNTER] -= 1
        if attributes[_COUNTER] < -_SUCCESSION:
            attributes.pop(_COUNTER, None)
    return attributes


def record(attributes: dict[str, Any]) -> None:
    """Record that a fused call's gradients were made differentiable."""
    attributes[_COUNTER] = _PLAIN_CALLS if _COUNTER in attributes else 0
