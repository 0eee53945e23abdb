"""Compilation by NVRTC, with the machine code kept on disk.

NVRTC is called directly because CuPy's compiler flushes float32 subnormals to zero.
"""

import ctypes
import hashlib
import logging
from functools import cache

from fuselt import _libraries
from fuselt._errors import UnsupportedError
from fuselt._files import cache_folder, write_atomically
from fuselt._kernels.source import Kernel

_FLAGS = ("--std=c++17", "--device-as-default-execution-space")
_DIGEST_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger("fuselt.kernels")


@cache
def _nvrtc() -> ctypes.CDLL:
    return ctypes.CDLL(_libraries.load("nvrtc").path)


def nvrtc_version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_nvrtc(), function)(*arguments):
        raise UnsupportedError(f"{function} failed with nvrtcResult {status}")


def _output(program: ctypes.c_void_p, getter: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"{getter}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(getter, program, buffer)
    return buffer.raw


def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """Return `kernel` as machine code for GPUs of that compute capability."""
    target = "sm_{}{}".format(*capability)
    _log.debug("compiling %s for %s", kernel.symbol, target)
    flags = [flag.encode() for flag in (*_FLAGS, f"--gpu-architecture={target}")]
    source, name = kernel.source().encode(), f"{kernel.name}.cu".encode()
    program = ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), source, name, 0, None, None)
    try:
        flag_array = (ctypes.c_char_p * len(flags))(*flags)
        if _nvrtc().nvrtcCompileProgram(program, len(flags), flag_array):
            log = _output(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            raise UnsupportedError(
                "NVRTC {}.{} ".format(*nvrtc_version())
                + f"could not compile {kernel.symbol} for {target}; "
                f"if it is older than the GPU, install a newer one.\n{log}"
            )
        return _output(program, "nvrtcGetCUBIN")
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def machine_code(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """Return what `compile_kernel` would, from the disk cache if it is there and undamaged."""
    identity = repr((kernel.source(), _FLAGS, capability, nvrtc_version())).encode()
    path = cache_folder() / "kernels" / f"{kernel.name}-{hashlib.sha256(identity).hexdigest()[:32]}"
    try:
        stored = path.read_bytes()
    except OSError:
        stored = b""
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if digest == hashlib.sha256(code).digest():
        return code
    code = compile_kernel(kernel, capability)
    try:
        write_atomically(path, hashlib.sha256(code).digest() + code)
    except OSError as error:
        _log.info("cannot keep %s: %s", path, error)
    return code
