"""The GPU, the one stream that all contenders share, and the versions in use."""

import ctypes
import functools
import os
import platform
import sys
from types import ModuleType

import cupy


@functools.cache
def stream() -> cupy.cuda.Stream:
    """Make a stream current for good, since the default stream cannot be captured."""
    cupy.cuda.Device().synchronize()
    shared = cupy.cuda.Stream(non_blocking=True)
    # Not use(), which CuPy forgets at the end of anyone's `with stream` block.
    shared.__enter__()
    return shared


@functools.cache
def load_torch() -> ModuleType:
    """Import PyTorch and put it on the shared stream."""
    import torch

    torch.cuda.set_stream(torch.cuda.ExternalStream(stream().ptr))
    return torch


@functools.cache
def l2_bytes() -> int:
    return cupy.cuda.Device().attributes["L2CacheSize"]


def loaded_cublaslt() -> ctypes.CDLL:
    """Return the copy of cuBLASLt that is in the process already; never a second one."""
    major = cupy.cuda.runtime.runtimeGetVersion() // 1000
    return ctypes.CDLL(f"libcublasLt.so.{major}", mode=os.RTLD_NOLOAD)


def card() -> str:
    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()


def versions() -> dict[str, str]:
    """Return the versions of whatever the run has loaded so far."""
    found = {"python": platform.python_version()}
    for name in ("fuselt", "cupy", "torch", "nvmath", "quack", "flashlib"):
        if hasattr(sys.modules.get(name), "__version__"):
            found[name] = str(sys.modules[name].__version__)
    try:
        number = loaded_cublaslt().cublasLtGetVersion()
    except OSError:
        return found
    return found | {"cublasLt": f"{number // 10000}.{number // 100 % 100}.{number % 100}"}
