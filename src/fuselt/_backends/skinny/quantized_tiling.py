"""The types and sizes of quantized_gemv.cu. quantized_tile.cuh has the same sums."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fuselt._dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, INT8, DType
from fuselt._plan.kernels import all_aligned
from fuselt._plan.target import Target
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ceil_div, round_up, static
from fuselt._problem.views import VECTOR_BYTES

WIDEST_INPUT_BLOCK = 256  # that one warp holds, and so can quantise

_ROWS = (1, 4, 8, 16, 32, 64)  # of `x`, in a block
_MOST_MMA_ROWS = 16  # more take wgmma, which reads `x` once for four warps
_SLICES = (1, 2, 3, 4, 7, 8)  # the blocks of a cluster
# By the block's warps. Every GPU from compute capability 8.0 has the first, and Hopper the others.
_SHARED_BYTES, _HOPPER_SHARED_BYTES = {8: 96 << 10}, {8: 110 << 10, 16: 224 << 10}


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
    warps: int
    warps_n: int
    tiles: int  # of 16 weight rows, in a warp
    row_bytes: int  # that it takes of each in a round
    streams_input: bool  # else `x` is staged for each phase
    uses_wgmma: bool
    stages: int
    slice_terms: int = 0
    phase_terms: int = 0
    shared_bytes: int = 0

    @property
    def tile_n(self) -> int:
        """The weight's rows in a block."""
        return 16 * self.tiles * self.warps_n

    def grid(self, problem: QuantizedProblem) -> tuple[int, int, int]:
        """Return the slices of K, and the blocks across the weight's rows and down those of `x`."""
        n, k = map(static, problem.weight.shape)
        down = ceil_div(total_rows(problem), self.rows)
        return ceil_div(k, self.slice_terms), ceil_div(n, self.tile_n), down


def total_rows(problem: QuantizedProblem) -> int:
    """Return the most rows that `x` can have, in all its matrices."""
    return math.prod(problem.x_data.max_shape[:-1])


def _memory(problem: QuantizedProblem, tiling: Tiling, round_terms: int) -> tuple[int, int]:
    """Return the shared memory of the rings, and that of each round of a phase."""
    terms, rows, x, weight = tiling.terms, tiling.rows, problem.multiplied_x, problem.weight.scheme
    input_round = terms.parts * rows * round_terms * terms.term.itemsize
    scales = (not weight.scales_sums) * (tiling.tile_n + 2) * 8 + bool(x and x.block) * rows * 4
    stage = tiling.warps * 16 * tiling.tiles * tiling.row_bytes
    phased = round_terms // terms.step * scales
    if tiling.streams_input:
        return tiling.stages * (stage + input_round), phased
    return tiling.stages * stage, phased + input_round


def _totals_bytes(problem: QuantizedProblem, tiling: Tiling, slices: int) -> int:
    """Return the shared memory in which a block receives its share of the cluster's totals."""
    branches = problem.epilogue.activation.branches
    slots = ceil_div(tiling.tile_n // branches // 16 * ceil_div(tiling.rows, 8), slices)
    return slots * branches * slices * tiling.warps // tiling.warps_n * 32 * VECTOR_BYTES


def _cut(problem: QuantizedProblem, tiling: Tiling, slices: int, budget: int) -> Tiling | None:
    """Cut K in that many slices, and each in the fewest phases that fit the shared memory."""
    x, weight, k = problem.multiplied_x, problem.weight.scheme, static(problem.weight.shape[-1])
    round_terms = tiling.warps // tiling.warps_n * tiling.row_bytes * weight.codes_per_byte
    multiple = max(round_terms, math.gcd(WIDEST_INPUT_BLOCK, x.block[1]) if x and x.block else 1)
    rings, phased = _memory(problem, tiling, round_terms)
    slice_terms = round_up(ceil_div(k, slices), multiple)
    most = (budget - rings) // max(1, phased) * round_terms // multiple * multiple
    totals = _totals_bytes(problem, tiling, slices)
    if most <= 0 or totals > budget or ceil_div(k, slice_terms) != slices:
        return None
    phase_terms = round_up(ceil_div(slice_terms, ceil_div(slice_terms, most)), multiple)
    size = max(rings + phase_terms // round_terms * phased, totals)
    return tiling._replace(slice_terms=slice_terms, phase_terms=phase_terms, shared_bytes=size)


def tilings(target: Target, problem: QuantizedProblem, terms: Terms) -> Iterator[Tiling]:
    """Yield those that fit a block. They do not depend on where `x` is quantised."""
    is_hopper = target.capability == (9, 0)
    x = problem.x_data
    can_stream = (
        terms.input_code in HALVES
        and x.ndim == 2
        and all_aligned([x], 8)
        and problem.weight.order is None
    )
    has_wgmma = is_hopper and can_stream
    most = _ROWS[-1] if has_wgmma else _MOST_MMA_ROWS if terms.parts > 1 else _ROWS[-2]
    rows = next(rows for rows in _ROWS if rows >= min(total_rows(problem), most))
    uses_wgmma = has_wgmma and rows > _MOST_MMA_ROWS
    budgets = _HOPPER_SHARED_BYTES if is_hopper else _SHARED_BYTES
    widths = (4, 8, 16) if uses_wgmma else (1, 2, 4, 8)
    shapes = ((1, 64), (1, 128)) if uses_wgmma else ((2, 64), (1, 128), (2, 128))
    modes = (True,) if uses_wgmma else (True, False) if can_stream else (False,)
    for warps, warps_n, (tiles, row_bytes), streams, stages in itertools.product(
        budgets, widths, shapes, modes, (2, 3, 4)
    ):
        whole = Tiling(terms, rows, warps, warps_n, tiles, row_bytes, streams, uses_wgmma, stages)
        if whole.tile_n >= 16 * problem.epilogue.activation.branches:
            cuts = (
                _cut(problem, whole, slices, budgets[warps])
                for slices in (_SLICES if is_hopper else (1,))
            )
            yield from filter(None, cuts if warps_n <= warps else ())
