"""What the dispatcher needs to know of an operation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, TypeAlias

from fuselt._dtypes import Array, DType
from fuselt._planning.builder import Builder
from fuselt._planning.views import View

Arrays: TypeAlias = Mapping[str, Array]  # the operands that are present, by name
Views: TypeAlias = Mapping[str, View]


class Scalars(NamedTuple):
    """The numbers of a call, which are not part of a plan."""

    alpha: complex
    beta: complex
    slope: float


class Result(NamedTuple):
    """An array that a call fills."""

    shape: tuple[int, ...]
    dtype: DType


class Operation(ABC):
    """One kind of call, with those of its arguments that are not arrays or `Scalars`."""

    name: ClassVar[str]
    operands: ClassVar[tuple[str, ...]]
    required: ClassVar[tuple[str, ...]]
    written: ClassVar[tuple[str, ...]]
    # Operands whose leading axes are the rows, if they agree with those of the first operand.
    by_rows: ClassVar[tuple[str, ...]] = ()
    # Of those, the ones that may have fewer than two axes and then apply to every row.
    broadcast: ClassVar[tuple[str, ...]] = ()
    # The operand that must be a matrix for leading axes to be rows.
    matrix: ClassVar[str | None] = None
    # Inputs that may be the very elements of an output.
    in_place: ClassVar[tuple[str, ...]] = ()

    @property
    def updates_outputs(self) -> bool:
        """Whether what the caller's outputs hold is an input too."""
        return False

    @abstractmethod
    def check(self, arrays: Arrays) -> dict[str, Result]:
        """Raise for bad operands; else return every array that the call fills, given or not."""

    @abstractmethod
    def plan(self, builder: Builder, views: Views) -> None:
        """Add the steps that fill the results on a GPU."""

    @abstractmethod
    def compute(self, arrays: Arrays, scalars: Scalars) -> None:
        """Fill the results on the host."""
