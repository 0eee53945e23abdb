"""A whole backend in one folder, which test_toy_backend.py adds to a copy of the package."""

from pathlib import Path
from typing import NamedTuple

from fuselt._dtypes import REALS
from fuselt._jit.arguments import Matrix
from fuselt._plan.builder import Backend, Candidate
from fuselt._plan.kernels import MAX_GRID, add_product_kernel
from fuselt._plan.steps import LaunchShape
from fuselt._plan.work import product_work
from fuselt._problem.sizes import ceil_div, upper

THREADS = (32, 64, 128)


def work_of(target, problem, threads):
    """No calibration knows this kernel, so its counts are in clocks."""
    serial = {"launch": 500 + abs(threads - 64), "one thread's loop": 40 * upper(problem.k)}
    return product_work(target, problem, "toy", serial)


class Toy(Backend):
    """One thread for eight elements of a row. It starts quickly, and is slow on a long K."""

    class Config(NamedTuple):
        threads: int = 32

    name = "toy"
    is_tunable = True
    can_save = True

    def declines(self, context, problem):
        if problem.batch_shape:
            return "takes no batches"
        return None if problem.dtype in REALS else "takes only real matrices"

    def candidates(self, context, problem):
        return [Candidate(self.Config(n), work_of(context.target, problem, n)) for n in THREADS]

    def emit(self, builder, problem, config):
        a, b, (rows, columns) = problem.a, problem.b, problem.out.max_shape
        grid = (ceil_div(columns, 8 * config.threads), min(rows, MAX_GRID), 1)
        add_product_kernel(
            builder,
            Path(__file__).with_name("toy.cu"),
            LaunchShape(grid, (config.threads, 1, 1)),
            problem,
            work_of(builder.target, problem, config.threads),
            constants={"AType": a.dtype, "BType": b.dtype, "ALIGNED": False},
            arguments={"a": Matrix.of(a), "b": Matrix.of(b), "k": problem.k},
        )
