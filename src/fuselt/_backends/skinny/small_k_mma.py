"""The kernel for float16 or bfloat16 with a K so small that the weights stay in shared memory."""

from pathlib import Path

from fuselt._dtypes import HALVES
from fuselt._jit.arguments import Matrix
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import MAX_GRID, THREADS, add_product_kernel, all_aligned, vector_arrays
from fuselt._plan.steps import LaunchShape
from fuselt._plan.target import Target
from fuselt._plan.work import Work, activation_instructions, product_work
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, upper

_MAX_K = 64
_WARPS = THREADS // 32
_BLOCKS_PER_SM = 2
_SHARED_BYTES = 32 << 10


def _tiling(problem: Problem) -> tuple[int, int, int]:
    """Count the 32-element steps of K, a block's groups of 32 columns, and the blocks along N."""
    _, n, k = problem.max_mnk
    k_steps = ceil_div(k, 32)
    groups = _SHARED_BYTES // (32 * 32 * k_steps * problem.dtype.itemsize)
    return k_steps, groups, ceil_div(n, 32 * groups)


def supports(context: Context, problem: Problem) -> bool:
    """Return True if the kernel can run `problem`."""
    is_plain = problem.a.has_contiguous_rows and not (
        problem.batch_shape or problem.activation.gated
    )
    return is_plain and problem.dtype in HALVES and upper(problem.k) <= _MAX_K


def _blocks_down(target: Target, problem: Problem, across: int) -> int:
    """Return the blocks along M. They are few, because each starts by loading its weights."""
    resident = max(1, _BLOCKS_PER_SM * target.sm_count // across)
    return min(ceil_div(upper(problem.m), 16 * _WARPS), resident, MAX_GRID)


def work(target: Target, problem: Problem) -> Work:
    """Count what the kernel does, for the busiest SM."""
    (k_steps, groups, across), (m, n, _) = _tiling(problem), problem.max_mnk
    down, groups = _blocks_down(target, problem, across), min(groups, ceil_div(n, 32))
    rounds, blocks = ceil_div(m, 16 * _WARPS * down), ceil_div(across * down, target.sm_count)
    tiles = rounds * groups
    activation = activation_instructions(problem.epilogue, problem.out.dtype)
    unaligned_out = not all_aligned(vector_arrays(problem.epilogue), 8)
    serial = {"launch": 1, "weights": k_steps * groups}
    latency = {
        "rounds": rounds,
        "own tiles": tiles,
        "own activation": tiles * activation,
        "own unaligned tiles": tiles * unaligned_out,
    }
    issue = {
        "loads": blocks * rounds * k_steps,
        "unaligned loads": blocks * rounds * k_steps * (not all_aligned([problem.a], 8)),
        "products": blocks * tiles * k_steps,
        "tiles": blocks * tiles,
        "unaligned tiles": blocks * tiles * unaligned_out,
        "activation": blocks * tiles * activation,
    }
    return product_work(target, problem, "small_k_mma", serial, latency, issue, is_specialised=True)


def emit(builder: Builder, problem: Problem) -> None:
    """Add the launch."""
    k_steps, groups, across = _tiling(problem)
    add_product_kernel(
        builder,
        Path(__file__).with_suffix(".cu"),
        LaunchShape((across, _blocks_down(builder.target, problem, across), 1), (32, _WARPS, 1)),
        problem,
        work(builder.target, problem),
        constants={
            "Source": problem.dtype,
            "ALIGNED": all_aligned(vector_arrays(problem.epilogue), 8),
            "K_STEPS": k_steps,
            "GROUPS": groups,
        },
        arguments={"a": Matrix.of(problem.a), "b": Matrix.of(problem.b), "k": problem.k},
    )
