"""Scratch memory for calls on streams that may be short-lived.

CuPy's pool has a free list for each stream, and keeps the list's blocks even after the stream is
destroyed. To limit the memory stranded that way, only the first few streams, and streams that make
many calls, allocate from their own free lists. Any other stream borrows one of a few *arenas*:
private streams that run no work and serve only to select a free list.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

from fuselt._runtime.driver import RelaxedCapture, is_capturing
from fuselt._runtime.graphs import captured_scratch
from fuselt._runtime.memory import making_room
from fuselt._runtime.streams import LEGACY_STREAM, PER_THREAD_STREAM, made_current, new_stream

_FIRST_STREAMS = 8  # this many streams use their own free lists from their first call
_BUSY_CALLS = 500  # any other stream does so after this many calls
_MOST_COUNTED = 1024  # the counts of calls are reset when there are more streams than this
_MOST_ARENAS = 16
_DEFAULT_STREAMS = (0, LEGACY_STREAM)

# The streams that use their own free lists.
pooled_streams: set[int] = set(_DEFAULT_STREAMS)


class _Loan(NamedTuple):
    """An arena, with a record of the last call that borrowed it."""

    arena: Any
    finished: Any  # an event recorded after that call's launches
    borrower: tuple[int, int]  # that call's stream and thread


_calls: Counter[int] = Counter()
_returned: defaultdict[int, list[_Loan]] = defaultdict(list)  # by device, oldest first
_lock = threading.Lock()


def _becomes_pooled(stream: int) -> bool:
    """Count a call on `stream`, and return True if `stream` now uses its own free list."""
    if stream == PER_THREAD_STREAM:
        return False
    with _lock:
        if len(_calls) > _MOST_COUNTED:
            _calls.clear()
        _calls[stream] += 1
        is_early = len(pooled_streams) < len(_DEFAULT_STREAMS) + _FIRST_STREAMS
        if is_early or _calls[stream] >= _BUSY_CALLS:
            pooled_streams.add(stream)
    return stream in pooled_streams


def _borrow(returned: list[_Loan], borrower: tuple[int, int]) -> _Loan:
    """Take an arena from `returned`, or create one.

    The borrower has to wait for the arena's previous use. So prefer an arena that the same stream
    and thread used last, and then one whose previous use has finished.
    """
    import cupy

    with _lock:
        own = (i for i, loan in enumerate(returned) if loan.borrower == borrower)
        idle = (i for i, loan in enumerate(returned) if loan.finished.done)
        index = next(chain(own, idle), 0 if len(returned) >= _MOST_ARENAS else None)
        if index is not None:
            return returned.pop(index)._replace(borrower=borrower)
    with making_room():
        return _Loan(new_stream(), cupy.cuda.Event(disable_timing=True), borrower)


@contextmanager
def scratch_for(size: int, stream: int) -> Iterator[int]:
    """Yield the address of `size` bytes for work queued on `stream` inside the `with` block."""
    import cupy

    if is_capturing(stream):
        with captured_scratch(size, stream) as address:
            yield address
        return
    pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
    if not isinstance(pool, cupy.cuda.MemoryPool) or _becomes_pooled(stream):
        block = cupy.cuda.alloc(size)
        yield block.ptr
        return
    returned = _returned[cupy.cuda.runtime.getDevice()]
    with RelaxedCapture():
        loan = _borrow(returned, (stream, threading.get_ident()))
    cupy.cuda.runtime.streamWaitEvent(stream, loan.finished.ptr)
    try:
        with made_current(loan.arena):
            block = cupy.cuda.alloc(size)
        yield block.ptr
    finally:
        block = None  # return the block to the arena's free list before the arena is lent again
        cupy.cuda.runtime.eventRecord(loan.finished.ptr, stream)
        with _lock:
            returned.append(loan)
