"""Float64 references, on the host, for a sample of each result that includes its edges."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import fuselt
from benchmarks import data
from benchmarks.problems import GATED

# Limits on the relative error norm: a few roundings in the result type.
TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 2e-5, "float64": 1e-9}

_erf = np.vectorize(math.erf, otypes=[np.float64])
_FUNCTIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z * (1 + _erf(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
    "silu": lambda z: z / (1 + np.exp(-z)),
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "tanh": np.tanh,
    "mish": lambda z: z * np.tanh(np.logaddexp(0, z)),
    "leaky_relu": lambda z: np.where(z > 0, z, 0.01 * z),
}


def sample(extent: int, count: int) -> np.ndarray:
    """Up to count indices: the first and last eight, where tails go wrong, and a random rest."""
    if extent <= count:
        return np.arange(extent)
    inner = 8 + np.random.default_rng(0).choice(extent - 16, count - 16, replace=False)
    return np.concatenate([np.arange(8), inner, np.arange(extent - 8, extent)])


def rows_of(matrix: Any, rows: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Return some rows of an array or a Quantized, as float64 on the host."""
    if isinstance(matrix, fuselt.Quantized):
        stored = np.stack([matrix.data[int(row)].get() for row in rows]).view(matrix.format)
        scales = np.broadcast_to(matrix.scale.get().reshape(-1, 1), (matrix.shape[0], 1))
        return (stored.astype(np.float64) * scales[rows])[:, columns]
    return np.stack([matrix[int(row)].get()[columns] for row in rows]).astype(np.float64)


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1.0))


class Forward:
    """What ``activation(x @ weight.T + bias)`` should be."""

    def __init__(self, x: Any, weight: Any, bias: Any = None, activation: str | None = None):
        width = weight.shape[0] // 2 if activation in GATED else weight.shape[0]
        self.shape = (x.shape[0], width)
        self.rows, self.columns = sample(x.shape[0], 32), sample(width, 96)
        inputs = rows_of(x, self.rows)

        def product(columns: np.ndarray) -> np.ndarray:
            offset = 0.0 if bias is None else bias.get()[columns].astype(np.float64)
            return inputs @ rows_of(weight, columns).T + offset

        self.expected = _FUNCTIONS[GATED.get(activation, activation)](product(self.columns))
        if activation in GATED:
            self.expected *= product(self.columns + width)

    def error(self, result: Any) -> float:
        """Return the result's relative error. It is poisoned afterwards."""
        y = data.to_cupy(result)
        if y.shape != self.shape:
            raise ValueError(f"the result has shape {y.shape}, not {self.shape}")
        got = rows_of(y, self.rows, self.columns)
        data.poison(y)
        return relative_error(got, self.expected)


class Backward:
    """What the gradients of x, weight and bias should be, for an activation with no gate."""

    def __init__(self, x: Any, weight: Any, bias: Any, dy: Any, activation: str):
        x, weight, bias = (array.get().astype(np.float64) for array in (x, weight, bias))
        dy = dy.get()
        function, step = _FUNCTIONS[activation], 1e-6

        def slope(z: np.ndarray) -> np.ndarray:
            return (function(z + step) - function(z - step)) / (2 * step)

        self.rows, self.columns = sample(len(x), 24), sample(len(weight), 24)
        by_row = dy[self.rows] * slope(x[self.rows] @ weight.T + bias)
        by_column = dy[:, self.columns] * slope(x @ weight[self.columns].T + bias[self.columns])
        self.expected = (by_row @ weight, by_column.T @ x, by_column.sum(axis=0))

    def error(self, gradients: Sequence[Any]) -> float:
        """Return the largest relative error of the three gradients, which are spoilt afterwards."""
        dx, dweight, dbias = (data.to_cupy(gradient) for gradient in gradients)
        got = (rows_of(dx, self.rows), rows_of(dweight, self.columns), dbias.get()[self.columns])
        for gradient in (dx, dweight, dbias):
            data.poison(gradient)
        return float(np.max(list(map(relative_error, got, self.expected))))
