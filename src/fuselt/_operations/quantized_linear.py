"""`linear` where `x`, the weight or both are quantised."""

from dataclasses import dataclass
from typing import NamedTuple

from fuselt._dtypes import E5M2, FLOAT8S, FLOAT32, INT8, DType, accumulator
from fuselt._errors import UnsupportedError
from fuselt._operations import checks, codes, host
from fuselt._operations.base import Arrays, Numbers, Result, Views
from fuselt._operations.linear import Layer, layer_epilogue
from fuselt._operations.preparation import with_padding
from fuselt._passes.dequantize import dequantized
from fuselt._plan.builder import Builder
from fuselt._planner.quantized import plan_quantized
from fuselt._problem.quantized import SCALE_MULTIPLE, SUFFIXES, Coded, QuantizedProblem, Scheme
from fuselt._problem.sizes import Size, require_static, static
from fuselt._problem.tracing.functions import FUNCTIONS

_MAX_INT8_K = 2**17 - 1  # so that K products of -128 by -128 fit in int32


class _Values(NamedTuple):
    """The shape of a quantised operand after unpacking, which stands in for it in the checks."""

    shape: tuple[Size, ...]
    dtype: DType


@dataclass(frozen=True)
class QuantizedLayer(Layer):
    """A layer in which `x`, the weight or both are quantised.

    A `Scheme` is a quantised format together with the shape of the blocks that share a scale. An
    operand that is not quantised has None as its scheme.

    Without blocks, the weight's scale and zero point have shape () or (N,), and the scale and zero
    point of `x` have shape () or (..., M, 1).
    """

    x_scheme: Scheme | None
    x_dtype: DType | None  # the dtype of `x` before it was quantised
    weight_scheme: Scheme | None
    quantizes_x: bool  # a floating-point `x` is quantised on the fly, as part of the call

    operands = (
        *Layer.operands[:-1],
        *(f"{name}{suffix}" for name in ("weight", "x") for suffix in SUFFIXES[1:]),
    )
    have_rows = (*Layer.have_rows, "x_scale", "x_zero_point")
    may_lack_rows = (*Layer.may_lack_rows, "x_scale", "x_zero_point")

    @property
    def _schemes(self) -> dict[str, Scheme]:
        both = {"x": self.x_scheme, "weight": self.weight_scheme}
        return {name: scheme for name, scheme in both.items() if scheme}

    @property
    def _on_the_fly(self) -> Scheme | None:
        """The scheme to which a floating-point `x` is quantised during the call, or None."""
        return self.weight_scheme.of_input if self.weight_scheme and self.quantizes_x else None

    @property
    def _scales_sums(self) -> bool:
        """Whether the GEMM multiplies the 8-bit values directly, then scales the accumulators."""
        schemes = (self.x_scheme or self._on_the_fly, self.weight_scheme)
        return all(scheme and scheme.scales_sums for scheme in schemes)

    def _default_type(self, arrays: Arrays) -> DType:
        for name in {"x", "weight"} - {*self._schemes}:
            checks.require_real(name, arrays[name].dtype)
        formats = [scheme.format for scheme in self._schemes.values()]
        if formats == [E5M2, E5M2]:
            raise UnsupportedError(
                "x and weight are both float8_e5m2, which no GPU multiplies; "
                "quantise one to 'float8_e4m3fn'"
            )
        if INT8 in formats and any(format in FLOAT8S for format in formats):
            raise TypeError(
                "x is {} and weight is {}; quantise both to int8, or both to FP8".format(*formats)
            )
        weight = arrays["weight"]
        if self._scales_sums and INT8 in formats and static(weight.shape[-1]) > _MAX_INT8_K:
            raise UnsupportedError(
                f"weight has shape {weight.shape}, and more than {_MAX_INT8_K} int8 products can "
                "overflow int32; use FP8, or cut the last axis in pieces"
            )
        dtype: DType = arrays["x"].dtype if self.x_dtype is None else self.x_dtype
        return dtype

    def check(self, arrays: Arrays) -> dict[str, Result]:
        values = {
            name: _Values(scheme.logical_shape(arrays[name].shape), arrays[name].dtype)
            for name, scheme in self._schemes.items()
        }
        results = super().check({**arrays, **values})
        checks.require_real("the result of a quantised product", results["out"].dtype)
        return results

    def _coded(self, name: str, views: Views) -> Coded:
        scheme, scale = self._schemes[name], views[f"{name}_scale"]
        zero_point, order = views.get(f"{name}_zero_point"), views.get(f"{name}_order")
        if name == "weight" and self.is_prepared:
            scale = with_padding(scale, SCALE_MULTIPLE) if scheme.block else with_padding(scale)
        if name == "weight" and scale.ndim == 1:
            scale = scale.at_least_2d().transposed()
            zero_point = zero_point and zero_point.at_least_2d().transposed()
        return Coded.of(scheme, views[name], scale, zero_point, order)

    def plan(self, builder: Builder, views: Views) -> None:
        # Rows of 1-byte elements are 16-byte aligned only if their length is a multiple of 16. A
        # dynamic size does not record that (see `side_divisor`), so plan for the exact N and K.
        require_static(*views["weight"].shape, views["x"].shape[-1])
        x = self._coded("x", views) if self.x_scheme else views["x"].at_least_2d()
        dtype = self.x_dtype or views["x"].dtype
        if self.weight_scheme is None:
            assert isinstance(x, Coded)
            super().plan(builder, {**views, "x": dequantized(builder, x, dtype)})
            return
        views = self._with_padding(views)
        epilogue = layer_epilogue(views, self)
        weight = self._coded("weight", views)
        plan_quantized(builder, QuantizedProblem(x, weight, dtype, epilogue, self._on_the_fly))

    def _on_host(self, name: str, arrays: Arrays) -> codes.HostCoded:
        scheme = self._schemes[name]
        data, scale, zero_point, order = (arrays.get(name + suffix) for suffix in SUFFIXES)
        if name == "weight" and scheme.block is None:
            scale = arrays["weight_scale"][..., None]
            zero_point = None if zero_point is None else zero_point[..., None]
        return codes.HostCoded(scheme, data, scale, zero_point, order)

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        x = self._on_host("x", arrays) if self.x_scheme else None
        dtype = self.x_dtype or arrays["x"].dtype
        wide = accumulator(dtype)
        if x and self.weight_scheme is None:
            super().compute({**arrays, "x": x.values(wide).astype(dtype)}, scalars)
            return
        if self._on_the_fly:
            x = codes.quantize(self._on_the_fly, arrays["x"], per_row=True)
        weight = self._on_host("weight", arrays)
        if x and self._scales_sums:
            a, b = (each.data.view(each.scheme.format) for each in (x, weight))
            sums = host.multiply(a, b.T, INT8 if a.dtype == INT8 else FLOAT32)
            factors = (each.astype(FLOAT32) for each in (sums, x.scale, weight.scale[..., 0]))
            product = FUNCTIONS["times_both"].on_host(*factors)
        else:
            product = host.multiply(
                x.values(wide) if x else arrays["x"], weight.values(wide).T, wide
            )
        host.apply_epilogue(product, self.activation, arrays, scalars)
