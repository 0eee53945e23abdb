"""Choosing a schedule, and choosing between the kernel and cuBLASLt."""

import itertools
from functools import lru_cache

import numpy as np

from fuselt._backends.hopper.costs import estimate_us
from fuselt._backends.hopper.job import Job, Schedule
from fuselt._backends.hopper.rival import library_us, pass_us, unaligned_library_us
from fuselt._backends.hopper.tiles import TILES, Tile
from fuselt._problem.sizes import bucket_top

_MOST_KERNELS = 6  # that all the row counts of one layer may compile
_TYPICAL_ROWS = [*(16 << shift for shift in range(11)), 1 << 17]
_SHORT_SUM_STEPS = 32
_COPY_TRAFFIC = 2.8  # a read and a write, which are slower for being unaligned
_CLEAR_WIN = 0.96  # of the library's time, since both estimates are rough


def _always_wins(job: Job) -> bool:
    """Say whether only the library would need a pass, and K is too short for split-K to pay."""
    return not job.library_has_epilogue and job.steps <= _SHORT_SUM_STEPS and not job.copied_bytes


def _layer_of(job: Job) -> Job:
    """Return one key for all of a layer's row counts, and for layers of nearly its size."""
    copies = (0,) if job.copied_bytes else ()  # their size follows the rows
    return job._replace(
        m=0, n=bucket_top(job.n), k_bytes=bucket_top(job.k_bytes), copied_bytes=copies
    )


@lru_cache(maxsize=256)
def _tiles_of_layer(layer: Job) -> tuple[Tile, ...]:
    """Return the few tiles that together serve a layer best, over all row counts."""
    is_regular = layer.stores_by_tma and not layer.copied_bytes
    may_need_a_pass = not ((layer.library_has_epilogue and is_regular) or _always_wins(layer))
    others = 1 + may_need_a_pass + (not is_regular)  # a GEMV for the first rows, a pass, a copy
    tiles = [tile for tile in TILES.values() if layer.suits(tile)]
    jobs = [layer._replace(m=rows) for rows in _TYPICAL_ROWS]
    times = np.array(
        [[min(estimate_us(job, s) for s in job.schedules([t])) for job in jobs] for t in tiles]
    )
    if not _always_wins(layer):
        times = np.minimum(times, [library_us(job) for job in jobs]) + times / 100  # breaks ties
    count = min(_MOST_KERNELS - others, len(tiles))
    sets = np.array([*itertools.combinations(range(len(tiles)), count)])
    best = np.log(times)[sets].min(axis=1).sum(axis=1).argmin()
    return tuple(tiles[index] for index in sets[best])


@lru_cache(maxsize=256)
def best_schedule(job: Job) -> Schedule:
    """Return the fastest, among the few tiles of its layer if it is one."""
    tiles = _tiles_of_layer(_layer_of(job)) if job.is_layer else tuple(TILES.values())
    return min(job.schedules(tiles), key=lambda schedule: estimate_us(job, schedule))


def beats_the_library(job: Job) -> bool:
    """Compare the two, each with the copies that it would make."""
    if _always_wins(job):
        return True
    copying = sum(pass_us(job, _COPY_TRAFFIC * size) for size in job.copied_bytes)
    theirs = library_us(job) + copying
    if copying or not job.stores_by_tma:
        theirs = min(theirs, unaligned_library_us(job))
    theirs += job.library_batches_us
    return estimate_us(job, best_schedule(job)) + copying < _CLEAR_WIN * theirs
