"""Addresses and scalars, which a plan knows by name and each launch supplies.

A launch's variables are the address of each operand, of the scratch and of the workspace, each
dynamic size, and each scalar.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fuselt._problem.sizes import Dynamic

SCRATCH, WORKSPACE = "scratch", "workspace"


@dataclass(frozen=True, slots=True)
class Address:
    """A byte of a named buffer, at the sum of `offset` and the `dynamic_offsets`."""

    buffer: str | None  # None for the null pointer
    offset: int = 0
    dynamic_offsets: tuple[Dynamic, ...] = ()


@dataclass(frozen=True, slots=True)
class Double:
    """A float64 launch variable."""

    name: str


class Scalar(NamedTuple):
    """A real or complex factor, whose parts are constants or variables."""

    real: float | Double
    imag: float | Double = 0.0


NULL = Address(None)
ZERO, ONE = Scalar(0.0), Scalar(1.0)
