"""`matmul`, with the shape rules of `numpy.matmul`."""

from dataclasses import dataclass
from itertools import zip_longest

from fuselt._activations import IDENTITY, Activation
from fuselt._dtypes import COMPLEXES, DType, promote
from fuselt._operations import checks, host
from fuselt._operations.base import Arrays, Operation, Result, Scalars, Views
from fuselt._planning.builder import Builder
from fuselt._planning.problem import Problem
from fuselt._planning.product import plan_product
from fuselt._planning.sizes import ALPHA, BETA, ONE, ZERO
from fuselt._planning.views import View


@dataclass(frozen=True)
class Matmul(Operation):
    """`activation(alpha * (a @ b) + beta * c + bias)`."""

    activation: Activation
    out_dtype: DType | None
    alpha_is_one: bool
    alpha_is_zero: bool
    beta_is_zero: bool
    has_complex_scalar: bool
    has_wide_scalars: bool = False

    name = "matmul"
    operands = ("a", "b", "bias", "c", "out")
    required = ("a", "b")
    written = ("out",)
    by_rows = ("a", "c", "out")
    broadcast = ("c",)
    matrix = "b"
    in_place = ("c",)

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
        sums = _product_shape(arrays["a"].shape, arrays["b"].shape)
        checks.require_bias(arrays.get("bias"), sums[-1] if sums else 1)
        checks.require_broadcast(arrays, "c", sums)
        shape = sums
        if self.activation.gated:
            if arrays["b"].ndim == 1:
                raise ValueError(
                    f"activation={self.activation.name!r} splits the product's columns in halves, "
                    f"but b has shape {arrays['b'].shape}; pass a matrix"
                )
            shape = (*sums[:-1], checks.result_width(sums[-1], self.activation, "b"))
        checks.require_output(arrays, "out", shape)
        return {"out": Result(shape, result)}

    def plan(self, builder: Builder, views: Views) -> None:
        a, b, out = views["a"], views["b"], views["out"]
        lacks_rows, lacks_columns = len(a.shape) == 1, len(b.shape) == 1
        sums = out.shape if lacks_columns else (*out.shape[:-1], b.shape[-1])

        def as_matrices(view: View) -> View:
            view = view.with_new_axis(-1) if lacks_columns else view
            return view.with_new_axis(-2) if lacks_rows else view

        c, bias = None if self.beta_is_zero else views.get("c"), views.get("bias")
        c = c and as_matrices(c.broadcast(sums))
        if bias is not None:
            bias = bias.relaid(bias.shape[-1:] if sums else (), bias.strides[-1:] if sums else ())
            bias = as_matrices(bias.broadcast(sums))
        out = as_matrices(out)
        a = a.with_new_axis(-2) if lacks_rows else a
        b = b.with_new_axis(-2) if lacks_columns else b.transposed()
        problem = Problem(
            a.broadcast((*out.shape[:-2], *a.shape[-2:])),
            b.broadcast((*out.shape[:-2], *b.shape[-2:])),
            out,
            promote(a.dtype, b.dtype),
            self.activation,
            c=c,
            bias=bias,
            alpha=ONE if self.alpha_is_one else ALPHA,
            beta=ZERO if c is None else BETA,
            alpha_is_zero=self.alpha_is_zero,
            has_wide_scalars=self.has_wide_scalars,
        )
        plan_product(builder, _with_bias_along_columns(problem) if lacks_columns else problem)

    def compute(self, arrays: Arrays, scalars: Scalars) -> None:
        a, b = arrays["a"], arrays["b"]
        product = host.multiply(a, b, promote(a.dtype, b.dtype))
        host.apply_epilogue(product, arrays, self.activation, scalars)


def _with_bias_along_columns(problem: Problem) -> Problem:
    """Transpose a product with a vector, whose bias runs down the rows, if it has a bias."""
    if problem.bias is None:
        return problem
    return problem.mapped(View.transposed)._replace(a=problem.b, b=problem.a)


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    shapes = f"a has shape {a} and b has shape {b}"
    if not a or not b:
        raise ValueError(f"{shapes}; both need an axis, so pass a scalar as alpha")
    depth = b[-2:][0]
    if a[-1] != depth:
        raise ValueError(f"{shapes}; a's last size must be {depth}, the number of b's rows")
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))[::-1]
    if any(first != second and 1 not in (first, second) for first, second in pairs):
        raise ValueError(f"{shapes}; their axes before the last two must broadcast")
    batch = (second if first == 1 else first for first, second in pairs)
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
