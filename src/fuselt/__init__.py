"""Fused linear layers for CuPy and PyTorch."""

from fuselt import lt
from fuselt._api.explanation import Explanation, explain
from fuselt._api.formulas import activation
from fuselt._api.functions import linear, matmul, matmul_chain, matmul_reduce, matmul_topk
from fuselt._api.layer import Linear
from fuselt._api.network_training import mlp_vjp
from fuselt._api.networks import mlp
from fuselt._api.quantized import Quantized, quantize
from fuselt._api.training import Gradients, linear_vjp
from fuselt._errors import (
    CublasError,
    FallbackWarning,
    FuseltError,
    LibraryNotFoundError,
    UnsupportedError,
)
from fuselt._options import Options
from fuselt._settings import get_options, options, set_options

__version__ = "0.3.0"

__all__ = [
    "CublasError",
    "Explanation",
    "FallbackWarning",
    "FuseltError",
    "Gradients",
    "LibraryNotFoundError",
    "Linear",
    "Options",
    "Quantized",
    "UnsupportedError",
    "activation",
    "explain",
    "get_options",
    "linear",
    "linear_vjp",
    "lt",
    "matmul",
    "matmul_chain",
    "matmul_reduce",
    "matmul_topk",
    "mlp",
    "mlp_vjp",
    "options",
    "quantize",
    "set_options",
]


def __getattr__(name: str) -> object:
    """Import `fuselt.torch`, and with it PyTorch, only when it is used."""
    if name != "torch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import fuselt.torch

    return fuselt.torch


# Pickles and tracebacks name a class by its `__module__`, so point that at this public module
# rather than at the private one that defines the class.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
