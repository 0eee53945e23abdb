"""`quantize` and `Quantized.dequantize`. A scale for each row is a column."""

from dataclasses import dataclass

from fuselt._dtypes import FLOAT32, DType, storage
from fuselt._operations import checks, host
from fuselt._operations.base import Arrays, Numbers, Operation, Result, Views
from fuselt._passes.quantize import dequantize, quantize
from fuselt._plan.builder import Builder
from fuselt._problem.sizes import require_static


@dataclass(frozen=True)
class Quantize(Operation):
    """Divide by the scale that maps the largest magnitude to the format's largest."""

    format: DType
    per_row: bool

    name = "quantize"
    operands = ("array", "data", "row_scale", "scale")
    required = ("array",)
    written = ("data", "row_scale", "scale")
    have_rows = ("array", "data", "row_scale")

    def check(self, arrays: Arrays) -> dict[str, Result]:
        array = arrays["array"]
        checks.require_real("array", array.dtype)
        if array.ndim == 0:
            raise ValueError("array has shape (); pass one with at least one axis")
        data = Result(array.shape, storage(self.format))
        if self.per_row:
            return {"data": data, "row_scale": Result((*array.shape[:-1], 1), FLOAT32)}
        return {"data": data, "scale": Result((), FLOAT32)}

    def plan(self, builder: Builder, views: Views) -> None:
        require_static(
            views["data"].shape[-1]
        )  # one-byte rows need more alignment than a class tells
        data = views["data"].at_least_2d()._replace(dtype=self.format)
        scale = views["row_scale" if self.per_row else "scale"]
        quantize(builder, views["array"].at_least_2d(), data, scale, per_row=self.per_row)

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        scale = arrays["row_scale" if self.per_row else "scale"]
        arrays["data"][...], scale[...] = host.quantize(
            arrays["array"], self.format, per_row=self.per_row
        )


@dataclass(frozen=True)
class Dequantize(Operation):
    """`data * scale`."""

    format: DType
    dtype: DType

    name = "dequantize"
    operands = ("data", "scale", "out")
    required = ("data", "scale")
    written = ("out",)
    have_rows = ("data", "scale", "out")
    may_lack_rows = ("scale",)

    def check(self, arrays: Arrays) -> dict[str, Result]:
        return {"out": Result(arrays["data"].shape, self.dtype)}

    def plan(self, builder: Builder, views: Views) -> None:
        require_static(*views["data"].shape[-1:])
        data = views["data"].at_least_2d()._replace(dtype=self.format)
        dequantize(builder, data, views["scale"], views["out"].at_least_2d())

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        wide = FLOAT32 if self.dtype.itemsize < 8 else self.dtype
        arrays["out"][...] = arrays["data"].view(self.format).astype(wide) * arrays["scale"]
