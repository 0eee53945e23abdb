"""Adding the launch of direct.cu to a plan, followed by sum_parts.cu if blocks split K."""

import math
from pathlib import Path

from fuselt._backends.direct.direct_work import direct_work
from fuselt._backends.direct.tiling import Tiling
from fuselt._jit.arguments import Matrix
from fuselt._passes.split_k import summed_in_parts
from fuselt._plan.builder import Builder
from fuselt._plan.calibration import estimate_us
from fuselt._plan.kernels import THREADS, add_product_kernel, all_aligned, vector_arrays
from fuselt._plan.steps import LaunchShape
from fuselt._plan.target import Target
from fuselt._plan.work import Work
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div
from fuselt._problem.views import VECTOR_BYTES

_LONG_US = 5.0


def triggers_early(target: Target, blocks: int, work: Work) -> bool:
    """Return True if a launch should let the next kernel start before it ends (PDL).

    That saves about 0.25 us. But the next kernel's blocks then go wherever there is room, so some
    SMs may get two while others get none, which can make that kernel 50% slower.
    """
    return estimate_us(target, work) < _LONG_US or 2 * blocks <= target.sm_count


def add_launches(builder: Builder, problem: Problem, tiling: Tiling) -> None:
    """Add the launch, and a second that adds up the partial sums if blocks split K."""
    work = direct_work(builder.target, problem, tiling)
    if tiling.parts == 1:
        _multiply(builder, problem, tiling, work)
        return
    with summed_in_parts(builder, problem, tiling.parts) as partial:
        _multiply(builder, partial, tiling, work)


def _multiply(builder: Builder, problem: Problem, tiling: Tiling, work: Work) -> None:
    block_items, is_sliced = THREADS // tiling.slices, tiling.slices > 1
    (a, b, *_), (*batch, rows, columns) = tiling, problem.out.max_shape
    items = math.prod(batch) * ceil_div(rows, a.rows) * ceil_div(columns, b.rows)
    blocks = ceil_div(items, block_items)
    is_simple = is_sliced or tiling.is_general
    has_vectors = not is_simple and b.rows * problem.out.dtype.itemsize % VECTOR_BYTES == 0
    add_product_kernel(
        builder,
        Path(__file__).with_name("direct.cu"),
        LaunchShape((blocks, 1, 1), (tiling.lanes, block_items, tiling.warps)),
        problem,
        work,
        constants={
            "Source": problem.dtype,
            "ALIGNED": has_vectors and all_aligned(vector_arrays(problem.epilogue), b.rows),
            "TILE_M": a.rows,
            "TILE_N": b.rows,
            "DEPTH": tiling.depth,
            "UNROLL": tiling.unroll,
            "A_ALONG_K": a.along_k,
            "A_DOWN": a.down,
            "B_ALONG_K": b.along_k,
            "B_DOWN": b.down,
            "IS_SLICED": is_sliced,
            "IS_IN_PARTS": tiling.parts > 1,
        },
        arguments={
            "a": Matrix.of(problem.a),
            "b": Matrix.of(problem.b),
            "k": problem.k,
            "goes_down": int(tiling.goes_down),
            "triggers_early": int(triggers_early(builder.target, blocks, work)),
        },
    )
