"""The operations behind `quantize` and `Quantized.dequantize`.

Here, per-row scales and zero points have shape (..., rows, 1).
"""

from dataclasses import dataclass

from fuselt._dtypes import FLOAT32, INT4, UINT8, DType, accumulator, storage
from fuselt._operations import checks, codes
from fuselt._operations.base import Arrays, Numbers, Operation, Result, Views
from fuselt._passes.dequantize import dequantize
from fuselt._passes.quantize import quantize
from fuselt._plan.builder import Builder
from fuselt._problem.quantized import Coded, Scheme
from fuselt._problem.sizes import require_static, static


@dataclass(frozen=True)
class Quantize(Operation):
    """Compute the scales that fit an array to the format's range, then divide by them and round."""

    scheme: Scheme
    per_row: bool  # one scale per row rather than per tensor; ignored with block-wise scales

    name = "quantize"
    operands = ("array", "data", "scale", "zero_point")
    required = ("array",)
    written = ("data", "scale", "zero_point")

    def __post_init__(self) -> None:
        # The leading axes can be flattened into rows only if no scale block spans several rows.
        if self.scheme.block is None or self.scheme.block[0] == 1:
            has_one_scale = self.scheme.block is None and not self.per_row
            object.__setattr__(self, "have_rows", self.operands[: 2 if has_one_scale else None])

    def check(self, arrays: Arrays) -> dict[str, Result]:
        array, scheme = arrays["array"], self.scheme
        checks.require_real("array", array.dtype)
        if array.ndim == 0:
            raise ValueError("array has shape (); pass one with at least one axis")
        width, odd = divmod(static(array.shape[-1]), scheme.codes_per_byte)
        if odd:
            raise ValueError(
                f"array has shape {array.shape}, and int4 packs pairs along the last axis; "
                "pad that to an even size"
            )
        if scheme.block:
            scales = scheme.grid(array.shape)
        else:
            scales = (*array.shape[:-1], 1) if self.per_row else ()
        results = {
            "data": Result((*array.shape[:-1], width), storage(scheme.format)),
            "scale": Result(scales, FLOAT32),
        }
        return results | ({"zero_point": Result(scales, UINT8)} if scheme.format == INT4 else {})

    def plan(self, builder: Builder, views: Views) -> None:
        out = Coded.of(self.scheme, views["data"], views["scale"], views.get("zero_point"))
        quantize(builder, views["array"].at_least_2d(), out, per_row=self.per_row)

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        coded = codes.quantize(self.scheme, arrays["array"], per_row=self.per_row)
        for name in arrays.keys() & self.written:
            arrays[name][...] = getattr(coded, name)


@dataclass(frozen=True)
class Dequantize(Operation):
    """`(data - zero_point) * scale`."""

    scheme: Scheme
    dtype: DType

    name = "dequantize"
    operands = ("data", "scale", "zero_point", "order", "out")
    required = ("data", "scale")
    written = ("out",)
    have_rows = ("data", "scale", "zero_point", "out")
    may_lack_rows = ("scale", "zero_point")

    def check(self, arrays: Arrays) -> dict[str, Result]:
        require_static(arrays["data"].shape[-1])
        return {"out": Result(self.scheme.logical_shape(arrays["data"].shape), self.dtype)}

    def plan(self, builder: Builder, views: Views) -> None:
        others = map(views.get, ("zero_point", "order"))
        coded = Coded.of(self.scheme, views["data"], views["scale"], *others)
        dequantize(builder, coded, views["out"].at_least_2d())

    def compute(self, arrays: Arrays, scalars: Numbers) -> None:
        coded = codes.HostCoded(self.scheme, *map(arrays.get, self.operands[:-1]))
        arrays["out"][...] = coded.values(accumulator(self.dtype))
