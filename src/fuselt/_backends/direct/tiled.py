"""Adding the launch of tiled.cu to a plan."""

from pathlib import Path

from fuselt._backends.direct.launch import triggers_early
from fuselt._backends.direct.tiled_work import TiledWork
from fuselt._backends.direct.tiles import SUMS_PADDING, SharedMemory, TiledLayout, blocks_per_sm
from fuselt._jit.arguments import Matrix
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import THREADS, add_product_kernel
from fuselt._plan.steps import LaunchShape
from fuselt._problem.problem import Problem


def add_launch(builder: Builder, problem: Problem, layout: TiledLayout) -> None:
    """Add the kernel."""
    (tile, a, b, width, _), dtype = layout, problem.dtype
    shared, stage_k = SharedMemory.of(layout, dtype), tile.stage_k(dtype)
    work = TiledWork(builder.target, problem)(layout)
    add_product_kernel(
        builder,
        Path(__file__).with_suffix(".cu"),
        LaunchShape((tile.count(problem), 1, 1), (THREADS, 1, 1), shared_bytes=shared.total_bytes),
        problem,
        work,
        constants={
            "Source": dtype,
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "TILE_K": stage_k,
            "WARP_M": tile.warp_m,
            "WARP_N": tile.warp_n,
            "A_K_MAJOR": a.is_k_major,
            "A_WIDTH": a.width,
            "A_PITCH": a.shape(tile.m, stage_k, dtype)[1],
            "B_K_MAJOR": b.is_k_major,
            "B_WIDTH": b.width,
            "B_PITCH": b.shape(tile.n, stage_k, dtype)[1],
            "SUMS_PITCH": tile.n + SUMS_PADDING,
            "STAGES": shared.stages,
            "SHARED_BYTES": shared.total_bytes,
            "BLOCKS_PER_SM": blocks_per_sm(tile, dtype),
            "VECTOR_WIDTH": width,
            "ALIGNED": width > 1,
            "WRITES_DOWN": problem.out.is_column_major,
        },
        arguments={
            "a": Matrix.of(problem.a),
            "b": Matrix.of(problem.b),
            "k": problem.k,
            "triggers_early": int(triggers_early(builder.target, tile.count(problem), work)),
        },
    )
