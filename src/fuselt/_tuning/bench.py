"""Scratch operands for a problem, on which programs are run, compared and timed."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuselt._dtypes import FLOAT32, Array, DType, is_integral
from fuselt._planning.problem import Problem
from fuselt._planning.sizes import ceil_div
from fuselt._planning.views import View
from fuselt._runtime.device import Device
from fuselt._runtime.program import Program

_PERIOD = 65521  # values repeat after this many; a prime, so that rows differ
_COLD_ROWS = 128  # up to here the weights are the traffic, and a model finds them out of cache
_MOST_COPIES = 64
_SAMPLE_MS = 0.5
_MOST_CALLS = 64
_MOST_COMPARED_BYTES = 16 << 20


def _extent(view: View) -> int:
    """Return the bytes of a stand-in view, margins included."""
    grown = view.resized(
        *(n + spare for n, spare in zip(view.shape[-2:], view.margin, strict=True))
    )
    assert grown is not None
    return sum(grown.reaches) + view.dtype.itemsize


def _filled(size: int, values: Array) -> Any:
    """Return device memory that repeats `values`. Copies need no kernel to be compiled."""
    import cupy

    memory, filled = cupy.cuda.alloc(size), min(size, values.nbytes)
    memory.copy_from_host_async(values.ctypes.data, filled)
    while filled < size:
        step = min(filled, size - filled)
        (memory + filled).copy_from_device_async(memory, step)
        filled += step
    cupy.cuda.get_current_stream().synchronize()
    return memory


class Bench:
    """Lives on the current stream, which must be the tuner's own."""

    def __init__(self, device: Device, problem: Problem, scratch_bytes: int) -> None:
        import cupy

        self._stream = cupy.cuda.get_current_stream()
        self._problem = problem
        self._scratch = cupy.cuda.alloc(scratch_bytes)
        self._views = dict(problem.views())
        self._memory: list[Any] = []
        self._fill(is_exact=False)
        weights = _extent(problem.b)
        copies = min(ceil_div(2 * device.l2_bytes, weights), _MOST_COPIES)
        self._weights = [self._memory[problem.b.slot]]
        if problem.rows <= _COLD_ROWS:
            self._weights += [cupy.cuda.alloc(weights) for _ in range(copies - 1)]
            for duplicate in self._weights[1:]:
                duplicate.copy_from_device_async(self._weights[0], weights)

    def _fill(self, *, is_exact: bool) -> None:
        """Fill the operands: with realistic values, or with ones that every plan sums exactly."""
        generator = np.random.default_rng(0)
        self._memory = []
        for name, view in self._views.items():
            dtype: DType = view.dtype
            if name.endswith("scale"):
                values = np.ones(_PERIOD)
            elif is_exact or is_integral(dtype):
                values = generator.integers(-1, 2, _PERIOD).astype(np.float64)
            else:
                values = generator.standard_normal(_PERIOD) / 8
            self._memory.append(_filled(_extent(view), values.astype(FLOAT32).astype(dtype)))

    def _run(self, program: Program, turn: int = 0) -> None:
        addresses = [memory.ptr for memory in self._memory]
        if turn:
            addresses[self._problem.b.slot] = self._weights[turn % len(self._weights)].ptr
        program.run_on(addresses, self._scratch.ptr, self._stream.ptr)

    def _graph(self, program: Program, calls: int) -> Any:
        self._stream.begin_capture()
        try:
            for turn in range(calls):
                self._run(program, turn)
        finally:
            graph = self._stream.end_capture()
        return graph

    def _time(self, graph: Any) -> float:
        import cupy

        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        graph.launch(self._stream)  # hides the timed launch's latency
        start.record(self._stream)
        graph.launch(self._stream)
        stop.record(self._stream)
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop))

    def times(self, programs: Sequence[Program], rounds: int) -> list[float]:
        """Return the programs' median times, in one unit, from graphs replayed in turn."""
        period = len(self._weights)
        trial = self._time(self._graph(programs[0], period))
        calls = period * max(1, min(int(_SAMPLE_MS / trial), _MOST_CALLS // period))
        graphs = [self._graph(program, calls) for program in programs]
        samples: list[list[float]] = [[] for _ in programs]
        for round_number in range(rounds):
            for index in range(len(programs))[:: -1 if round_number % 2 else 1]:
                samples[index].append(self._time(graphs[index]))
        return [statistics.median(values) for values in samples]

    def accepts(self, program: Program) -> None:
        """Run `program` once, which loads its kernels and raises if the library refuses it."""
        program.load()
        self._run(program)

    def make_exact(self) -> None:
        """Swap the operands for small integers, in whose sums one lost term shows."""
        self._fill(is_exact=True)

    def result_of(self, program: Program) -> Array:
        """Return the bytes that `program` leaves in a poisoned `out`: both ends, if it is huge."""
        out = self._problem.out
        memory, size = self._memory[out.slot], _extent(out)
        memory.memset_async(0xFF, size)
        self._run(program)
        part = min(size, _MOST_COMPARED_BYTES // 2)
        starts = [0] if part == size else [0, size - part]
        result = np.empty((len(starts), part), np.uint8)
        for row, start in zip(result, starts, strict=True):
            (memory + start).copy_to_host_async(row.ctypes.data, part)
        self._stream.synchronize()
        return result.reshape(-1)
