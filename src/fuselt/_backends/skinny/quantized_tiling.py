"""The types and sizes of quantized_gemv.cu. quantized_tile.cuh has the same sums."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fuselt._dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, INT8, DType
from fuselt._plan.kernels import THREADS
from fuselt._plan.target import Target
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ceil_div, ceil_power, round_up, static
from fuselt._problem.views import VECTOR_BYTES

_WARPS = THREADS // 32
_MOST_ROWS, _MOST_FLOAT32_ROWS = 64, 16  # of one block
_MOST_SHARED_BYTES = 96 << 10  # every GPU from compute capability 8.0 gives a block this much
_MOST_INPUT_BYTES = 32 << 10  # of a chunk, which waits in registers
_MOST_SLICES = 8  # the blocks of a cluster


class Terms(NamedTuple):
    """What is multiplied."""

    input_code: DType  # what `x` is once it is quantised, if it is
    term: DType  # what the tensor cores take
    load_bytes: int  # of the weight, by each lane
    step: int  # the terms that share every scale

    @classmethod
    def of(cls, problem: QuantizedProblem) -> "Terms | None":
        """Return them, unless a block is too narrow for a step."""
        x, weight = problem.multiplied_x, problem.weight.scheme
        code = x.format if x else problem.dtype
        term = code if code in HALVES else BFLOAT16 if code == FLOAT32 else FLOAT16
        widths = (scheme.block[1] for scheme in (x, weight) if scheme and scheme.block)
        step = math.gcd(4 * VECTOR_BYTES * weight.codes_per_byte, *widths)
        if code == weight.format == INT8 and step == 4 * VECTOR_BYTES:
            term = INT8
        is_whole = step * term.itemsize >= 4 * VECTOR_BYTES
        return cls(code, term, step // 4 // weight.codes_per_byte, step) if is_whole else None

    @property
    def parts(self) -> int:
        """The terms that stand for one element of `x`."""
        return 3 if self.input_code == FLOAT32 else 1


class Tiling(NamedTuple):
    """How the work is shared out."""

    terms: Terms
    rows: int  # of `x`, in a block
    warps_n: int
    unroll: int
    slices: int = 1

    @property
    def tile_n(self) -> int:
        """The weight's rows in a block."""
        return 32 * self.warps_n

    @property
    def steps(self) -> int:
        """Those of a chunk."""
        return _WARPS // self.warps_n * self.unroll

    @property
    def chunk(self) -> int:
        """The terms between two barriers."""
        return self.steps * self.terms.step

    @property
    def shared_bytes(self) -> int:
        """Two stages, whose place the totals then take."""
        units = self.terms.step * self.terms.term.itemsize // (4 * VECTOR_BYTES)
        plane = (4 * self.rows + (2 if units == 4 else 4)) * VECTOR_BYTES
        stage = self.steps * (self.terms.parts * units * plane + 4 * self.rows)
        stage += self.tile_n * (self.steps + 1) * 8
        return max(2 * stage, _WARPS // self.warps_n * self.rows * (self.tile_n + 4) * 4)

    @property
    def blocks_per_sm(self) -> int:
        """How many the compiler must leave registers for."""
        return 2 if self.rows <= 16 and self.rows * self.chunk * self.terms.parts <= 8192 else 1

    def slice_terms(self, k: int) -> int:
        """Return the terms of each slice but the last."""
        return round_up(ceil_div(k, self.slices), self.chunk)


def total_rows(problem: QuantizedProblem) -> int:
    """Return the most rows that `x` can have, in all its matrices."""
    return math.prod(problem.x_data.max_shape[:-1])


def tilings(target: Target, problem: QuantizedProblem, terms: Terms) -> Iterator[Tiling]:
    """Yield those that fit a block. They do not depend on where `x` is quantised."""
    most = _MOST_FLOAT32_ROWS if terms.parts > 1 else _MOST_ROWS
    rows, k = min(max(8, ceil_power(total_rows(problem))), most), static(problem.weight.shape[-1])
    _, x_block_width = (problem.multiplied_x and problem.multiplied_x.block) or (1, 1)
    for warps_n in (8, 4, 2, 1):
        for unroll in (2, 1):
            whole = Tiling(terms, rows, warps_n, unroll)
            input_bytes = rows * whole.chunk * max(2, problem.dtype.itemsize)
            if input_bytes > _MOST_INPUT_BYTES or whole.shared_bytes > _MOST_SHARED_BYTES:
                continue
            if whole.chunk % x_block_width:
                continue
            for slices in range(1, _MOST_SLICES + 1 if target.capability == (9, 0) else 2):
                tiling = whole._replace(slices=slices)
                if ceil_div(k, tiling.slice_terms(k)) == slices:
                    yield tiling


def estimate_us(target: Target, problem: QuantizedProblem, tiling: Tiling) -> float:
    """Return the time of the launch."""
    n, k = map(static, problem.weight.shape)
    blocks = ceil_div(n, tiling.tile_n) * tiling.slices * ceil_div(total_rows(problem), tiling.rows)
    waves, chunks = ceil_div(blocks, target.multiprocessors), tiling.slice_terms(k) // tiling.chunk
    rows = min(tiling.rows, total_rows(problem))
    each = 0.2 + tiling.chunk * (tiling.tile_n * (4e-6 + 4.5e-7 * tiling.rows) + rows * 2e-5)
    return waves * (chunks * each + 0.5 * (tiling.slices > 1) + 0.5)
