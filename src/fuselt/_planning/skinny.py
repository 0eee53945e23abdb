"""The `skinny` backend: single kernels for products that are only memory traffic."""

from collections.abc import Sequence

from fuselt._activations import IDENTITY
from fuselt._dtypes import COMPLEXES, FLOAT64, HALVES, REALS
from fuselt._kernels.source import Constant
from fuselt._planning.arguments import (
    MAX_GRID,
    THREADS,
    WIDEST_BLOCK,
    Geometry,
    all_aligned,
    describe_epilogue,
    epilogue_constants,
    epilogue_views,
    epilogue_words,
    lanes_for,
    launch,
    matrix_words,
    sweep_geometry,
)
from fuselt._planning.builder import Builder
from fuselt._planning.library import EPILOGUES
from fuselt._planning.precision import full_compute_type, may_split, sum_type
from fuselt._planning.problem import Problem
from fuselt._planning.sizes import Rows, Word, ceil_div, round_up, word
from fuselt._planning.views import VECTOR_BYTES, View

_WARP = 32
_WARPS = THREADS // _WARP

_THIN_DEPTH = 4  # loads that a lane has in flight for each tile
_THIN_WARPS_PER_SM = 32  # what the registers allow
_THIN_LEAST_TALL = 512  # below this the library's split-K spreads the work better
_SHALLOW_TERMS = 8
_SHALLOW_DEPTH = 4
_SHALLOW_BLOCKS_PER_SM = 6
_TILE_TERMS = 64  # with more, padding for the library is faster
_TILE_BLOCKS_PER_SM = 2
_TILE_WEIGHT_BYTES = 32 << 10
_LEAST_ROWS = 2048  # for the shallow kernels, whose blocks first load the weights


def plan_skinny(builder: Builder, problem: Problem, *, insist: bool = False) -> bool:
    """Plan `problem` on a skinny kernel if one wins or, with `insist`, if one can do it."""
    options = builder.options
    if (
        options.batch_invariant
        or problem.batch_shape
        or problem.dtype not in REALS
        or problem.out.dtype in COMPLEXES
        or not problem.a.dtype == problem.b.dtype == problem.dtype
        or isinstance(problem.depth, Rows)
        or sum_type(options, problem) != problem.accumulator
        or (problem.dtype in HALVES and builder.target.capability < (8, 0))
    ):
        return False
    return any(plan(builder, problem, insist) for plan in (_shallow, _thin, _shallow_tiles))


def _launch(
    builder: Builder,
    problem: Problem,
    name: str,
    geometry: Geometry,
    matrices: Sequence[View],
    extra_words: Sequence[Word],
    constants: dict[str, Constant],
) -> None:
    words = epilogue_words(problem) + [w for view in matrices for w in matrix_words(view)]
    types = {"Source": problem.dtype, "Product": problem.accumulator}
    builder.products.append(("skinny", full_compute_type(problem.accumulator)))
    builder.note("one dimension is so small that the job is memory traffic")
    launch(
        builder,
        name,
        f"the product, with {describe_epilogue(problem)}",
        geometry,
        [*words, *extra_words],
        epilogue_constants(problem, lean=name != "thin") | types | constants,
        writes=[problem.out],
        activation=problem.activation,
    )


def _suits_library(problem: Problem) -> bool:
    """Say whether the library would do it all in one launch of an aligned kernel."""
    is_fused = problem.activation is IDENTITY or (
        problem.activation in EPILOGUES and problem.residual is None
    )
    return is_fused and all_aligned([problem.a, problem.b, problem.out], 8)


def _thin(builder: Builder, problem: Problem, insist: bool) -> bool:
    """Plan for a few rows, or a few columns."""
    gated, is_half = problem.activation.gated, problem.dtype in HALVES
    tall_is_a = problem.rows > problem.columns and not gated
    tall, few = (problem.a, problem.b) if tall_is_a else (problem.b, problem.a)
    tall_rows, few_rows = problem.out.shape[0 if tall_is_a else 1], few.shape[0]
    if few_rows > (16 if is_half else 8) or not may_split(builder.options):
        return False
    if not (tall.has_contiguous_rows and few.has_contiguous_rows):
        return False
    lanes = VECTOR_BYTES // problem.dtype.itemsize
    steps = ceil_div(problem.depth, 4 * lanes * _THIN_DEPTH)
    resident = _THIN_WARPS_PER_SM * builder.target.multiprocessors
    # Past one wave of blocks the library streams half types as well, if it can be used alone.
    has_edge = (
        not is_half or _WARPS * ceil_div(tall_rows, 8) <= resident or not _suits_library(problem)
    )
    wins = (
        few_rows <= (8 if is_half else 4)
        and problem.dtype != FLOAT64
        and problem.depth >= 4 * lanes
        and tall_rows >= max(_THIN_LEAST_TALL, problem.depth // 8)
        and has_edge
    )
    if not (wins or insist):
        return False

    tiles = 2 if gated or tall_rows >= 16 * resident or few_rows > 8 else 1
    groups = ceil_div(tall_rows, 8 if gated else 8 * tiles)
    if groups >= resident and steps <= _WARPS:
        split = 1 if steps <= 4 else 2  # short sums, and enough of them to fill the GPU
    else:
        split = min(_WARPS, 1 << (steps - 1).bit_length())
    geometry = Geometry((ceil_div(groups, _WARPS // split), 1, 1), (_WARP, split, _WARPS // split))
    constants: dict[str, Constant] = {
        "ALIGNED": all_aligned([tall, few], lanes),
        "FEW": round_up(int(few_rows), 8) if is_half else 1 << (few_rows - 1).bit_length(),
        "TILES": tiles,
        "DEPTH": _THIN_DEPTH,
        "TALL_IS_A": tall_is_a,
    }
    _launch(builder, problem, "thin", geometry, [tall, few], [word(problem.depth)], constants)
    return True


def _shallow(builder: Builder, problem: Problem, insist: bool) -> bool:
    """Plan for so few terms that the result's bytes are the whole cost."""
    if problem.depth > _SHALLOW_TERMS or problem.activation.gated:
        return False
    wins = problem.depth <= _SHALLOW_TERMS // 2 and problem.rows >= _LEAST_ROWS
    if not (wins or insist) or problem.out.is_column_major:
        return False

    lanes = min(lanes_for(problem.out.dtype), 32 // problem.dtype.itemsize)  # fits shared memory
    (across, down, _), block = sweep_geometry(problem.out.shape, lanes, _SHALLOW_DEPTH)
    down = min(down, ceil_div(_SHALLOW_BLOCKS_PER_SM * builder.target.multiprocessors, across))
    constants: dict[str, Constant] = {
        "ALIGNED": all_aligned(epilogue_views(problem), lanes),
        "LANES": lanes,
        "DEPTH": _SHALLOW_DEPTH,
        "TERMS": problem.depth,
        "WIDEST_BLOCK": WIDEST_BLOCK,
    }
    geometry = Geometry((across, down, 1), block)
    _launch(builder, problem, "shallow", geometry, [problem.a, problem.b], [], constants)
    return True


def _shallow_tiles(builder: Builder, problem: Problem, insist: bool) -> bool:
    """Plan for few enough terms for the weights to stay in shared memory."""
    if problem.dtype not in HALVES or problem.depth > _TILE_TERMS or problem.activation.gated:
        return False
    aligned = all_aligned(epilogue_views(problem), 8)
    spans = ceil_div(problem.depth, 32)
    groups = _TILE_WEIGHT_BYTES // (32 * 32 * spans * problem.dtype.itemsize)
    across = ceil_div(problem.columns, 32 * groups)
    # It has less arithmetic to spare than the library, so it must save a pass over x or out.
    saves_pass = problem.activation not in (IDENTITY, *EPILOGUES) or (
        across == 1 and (spans == 1 or not _suits_library(problem))
    )
    wins = saves_pass and aligned and problem.rows >= _LEAST_ROWS
    if not (wins or insist) or not problem.a.has_contiguous_rows:
        return False

    resident = max(1, _TILE_BLOCKS_PER_SM * builder.target.multiprocessors // across)
    down = min(ceil_div(problem.rows, 16 * _WARPS), resident, MAX_GRID)
    geometry = Geometry((across, down, 1), (_WARP, _WARPS, 1))
    constants: dict[str, Constant] = {"ALIGNED": aligned, "SPANS": spans, "GROUPS": groups}
    matrices, depth = [problem.a, problem.b], [word(problem.depth)]
    _launch(builder, problem, "shallow_tiles", geometry, matrices, depth, constants)
    return True
