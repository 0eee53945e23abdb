"""Fused linear layers for CuPy, on cuBLASLt."""

from fuselt._errors import (
    CublasError,
    FallbackWarning,
    FuseltError,
    LibraryNotFoundError,
    UnsupportedError,
)

__all__ = [
    "CublasError",
    "FallbackWarning",
    "FuseltError",
    "LibraryNotFoundError",
    "UnsupportedError",
]
