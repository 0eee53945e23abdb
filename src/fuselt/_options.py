"""The record of options. `_settings.py` checks them, and keeps the current ones."""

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
        Let split-K hold its partial sums in the half type, where they can overflow.
    allow_split_k
        Let several thread blocks share one sum.
    fp32_precision
        The least precise way in which float32 matrices may be multiplied.
    fp8_fast_accumulation
        Let FP8 products keep their running sums in the tensor cores' short accumulator.
    batch_invariant
        Make a row's bits independent of the other rows and of their number.
    sm_carveout
        Multiprocessors that a product should leave free.
    workspace_bytes
        The most an algorithm may ask for. `None` is 32 MiB from Hopper on, else 4 MiB.
    backend
        Force one backend.
    fallback
        What to do when the preferred plan cannot run.
    autotune
        Time the candidates when a problem is first seen.
    tuning_cache
        The folder that keeps tuned choices. `None` keeps and reads none.
    nvtx
        Mark calls for the profiler.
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
