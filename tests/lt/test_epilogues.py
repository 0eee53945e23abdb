"""Every epilogue against float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fuselt import lt
from fuselt.lt import DataType, Epilogue, Operation
from lt.matrices import K, M, Matrix, N, integers, matmul
from support.activations import function_of

HALF = DataType.R_16F
FORWARD = [epilogue for epilogue in Epilogue if not epilogue.name.startswith(("DRE", "DG", "BG"))]
BACKWARD = [Epilogue.DRELU, Epilogue.DRELU_BGRAD, Epilogue.DGELU, Epilogue.DGELU_BGRAD]
OPERAND_SUMS = [Epilogue.BGRADA, Epilogue.BGRADB]
# Rounding to float16, and a hardware tanh that is good to 2^-11, on values of up to about 4.
GELU_TOLERANCE = {"rtol": 4e-3, "atol": 8e-3}
gelu, gelu_derivative = function_of("gelu_tanh")[:2]


def describe(epilogue, **attributes):
    compute_type = lt.ComputeType.COMPUTE_32F
    return lt.MatmulDescriptor(compute_type, DataType.R_32F, epilogue=epilogue, **attributes)


def operands():
    """Return A and B, whose product is exact and spans the bend of GELU."""
    return integers((M, K), 0) / 4, integers((K, N), 1)


def test_the_lists_here_hold_every_epilogue():
    assert sorted(FORWARD + BACKWARD + OPERAND_SUMS) == sorted(Epilogue)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", FORWARD, ids=lambda epilogue: epilogue.name)
def test_forward(handle, epilogue):
    words = epilogue.name.split("_")
    a, b = operands()
    before = a @ b
    descriptor = describe(epilogue)
    if "BIAS" in words:
        bias = integers((M, 1), 2) + 0.125  # never sums to 0, where the mask could go either way
        descriptor.bias_pointer = Matrix(bias, HALF).buffer  # which the descriptor keeps alive
        before += bias
    if "AUX" in words:
        is_mask = "RELU" in words
        aux = Matrix.blank((M // 8, N), DataType.R_8U) if is_mask else Matrix.blank((M, N), HALF)
        descriptor.epilogue_aux_pointer = aux.buffer
        descriptor.epilogue_aux_ld = M  # bits for the mask, elements otherwise

    d = matmul(handle, descriptor, Matrix(a, HALF), Matrix(b, HALF), Matrix.blank((M, N), HALF))

    if "GELU" in words:
        assert_allclose(d, gelu(before), **GELU_TOLERANCE)
    else:
        assert_array_equal(d, np.maximum(before, 0) if "RELU" in words else before)
    if "AUX" in words and is_mask:
        mask = np.unpackbits(aux.get().astype(np.uint8), axis=0, bitorder="little")
        assert_array_equal(mask[before != 0], before[before != 0] > 0)
    elif "AUX" in words:
        assert_array_equal(aux.get(), before)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", BACKWARD, ids=lambda epilogue: epilogue.name)
def test_backward(handle, epilogue):
    words = epilogue.name.split("_")
    a, b = operands()
    before = integers((M, N), 2) + 0.5  # what the forward activation was given
    if "DRELU" in words:
        aux = Matrix(np.packbits(before > 0, axis=0, bitorder="little"), DataType.R_8U)
        expected, tolerance = (a @ b) * (before > 0), {"rtol": 0, "atol": 0}
    else:
        aux = Matrix(before, HALF)
        expected, tolerance = (a @ b) * gelu_derivative(before), GELU_TOLERANCE
    descriptor = describe(epilogue, epilogue_aux_pointer=aux.buffer, epilogue_aux_ld=M)
    if "BGRAD" in words:
        sums = Matrix.blank((M, 1), HALF)
        descriptor.bias_pointer = sums.buffer

    d = matmul(handle, descriptor, Matrix(a, HALF), Matrix(b, HALF), Matrix.blank((M, N), HALF))

    assert_allclose(d, expected, **tolerance)
    if "BGRAD" in words:
        atol = tolerance["atol"] * np.sqrt(N)
        assert_allclose(sums.get()[:, 0], expected.sum(axis=1), rtol=tolerance["rtol"], atol=atol)


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", OPERAND_SUMS, ids=lambda epilogue: epilogue.name)
def test_sums_of_an_operand(handle, epilogue):
    a, b = operands()
    expected = a.sum(axis=1) if epilogue == Epilogue.BGRADA else b.sum(axis=0)
    sums = Matrix.blank((len(expected), 1), HALF)
    # The library wants the summed operand's k to run along its columns.
    descriptor = describe(epilogue, transb=Operation.T, bias_pointer=sums.buffer)

    d = matmul(handle, descriptor, Matrix(a, HALF), Matrix(b.T, HALF), Matrix.blank((M, N), HALF))

    assert_array_equal(d, a @ b)
    assert_array_equal(sums.get()[:, 0], expected)
