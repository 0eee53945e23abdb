"""Sizes, which may be bound only at launch, and the buckets of sizes that share one plan."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

LARGEST_UNBUCKETED = 8  # up to here every size is a bucket by itself
BUCKETS_PER_OCTAVE = 8
LARGEST_EXACT_BATCH = 16  # so few matrices are likely heads, whose number decides the best tile
# A side that is a multiple of ROUND, up to LARGEST_ROUND, is likely a layer's, and is kept exact.
ROUND, LARGEST_ROUND = 64, 16384
ROWS = "rows"  # the launch variable of the count that a call's leading axes are folded into
_VECTOR = 8  # half-precision elements in 16 bytes


def ceil_div(count: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    """Return the next multiple."""
    return ceil_div(count, multiple) * multiple


def floor_power(count: int) -> int:
    """Return the largest power of two that is no larger, or else 1."""
    return 1 << max(1, count).bit_length() - 1


def ceil_power(count: int) -> int:
    """Return the smallest power of two that is no smaller."""
    return 1 << (count - 1).bit_length()


def bucket_width(size: int) -> int:
    """Return how many sizes share the bucket of `size`."""
    if size <= LARGEST_UNBUCKETED:
        return 1
    return max(LARGEST_UNBUCKETED, floor_power(size - 1) // BUCKETS_PER_OCTAVE)


def bucket_top(size: int) -> int:
    """Return the largest size in the bucket of `size`."""
    return round_up(size, bucket_width(size))


def side_divisor(size: int) -> int:
    """Return the class of a matrix's side, which says how its rows are aligned."""
    return ROUND if size % ROUND == 0 else math.gcd(size, _VECTOR)


def side_top(size: int, most: int | None = None) -> int:
    """Return the largest side, up to `most`, that is planned along with `size`."""
    divisor, top = side_divisor(size), bucket_top(size)
    if divisor == ROUND and size <= LARGEST_ROUND:
        return size
    top = min(top, most or top) // divisor * divisor
    return top - divisor if divisor < _VECTOR and top // divisor % 2 == 0 else top


@dataclass(frozen=True, slots=True)
class Dynamic:
    """A size or stride that each launch supplies. As a size, it is always more than 1.

    Its value is `factor * ceil((p - first) / period)`, where `p` is the product of the launch
    variables in `names`. It is not a number, and has no arithmetic or order, so it cannot pass for
    a constant by accident. Use `upper` for costs, grids and scratch, `times` and `padded` to derive
    others from it, and `static` where only a constant will do.
    """

    names: tuple[str, ...]
    upper: int  # the value that is furthest from 0
    divisor: int = 1  # of every value
    factor: int = 1
    first: int = 0
    period: int = 1

    def __str__(self) -> str:
        return str(self.upper)


Size: TypeAlias = int | Dynamic


class StaticSizeNeededError(Exception):
    """The plan depends on the exact values of these variables, so it cannot serve their buckets."""

    def __init__(self, *names: str) -> None:
        super().__init__(*names)
        self.names = frozenset(names)


def upper(size: Size) -> int:
    """Return the most that a size can be."""
    return size.upper if isinstance(size, Dynamic) else size


def lower(size: Size) -> int:
    """Return a number that a size is never under."""
    if not isinstance(size, Dynamic):
        return size
    if len(size.names) == size.period == 1:
        return size.upper - size.factor * bucket_width(size.upper // size.factor)
    return size.upper >> len(size.names)


def divisor(size: Size) -> int:
    """Return the largest number that is known to divide a size."""
    return size.divisor if isinstance(size, Dynamic) else size


def variables_in(sizes: Iterable[Size]) -> set[str]:
    """Return the names of the launch variables that the sizes follow."""
    return {name for size in sizes if isinstance(size, Dynamic) for name in size.names}


def require_static(*sizes: Size) -> None:
    """If any is dynamic, have the caller plan again for their exact values."""
    if names := variables_in(sizes):
        raise StaticSizeNeededError(*names)


def static(size: Size) -> int:
    """Return a size as a constant. If it is dynamic, the caller plans again for its exact value."""
    if isinstance(size, Dynamic):
        raise StaticSizeNeededError(*size.names)
    return size


def resolved(size: Size, variables: Mapping[str, int]) -> int:
    """Return the value of a size in one launch."""
    if isinstance(size, Dynamic):
        product = math.prod(variables[name] for name in size.names)
        return size.factor * ceil_div(product - size.first, size.period)
    return size


def times(first: Size, second: Size) -> Size:
    """Multiply two sizes."""
    if not isinstance(first, Dynamic):
        return times(second, first) if isinstance(second, Dynamic) else first * second
    top, known = first.upper * upper(second), first.divisor * abs(divisor(second))
    if not isinstance(second, Dynamic):
        factor = first.factor * second
        return second and Dynamic(first.names, top, known, factor, first.first, first.period)
    require_static(*(size for size in (first, second) if size.period > 1))
    return Dynamic(
        tuple(sorted(first.names + second.names)), top, known, first.factor * second.factor
    )


def size_product(sizes: Iterable[Size]) -> Size:
    """Multiply sizes."""
    product: Size = 1
    for size in sizes:
        product = times(product, size)
    return product


def in_elements(stride: Size, itemsize: int) -> Size:
    """Convert a stride from bytes."""
    if isinstance(stride, Dynamic) and stride.factor % itemsize == 0:
        scaled = {
            name: getattr(stride, name) // itemsize for name in ("upper", "divisor", "factor")
        }
        return replace(stride, **scaled)
    return static(stride) // itemsize


def _is_plain(size: Dynamic) -> bool:
    return size.factor == size.period == 1


def padded(size: Size, multiple: int) -> Size:
    """Round a size up."""
    if divisor(size) % multiple == 0:
        return size
    if isinstance(size, Dynamic) and _is_plain(size):
        return Dynamic(size.names, round_up(size.upper, multiple), multiple, multiple, 0, multiple)
    return round_up(static(size), multiple)


def may_be_aligned(size: Size, multiple: int) -> bool:
    """Say whether the class of a dynamic size leaves open if it is a multiple."""
    return isinstance(size, Dynamic) and size.divisor % multiple != 0 and size.upper % _VECTOR == 0


def strided_count(size: Size, first: int, period: int) -> Size:
    """Return how many of `size` indices are at `first`, `first + period` and so on."""
    if isinstance(size, Dynamic) and _is_plain(size):
        return Dynamic(size.names, ceil_div(size.upper - first, period), 1, 1, first, period)
    return ceil_div(static(size) - first, period)
