"""How network.cu lays a network out in an SM: its warps, registers and shared memory."""

import itertools
from typing import NamedTuple

from fuselt._dtypes import FLOAT32, DType
from fuselt._plan.target import Target
from fuselt._problem.network import Network
from fuselt._problem.sizes import ceil_div, round_up, static

_PADDING = 16  # every width is padded to a multiple of this
_SM_REGISTERS = 1 << 16
_SPARE_REGISTERS = 40  # for addresses and the activation
_MOST_WARPS = 16
_LEAST_STAGES, _MOST_STAGES = 2, 8
_BARRIER_BYTES = 16 * _MOST_STAGES


class LayerShape(NamedTuple):
    """A layer's padded widths. Its weight has `branches * n` rows."""

    k: int
    n: int
    branches: int

    @property
    def columns(self) -> int:
        """The columns of its product."""
        return self.branches * self.n


class Form(NamedTuple):
    """The instructions that the kernel multiplies with, and the rows that each warp takes."""

    uses_wgmma: bool
    warp_rows: int

    @property
    def chunk(self) -> int:
        """The product's columns that a warp computes at a time. wgmma is slow with fewer."""
        return 64 if self.uses_wgmma else 32

    @property
    def group_rows(self) -> int:
        """The rows of the warps that multiply together."""
        return self.warp_rows * (4 if self.uses_wgmma else 1)

    @property
    def instruction(self) -> str:
        """The name of the instruction."""
        return "wgmma" if self.uses_wgmma else "mma.sync"

    def __str__(self) -> str:
        return f"{self.instruction} {self.warp_rows}"


FORMS = {str(form): form for form in (Form(True, 16), Form(False, 16), Form(False, 32))}


class Shape(NamedTuple):
    """One network in one form. Shared memory has the weights, biases, column sums and barriers."""

    form: Form
    dtype: DType
    layers: tuple[LayerShape, ...]
    sums_columns: bool
    stages: int  # of the ring through which the weights stream, or 0 if they all fit

    @classmethod
    def of(cls, target: Target, network: Network, form: Form) -> "Shape | None":
        """Return the shape, or None if the network does not fit an SM in this form."""
        problems = [layer.problem for layer in network.layers]
        layers = tuple(
            LayerShape(
                round_up(static(each.k), _PADDING),
                round_up(static(each.out.shape[-1]), _PADDING),
                each.activation.branches,
            )
            for each in problems
        )
        sums_columns = any(layer.column_sums for layer in network.layers)
        shape = cls(form, problems[0].dtype, layers, sums_columns, 0)
        if shape.total_bytes > target.shared_bytes:
            shape = shape._replace(stages=_LEAST_STAGES)
            more = (target.shared_bytes - shape.total_bytes) // shape.stage_bytes
            if more < 0:
                return None
            shape = shape._replace(stages=min(_LEAST_STAGES + more, _MOST_STAGES))
        return shape if shape.registers <= 255 else None

    @property
    def parts(self) -> int:
        """The 16-bit parts in which each value is multiplied."""
        return 3 if self.dtype == FLOAT32 else 1

    @property
    def registers(self) -> int:
        """Roughly how many registers a consumer thread needs."""
        sums = self.form.chunk * (2 if self.dtype == FLOAT32 else 1) / 2
        kept = [layer.n * self.dtype.itemsize / 8 for layer in self.layers[:-1]] + [0]
        pairs = zip(self.layers, kept, strict=True)
        most = max(layer.k * self.parts / 4 + max(out - sums / 4, 0) for layer, out in pairs)
        return round((most + sums) * self.form.warp_rows / 16) + _SPARE_REGISTERS

    @property
    def consumer_warps(self) -> int:
        """The warps that multiply."""
        if self.stages:  # without `setmaxnreg`, the producer takes the place of one of them
            return 8 if self.form.uses_wgmma else 7
        return min(_MOST_WARPS, _SM_REGISTERS // 128 // self.registers * 4)

    @property
    def producer_warps(self) -> int:
        """The warps that stream the weights."""
        return 0 if not self.stages else 4 if self.form.uses_wgmma else 1

    def weight_bytes(self, layer: LayerShape) -> int:
        """Return the size of a layer's weight in shared memory."""
        return layer.columns * layer.k * 2 * self.parts

    @property
    def first_bytes(self) -> list[int]:
        """Where each weight starts if they all fit, and where the last ends."""
        return [*itertools.accumulate(map(self.weight_bytes, self.layers), initial=0)]

    @property
    def first_columns(self) -> list[int]:
        """Where each layer starts among all the products' columns, and where the last ends."""
        return [*itertools.accumulate((layer.columns for layer in self.layers), initial=0)]

    @property
    def chunks(self) -> int:
        """The chunks in one pass over the layers."""
        return sum(ceil_div(layer.columns, self.form.chunk) for layer in self.layers)

    @property
    def stage_bytes(self) -> int:
        """The size of the largest chunk."""
        return self.form.chunk * max(layer.k for layer in self.layers) * 2 * self.parts

    @property
    def biases_offset(self) -> int:
        """Where the biases start."""
        return self.stages * self.stage_bytes or self.first_bytes[-1]

    @property
    def sums_offset(self) -> int:
        """Where the warps' column sums start."""
        return self.biases_offset + 4 * self.first_columns[-1]

    @property
    def barriers_offset(self) -> int:
        """Where the ring's barriers start."""
        return (
            self.sums_offset + self.sums_columns * self.consumer_warps * 4 * self.first_columns[-1]
        )

    @property
    def total_bytes(self) -> int:
        """The size of the block's shared memory."""
        return self.barriers_offset + _BARRIER_BYTES

    def blocks(self, rows: int, sm_count: int) -> int:
        """Return the size of the grid."""
        return min(sm_count, ceil_div(rows, self.form.group_rows))
