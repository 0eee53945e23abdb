"""The one problem that every product is brought to."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fuselt._activations import IDENTITY, Activation
from fuselt._dtypes import DType, accumulator
from fuselt._planning.sizes import ONE, ZERO, Scalar
from fuselt._planning.views import View

ROWS, COLUMNS, DEPTH = "rows", "columns", "depth"

# The last two axes of each view.
_AXES = {
    "a": (ROWS, DEPTH),
    "b": (COLUMNS, DEPTH),
    "b_parts": (COLUMNS, None),
    **dict.fromkeys(("out", "c", "bias", "residual", "row_scale", "column_scale"), (ROWS, COLUMNS)),
}


class Problem(NamedTuple):
    """`out = activation(alpha * scales * (a @ b.T) + beta * c + bias) + residual`.

    All views have the same batch axes. `c`, `bias` and the scales are broadcast to the product's
    shape, and `residual` to that of `out`. Only `c` and `residual` may share memory with `out`,
    and then they are the same view.
    """

    a: View
    b: View
    out: View
    dtype: DType  # in which the matrices are multiplied
    activation: Activation = IDENTITY
    c: View | None = None
    bias: View | None = None
    residual: View | None = None
    row_scale: View | None = None
    column_scale: View | None = None
    b_parts: View | None = None  # b, already split for bf16x3
    keeps_parts: bool = False  # b is split once and for all, though perhaps not yet
    alpha: Scalar = ONE
    beta: Scalar = ZERO
    alpha_is_zero: bool = False  # BLAS would then skip the product, and with it any NaN
    has_wide_scalars: bool = False  # alpha or beta is outside float16's normal range
    depth_varies: bool = False  # the summed axis is the one that changes from call to call

    @property
    def rows(self) -> int:
        """M."""
        return self.a.shape[-2]

    @property
    def columns(self) -> int:
        """N, which is twice the width of `out` under a gated activation."""
        return self.b.shape[-2]

    @property
    def depth(self) -> int:
        """K."""
        return self.a.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes before the matrices."""
        return self.out.shape[:-2]

    @property
    def batches(self) -> int:
        """The number of products."""
        return math.prod(self.batch_shape)

    @property
    def product_shape(self) -> tuple[int, ...]:
        """The shape of what goes into the activation."""
        return (*self.batch_shape, self.rows, self.columns)

    @property
    def accumulator(self) -> DType:
        """The type of the product's sums."""
        return accumulator(self.dtype)

    @property
    def is_scaled(self) -> bool:
        """Whether the matrices are quantised."""
        return self.column_scale is not None

    def views(self) -> Iterator[tuple[str, View]]:
        """Yield the views that are present, by name."""
        for name in _AXES:
            if (view := getattr(self, name)) is not None:
                yield name, view

    def mapped(self, change: Callable[[View], View]) -> "Problem":
        """Change every view."""
        changes: dict[str, Any] = {name: change(view) for name, view in self.views()}
        return self._replace(**changes)

    def piece(self, axis: str | int, start: int, stop: int) -> "Problem":
        """Keep `start:stop` of `ROWS`, `COLUMNS`, `DEPTH`, or a batch axis counted from the end."""
        if isinstance(axis, int):
            return self.mapped(lambda view: view.sliced(axis, start, stop))
        changes: dict[str, Any] = {
            name: view.sliced(_AXES[name].index(axis) - 2, start, stop)
            for name, view in self.views()
            if axis in _AXES[name]
        }
        if axis == DEPTH:
            changes["b_parts"] = None
        return self._replace(**changes)

    def axis_of(self, name: str, axis: int) -> str | int:
        """Name, for `piece`, an axis of one view, counted from the end."""
        return axis if axis < -2 else _AXES[name][axis] or DEPTH

    def extent(self, axis: str | int) -> int:
        """Return the size of an axis that `piece` takes."""
        size: int = self.out.shape[axis] if isinstance(axis, int) else getattr(self, axis)
        return size

    def bare(self, out: View) -> "Problem":
        """Return the product alone, written to `out`."""
        return Problem(
            self.a,
            self.b,
            out,
            self.dtype,
            b_parts=self.b_parts,
            keeps_parts=self.keeps_parts,
            depth_varies=self.depth_varies,
        )

    def after_sum(self) -> "Problem":
        """Return what is left to do once scales, `c` and the bias are in the product."""
        return self.bare(self.out)._replace(activation=self.activation, residual=self.residual)
