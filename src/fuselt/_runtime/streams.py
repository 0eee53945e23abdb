"""Helpers for CuPy's streams: creating one, switching the current one, and waiting for work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fuselt._runtime.driver import RelaxedCapture, is_capturing
from fuselt._runtime.memory import making_room

LEGACY_STREAM = 1  # cudaStreamLegacy
PER_THREAD_STREAM = 2  # cudaStreamPerThread: one handle, but a different stream in each thread


class StreamMark:
    """An event that marks the work queued so far on the current stream.

    The stream must not be capturing when the mark is created.
    """

    def __init__(self) -> None:
        import cupy

        self._event: Any = cupy.cuda.Event(disable_timing=True)
        self._event.record()

    def wait(self) -> bool:
        """Make the current stream wait for the marked work. Return True if that work is done."""
        import cupy

        stream = cupy.cuda.get_current_stream()
        with RelaxedCapture():
            if is_capturing(stream.ptr):
                # A capturing stream cannot wait for an event outside the capture, so the host
                # waits.
                self._event.synchronize()
            if self._event.done:
                return True
        stream.wait_event(self._event)
        return False


def new_stream(priority: int = 0) -> Any:
    """Return a new non-blocking stream, or raise CuPy's `OutOfMemoryError` if the GPU is full."""
    import cupy

    runtime = cupy.cuda.runtime
    with making_room():
        # A CuPy `Stream` whose constructor fails prints a traceback when it is deleted. Creating a
        # raw stream first makes the failure happen before there is such an object.
        runtime.streamDestroy(runtime.streamCreateWithPriority(runtime.streamNonBlocking, priority))
        return cupy.cuda.Stream(non_blocking=True, priority=priority)


def capturing_now() -> bool:
    """Return True if CuPy's current stream is in a stream capture."""
    import cupy

    return is_capturing(cupy.cuda.get_current_stream().ptr)


@contextmanager
def made_current(stream: Any) -> Iterator[None]:
    """Make `stream` CuPy's current stream inside the `with` block, then restore the previous one.

    CuPy's own `with stream:` would not restore a stream that was made current by `Stream.use`.
    """
    import cupy

    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()
