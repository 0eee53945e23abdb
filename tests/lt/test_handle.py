"""`Handle`: heuristics, checks and products, against float64."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuselt import CublasError, lt
from fuselt.lt import ComputeType, DataType, Operation
from lt.matrices import (
    PRODUCTS,
    WORKSPACE_BYTES,
    K,
    M,
    Matrix,
    N,
    integers,
    is_complex,
    matmul,
    workspace,
)
from support import gpu

pytestmark = pytest.mark.gpu
HALF = DataType.R_16F


def describe(**attributes):
    return lt.MatmulDescriptor(ComputeType.COMPUTE_32F, DataType.R_32F, **attributes)


def layouts(m, n, k):
    a, b, d = (lt.MatrixLayout(HALF, rows, cols, rows) for rows, cols in [(m, k), (k, n), (m, n)])
    return a, b, d, d


class Product:
    """A float16 product whose arguments are ready for `Handle.matmul`."""

    def __init__(self, seed=0):
        a, b = integers((M, K), seed), integers((K, N), seed + 1)
        self.expected = a @ b
        self.a, self.b, self.d = Matrix(a, HALF), Matrix(b, HALF), Matrix.blank((M, N), HALF)
        self.problem = (describe(), *layouts(M, N, K))

    def run(self, handle, **changes):
        arguments = {"descriptor": self.problem[0], "alpha": 1, "beta": 0}
        for name, matrix in {"a": self.a, "b": self.b, "c": self.d, "d": self.d}.items():
            arguments |= {name: matrix.buffer, f"{name}_layout": matrix.layout}
        handle.matmul(**arguments | changes)


@pytest.mark.parametrize("types", PRODUCTS.values(), ids=PRODUCTS)
def test_every_type_with_alpha_and_beta(handle, types):
    operand, result, compute, scale = types
    alpha, beta = (2 + 1j, -3j) if is_complex(scale) else (2, -3)
    if scale == DataType.R_32I:
        alpha, beta = 1, 1  # the only factors that every int8 kernel takes
    a, b = integers((K, M), 0, operand), integers((K, N), 1, operand)
    c = integers((M, N), 2, result)
    d = matmul(
        handle,
        lt.MatmulDescriptor(compute, scale, transa=Operation.T),
        Matrix(a, operand),
        Matrix(b, operand),
        Matrix(c, result),
        alpha=alpha,
        beta=beta,
    )
    assert_array_equal(d, alpha * (a.T @ b) + beta * c)


def test_strided_batch_with_a_separate_c(handle):
    a, b, c = integers((3, M, K), 0), integers((3, K, N), 1), integers((3, M, N), 2)
    addend, d = Matrix(c, HALF), Matrix.blank(c.shape, HALF)
    got = matmul(handle, describe(), Matrix(a, HALF), Matrix(b, HALF), d, c=addend, beta=0.5)
    assert_array_equal(got, a @ b + c / 2)
    assert_array_equal(addend.get(), c)


def test_alpha_and_beta_on_the_device(handle):
    a, b, c = integers((M, K), 0), integers((K, N), 1), integers((M, N), 2)
    alpha, beta = (Matrix(np.full((1, 1), value), DataType.R_32F).buffer for value in (2.0, -3.0))
    descriptor = describe(pointer_mode=lt.PointerMode.DEVICE)
    matrices = (Matrix(values, HALF) for values in (a, b, c))
    assert_array_equal(
        matmul(handle, descriptor, *matrices, alpha=alpha, beta=beta), 2 * (a @ b) - 3 * c
    )


def test_fp8_with_scales(handle):
    gpu.require_capability(89, "FP8")
    a, b = integers((K, M), 0), integers((K, N), 1)
    scales = [Matrix(np.full((1, 1), value), DataType.R_32F).buffer for value in (0.5, 8.0)]
    descriptor = describe(
        transa=Operation.T, a_scale_pointer=scales[0], b_scale_pointer=scales[1], fast_accum=True
    )
    matrices = (Matrix(values, DataType.R_8F_E4M3) for values in (a, b))
    d = matmul(handle, descriptor, *matrices, Matrix.blank((M, N), DataType.R_32F))
    assert_array_equal(d, 4 * (a.T @ b))


def test_every_algorithm_offered_runs_after_a_trip_through_bytes(handle):
    problem = Product().problem
    preference = lt.MatmulPreference(max_workspace_bytes=WORKSPACE_BYTES)
    algorithms = handle.heuristics(*problem, preference, count=4)
    assert 1 <= len(algorithms) <= 4
    for algorithm in algorithms:
        checked = handle.check(*problem, lt.Algorithm.from_bytes(algorithm.to_bytes()))
        assert checked == algorithm
        assert checked.workspace_bytes <= WORKSPACE_BYTES
        assert pickle.loads(pickle.dumps(algorithm)).waves == algorithm.waves
        product = Product()
        product.run(handle, algorithm=checked, workspace=workspace())
        assert_array_equal(product.d.get(), product.expected)


def test_the_preference_reaches_the_heuristic(handle):
    problem = (describe(), *layouts(64, 64, 1 << 16))  # so long a k that splitting it pays

    def offered(**attributes):
        algorithms = handle.heuristics(*problem, lt.MatmulPreference(**attributes))
        assert algorithms
        return algorithms

    roomy = {"max_workspace_bytes": WORKSPACE_BYTES}
    assert any(algorithm.workspace_bytes > 0 for algorithm in offered(**roomy))
    assert all(algorithm.workspace_bytes == 0 for algorithm in offered(max_workspace_bytes=0))
    for mask in (lt.ReductionScheme.NONE, lt.ReductionScheme.COMPUTE_TYPE):
        algorithms = offered(**roomy, reduction_scheme_mask=mask)
        assert {algorithm.reduction_scheme for algorithm in algorithms} <= {0, mask}


def test_an_unsupported_problem_has_no_algorithms_and_is_refused(handle):
    product = Product()
    algorithm = handle.heuristics(*product.problem, lt.MatmulPreference())[0]
    a, b = (lt.MatrixLayout(DataType.R_8F_E5M2, K, cols, K) for cols in (M, N))  # never both
    problem = (describe(transa=Operation.T), a, b, product.d.layout, product.d.layout)
    assert handle.heuristics(*problem, lt.MatmulPreference()) == []
    with pytest.raises(CublasError, match="cublasLtMatmulAlgoCheck returned CUBLAS_STATUS_"):
        handle.check(*problem, algorithm)


def test_mismatched_sizes_raise_with_the_status(handle):
    product = Product()
    with pytest.raises(CublasError, match="cublasLtMatmul returned CUBLAS_STATUS_") as caught:
        product.run(handle, b_layout=lt.MatrixLayout(HALF, K // 2, N, K))
    assert caught.value.status in (lt.Status.INVALID_VALUE, lt.Status.NOT_SUPPORTED)
    assert pickle.loads(pickle.dumps(caught.value)).status == caught.value.status


def test_bad_arguments_are_refused_before_anything_is_written(handle):
    product = Product()
    with pytest.raises(TypeError, match="a is a ndarray, which is not in GPU memory"):
        product.run(handle, a=np.zeros((M, K), np.float16))
    with pytest.raises(TypeError, match="alpha is a str"):
        product.run(handle, alpha="1")
    with pytest.raises(TypeError, match="d_layout"):
        product.run(handle, d_layout=None)
    with pytest.raises(ValueError, match="count is 0"):
        handle.heuristics(*product.problem, lt.MatmulPreference(), count=0)
    assert_array_equal(product.d.get(), 99)


def test_addresses_and_memory_pointers_stand_for_arrays(handle):
    product, scratch = Product(), workspace()
    product.run(
        handle,
        a=product.a.buffer.data.ptr,
        b=product.b.buffer.data,
        workspace=scratch.data.ptr,
        workspace_bytes=scratch.nbytes,
    )
    assert_array_equal(product.d.get(), product.expected)


@pytest.mark.parametrize("given_as", ["current", "object", "address"])
def test_work_goes_to_the_stream_and_can_be_captured(handle, given_as):
    product, stream = Product(), gpu.new_stream()
    algorithm = handle.heuristics(*product.problem, lt.MatmulPreference())[0]
    Product().run(handle, algorithm=algorithm)  # loads the kernel
    given = {"current": None, "object": stream, "address": stream.ptr}[given_as]

    def call():
        with stream if given is None else gpu.new_stream():
            product.run(handle, algorithm=algorithm, stream=given)

    graph, _ = gpu.capture(call, stream=stream)
    gpu.synchronize()
    assert_array_equal(product.d.get(), 99)  # it was recorded, not run
    graph.launch(stream)
    stream.synchronize()
    assert_array_equal(product.d.get(), product.expected)
