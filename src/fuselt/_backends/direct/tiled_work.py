"""What tiled.cu does with one tile."""

from fuselt._backends.direct.tiles import (
    SharedMemory,
    TiledLayout,
    blocks_per_sm,
    has_many_alignments,
)
from fuselt._dtypes import HALVES
from fuselt._plan.kernels import THREADS
from fuselt._plan.target import Target
from fuselt._plan.work import Reuse, Work, activation_instructions, product_work, type_label
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div


class TiledWork:
    """Counts the kernel's work on one problem. What all the tiles have in common is found once."""

    def __init__(self, target: Target, problem: Problem) -> None:
        self._target, self._problem = target, problem
        kernel = f"tiled {type_label(problem.dtype)}"
        self._common = product_work(target, problem, kernel, {}, is_specialised=True)
        if has_many_alignments(problem):
            self._common = self._common._replace(reuse=Reuse.RARE)
        self._arrays = sum(1 for _ in problem.epilogue.arrays())
        self._instructions = activation_instructions(problem.epilogue, problem.out.dtype)
        self._rate = target.products_per_clock(problem.dtype)

    def __call__(self, layout: TiledLayout) -> Work:
        """Count what the busiest SM does."""
        target, problem = self._target, self._problem
        tile, a, b, vector_width, is_general = layout
        dtype, (m, n, k) = problem.dtype, problem.max_mnk
        stage_k, blocks = tile.stage_k(dtype), ceil_div(tile.count(problem), target.sm_count)
        fitting = target.shared_bytes // SharedMemory.of(layout, dtype).total_bytes
        waves = ceil_div(blocks, min(fitting, blocks_per_sm(tile, dtype)))
        stages = ceil_div(k, stage_k)
        products = blocks * stages * stage_k * tile.m * tile.n
        # These four are for one thread and one tile.
        copies = stages * stage_k * (tile.m / a.width + tile.n / b.width) / THREADS
        elements = tile.m * tile.n / THREADS
        accesses, activation = elements * self._arrays / vector_width, elements * self._instructions
        # cp.async cannot copy two bytes, so such a stage goes through registers with no prefetch.
        is_synchronous = dtype in HALVES and 1 in (a.width, b.width)
        serial = {
            "launch": 1,
            "batched": len(problem.batch_shape),
            "first copies": copies / stages,
            "epilogue arrays": self._arrays,
        }
        latency = {
            "waves": waves,
            "stages": waves * stages,
            "synchronous stages": waves * stages * is_synchronous,
            "own copies": waves * copies,
            "own accesses": waves * accesses,
            "own partial sums": waves * elements * tile.slices,
            "own activation": waves * activation,
            "own arithmetic": waves / blocks * products / self._rate,
        }
        issue = {
            "blocks": blocks,
            "arithmetic": products / self._rate,
            "MN-major arithmetic": products / self._rate * (2 - a.is_k_major - b.is_k_major),
            "shared bytes": products * (1 / tile.warp_m + 1 / tile.warp_n) * dtype.itemsize,
            "copies": blocks * copies,
            "synchronous copies": blocks * copies * is_synchronous,
            "accesses": blocks * accesses,
            "partial sums": blocks * elements * tile.slices,
            "activation": blocks * activation,
        }
        l2 = {"fetched bytes": blocks * (min(tile.m, m) + min(tile.n, n)) * k * dtype.itemsize}
        reuse = Reuse.WIDE if is_general else self._common.reuse
        return self._common._replace(serial=serial, overlapped=(latency, issue, l2), reuse=reuse)
