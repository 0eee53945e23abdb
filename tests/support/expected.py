"""What each call must give, from its NumPy operands and the options in force."""

import math

import numpy as np

import fuselt
from support.activations import GATED
from support.bounds import (
    Arithmetic,
    Bounded,
    activate,
    differentiate,
    epsilon,
    product,
    working_type,
)
from support.data import bfloat16, complex64, float16, float32, widen


def promote(first, second):
    """Return the type in which two matrices meet."""
    if first == second:
        return first
    if bfloat16 in (first, second) and 1 in (first.itemsize, second.itemsize):
        return bfloat16  # which holds every integer of one byte
    return np.result_type(*(float32 if dtype == bfloat16 else dtype for dtype in (first, second)))


def result_shape(shape, activation):
    """Return the shape that a product of this shape has after the activation."""
    return (*shape[:-1], shape[-1] // 2) if activation in GATED else tuple(shape)


def arithmetic_of(matrices, result):
    """Return the coarsest arithmetic that the options allow for these two types."""
    options = fuselt.get_options()
    types = {matrices, result}
    if (options.allow_fp16_accumulation and types == {float16}) or (
        options.allow_fp16_reduced_precision_reduction and float16 in types
    ):
        return Arithmetic(epsilon(float16), underflow=2.0**-24)
    if options.allow_bf16_reduced_precision_reduction and bfloat16 in types:
        return Arithmetic(epsilon(bfloat16))
    if matrices in (float32, complex64) and options.fp32_precision == "tf32":
        return Arithmetic(epsilon(float32), term=2 * 2.0**-10)  # each factor keeps 11 bits
    if matrices in (float32, complex64) and options.fp32_precision == "bf16x3":
        return Arithmetic(epsilon(float32), term=3 * 2.0**-16, passes=3)  # each keeps 16
    return Arithmetic(epsilon(working_type(matrices)))


def _converted(array, dtype):
    return None if array is None else array.astype(dtype)


@np.errstate(all="ignore")
def finish(z, activation, residual, working, dtype):
    """Bound what follows the sum `z`, which may be rounded before each step."""
    y = z.rounded(dtype)
    if activation in GATED:
        gate, other = y.split(2)
        y = (activate(gate, activation, working) * other).rounded(working).rounded(dtype)
    elif activation is not None:
        y = activate(y, activation, working).rounded(dtype)
    if residual is not None:
        y = (y + Bounded.exactly(residual.astype(dtype))).rounded(working).rounded(dtype)
    return y


@np.errstate(all="ignore")
def expect_matmul(a, b, *, c=None, alpha=1.0, beta=1.0, bias=None, activation=None, out_dtype=None):
    """Bound the result of `fuselt.matmul`."""
    matrices = promote(a.dtype, b.dtype)
    dtype = matrices if out_dtype is None else np.dtype(out_dtype)
    bias = None if bias is None else bias.astype(dtype).reshape(-1)
    addends = [(beta, _converted(c, dtype)), (1, bias)]
    z = product(a, b, arithmetic_of(matrices, dtype), alpha=alpha, addends=addends)
    return finish(z, activation, None, working_type(matrices, dtype), dtype)


@np.errstate(all="ignore")
def expect_linear(x, weight, bias=None, *, activation=None, residual=None, out_dtype=None):
    """Bound the result of `fuselt.linear`."""
    matrices = promote(x.dtype, weight.dtype)
    dtype = matrices if out_dtype is None else np.dtype(out_dtype)
    arithmetic = arithmetic_of(matrices, dtype)
    addends = [(1, None if bias is None else bias.astype(dtype).reshape(-1))]
    z = product(x, weight.T, arithmetic, addends=addends)
    if activation is None and residual is not None:  # then it may be one more term of the sum
        addends.append((1, residual.astype(dtype)))
        z = Bounded(
            z.value, np.fmax(z.error, product(x, weight.T, arithmetic, addends=addends).error)
        )
    return finish(z, activation, residual, working_type(matrices, dtype), dtype)


def _gradient_of_sum(z, dy, activation, dtype):
    """Bound the gradient of the sum `z`, which is held as `dtype` for the two products."""
    if activation is None:
        return dy
    working = working_type(dtype)
    if activation not in GATED:
        return (dy * differentiate(z, activation, dtype)).rounded(working).rounded(dtype)
    gate, other = z.split(2)
    left = (dy * other).rounded(working) * differentiate(gate, activation, dtype)
    right = dy * activate(gate, activation, working)
    return Bounded.joined([left, right]).rounded(working).rounded(dtype)


def _carried(a, b, arithmetic, *, alpha=1.0, old=None):
    """Bound `alpha * (a @ b) + old`, where `a` is itself only known within a bound."""
    total = product(a.value, b, arithmetic, alpha=alpha, addends=[(1, old)])
    if not a.error.any():
        return total
    relative = arithmetic.term + (arithmetic.passes * len(b) + 4) * arithmetic.addition
    inherited = abs(alpha) * (a.error @ np.abs(widen(b)))
    # Exact values do not make an exact sum once some of them may be off.
    size = abs(alpha) * (np.abs(a.value) @ np.abs(widen(b))) + inherited
    size = size + (0 if old is None else np.abs(widen(old)))
    own = relative * size + (len(b) + 4) * arithmetic.underflow
    return Bounded(total.value, inherited + own)


@np.errstate(all="ignore")
def expect_gradients(
    x, weight, bias, dy, *, activation=None, dweight=None, dbias=None, accumulate=False,
    param_scale=1.0,
):  # fmt: skip
    """Bound the gradients of `x`, `weight` and `bias`, by those names."""
    dtype = promote(x.dtype, weight.dtype)
    arithmetic = arithmetic_of(dtype, dtype)
    rows, (n, k) = math.prod(x.shape[:-1]), weight.shape
    flat = x.reshape(rows, k)
    addends = [(1, None if bias is None else bias.astype(dtype).reshape(-1))]
    z = product(flat, weight.T, arithmetic, addends=addends).rounded(dtype)
    dz = _gradient_of_sum(z, Bounded.exactly(dy.reshape(rows, dy.shape[-1])), activation, dtype)

    def floating(operand):
        """An integer operand's gradient has the result's type."""
        return operand.astype(dtype) if operand.dtype.kind in "biu" else operand

    def over_rows(columns, parameter, given):
        old = given.reshape(n, columns.shape[1]) if accumulate and given is not None else None
        total = _carried(dz.map(np.transpose), columns, arithmetic, alpha=param_scale, old=old)
        like = floating(parameter) if given is None else given
        if old is not None and parameter is weight and like.dtype.itemsize == 2:
            # Added in place, a half-precision gradient is rounded before it joins the old one.
            alone = _carried(dz.map(np.transpose), columns, arithmetic, alpha=param_scale)
            total = Bounded(
                total.value, total.error + alone.rounded(like.dtype).error - alone.error
            )
        return total.map(lambda array: array.reshape(like.shape)).rounded(like.dtype)

    dx = _carried(dz, weight, arithmetic).map(lambda array: array.reshape(x.shape))
    return {
        "x": dx.rounded(floating(x).dtype),
        "weight": over_rows(flat, weight, dweight),
        "bias": None if bias is None else over_rows(np.ones((rows, 1)), bias, dbias),
    }
