"""The forward and backward passes of `linear_vjp`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuselt._activations import IDENTITY, Activation
from fuselt._dtypes import REALS, UINT8, Array, DType, accumulator, is_integral, promote
from fuselt._operations import checks, host
from fuselt._operations.base import Arrays, Operation, Result, Scalars, Views
from fuselt._operations.linear import check_shapes, layer_problem, with_rows
from fuselt._planning import gradients
from fuselt._planning.builder import Builder
from fuselt._planning.sizes import ceil_div


@dataclass(frozen=True)
class Forward(Operation):
    """A layer that also saves its sums, or only their signs if those suffice."""

    activation: Activation

    name = "linear_vjp"
    operands = ("x", "weight", "bias", "out", "saved")
    required = ("x", "weight")
    written = ("out", "saved")
    by_rows = ("x", "out", "saved")
    matrix = "weight"

    def check(self, arrays: Arrays) -> dict[str, Result]:
        checks.require_numbers(arrays)
        for name, array in arrays.items():
            if not is_integral(array.dtype):
                checks.require_real(name, array.dtype)
        dtype = checks.product_type(arrays, "x", "weight", is_bare=False)
        out = Result(check_shapes(arrays, self.activation), dtype)
        if self.activation is IDENTITY:
            return {"out": out}
        leading, columns = out.shape[:-1], arrays["weight"].shape[0]
        if self.activation.sign_suffices:
            return {"out": out, "saved": Result((*leading, ceil_div(columns, 8)), UINT8)}
        return {"out": out, "saved": Result((*leading, columns), dtype)}

    def plan(self, builder: Builder, views: Views) -> None:
        problem, saved = (
            layer_problem(views, views["out"].dtype, self.activation),
            views.get("saved"),
        )
        gradients.plan_forward(builder, problem, saved and with_rows(saved))

    def compute(self, arrays: Arrays, scalars: Scalars) -> None:
        out = arrays["out"]
        product = host.multiply(arrays["x"], arrays["weight"].T, out.dtype)
        z = np.empty(product.shape, out.dtype)
        host.apply_epilogue(product, {**arrays, "out": z}, IDENTITY, scalars)
        out[...] = host.activate(self.activation, z.astype(product.dtype), scalars.slope)
        if self.activation.sign_suffices:
            arrays["saved"][...] = np.packbits(~(z <= 0), axis=-1, bitorder="little")
        elif "saved" in arrays:
            arrays["saved"][...] = z


class BiasForm(NamedTuple):
    """What a bias's gradient takes from the bias."""

    ndim: int
    dtype: DType


@dataclass(frozen=True)
class Backward(Operation):
    """The gradients that are needed. `alpha` is the parameters' scale."""

    activation: Activation
    needs_x: bool
    needs_weight: bool
    bias: BiasForm | None  # None if its gradient is not needed
    is_scaled: bool
    scale_is_zero: bool
    adds_to_dweight: bool
    adds_to_dbias: bool
    has_wide_scale: bool = False

    name = "backward"
    operands = ("dy", "saved", "x", "weight", "dx", "dweight", "dbias")
    required = ("dy",)
    written = ("dx", "dweight", "dbias")
    by_rows = ("dy", "saved", "x", "dx")

    @property
    def updates_outputs(self) -> bool:
        return self.adds_to_dweight or self.adds_to_dbias

    def check(self, arrays: Arrays) -> dict[str, Result]:
        dy, x, weight = arrays["dy"], arrays["x"], arrays["weight"]
        checks.require_real("dy", dy.dtype)
        shape = (*x.shape[:-1], checks.result_width(weight.shape[0], self.activation, "weight"))
        if dy.shape != shape:
            raise ValueError(f"dy has shape {dy.shape}; pass the shape of the result, {shape}")
        wanted = {
            "dx": Result(x.shape, x.dtype) if self.needs_x else None,
            "dweight": Result(weight.shape, weight.dtype) if self.needs_weight else None,
            "dbias": self.bias and Result((1, weight.shape[0])[-self.bias.ndim :], self.bias.dtype),
        }
        results = {}
        for name, result in wanted.items():
            if result is None:
                continue
            dtype = result.dtype if result.dtype in REALS else promote(x.dtype, weight.dtype)
            if name in arrays:
                checks.require_real(name, arrays[name].dtype)
                checks.require_output(arrays, name, result.shape)
            results[name] = Result(result.shape, dtype)
        return results

    def plan(self, builder: Builder, views: Views) -> None:
        x, weight, saved, dx = views["x"], views["weight"], views.get("saved"), views.get("dx")
        job = gradients.BackwardPass(
            self.activation,
            promote(x.dtype, weight.dtype),
            with_rows(views["dy"]),
            saved and with_rows(saved),
            with_rows(x),
            weight,
            dx and with_rows(dx),
            views.get("dweight"),
            views.get("dbias"),
            self.is_scaled,
            self.scale_is_zero,
            self.adds_to_dweight,
            self.adds_to_dbias,
            self.has_wide_scale,
        )
        gradients.plan_backward(builder, job)

    def compute(self, arrays: Arrays, scalars: Scalars) -> None:
        x, weight = arrays["x"], arrays["weight"]
        dtype, columns = promote(x.dtype, weight.dtype), weight.shape[0]
        dz = arrays["dy"].astype(accumulator(dtype))
        if (z := arrays.get("saved")) is not None:
            if self.activation.sign_suffices:
                z = np.unpackbits(z, axis=-1, count=columns, bitorder="little")
            dz = host.derive(self.activation, z.astype(dz.dtype), dz, scalars.slope)
        rows = int(np.prod(x.shape[:-1]))
        dz = dz.reshape(rows, columns)
        values: dict[str, Array] = {}
        if "dx" in arrays:
            values["dx"] = host.multiply(dz, weight, dtype)
        if "dweight" in arrays:
            product = host.multiply(dz.T, x.reshape(rows, x.shape[-1]), dtype) * scalars.alpha.real
            values["dweight"] = product + arrays["dweight"] if self.adds_to_dweight else product
        if "dbias" in arrays:
            sums = dz.sum(axis=0, dtype=np.float64) * scalars.alpha.real
            values["dbias"] = sums + arrays["dbias"] if self.adds_to_dbias else sums
        for name, value in values.items():
            arrays[name][...] = value.reshape(arrays[name].shape)
