"""An array as the planner sees it: a layout in a buffer whose address comes later."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fuselt._dtypes import UINT8, DType
from fuselt._planning.sizes import Word, fixed, word

VECTOR_BYTES = 16  # the widest access; no kernel asks for more alignment than this


def alignment_of(*offsets: int) -> int:
    """Return the largest power of two, up to `VECTOR_BYTES`, that divides them all."""
    return math.gcd(VECTOR_BYTES, *offsets)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the strides of a C-contiguous array."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """Return the one stride that walks these axes in C order, if there is one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    for (_, outer), (size, inner) in pairwise(axes):
        if outer != size * inner:
            return None
    return axes[-1][1] if axes else 0


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    changed = list(values)
    changed[axis] = value
    return tuple(changed)


class View(NamedTuple):
    """Strides and offsets are in bytes.

    `margin` counts the rows and columns past the last two axes that also belong to the array. In
    an input they hold zeros, so it can be padded without a copy.
    """

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    base_alignment: int = VECTOR_BYTES
    offset: int = 0
    margin: tuple[int, int] = (0, 0)

    @property
    def address(self) -> Word:
        """The first element's address."""
        return Word(self.offset, 0, self.slot)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the elements, counting repeated ones once."""
        return self.without_repeats().size * self.dtype.itemsize

    @property
    def reaches(self) -> tuple[int, ...]:
        """For each axis, the bytes from its first element to its last."""
        return tuple((n - 1) * abs(step) for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_column_major(self) -> bool:
        """Whether memory runs down the columns, not along the rows."""
        return 1 not in self.shape[-2:] and 0 < abs(self.strides[-2]) < abs(self.strides[-1])

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether the last axis has no gaps."""
        return self.strides[-1] == self.dtype.itemsize or self.shape[-1] == 1

    def alignment(self, axes: slice = slice(-1)) -> int:
        """Return the alignment of every start along `axes`: by default, that of every row."""
        pairs = zip(self.shape[axes], self.strides[axes], strict=True)
        return alignment_of(self.base_alignment, self.offset, *(s for n, s in pairs if n != 1))

    def bounds(self) -> tuple[Word, Word]:
        """Return the address of the lowest byte, and the one past the highest."""
        constants, per_row = [self.offset, self.offset + self.dtype.itemsize], [0, 0]
        for size, stride in zip(self.shape, self.strides, strict=True):
            if word(size).per_row:
                per_row[stride > 0] += stride
                constants[stride > 0] -= stride
            else:
                constants[stride > 0] += (size - 1) * stride
        return Word(constants[0], per_row[0], self.slot), Word(constants[1], per_row[1], self.slot)

    def relaid(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        """Return the same start with other axes."""
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def transposed(self) -> "View":
        """Swap the last two axes."""
        return self._replace(
            shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]),
            strides=(*self.strides[:-2], self.strides[-1], self.strides[-2]),
            margin=(self.margin[1], self.margin[0]),
        )

    def sliced(self, axis: int, start: int, stop: int) -> "View":
        """Keep `start:stop` of an axis, counted from the end."""
        rows, columns = self.margin
        is_cut = stop < fixed(self.shape[axis])
        return self._replace(
            shape=_with(self.shape, axis, stop - start),
            offset=self.offset + start * self.strides[axis],
            margin=(0 if is_cut and axis == -2 else rows, 0 if is_cut and axis == -1 else columns),
        )

    def resized(self, rows: int, columns: int) -> "View | None":
        """Move the matrix's edges, or return None if that would pass the margin."""
        spare = (self.shape[-2] + self.margin[0] - rows, self.shape[-1] + self.margin[1] - columns)
        if min(spare) < 0:
            return None
        return self._replace(shape=(*self.shape[:-2], rows, columns), margin=spare)

    def with_new_axis(self, axis: int) -> "View":
        """Insert an axis of size 1, which becomes `axis`, counted from the end."""
        at = len(self.shape) + 1 + axis
        shape, strides = self.shape, self.strides
        return self.relaid((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))

    def broadcast(self, shape: Sequence[int]) -> "View":
        """Repeat the elements to fill `shape`."""
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return self.relaid(shape, (*[0] * (len(shape) - len(self.shape)), *own))

    def without_repeats(self, keep: int = 0) -> "View":
        """Undo broadcasting, on all but the last `keep` axes."""
        stop = len(self.shape) - keep
        pairs = zip(self.shape[:stop], self.strides, strict=False)
        sizes = (1 if stride == 0 and size > 1 else size for size, stride in pairs)
        return self._replace(shape=(*sizes, *self.shape[stop:]))

    def as_matrix(self) -> "View | None":
        """Fold all axes but the last into rows, or return None if the strides forbid it."""
        if len(self.shape) == 2:
            return self
        stride = merged_stride(self.shape[:-1], self.strides[:-1])
        if stride is None:
            return None
        rows = math.prod(map(fixed, self.shape[:-1]))
        return self.relaid((rows, self.shape[-1]), (stride, self.strides[-1]))

    def as_bytes(self) -> "View":
        """Add a last axis that runs through each element's bytes."""
        shape = (*self.shape, self.dtype.itemsize)
        return self._replace(dtype=UINT8, shape=shape, strides=(*self.strides, 1), margin=(0, 0))
