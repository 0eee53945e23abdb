"""The cuBLAS and cuBLASLt handles of one GPU, and the queries that planning makes through them."""

import threading
from collections.abc import Sequence
from functools import lru_cache

from fuselt import lt
from fuselt._backends.cublas.defects import QUERY_IN_CAPTURE, Defect
from fuselt._backends.cublas.gemm import Gemm
from fuselt._backends.cublas.runtime.descriptors import descriptors_for, preference_for
from fuselt._backends.cublas.runtime.trials import Trials
from fuselt._errors import CublasError
from fuselt._plan.builder import CaptureError
from fuselt._plan.target import Target
from fuselt._runtime.driver import is_blocking_stream_capturing
from fuselt._runtime.memory import HANDLE_BYTES, making_room, require_free

_REMEMBERED_QUERIES = 2048


class Library:
    """One GPU's handles and cached queries. That GPU must be current to create or use this."""

    def __init__(self, target: Target) -> None:
        self.target = target
        with making_room():
            # After one failed attempt to create a handle, cuBLAS 12.9 fails every later attempt.
            if target.cublas_version < (13,):
                require_free(HANDLE_BYTES)
            self.handle = lt.Handle()
        self.trials = Trials(target, self.handle)
        self._blas_handle: lt.BlasHandle | None = None
        self._lock = threading.Lock()
        self._remembered = lru_cache(_REMEMBERED_QUERIES)(self._query)

    @property
    def blas_handle(self) -> lt.BlasHandle:
        """A private cuBLAS handle, because CuPy's wrappers refuse to run during stream capture.

        It is created at first use, since most applications need only cuBLASLt.
        """
        with self._lock:
            if self._blas_handle is None:
                self._blas_handle = lt.BlasHandle()
            return self._blas_handle

    def heuristics(self, gemm: Gemm, count: int) -> Sequence[lt.Algorithm]:
        """Return up to `count` algorithms from cuBLASLt's heuristic, estimated fastest first."""
        return self._remembered(gemm, count)

    def _query(self, gemm: Gemm, count: int) -> Sequence[lt.Algorithm]:
        if QUERY_IN_CAPTURE.affects(self.target) and is_blocking_stream_capturing():
            # This rules out cuBLAS gemm too, because it queries the same heuristic internally.
            raise CaptureError(str(QUERY_IN_CAPTURE), "cublaslt", "gemm")
        try:
            with making_room():
                return self.handle.heuristics(*descriptors_for(gemm), preference_for(gemm), count)
        except CublasError as error:
            if error.status in (lt.Status.INVALID_VALUE, lt.Status.ARCH_MISMATCH):
                return []  # cuBLASLt also reports an unsupported problem with these statuses
            raise

    def check(self, gemm: Gemm, algorithm: lt.Algorithm) -> lt.Algorithm | None:
        """Return `algorithm` with the workspace that it needs, or None if it cannot run `gemm`."""
        try:
            return self.handle.check(*descriptors_for(gemm), algorithm)
        except CublasError:
            return None

    def verdict(self, trial: Gemm, algorithm: lt.Algorithm) -> Sequence[Defect] | None:
        """Return the epilogue defects that `algorithm` shows on the small test problem `trial`.

        The result is empty if the algorithm passes, and None if the test could not run.
        """
        return self.trials.verdict(trial, algorithm)
