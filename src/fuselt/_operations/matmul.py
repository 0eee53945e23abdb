"""`matmul`, with the shape rules of `numpy.matmul`."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import ClassVar

from fuselt._dtypes import COMPLEXES, DType, promote
from fuselt._operations import checks, host
from fuselt._operations.base import ActivatedOperation, Arrays, Numbers, Result, Views
from fuselt._operations.outputs import require_output
from fuselt._plan.builder import Builder
from fuselt._planner.product import plan_product
from fuselt._problem.activations import IDENTITY
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size
from fuselt._problem.variables import Double, Scalar
from fuselt._problem.views import View

_ALPHA, _BETA = (Scalar(Double(name), Double(f"{name}_imag")) for name in ("alpha", "beta"))


@dataclass(frozen=True)
class Matmul(ActivatedOperation):
    """`activation(alpha * (a @ b) + beta * c + bias)`."""

    out_dtype: DType | None
    alpha_is_one: bool
    alpha_is_zero: bool
    beta_is_zero: bool
    has_complex_scalar: bool
    exceeds_float16: bool = False  # alpha or beta is outside float16's normal range

    name = "matmul"
    operands: ClassVar[tuple[str, ...]] = ("a", "b", "bias", "c", "out")
    required: ClassVar[tuple[str, ...]] = ("a", "b")
    written: ClassVar[tuple[str, ...]] = ("out",)
    scalars = ("alpha", "alpha_imag", "beta", "beta_imag", "slope")
    in_place: ClassVar = {"c": "out"}
    have_rows: ClassVar[tuple[str, ...]] = ("a", "c", "out")
    may_lack_rows = ("c",)
    weight = "b"

    def check(self, arrays: Arrays) -> dict[str, Result]:
        checks.require_numbers(arrays)
        is_bare = self.activation is IDENTITY and self.alpha_is_one
        default = checks.product_type(arrays, "a", "b", is_bare=is_bare)
        result = checks.result_type(arrays, self.out_dtype, default, self.activation)
        if self.has_complex_scalar and result not in COMPLEXES:
            raise TypeError(
                f"alpha or beta is complex but the result is {result}; pass real numbers, "
                "or make out or out_dtype complex"
            )
        shape = self._result_shape(arrays)
        require_output(arrays, "out", shape)
        return {"out": Result(shape, result)}

    def _result_shape(self, arrays: Arrays) -> tuple[Size, ...]:
        product_shape = product_shape_of(arrays["a"].shape, arrays["b"].shape, ("a", "b"))
        checks.require_bias(arrays.get("bias"), product_shape[-1] if product_shape else 1)
        checks.require_broadcast(arrays, "c", product_shape)
        shape = product_shape
        if self.activation.gated:
            if arrays["b"].ndim == 1:
                raise ValueError(
                    f"activation={self.activation.name!r} splits the product's columns in halves, "
                    f"but b has shape {arrays['b'].shape}; pass a matrix"
                )
            shape = (
                *product_shape[:-1],
                checks.result_width(product_shape[-1], self.activation, "b"),
            )
        checks.require_parameters(arrays, self.activation, shape)
        return shape

    def plan(self, builder: Builder, views: Views) -> None:
        problem = self._problem(views)
        has_bias_down_rows = len(views["b"].shape) == 1 and "bias" in problem.epilogue
        plan_product(builder, problem.transposed() if has_bias_down_rows else problem)

    def _problem(self, views: Views) -> Problem:
        """Describe the call as a GEMM."""
        a, b, out = views["a"], views["b"], views["out"]
        lacks_rows, lacks_columns = len(a.shape) == 1, len(b.shape) == 1
        product_shape = out.shape if lacks_columns else (*out.shape[:-1], b.shape[-1])

        def as_matrices(view: View) -> View:
            view = view.with_new_axis(-1) if lacks_columns else view
            return view.with_new_axis(-2) if lacks_rows else view

        c, bias = None if self.beta_is_zero else views.get("c"), views.get("bias")
        c = c and as_matrices(c.broadcast(product_shape))
        if bias is not None:
            bias = bias.with_axes(
                bias.shape[-1:] if product_shape else (), bias.strides[-1:] if product_shape else ()
            )
            bias = as_matrices(bias.broadcast(product_shape))
        more = self.parameters_in(views, out.shape)
        out, more = as_matrices(out), {name: as_matrices(view) for name, view in more.items()}
        a = a.with_new_axis(-2) if lacks_rows else a
        b = b.with_new_axis(-2) if lacks_columns else b.transposed()
        a, b = (view.broadcast((*out.shape[:-2], *view.shape[-2:])) for view in (a, b))
        alpha, beta = None if self.alpha_is_one else _ALPHA, None if c is None else _BETA
        epilogue = replace(
            Epilogue.of(self.activation, out=out, c=c, bias=bias, alpha=alpha, beta=beta, **more),
            alpha_is_zero=self.alpha_is_zero,
            exceeds_float16=self.exceeds_float16,
        )
        return Problem(a, b, promote(a.dtype, b.dtype), epilogue)

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        a, b = arrays["a"], arrays["b"]
        product = host.multiply(a, b, promote(a.dtype, b.dtype))
        numbers: dict[str, complex] = {
            name: scalars[name] for name in ("slope", *self.activation.number_parameters)
        }
        for name in ("beta",) if self.alpha_is_one else ("alpha", "beta"):
            real, imag = scalars[name], scalars[f"{name}_imag"]
            numbers[name] = complex(real, imag) if imag else real
        read = {name: each for name, each in arrays.items() if name != "c" or not self.beta_is_zero}
        host.apply_epilogue(product, self.activation, read, numbers)


def product_shape_of(
    a: tuple[Size, ...], b: tuple[Size, ...], names: tuple[str, str]
) -> tuple[Size, ...]:
    """Return the shape of `a @ b`. An error calls the two operands by their `names`."""
    left, right = names
    shapes = f"{left} has shape {a} and {right} has shape {b}"
    if not a or not b:
        raise ValueError(f"{shapes}; both need an axis, so pass a scalar as alpha")
    k = b[-2:][0]
    if a[-1] != k:
        raise ValueError(f"{shapes}; {left}'s last size must be {k}, the number of {right}'s rows")
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(first != second and 1 not in (first, second) for first, second in pairs):
        raise ValueError(f"{shapes}; their axes before the last two must broadcast")
    batch = (second if first == 1 else first for first, second in pairs)
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
