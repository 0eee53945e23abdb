"""`Problem`: a batched GEMM with its epilogue, which is what the planner and backends work on."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeAlias

from fuselt._dtypes import FLOAT16, DType, accumulator, promote, work_type
from fuselt._problem.activations import IDENTITY, Activation
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.sizes import Size, size_product, static, upper
from fuselt._problem.variables import ONE
from fuselt._problem.views import View

# M, N or K; "t", which indexes the results of one row's reduction; or a batch axis, given as a
# negative index into a view's shape.
Axis: TypeAlias = Literal["m", "n", "k", "t"] | int

# The last two axes of the arrays that are fields of a `Problem`.
_FIELD_AXES: dict[str, tuple[Axis, Axis]] = {
    "a": ("m", "k"),
    "b": ("n", "k"),
    "b_parts": ("n", "k"),
    "v": ("t", "n"),
    "indices": ("m", "t"),
}
_AXES: dict[str, tuple[Axis, Axis]] = {**_FIELD_AXES, "reduced": ("m", "t")}


class Problem(NamedTuple):
    """`epilogue(a @ b.T)`, for `a` of shape (..., M, K) and `b` of shape (..., N, K).

    All views have the same batch axes. Under a gated activation, N is twice the width of `out`.
    """

    a: View
    b: View
    dtype: DType  # in which the matrices are multiplied
    epilogue: Epilogue
    b_parts: View | None = None  # `b` as `fuselt.Linear` has split it for _rewrites/bf16x3.py
    k_varies: bool = False  # K, and not M, follows the call's row count, as in a weight's gradient
    # The scales of FP8 blocks of `a` and `b`, as cuBLASLt takes them. Such a problem is never cut.
    block_scales: tuple[View, View] | None = None
    indices: View | None = None  # for a search (`matmul_topk`): receives the best values' columns
    v: View | None = None  # for a chain (`matmul_chain`), whose result is `out @ v.T`
    # True in every piece but the first, when a chain or a search has been cut. A chain then adds to
    # `reduced`. A search then resumes after the last entry that the previous piece found, which is
    # stored just before `reduced`.
    continues: bool = False

    @property
    def m(self) -> Size:
        """The product's rows."""
        return self.a.shape[-2]

    @property
    def n(self) -> Size:
        """The product's columns."""
        return self.b.shape[-2]

    @property
    def k(self) -> Size:
        """The length of each dot product."""
        return self.a.shape[-1]

    @property
    def t(self) -> int:
        """The number of values to which each row is reduced."""
        return 1 if self.v is self.indices is None else static(self.reduced.shape[-1])

    @property
    def max_mnk(self) -> tuple[int, int, int]:
        """The most that M, N and K can be."""
        return upper(self.m), upper(self.n), upper(self.k)

    @property
    def max_rows(self) -> int:
        """The most rows that there can be, in all the matrices together."""
        return upper(self.batches) * upper(self.m)

    @property
    def out(self) -> View:
        """The result."""
        return self.epilogue.out

    @property
    def reduced(self) -> View:
        """The result of a problem that has a reduction."""
        reduced = self.epilogue.array("reduced")
        assert reduced is not None
        return reduced

    @property
    def activation(self) -> Activation:
        """The epilogue's activation."""
        return self.epilogue.activation

    @property
    def batch_shape(self) -> tuple[Size, ...]:
        """The axes before the matrices."""
        return self.a.shape[:-2]

    @property
    def batches(self) -> Size:
        """The number of products."""
        return size_product(self.batch_shape)

    @property
    def product_shape(self) -> tuple[Size, ...]:
        """The shape of what goes into the activation."""
        return (*self.batch_shape, self.m, self.n)

    @property
    def accumulator(self) -> DType:
        """The type in which the products are accumulated."""
        return accumulator(self.dtype)

    @property
    def may_round_z(self) -> bool:
        """Whether the pre-activation `z` may be rounded to the result's type."""
        activation, result = self.activation, self.out.dtype
        if work_type(self.accumulator, result) == result:
            return True
        # A sum can overflow float16 although what follows would bring it back into range.
        may_shrink = activation.shrinks_sums or "residual" in self.epilogue
        return not (activation.needs_exact_sums or (result == FLOAT16 and may_shrink))

    def views(self) -> Iterator[tuple[str, View]]:
        """Yield every array, by name."""
        yield from ((name, view) for name in _FIELD_AXES if (view := getattr(self, name)))
        yield from self.epilogue.arrays()

    def with_views(self, **changes: View | None) -> "Problem":
        """Replace arrays, by name."""
        matrices = {name: changes.pop(name) for name in _FIELD_AXES if name in changes}
        return self._replace(**matrices, epilogue=self.epilogue.with_operands(**changes))  # type: ignore[arg-type]

    def mapped(self, change: Callable[[View], View]) -> "Problem":
        """Change every array."""
        return self.with_views(**{name: change(view) for name, view in self.views()})

    def at_largest(self) -> "Problem":
        """Return the same problem with each dynamic size fixed at its largest."""
        return self.mapped(View.at_largest)

    def transposed(self) -> "Problem":
        """Return the product whose result is the transpose of this one's."""
        return self.mapped(View.transposed)._replace(a=self.b, b=self.a)

    def with_epilogue(self, epilogue: Epilogue) -> "Problem":
        """Return the same product with another epilogue."""
        return self._replace(epilogue=epilogue)

    def unreduced(self, epilogue: Epilogue) -> "Problem":
        """Return the same product with an epilogue that has no reduction."""
        return Problem(self.a, self.b, self.dtype, epilogue)

    def second_product(self, values: View) -> "Problem":
        """Return the product of a chain's `values` with `v`."""
        assert self.v is not None
        earlier = {"c": self.reduced, "beta": ONE} if self.continues else {}
        epilogue = Epilogue.of(IDENTITY, out=self.reduced, **earlier)  # type: ignore[arg-type]
        return Problem(values, self.v, promote(values.dtype, self.v.dtype), epilogue)

    def piece(self, axis: Axis, start: int, stop: int) -> "Problem":
        """Keep `start:stop` of an axis."""
        if isinstance(axis, int):
            return self.mapped(lambda view: view.sliced(axis, start, stop))
        problem = self._replace(b_parts=None) if axis == "k" else self  # the parts join along K
        changes = {
            name: view.sliced(position, start, stop)
            for name, view in problem.views()
            for position in (-2, -1)
            if axis_of(name, position) == axis
        }
        return problem.with_views(**changes)

    def size_of(self, axis: Axis) -> Size:
        """Return the size of an axis."""
        size: Size = self.a.shape[axis] if isinstance(axis, int) else getattr(self, axis)
        return size


def axis_of(name: str, position: int) -> Axis:
    """Return the problem's axis that is at `position`, counted from the end, in a named view."""
    return position if position < -2 else _AXES.get(name, ("m", "n"))[position]
