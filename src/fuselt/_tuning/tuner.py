"""Timing the plans that could run a problem."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ml_dtypes
import numpy as np

from fuselt._backends import BACKENDS
from fuselt._dtypes import Array, DType, is_integral
from fuselt._errors import FuseltError
from fuselt._jit.compiler import machine_code
from fuselt._jit.kernel import Kernel
from fuselt._options import Options
from fuselt._plan.builder import AnyProblem, Choice, Context, Gpu
from fuselt._plan.chooser import price_of
from fuselt._plan.steps import KernelStep, Plan
from fuselt._planner.alternatives import dry_run_alone, next_choices, plan_alone
from fuselt._planner.routes import able_backends
from fuselt._runtime.device import Device
from fuselt._runtime.program import StepError
from fuselt._runtime.streams import made_current, new_stream
from fuselt._tuning.store import stored_routes
from fuselt._tuning.workbench import Workbench, result_of

_CONFIGS_PER_KERNEL, _FINALISTS = 6, 5
_HOPELESS = 2.5  # skip a plan whose estimated time is this many times the default plan's
_CLEAR_WIN = 0.98  # to win, a plan must take less than this fraction of the default plan's time
_ACTIVATION_ERROR = 1e-4  # how far cuBLASLt's GELU may differ from ours, beyond rounding error

_log = logging.getLogger("fuselt.tuning")


def _likeliest_choices(context: Context, problem: AnyProblem) -> list[Choice]:
    """Return the few best-estimated configs of each kernel, except those that are far too slow."""
    default = dry_run_alone(context, problem, {})
    if default is None:
        return []
    limit, storable = _HOPELESS * price_of(context.target, default), stored_routes()
    choices = (
        choice
        for choice in next_choices(default, {}, _CONFIGS_PER_KERNEL)
        if choice.keys() <= storable.keys()
    )
    runs = ((choice, dry_run_alone(context, problem, choice)) for choice in choices)
    return [choice for choice, run in runs if run and price_of(context.target, run) < limit]


def candidate_plans(
    gpu: Gpu, options: Options, problem: AnyProblem
) -> Iterator[tuple[Choice, Plan]]:
    """Yield distinct plans to time: the default, the most promising others, and their variants."""
    context, seen, tried = Context(gpu, options, BACKENDS), [], []
    # The estimate for cuBLASLt is the least accurate, so always time its algorithms.
    general = [each for each in able_backends(context, problem) if each.is_general]
    choices: list[Choice] = [
        {},
        *({each.key: each.Config()} for each in general if each.is_tunable),
    ]
    choices += _likeliest_choices(context, problem)
    variant_bases: list[object] = []
    for choice in choices:  # the loop's body appends variants to this list
        plan = None if choice in tried else plan_alone(context, problem, choice)
        tried.append(choice)
        if plan is None:
            continue
        # This plan is a temporary fallback, so a choice that is tuned now must not be stored.
        if plan.is_provisional:
            raise MemoryError("; ".join(plan.fallbacks))
        if plan.steps not in seen:
            seen.append(plan.steps)
            yield choice, plan
        for name, config in choice.items():
            if (backend := stored_routes()[name]) and plan.steps not in variant_bases:
                variant_bases.append(plan.steps)
                choices += ({name: each} for each in backend.variants(context, config, plan))


def agree(expected: Array, actual: Array, dtype: DType) -> bool:
    """Return True if two results, given as raw bytes, differ only by rounding error."""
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
    """Compile the kernels into the disk cache in parallel, since compiling dominates tuning."""
    kernels = {step.kernel for plan in plans for step in plan.steps if isinstance(step, KernelStep)}

    def compile_one(kernel: Kernel) -> None:
        with suppress(FuseltError):  # loading it later raises again, which rules out its plan
            machine_code(kernel, device.target.capability)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, kernels))


def tune(device: Device, options: Options, problem: AnyProblem, callers_stream: int) -> Choice:
    """Return the fastest choice, or `{}` if none clearly beats the default plan.

    A choice is accepted only if its result agrees with the default plan's.
    """
    import cupy

    candidates = list(candidate_plans(device, options, problem))
    if len(candidates) < 2 or candidates[0][0]:
        return {}
    _compile_together(device, (plan for _, plan in candidates))
    cupy.cuda.runtime.streamSynchronize(callers_stream)  # the caller's work would spoil the timings
    stream = new_stream()
    try:
        with made_current(stream):
            scratch = max(plan.scratch_bytes + plan.workspace_bytes for _, plan in candidates)
            workbench = Workbench(device, problem, scratch)
            return _fastest(workbench, candidates, result_of(problem).dtype)
    finally:
        stream.synchronize()
        cupy.get_default_memory_pool().free_all_blocks(stream)


def _fastest(workbench: Workbench, candidates: list[tuple[Choice, Plan]], dtype: DType) -> Choice:
    choices, programs = [], []
    for choice, plan in candidates:
        try:
            programs.append(workbench.program_for(plan))
        except StepError:
            if not choice:
                return {}  # the real call will fail in the same way, and then fall back
        else:
            choices.append(choice)

    rough = workbench.times(programs, rounds=2)
    finalists = [0, *sorted(range(1, len(programs)), key=rough.__getitem__)[:_FINALISTS]]
    times = dict(zip(finalists, workbench.times([programs[i] for i in finalists], 7), strict=True))
    leaders = sorted((i for i in times if times[i] < _CLEAR_WIN * times[0]), key=times.__getitem__)
    # The fastest of many timings may be noise, so time the best two again, each against the default
    # plan alone.
    winners = []
    for index in leaders[:2]:
        default, leader = workbench.times([programs[0], programs[index]], 15)
        if leader < _CLEAR_WIN * default:
            winners.append(index)
    if winners:
        workbench.make_exact()
        expected = workbench.result_bytes(programs[0])
    for index in winners:
        if agree(expected, workbench.result_bytes(programs[index]), dtype):
            return choices[index]
        _log.info("rejected %s, whose result disagrees", choices[index])
    return {}
