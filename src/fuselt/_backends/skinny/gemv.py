"""GEMV and its like: one operand has a few rows, and the other, tall one is read once."""

from pathlib import Path
from typing import NamedTuple

from fuselt._dtypes import HALVES
from fuselt._jit.arguments import Matrix
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import MAX_GRID, THREADS, add_product_kernel, all_aligned
from fuselt._plan.precision import may_split
from fuselt._plan.steps import LaunchShape
from fuselt._plan.target import Target
from fuselt._plan.work import Traffic, Work, activation_instructions, product_work, type_label
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, ceil_power, round_up, upper
from fuselt._problem.views import VECTOR_BYTES, View

_WARPS = THREADS // 32
_UNROLL = 4  # loads that a lane has in flight for each tile
_WARPS_PER_SM = 32  # what the registers allow
_MAX_K = 1 << 30  # the kernel counts K in 32 bits


class _Sides(NamedTuple):
    tall_is_a: bool
    tall: View
    few: View
    tall_rows: int  # in each half, under a gated activation
    few_rows: int

    @classmethod
    def of(cls, problem: Problem) -> "_Sides":
        (m, n, _), result_columns = problem.max_mnk, upper(problem.out.shape[-1])
        if m > n and not problem.activation.gated:
            return cls(True, problem.a, problem.b, m, n)
        return cls(False, problem.b, problem.a, result_columns, m)


def supports(context: Context, problem: Problem) -> bool:
    """Say whether the kernel can run `problem`. Its warps split K, so that must be allowed."""
    return (
        _Sides.of(problem).few_rows <= (16 if problem.dtype in HALVES else 8)
        and upper(problem.batches) <= MAX_GRID
        and upper(problem.k) <= _MAX_K
        and may_split(context.options)
        and problem.a.has_contiguous_rows
        and problem.b.has_contiguous_rows
    )


class _Layout(NamedTuple):
    """How the warps share out the tall matrix. Each group of rows has `group_warps` to split K."""

    tiles: int  # of 8 tall rows, in a group
    group_warps: int
    rounds: int  # of loads, by each warp
    blocks: int  # for each matrix of the batch
    few: int  # the few rows, rounded up to what the kernel multiplies
    is_aligned: bool

    @classmethod
    def of(cls, target: Target, problem: Problem) -> "_Layout":
        _, tall, few, tall_rows, few_rows = _Sides.of(problem)
        gated, width = problem.activation.gated, VECTOR_BYTES // problem.dtype.itemsize
        resident_warps, batches = _WARPS_PER_SM * target.sm_count, upper(problem.batches)
        tiles = 2 if gated or batches * tall_rows >= 16 * resident_warps or few_rows > 8 else 1
        groups = ceil_div(tall_rows, 8 if gated else 8 * tiles)
        rounds = ceil_div(upper(problem.k), 4 * width * _UNROLL)
        if batches * groups >= resident_warps and rounds <= _WARPS:
            group_warps = 1 if rounds <= 4 else 2  # K is short, and the groups alone fill the GPU
        else:
            group_warps = min(_WARPS, ceil_power(rounds))
        return cls(
            tiles,
            group_warps,
            ceil_div(rounds, group_warps),
            ceil_div(groups, _WARPS // group_warps),
            round_up(few_rows, 8) if problem.dtype in HALVES else ceil_power(few_rows),
            all_aligned([tall, few], width),
        )


def work(target: Target, problem: Problem) -> Work:
    """Count what the kernel does, for the busiest SM."""
    tiles, group_warps, rounds, blocks, few, is_aligned = _Layout.of(target, problem)
    blocks = ceil_div(upper(problem.batches) * blocks, target.sm_count)
    waves, loads = ceil_div(blocks * _WARPS, _WARPS_PER_SM), blocks * rounds * tiles
    activation = activation_instructions(problem.epilogue, problem.out.dtype)
    serial = {
        "launch": 1,
        "unaligned": not is_aligned,
        "split-K warps": group_warps,
        "few rows": few * tiles,
        "one activation": activation,
        "epilogue arrays": sum(1 for _ in problem.epilogue.arrays()),
    }
    latency = {
        "waves": waves,
        "rounds": waves * rounds,
        "unaligned rounds": waves * rounds * (not is_aligned),
        "own products": waves * rounds * tiles * few,
    }
    issue = {
        "blocks": blocks * tiles,
        "loads": loads,
        "unaligned loads": loads * (not is_aligned),
        "products": loads * few,
        "unaligned products": loads * few * (not is_aligned),
        "activation": blocks * tiles * few * activation / group_warps,
    }
    size = _Sides.of(problem).tall.max_bytes
    traffic = Traffic.of_product(target, problem, bytes_in_waves=size * (waves > 1))
    kernel = f"gemv {type_label(problem.dtype)}"
    return product_work(target, problem, kernel, serial, latency, issue, traffic=traffic)


def emit(builder: Builder, problem: Problem) -> None:
    """Add the launch."""
    sides, layout = _Sides.of(problem), _Layout.of(builder.target, problem)
    block = (32, layout.group_warps, _WARPS // layout.group_warps)
    add_product_kernel(
        builder,
        Path(__file__).with_suffix(".cu"),
        LaunchShape((layout.blocks, upper(problem.batches), 1), block),
        problem,
        work(builder.target, problem),
        constants={
            "Source": problem.dtype,
            "ALIGNED": layout.is_aligned,
            "FEW": layout.few,
            "TILES": layout.tiles,
            "UNROLL": _UNROLL,
            "TALL_IS_A": sides.tall_is_a,
        },
        arguments={"tall": Matrix.of(sides.tall), "few": Matrix.of(sides.few), "k": problem.k},
    )
