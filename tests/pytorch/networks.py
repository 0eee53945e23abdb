"""Networks on a device, and the same in PyTorch's own functions."""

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


def check(device, *arguments, **settings):
    """Call `device.check`, allowing for the roundings of every layer, forward and backward."""
    return device.check(*arguments, layers=DEPTH, **settings)
