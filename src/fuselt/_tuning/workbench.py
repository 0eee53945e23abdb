"""Synthetic operands for a problem, on which the tuner runs, compares and times its plans."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuselt._dtypes import INT4, UINT8, Array, DType, is_integral
from fuselt._plan.builder import AnyProblem
from fuselt._plan.steps import Plan
from fuselt._plan.work import COLD_ROWS
from fuselt._problem.sizes import ceil_div
from fuselt._problem.variables import Double, Scalar
from fuselt._problem.views import View
from fuselt._runtime.device import Device
from fuselt._runtime.program import Program

_PERIOD = 65521  # the test values repeat with this period, a prime so that rows differ
_MOST_COPIES = 64  # of the weight
_SAMPLE_MS = 0.5  # a timed graph repeats its call for about this long
_MOST_CALLS = 64  # in one timed graph
_MOST_COMPARED_BYTES = 16 << 20


def buffer_bytes(view: View) -> int:
    """Return the bytes to allocate for `view`, including its padding."""
    view = view.at_least_2d()
    *_, rows, columns = view.max_shape
    grown = view.resized(rows + view.padding[0], columns + view.padding[1])
    assert grown is not None
    return sum(grown.max_spans) + view.dtype.itemsize


def result_of(problem: AnyProblem) -> View:
    """Return the array that a problem's result is written to."""
    return problem.epilogue.array("reduced") or problem.epilogue.out


def scalars_of(problem: AnyProblem) -> dict[str, float]:
    """Return the real and imaginary parts, by name, that set every launch-time scalar to 1."""
    scalars = (each for each in problem.epilogue.operands.values() if isinstance(each, Scalar))
    parts = (pair for each in scalars for pair in zip(each, (1.0, 0.0), strict=True))
    return {part.name: value for part, value in parts if isinstance(part, Double)}


def _filled(size: int, values: Array) -> Any:
    """Allocate `size` bytes and fill them by repeating `values`, with memcpy and no kernel."""
    import cupy

    memory, filled = cupy.cuda.alloc(size), min(size, values.nbytes)
    memory.copy_from_host_async(values.ctypes.data, filled)
    while filled < size:
        step = min(filled, size - filled)
        (memory + filled).copy_from_device_async(memory, step)
        filled += step
    cupy.cuda.get_current_stream().synchronize()
    return memory


class Workbench:
    """The operands of one stand-in problem (see keys.py). The tuner's stream must be current."""

    def __init__(self, device: Device, problem: AnyProblem, scratch_bytes: int) -> None:
        import cupy

        self._stream = cupy.cuda.get_current_stream()
        self._device, self._problem = device, problem
        self._scratch = cupy.cuda.alloc(scratch_bytes)
        self._views, self._scalars = dict(problem.views()), scalars_of(problem)
        self._memory: dict[str, Any] = {}
        self._fill(is_exact=False)
        # A layer with few rows usually reads its weight from DRAM. So its timed calls cycle through
        # copies of the weight that add up to twice the size of L2.
        weights = buffer_bytes(self._views["b"])
        copies = min(ceil_div(2 * device.target.l2_bytes, weights), _MOST_COPIES)
        self._weights = [self._memory["b"]]
        if problem.max_mnk[0] <= COLD_ROWS:
            self._weights += [cupy.cuda.alloc(weights) for _ in range(copies - 1)]
            for duplicate in self._weights[1:]:
                duplicate.copy_from_device_async(self._weights[0], weights)

    def _fill(self, *, is_exact: bool) -> None:
        """Fill the operands with normal random values or, if `is_exact`, with small integers."""
        generator = np.random.default_rng(0)
        self._memory = {}
        for name, view in self._views.items():
            dtype: DType = UINT8 if view.dtype == INT4 else view.dtype
            if name.endswith("scale"):
                values = np.ones(_PERIOD)
            elif name.endswith("order"):
                values = generator.permutation(view.max_elements).astype(np.float64)
            elif dtype == UINT8:  # zero points or int4 codes
                values = generator.integers(0, 2, _PERIOD).astype(np.float64)
            elif is_exact or is_integral(dtype):
                values = generator.integers(-1, 2, _PERIOD).astype(np.float64)
            else:
                values = generator.standard_normal(_PERIOD) / 8
            self._memory[name] = _filled(buffer_bytes(view), values.astype(dtype))

    def _run(self, program: Program, turn: int = 0) -> None:
        addresses = {name: memory.ptr for name, memory in self._memory.items()}
        if turn:
            addresses["b"] = self._weights[turn % len(self._weights)].ptr
        program.run_with(addresses | self._scalars, self._scratch.ptr, self._stream.ptr)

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
        graph.launch(self._stream)  # keeps the GPU busy while the timed launch is queued
        start.record(self._stream)
        graph.launch(self._stream)
        stop.record(self._stream)
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop))

    def times(self, programs: Sequence[Program], rounds: int) -> list[float]:
        """Return each program's median time, from CUDA graphs that are replayed in alternation.

        A time is for a whole graph of repeated calls, so only times from one list are comparable.
        """
        period = len(self._weights)
        trial = self._time(self._graph(programs[0], period))
        calls = period * max(1, min(int(_SAMPLE_MS / trial), _MOST_CALLS // period))
        graphs = [self._graph(program, calls) for program in programs]
        samples: list[list[float]] = [[] for _ in programs]
        for round_number in range(rounds):
            for index in range(len(programs))[:: -1 if round_number % 2 else 1]:
                samples[index].append(self._time(graphs[index]))
        return [statistics.median(values) for values in samples]

    def program_for(self, plan: Plan) -> Program:
        """Load a plan and run it once, which raises `StepError` if one of its steps fails."""
        program = Program(plan, self._device, (), (*self._views, *self._scalars))
        program.load()
        self._run(program)
        return program

    def make_exact(self) -> None:
        """Refill the operands with small integers, so that dot products have no rounding error.

        A kernel that skips part of K then gives a visibly different result.
        """
        self._fill(is_exact=True)

    def result_bytes(self, program: Program) -> Array:
        """Fill the output with 0xFF, run `program`, and return the output's bytes.

        For a very large output, return only the bytes at its start and at its end.
        """
        out = result_of(self._problem)
        memory, size = self._memory[out.buffer], buffer_bytes(out)
        memory.memset_async(0xFF, size)
        self._run(program)
        part = min(size, _MOST_COMPARED_BYTES // 2)
        starts = [0] if part == size else [0, size - part]
        result = np.empty((len(starts), part), np.uint8)
        for row, start in zip(result, starts, strict=True):
            (memory + start).copy_to_host_async(row.ctypes.data, part)
        self._stream.synchronize()
        return result.reshape(-1)
