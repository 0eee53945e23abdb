"""The cost model's other side: cuBLASLt, which has many more tiles and can split K.

The constants are fitted to the same layers as those of costs.py.
"""

from fuselt._backends.hopper.costs import memory_us, overlapped
from fuselt._backends.hopper.job import Job

_LAUNCH_US, _PASS_US = 2.8, 1.7
_STEP_US, _MOST_STEPS = 0.085, 62  # it splits a longer sum
# For each multiprocessor and clock.
_FLOPS, _UNALIGNED_FLOPS, _STORED_BYTES, _GELUS = 3200, 1000, 17.3, 23
_STRADDLING_SLOWDOWN, _UNALIGNED_SLOWDOWN = 1.12, 1.5
_MEMORY_EFFICIENCY = 0.9
_PASS_EFFICIENCY = 1.1  # over 1, since L2 still holds some of what a pass reads


def _flops(job: Job) -> int:
    """Count them, in whole tiles. A TF32 operation takes as long as two on half types."""
    return job.batches * max(job.m, 64) * max(job.n, 64) * max(job.k_bytes, 128)


def _clocks_per_us(job: Job) -> float:
    return job.multiprocessors * job.target.clock_mhz


def pass_us(job: Job, size: float) -> float:
    """Return the time of a pass that reads and writes that many bytes."""
    return _PASS_US + size / (_PASS_EFFICIENCY * job.target.peak_bytes_per_us)


def library_us(job: Job) -> float:
    """Return its time on aligned matrices, with any pass that follows."""
    elements = job.batches * job.m * job.n
    z = elements * job.result_bytes
    slowdown = _STRADDLING_SLOWDOWN if job.a_straddles or job.b_straddles else 1
    clocks = slowdown * _flops(job) / _FLOPS + z * (1 + job.matrix_addends) / _STORED_BYTES
    if job.library_has_epilogue and job.has_costly_activation:
        clocks += elements / _GELUS
    memory = memory_us(job._replace(branches=1, saves=False)) / _MEMORY_EFFICIENCY
    latency = _STEP_US * min(job.steps, _MOST_STEPS)
    total = _LAUNCH_US + overlapped(clocks / _clocks_per_us(job), memory, latency, sharpness=2)
    if not (job.library_has_epilogue and job.stores_by_tma):
        total += pass_us(job, z + z / job.branches)
    if not job.stores_by_tma:  # the weight is lengthened to match the padded result
        total += _PASS_US + pass_us(job, job.n * job.k_bytes)
    return total


def unaligned_library_us(job: Job) -> float:
    """Return its time on matrices that it reads where they are, with narrow loads."""
    narrow_loads = _flops(job) / _UNALIGNED_FLOPS / _clocks_per_us(job)
    return _UNALIGNED_SLOWDOWN * library_us(job) + narrow_loads
