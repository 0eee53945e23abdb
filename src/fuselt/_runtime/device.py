"""What fuselt keeps for each GPU: its traits, the libraries' handles and the loaded kernels."""

import threading
from collections.abc import Sequence
from functools import lru_cache

from fuselt import lt
from fuselt._errors import CublasError
from fuselt._kernels.compiler import machine_code
from fuselt._kernels.source import Kernel
from fuselt._planning.defects import QUERY_IN_CAPTURE
from fuselt._planning.plan import Gemm, Target
from fuselt._runtime.descriptors import describe, prefer
from fuselt._runtime.driver import is_capturing, load_function

_REMEMBERED_QUERIES = 2048
_EARLY_LAUNCH_DRIVER = 12030  # the first that can capture a launch which starts early

# Threads that start together must not each make a handle, and destroy it while others use theirs.
_setting_up = threading.RLock()


class QueryInCaptureError(Exception):
    """This library version cannot be asked for an algorithm while a stream is capturing."""


class Device:
    """One GPU. It is the planner's `Heuristics`, and must be current when it is used."""

    def __init__(self, ordinal: int) -> None:
        import cupy

        properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
        capability = (properties["major"], properties["minor"])
        self.target = Target(
            properties["name"].decode(), capability, properties["multiProcessorCount"], lt.version()
        )
        self.l2_bytes: int = properties["l2CacheSize"]
        self.launches_early: bool = (
            capability >= (9, 0) and cupy.cuda.runtime.driverGetVersion() >= _EARLY_LAUNCH_DRIVER
        )
        self.handle = lt.Handle()
        self._blas_handle: lt.BlasHandle | None = None
        self._functions: dict[Kernel, int] = {}
        self._remembered = lru_cache(_REMEMBERED_QUERIES)(self._query)

    @property
    def blas_handle(self) -> lt.BlasHandle:
        """Our own, since CuPy's refuses to work in a capture. Most programs never need it."""
        with _setting_up:
            if self._blas_handle is None:
                self._blas_handle = lt.BlasHandle()
            return self._blas_handle

    def function(self, kernel: Kernel) -> int:
        """Return the address of a kernel, compiling and loading it at first use."""
        if kernel not in self._functions:
            with _setting_up:
                if kernel not in self._functions:
                    code = machine_code(kernel, self.target.capability)
                    self._functions[kernel] = load_function(code, kernel.symbol)
        return self._functions[kernel]

    def candidates(self, gemm: Gemm, count: int) -> Sequence[lt.Algorithm]:
        """Return the heuristic's answer, asking only once."""
        return self._remembered(gemm, count)

    def _query(self, gemm: Gemm, count: int) -> Sequence[lt.Algorithm]:
        import cupy

        stream = cupy.cuda.get_current_stream().ptr
        if QUERY_IN_CAPTURE.affects(self.target) and is_capturing(stream):
            raise QueryInCaptureError
        try:
            return self.handle.heuristics(*describe(gemm), prefer(gemm), count)
        except CublasError as error:
            if error.status in (lt.Status.INVALID_VALUE, lt.Status.ARCH_MISMATCH):
                return []  # other ways in which it declines a problem
            raise

    def check(self, gemm: Gemm, algorithm: lt.Algorithm) -> lt.Algorithm | None:
        """Return `algorithm` with the workspace that it needs, or None if it cannot run `gemm`."""
        try:
            return self.handle.check(*describe(gemm), algorithm)
        except CublasError:
            return None


_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    """Return the record of a GPU, which must be the current one."""
    if ordinal not in _devices:
        with _setting_up:
            if ordinal not in _devices:
                _devices[ordinal] = Device(ordinal)
    return _devices[ordinal]
