"""Times every likely route of each sample on the current GPU.

Several processes plan, compile and capture graphs at once, since that is most of the work. They
take turns to run the graphs. The operands are addresses in one buffer of random float16, whose
bytes are small finite numbers in the wider types too.
"""

import math
import multiprocessing
import os
import sys
from contextlib import suppress
from random import Random
from typing import Any

import cupy
import numpy as np

from benchmarks.calibration.samples import Planner, Sample
from fuselt._errors import FuseltError
from fuselt._plan import compiling
from fuselt._plan.builder import BackendError, Choice
from fuselt._plan.chooser import price_of
from fuselt._plan.work import COLD_ROWS
from fuselt._problem.sizes import ceil_div, round_up
from fuselt._runtime.device import Device, device_for
from fuselt._runtime.driver import RelaxedCapture
from fuselt._runtime.program import Program, StepError

INPUT_BYTES, OUTPUT_BYTES, SCRATCH_BYTES = 1 << 30, 3 << 28, 3 << 28
SAMPLE_US, MOST_CALLS, ROUNDS = 60.0, 16, 3
LEAST_COLD_BYTES = 2 << 20

Times = list[tuple[Choice, float]]


class Bench:
    """One process's memory and stream."""

    def __init__(self, device: Device):
        self.device, self.stream = device, cupy.cuda.Stream(non_blocking=True)
        self.inputs = cupy.empty(INPUT_BYTES // 2, np.float16)
        # The values must not repeat, or a search would find all of its best in the first period.
        generator = cupy.random.default_rng(0)
        for part in self.inputs.reshape(64, -1):
            part[...] = generator.standard_normal(len(part), np.float32) / 8
        self.outputs, self.scratch = cupy.cuda.alloc(OUTPUT_BYTES), cupy.cuda.alloc(SCRATCH_BYTES)
        cupy.cuda.Device().synchronize()

    def turns(self, planner: Planner) -> list[dict[str, Any]]:
        """Return the launch variables of each call in one period of the timing loop.

        With few rows, a real model finds its weights in DRAM and a solver's loop finds them in L2.
        A half-precision or quantised weight is a model's. Each copy of any other is used twice
        running, to stand for both.
        """
        views, operation = planner.views, planner.operation
        variables: dict[str, Any] = {name: float("imag" not in name) for name in operation.scalars}
        sizes = {n: round_up(sum(v.max_spans) + v.dtype.itemsize, 1024) for n, v in views.items()}
        weight = next(name for name in ("weight", "b", "weights[0]") if name in views)
        # The weight moves with its scales and zero points. "bias" starts with "b" only by chance.
        rotated = [name for name in views if name.startswith(weight) and name != "bias"]
        tops = {False: self.inputs.data.ptr, True: self.outputs.ptr}
        for name in sorted(views, key=rotated.__contains__):
            variables[name] = tops[name in operation.written]
            tops[name in operation.written] += sizes[name]
        room, step = self.inputs.data.ptr + INPUT_BYTES - tops[False], sum(map(sizes.get, rotated))
        if room < 0 or tops[True] > self.outputs.ptr + OUTPUT_BYTES:
            raise MemoryError
        rows = math.prod((views.get("x") or views["a"]).max_shape[:-1])
        if views[weight].ndim > 2 or rows > COLD_ROWS or step < LEAST_COLD_BYTES:
            return [variables]
        # The quantised kernels load evict-first, so part of a short rotation would stay in L2.
        caches = 8 if "weight_scale" in views else 2
        repeats = 1 if views[weight].dtype.itemsize <= 2 else 2
        copies = min(max(2, ceil_div(caches * self.device.target.l2_bytes, step)), room // step + 1)
        return [
            variables | {name: variables[name] + copy * step for name in rotated}
            for copy in range(min(copies, 64))
            for _ in range(repeats)
        ]

    def graph(self, program: Program, turns: list[dict[str, Any]]) -> Any:
        self.stream.begin_capture()
        try:
            with RelaxedCapture():  # cuBLAS loads a kernel when it first launches it
                for variables in turns:
                    program.run_with(variables, self.scratch.ptr, self.stream.ptr)
        finally:
            graph = self.stream.end_capture()
        return graph

    def least_us(self, graphs: list[Any]) -> list[float]:
        """Replay the graphs in turn, each after an untimed replay of itself."""
        events = [[(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(ROUNDS)] for _ in graphs]
        for graph, pairs in zip(graphs, events, strict=True):
            graph.launch(self.stream)
            for start, stop in pairs:
                start.record(self.stream)
                graph.launch(self.stream)
                stop.record(self.stream)
        self.stream.synchronize()
        return [1e3 * min(cupy.cuda.get_elapsed_time(*pair) for pair in each) for each in events]


def programs_of(planner: Planner, device: Device, seed: int) -> list[tuple[Choice, Program]]:
    """Plan, try and compile each choice. One that cuBLASLt refuses is left out."""
    programs = []
    for choice in planner.choices(Random(seed)):
        with suppress(BackendError):
            plan = planner.plan(choice)
            if plan.scratch_bytes + plan.workspace_bytes <= SCRATCH_BYTES:
                operation = planner.operation
                program = Program(plan, device, (), (*operation.operands, *operation.scalars))
                program.load()
                plan.as_run({})  # this runs any trial that the exact sizes need, before the timing
                programs.append((choice, program))
    return programs


def times_of(bench: Bench, planner: Planner, programs: list[Any], lock: Any) -> Times:
    turns = bench.turns(planner)
    estimate = price_of(bench.device.target, planner.dry_run({}))
    turns *= max(1, min(round(SAMPLE_US / estimate), MOST_CALLS) // len(turns))
    graphs = [bench.graph(program, turns) for _, program in programs]
    with lock:
        times = bench.least_us(graphs)
    return [(choice, us / len(turns)) for (choice, _), us in zip(programs, times, strict=True)]


def _work(samples: dict[int, Sample], barrier: Any, lock: Any, results: Any) -> None:
    compiling.MAX_TILES_PER_LAYER = sys.maxsize  # the fit decides which few a layer gets
    prepared = {}
    try:
        bench = Bench(device_for(cupy.cuda.runtime.getDevice()))
        for index, sample in samples.items():
            planner = Planner(bench.device, sample)
            try:
                prepared[index] = planner, programs_of(planner, bench.device, index)
            except (FuseltError, StepError) as error:
                print(f"{sample}: {error}", file=sys.stderr)
    finally:
        barrier.wait()  # the trials of cuBLASLt's epilogues run on the GPU, and would spoil timings
    for index, (planner, programs) in prepared.items():
        try:
            results[index] = times_of(bench, planner, programs, lock)
        except (MemoryError, StepError) as error:
            print(f"{samples[index]}: {error!r}", file=sys.stderr)


def measure(samples: list[Sample]) -> dict[int, Times]:
    """Return the times of the samples that could be run, by their indices."""
    per_process = INPUT_BYTES + OUTPUT_BYTES + SCRATCH_BYTES + (2 << 30)
    count = max(1, min(len(os.sched_getaffinity(0)), cupy.cuda.Device().mem_info[0] // per_process))
    spawning, numbered = multiprocessing.get_context("spawn"), list(enumerate(samples))
    with spawning.Manager() as manager:
        shared = spawning.Barrier(count), spawning.Lock(), (results := manager.dict())
        workers = [
            spawning.Process(target=_work, args=(dict(numbered[first::count]), *shared))
            for first in range(count)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return dict(results)
