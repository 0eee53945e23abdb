"""`BlasHandle`: plain and strided batched gemm, against float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuselt import CublasError, lt
from fuselt.lt import DataType, MathMode, Operation
from lt.matrices import PRODUCTS, K, M, Matrix, N, apply, integers, is_complex, workspace
from support import gpu, run_threads

pytestmark = pytest.mark.gpu


class Gemm:
    """A product whose arguments are ready for `BlasHandle.gemm`."""

    def __init__(self, name, *, batch=(), transa=Operation.T, transb=Operation.N, k=K, seed=0):
        operand, result, compute, _ = PRODUCTS[name]
        a, b = integers((*batch, M, k), seed, operand), integers((*batch, k, N), seed + 1, operand)
        self.product, self.before = a @ b, integers((*batch, M, N), seed + 2, result)
        self.c = Matrix(self.before, result)
        matrices = {
            "a": Matrix(apply(transa, a), operand),
            "b": Matrix(apply(transb, b), operand),
            "c": self.c,
        }
        self.arguments = {"transa": transa, "transb": transb, "m": M, "n": N, "k": k}
        self.arguments |= {"alpha": 1, "beta": 0, "compute_type": compute}
        for x, matrix in matrices.items():
            self.arguments |= {x: matrix.buffer, f"{x}_type": matrix.type, f"ld{x}": matrix.ld}
            if batch:
                self.arguments |= {f"stride_{x}": matrix.stride, "batch_count": batch[0]}

    def run(self, blas, **changes):
        blas.gemm(**self.arguments | changes)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_type_with_alpha_and_beta(blas, name, batch):
    gemm = Gemm(name, batch=batch)
    alpha, beta = (2 + 1j, -3j) if is_complex(gemm.c.type) else (2, -3)
    if name == "int8":
        alpha, beta = 1, 1  # the only factors that every int8 kernel takes
    gemm.run(blas, alpha=alpha, beta=beta)
    assert_array_equal(gemm.c.get(), alpha * gemm.product + beta * gemm.before)


@pytest.mark.parametrize(("transa", "transb"), list(itertools.product(Operation, repeat=2)))
def test_transposes(blas, transa, transb):
    gemm = Gemm("complex64", transa=transa, transb=transb)
    gemm.run(blas)
    assert_array_equal(gemm.c.get(), gemm.product)


def test_a_zero_stride_shares_an_operand(blas):
    gemm = Gemm("float32", batch=(3,))
    gemm.run(blas, stride_a=0, stride_b=0)
    assert_array_equal(gemm.c.get(), np.broadcast_to(gemm.product[0], gemm.product.shape))


def test_the_math_mode_does_not_outlast_its_call(blas):
    size, value = 256, 1 + 2.0**-14  # TF32 rounds this to 1
    gemm = Gemm("float32", k=size)
    a, b = Matrix(np.full((size, M), value), gemm.c.type), Matrix(np.ones((size, N)), gemm.c.type)
    gemm.run(blas, a=a.buffer, b=b.buffer, math_mode=MathMode.TF32_TENSOR_OP_MATH)
    assert np.isin(gemm.c.get(), [size, size * value]).all()  # the mode is only a permission
    gemm.run(blas, a=a.buffer, b=b.buffer)
    assert_array_equal(gemm.c.get(), size * value)


def test_settings_leave_the_result_alone(blas):
    for settings in [
        {"math_mode": MathMode.DEFAULT_MATH | MathMode.DISALLOW_REDUCED_PRECISION_REDUCTION},
        {"sm_count_target": 8},
        {"workspace": workspace()},
        {"workspace_bytes": 0},
        {"workspace": 0, "workspace_bytes": 0},
    ]:
        gemm = Gemm("float16", k=512)
        gemm.run(blas, **settings)
        assert_array_equal(gemm.c.get(), gemm.product, err_msg=str(settings))


@pytest.mark.parametrize("size", [0, 32 << 20])
def test_capture(blas, size):
    gemm, scratch = Gemm("float16"), workspace()
    settings = {"workspace": scratch, "workspace_bytes": size}
    Gemm("float16").run(blas, **settings)  # loads the kernel
    graph, _ = gpu.capture(lambda: gemm.run(blas, **settings))
    assert_array_equal(gemm.c.get(), gemm.before)  # it was recorded, not run
    graph.launch()
    assert_array_equal(gemm.c.get(), gemm.product)


def test_threads_share_a_handle(blas):
    calls = 50

    def work(index):
        with gpu.new_stream():
            gemm = Gemm("float32", seed=index)
            for _ in range(calls):  # a call that strayed to another stream would race with these
                gemm.run(blas, beta=1, workspace_bytes=0)
            return gemm.c.get(), gemm.before + calls * gemm.product

    for got, expected in run_threads(8, work):
        assert_array_equal(got, expected)


def test_a_refusal_names_the_call_and_leaves_the_handle_usable(blas):
    gemm = Gemm("float32")
    with pytest.raises(CublasError, match="cublasGemmEx_64 returned CUBLAS_STATUS_INVALID_VALUE"):
        gemm.run(blas, lda=1)
    with pytest.raises(CublasError, match="cublasSetMathMode"):
        gemm.run(blas, math_mode=1000)
    with pytest.raises(CublasError, match="cublasSetSmCountTarget"):
        gemm.run(blas, sm_count_target=-1)
    with pytest.raises(CublasError) as caught:
        gemm.run(blas, a_type=DataType.R_64F)
    assert caught.value.status == lt.Status.NOT_SUPPORTED
    gemm.run(blas)
    assert_array_equal(gemm.c.get(), gemm.product)
