"""The settings of a cuBLAS or cuBLASLt call that the tuner can choose."""

from typing import NamedTuple


class LibraryConfig(NamedTuple):
    """The settings of one call. The planner or cuBLASLt's heuristic picks any that is None."""

    is_padded: bool | None = None
    may_interleave: bool = True  # see interleaving.py
    fuses_activation: bool = True
    algorithm: str | None = None  # the 64 bytes of a `cublasLtMatmulAlgo_t`, in hexadecimal
