"""Compiles and calls bare_matmul.c."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

import cupy

from benchmarks import device

WORKSPACE_BYTES = 32 << 20


class BareMatmul:
    """``out = relu(x @ weight.T + bias)`` in float16, from C. cuBLASLt must be loaded already."""

    def __init__(self, x: cupy.ndarray, weight: cupy.ndarray, bias: cupy.ndarray):
        (m, k), n = x.shape, weight.shape[0]
        self.out = cupy.empty((m, n), x.dtype)
        self.arrays = (x, weight, self.out, cupy.empty(WORKSPACE_BYTES, "uint8"))
        self.addresses = (*(array.data.ptr for array in self.arrays), device.stream().ptr)
        self.bias = bias
        self.library = _build()
        cublaslt = device.loaded_cublaslt()._handle
        _check(self.library.prepare(cublaslt, m, k, n, bias.data.ptr, WORKSPACE_BYTES))

    def __call__(self, count: int = 1) -> cupy.ndarray:
        _check(self.library.repeat(*self.addresses, count))
        return self.out


def _build() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "bare_matmul.so")
        command = [*compiler, "-O2", "-shared", "-fPIC", source, "-o", target, "-ldl"]
        subprocess.run(command, check=True)
        library = ctypes.CDLL(str(target))
    library.prepare.argtypes = [c_void_p, c_int, c_int, c_int, c_void_p, c_size_t]
    library.repeat.argtypes = [*[c_void_p] * 5, c_int]
    return library


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLASLt returned status {status}")
