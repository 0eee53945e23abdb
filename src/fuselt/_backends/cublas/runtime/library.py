"""cuBLAS and cuBLASLt on one GPU: the handles, and the three questions that planning asks."""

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
    """The GPU must be current when this is made or used."""

    def __init__(self, target: Target) -> None:
        self.target = target
        with making_room():
            if target.cublas_version < (13,):  # 12.9 never makes a handle after one failure
                require_free(HANDLE_BYTES)
            self.handle = lt.Handle()
        self.trials = Trials(target, self.handle)
        self._blas_handle: lt.BlasHandle | None = None
        self._lock = threading.Lock()
        self._remembered = lru_cache(_REMEMBERED_QUERIES)(self._query)

    @property
    def blas_handle(self) -> lt.BlasHandle:
        """Our own, since CuPy's refuses to work in a capture. Most programs never need it."""
        with self._lock:
            if self._blas_handle is None:
                self._blas_handle = lt.BlasHandle()
            return self._blas_handle

    def heuristics(self, gemm: Gemm, count: int) -> Sequence[lt.Algorithm]:
        """Return up to `count` algorithms, the likely fastest first."""
        return self._remembered(gemm, count)

    def _query(self, gemm: Gemm, count: int) -> Sequence[lt.Algorithm]:
        if QUERY_IN_CAPTURE.affects(self.target) and is_blocking_stream_capturing():
            raise CaptureError(str(QUERY_IN_CAPTURE), "cublaslt", "gemm")  # gemm asks inside
        try:
            with making_room():
                return self.handle.heuristics(*descriptors_for(gemm), preference_for(gemm), count)
        except CublasError as error:
            if error.status in (lt.Status.INVALID_VALUE, lt.Status.ARCH_MISMATCH):
                return []  # other ways in which it declines a problem
            raise

    def check(self, gemm: Gemm, algorithm: lt.Algorithm) -> lt.Algorithm | None:
        """Return `algorithm` with the workspace that it needs, or None if it cannot run `gemm`."""
        try:
            return self.handle.check(*descriptors_for(gemm), algorithm)
        except CublasError:
            return None

    def verdict(self, trial: Gemm, algorithm: lt.Algorithm) -> Sequence[Defect] | None:
        """Return the defects that `algorithm` shows on `trial`, or None if it cannot be tried."""
        return self.trials.verdict(trial, algorithm)
