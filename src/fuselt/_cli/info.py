"""`fuselt info`: the installation and the current options. Problems are reported, not raised."""

import dataclasses
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import fuselt
from fuselt import lt
from fuselt._backends.cublas.defects import DEFECTS
from fuselt._backends.cublas.runtime import verdicts
from fuselt._cli.machine import Gpu, current_gpu
from fuselt._cli.output import Report, dotted, table
from fuselt._errors import FuseltError
from fuselt._files import cache_folder
from fuselt._jit.compiler import nvrtc_version
from fuselt._libraries import installation, loading
from fuselt._options import Options
from fuselt._plan.target import Target
from fuselt._runtime.device import current_target
from fuselt._settings import get_options
from fuselt._tuning.keys import section_of
from fuselt._tuning.store import Store

# cuBLAS is loaded from beside cuBLASLt, so they share a version.
_CUDA_LIBRARIES = {"cublasLt": lt.version, "cublas": lt.version, "nvrtc": nvrtc_version}
_NVRTC_DEFECT = {
    "name": "nvrtc-divergence",
    "description": "NVRTC before 13.2 update 2 can corrupt registers after nested divergence",
    "source": "NVIDIA's release notes, 6111901",
}


@contextmanager
def _noted_in(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except FuseltError as error:
        if str(error) not in problems:  # if CuPy is missing, every query raises the same error
            problems.append(str(error))


def _package(module: Any) -> dict[str, str]:
    return {"version": module.__version__, "path": str(Path(module.__file__).parent)}


def _software(problems: list[str]) -> dict[str, dict[str, str] | None]:
    found: dict[str, dict[str, str] | None] = {"fuselt": _package(fuselt), "numpy": _package(np)}
    found |= dict.fromkeys(("cupy", *_CUDA_LIBRARIES))
    with _noted_in(problems):
        installation.cuda_major()  # raises, with the remedy, unless CuPy is usable
        import cupy

        found["cupy"] = _package(cupy)
    for name, version in _CUDA_LIBRARIES.items():
        with _noted_in(problems):
            found[name] = {"path": loading.load(name).path, "version": dotted(version())}
    return found


def _has_nvrtc_defect(software: dict[str, dict[str, str] | None]) -> bool:
    """Return whether NVRTC may have `_NVRTC_DEFECT`.

    NVRTC reports only its major and minor version, so every update of 13.2 counts as affected.
    """
    return software["nvrtc"] is not None and nvrtc_version() < (13, 3)


def _tuning(options: Options, target: Target | None, problems: list[str]) -> dict[str, Any] | None:
    store = Store(options.tuning_cache)
    if store.path is None:
        return None
    with warnings.catch_warnings(record=True, action="always") as complaints:
        # The tuning file has a section per GPU. With no GPU none applies, but the file is still
        # read so that any damage is reported.
        has_choices = bool(store.keys(section_of(target, options) if target else ""))
    problems += (str(complaint.message) for complaint in complaints or ())
    return {"path": str(store.path), "has_choices_for_here": has_choices}


def run() -> Report:
    """Describe the GPU, the software, the options, the caches and the defects that apply."""
    problems: list[str] = []
    options, software = get_options(), _software(problems)
    gpu = target = None
    with _noted_in(problems):
        gpu = current_gpu()
        target = current_target()
    record = {
        "gpu": gpu and gpu._asdict(),
        "python": platform.python_version(),
        "software": software,
        "options": dataclasses.asdict(options)
        | {"tuning_cache": options.tuning_cache and str(options.tuning_cache)},
        "tuning_file": _tuning(options, target, problems),
        "kernel_cache": str(cache_folder() / "kernels"),
        "verdict_file": str(cache_folder() / verdicts.FILE_NAME),
        "defects": [
            {
                "name": defect.name,
                "description": defect.description,
                "source": defect.source,
                "applies": target and defect.affects(target),
            }
            for defect in DEFECTS
        ]
        + [_NVRTC_DEFECT | {"applies": target and _has_nvrtc_defect(software)}],
        "problems": problems,
    }
    return Report(record, "\n".join(_lines(record, gpu)))


def _lines(record: dict[str, Any], gpu: Gpu | None) -> Iterator[str]:
    yield f"GPU: {gpu or 'none, so only NumPy arrays can be used'}"
    yield from (f"Problem: {problem}" for problem in record["problems"])

    yield f"\nSoftware, on Python {record['python']}"
    software = [
        (name, *((found["version"], found["path"]) if found else ("not found", "")))
        for name, found in record["software"].items()
    ]
    yield from table(software, "  ")

    yield "\nOptions"
    yield from table([(name, str(value)) for name, value in record["options"].items()], "  ")

    if tuning := record["tuning_file"]:
        amount = "choices" if tuning["has_choices_for_here"] else "no choices"
        yield f"\nTuning file: {tuning['path']} ({amount} for this GPU, cuBLAS and options)"
    else:
        yield "\nTuning file: none"
    yield f"Kernel cache: {record['kernel_cache']}"
    yield f"Verdict file: {record['verdict_file']}"

    defects = [defect for defect in record["defects"] if defect["applies"] is not False]
    if any(defect["applies"] is None for defect in defects):
        yield "\nKnown cuBLAS defects (which of them apply depends on the GPU and cuBLAS version)"
    else:
        yield "\nKnown cuBLAS defects that apply here"
    yield from table([(defect["name"], defect["description"]) for defect in defects], "  ")
