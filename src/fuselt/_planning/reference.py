"""The `reference` backend: slow, and right on anything."""

from fuselt._planning.arguments import (
    MAX_GRID,
    Geometry,
    describe_epilogue,
    epilogue_constants,
    epilogue_words,
    launch,
    matrix_words,
)
from fuselt._planning.builder import Builder
from fuselt._planning.precision import full_compute_type
from fuselt._planning.problem import Problem
from fuselt._planning.sizes import ceil_div, word

_TILE = 16


def plan_reference(builder: Builder, problem: Problem) -> None:
    """Do the whole problem in one launch, with no scratch."""
    a, b = problem.a, problem.b
    grid = (
        ceil_div(problem.out.shape[-1], _TILE),
        min(ceil_div(problem.rows, _TILE), MAX_GRID),
        min(problem.batches, MAX_GRID),
    )
    types = {"AType": a.dtype, "BType": b.dtype, "Product": problem.accumulator}
    builder.products.append(("reference", full_compute_type(problem.accumulator)))
    launch(
        builder,
        "reference",
        f"the product, with {describe_epilogue(problem)}",
        Geometry(grid, (_TILE, _TILE, 1)),
        [*epilogue_words(problem), *matrix_words(a), *matrix_words(b), word(problem.depth)],
        epilogue_constants(problem, lean=False) | types | {"ALIGNED": False},
        writes=[problem.out],
        activation=problem.activation,
    )
