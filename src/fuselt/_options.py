"""The `Options` dataclass. `_settings.py` validates options and tracks the current values."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fuselt._files import cache_folder


@dataclass(frozen=True)
class Options:
    """An immutable record of every option; `get_options` returns the current one.

    Attributes
    ----------
    allow_fp16_accumulation
        Accumulate in float16 where both matrices and the result are float16.
    allow_fp16_reduced_precision_reduction, allow_bf16_reduced_precision_reduction
        Let split-K keep its partial sums in float16 or bfloat16, where they can overflow.
    allow_split_k
        Allow split-K, in which several thread blocks each accumulate a range of K.
    fp32_precision
        The lowest precision at which float32 and complex64 matrices may be multiplied.
    fp8_fast_accumulation
        Let FP8 GEMMs accumulate all of K in the tensor cores' reduced-precision accumulators.
    batch_invariant
        Make each output row bitwise independent of the other rows and of how many there are.
    sm_carveout
        The number of SMs that a GEMM should leave free.
    workspace_bytes
        The largest workspace that a cuBLASLt algorithm may use. `None` means 32 MiB on Hopper and
        later GPUs, 4 MiB on earlier ones, and 8 GiB for an algorithm that emulates float32 or
        float64 (see `allow_cublas_emulation`).
    backend
        The name of a backend to force, or "auto" to let fuselt choose.
    fallback
        What to do when the preferred kernels cannot run: fall back with a warning, fall back
        silently, or raise the error.
    autotune
        Time the candidate kernels the first time that a GEMM is seen, and use the fastest.
    tuning_cache
        The folder that stores autotuning results. With `None`, none are read from disk or saved.
    nvtx
        Mark each call with an NVTX range for the profiler.
    allow_cublas_emulation
        Let cuBLASLt emulate float32, float64 and their complex types on tensor cores, where it can
        and expects a gain.
    """

    allow_fp16_accumulation: bool = False
    allow_fp16_reduced_precision_reduction: bool = False
    allow_bf16_reduced_precision_reduction: bool = False
    allow_split_k: bool = True
    fp32_precision: Literal["ieee", "tf32", "bf16x3"] = "ieee"
    fp8_fast_accumulation: bool = False
    batch_invariant: bool = False
    sm_carveout: int = 0
    workspace_bytes: int | None = None
    backend: str = "auto"
    fallback: Literal["warn", "silent", "raise"] = "warn"
    autotune: bool = False
    tuning_cache: Path | None = field(default_factory=cache_folder)
    nvtx: bool = False
    allow_cublas_emulation: bool = False  # last, so that the others keep their positions
