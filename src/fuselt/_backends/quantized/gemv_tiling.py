"""The types and sizes of quantized_gemv.cu, which must agree with gemv_layout.cuh.

A round is the range of K in one pipeline stage. A phase is the range of K whose scales, and whose
`x` unless it is streamed, are in shared memory at one time.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fuselt._backends.quantized.tile import LayerTile, input_code
from fuselt._dtypes import BFLOAT16, FLOAT16, FLOAT32, HALVES, INT4, INT8, DType
from fuselt._plan.kernels import all_aligned
from fuselt._plan.target import Target
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ceil_div, round_up, static
from fuselt._problem.views import VECTOR_BYTES

WIDEST_INPUT_BLOCK = 256  # the most elements of `x` per scale that one warp can quantise

_LEAST_INT4_GROUP = 16
_ROWS = (1, 4, 8, 16, 32)  # the choices for the rows of `x` per block
_SLICES = (1, 2, 3, 4, 7, 8)  # the choices for the blocks per cluster, which split K
_WARP_SHAPES = ((2, 64), (1, 128), (2, 128))  # each warp's `tiles` and `row_bytes`
# The shared memory per block, by its number of warps: on any GPU from compute capability 8.0, and
# on Hopper.
_SHARED_BYTES, _HOPPER_SHARED_BYTES = {8: 96 << 10}, {8: 110 << 10, 16: 224 << 10}


class MmaTypes(NamedTuple):
    """How the operands are fed to `mma.sync`."""

    term: DType  # the type that the tensor cores take
    parts: int  # the values per element of `x`: a float32 is split into three bfloat16
    load_bytes: int  # the bytes of the weight that each lane loads in one step
    step: int  # the length along K over which no scale changes

    @classmethod
    def of(cls, problem: QuantizedProblem) -> "MmaTypes | None":
        """Return the types, or None if the scales change along K within one MMA."""
        x, weight, code = problem.multiplied_x, problem.weight.scheme, input_code(problem)
        term = code if code in HALVES else BFLOAT16 if code == FLOAT32 else FLOAT16
        widths = (scheme.block[1] for scheme in (x, weight) if scheme and scheme.block)
        step = math.gcd(4 * VECTOR_BYTES * weight.codes_per_byte, *widths)
        if code == weight.format == INT8 and step == 4 * VECTOR_BYTES:
            term = INT8
        # The kernel runs a pair of MMAs twice, with half of `x` zeroed, to give it two scales.
        # That needs codes that are all finite.
        is_halved = step == _LEAST_INT4_GROUP and weight.format == INT4 and x is None
        loaded = step * (1 + is_halved)
        if loaded * term.itemsize < 4 * VECTOR_BYTES:
            return None
        return cls(term, 3 if code == FLOAT32 else 1, loaded // 4 // weight.codes_per_byte, step)


class GemvTiling(NamedTuple):
    """How quantized_gemv.cu divides its work."""

    types: MmaTypes
    tile: LayerTile
    tiles: int  # the tiles of 16 weight rows per warp
    row_bytes: int  # the bytes that a warp reads from each weight row in one round
    streams_input: bool  # `x` is loaded with each round, rather than once per phase
    stages: int
    phase_k: int = 0
    shared_bytes: int = 0

    def __str__(self) -> str:
        x = "streamed" if self.streams_input else "staged"
        return f"{self.tile}, {self.stages} stages of {self.tiles}x{self.row_bytes}, x {x}"


def has_step_scales(problem: QuantizedProblem) -> bool:
    """Return True if scales are applied after each step along K, rather than once at the end."""
    x = problem.multiplied_x
    return not problem.weight.scheme.scales_sums or bool(x and x.block)


def _memory(problem: QuantizedProblem, tiling: GemvTiling, round_k: int) -> tuple[int, int]:
    """Return the shared memory of the ring buffers, and what each round adds to a phase's."""
    types, tile, x, weight = tiling.types, tiling.tile, problem.multiplied_x, problem.weight.scheme
    input_round = types.parts * tile.rows * round_k * types.term.itemsize
    scales = (not weight.scales_sums) * (tile.n + 2) * 8 + bool(x and x.block) * tile.rows * 4
    stage = tile.shares * tile.n * tiling.row_bytes
    phased = round_k // types.step * scales
    if tiling.streams_input:
        return tiling.stages * (stage + input_round), phased
    return tiling.stages * stage, phased + input_round


def _cut(
    problem: QuantizedProblem, tiling: GemvTiling, slices: int, budget: int
) -> GemvTiling | None:
    """Split K into `slices`, and cut each into the fewest phases that fit in `budget` bytes."""
    x, weight, k = problem.multiplied_x, problem.weight.scheme, static(problem.weight.shape[-1])
    round_k = tiling.tile.shares * tiling.row_bytes * weight.codes_per_byte
    multiple = max(round_k, math.gcd(WIDEST_INPUT_BLOCK, x.block[1]) if x and x.block else 1)
    rings, phased = _memory(problem, tiling, round_k)
    tile = tiling.tile._replace(split_length=round_up(ceil_div(k, slices), multiple))
    most = (budget - rings) // max(1, phased) * round_k // multiple * multiple
    if most <= 0 or tile.totals_bytes > budget or ceil_div(k, tile.split_length) != slices:
        return None
    phase_k = round_up(ceil_div(tile.split_length, ceil_div(tile.split_length, most)), multiple)
    size = max(rings + phase_k // round_k * phased, tile.totals_bytes)
    return tiling._replace(tile=tile, phase_k=phase_k, shared_bytes=size)


def tilings(target: Target, problem: QuantizedProblem, types: MmaTypes) -> Iterator[GemvTiling]:
    """Yield the tilings that fit in a block, whichever kernel quantises `x`."""
    is_hopper, x = target.capability == (9, 0), problem.x_data
    is_plain = input_code(problem) in HALVES and problem.weight.order is None
    modes = (True, False) if is_plain and x.ndim == 2 and all_aligned([x], 8) else (False,)
    most = _ROWS[-2] if types.parts > 1 else _ROWS[-1]
    rows = next(rows for rows in _ROWS if rows >= min(problem.max_mnk[0], most))
    budgets = _HOPPER_SHARED_BYTES if is_hopper else _SHARED_BYTES
    # Scales that change along K need a second set of accumulators. With the most rows, two tiles
    # per warp then spill registers, and take 3% to 47% longer on Hopper than one tile.
    is_tight = rows == _ROWS[-1] and has_step_scales(problem)
    shapes = [(tiles, size) for tiles, size in _WARP_SHAPES if tiles == 1 or not is_tight]
    for warps, warps_n, (tiles, row_bytes), streams, stages in itertools.product(
        budgets, (1, 2, 4, 8), shapes, modes, (2, 3)
    ):
        tile = LayerTile(rows, 16 * tiles * warps_n, 32 * warps, warps // warps_n)
        if tile.n >= 16 * problem.epilogue.activation.branches:
            whole = GemvTiling(types, tile, tiles, row_bytes, streams, stages)
            counts = _SLICES if is_hopper else (1,)
            yield from filter(None, (_cut(problem, whole, c, budgets[warps]) for c in counts))
