"""The GPU itself: whether there is one, graph capture, allocations, and stalling a stream."""

import contextlib
import functools
import gc

import numpy as np
import pytest

try:
    import cupy
except ImportError:
    cupy = None

# With no headers to read, this compiles in a fraction of the time of any CuPy operation.
SOURCE = r"""
__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void wait_for(const volatile int* flag, unsigned long long nanoseconds) {
    const unsigned long long deadline = now() + nanoseconds;
    while (*flag == 0 && now() < deadline) {}
}

extern "C" __global__ void find_break(
    const unsigned char* data, long long size, long long period, int* found) {
    const long long step = (long long)gridDim.x * blockDim.x;
    for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i + period < size;
         i += step) {
        if (data[i] != data[i + period]) *found = 1;
    }
}
"""


@functools.cache
def why_missing():
    """Return why no GPU can be used, or None if one can."""
    if cupy is None:
        return "CuPy is not installed"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "there is no CUDA device"
    except (RuntimeError, OSError) as error:
        return str(error)


def context_is_broken():
    """Return whether a kernel has faulted, after which every CUDA call fails."""
    try:
        synchronize()
    except cupy.cuda.runtime.CUDARuntimeError:
        return True
    return False


def synchronize():
    """Wait for every stream."""
    cupy.cuda.runtime.deviceSynchronize()


def release_memory(*, above):
    """Give the pool's spare memory back to the driver, if the pool holds more than `above`."""
    pool = cupy.get_default_memory_pool()
    if pool.used_bytes() > above:
        gc.collect()
    if pool.total_bytes() > above:
        pool.free_all_blocks()


def capability():
    """Return the compute capability, such as 90."""
    return int(cupy.cuda.Device().compute_capability)


def multiprocessors():
    return cupy.cuda.Device().attributes["MultiProcessorCount"]


def require_capability(least, what):
    """Skip a test of something that older generations lack."""
    if capability() < least:
        pytest.skip(f"{what} needs compute capability {least / 10}")


def require_hopper(what):
    """Skip a test of something that other generations lack or choose differently."""
    if capability() != 90:
        pytest.skip(f"{what} is only known for compute capability 9.0")


def new_stream():
    """Return a stream that nothing orders against the default one."""
    return cupy.cuda.Stream(non_blocking=True)


def capture(call, *, stream=None, mode="Relaxed"):
    """Capture `call()`, after all earlier work has ended. Return the graph and the result."""
    synchronize()
    stream = stream or new_stream()
    with stream:
        stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
        try:
            result = call()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                stream.end_capture()
            raise
        return stream.end_capture(), result


@contextlib.contextmanager
def allocations(most=float("inf")):
    """Yield the sizes asked of CuPy's allocator, which refuses any above `most`."""
    sizes = []

    def allocate(size):
        sizes.append(size)
        if size > most:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0, int(most))
        return cupy.get_default_memory_pool().malloc(size)

    with cupy.cuda.using_allocator(allocate):
        yield sizes


@functools.cache
def _kernel(name):
    return cupy.RawKernel(SOURCE, name)


@functools.cache
def _flags():
    """Return pinned memory that the GPU can poll, and the two integers in it."""
    memory = cupy.cuda.alloc_pinned_memory(8)
    flags = np.frombuffer(memory, np.int32, 2)
    flags[:] = 0
    return memory, flags


def _wait_for(index, seconds):
    address = _flags()[0].ptr + 4 * index
    _kernel("wait_for")((1,), (1,), (np.uint64(address), np.uint64(int(seconds * 1e9))))


def delay(seconds=0.05):
    """Keep the current stream busy, so that work which is not ordered after it overtakes it."""
    _wait_for(1, seconds)


@contextlib.contextmanager
def stalled():
    """Stall the current stream during the block, and fail if the block waited for it.

    The stall gives up after five seconds, so such a wait ends in a failure and not in a hang.
    """
    stream, flags = cupy.cuda.get_current_stream(), _flags()[1]
    flags[0] = 0
    _wait_for(0, 5.0)
    released = stream.record()
    try:
        yield
        assert not released.done, "the host waited for the stream"
    finally:
        flags[0] = 1
        stream.synchronize()


def repeats(array, period):
    """Return whether a contiguous array has the same bits every `period` rows, to its end."""
    assert array.flags.c_contiguous
    found = cupy.zeros(1, np.int32)
    size, period = np.int64(array.nbytes), np.int64(period * (array.nbytes // len(array)))
    _kernel("find_break")((4096,), (256,), (np.uint64(array.data.ptr), size, period, found))
    return not found.get()[0]
