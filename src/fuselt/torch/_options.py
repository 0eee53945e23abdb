"""fuselt's options as a string, which torch.compile can guard on and an operator can take.

`_options.text` holds the options in force. It is computed on every access. torch.compile treats it
as a global, so it reads the string again before each call of a compiled function, and recompiles if
the string has changed. The string is a constant in both the forward and the backward graph.
"""

import json
from collections.abc import Container
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from fuselt._options import Options
from fuselt._settings import Settings, current_settings
from fuselt.torch._checkpoints import record_options


def for_forward() -> Settings:
    """Return the settings in force, and make any enclosing checkpoint recompute with them."""
    record_options()
    return current_settings()


def __getattr__(name: str) -> str:
    if name != "text":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return to_text(for_forward())


@lru_cache(maxsize=256)
def to_text(settings: Settings) -> str:
    """Return the options as JSON."""
    return json.dumps(vars(settings.options), default=str)


@lru_cache(maxsize=256)
def from_text(text: str) -> Settings:
    """Undo `to_text`."""
    values = json.loads(text)
    folder = values.pop("tuning_cache")
    return Settings(Options(**values, tuning_cache=folder and Path(folder)))


def with_tf32_switch(settings: Settings, dtypes: Container[torch.dtype]) -> Settings:
    """Return `settings`, allowing TF32 if a matrix is float32 and PyTorch's matmuls allow it."""
    if torch.float32 not in dtypes:
        return settings
    # This reads torch.backends.cuda.matmul.fp32_precision in a fifth of the time. That setting
    # reflects all of PyTorch's ways to enable TF32, whereas reading `allow_tf32` raises an error
    # once `fp32_precision` has been set.
    if torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32":
        return _with_tf32(settings)
    return settings


@lru_cache(maxsize=256)
def _with_tf32(settings: Settings) -> Settings:
    return Settings(replace(settings.options, fp32_precision="tf32"))
