"""Row-count buckets, and the numbers that a plan leaves open until it runs."""

import struct
from enum import IntEnum
from typing import NamedTuple

EXACT_ROWS = 8  # up to here every row count is its own bucket
BUCKETS_PER_OCTAVE = 8
MAX_OPERANDS = 8


def ceil_div(count: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    """Return the next multiple; `count` itself, and so still a `Rows`, if `multiple` is 1."""
    return count if multiple == 1 else ceil_div(count, multiple) * multiple


def bucket_width(rows: int) -> int:
    """Return how many row counts share the bucket of `rows`."""
    if rows <= EXACT_ROWS:
        return 1
    return max(EXACT_ROWS, (1 << (rows - 1).bit_length() - 1) // BUCKETS_PER_OCTAVE)


def bucket_top(rows: int) -> int:
    """Return the largest row count of the bucket of `rows`."""
    return round_up(int(rows), bucket_width(rows))


class Rows(int):
    """A row count that is bound at each launch. As a number it is its bucket's largest.

    Arithmetic gives plain integers, which is right for costs, grids and scratch sizes. Whatever
    reaches a kernel or the library as an extent must be the `Rows` itself.
    """

    first, period = 0, 1  # it counts every `period`-th row, from row `first`

    def at(self, rows: int) -> int:
        """Return its value in a call with this many rows."""
        return ceil_div(rows - self.first, self.period)


def share_of(rows: int, first: int, period: int) -> int:
    """Return how many of `rows` are at `first`, `first + period` and so on."""
    count = ceil_div(rows - first, period)
    if not isinstance(rows, Rows):
        return count
    share = Rows(count)
    share.first, share.period = first, period
    return share


class ExactRowsNeeded(Exception):  # noqa: N818 (a request, not a failure)
    """The plan's structure depends on the row count, so one plan cannot serve its bucket."""


def fixed(size: int) -> int:
    """Return `size`, on which the plan's structure is about to depend."""
    if isinstance(size, Rows):
        raise ExactRowsNeeded
    return size


class Slot(IntEnum):
    """The values that each launch supplies. Operand `i` is slot `i`, below all of these."""

    ZERO = MAX_OPERANDS
    SCRATCH = ZERO + 1
    WORKSPACE = ZERO + 2
    ALPHA = ZERO + 3
    ALPHA_IMAG = ZERO + 4
    BETA = ZERO + 5
    BETA_IMAG = ZERO + 6
    SLOPE = ZERO + 7


class Word(NamedTuple):
    """Eight bytes of a launch's arguments: `constant + per_row * rows + slots[slot]`."""

    constant: int = 0
    per_row: int = 0
    slot: int = Slot.ZERO


def word(size: int) -> Word:
    """Return the word for a size or stride."""
    if isinstance(size, Rows) and size.period == 1:
        return Word(per_row=1)
    return Word(fixed(size))


class Scalar(NamedTuple):
    """A complex number, as the bits of two doubles."""

    real: Word
    imag: Word


NULL = Word()
ZERO = Scalar(NULL, NULL)
ONE = Scalar(Word(*struct.unpack("q", struct.pack("d", 1.0))), NULL)
ALPHA = Scalar(Word(slot=Slot.ALPHA), Word(slot=Slot.ALPHA_IMAG))
BETA = Scalar(Word(slot=Slot.BETA), Word(slot=Slot.BETA_IMAG))
SLOPE = Word(slot=Slot.SLOPE)
