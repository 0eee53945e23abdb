"""Timing the plans and algorithms that could run a problem."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import ml_dtypes
import numpy as np

from fuselt._dtypes import Array, DType, is_integral
from fuselt._kernels.compiler import machine_code
from fuselt._options import Options
from fuselt._planning.algorithms import rival_queries
from fuselt._planning.builder import Builder, Choice, NoAlgorithmError
from fuselt._planning.plan import KernelStep, Plan
from fuselt._planning.problem import Problem
from fuselt._planning.product import plan_product
from fuselt._runtime.device import Device
from fuselt._runtime.program import LaunchError, Program
from fuselt._runtime.streams import made_current
from fuselt._tuning.bench import Bench

_FINALISTS = 5
_CLEAR_WIN = 0.98  # of the default's time
_ACTIVATION_ERROR = 1e-4  # between the library's GELU and ours, besides rounding

_log = logging.getLogger("fuselt.tuning")


def _plan(device: Device, options: Options, problem: Problem, choice: Choice) -> Plan | None:
    builder = Builder(device.target, options, device, lambda _: choice)
    try:
        plan_product(builder, problem)
    except NoAlgorithmError:
        return None
    return builder.finish()


def _candidates(
    device: Device, options: Options, problem: Problem
) -> Iterator[tuple[Choice, Plan]]:
    """Yield distinct plans, the default first."""
    seen: set[object] = set()

    def is_new(plan: Plan | None) -> bool:
        known = len(seen)
        seen.add(None if plan is None else plan.steps)
        return plan is not None and len(seen) > known

    routes = [Choice(route, fuse) for fuse in (True, False) for route in ("padded", "unpadded")]
    for choice in (Choice(), Choice("skinny"), *routes):
        plan = _plan(device, options, problem, choice)
        if plan is None or not is_new(plan):
            continue
        yield choice, plan
        if not plan.library_steps:
            continue
        step = plan.library_steps[0]
        share = 2 if choice == Choice() else 8  # of each answer, most of them for the default
        answers = (
            device.candidates(query, count)[: count // share]
            for query, count in rival_queries(step.gemm, step.varying)
        )
        for algorithm in chain.from_iterable(answers):
            variant = choice._replace(algorithm=algorithm.to_bytes())
            other = _plan(device, options, problem, variant)
            if other is not None and is_new(other):
                yield variant, other


def agree(expected: Array, actual: Array, dtype: DType) -> bool:
    """Say whether two results, as bytes, differ by no more than their roundings can."""
    bits = f"u{min(dtype.itemsize, 8)}"
    differing = np.flatnonzero(expected.view(bits) != actual.view(bits))
    if differing.size == 0 or is_integral(dtype) or dtype.kind == "c":
        return differing.size == 0 or np.array_equal(
            expected.view(dtype), actual.view(dtype), equal_nan=dtype.kind == "c"
        )
    first, second = (
        result.view(dtype)[differing].astype(np.float32) for result in (expected, actual)
    )
    tolerance = 2 * float(ml_dtypes.finfo(dtype).eps)
    return bool(np.allclose(first, second, rtol=tolerance, atol=_ACTIVATION_ERROR))


def _compile_together(device: Device, plans: Iterator[Plan]) -> None:
    """Fill the disk cache on several cores: one by one, compiling would be most of the time."""
    kernels = {step.kernel for plan in plans for step in plan.steps if isinstance(step, KernelStep)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(machine_code, capability=device.target.capability), kernels))


def tune(device: Device, options: Options, problem: Problem) -> Choice:
    """Return the fastest choice that gives the default's result, if it is clearly faster."""
    import cupy

    candidates = list(_candidates(device, options, problem))
    if len(candidates) < 2 or candidates[0][0] != Choice():
        return Choice()
    _compile_together(device, (plan for _, plan in candidates))
    cupy.cuda.get_current_stream().synchronize()  # the caller's work would spoil the timings
    stream = cupy.cuda.Stream(non_blocking=True)
    try:
        with made_current(stream):
            scratch = max(plan.scratch_bytes + plan.workspace_bytes for _, plan in candidates)
            return _fastest(Bench(device, problem, scratch), device, candidates, problem.out.dtype)
    finally:
        stream.synchronize()
        cupy.get_default_memory_pool().free_all_blocks(stream)


def _fastest(
    bench: Bench, device: Device, candidates: list[tuple[Choice, Plan]], dtype: DType
) -> Choice:
    choices, programs = [], []
    for choice, plan in candidates:
        program = Program(plan, device)
        try:
            bench.accepts(program)
        except LaunchError:
            if choice == Choice():
                return choice  # the real call will meet the same refusal, and fall back
        else:
            choices.append(choice)
            programs.append(program)

    rough = bench.times(programs, rounds=2)
    finalists = [0, *sorted(range(1, len(programs)), key=rough.__getitem__)[:_FINALISTS]]
    times = dict(zip(finalists, bench.times([programs[i] for i in finalists], 7), strict=True))
    leaders = sorted((i for i in times if times[i] < _CLEAR_WIN * times[0]), key=times.__getitem__)
    # The best of many may just have been lucky, so it must win again in a race of two.
    winners = []
    for index in leaders[:2]:
        default, leader = bench.times([programs[0], programs[index]], 15)
        if leader < _CLEAR_WIN * default:
            winners.append(index)
    if winners:
        bench.make_exact()
        expected = bench.result_of(programs[0])
    for index in winners:
        if agree(expected, bench.result_of(programs[index]), dtype):
            return choices[index]
        _log.info("rejected %s, whose result disagrees", choices[index])
    return Choice()
