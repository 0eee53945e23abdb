"""The forms in which a `fuselt.Linear` keeps its parameters."""

from dataclasses import dataclass

from fuselt._dtypes import BFLOAT16
from fuselt._operations.base import Arrays, Operation, Result, Scalars, Views
from fuselt._planning import bf16x3
from fuselt._planning.builder import Builder
from fuselt._planning.passes import copy
from fuselt._planning.sizes import round_up
from fuselt._planning.views import VECTOR_BYTES, View

_QUANTUM = VECTOR_BYTES  # elements, so that it is enough for the 8-bit types too


def with_margin(view: View) -> View:
    """Declare the zeros that `Pad` put after a vector or matrix."""
    spare = [round_up(size, _QUANTUM) - size for size in (0, 0, *view.shape)]
    return view._replace(margin=(spare[-2], spare[-1]))


@dataclass(frozen=True)
class Pad(Operation):
    """Copy an array of up to two axes into the corner of a larger one, filled with zeros."""

    name = "Linear"
    operands = ("array", "padded")
    required = ("array",)
    written = ("padded",)

    def check(self, arrays: Arrays) -> dict[str, Result]:
        array = arrays["array"]
        return {"padded": Result(tuple(round_up(n, _QUANTUM) for n in array.shape), array.dtype)}

    def plan(self, builder: Builder, views: Views) -> None:
        copy(builder, views["array"], views["padded"], "a parameter, padded")

    def compute(self, arrays: Arrays, scalars: Scalars) -> None:
        array, padded = arrays["array"], arrays["padded"]
        padded[...] = 0
        padded[tuple(map(slice, array.shape))] = array


@dataclass(frozen=True)
class Split(Operation):
    """Write a float32 weight on the GPU as its bfloat16 parts, with rows of zeros as `Pad` adds."""

    name = "Linear"
    operands = ("weight", "parts")
    required = ("weight",)
    written = ("parts",)

    def check(self, arrays: Arrays) -> dict[str, Result]:
        rows, depth = arrays["weight"].shape
        shape = (round_up(rows, _QUANTUM), 3 * round_up(depth, bf16x3.QUANTUM))
        return {"parts": Result(shape, BFLOAT16)}

    def plan(self, builder: Builder, views: Views) -> None:
        bf16x3.split_into(builder, views["weight"], views["parts"], is_weight=True)

    def compute(self, arrays: Arrays, scalars: Scalars) -> None:
        raise AssertionError("the host backend has no bf16x3")
