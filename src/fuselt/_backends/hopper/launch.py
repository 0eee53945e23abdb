"""Adding the Hopper kernel's launch to a plan, for a problem whose matrices TMA can address."""

from dataclasses import replace
from pathlib import Path

from fuselt._backends.hopper.job import Job, Schedule
from fuselt._backends.hopper.operands import addends, tma_outputs
from fuselt._backends.hopper.presplit import Presplit
from fuselt._backends.hopper.tiles import GROUP_ROWS, PATCH_ROWS, SharedMemory, Tile, group_bytes
from fuselt._backends.hopper.work import work_of
from fuselt._dtypes import BFLOAT16, FLOAT32
from fuselt._jit.arguments import TensorMap
from fuselt._jit.wgmma import SWIZZLE_BYTES, Place, wgmma_source
from fuselt._passes.groups import Groups
from fuselt._passes.split_k import summed_in_parts
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import add_product_kernel, all_aligned, row_vector_bits
from fuselt._plan.precision import compute_type, full_compute_type
from fuselt._plan.steps import LaunchShape
from fuselt._problem.epilogue import role_of
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import round_up, upper
from fuselt._problem.variables import NULL
from fuselt._problem.views import View

_PLACES: dict[bool, Place] = {True: "k-major", False: "mn-major"}
_PRODUCTS = {2: "three", 3: "six"}  # by the number of parts
_WARPGROUP = 128  # threads


def _matrix_map(view: View, job: Job, rows: int, *, is_k_major: bool, copies: int) -> TensorMap:
    """Return the tensor map that loads a tile's `rows` of a matrix, in that many TMA `copies`."""
    stage_k = SWIZZLE_BYTES // view.dtype.itemsize
    if not is_k_major:
        return TensorMap.of_matrices(view.transposed(), (stage_k // copies, stage_k))
    is_tf32 = view.dtype == FLOAT32 and job.parts == 1
    return replace(TensorMap.of_matrices(view, (rows // copies, stage_k)), rounds_to_tf32=is_tf32)


def _patch_columns(problem: Problem, job: Job, tile: Tile) -> int:
    """Return how many columns a warp takes through the epilogue at a time: 128 bytes if it can."""
    is_wide = job.result_bytes == 2 and tile.n // job.branches % 64 == 0
    has_registers = job.stores_by_tma and not (problem.epilogue.saves and tile.accumulators > 128)
    return 64 if is_wide and has_registers else 32


def add_launch(
    builder: Builder, problem: Problem, job: Job, schedule: Schedule, presplit: Presplit | None
) -> None:
    """Add the kernel, and for split-K or a reduction the launch that merges its results.

    If the schedule presplits, the kernel reads `presplit` in place of `b`.
    """
    builder.note(f"takes {schedule}")
    if job.parts > 1:
        builder.note(f"float32 runs as {_PRODUCTS[job.parts]} bfloat16 products")
    if schedule.splits > 1:
        with summed_in_parts(builder, problem, schedule.splits) as partial:
            _add_kernel(builder, partial, job, schedule, presplit, None)
    elif job.reducer:
        width = job.span_tiles(schedule) * schedule.tile.n // job.branches
        with job.reducer.in_groups(builder, problem, width) as groups:
            _add_kernel(builder, problem, job, schedule, presplit, groups)
    else:
        _add_kernel(builder, problem, job, schedule, presplit, None)


def _wgmma_source(problem: Problem, job: Job, tile: Tile) -> str:
    if job.parts > 1:
        return wgmma_source(BFLOAT16, BFLOAT16, tile.n, ("registers", "k-major"))
    places = _PLACES[job.a_is_k_major], _PLACES[job.b_is_k_major]
    return wgmma_source(problem.a.dtype, problem.b.dtype, tile.n, places)


def _add_kernel(
    builder: Builder,
    problem: Problem,
    whole: Job,
    schedule: Schedule,
    presplit: Presplit | None,
    groups: Groups | None,
) -> None:
    (tile, cluster, splits, presplits), job = schedule, whole.under(schedule)
    a_is_k_major, b_is_k_major = job.a_is_k_major, job.b_is_k_major
    patch_columns = _patch_columns(problem, job, tile)
    memory = SharedMemory.of(tile, patch_columns * job.result_bytes, job.parts, presplits=presplits)
    # TMA is slow to zero-fill out-of-bounds rows. Their results are never stored, so skip them.
    # A split float32 needs the zeros, since stale values could trigger float32_redo.cuh.
    a_rows = min(tile.m, round_up(job.m, 8)) if a_is_k_major and job.parts == 1 else tile.m
    b_copies = max(cluster, job.branches) if b_is_k_major else cluster
    a_map = _matrix_map(problem.a, job, a_rows, is_k_major=a_is_k_major, copies=1)
    if presplit is None:
        b_map = _matrix_map(problem.b, job, tile.n, is_k_major=b_is_k_major, copies=b_copies)
    else:
        b_parts = presplit.parts
        box = (tile.n // GROUP_ROWS // b_copies, group_bytes(job.parts) // b_parts.dtype.itemsize)
        b_map = TensorMap.of_matrices(
            b_parts.broadcast((*problem.batch_shape, *b_parts.shape[-2:])), box, swizzles=False
        )
    stores = tuple(
        TensorMap.of_matrices(v, (PATCH_ROWS, patch_columns)) for v in tma_outputs(problem)
    )
    vectors, matrices = addends(problem)
    inputs = (view for name, view in problem.epilogue.arrays() if not role_of(name).is_output)
    reads_out = any(view.address == problem.out.address for view in inputs)
    # Two consumer warpgroups and a producer, and a splitter if the kernel itself splits `b`.
    threads = _WARPGROUP * (3 + (job.parts > 1 and not presplits))
    grid = (job.blocks(schedule), 1, 1)
    add_product_kernel(
        builder,
        Path(__file__).with_name("hopper_reduce.cu" if groups else "hopper.cu"),
        LaunchShape(grid, (threads, 1, 1), (cluster, 1, 1), memory.total_bytes),
        problem,
        work_of(whole, schedule),
        constants={
            "Source": problem.dtype,
            "THREADS": threads,
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "PINGPONG": tile.is_pingpong,
            "SWEEPS": job.span_tiles(schedule) > 1,
            "SCRAMBLES": problem.indices is not None,
            "SUMS_BY_STAGE": job.sums_by_stage,
            "SPLITS_K": splits > 1,
            "PARTS": job.parts,
            "IS_PRESPLIT": presplits,
            "STAGES": memory.stages,
            "PART_STAGES": memory.part_stages,
            "PATCH_COLUMNS": patch_columns,
            "PATCH_BUFFERS": memory.patch_buffers,
            "A_IS_K_MAJOR": a_is_k_major,
            "B_IS_K_MAJOR": b_is_k_major,
            "IS_BATCHED": bool(problem.batch_shape),
            "STORES_BY_TMA": bool(stores),
            "ALIGNED": all_aligned(matrices.values(), 8),
            "HOLDS_ADDEND": job.holds_addend,
            "ROW_VECTORS": row_vector_bits(problem.epilogue),
            "ROW_VECTORS_ALIGNED": all_aligned(vectors.values(), 2 * job.branches),
            **(groups.constants if groups else {}),
        },
        arguments={
            "a": a_map,
            "b": b_map,
            "stores": stores or (b_map,),  # C has no empty arrays, so pass an unused map
            "k": job.k_bytes // problem.dtype.itemsize if splits > 1 else problem.k,
            "stage_bytes": a_rows * SWIZZLE_BYTES + memory.b_bytes,
            "branch_groups": upper(presplit.parts.shape[-2]) // job.branches if presplit else 0,
            "unsafe": presplit.unsafe.address if presplit else NULL,
            "unsafe_bytes": presplit.unsafe.max_bytes if presplit else 0,
            "keeps_tiles_apart": int(reads_out or groups is not None),
            "span_columns": groups.width if groups else 0,
            "band_height": job.band_height(schedule),
            **(groups.arguments if groups else {}),
        },
        preamble=_wgmma_source(problem, job, tile) + (f"\n{groups.source}" if groups else ""),
        compute_type=compute_type(builder.options, problem)
        if job.parts == 1
        else full_compute_type(FLOAT32),
    )
