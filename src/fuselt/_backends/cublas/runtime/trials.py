"""Testing a cuBLASLt algorithm's fused epilogue on the GPU before a plan relies on it.

A *trial* runs the algorithm on a small problem with synthetic operands; ../trials.py defines the
problem and the test cases. The epilogue is *faithful* if it propagates NaN, and adds the bias and C
before it rounds to the output type. The *verdict* is the list of defects that the trial showed,
which is empty for a faithful epilogue.

Trials have their own stream, and so their own free list in CuPy's default pool. They therefore
neither wait for the caller's work nor join a stream capture. They compile no kernel, because the
operands are built on the host.
"""

import hashlib
import logging
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fuselt import lt
from fuselt._backends.cublas.defects import Defect
from fuselt._backends.cublas.gemm import SCALE_BLOCK, Gemm, Layout
from fuselt._backends.cublas.runtime.descriptors import descriptors_for
from fuselt._backends.cublas.runtime.verdicts import FILE_NAME, Verdicts
from fuselt._backends.cublas.trials import PRODUCT, Experiment, experiments_for
from fuselt._dtypes import FLOAT8S, FLOAT32, Array
from fuselt._errors import CublasError
from fuselt._files import cache_folder
from fuselt._plan.builder import SCRATCH_ALIGNMENT
from fuselt._plan.target import Target
from fuselt._problem.quantized import SCALE_MULTIPLE
from fuselt._problem.sizes import ceil_div, round_up, static
from fuselt._runtime.memory import making_room
from fuselt._runtime.streams import made_current, new_stream

_URGENT = -100  # a stream priority, which the driver clamps to the highest that it has

# The only non-zero inputs along K: A's first element, A's last element, and the value of both B's
# first and last elements. Each dot product then equals PRODUCT. `_END_VALUES` also works for
# K = 1, where the last element overwrites the first.
_END_VALUES = (0, PRODUCT / 65, 65)
_FP8_END_VALUES = (-256, 1 / 16, 128)

_log = logging.getLogger("fuselt.trials")


class Trials:
    """Runs trials on one GPU, and caches their verdicts.

    Use it only while that GPU is current, and inside `RelaxedCapture`.
    """

    def __init__(self, target: Target, handle: lt.Handle) -> None:
        self._machine = (target.name, target.capability, target.cublas_version)
        self._handle = handle
        self._lock = threading.Lock()  # all trials share one stream, so they run one at a time

    @cached_property
    def verdicts(self) -> Verdicts:
        """The cached verdicts, read from the verdict file at first use."""
        return Verdicts(cache_folder() / FILE_NAME)

    @cached_property
    def _stream(self) -> Any:
        return new_stream(_URGENT)

    def verdict(self, trial: Gemm, algorithm: lt.Algorithm) -> Sequence[Defect] | None:
        """Return the defects that `algorithm` shows on `trial`, or None if the trial cannot run."""
        identity = repr((self._machine, trial, algorithm.to_bytes()))
        key = hashlib.sha256(identity.encode()).hexdigest()[:32]
        if self.verdicts.get(key) is None:
            with self._lock:
                if self.verdicts.get(key) is None:
                    self._try(key, trial, algorithm)
        return self.verdicts.get(key)

    def _try(self, key: str, trial: Gemm, algorithm: lt.Algorithm) -> None:
        try:
            with making_room(), made_current(self._stream):
                algorithm = self._handle.check(*descriptors_for(trial), algorithm)
                experiments = experiments_for(trial, algorithm)
                failed = [e.defect for e in experiments if not self._passes(trial, algorithm, e)]
        except CublasError as error:
            _log.info("could not try %r on %s: %s", algorithm, trial, error)
        else:
            defects = tuple(dict.fromkeys(failed))
            _log.debug(
                "tried %r on %s: %s", algorithm, trial, [d.name for d in defects] or "faithful"
            )
            self.verdicts.put(key, defects)

    def _passes(self, trial: Gemm, algorithm: lt.Algorithm, experiment: Experiment) -> bool:
        import cupy

        operands = _Operands(trial, experiment)
        workspace = round_up(operands.bytes.size, SCRATCH_ALIGNMENT)
        size = workspace + algorithm.workspace_bytes
        # Use the default pool, because the caller's allocator may ignore streams or may
        # synchronise. Rounding the size up to a power of two lets later trials reuse the block.
        memory = cupy.get_default_memory_pool().malloc(1 << (size - 1).bit_length())
        at = {name: memory.ptr + offset for name, offset in operands.offsets.items()}
        operation, a, b, c, d = descriptors_for(trial)
        if trial.epilogue & lt.Epilogue.BIAS:
            operation.bias_pointer = at["bias"]
        if trial.scaling is not None:
            operation.a_scale_pointer = operation.b_scale_pointer = at["scales"]
        try:
            memory.copy_from_host_async(operands.bytes.ctypes.data, operands.bytes.size)
            self._handle.matmul(
                operation, 1, at["a"], a, at["b"], b, experiment.beta, at["c"], c, at["d"], d,
                algorithm, workspace=memory.ptr + workspace, workspace_bytes=size - workspace,
            )  # fmt: skip
            tail = operands.bytes[operands.offsets["d"] :]
            (memory + operands.offsets["d"]).copy_to_host_async(tail.ctypes.data, tail.size)
        finally:
            self._stream.synchronize()
        result = operands.matrix("d").astype(FLOAT32)
        return np.array_equal(result, np.full_like(result, experiment.expected), equal_nan=True)


class _Operands:
    """An experiment's operands in one host buffer, each with the alignment that `trial` specifies.

    D comes last, so that the result can be copied back as the tail of the buffer.
    """

    def __init__(self, trial: Gemm, experiment: Experiment) -> None:
        m, n, self._batches = static(trial.m), static(trial.n), static(trial.batches)
        scales = max(m, n)
        if trial.scaling == lt.MatrixScale.BLK128x128_32F:
            scales *= round_up(ceil_div(static(trial.k), SCALE_BLOCK), SCALE_MULTIPLE)
        self._layouts = {
            "a": trial.a,
            "b": trial.b,
            "bias": Layout(trial.d.dtype, m, 1, m, 0, 16),
            "scales": Layout(FLOAT32, scales, 1, scales, 0, 16),
            "c": trial.c,
            "d": trial.d,
        }
        self.offsets, end = {}, 0
        for name, layout in self._layouts.items():
            self.offsets[name] = round_up(end, SCRATCH_ALIGNMENT) + layout.alignment
            _, columns, ld, batch_stride = map(static, layout.sizes)
            elements = batch_stride * (self._batches - 1) + ld * columns
            end = self.offsets[name] + elements * layout.dtype.itemsize
        if trial.c_is_d:
            self.offsets["c"] = self.offsets["d"]
        self.bytes = np.zeros(end, np.uint8)

        # View A and B with K as the last axis. The non-zero values go at both ends of K, so that
        # under split-K they fall in different splits.
        a = self.matrix("a").mT if trial.transa else self.matrix("a")
        b = self.matrix("b") if trial.transb else self.matrix("b").mT
        first, last, factor = _FP8_END_VALUES if trial.a.dtype in FLOAT8S else _END_VALUES
        a[..., 0], a[..., -1], b[..., 0], b[..., -1] = first, last, factor, factor
        if np.isnan(experiment.product):
            a[:, 0::2, 0] = a[:, 1::2, -1] = np.nan
        self.matrix("bias")[...] = experiment.bias
        self.matrix("scales")[...] = 1
        self.matrix("c")[...] = experiment.c

    def matrix(self, name: str) -> Array:
        """Return an operand as an array of (batch, row, column)."""
        layout = self._layouts[name]
        rows, columns, ld, batch_stride = map(static, layout.sizes)
        strides = [layout.dtype.itemsize * step for step in (batch_stride, 1, ld)]
        shape = (self._batches, rows, columns)
        return np.ndarray(shape, layout.dtype, self.bytes, self.offsets[name], strides)
