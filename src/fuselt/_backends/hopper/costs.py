from fuselt._backends.hopper.job import Job, Schedule
from fuselt._problem.sizes import ceil_div


def estimate_us(job: Job, schedule: Schedule) -> float:
    tile, cluster = schedule
    waves = ceil_div(job.tiles(schedule), job.blocks(schedule))
    step = max(
        tile.m * max(tile.n, 32 + tile.n // 2) / 32 / 1500,
        (min(tile.m, job.m) + tile.n / cluster) * 128 / 85e3,
    )
    epilogue = tile.sums_per_thread * (16 if job.has_costly_activation else 6) / 1500
    main = job.steps * step
    total = (
        waves * max(main, epilogue / 2) + epilogue
        if tile.is_pingpong
        else waves * (main + epilogue)
    )
    memory = (job.m * job.n * job.result_bytes + (job.m + job.n) * job.k_bytes) * job.batches / 4e6
    return 1.8 + 0.2 * cluster + max(total, memory)


def ranked(job):
    return sorted(job.schedules(), key=lambda s: estimate_us(job, s))
