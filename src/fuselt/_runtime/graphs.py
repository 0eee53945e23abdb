"""Memory that must live as long as a CUDA graph, which keeps none of the pool's blocks alive."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fuselt._runtime.driver import GraphWatch, RelaxedCapture, capture_id, is_capturing


@dataclass
class _Holdings:
    watch: GraphWatch
    kept: list[object] = field(default_factory=list)
    idle_scratch: dict[int, tuple[Any, int]] = field(default_factory=dict)  # by stream, with sizes


_by_capture: dict[int, _Holdings] = {}


def _holdings(stream: int) -> _Holdings:
    capture = capture_id(stream)
    return _by_capture.get(capture) or _by_capture.setdefault(
        capture, _Holdings(GraphWatch(stream))
    )


def keep_if_capturing(*objects: object) -> None:
    """Keep `objects` alive for as long as the graph that the current stream is capturing."""
    import cupy

    stream = cupy.cuda.get_current_stream().ptr
    if is_capturing(stream):
        _holdings(stream).kept.extend(objects)


@contextmanager
def captured_scratch(size: int, stream: int) -> Iterator[int]:
    """Yield the address of `size` bytes. Calls that follow on the same stream reuse them."""
    import cupy

    holdings = _holdings(stream)
    block, capacity = holdings.idle_scratch.pop(stream, (None, 0))
    if block is None or capacity < size:
        with RelaxedCapture():
            block, capacity = cupy.cuda.alloc(size), size
        if isinstance(block.mem, cupy.cuda.MemoryAsync):
            yield block.ptr  # the graph records this allocation, and must record its release
            return
        holdings.kept.append(block)
    try:
        yield block.ptr
    finally:
        holdings.idle_scratch[stream] = block, capacity


def release_ended() -> None:
    """Give back what the graphs that are gone were holding."""
    for capture, holdings in list(_by_capture.items()):
        if holdings.watch.ended:
            _by_capture.pop(capture, None)
