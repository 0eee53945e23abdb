"""A few rows by a quantised weight, in one launch that reads only its codes."""

from functools import partial
from pathlib import Path

from fuselt._backends.skinny.quantized_costs import estimate_us
from fuselt._backends.skinny.quantized_tiling import (
    WIDEST_INPUT_BLOCK,
    Terms,
    Tiling,
    tilings,
    total_rows,
)
from fuselt._dtypes import FLOAT32, FLOAT64, INT4, INT8, INT32
from fuselt._jit.arguments import Extent, Matrix, epilogue_arguments
from fuselt._jit.formulas import EpilogueFormula
from fuselt._jit.wgmma import wgmma_source
from fuselt._passes.dequantize import coding_constants
from fuselt._plan.builder import Builder, Context
from fuselt._plan.kernels import MAX_GRID, add_kernel, all_aligned
from fuselt._plan.precision import full_compute_type, may_split
from fuselt._plan.steps import LaunchShape
from fuselt._problem.quantized import Coded, QuantizedProblem
from fuselt._problem.sizes import static
from fuselt._problem.views import VECTOR_BYTES

_MOST_BYTES = 1 << 30  # that an array spans, since the kernel's offsets have 32 bits
_MOST_QUANTIZED_ROWS = 16  # every block quantises them again
# With more rows, others win: 8-bit tensor cores, or those on a weight that a pass has dequantised.
_MOST_ROWS_OF_CODES, _MOST_ROWS, _MOST_FLOAT32_ROWS = 16, 256, 64


def _reads_weight(weight: Coded) -> bool:
    data, (n, k) = weight.data, map(static, weight.shape)
    is_whole = (static(data.shape[-1]) + data.padding[1]) % VECTOR_BYTES == 0
    is_aligned = data.strides[-1] == 1 and data.alignment() == VECTOR_BYTES and is_whole
    is_near = all(sum(view.max_spans) < _MOST_BYTES for view in weight[1:] if view)
    return is_aligned and is_near and n <= 32 * MAX_GRID and k < _MOST_BYTES


def _reads_x(problem: QuantizedProblem) -> bool:
    x, scheme = problem.x, problem.multiplied_x
    if sum(problem.x_data.max_spans) >= _MOST_BYTES:
        return False
    if scheme is None:
        return True
    height, width = scheme.block or (1, 1)
    if isinstance(x, Coded):
        return scheme.format != INT4 and height == 1 and problem.weight.order is None
    is_held = WIDEST_INPUT_BLOCK % width == 0 and problem.weight.order is None
    return is_held and total_rows(problem) <= _MOST_QUANTIZED_ROWS


def _most_rows(problem: QuantizedProblem) -> int:
    x, weight = problem.multiplied_x, problem.weight.scheme
    if x is None:
        return _MOST_FLOAT32_ROWS if problem.dtype == FLOAT32 else _MOST_ROWS
    return _MOST_ROWS if weight.format == INT4 else _MOST_ROWS_OF_CODES


def tiling_for(context: Context, problem: QuantizedProblem) -> Tiling | None:
    """Return the fastest, if the kernel can do the problem and should win."""
    target, terms = context.target, Terms.of(problem)
    if terms is None or target.capability < (8, 0) or not may_split(context.options):
        return None
    if FLOAT64 in (problem.dtype, problem.epilogue.out.dtype):
        return None
    if not (_reads_weight(problem.weight) and _reads_x(problem)):
        return None
    if total_rows(problem) > _most_rows(problem):
        return None
    estimate = partial(estimate_us, target, problem)
    return min(tilings(target, problem, terms), key=estimate, default=None)


def emit(builder: Builder, problem: QuantizedProblem, tiling: Tiling) -> None:
    """Add the launch."""
    x, weight, epilogue, terms = problem.x_data, problem.weight, problem.epilogue, tiling.terms
    scheme = problem.multiplied_x
    x_scale = problem.x.scale if isinstance(problem.x, Coded) else None
    grid, threads = tiling.grid(problem), 32 * tiling.warps
    accumulator = INT32 if terms.term == INT8 else FLOAT32

    def beside_x(view: Matrix) -> Matrix:
        """Every `Matrix` of a kernel has as many batch axes."""
        return view._replace(batch_strides=(0,) * len(Matrix.of(x).batch_strides))

    add_kernel(
        builder,
        Path(__file__).with_suffix(".cu"),
        LaunchShape(grid, (threads, 1, 1), (grid[0], 1, 1), tiling.shared_bytes),
        constants={
            **coding_constants(weight),
            "HAS_ORDER": weight.order is not None,
            "Input": x.dtype,
            "InputCode": terms.input_code,
            "InputScale": x_scale.dtype if x_scale else FLOAT32,
            "INPUT_BLOCK_WIDTH": scheme.block[1] if scheme and scheme.block else 0,
            "INPUT_ALIGNED": all_aligned(
                [x], VECTOR_BYTES // min(x.dtype.itemsize, terms.term.itemsize)
            ),
            "ALIGNED": False,
            "IS_BATCHED": x.ndim > 2,
            "Term": terms.term,
            "LOAD_BYTES": terms.load_bytes,
            "ROWS": tiling.rows,
            "WARPS_N": tiling.warps_n,
            "THREADS": threads,
            "TILES": tiling.tiles,
            "ROW_BYTES": tiling.row_bytes,
            "STAGES": tiling.stages,
            "STREAMS_INPUT": tiling.streams_input,
            "USES_WGMMA": tiling.uses_wgmma,
            "Accumulator": accumulator,
        },
        arguments={
            "extent": Extent.of(epilogue.out.shape),
            "epilogue": epilogue_arguments(epilogue),
            "x": Matrix.of(x),
            "x_scale": Matrix.of(x_scale) if x_scale else beside_x(Matrix.of(None)),
            "x_per_row": int(problem.x_per_row),
            "weight": beside_x(Matrix.of(weight.data)),
            "scale": beside_x(Matrix.of(weight.scale)),
            "zero_point": beside_x(Matrix.of(weight.zero_point)),
            "order": beside_x(Matrix.of(weight.order and weight.order.at_least_2d())),
            "k": static(weight.shape[-1]),
            "slice_terms": tiling.slice_terms,
            "phase_terms": tiling.phase_terms,
        },
        writes=epilogue.outputs,
        summary=f"the product with {weight.scheme.format} codes, with {epilogue}",
        formula=EpilogueFormula.of(epilogue, FLOAT32, epilogue.out.dtype),
        preamble=wgmma_source(terms.term, terms.term, tiling.rows, ("registers", "k-major"))
        if tiling.uses_wgmma
        else "",
        compute_type=full_compute_type(accumulator),
    )
