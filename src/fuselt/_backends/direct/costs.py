"""How long the `direct` kernel takes, and how long the backends after it would.

The constants are least-squares fits to timings of about 1,000 random products on an H200.
"""

from typing import NamedTuple

from fuselt._backends.direct.tiling import Panel, Tiling
from fuselt._dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, HALVES
from fuselt._plan.kernels import THREADS, all_aligned
from fuselt._plan.rival import (
    batched_sum_us,
    library_adds_bias,
    library_has_epilogue,
    unmerged_batches_us,
)
from fuselt._plan.target import Target
from fuselt._planner.rewrites.regrouping import can_fold_with_passes, folding_us
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, round_up, upper
from fuselt._problem.views import View

_LINE_BYTES = 128
_INSTRUCTIONS_PER_TERM = {FLOAT64: 2, COMPLEX64: 4, COMPLEX128: 8}


class Work(NamedTuple):
    """What the launches do."""

    launches: float
    finishing: float  # the steps in which one thread adds up slices
    rounds: float  # of loads, that one thread waits for
    serial: float  # the instructions of one thread
    issued: float  # those of one multiprocessor's warps
    lines: float  # of L1, that one multiprocessor reads
    fetched: float  # the bytes that it has from L2
    memory: float  # microseconds, at the peak rate


_DIRECT_US = Work(1.4, 0.023, 0.23, 2.6e-3, 2.4e-4, 5.7e-4, 8.9e-6, 0.86)  # for each unit


class Rival(NamedTuple):
    """The library, or `hopper`, on one type."""

    launch_us: float
    pass_us: float
    term_us: float
    most_terms: float  # past these it splits K
    slowdown: float  # of its arithmetic, against the GPU's rate
    tile: int


_RIVALS = {
    **dict.fromkeys(HALVES, Rival(1.56, 1.26, 0.0019, 2400, 1.4, 64)),
    FLOAT32: Rival(2.3, 2.0, 0.010, 480, 2.2, 32),
    FLOAT64: Rival(2.35, 1.55, 0.0059, 650, 2.0, 32),
    COMPLEX64: Rival(2.1, 1.9, 0.030, 180, 5.1, 32),
    COMPLEX128: Rival(2.8, 2.05, 0.0060, 1400, 3.4, 32),
}
_LARGE_TILE_SHARE = 0.7  # of that slowdown


def _lines(view: View, panel: Panel, tiles: int, tiling: Tiling) -> float:
    """Return the lines of the cache that a warp reads for one panel from each of some tiles."""
    *_, down, across = (abs(stride) / _LINE_BYTES for stride in view.max_strides)
    loads = panel.rows if panel.along_k else panel.rows // panel.down * tiling.depth
    steps = sorted([(down * panel.rows, tiles), (across * tiling.depth, tiling.lanes)])
    (near, nears), (far, fars) = steps
    each = fars * max(min(1, far), nears * min(1, near))
    return loads * max(1, each)


def _loads(problem: Problem, panel: Panel, tiling: Tiling) -> int:
    """Count a panel's elements, or its vectors in float32, where those cost no more than one."""
    return panel.rows * (1 if panel.along_k and problem.dtype == FLOAT32 else tiling.depth)


def _tiles_among(problem: Problem, tiling: Tiling, items: int) -> tuple[int, int]:
    """Return how many different panels of `a` and of `b` some neighbouring items read."""
    *_, rows, columns = problem.out.max_shape
    down, across = ceil_div(rows, tiling.a.rows), ceil_div(columns, tiling.b.rows)
    inner = down if tiling.goes_down else across
    among = min(items, inner * ceil_div(items, down * across)), ceil_div(items, inner)
    return among if tiling.goes_down else among[::-1]


def work_of(target: Target, problem: Problem, tiling: Tiling) -> Work:
    """Count what the kernel does."""
    (a, b, *_), k, branches = tiling, upper(problem.k), problem.activation.branches
    itemsize, elements = problem.dtype.itemsize, a.rows * b.rows * branches
    blocks = ceil_div(tiling.items * tiling.parts * tiling.slices, THREADS)
    blocks_per_sm = max(1, blocks / target.multiprocessors)
    warps = blocks_per_sm * min(THREADS, tiling.items * tiling.slices + 31) // 32
    rounds = ceil_div(k, tiling.depth * tiling.unroll * tiling.slices * tiling.parts)
    turns = k / (tiling.depth * tiling.slices * tiling.parts)

    a_tiles, b_tiles = _tiles_among(problem, tiling, 32 // tiling.lanes)
    lines = _lines(problem.a, a, a_tiles, tiling) + branches * _lines(problem.b, b, b_tiles, tiling)
    a_tiles, b_tiles = _tiles_among(problem, tiling, THREADS // tiling.slices)
    rows = a_tiles * a.rows + b_tiles * b.rows * branches
    cost = _INSTRUCTIONS_PER_TERM.get(problem.dtype, 1)
    loads = _loads(problem, a, tiling) + branches * _loads(problem, b, tiling)
    serial = tiling.unroll * (tiling.depth * cost * elements + 2 * loads)
    is_sliced = tiling.slices > 1
    finish = 100 + elements * (10 + 3 * tiling.lanes.bit_length() if is_sliced else 20)
    return Work(
        launches=1 + (tiling.parts > 1),
        finishing=is_sliced * (8 + elements + tiling.warps / 4),
        rounds=rounds,
        serial=rounds * serial,
        issued=warps * (rounds * serial + finish),
        lines=warps * (turns * lines + (not is_sliced) * elements * min(32, b.rows * itemsize / 4)),
        fetched=blocks_per_sm * rows * k * itemsize / tiling.parts,
        memory=_memory_us(target, problem),
    )


def _memory_us(target: Target, problem: Problem) -> float:
    return sum(view.max_bytes for _, view in problem.views()) / target.peak_bytes_per_us


def _overlapped(*times: float) -> float:
    return float(sum(time**2 for time in times) ** 0.5)


def direct_us(target: Target, problem: Problem, tiling: Tiling) -> float:
    """Return the time of its launches."""
    work = work_of(target, problem, tiling)
    us = Work(*(amount * price for amount, price in zip(work, _DIRECT_US, strict=True)))
    body = _overlapped(us.rounds + us.serial, us.issued, us.lines, us.fetched, us.memory)
    return us.launches + us.finishing + body


def rival_us(target: Target, problem: Problem) -> float:
    """Return the time of the library or of `hopper`, with the passes that they would need."""
    rival, (m, n, k), is_half = _RIVALS[problem.dtype], problem.max_mnk, problem.dtype in HALVES
    if is_half:
        passes = sum(
            not (all_aligned([view], 8) or all_aligned([view.transposed()], 8))
            for view in (problem.a, problem.b)
        )
        passes += target.capability != (9, 0) and not library_has_epilogue(problem)
    else:
        lacks_bias = not library_adds_bias(problem) and "bias" in problem.epilogue
        passes = lacks_bias or not library_has_epilogue(problem)
    rate = target.tensor_flops_per_us if is_half else target.float32_flops_per_us
    latency, memory = rival.term_us * min(k, rival.most_terms), _memory_us(target, problem)

    def product_us(batches: int, rows: int, latency: float) -> float:
        area = round_up(rows, rival.tile) * round_up(n, rival.tile)
        if min(rows, n) == 1:  # the library has kernels for vectors
            area = max(4 * rows * n, rival.tile**2 // 4)
        has_large_tiles = not is_half and min(rows, n) > 2 * rival.tile
        slowdown = rival.slowdown * (_LARGE_TILE_SHARE if has_large_tiles else 1)
        arithmetic = slowdown * 2 * batches * area * max(k, rival.tile) / rate
        return _overlapped(latency, arithmetic, memory)

    product = product_us(upper(problem.batches), m, max(latency, batched_sum_us(problem)))
    product += 0 if is_half else min(unmerged_batches_us(target, problem))
    if can_fold_with_passes(problem):
        folded = product_us(1, upper(problem.batches) * m, latency)
        product = min(product, folded + folding_us(target, problem))
    return rival.launch_us + rival.pass_us * passes + product
