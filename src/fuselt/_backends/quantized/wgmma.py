"""The Hopper kernel for a float16, bfloat16 or 8-bit `x` times a quantised weight."""

import math
from collections.abc import Iterator
from pathlib import Path

from fuselt._backends.quantized.tile import add_launch, input_code, is_compact, layer_work
from fuselt._backends.quantized.wgmma_tiling import (
    LEAST_STEP,
    WgmmaTiling,
    could_quantize,
    held_vectors,
    step_of,
    tilings,
    warps_per_row,
)
from fuselt._dtypes import FLOAT8S, FLOAT64, HALVES
from fuselt._jit.arguments import TensorMap
from fuselt._jit.wgmma import SWIZZLE_BYTES, wgmma_source
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import all_aligned, suits_tma
from fuselt._plan.target import Target
from fuselt._plan.work import Work
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ceil_div

GATHERS_X = False  # TMA cannot permute the columns of `x` to match a reordered weight

_MOST_ROWS = 2048  # the weight is read and decoded again for every 128 rows
_MOST_ROWS_OF_CODES = 64  # beyond this, an 8-bit GEMM is compute-bound and needs wider tiles


def _supports(target: Target, problem: QuantizedProblem) -> bool:
    x, weight, scheme = problem.x_data, problem.weight, problem.multiplied_x
    if target.capability != (9, 0) or weight.order is not None:
        return False
    if not (x.ndim == 2 and suits_tma(x) and suits_tma(weight.data)):
        return False
    if scheme is None:
        return (
            x.dtype in HALVES and step_of(problem) >= LEAST_STEP and weight.scale.dtype != FLOAT64
        )
    if not (scheme.scales_sums and weight.scheme.scales_sums):
        return False
    is_loadable = x.dtype in HALVES and all_aligned([x], 8) and is_compact(x)
    return not problem.x_scheme or (could_quantize(problem) and is_loadable)


def tilings_for(context: Context, problem: QuantizedProblem) -> Iterator[WgmmaTiling]:
    """Yield the tilings with which the kernel can run `problem`."""
    most_rows = _MOST_ROWS_OF_CODES if problem.multiplied_x else _MOST_ROWS
    if _supports(context.target, problem) and problem.max_mnk[0] <= most_rows:
        every = tilings(context.target, problem)
        yield from (each for each in every if each.tile.is_allowed(context, problem))


def work(target: Target, problem: QuantizedProblem, tiling: WgmmaTiling) -> Work:
    """Count what the kernel does, for the busiest SM."""
    tile, weight, code = tiling.tile, problem.weight.scheme, input_code(problem)
    splits, rows, k = tile.grid(problem)[0], min(tile.rows, problem.max_mnk[0]), tile.split_length
    blocks = tile.blocks_per_sm(target, problem)
    waves, quantizes = ceil_div(blocks, tiling.blocks), could_quantize(problem)
    decodes, stages = problem.multiplied_x is None, waves * k / tiling.stage_k
    own_k, codes = waves * k / tile.shares, blocks * k * tile.n  # `own_k` is per warpgroup
    results = waves * rows * tile.n / tile.workers
    scales_each_step = not weight.scales_sums or code in FLOAT8S
    # Under PDL the next launch starts beside this one, unless this one fills the GPU.
    is_full = 2 * math.prod(tile.grid(problem)) > tiling.blocks * target.sm_count
    serial = {
        "launch": 1,
        "alone": tiling.blocks == 1,
        "full": is_full,
        "full rows": is_full * tile.rows,
        "full stage": is_full * tiling.stage_bytes(problem, rows),
        "split rows": (splits > 1) * results * tile.shares,
        "waves": waves,
        "staging x": held_vectors(problem, tile) * tiling.blocks if quantizes else 0,
        "clusters": waves * math.log2(splits),
        "partial sums": results * tile.shares,
        "results": results / splits,
        "quantised": quantizes * blocks * rows * k / tile.workers,
        "exposed bytes": codes / weight.codes_per_byte,
    }
    warpgroup = {
        "stages": stages,
        "steps": own_k / step_of(problem),
        "own codes": decodes * own_k,
        "own products": own_k * tile.rows * code.itemsize,
    }
    arithmetic = {
        "codes": decodes * codes,
        "crowded codes": (decodes and blocks < tiling.blocks) * codes,  # two blocks may share an SM
        "FP8 codes": (decodes and weight.format in FLOAT8S) * codes,
        "products": codes * tile.rows * code.itemsize,
        "scaled sums": scales_each_step * codes * tile.rows / step_of(problem),
    }
    loads = {
        "code bytes": codes / weight.codes_per_byte,
        "bytes of x": (not quantizes) * blocks * k * rows * code.itemsize,
    }
    latency = {"round trips": stages / (tiling.memory(problem, quantizes=quantizes).stages - 1)}
    resources = warpgroup, arithmetic, loads, latency
    run_bytes = tiling.stage_k // weight.codes_per_byte
    kernel = "quantized_wgmma " + ("weight-only" if decodes else "codes")
    return layer_work(target, problem, kernel, serial, *resources, run_bytes=run_bytes)


def emit(builder: Builder, problem: QuantizedProblem, tiling: WgmmaTiling) -> None:
    """Add the launch."""
    tile, weight, term = tiling.tile, problem.weight, input_code(problem)
    quantizes, branches = problem.x_scheme is not None, problem.epilogue.activation.branches
    memory = tiling.memory(problem, quantizes=quantizes)
    code_bytes = min(SWIZZLE_BYTES, tiling.stage_k // weight.scheme.codes_per_byte)
    codes_map = TensorMap.of_matrices(weight.data, (tile.n // branches, code_bytes))
    # TMA is slow to zero-fill out-of-bounds rows. Their results are never stored, so skip them.
    x_rows = 0 if quantizes else min(tile.rows, problem.max_mnk[0])
    x_box = (x_rows, SWIZZLE_BYTES // term.itemsize)
    if term in HALVES:
        wgmma = wgmma_source(term, term, tile.rows, ("registers", "k-major"))
    else:
        wgmma = wgmma_source(weight.scheme.format, term, tile.rows, ("k-major", "k-major"))
    add_launch(
        builder,
        Path(__file__).with_name("quantized_wgmma.cu"),
        problem,
        tile,
        work(builder.target, problem, tiling),
        term=term,
        threads=tile.workers + 128,
        shared_bytes=memory.total_bytes,
        constants={
            "SUMS_BY_STEP": not weight.scheme.scales_sums or term in FLOAT8S,
            "STEP": step_of(problem),
            "STAGE_K": tiling.stage_k,
            "STAGES": memory.stages,
            "BLOCKS": tiling.blocks,
            "HELD_VECTORS": held_vectors(problem, tile) if quantizes else 1,
        },
        arguments={
            "codes_map": codes_map,
            "x_map": codes_map if quantizes else TensorMap.of_matrices(problem.x_data, x_box),
            "stage_bytes": tiling.stage_bytes(problem, x_rows),
            "warps_per_row_log2": warps_per_row(problem, tile).bit_length() - 1 if quantizes else 0,
        },
        preamble=wgmma,
    )
