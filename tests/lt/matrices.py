"""Column-major operands of small integers, on which every product is exact in every type."""

import ml_dtypes
import numpy as np

from fuselt import lt
from support.gpu import cupy

T = lt.DataType
DTYPES = {
    T.R_16F: np.float16,
    T.R_16BF: ml_dtypes.bfloat16,
    T.R_32F: np.float32,
    T.R_64F: np.float64,
    T.C_32F: np.complex64,
    T.C_64F: np.complex128,
    T.R_8I: np.int8,
    T.R_8U: np.uint8,
    T.R_32I: np.int32,
    T.R_8F_E4M3: ml_dtypes.float8_e4m3fn,
}
# Operand, result, compute and scale types.
PRODUCTS = {
    "float16": (T.R_16F, T.R_16F, lt.ComputeType.COMPUTE_32F, T.R_32F),
    "float16-accumulation": (T.R_16F, T.R_16F, lt.ComputeType.COMPUTE_16F, T.R_16F),
    "float16-to-float32": (T.R_16F, T.R_32F, lt.ComputeType.COMPUTE_32F, T.R_32F),
    "bfloat16": (T.R_16BF, T.R_16BF, lt.ComputeType.COMPUTE_32F, T.R_32F),
    "float32": (T.R_32F, T.R_32F, lt.ComputeType.COMPUTE_32F, T.R_32F),
    "tf32": (T.R_32F, T.R_32F, lt.ComputeType.COMPUTE_32F_FAST_TF32, T.R_32F),
    "float64": (T.R_64F, T.R_64F, lt.ComputeType.COMPUTE_64F, T.R_64F),
    "complex64": (T.C_32F, T.C_32F, lt.ComputeType.COMPUTE_32F, T.C_32F),
    "complex128": (T.C_64F, T.C_64F, lt.ComputeType.COMPUTE_64F, T.C_64F),
    "int8": (T.R_8I, T.R_32I, lt.ComputeType.COMPUTE_32I, T.R_32I),
}
M, N, K = 128, 48, 32  # all different, so that a swapped pair shows
WORKSPACE_BYTES = 32 << 20


def is_complex(data_type):
    return data_type in (T.C_32F, T.C_64F)


def integers(shape, seed, data_type=T.R_32F):
    """Return -1, 0 and 1 at random, in double precision."""
    real, imag = np.random.default_rng(seed).integers(-1, 2, (2, *shape)).astype(np.float64)
    return real + 1j * imag if is_complex(data_type) else real


def apply(operation, values):
    """Return op(values). Each operation is its own inverse, so this also gives what to store."""
    if operation == lt.Operation.N:
        return values
    transposed = values.swapaxes(-1, -2)
    return transposed.conj() if operation == lt.Operation.C else transposed


def workspace():
    return cupy.empty(WORKSPACE_BYTES, np.uint8)


class Matrix:
    """A matrix, or a batch of them, column-major on the GPU. Only bytes move: no kernel runs."""

    def __init__(self, values, data_type):
        self.type = data_type
        *batch, self.ld, cols = self.shape = values.shape
        self.stride = self.ld * cols
        stored = np.ascontiguousarray(values.swapaxes(-1, -2).astype(DTYPES[data_type]))
        self.buffer = cupy.asarray(stored.reshape(-1).view(np.uint8))
        cupy.cuda.get_current_stream().synchronize()  # other streams may read it next
        batched = {"batch_count": batch[0], "strided_batch_offset": self.stride} if batch else {}
        self.layout = lt.MatrixLayout(data_type, self.ld, cols, self.ld, **batched)

    @classmethod
    def blank(cls, shape, data_type):
        """Return an output, filled with a value that no test expects."""
        return cls(np.full(shape, 99.0), data_type)

    def get(self):
        *batch, rows, cols = self.shape
        stored = self.buffer.get().view(DTYPES[self.type]).reshape(*batch, cols, rows)
        wide = np.complex128 if is_complex(self.type) else np.float64
        return stored.swapaxes(-1, -2).astype(wide)


def matmul(handle, descriptor, a, b, d, *, c=None, alpha=1, beta=0):
    """Run the heuristic's first choice, and return D."""
    c = c or d
    preference = lt.MatmulPreference(max_workspace_bytes=WORKSPACE_BYTES)
    algorithms = handle.heuristics(descriptor, a.layout, b.layout, c.layout, d.layout, preference)
    assert algorithms, f"no algorithm for {descriptor}"
    handle.matmul(
        descriptor, alpha, a.buffer, a.layout, b.buffer, b.layout, beta, c.buffer, c.layout,
        d.buffer, d.layout, algorithms[0], workspace=workspace(),
    )  # fmt: skip
    return d.get()
