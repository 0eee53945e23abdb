"""The backends that call cuBLASLt and, if that fails, cuBLAS's plain gemm.

lowering.py pads or splits a problem until cuBLAS supports it. fusion.py then divides the epilogue
between one cuBLAS call and one elementwise kernel. Only the code in runtime/ uses the GPU.
"""

import re
from collections.abc import Iterator
from typing import ClassVar

from fuselt._backends.cublas import defects
from fuselt._backends.cublas.algorithms import tuning_queries
from fuselt._backends.cublas.block_scales import BlockScaled
from fuselt._backends.cublas.config import LibraryConfig
from fuselt._backends.cublas.lowering import Lowering
from fuselt._backends.cublas.runtime.library import Library
from fuselt._backends.cublas.step import LibraryStep
from fuselt._dtypes import FLOAT8S
from fuselt._plan.builder import Backend, Builder, Context
from fuselt._plan.precision import may_split, uses_tf32
from fuselt._plan.steps import Plan
from fuselt._plan.target import Target
from fuselt._problem.problem import Problem

__all__ = ["BlockScaled", "CublasLt", "PlainGemm"]


class _LibraryBackend(Backend[Problem]):
    Config = LibraryConfig
    is_general = True
    is_lt: ClassVar[bool]

    def is_valid(self, config: LibraryConfig) -> bool:
        return config.algorithm is None or bool(re.fullmatch("[0-9a-f]{128}", config.algorithm))

    def tolerates_pdl(self, target: Target) -> bool:
        return not defects.EARLY_SCALES.affects(target)

    def emit(self, builder: Builder, problem: Problem, config: LibraryConfig) -> None:
        if defects.UNEXPLAINED_FAULTS.affects(builder.target):
            defects.UNEXPLAINED_FAULTS.record(builder)
        Lowering(builder, config, self.is_lt).emit(problem)


class CublasLt(_LibraryBackend):
    """`cublasLtMatmul`, with as much of the epilogue as it computes correctly and quickly."""

    name = "cublaslt"
    is_lt = True
    is_tunable = True

    def variants(
        self, context: Context, config: LibraryConfig, plan: Plan
    ) -> Iterator[LibraryConfig]:
        """Yield configs for the tuner to time: padded or not, fused or not, and by algorithm.

        The algorithms are those that cuBLASLt's heuristic ranks highest for the GEMM in `plan`.
        """
        is_default = config == LibraryConfig()
        for fuses in (True, False) if is_default else ():
            yield from (LibraryConfig(padded, fuses_activation=fuses) for padded in (True, False))
        step = next((step for step in plan.steps if isinstance(step, LibraryStep)), None)
        if step is None or config.algorithm is not None:
            return
        for query, count in tuning_queries(step.gemm, step.row_axis):
            offered = context.gpu.state(Library).heuristics(query, count)
            for algorithm in offered[: count // (2 if is_default else 8)]:
                yield config._replace(algorithm=algorithm.to_bytes().hex())


class PlainGemm(_LibraryBackend):
    """cuBLAS's gemm, which picks its own algorithm, and an elementwise kernel for the epilogue."""

    name = "gemm"
    is_lt = False

    def declines(self, context: Context, problem: Problem) -> str | None:
        options, target = context.options, context.target
        if not may_split(options):
            return "cannot be kept from splitting K (allow_split_k=False or batch_invariant=True)"
        if problem.dtype in FLOAT8S:
            return "has no FP8"
        on_tensor_cores = problem.dtype.itemsize <= 2 or uses_tf32(options, problem)
        if on_tensor_cores and target.is_mps_share and defects.MPS_CLUSTERS.affects(target):
            return f"cannot avoid a cuBLAS defect: {defects.MPS_CLUSTERS.description}"
        return None
