"""Descriptions of quantised matrices, and of a layer with a quantised weight.

A *code* is a stored int4, int8 or FP8 value. A *block* is a rectangle of codes that share a scale.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from fuselt._dtypes import E4M3, FLOAT8S, INT4, INT8, DType
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.sizes import Size, ceil_div, static, times, upper
from fuselt._problem.views import View

Block: TypeAlias = tuple[int, int]  # the height and width of a block

DEFAULT_ZERO_POINT = 8
# cuBLASLt needs each row of block scales to be padded to exactly the next multiple of this many
# elements. It also needs M to be a multiple of this.
SCALE_MULTIPLE = 4
# The suffixes that name the four arrays of a `Coded`, as in "weight" and "weight_scale".
SUFFIXES = ("", "_scale", "_zero_point", "_order")


class Scheme(NamedTuple):
    """A quantised format and its block shape. With no block, scales are per row or per tensor."""

    format: DType
    block: Block | None = None

    @property
    def codes_per_byte(self) -> int:
        """The number of codes in one byte: 2 for int4, and otherwise 1."""
        return 2 if self.format == INT4 else 1

    @property
    def scales_sums(self) -> bool:
        """Whether a GEMM can multiply the codes directly, and then scale its accumulators."""
        return self.block is None and self.format != INT4

    @property
    def of_input(self) -> "Scheme":
        """The scheme to which `x` is quantised on the fly, when the weight has this scheme."""
        return Scheme(E4M3 if self.format in FLOAT8S else INT8, self.block and (1, self.block[1]))

    def logical_shape(self, stored: tuple[Size, ...]) -> tuple[Size, ...]:
        """Return the shape of the dequantised array, given the shape of the stored bytes."""
        return (*stored[:-1], *(times(size, self.codes_per_byte) for size in stored[-1:]))

    def grid(self, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        """Return the shape of the array of block scales, given the dequantised array's shape."""
        assert self.block is not None
        pairs = zip(shape[:-3:-1], self.block[::-1], strict=False)
        counts = [size if side == 1 else ceil_div(static(size), side) for size, side in pairs]
        return (*shape[:-2], *counts[::-1])


class Coded(NamedTuple):
    """A quantised matrix, or a batch of them, whose values are `(data - zero_point) * scale`.

    `scale` and `zero_point` have one element for each block. If the scheme has no block, they have
    shape (..., rows, 1), and a per-tensor value is broadcast to that shape.
    """

    scheme: Scheme
    data: View  # the codes; the size of the last axis is in bytes
    scale: View
    zero_point: View | None = None
    # Column j of `data` holds the codes for column `order[j]` of the dequantised matrix.
    order: View | None = None

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        data: View,
        scale: View,
        zero_point: View | None = None,
        order: View | None = None,
    ) -> "Coded":
        """Make a `Coded` from arrays that may have fewer than two axes."""
        data = data.at_least_2d()._replace(dtype=scheme.format)

        def by_blocks(view: View) -> View:
            return view.at_least_2d() if scheme.block else view.broadcast((*data.shape[:-1], 1))

        return cls(scheme, data, by_blocks(scale), zero_point and by_blocks(zero_point), order)

    @property
    def shape(self) -> tuple[Size, ...]:
        """The shape of the dequantised array."""
        return self.scheme.logical_shape(self.data.shape)


class QuantizedProblem(NamedTuple):
    """`epilogue(x @ weight.T)`, for `x` of shape (..., M, K) and a weight of shape (N, K)."""

    x: View | Coded
    weight: Coded
    dtype: DType  # the dtype of `x` before quantisation
    epilogue: Epilogue
    x_scheme: Scheme | None = None  # if set, a floating-point `x` is quantised to it on the fly

    def views(self) -> Iterator[tuple[str, View]]:
        """Yield each array with its name, which starts with "a" for `x` and "b" for the weight."""
        for name, matrix in (("a", self.x), ("b", self.weight)):
            arrays = matrix[1:] if isinstance(matrix, Coded) else (matrix,)
            pairs = zip(SUFFIXES, arrays, strict=False)
            yield from ((name + suffix, view) for suffix, view in pairs if view is not None)
        yield from self.epilogue.arrays()

    def with_views(self, **changes: View) -> "QuantizedProblem":
        """Replace arrays, by the names that `views` gives them."""

        def changed(name: str, matrix: Coded) -> Coded:
            pairs = zip(SUFFIXES, matrix[1:], strict=True)
            arrays: Any = (changes.pop(name + suffix, view) for suffix, view in pairs)
            return Coded(matrix.scheme, *arrays)

        x = changed("a", self.x) if isinstance(self.x, Coded) else changes.pop("a", self.x)
        weight = changed("b", self.weight)
        return self._replace(x=x, weight=weight, epilogue=self.epilogue.with_operands(**changes))

    def at_largest(self) -> "QuantizedProblem":
        """Return the same problem with each dynamic size fixed at its largest."""
        return self.with_views(**{name: view.at_largest() for name, view in self.views()})

    @property
    def max_mnk(self) -> tuple[int, int, int]:
        """Upper bounds on M, N and K. M counts the rows of all the matrices in `x`."""
        n, k = map(upper, self.weight.shape)
        return math.prod(self.x_data.max_shape[:-1]), n, k

    @property
    def x_data(self) -> View:
        """The array that holds `x`: its codes if it is quantised, and otherwise its values."""
        return self.x.data if isinstance(self.x, Coded) else self.x

    @property
    def multiplied_x(self) -> Scheme | None:
        """The scheme of `x` as the GEMM multiplies it, or None if `x` stays in floating point."""
        return self.x.scheme if isinstance(self.x, Coded) else self.x_scheme
