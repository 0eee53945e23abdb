"""The operations that reduce the last axis of what `matmul` would give, and never store it."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fuselt._dtypes import COMPLEXES, INT64, Array, DType, accumulator, promote
from fuselt._operations import checks, host
from fuselt._operations.base import Arrays, Numbers, Result, Views
from fuselt._operations.matmul import Matmul, product_shape_of
from fuselt._operations.outputs import require_output
from fuselt._plan.builder import Builder
from fuselt._planner.product import plan_product
from fuselt._problem.activations import IDENTITY
from fuselt._problem.epilogue import Reduction, WideReduction
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import lower, static
from fuselt._problem.views import View


@dataclass(frozen=True)
class _Reducing(Matmul):
    """A `Matmul` with no `c`, whose values are reduced along their last axis."""

    have_rows: ClassVar[tuple[str, ...]] = ()

    def _values_type(self, product_type: DType) -> DType:
        return accumulator(product_type)

    def _values(self, arrays: Arrays) -> Result:
        """Validate the product's operands. Return the shape and dtype of the values to reduce."""
        checks.require_numbers(arrays)
        dtype = self._values_type(checks.product_type(arrays, "a", "b", is_bare=False))
        if self.has_complex_scalar and dtype not in COMPLEXES:
            raise TypeError(f"alpha is complex but the product is {dtype}; pass a real number")
        inputs = {n: array for n, array in arrays.items() if n not in ("v", *self.written)}
        shape = Matmul.check(replace(self, out_dtype=None), inputs)["out"].shape
        if not shape:
            raise ValueError(
                "a and b are vectors, so their product has no axis to reduce; use fuselt.matmul"
            )
        return Result(shape, dtype)

    def _require_real(self, arrays: Arrays) -> None:
        for name, array in arrays.items():
            if array.dtype in COMPLEXES:
                raise TypeError(f"{name} has dtype {array.dtype}; {self.name} takes real arrays")

    def _unstored(self, views: Views, reduction: Reduction | WideReduction) -> Problem:
        """Return the product whose rows are to be reduced, without the reduction's own arrays."""
        shape, dtype = self._values(views)
        problem = self._problem({**views, "out": View("out", dtype, shape, (0,) * len(shape))})
        problem = problem.with_epilogue(replace(problem.epilogue, reduction=reduction))
        return problem.transposed() if views["b"].ndim == 1 else problem

    def _as_rows(self, views: Views, result: View) -> View:
        """Give a result the axis of rows that the problem has, if `a` or `b` is a vector."""
        return result.with_new_axis(-2) if 1 in (views["a"].ndim, views["b"].ndim) else result

    def _stored(self, arrays: Arrays, scalars: Numbers) -> Array:
        shape, dtype = self._values(arrays)
        values = np.empty([*map(static, shape)], dtype)
        Matmul.compute(self, {**arrays, "out": values}, scalars)
        return values


@dataclass(frozen=True)
class MatmulReduce(_Reducing):
    """One value for each row, so `out` lacks the last axis."""

    reduction: Reduction = "sum"

    name = "matmul_reduce"

    def _result_type(self, arrays: Arrays, compute_type: DType) -> DType:
        if compute_type in COMPLEXES and self.reduction != "sum":
            raise TypeError(
                f"reduction={self.reduction!r} is not defined for a {compute_type} product; "
                "pass real operands"
            )
        default = INT64 if self.reduction.startswith("arg") else compute_type
        if "out" not in arrays or arrays["out"].dtype == default:
            return default
        if default == INT64 or default in COMPLEXES:
            raise TypeError(f"out has dtype {arrays['out'].dtype}; pass one of {default}")
        dtype: DType = arrays["out"].dtype
        checks.require_real("out", dtype)
        return dtype

    def check(self, arrays: Arrays) -> dict[str, Result]:
        shape, compute_type = self._values(arrays)
        if shape[-1] == 0 and self.reduction not in ("sum", "logsumexp"):
            raise ValueError(
                f"the product has shape {shape}, and an empty axis has no {self.reduction}; "
                "pass at least one column"
            )
        result = Result(shape[:-1], self._result_type(arrays, compute_type))
        require_output(arrays, "out", result.shape)
        return {"out": result}

    def plan(self, builder: Builder, views: Views) -> None:
        problem = self._unstored(views, self.reduction)
        reduced = self._as_rows(views, views["out"].with_new_axis(-1))
        plan_product(builder, problem.with_views(reduced=reduced.broadcast(problem.out.shape)))

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        arrays["out"][...] = host.reduce(self._stored(arrays, scalars), self.reduction)


@dataclass(frozen=True)
class MatmulTopk(_Reducing):
    """The best `k` values of each row, and their columns."""

    k: int = 1
    largest: bool = True

    name = "matmul_topk"
    operands = ("a", "b", "bias", "indices", "out")
    written = ("out", "indices")
    in_place: ClassVar = {}

    def check(self, arrays: Arrays) -> dict[str, Result]:
        self._require_real(arrays)
        (*rows, n), dtype = self._values(arrays)
        # A plan serves a range of N, so N must be a constant if that range includes a smaller one.
        if not 0 <= self.k <= (lower(n) if self.k <= lower(n) else static(n)):
            raise ValueError(f"k={self.k}, but the product has {n} columns; pass a k from 0 to {n}")
        return {"out": Result((*rows, self.k), dtype), "indices": Result((*rows, self.k), INT64)}

    def plan(self, builder: Builder, views: Views) -> None:
        problem = self._unstored(views, "largest" if self.largest else "smallest")
        values, indices = (self._as_rows(views, views[name]) for name in self.written)
        plan_product(builder, problem.with_views(reduced=values, indices=indices))

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        values = self._stored(arrays, scalars)
        arrays["indices"][...] = indices = host.ranking(values, self.largest)[..., : self.k]
        arrays["out"][...] = np.take_along_axis(values, indices, axis=-1)


@dataclass(frozen=True)
class MatmulChain(_Reducing):
    """The product of the values with `v`, under the shape and type rules of a second `matmul`."""

    name = "matmul_chain"
    operands = ("a", "b", "bias", "v", "out")
    required = ("a", "b", "v")
    in_place: ClassVar = {}

    def _values_type(self, product_type: DType) -> DType:
        return product_type

    def check(self, arrays: Arrays) -> dict[str, Result]:
        self._require_real(arrays)
        (shape, dtype), v = self._values(arrays), arrays["v"]
        if self.out_dtype is not None:
            checks.require_real("out_dtype", self.out_dtype)
        result = Result(
            product_shape_of(shape, v.shape, ("the first product", "v")),
            checks.result_type(arrays, self.out_dtype, promote(dtype, v.dtype), IDENTITY),
        )
        require_output(arrays, "out", result.shape)
        return {"out": result}

    def plan(self, builder: Builder, views: Views) -> None:
        problem, v, out = self._unstored(views, "chain"), views["v"], views["out"]
        if v.ndim == 1:
            v, out = v.with_new_axis(-1), out.with_new_axis(-1)
        if 1 in (views["a"].ndim, views["b"].ndim) and problem.batch_shape:
            v = v.with_new_axis(-3)  # the second product takes the last batch axis for its rows
        reduced = self._as_rows(views, out)
        problem = problem.with_views(reduced=reduced, v=v.transposed())
        batch = reduced.shape[:-2]
        plan_product(builder, problem.mapped(lambda x: x.broadcast((*batch, *x.shape[-2:]))))

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        values, v = self._stored(arrays, scalars), arrays["v"]
        arrays["out"][...] = host.multiply(values, v, promote(values.dtype, v.dtype))
