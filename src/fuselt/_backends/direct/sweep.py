"""The tiles of sweep.cu, what it does with each, and adding its launch to a plan."""

import math
from pathlib import Path
from typing import NamedTuple

from fuselt._backends.direct.launch import triggers_early
from fuselt._backends.direct.tiles import PanelForm
from fuselt._backends.direct.tiling import load_width
from fuselt._dtypes import COMPLEX64, FLOAT32, FLOAT64, HALVES, DType
from fuselt._jit.arguments import Matrix
from fuselt._passes.reducers import Reducer, Tiles, tiles_per_span
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import add_product_kernel, row_vector_bits
from fuselt._plan.steps import LaunchShape
from fuselt._plan.target import Target
from fuselt._plan.work import Work, activation_instructions, product_work, type_label
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import Size, ceil_div, strided_count, upper
from fuselt._problem.views import VECTOR_BYTES, View

_STAGES, _A_STAGES = 3, 4
_STAGE_ROW_BYTES = 128
_SHORT_K = 16  # float32 and float64 have kernels for up to this K, which is then a single stage
_SM_REGISTERS, _THREAD_REGISTERS = 1 << 16, 255
# For addresses, operands and the epilogue's inputs, by whether the accumulators have over 32 bits.
_SPARE_REGISTERS = {False: 72, True: 88}
_MOST_WARPS = 20  # on an SM. More would leave each thread too few registers
_RESERVED_BYTES = 1024  # of shared memory, for each block
_MOST_UNROLLED = 4000  # instructions in a tile's epilogue, so that they stay in the cache


class SweepTile(NamedTuple):
    """A block has `warps` warps of `warp_m` rows each, and takes `n` columns at a time."""

    warps: int
    warp_m: int
    n: int

    @property
    def m(self) -> int:
        """The block's rows."""
        return self.warps * self.warp_m

    def __str__(self) -> str:
        return f"sweep {self.warps}x{self.warp_m}x{self.n}"


SWEEP_TILES = {
    str(tile): tile
    for tile in (
        SweepTile(4, 16, 32),
        SweepTile(4, 16, 64),
        SweepTile(4, 16, 128),
        SweepTile(4, 32, 32),
        SweepTile(4, 32, 64),
    )
}


def _form_of(view: View, rows: Size, dtype: DType) -> PanelForm:
    """Return how to copy a matrix. The choices are few, so that few kernels are compiled."""
    if dtype in HALVES:
        return PanelForm.of(view, rows).general_for_halves()
    width = load_width(view, view.shape[-1])
    return PanelForm(True, width if width * dtype.itemsize == VECTOR_BYTES else 1)


class Sweep:
    """One problem under one tile."""

    def __init__(self, target: Target, problem: Problem, tile: SweepTile) -> None:
        self._target, self._problem, self._tile = target, problem, tile
        dtype, k = problem.dtype, upper(problem.k)
        lanes = 8 if dtype in (FLOAT32, COMPLEX64) else 4  # as in warp_tile.cuh
        self._reducer = Reducer.of(problem, lanes, splits_float32=False)
        self._has_short_k = dtype in (FLOAT32, FLOAT64) and k <= _SHORT_K
        self._stage_k = _SHORT_K if self._has_short_k else _STAGE_ROW_BYTES // dtype.itemsize
        self._steps = ceil_div(k, self._stage_k)
        self._a = _form_of(problem.a, problem.m, dtype)
        self._b = _form_of(problem.b, problem.out.shape[-1], dtype)
        self._columns = tile.n // problem.activation.branches
        self._instructions = activation_instructions(problem.epilogue, problem.out.dtype)
        sums = tile.warp_m * tile.n // 32 * problem.accumulator.itemsize // 4
        held = self._reducer.registers(tile.warp_m) + self._reducer.temporary_registers(tile.warp_m)
        self._registers = sums + held + _SPARE_REGISTERS[problem.accumulator.itemsize > 4]

    @property
    def is_possible(self) -> bool:
        """Whether the kernel fits the SM's registers, shared memory and instruction cache."""
        elements = self._tile.warp_m * self._columns // 32
        fits_instruction_cache = elements <= 16 or elements * self._instructions <= _MOST_UNROLLED
        fits = self._shared_bytes <= self._target.shared_bytes
        return fits and fits_instruction_cache and self._registers <= _THREAD_REGISTERS

    def _panel(self, form: PanelForm, rows: int) -> tuple[int, int]:
        return form.shape(rows, self._stage_k, self._problem.dtype)

    @property
    def _shared_bytes(self) -> int:
        a, b = self._panel(self._a, self._tile.m), self._panel(self._b, self._tile.n)
        elements = min(self._steps, _A_STAGES) * math.prod(a) + _STAGES * math.prod(b)
        return elements * self._problem.dtype.itemsize

    @property
    def _blocks_by_registers(self) -> int:
        warps = min(_MOST_WARPS, _SM_REGISTERS // 32 // self._registers)
        return max(1, warps // self._tile.warps)

    @property
    def _blocks_per_sm(self) -> int:
        room = self._target.shared_bytes + _RESERVED_BYTES
        return min(self._blocks_by_registers, room // (self._shared_bytes + _RESERVED_BYTES))

    @property
    def _down(self) -> int:
        return upper(self._problem.batches) * ceil_div(upper(self._problem.m), self._tile.m)

    @property
    def _across(self) -> int:
        return ceil_div(upper(self._problem.n), self._tile.n)

    @property
    def _span_tiles(self) -> int:
        slots, problem = self._blocks_per_sm * self._target.sm_count, self._problem
        wave_bytes = slots * self._tile.m * upper(problem.k) * problem.dtype.itemsize
        rereads_a = self._steps > _A_STAGES and wave_bytes > self._target.l2_bytes // 2
        tiles = Tiles(self._down, self._across, self._columns, slots, rereads_a)
        return tiles_per_span(self._reducer, tiles)

    def work(self) -> Work:
        """Count what the busiest SM does."""
        target, problem, tile, span = self._target, self._problem, self._tile, self._span_tiles
        dtype, (m, _, k) = problem.dtype, problem.max_mnk
        blocks = ceil_div(self._down * ceil_div(self._across, span), target.sm_count)
        waves = ceil_div(blocks, self._blocks_per_sm)
        warps = min(tile.warps, ceil_div(m, tile.warp_m))
        elements = tile.warp_m * self._columns / 32
        a_loads = 1 / span if self._steps <= _A_STAGES else 1
        terms = ceil_div(k, self._stage_k // 4) * (self._stage_k // 4)
        copied = a_loads * tile.m / self._a.width + tile.n / self._b.width
        products = tile.warp_m * tile.n * terms / target.products_per_clock(dtype)
        inputs = len(problem.epilogue.row_vectors) * self._columns / self._reducer.lanes
        of_a_warp = {  # on one tile
            "tiles": 1,
            "stages": self._steps,
            "copies": self._steps * self._stage_k * copied / 32 / warps,
            "arithmetic": products,
            "shared bytes": (tile.warp_m + tile.n) * terms * dtype.itemsize,
            "inputs": inputs,
            "reduced": elements,
            "activation": elements * self._instructions,
            **self._reducer.counts(tile.warp_m, self._columns, span),
        }
        latency = {f"own {name}": waves * span * count for name, count in of_a_warp.items()}
        issue = {name: blocks * span * warps * count for name, count in of_a_warp.items()}
        fetched = blocks * span * (a_loads * min(tile.m, m) + tile.n) * k * dtype.itemsize
        overlapped = latency | {"waves": waves}, issue | {"blocks": blocks}, {"fetched": fetched}
        return product_work(
            target, problem, f"sweep {type_label(dtype)}", {"launch": 1}, *overlapped
        )

    def add_launches(self, builder: Builder) -> None:
        """Add the kernel, and the launches that its reducer needs."""
        problem, tile, width = self._problem, self._tile, self._span_tiles * self._columns
        spans, work = strided_count(problem.out.shape[-1], 0, width), self.work()
        blocks, threads = self._down * upper(spans), 32 * tile.warps
        with self._reducer.in_groups(builder, problem, width) as groups:
            add_product_kernel(
                builder,
                Path(__file__).with_suffix(".cu"),
                LaunchShape((blocks, 1, 1), (threads, 1, 1), shared_bytes=self._shared_bytes),
                problem,
                work,
                constants={
                    "Source": problem.dtype,
                    "THREADS": threads,
                    "BLOCKS_PER_SM": self._blocks_by_registers,
                    "TILE_M": tile.m,
                    "TILE_N": tile.n,
                    "TILE_K": self._stage_k,
                    "WARP_M": tile.warp_m,
                    "WARP_N": tile.n,
                    "A_K_MAJOR": self._a.is_k_major,
                    "A_WIDTH": self._a.width,
                    "A_PITCH": self._panel(self._a, tile.m)[1],
                    "B_K_MAJOR": self._b.is_k_major,
                    "B_WIDTH": self._b.width,
                    "B_PITCH": self._panel(self._b, tile.n)[1],
                    "HAS_SHORT_K": self._has_short_k,
                    "STAGES": _STAGES,
                    "A_STAGES": _A_STAGES,
                    "ALIGNED": False,
                    "ROW_VECTORS": row_vector_bits(problem.epilogue),
                    "SCRAMBLES": self._reducer.kind == "top-k",
                    **groups.constants,
                },
                arguments={
                    "a": Matrix.of(problem.a),
                    "b": Matrix.of(problem.b),
                    "k": problem.k,
                    "groups": spans,
                    "triggers_early": int(triggers_early(builder.target, blocks, work)),
                    **groups.arguments,
                },
                preamble=groups.source,
            )
