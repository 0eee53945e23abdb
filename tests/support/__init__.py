"""What the tests share. Importing this does not touch the GPU.

`backends` and `arrays` let one test body run on NumPy and on CuPy. `data` makes operands.
`activations`, `bounds` and `expected` say in float64 what a call must give, and within what error.
`checks` makes a call and compares. `gpu` and `processes` hold streams, graphs and subprocesses.
`cases` draws random calls, `jobs` names fixed ones, and `quantized` knows the 8-bit formats.
"""

from support.activations import ACTIVATIONS, GATED, POINTWISE
from support.arrays import LAYOUTS, Arena, Layout, blank, fetch, same_bits
from support.backends import BACKENDS, DEVICES, Backend, backend_parameters, each, on
from support.bounds import assert_equal, assert_within, relative_error
from support.checks import check_linear, check_matmul, check_vjp
from support.data import (
    COMPLEX,
    HALF,
    REAL,
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    integers,
    layer,
    normal,
    widen,
)
from support.expected import expect_gradients, expect_linear, expect_matmul, result_shape
from support.processes import run_python, run_threads

__all__ = [
    "ACTIVATIONS",
    "BACKENDS",
    "COMPLEX",
    "DEVICES",
    "GATED",
    "HALF",
    "LAYOUTS",
    "POINTWISE",
    "REAL",
    "Arena",
    "Backend",
    "Layout",
    "assert_equal",
    "assert_within",
    "backend_parameters",
    "bfloat16",
    "blank",
    "check_linear",
    "check_matmul",
    "check_vjp",
    "complex64",
    "complex128",
    "each",
    "expect_gradients",
    "expect_linear",
    "expect_matmul",
    "fetch",
    "float16",
    "float32",
    "float64",
    "integers",
    "layer",
    "normal",
    "on",
    "relative_error",
    "result_shape",
    "run_python",
    "run_threads",
    "same_bits",
    "widen",
]
