"""A call that has no plan yet, once it has been checked and its arrays left behind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fuselt._operations.base import Arrays, Operation, Result, Views
from fuselt._options import Options
from fuselt._problem.sizes import ROWS, Size, StaticSizeNeededError, variables_in
from fuselt._problem.views import View, dense_strides
from fuselt._runtime.device import Device

# The launch variables of the sizes that the dispatcher leaves dynamic.
SIZE_NAMES = (ROWS, *(f"size{number}" for number in range(1, 8)))


class OperandLayout(NamedTuple):
    """What the plan's key says of one operand, which is all that the plan may depend on."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    alignment: int
    overlaps_output: bool
    aliases_output: bool  # it has an output's very elements


@dataclass(frozen=True)
class CheckedCall:
    """All that planning a call starts from."""

    operation: Operation
    options: Options
    device: Device
    views: dict[str, View]
    new_results: dict[str, Result]  # the outputs that the caller did not pass
    overlapping: frozenset[str]  # the inputs that may share memory with an output
    in_place: dict[str, str]  # of those, the ones that may stay as they are, with their outputs

    @classmethod
    def of(
        cls,
        operation: Operation,
        options: Options,
        device: Device,
        arrays: Arrays,
        layouts: Mapping[str, OperandLayout],
    ) -> "CheckedCall":
        """Check a call, or raise `StaticSizeNeededError` if its `layouts` are too vague."""
        operation.check(arrays)
        views = {name: View(name, arrays[name].dtype, *each[:3]) for name, each in layouts.items()}
        results = _new_results(operation, options, views)
        for name, (shape, dtype) in results.items():
            view = View(name, dtype, shape, dense_strides(shape, dtype.itemsize))
            views[name] = view.broadcast(shape)  # as in a key, an axis of size 1 has no stride
        overlapping = frozenset(name for name, each in layouts.items() if each.overlaps_output)
        in_place = {
            name: output
            for name, output in operation.in_place.items()
            if name in layouts and layouts[name].aliases_output
        }
        return cls(operation, options, device, views, results, overlapping, in_place)


def _new_results(operation: Operation, options: Options, views: Views) -> dict[str, Result]:
    """Return the outputs that the caller did not pass, in terms of the views' sizes."""
    others = variables_in(size for view in views.values() for size in view.shape) - {ROWS}
    if others and options.batch_invariant:  # which of them stay dynamic may depend on the rows
        raise StaticSizeNeededError(*others)
    try:
        return {name: r for name, r in operation.check(views).items() if name not in views}
    except ValueError:  # the real sizes have passed, so they are related by more than equality
        raise StaticSizeNeededError(*others) from None
