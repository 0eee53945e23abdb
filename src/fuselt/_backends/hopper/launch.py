"""Adding the launch, for a problem whose matrices TMA can read."""

from pathlib import Path

from fuselt._backends.hopper.tiles import PATCH_ROWS, SLAB, SWIZZLE_BYTES, SharedMemory, Tile
from fuselt._backends.hopper.wgmma import wgmma_source
from fuselt._jit.arguments import TensorMap
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import add_product_kernel, all_aligned
from fuselt._plan.steps import LaunchShape
from fuselt._problem.epilogue import role_of
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, static, upper
from fuselt._problem.views import VECTOR_BYTES, View

_THREADS = 384


def _tensor_map(view: View, box: tuple[int, int]) -> TensorMap:
    while len(view.shape) < 4:
        view = view.with_new_axis(-1 - len(view.shape))
    view = view.broadcast(view.shape)
    return TensorMap.of(view, (1, 1, *box), box[1] * view.dtype.itemsize)


def add_launch(builder: Builder, problem: Problem, tile: Tile, config) -> None:
    epilogue, out, a, b = problem.epilogue, problem.out, problem.a, problem.b
    cluster = config.cluster
    result_n, tile_k = tile.n // problem.activation.branches, SWIZZLE_BYTES // a.dtype.itemsize
    patch = config.patch or (64 if out.dtype.itemsize == 2 and result_n % 64 == 0 else 32)
    memory = SharedMemory.of(tile, patch * out.dtype.itemsize, config)
    a_is_k_major, b_is_k_major = a.has_contiguous_rows, b.has_contiguous_rows
    stores = [out]
    if z := epilogue.array("saved_z"):
        width = static(out.shape[-1])
        stores += [z.sliced(-1, i * width, (i + 1) * width) for i in range(problem.activation.branches)]
    by_tma = all_aligned(stores, VECTOR_BYTES // out.dtype.itemsize)
    inputs = {n: v for n, v in epilogue.arrays() if not role_of(n).is_output}
    vectors = {n for n, v in inputs.items() if v.strides[-2] == 0}
    a_map = _tensor_map(a, (tile.m, tile_k)) if a_is_k_major else _tensor_map(a.transposed(), (tile_k, SLAB))
    b_map = _tensor_map(b, (tile.n // 2, tile_k)) if b_is_k_major else _tensor_map(b.transposed(), (tile_k // 2, SLAB))
    *_, rows, columns = out.max_shape
    tiles = ceil_div(rows, tile.m * cluster) * ceil_div(columns, result_n) * upper(problem.batches)
    clusters = min(tiles, builder.target.multiprocessors // cluster)
    threads = 288 if config.exp & (32 | 128) else _THREADS
    add_product_kernel(
        builder,
        Path(__file__).with_name("hopper.cu"),
        LaunchShape((clusters * cluster, 1, 1), (threads, 1, 1), (cluster, 1, 1), memory.total_bytes),
        problem,
        constants={
            "Source": a.dtype,
            "THREADS": threads,
            "RESIDENT_BLOCKS": 2 if config.exp & 32 else 1,
            "EXP": config.exp,
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "PINGPONG": tile.is_pingpong,
            "STAGES": memory.stages,
            "PATCH_COLUMNS": patch,
            "PATCH_BUFFERS": memory.patch_buffers,
            "A_IS_K_MAJOR": a_is_k_major,
            "B_IS_K_MAJOR": b_is_k_major,
            "IS_BATCHED": bool(problem.batch_shape),
            "STORES_BY_TMA": by_tma,
            "ALIGNED": all_aligned((v for n, v in inputs.items() if n not in vectors), 8),
            "OPERANDS": len(epilogue.operands),
            "ROW_VECTORS": sum(1 << i for i, n in enumerate(epilogue.operands) if n in vectors),
        },
        arguments={
            "a": a_map,
            "b": b_map,
            "stores": tuple(_tensor_map(view, (PATCH_ROWS, patch)) for view in stores) if by_tma else (b_map,),
            "k": problem.k,
            "band_height": config.band,
        },
        preamble=wgmma_source(a.dtype, tile.n, a_is_k_major=a_is_k_major, b_is_k_major=b_is_k_major),
    )
