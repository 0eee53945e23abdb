"""The list of backends.

The planner takes the backend with the lowest estimated time, and a tie goes to the one that is
listed first. The last three are general-purpose, and each of them is the fallback for the one
before it. `reference` can run any GEMM, and needs no scratch memory.
"""

from typing import Any

from fuselt._backends import cublas, direct, hopper, network, quantized, reference, skinny
from fuselt._plan.builder import Backend

BACKENDS: list[Backend[Any]] = [
    network.FusedLayers(),
    quantized.QuantizedKernels(),
    cublas.BlockScaled(),
    skinny.Skinny(),
    direct.Direct(),
    hopper.Hopper(),
    cublas.CublasLt(),
    cublas.PlainGemm(),
    reference.Reference(),
]


def forcible_names() -> list[str]:
    """Return the values that the `backend` option accepts, other than "auto"."""
    return [backend.name for backend in BACKENDS if backend.can_be_forced]
