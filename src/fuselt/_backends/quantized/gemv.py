"""The kernel for a few rows of `x` times a quantised weight, from compute capability 8.0 on.

gemv_layout.cuh defines the phases, rounds and steps into which the kernel divides K.
"""

import math
from collections.abc import Iterator
from pathlib import Path

from fuselt._backends.quantized.gemv_tiling import (
    WIDEST_INPUT_BLOCK,
    GemvTiling,
    MmaTypes,
    has_step_scales,
    tilings,
)
from fuselt._backends.quantized.tile import add_launch, is_compact, layer_work
from fuselt._dtypes import INT4
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import all_aligned
from fuselt._plan.target import Target
from fuselt._plan.work import Work
from fuselt._problem.quantized import Coded, QuantizedProblem
from fuselt._problem.sizes import ceil_div, round_up
from fuselt._problem.views import VECTOR_BYTES

GATHERS_X = True  # the kernel itself permutes the columns of `x` to match a reordered weight

# The most rows that the kernel quantises itself; every block repeats that work.
_MOST_QUANTIZED_ROWS = 16
_MOST_ROWS = 128  # the weight is read again for every 32 rows
_WARPS_PER_SM = 16


def _reads_x(problem: QuantizedProblem) -> bool:
    x, scheme = problem.x, problem.multiplied_x
    if scheme is None:
        return True
    height, width = scheme.block or (1, 1)
    if isinstance(x, Coded):
        return scheme.format != INT4 and height == 1 and problem.weight.order is None
    is_held = WIDEST_INPUT_BLOCK % width == 0 and problem.weight.order is None
    return is_held and problem.max_mnk[0] <= _MOST_QUANTIZED_ROWS


def tilings_for(context: Context, problem: QuantizedProblem) -> Iterator[GemvTiling]:
    """Yield the tilings with which the kernel can run `problem`."""
    types = MmaTypes.of(problem)
    if types is None or not _reads_x(problem) or problem.max_mnk[0] > _MOST_ROWS:
        return
    if is_compact(problem.x_data) and is_compact(problem.weight.data):
        every = tilings(context.target, problem, types)
        yield from (tiling for tiling in every if tiling.tile.is_allowed(context, problem))


def work(target: Target, problem: QuantizedProblem, tiling: GemvTiling) -> Work:
    """Count what the kernel does, for the busiest SM."""
    tile, warps = tiling.tile, tiling.tile.workers // 32
    rows, splits, k = min(tile.rows, problem.max_mnk[0]), tile.grid(problem)[0], tile.split_length
    blocks = tile.blocks_per_sm(target, problem)
    waves = ceil_div(blocks, _WARPS_PER_SM // warps)
    round_k = tile.shares * tiling.row_bytes * problem.weight.scheme.codes_per_byte
    rounds, codes = waves * k / round_k, blocks * k * tile.n
    fragments = waves * ceil_div(tile.n // 16 * ceil_div(rows, 8), splits * warps)  # per warp
    staged = (not tiling.streams_input) * blocks * rows * k / 32 / _WARPS_PER_SM  # per thread
    repeats = 4 * tiling.types.load_bytes * problem.weight.scheme.codes_per_byte / tiling.types.step
    products = codes * repeats * round_up(tile.rows, 8) * tiling.types.parts
    serial = {
        "launch": 1,
        "waves": waves,
        "clusters": waves * math.log2(splits),
        "phases": waves * ceil_div(k, tiling.phase_k),
        "fragments": fragments,
        "partial sums": fragments * splits * tile.shares,
        "staged": staged,
        "quantised": staged * (problem.multiplied_x is not None),
    }
    latency = {
        "round trips": rounds / (tiling.stages - 1),
        "own codes": rounds * round_k / tile.shares * tiling.tiles,
        "barriers": rounds * tiling.streams_input,
    }
    issue = {
        "codes": codes * repeats,
        "scale steps": codes / tiling.types.step * (not problem.weight.scheme.scales_sums),
        "products": products,
        "reads of x": products / tiling.tiles,
        "streamed": tiling.streams_input * blocks * rows * k,
    }
    return layer_work(
        target, problem, "quantized_gemv", serial, latency, issue, run_bytes=tiling.row_bytes
    )


def emit(builder: Builder, problem: QuantizedProblem, tiling: GemvTiling) -> None:
    """Add the launch."""
    x, types = problem.x_data, tiling.types
    vector = VECTOR_BYTES // min(x.dtype.itemsize, types.term.itemsize)
    add_launch(
        builder,
        Path(__file__).with_name("quantized_gemv.cu"),
        problem,
        tiling.tile,
        work(builder.target, problem, tiling),
        term=types.term,
        threads=tiling.tile.workers,
        shared_bytes=tiling.shared_bytes,
        constants={
            "HAS_ORDER": problem.weight.order is not None,
            "INPUT_ALIGNED": all_aligned([x], vector),
            "SUMS_BY_STEP": has_step_scales(problem) or types.parts > 1,
            "LOAD_BYTES": types.load_bytes,
            "SCALE_K": types.step,
            "TILES": tiling.tiles,
            "ROW_BYTES": tiling.row_bytes,
            "STAGES": tiling.stages,
            "STREAMS_INPUT": tiling.streams_input,
        },
        arguments={"phase_k": tiling.phase_k},
    )
