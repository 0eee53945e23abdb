"""What the tests share. Importing this does not touch the GPU.

backends, arrays               let one test body run on NumPy and on CuPy, between guard bytes
data                           types and seeded operands
activations, bounds, expected  what a call must give, in float64, and within what error
checks                         make a call and compare
formulas, tracked, reductions  the same for users' formulas and for `matmul_reduce`
searches, chains               the same for `matmul_topk` and `matmul_chain`
networks, network_routes       the same for `mlp` and `mlp_vjp`, and their routes
quantized, coded               the same for the 8-bit formats, and for blocks and int4
routes                         check which backend and which rewrites a call took
cases, jobs, tuned_calls       random calls, fixed ones, and those of the released tuning file
gpu, processes                 streams, graphs, allocations, threads and subprocesses
planning                       plan a call for a scripted GPU
planning_runs                  run such plans in `planning_interpreter`
planning_codes                 the interpreter's kernels for quantised codes
planning_reductions            and those for reductions, searches and chains
planning_networks              and that for networks
planning_gpu                   watch the planner on a real GPU, and make the libraries fail
described                      run the suite on an older GPU's plans, for `--plan-as`
compiling                      a kernel to compile, and what ptxas says of one
"""

from support.activations import ACTIVATIONS, GATED, POINTWISE
from support.arrays import LAYOUTS, Arena, blank, fetch, same_bits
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
