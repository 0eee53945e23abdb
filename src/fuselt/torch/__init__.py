"""Fused linear layers for PyTorch, supporting autograd, autocast, torch.compile and CUDA graphs."""

try:
    import torch as _torch
except ModuleNotFoundError as error:
    error.add_note("fuselt.torch needs PyTorch: install it, or fuselt's extra `torch`")
    raise

if not hasattr(_torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"fuselt.torch needs PyTorch 2.11 or later, not {_torch.__version__}")

from fuselt.torch._functional import linear
from fuselt.torch._mlp import mlp
from fuselt.torch._module import Linear

__all__ = ["Linear", "linear", "mlp"]

linear.__module__ = mlp.__module__ = Linear.__module__ = __name__
