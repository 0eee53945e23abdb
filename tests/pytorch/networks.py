"""Networks on a device, the same in PyTorch's own functions, and a stand-in for the GPU."""

from itertools import pairwise

import numpy as np

import fuselt
from pytorch.tensors import M
from support import GATED, bfloat16, normal

WIDTHS = (40, 24, 24, 5)  # most tests share these, since each network compiles its own kernels
DEPTH = len(WIDTHS) - 1


def network(device, rows=M, dtype=bfloat16, *, activation=None, seed=0, requires_grad=True):
    """Return `x`, the weights and the biases in one list. A gate doubles the hidden layers."""
    shapes = [
        (n * (2 if activation in GATED and layer < DEPTH else 1), k)
        for layer, (k, n) in enumerate(pairwise(WIDTHS), 1)
    ]
    leading = rows if isinstance(rows, tuple) else (rows,)
    draws = [
        ((*leading, WIDTHS[0]), 1.0),
        *((shape, shape[1] ** -0.5) for shape in shapes),
        *((shape[:1], 0.5) for shape in shapes),
    ]
    arrays = (
        (normal(shape, np.float64, 10 * seed + index) * scale).astype(dtype)
        for index, (shape, scale) in enumerate(draws)
    )
    return [device.put(array, requires_grad=requires_grad) for array in arrays]


def split(operands):
    """Return the arguments of `mlp`."""
    depth = len(operands) // 2
    return operands[0], operands[1 : depth + 1], operands[depth + 1 :]


def fused(activation, output_activation=None):
    """Return `fuselt.torch.mlp` as a function of its tensors."""

    def compute(*operands):
        return fuselt.torch.mlp(
            *split(operands), activation=activation, output_activation=output_activation
        )

    return compute


def plain(device, activation, output_activation=None):
    """Return the network for built-in activations, or for functions of tensors."""

    def compute(*operands):
        x, weights, biases = split(operands)
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            x = device.reference(activation)(x, weight, bias)
        return device.reference(output_activation)(x, weights[-1], biases[-1])

    return compute


def fuse_on_the_cpu(torch, monkeypatch):
    """Send CPU tensors down a network's GPU routes, to a dispatcher that computes with NumPy."""
    from fuselt.torch import _cuda, _mlp

    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

    def to_array(value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or not value.is_cpu or value.is_neg():
            raise TypeError("an operand is not a plain, dense tensor")
        bits = value.detach().view(integers[value.element_size()])
        return bits.numpy().view(_cuda.numpy_type(value.dtype))

    def to_tensor(array):
        if array is None:
            return None
        tensor = torch.empty(array.shape, dtype=_cuda.torch_type(array.dtype))
        to_array(tensor)[...] = array
        return tensor

    def run(dispatcher, settings, values, *, explains=False):
        assert "saved" not in values or values["saved"].is_contiguous()
        outputs = dispatcher(settings, explains, **{n: to_array(v) for n, v in values.items()})
        return outputs and {name: to_tensor(array) for name, array in outputs.items()}

    monkeypatch.setattr(_mlp, "_is_fused", lambda _: True)
    monkeypatch.setattr(_cuda, "run", run)
