"""The current stream: asking about it, switching it, and ordering it after other work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fuselt._runtime.driver import RelaxedCapture, is_capturing
from fuselt._runtime.memory import making_room


class StreamMark:
    """Marks the work queued on the current stream so far. It must not be capturing."""

    def __init__(self) -> None:
        import cupy

        self._event: Any = cupy.cuda.Event(disable_timing=True)
        self._event.record()

    def wait(self) -> bool:
        """Make the current stream wait for the marked work. Say whether that work has finished."""
        import cupy

        stream = cupy.cuda.get_current_stream()
        with RelaxedCapture():
            if is_capturing(stream.ptr):
                self._event.synchronize()  # a capture cannot wait for what is outside it
            if self._event.done:
                return True
        stream.wait_event(self._event)
        return False


def new_stream(priority: int = 0) -> Any:
    """Return a non-blocking stream, or raise CuPy's error if the GPU has no room for one."""
    import cupy

    runtime = cupy.cuda.runtime
    with making_room():
        # A CuPy `Stream` that fails prints a traceback as it is deleted, so fail before making one.
        runtime.streamDestroy(runtime.streamCreateWithPriority(runtime.streamNonBlocking, priority))
        return cupy.cuda.Stream(non_blocking=True, priority=priority)


def capturing_now() -> bool:
    """Say whether the current stream is capturing."""
    import cupy

    return is_capturing(cupy.cuda.get_current_stream().ptr)


@contextmanager
def made_current(stream: Any) -> Iterator[None]:
    """Switch streams and back. CuPy's own `with` would forget a stream that was set by `use`."""
    import cupy

    before = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        before.use()
