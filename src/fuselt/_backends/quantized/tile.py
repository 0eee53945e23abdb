"""The block tile and the launch code that quantized_gemv.cu and quantized_wgmma.cu share.

See tile.cuh and totals.cuh for the device side.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fuselt._dtypes import FLOAT16, FLOAT32, INT8, INT32, DType
from fuselt._jit.arguments import Arguments, Extent, Matrix, epilogue_arguments
from fuselt._jit.formulas import EpilogueFormula
from fuselt._jit.kernel import Constant
from fuselt._passes.dequantize import coding_constants
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import add_kernel, all_aligned, vector_arrays
from fuselt._plan.precision import full_compute_type
from fuselt._plan.steps import LaunchShape
from fuselt._plan.target import Target
from fuselt._plan.work import Counts, Traffic, Work
from fuselt._problem.quantized import Coded, QuantizedProblem
from fuselt._problem.sizes import ceil_div, static
from fuselt._problem.views import View

MOST_BYTES = 1 << 30  # the kernels use 32-bit offsets into every array that TMA does not read

_LINE_BYTES = 128
# A cluster must fit in one GPC, and GPCs differ in size, so clusters of more than two blocks can
# use only this share of the SMs.
_SMS_IN_LARGE_CLUSTERS = 0.85


def is_compact(view: View) -> bool:
    """Return True if the kernels' 32-bit offsets reach all of `view`."""
    return sum(view.max_spans) < MOST_BYTES


def input_code(problem: QuantizedProblem) -> DType:
    """Return the type in which `x` is multiplied, which is its format if it is quantised."""
    return problem.multiplied_x.format if problem.multiplied_x else problem.dtype


def layer_work(
    target: Target,
    problem: QuantizedProblem,
    kernel: str,
    serial: Counts,
    *overlapped: Counts,
    run_bytes: int,
) -> Work:
    """Return the work of a kernel that reads the weight's rows in runs of `run_bytes`."""
    (m, n, k), codes = problem.max_mnk, problem.weight.data.max_bytes
    size = sum(view.max_bytes for _, view in problem.views())
    # Assume that the weight is in DRAM: a model that fits in L2 would not have been quantised.
    counts = {
        "dram": target.memory_clocks(size),
        "short runs": target.memory_clocks(codes * _LINE_BYTES / run_bytes),
    }
    traffic = Traffic(counts, Traffic.of(target, size).least_clocks)
    rate = target.products_per_clock(input_code(problem) if problem.multiplied_x else FLOAT16)
    arithmetic = m * n * k / rate / target.sm_count
    return Work(kernel, serial, overlapped, traffic, arithmetic, is_ours=True)


class LayerTile(NamedTuple):
    """The part of a quantised layer that one block computes."""

    rows: int  # the most rows of `x`
    n: int  # the rows of the weight
    workers: int  # the threads that multiply
    shares: int  # how many warps or warpgroups split the block's K between them
    split_length: int = 0  # the length of the block's range of K; the blocks of a cluster split K

    def __str__(self) -> str:
        return f"{self.rows}x{self.n}x{self.split_length}/{self.shares} on {self.workers} threads"

    @property
    def totals_bytes(self) -> int:
        """The shared memory through which the partial sums are added up."""
        return self.shares * self.rows * (self.n + 4) * 4

    def grid(self, problem: QuantizedProblem) -> tuple[int, int, int]:
        """Return the number of blocks along K (split-K), along N and along M."""
        n, k = map(static, problem.weight.shape)
        down = ceil_div(problem.max_mnk[0], self.rows)
        return ceil_div(k, self.split_length), ceil_div(n, self.n), down

    def blocks_per_sm(self, target: Target, problem: QuantizedProblem) -> int:
        """Return how many blocks the busiest SM runs."""
        grid = self.grid(problem)
        share = _SMS_IN_LARGE_CLUSTERS if grid[0] > 2 else 1
        return math.ceil(math.prod(grid) / (target.sm_count * share))

    def is_allowed(self, context: Context, problem: QuantizedProblem) -> bool:
        """Return True if the options and the GPU allow this split-K count, the cluster size."""
        most = context.target.max_cluster_size if context.options.allow_split_k else 1
        return self.grid(problem)[0] <= most


def add_launch(
    builder: Builder,
    file: Path,
    problem: QuantizedProblem,
    tile: LayerTile,
    work: Work,
    *,
    term: DType,
    threads: int,
    shared_bytes: int,
    constants: Mapping[str, Constant],
    arguments: Arguments,
    preamble: str = "",
) -> None:
    """Add a kernel whose tensor cores take `x` in the type `term`."""
    x, weight, epilogue, grid = problem.x_data, problem.weight, problem.epilogue, tile.grid(problem)
    scheme = problem.multiplied_x
    x_scale = problem.x.scale if isinstance(problem.x, Coded) else None
    accumulator = INT32 if term == INT8 else FLOAT32

    def beside_x(view: Matrix) -> Matrix:
        """Give `view` the batch axes of `x`, since all of a kernel's matrices share one type."""
        return view._replace(batch_strides=(0,) * len(Matrix.of(x).batch_strides))

    add_kernel(
        builder,
        file,
        LaunchShape(grid, (threads, 1, 1), (grid[0], 1, 1), shared_bytes),
        constants={
            **coding_constants(weight),
            "Input": x.dtype,
            "InputCode": input_code(problem),
            "InputScale": x_scale.dtype if x_scale else FLOAT32,
            "INPUT_BLOCK_WIDTH": scheme.block[1] if scheme and scheme.block else 0,
            "ALIGNED": all_aligned(vector_arrays(epilogue), 8),
            "IS_BATCHED": x.ndim > 2,
            "Term": term,
            "Accumulator": accumulator,
            "ROWS": tile.rows,
            "TILE_N": tile.n,
            "WORKERS": tile.workers,
            "SHARES": tile.shares,
            "THREADS": threads,
            **constants,
        },
        arguments={
            **arguments,
            "extent": Extent.of(epilogue.out.shape),
            "epilogue": epilogue_arguments(epilogue),
            "x": Matrix.of(x),
            "x_scale": Matrix.of(x_scale) if x_scale else beside_x(Matrix.of(None)),
            "weight": beside_x(Matrix.of(weight.data)),
            "scale": beside_x(Matrix.of(weight.scale)),
            "zero_point": beside_x(Matrix.of(weight.zero_point)),
            "order": beside_x(Matrix.of(weight.order and weight.order.at_least_2d())),
            "k": static(weight.shape[-1]),
            "split_length": tile.split_length,
        },
        writes=epilogue.outputs,
        work=lambda: work,
        summary=f"the product with {weight.scheme.format} codes, with {epilogue}",
        formula=EpilogueFormula.of(epilogue, FLOAT32, epilogue.out.dtype),
        preamble=preamble,
        compute_type=full_compute_type(accumulator),
    )
