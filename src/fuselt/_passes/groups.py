"""The partial results through which a GEMM kernel and a merging kernel share a row reduction."""

from collections.abc import Mapping
from typing import NamedTuple

from fuselt._jit.arguments import Arguments, Matrix
from fuselt._jit.kernel import Constant
from fuselt._problem.views import View


class Partials(NamedTuple):
    """The kernel argument `partials`: some values for each group of `width` columns of a row."""

    values: Matrix
    extras: Matrix  # beside each value, its index or a second number
    width: int

    @classmethod
    def of(cls, values: View, extras: View, width: int) -> "Partials":
        """Build the argument from the arrays."""
        return cls(Matrix.of(values), Matrix.of(extras), width)


class Groups(NamedTuple):
    """What a GEMM kernel needs in order to use a reducer; see reducer.cuh."""

    width: int
    source: str  # defines `Reducer`
    constants: Mapping[str, Constant]
    arguments: Arguments
