"""Timing the plans and algorithms that could run a problem."""

import logging
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from fuselt._dtypes import Array, DType, is_integral
from fuselt._options import Options
from fuselt._planning.algorithms import representative, rival_queries
from fuselt._planning.builder import Builder, Choice, NoAlgorithmError
from fuselt._planning.plan import Plan
from fuselt._planning.problem import Problem
from fuselt._planning.product import plan_product
from fuselt._runtime.device import Device
from fuselt._runtime.program import LaunchError, Program
from fuselt._runtime.streams import made_current
from fuselt._tuning.bench import Bench

_ALGORITHMS = 16  # for the default plan; the other plans get a quarter as many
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
        queries = rival_queries(representative(step.gemm, step.varying))
        count = _ALGORITHMS if choice == Choice() else _ALGORITHMS // 4
        usual, unsplit = (device.candidates(*query) for query in queries)
        for algorithm in (*usual[:count], *unsplit[: count // 4]):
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


def tune(device: Device, options: Options, problem: Problem) -> Choice:
    """Return the fastest choice that gives the default's result, if it is clearly faster."""
    import cupy

    candidates = list(_candidates(device, options, problem))
    if len(candidates) < 2 or candidates[0][0] != Choice():
        return Choice()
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
    times = dict(
        zip(finalists, bench.times([programs[i] for i in finalists], rounds=15), strict=True)
    )
    winners = sorted((i for i in times if times[i] < _CLEAR_WIN * times[0]), key=times.__getitem__)
    if winners:
        bench.make_exact()
        expected = bench.result_of(programs[0])
    for index in winners:
        if agree(expected, bench.result_of(programs[index]), dtype):
            return choices[index]
        _log.info("rejected %s, whose result disagrees", choices[index])
    return Choice()
