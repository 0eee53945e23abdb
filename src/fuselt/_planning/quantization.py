"""The steps that quantise a matrix, and what quantised products need of the GPU."""

import math

from fuselt._dtypes import E4M3, FLOAT8S, FLOAT32, FORMAT_LIMITS, INT8, INT32, DType
from fuselt._errors import UnsupportedError
from fuselt._kernels.source import Constant
from fuselt._planning.arguments import (
    MAX_GRID,
    THREADS,
    Geometry,
    all_aligned,
    extent_words,
    lanes_for,
    launch,
    matrix_words,
)
from fuselt._planning.builder import Builder
from fuselt._planning.passes import finish
from fuselt._planning.problem import Problem
from fuselt._planning.sizes import NULL, Word, ceil_div, round_up
from fuselt._planning.views import VECTOR_BYTES, View

_FP8_CAPABILITY = (8, 9)
_DEPTH = 2
_BLOCKS_PER_SM = 8


def require_format(builder: Builder, format: DType) -> None:
    """Refuse FP8 on a GPU that has none."""
    target = builder.target
    if format in FLOAT8S and target.capability < _FP8_CAPABILITY:
        raise UnsupportedError(
            f"{format} needs a GPU of compute capability 8.9 or later, and {target.name} has "
            "{}.{}; use 'int8'".format(*target.capability)
        )


def plan_quantize(builder: Builder, source: View, out: View, scale: View, *, per_row: bool) -> None:
    """Fill `out`, which may be wider than `source`, and the scale of each row or of the whole."""
    require_format(builder, out.dtype)
    if scale.size == 0:
        return
    lanes = lanes_for(source.dtype, out.dtype)
    rows, packs, batches = out.shape[-2], ceil_div(out.shape[-1], lanes), math.prod(out.shape[:-2])
    width = min(THREADS, max(32, 1 << (ceil_div(packs, _DEPTH) - 1).bit_length()))
    height = THREADS // width
    grid = [1, min(ceil_div(rows, height), MAX_GRID), min(batches, MAX_GRID)]
    if not per_row:  # every block reads every block's maximum, so there must be few
        blocks = _BLOCKS_PER_SM * builder.target.multiprocessors
        grid[2] = max(1, min(grid[2], blocks))
        grid[1] = max(1, min(grid[1], blocks // grid[2]))
        grid[0] = max(1, min(ceil_div(packs, width * _DEPTH), blocks // (grid[1] * grid[2])))
    geometry = Geometry((grid[0], grid[1], grid[2]), (width, height, 1))
    maxima = None if per_row else builder.dense_scratch((math.prod(grid),), INT32)

    words = extent_words(out.shape) + matrix_words(source) + matrix_words(out)
    words += [*matrix_words(scale.broadcast((*out.shape[:-1], 1))), Word(source.shape[-1])]
    words += [NULL, NULL] if maxima is None else [maxima.address, Word(maxima.size)]
    constants: dict[str, Constant] = {
        "Source": source.dtype,
        "Result": out.dtype,
        "ALIGNED": all_aligned([source, out], lanes) and source.shape == out.shape,
        "LANES": lanes,
        "DEPTH": _DEPTH,
        "LIMIT": int(FORMAT_LIMITS[out.dtype]),
        "PER_ROW": per_row,
    }
    for measures in (False,) if per_row else (True, False):
        summary = "the largest magnitude" if measures else f"scaled to {out.dtype}"
        variant = constants | {"MEASURES": measures}
        launch(builder, "quantize", summary, geometry, words, variant, writes=[out, scale])


def quantize_on_the_fly(builder: Builder, problem: Problem, *, per_row: bool) -> Problem:
    """Return `problem` with `a` quantised into scratch, already padded."""
    if builder.options.batch_invariant and not per_row:
        raise UnsupportedError(
            "batch_invariant=True cannot hold when x is quantised per tensor, since every row "
            "moves the scale; quantise the weight with per='row'"
        )
    *outer, depth = problem.a.shape
    width = round_up(depth, VECTOR_BYTES)
    a = builder.dense_scratch((*outer, width), INT8 if problem.b.dtype == INT8 else E4M3)
    scale = builder.dense_scratch((*outer, 1) if per_row else (), FLOAT32)
    plan_quantize(builder, problem.a, a, scale, per_row=per_row)
    a = a._replace(shape=problem.a.shape, margin=(0, width - depth))
    return problem._replace(a=a, row_scale=scale.broadcast(problem.product_shape))


def plan_dequantize(builder: Builder, data: View, scale: View, out: View) -> None:
    """Fill `out` with `data` times its scales: the epilogue of a product that is `data` itself."""
    if out.size:
        scales = scale.broadcast(out.shape)
        finish(builder, Problem(data, data, out, FLOAT32, column_scale=scales), data)
