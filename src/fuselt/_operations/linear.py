"""The `linear` operation on operands that are not quantised."""

from dataclasses import dataclass
from typing import ClassVar

from fuselt._dtypes import DType, promote
from fuselt._operations import checks, host
from fuselt._operations.base import ActivatedOperation, Arrays, Numbers, Result, Views
from fuselt._operations.outputs import require_output
from fuselt._operations.preparation import with_padding
from fuselt._plan.builder import Builder
from fuselt._planner.product import plan_product
from fuselt._problem.activations import IDENTITY, Activation
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size
from fuselt._problem.views import View


def check_shapes(arrays: Arrays, activation: Activation) -> tuple[Size, ...]:
    """Validate the shapes of a layer's operands, and return the shape of its output."""
    x, weight = arrays["x"], arrays["weight"]
    checks.require_layer(weight, None)
    if x.shape[-1:] != weight.shape[1:]:
        is_swapped = x.shape[-1:] == weight.shape[:1]
        transposed = "pass weight.T" if hasattr(weight, "T") else "quantise its transpose"
        remedy = transposed if is_swapped else f"x's last size must be {weight.shape[1]}"
        raise ValueError(
            f"x has shape {x.shape} and weight has shape {weight.shape}, which is read as "
            f"(out_features, in_features); {remedy}"
        )
    checks.require_bias(arrays.get("bias"), weight.shape[0])
    shape = (*x.shape[:-1], checks.result_width(weight.shape[0], activation, "weight"))
    checks.require_broadcast(arrays, "residual", shape)
    checks.require_parameters(arrays, activation, shape)
    require_output(arrays, "out", shape)
    return shape


def layer_epilogue(views: Views, operation: ActivatedOperation) -> Epilogue:
    """Return the epilogue of a layer: its bias, activation, residual and output."""
    out, (bias, residual) = views["out"].at_least_2d(), map(views.get, ("bias", "residual"))
    return Epilogue.of(
        operation.activation,
        out=out,
        bias=bias and bias.broadcast((*out.shape[:-1], views["weight"].shape[0])),
        residual=residual and residual.broadcast(out.shape),
        **operation.parameters_in(views, out.shape),
    )


def layer_problem(views: Views, dtype: DType, operation: ActivatedOperation) -> Problem:
    """Describe a layer as a GEMM with an epilogue, whose inputs are multiplied in `dtype`."""
    x, weight, parts = views["x"].at_least_2d(), views["weight"], views.get("b_parts")
    batch, epilogue = x.shape[:-2], layer_epilogue(views, operation)
    b = weight.broadcast((*batch, *weight.shape))
    return Problem(x, b, dtype, epilogue, parts and parts.broadcast((*batch, *parts.shape)))


@dataclass(frozen=True)
class Layer(ActivatedOperation):
    """`activation(x @ weight.T + bias) + residual`."""

    out_dtype: DType | None
    is_prepared: bool  # the weight and bias belong to a `fuselt.Linear`, which has zero-padded them

    name = "linear"
    # `b_parts` is a float32 weight that `fuselt.Linear` has already split into bfloat16 for bf16x3.
    operands: ClassVar[tuple[str, ...]] = ("x", "weight", "bias", "residual", "out", "b_parts")
    scalars = ("slope",)
    required = ("x", "weight")
    written = ("out",)
    in_place: ClassVar = {"residual": "out"}
    have_rows: ClassVar[tuple[str, ...]] = ("x", "residual", "out")
    may_lack_rows: ClassVar[tuple[str, ...]] = ("residual",)
    weight = "weight"

    def check(self, arrays: Arrays) -> dict[str, Result]:
        checks.require_numbers(arrays)
        default = self._default_type(arrays)
        result = checks.result_type(arrays, self.out_dtype, default, self.activation)
        return {"out": Result(check_shapes(arrays, self.activation), result)}

    def _default_type(self, arrays: Arrays) -> DType:
        return checks.product_type(arrays, "x", "weight", is_bare=self.activation is IDENTITY)

    def _with_padding(self, views: Views) -> dict[str, View]:
        parameters = ("weight", "bias") if self.is_prepared else ()
        padded = {name: with_padding(v) if name in parameters else v for name, v in views.items()}
        if parts := views.get("b_parts"):  # `SplitWeight` pads the rows, but not the columns
            padded["b_parts"] = parts._replace(padding=(padded["weight"].padding[0], 0))
        return padded

    def plan(self, builder: Builder, views: Views) -> None:
        dtype = promote(views["x"].dtype, views["weight"].dtype)
        plan_product(builder, layer_problem(self._with_padding(views), dtype, self))

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        x, weight = arrays["x"], arrays["weight"]
        product = host.multiply(x, weight.T, promote(x.dtype, weight.dtype))
        host.apply_epilogue(product, self.activation, arrays, scalars)
