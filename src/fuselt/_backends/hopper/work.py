"""What the kernel does under one schedule, counted for the busiest block."""

from functools import lru_cache

import numpy as np

from fuselt._backends.hopper.job import Job, Schedule
from fuselt._backends.hopper.tiles import COMMON_TILES, FLOAT32_TILES, Tile
from fuselt._jit.wgmma import SWIZZLE_BYTES
from fuselt._plan.calibration import estimate_us
from fuselt._plan.compiling import TYPICAL_ROWS, best_few
from fuselt._plan.work import COLD_ROWS, Reuse, Traffic, Work, type_label
from fuselt._problem.sizes import bucket_top

# Tensor cores take as long on a byte of K in any type, so this is M x N x bytes for each clock.
_TENSOR_RATE = 4096
# By the number of parts: the bytes of bfloat16 that are multiplied for each byte of float32.
_TENSOR_PASSES = {1: 1, 2: 1.5, 3: 3}
_PARTIAL_BYTES = 16  # written and read for each partial result of a reduction


def _b_growth(job: Job, schedule: Schedule) -> float:
    """Return the bytes that the kernel loads for each byte of `b`."""
    return job.parts / 2 if schedule.presplits else 1


def _traffic(job: Job, schedule: Schedule) -> Traffic:
    one_array = job.batches * job.m * job.n * job.result_bytes / job.branches
    addends = one_array * job.matrix_addends
    weights = job.n * job.k_bytes * _b_growth(job, schedule)
    size = job.batches * (job.m * job.k_bytes + weights) + addends
    size += one_array * ((not job.reduces) + job.saves * job.branches)
    if job.reducer:
        spans = job.tiles(schedule) // job.span_tiles(schedule)
        size += spans * schedule.tile.m * _PARTIAL_BYTES * job.reducer.kept
    cold = weights * job.batches * job.has_cold_weight * (not schedule.presplits)
    unaligned = one_array * (not job.stores_by_tma)
    written = one_array * (not job.reduces)
    extras = {
        "addend_bytes": addends,
        "unaligned_bytes": unaligned,
        "unaligned_bytes_by_width": unaligned * 64 / schedule.tile.n,
        "written_bytes": written,
    }
    return Traffic.of(job.target, size, cold, **extras)


def work_of(job: Job, schedule: Schedule) -> Work:
    """Count what the kernel does."""
    sizes_vary = job.batches > 1 or (job.parts > 1 and job.has_ragged_sizes)
    job = job.under(schedule)
    tile, cluster, _, presplits = schedule
    tiles, blocks = job.tiles(schedule), job.blocks(schedule)
    waves, sm_count = job.waves(schedule), job.target.sm_count
    busy, steps = tiles / waves / sm_count, waves * job.steps  # `busy` is a share of the SMs

    # The rows that one stage loads. A row costs more if it starts in the middle of an L2 line.
    a_rows, b_rows = min(tile.m, job.m), tile.n * _b_growth(job, schedule)
    straddling = a_rows * job.a_straddles + tile.n * job.b_straddles
    missing = tile.n * (job.n < tile.n)  # TMA is slow to make zeros for rows past the edge
    # Multicast spares L2 nothing if the whole GPU is reading the same few rows of `b` at once.
    sharers = cluster if waves > 1 or job.n >= 16 * tile.n or job.b_straddles else 1
    l2_rows = a_rows + b_rows / sharers
    port_users = 2 if 2 * blocks > sm_count else 1  # two SMs share one port to L2
    rate = _TENSOR_RATE / _TENSOR_PASSES[job.parts]
    tensor = steps * tile.m * tile.n * SWIZZLE_BYTES / rate

    # The epilogue of one tile, for each thread of the warpgroups that run it.
    elements = tile.accumulators / job.branches
    activation = elements * job.activation_cost
    epilogue = {
        "stores": elements * job.result_bytes * (not job.reduces),
        "plain stores": elements * (not job.stores_by_tma),
        "narrow stores": elements * (tile.n // job.branches % 64 != 0) * (not job.reduces),
        "held addends": elements * job.holds_addend,
        "addends": elements * job.matrix_addends * (not job.holds_addend),
        "saves": elements * job.branches * job.saves,
        "scales": elements * job.has_scale_vectors,
        "fast activation": activation * (job.result_bytes == 2),
        "exact activation": activation * (job.result_bytes == 4),
        "reduced": elements * job.reduces,
        "tiles": 1,
    }
    if job.reducer:
        span = job.span_tiles(schedule)
        epilogue |= job.reducer.counts(tile.warp_rows, tile.n // job.branches, span)
    # Under ping-pong, each epilogue but the last runs beside the other warpgroup's main loop.
    hidden = (waves - 1) * tile.is_pingpong
    kind, exposed = ("last", 1) if tile.is_pingpong else ("cooperative", waves)
    serial = {
        "launch": 1,
        "cluster": cluster - 1,
        "full": port_users - 1,  # the next launch cannot start beside this one, under PDL
        "cluster of one wave": (cluster - 1) * (waves == 1),
        "first tensor": tensor / waves * tile.is_pingpong,  # one warpgroup cannot fill the pipe
        "first loads of all": l2_rows * busy,
        "first loads": (a_rows + b_rows) * port_users,
        "ragged K": waves * (job.k_bytes % SWIZZLE_BYTES != 0),
        "MN-major": job.mn_major_matrices,
        **{f"{kind} {name}": exposed * count for name, count in epilogue.items()},
    }
    tensor_cores = {
        "tensor": tensor,
        "tensor in clusters": tensor * (cluster - 1),
        "tensor by stage": tensor * job.sums_by_stage,
        "contention": hidden * activation,
        "splits of a": steps * (job.parts > 1),
        "splits of an M-major a": steps * (job.parts > 1) * (not job.a_is_k_major),
        "splits of an N-major b": steps * (job.parts > 1) * (not job.b_is_k_major) * tile.n,
    }
    warpgroup = {f"hidden {name}": hidden * count for name, count in epilogue.items()}
    warpgroup["own tensor"] = tensor * (hidden > 0)
    producer = {
        "steps": steps,
        "MN-major steps": steps * job.mn_major_matrices,
        "steps by stage": steps * job.sums_by_stage,
        "thin steps": steps * job.gathers_short_runs,
        "steps in clusters": steps * (cluster - 1),
        "ragged steps": waves * (job.k_bytes % SWIZZLE_BYTES != 0) * (a_rows + b_rows),
    }
    port = {
        "port rows": steps * (a_rows + b_rows) * port_users,
        "port straddling": steps * straddling * port_users,
        "port missing": steps * missing,
        "port MN-major": steps * (a_rows + b_rows) * job.mn_major_matrices,
    }
    l2 = {"L2 rows": steps * l2_rows * busy, "L2 straddling": steps * straddling * busy / sharers}
    power = {"powered tensor": tensor * busy, "powered rows": steps * l2_rows * busy}
    return Work(
        f"hopper {type_label(job.dtype)}"
        + f" in {job.parts} parts" * (job.parts > 1)
        + ", presplit" * presplits,
        serial,
        (tensor_cores, warpgroup, producer, port, l2, power),
        _traffic(job, schedule),
        job.batches * job.m * job.n * job.k_bytes / rate / sm_count,
        is_ours=True,
        reuse=Reuse.RARE if sizes_vary and tile not in COMMON_TILES else Reuse.WIDE,
    )


@lru_cache(maxsize=256)
def _tiles_of_layer(layer: Job) -> list[Tile]:
    """Return the few tiles that together serve all the row counts of a layer best."""
    tiles = [*dict.fromkeys(schedule.tile for schedule in layer.schedules())]
    jobs = [layer._replace(m=rows, has_cold_weight=rows <= COLD_ROWS) for rows in TYPICAL_ROWS]
    times = [[estimate_us(job.target, work_of(job, Schedule(t, 1))) for job in jobs] for t in tiles]
    return [tiles[index] for index in best_few(np.array(times))]


def schedules_for(job: Job) -> list[Schedule]:
    """Return the schedules that compete for a job."""
    splitting = [*job.split_k_schedules(FLOAT32_TILES if job.parts > 1 else COMMON_TILES)]
    if job.parts > 1 or not job.is_layer:
        return job.schedules() + splitting
    # Layers of nearly the same size share one search.
    layer = job._replace(
        m=0, n=bucket_top(job.n), k_bytes=bucket_top(job.k_bytes), has_cold_weight=False
    )
    return job.schedules(_tiles_of_layer(layer)) + splitting
