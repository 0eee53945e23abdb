"""Safe use of a *lender*: another framework's array whose memory is an operand of a call.

A framework assumes that work on its current stream may read, overwrite or free an array with no
further synchronisation. So fuselt's launches must wait for that stream, and later work on that
stream must wait for fuselt's launches. _dispatch/ordering.pyx queues both waits. This module
supplies what DLPack's C exchange API does not, such as the stream of an array that lacks the API.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fuselt._runtime.driver import RelaxedCapture
from fuselt._runtime.graphs import keep_if_capturing
from fuselt._runtime.streams import LEGACY_STREAM, PER_THREAD_STREAM, capturing_now

_memory_types: list[type] = []
_releaser = ThreadPoolExecutor(1, "fuselt")  # its thread starts at first use


def borrowed_memory_type() -> type:
    """Return the memory class of fuselt's CuPy views of other frameworks' arrays.

    Each instance's `lender` attribute is the original array. A `Quantized` or a backward function
    can keep such a view, and later calls use `lender` to synchronise with that framework's stream.
    """
    import cupy

    if not _memory_types:  # if threads race here, all of them return the first class appended
        _memory_types.append(type("BorrowedMemory", (cupy.cuda.UnownedMemory,), {}))
    return _memory_types[0]


def is_tensor(array: object) -> bool:
    """Return True if `array` is a PyTorch tensor."""
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_immutable(array: object) -> bool:
    """Return True for a JAX array, which is immutable though its DLPack export does not say so."""
    return type(array).__module__.startswith("jax")


def shared_stream(stream: int) -> int:
    """Return a handle for `stream` that is safe to pass to any framework or thread.

    The default streams become cudaStreamLegacy. PyTorch rejects cudaStreamPerThread, and that
    handle means a different stream in each thread. The legacy stream synchronises with all of the
    per-thread streams.
    """
    return LEGACY_STREAM if stream in (0, PER_THREAD_STREAM) else stream


def stream_of(lender: Any) -> int | None:
    """Return the stream on which `lender`'s framework may next use it, or None if it is immutable.

    An array that names no stream is assumed to use the legacy default stream.
    """
    if is_immutable(lender):
        return None
    if is_tensor(lender):
        return int(sys.modules["torch"].cuda.current_stream().cuda_stream)
    return shared_stream(getattr(lender, "__cuda_array_interface__", {}).get("stream") or 0)


def keep_until_run(memory: object) -> None:
    """Keep `memory` alive until the work now queued on the current stream has finished.

    No protocol says on which stream a framework will reuse memory that it frees, so a stream wait
    cannot protect that memory. During stream capture, `memory` lives as long as the graph.
    """
    import cupy

    if capturing_now():
        keep_if_capturing(memory)
        return
    event = cupy.cuda.Event(block=True, disable_timing=True)
    event.record()
    try:
        _releaser.submit(_await, event, cupy.cuda.runtime.getDevice(), [memory])
    except RuntimeError:  # the interpreter is shutting down
        event.synchronize()


def _await(event: Any, device: int, held: list[object]) -> None:
    import cupy

    cupy.cuda.runtime.setDevice(device)
    with RelaxedCapture():  # another thread may be capturing
        event.synchronize()
        held.clear()  # this may free the memory, so it must be in the relaxed mode too


def version_of(array: Any) -> int | None:
    """Return a PyTorch tensor's version counter, which counts in-place writes, or None.

    All views of one storage share a counter, so a change does not prove that a partial view was
    written. Return None for such a view, for an inference tensor, and for any other kind of array.
    """
    if not is_tensor(array) or array.is_inference():
        return None
    return array._version if array.nbytes >= array.untyped_storage().nbytes() else None


def count_write(array: Any) -> None:
    """Bump a tensor's version counter, so that autograd rejects a saved value that is now stale."""
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)
