"""What direct.cu does under one tiling."""

from fuselt._backends.direct.tiles import has_many_alignments
from fuselt._backends.direct.tiling import LINE_BYTES, SECTOR_BYTES, Panel, Tiling
from fuselt._dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64
from fuselt._plan.kernels import THREADS
from fuselt._plan.target import Target
from fuselt._plan.work import Reuse, Work, activation_instructions, product_work, type_label
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, upper
from fuselt._problem.views import VECTOR_BYTES, View

_INSTRUCTIONS_PER_PRODUCT = {FLOAT64: 2, COMPLEX64: 4, COMPLEX128: 8}


def _lines(view: View, panel: Panel, tiles: int, tiling: Tiling) -> float:
    """Return the cache lines that a warp reads, for one panel from each of `tiles` tiles."""
    *_, down, across = (abs(stride) / LINE_BYTES for stride in view.max_strides)
    loads = panel.rows if panel.along_k else panel.rows // panel.down * tiling.depth
    steps = sorted([(down * panel.rows, tiles), (across * tiling.depth, tiling.lanes)])
    (near, nears), (far, fars) = steps
    each = fars * max(min(1, far), nears * min(1, near))
    return loads * max(1, each)


def _loads(problem: Problem, panel: Panel, tiling: Tiling) -> int:
    """Count a panel's elements. A float32 vector counts as one, since it needs no unpacking."""
    return panel.rows * (1 if panel.along_k and problem.dtype == FLOAT32 else tiling.depth)


def _panels_among(problem: Problem, tiling: Tiling, tiles: int) -> tuple[int, int]:
    """Return how many different panels of `a` and of `b` some neighbouring tiles read."""
    *_, rows, columns = problem.out.max_shape
    down, across = ceil_div(rows, tiling.a.rows), ceil_div(columns, tiling.b.rows)
    inner = down if tiling.goes_down else across
    among = min(tiles, inner * ceil_div(tiles, down * across)), ceil_div(tiles, inner)
    return among if tiling.goes_down else among[::-1]


def _sectors(problem: Problem, tiling: Tiling) -> float:
    """Return how many sectors are written, counting each once for every store that touches it."""
    out, (_, b, *_) = problem.out, tiling
    itemsize, run = out.dtype.itemsize, 1  # `run` counts the adjacent elements in a warp's store
    if out.is_column_major:
        run = 32 // tiling.a.rows if tiling.goes_down else 1
    elif tiling.slices > 1:
        run = b.rows if tiling.goes_down else b.rows * THREADS // tiling.slices
    elif b.rows * itemsize % VECTOR_BYTES == 0 and out.alignment() == VECTOR_BYTES:
        run = b.rows if tiling.goes_down or b.rows * itemsize > VECTOR_BYTES else 32
    elif not tiling.goes_down:
        run = max(1, SECTOR_BYTES // itemsize // b.rows)
    return out.max_elements / min(run, SECTOR_BYTES / itemsize)


def direct_work(target: Target, problem: Problem, tiling: Tiling) -> Work:
    """Count what the kernel does, for the busiest SM."""
    (a, b, *_), k, branches = tiling, upper(problem.k), problem.activation.branches
    elements, is_sliced = a.rows * b.rows * branches, tiling.slices > 1
    blocks = ceil_div(tiling.items * tiling.parts * tiling.slices, THREADS)
    blocks_per_sm = max(1, blocks / target.sm_count)
    warps = blocks_per_sm * min(THREADS, tiling.items * tiling.slices + 31) // 32
    rounds = ceil_div(k, tiling.depth * tiling.unroll * tiling.slices * tiling.parts)
    turns = k / (tiling.depth * tiling.slices * tiling.parts)

    of_a, of_b = _panels_among(problem, tiling, 32 // tiling.lanes)
    lines = _lines(problem.a, a, of_a, tiling) + branches * _lines(problem.b, b, of_b, tiling)
    by_columns = (view for view in (problem.a, problem.b) if view.is_column_major)
    scatters = tiling.lanes > 1 and any(view.max_strides[-1] >= LINE_BYTES for view in by_columns)
    of_a, of_b = _panels_among(problem, tiling, THREADS // tiling.slices)
    block_rows = of_a * a.rows + of_b * b.rows * branches
    products = tiling.depth * elements * _INSTRUCTIONS_PER_PRODUCT.get(problem.dtype, 1)
    loads = _loads(problem, a, tiling) + branches * _loads(problem, b, tiling)
    activation = activation_instructions(problem.epilogue, problem.out.dtype)
    results = warps * elements / tiling.slices
    serial = {
        "launch": 1,
        "sliced": is_sliced,
        "batched": len(problem.batch_shape),
        "unrolled loads": tiling.unroll * (a.rows + b.rows * branches) * min(warps, 8),
        "sliced elements": is_sliced * elements,
        "sliced warps": is_sliced * tiling.warps,
        "epilogue arrays": sum(1 for _ in problem.epilogue.arrays()),
        "one activation": activation,
        "one round": tiling.unroll * (products + loads),
    }
    latency = {
        "rounds": rounds,
        "waves": blocks_per_sm * (rounds + 1),
        "rounds of the busiest SM": ceil_div(blocks, target.sm_count) * rounds * elements,
        "own loads": rounds * tiling.unroll * loads,
        "own lines": turns * lines,
    }
    issue = {
        "warps": warps,
        "products": warps * rounds * tiling.unroll * products,
        "loads": warps * rounds * tiling.unroll * loads,
        "shuffles": warps * elements * (tiling.lanes.bit_length() - 1),
        "results": results,
        "sliced results": results * is_sliced * (20 + tiling.warps),
        "activation": results * activation,
    }
    l1 = {
        "lines": warps * turns * lines,
        "scattered lines": warps * turns * lines * scatters,
        "sectors": _sectors(problem, tiling) / min(blocks, target.sm_count),
    }
    l2 = {"fetched bytes": blocks_per_sm * block_rows * k * problem.dtype.itemsize / tiling.parts}
    kernel = f"direct {type_label(problem.dtype)}"
    counts = serial, latency, issue, l1, l2
    work = product_work(target, problem, kernel, *counts, is_specialised=not tiling.is_general)
    is_rare = has_many_alignments(problem) and upper(problem.m) > 1 and not tiling.is_general
    return work._replace(reuse=Reuse.RARE) if is_rare else work
