"""Compiling kernels with NVRTC, and caching the machine code on disk.

NVRTC is called directly because CuPy's compiler flushes float32 subnormals to zero.
"""

import ctypes
import hashlib
import logging
import os
from functools import cache
from pathlib import Path

from fuselt._errors import UnsupportedError
from fuselt._files import cache_folder, write_atomically
from fuselt._jit.kernel import Kernel
from fuselt._libraries import installation, loading

MAX_CACHED_KERNELS = 8192  # this many kernels take less than 1 GiB of disk

_FLAGS = ("--std=c++17", "--device-as-default-execution-space")
_DIGEST_BYTES = hashlib.sha256().digest_size

# Cubin compatibility within a major version does not extend to Tegra GPUs. Compute capability 8.8
# is undocumented, so it is treated as Tegra.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (8, 8), (10, 1), (11, 0)}
# CUDA 13 renamed sm_101 to sm_110, and no longer accepts the old name.
_RENAMED = (10, 1)

_log = logging.getLogger("fuselt.kernels")


@cache
def _nvrtc() -> ctypes.CDLL:
    return ctypes.CDLL(loading.load("nvrtc").path)


def nvrtc_version() -> tuple[int, int]:
    """Return NVRTC's major and minor version."""
    return loading.nvrtc_version_of(loading.load("nvrtc"))


def _nvrtc_build() -> tuple[int, ...]:
    """Identify this build of NVRTC. Updates keep the version number, so use the file size too."""
    return *nvrtc_version(), Path(loading.load("nvrtc").path).stat().st_size


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_nvrtc(), function)(*arguments):
        raise UnsupportedError(f"{function} failed with nvrtcResult {status}")


def _output(program: ctypes.c_void_p, getter: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"{getter}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(getter, program, buffer)
    return buffer.raw


def _architectures() -> list[tuple[int, int]]:
    """Return the compute capabilities that NVRTC can compile for."""
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", numbers)
    return [divmod(number, 10) for number in numbers]


def _target(capability: tuple[int, int]) -> str:
    """Return the best architecture that the GPU can run: "sm_" for a cubin, "compute_" for PTX."""
    known = _architectures()
    if capability in known:  # wgmma needs the architecture-specific target sm_90a
        return "sm_{}{}".format(*capability) + "a" * (capability == (9, 0))
    older = [each for each in known if each < capability and each != _RENAMED]
    if not older:
        version = nvrtc_version()
        remedy = installation.USE_CUDA12 if version[0] > 12 else "fuselt cannot use this GPU."
        raise UnsupportedError(
            "NVRTC {}.{} compiles for nothing older than sm_{}{}, and the GPU is sm_{}{}. ".format(
                *version, *min(known), *capability
            )
            + remedy
        )
    compatible = [each for each in older if each[0] == capability[0] and each not in _TEGRA]
    if compatible and capability not in _TEGRA:
        return "sm_{}{}".format(*max(compatible))
    return "compute_{}{}".format(*max(older))


def compile_kernel(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """Compile `kernel` to an image that the driver can load on a GPU of this compute capability.

    The image is a cubin if NVRTC can produce one that the GPU runs. Otherwise it is NUL-terminated
    PTX.
    """
    target = _target(capability)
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
                + f"could not compile {kernel.symbol} for {target}\n{log}"
            )
        return _output(program, "nvrtcGetCUBIN" if target.startswith("sm_") else "nvrtcGetPTX")
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _trim(folder: Path) -> None:
    """Delete the oldest quarter of a full cache. User-defined activations can grow it forever."""
    if len(os.listdir(folder)) <= MAX_CACHED_KERNELS:  # noqa: PTH208 (this is much faster)
        return
    by_age = sorted(folder.glob("[!.]*"), key=lambda path: path.stat().st_mtime)
    for path in by_age[: len(by_age) - MAX_CACHED_KERNELS * 3 // 4]:
        path.unlink(missing_ok=True)


def machine_code(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    """Return the compiled kernel from the disk cache. If it is missing or damaged, compile it."""
    identity = repr((kernel.source(), _FLAGS, capability, _nvrtc_build())).encode()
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
        _trim(path.parent)
    except OSError as error:
        _log.info("cannot keep %s: %s", path, error)
    return code
