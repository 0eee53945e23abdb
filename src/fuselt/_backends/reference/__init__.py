"""The `reference` backend: a slow GEMM kernel that supports every dtype, shape and stride."""

import math
from pathlib import Path

from fuselt._jit.arguments import Matrix
from fuselt._plan.builder import Backend, Builder, NoConfig
from fuselt._plan.kernels import MAX_GRID, add_product_kernel
from fuselt._plan.steps import LaunchShape
from fuselt._plan.work import product_work
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div

_TILE = 16


class Reference(Backend[Problem]):
    """Runs the GEMM and its whole epilogue in one launch, with no scratch memory."""

    name = "reference"
    is_general = True

    def emit(self, builder: Builder, problem: Problem, config: NoConfig) -> None:
        *batch, rows, columns = problem.out.max_shape
        row_tiles, batches = ceil_div(rows, _TILE), math.prod(batch)
        grid = (ceil_div(columns, _TILE), min(row_tiles, MAX_GRID), min(batches, MAX_GRID))
        a, b = problem.a, problem.b
        add_product_kernel(
            builder,
            Path(__file__).with_name("reference.cu"),
            LaunchShape(grid, (_TILE, _TILE, 1)),
            problem,
            product_work(builder.target, problem, "reference", {}),
            constants={"AType": a.dtype, "BType": b.dtype, "TILE": _TILE, "ALIGNED": False},
            arguments={"a": Matrix.of(a), "b": Matrix.of(b), "k": problem.k},
        )
