"""relu(x @ w.T + bias) in one cuBLASLt launch, spelt out with the low-level binding."""

import numpy as np
from _common import exact_linear, random_layer, relative_error, xp

import fuselt
from fuselt import lt

M, K, N = 512, 256, 1024
HALF = lt.DataType.R_16F


def describe():
    """Describe the product. This part needs the library, but no GPU."""
    # cuBLASLt is column-major, and sees each row-major array as its transpose. So ask it for
    # y.T = w @ x.T, where w is the transpose of what it sees.
    descriptor = lt.MatmulDescriptor(
        lt.ComputeType.COMPUTE_32F,
        lt.DataType.R_32F,
        transa=lt.Operation.T,
        epilogue=lt.Epilogue.RELU_BIAS,
    )
    w = lt.MatrixLayout(HALF, rows=K, cols=N, ld=K)
    x = lt.MatrixLayout(HALF, rows=K, cols=M, ld=K)
    y = lt.MatrixLayout(HALF, rows=N, cols=M, ld=N)
    print("cuBLAS", ".".join(map(str, lt.version())), end="\n\n")
    print(descriptor, w, x, y, sep="\n", end="\n\n")
    return descriptor, w, x, y


def main():
    try:
        descriptor, w_layout, x_layout, y_layout = describe()
        handle = lt.Handle()
    except fuselt.LibraryNotFoundError as error:
        print(f"The product itself needs a GPU. {error}")
        return

    x, w, bias = random_layer(M, K, N, np.float16)
    y = xp.empty((M, N), np.float16)

    descriptor.bias_pointer = xp.asarray(bias)  # before the query, which reads its alignment
    preference = lt.MatmulPreference(
        max_workspace_bytes=4 << 20, reduction_scheme_mask=lt.ReductionScheme.COMPUTE_TYPE
    )
    algorithms = handle.heuristics(descriptor, w_layout, x_layout, y_layout, y_layout, preference)
    print(f"The first of {len(algorithms)} algorithms offered: {algorithms[0]}")

    handle.matmul(
        descriptor,
        1.0, xp.asarray(w), w_layout, xp.asarray(x), x_layout,  # alpha, A and B
        0.0, y, y_layout, y, y_layout,  # beta, C and D
        algorithms[0],
        workspace=xp.empty(algorithms[0].workspace_bytes, np.uint8),
    )  # fmt: skip

    error = relative_error(y, np.maximum(exact_linear(x, w, bias), 0))
    print(f"Relative error against float64: {error:.1e}")
    if not error < 1e-3:
        raise SystemExit("That is more than rounding to float16 explains.")


if __name__ == "__main__":
    main()
