"""A whole backend in one folder, which test_toy_backend.py adds to a copy of the package."""

from pathlib import Path
from typing import NamedTuple

from fuselt._dtypes import REALS
from fuselt._jit.arguments import Matrix
from fuselt._plan.builder import Backend
from fuselt._plan.kernels import MAX_GRID, add_product_kernel
from fuselt._plan.steps import LaunchShape
from fuselt._problem.sizes import ceil_div, static


class Toy(Backend):
    """One thread for eight elements of a row. It expects to win only where K is 13."""

    class Config(NamedTuple):
        threads: int = 32

    name = "toy"
    is_tunable = True
    can_save = True

    def declines(self, context, problem):
        if problem.batch_shape:
            return "takes no batches"
        return None if problem.dtype in REALS else "takes only real matrices"

    def propose(self, context, problem):
        return self.Config() if static(problem.k) == 13 else None

    def candidates(self, context, problem):
        return map(self.Config, (32, 64, 128))

    def emit(self, builder, problem, config):
        a, b, (rows, columns) = problem.a, problem.b, problem.out.max_shape
        grid = (ceil_div(columns, 8 * config.threads), min(rows, MAX_GRID), 1)
        add_product_kernel(
            builder,
            Path(__file__).with_name("toy.cu"),
            LaunchShape(grid, (config.threads, 1, 1)),
            problem,
            constants={"AType": a.dtype, "BType": b.dtype, "ALIGNED": False},
            arguments={"a": Matrix.of(a), "b": Matrix.of(b), "k": problem.k},
        )
