# cython: binding=True, boundscheck=False, wraparound=False
"""`linear` and the `matmul` functions, in Cython so that a cached call runs no Python frame."""

from numbers import Complex, Integral
from typing import get_args

import numpy as np

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.math cimport fabs
from libc.string cimport memcpy

from fuselt._api.bindings cimport MOST_PARAMETERS, Binding, binding_of
from fuselt._dispatch.dispatcher cimport Dispatcher, settings_now

from fuselt._api import quantized
from fuselt._dispatch.dispatcher import dispatcher_for
from fuselt._dtypes import BFLOAT16, FLOAT8S
from fuselt._errors import suggest
from fuselt._operations.checks import is_from_torch, parse_dtype
from fuselt._operations.linear import Layer
from fuselt._operations.matmul import Matmul
from fuselt._operations.quantized_linear import QuantizedLayer
from fuselt._operations.reduction import MatmulChain, MatmulReduce, MatmulTopk
from fuselt._problem.activations import ACTIVATIONS, IDENTITY
from fuselt._problem.epilogue import Reduction

cdef struct MatmulScalars:  # in the order of `Matmul.scalars`
    double alpha, alpha_imag, beta, beta_imag
    double of_activation[1 + MOST_PARAMETERS]

cdef int OUT = Matmul.operands.index("out"), INDICES = MatmulTopk.operands.index("indices")
cdef tuple REDUCTIONS = get_args(Reduction)
# `NO_ACTIVATION.numbers` holds the default leaky ReLU slope, so it can also supply the scalars for
# any activation that is given by name alone.
cdef Binding NO_ACTIVATION = binding_of(None)
cdef object Quantized = quantized.Quantized
cdef tuple NOT_QUANTIZED = (None, None, None)  # no scale, zero point or order
cdef dict dtypes = {}
# The commonest calls skip even the look-up in `dispatcher_for`.
cdef dict plain_layers = {
    name: dispatcher_for(Layer, activation, None, False)
    for name, activation in {None: IDENTITY, **ACTIVATIONS}.items()
}


cdef inline bint is_quantized(operand) noexcept:
    return PyObject_TypeCheck(operand, <PyTypeObject*>Quantized)


cdef object dtype_of(argument):
    if argument is None:
        return None
    if not (isinstance(argument, (str, type)) or is_from_torch(argument)):
        # Not cached: the argument may be unhashable, or compare equal to a key for another dtype.
        return parse_dtype("out_dtype", argument)
    if argument not in dtypes:
        dtypes[argument] = parse_dtype("out_dtype", argument)
    return dtypes[argument]


cdef inline object run(Dispatcher dispatcher, tuple operands, double* scalars, bint explains):
    results = dispatcher.call(operands, scalars, settings_now(), explains)
    return results if explains else (<list>results)[dispatcher.out_index]


cpdef bint quantizes_input(weight, quantize_input) except -1:
    """Validate `quantize_input`, and return whether to quantise a floating `x` on the fly."""
    if quantize_input is None:
        if not is_quantized(weight):
            return False
        return weight._scheme.scales_sums or weight._scheme.format in FLOAT8S
    if not isinstance(quantize_input, (bool, np.bool_)):
        raise TypeError(f"quantize_input={quantize_input!r}; pass True, False or None")
    if quantize_input and not is_quantized(weight):
        raise ValueError(
            "quantize_input=True, but weight is not Quantized; quantise it, or drop the argument"
        )
    return quantize_input


cpdef object call_linear(
    x, weight, bias, activation, residual, out, out_dtype, quantize_input,
    bint is_prepared, b_parts, bint explains,
):
    """Run `linear`. If `explains` is true, return the plan instead of running it."""
    cdef bint x_is_quantized = is_quantized(x)
    cdef bint weight_is_quantized = is_quantized(weight)
    cdef bint quantizes_x = quantizes_input(weight, quantize_input) and not x_is_quantized
    if not (x_is_quantized or weight_is_quantized or is_prepared) and out_dtype is None:
        if activation is None or type(activation) is str:
            dispatcher = plain_layers.get(activation)
            if dispatcher is not None:
                operands = (x, weight, bias, residual, out)
                return run(dispatcher, operands, NO_ACTIVATION.numbers, explains)

    cdef Binding binding = binding_of(activation)
    fields = (binding.activation, dtype_of(out_dtype), is_prepared)
    if not (x_is_quantized or weight_is_quantized):
        operands = (x, weight, bias, residual, out, b_parts) + binding.arrays
        return run(dispatcher_for(Layer, *fields), operands, binding.numbers, explains)

    cdef tuple of_x = NOT_QUANTIZED, of_weight = NOT_QUANTIZED
    x_scheme = x_dtype = weight_scheme = None
    if x_is_quantized:
        x, of_x, x_scheme, x_dtype = x._data, x._beside_rows(), x._scheme, x._dtype
    if weight_is_quantized:
        of_weight = (weight._scale, weight._zero_point, weight._order)
        weight, weight_scheme = weight._data, weight._scheme
    fields += (x_scheme, x_dtype, weight_scheme, quantizes_x)
    operands = (x, weight, bias, residual, out) + of_weight + of_x + binding.arrays
    return run(dispatcher_for(QuantizedLayer, *fields), operands, binding.numbers, explains)


cdef int read_number(str name, number, double* real, double* imag) except -1:
    if type(number) is float or type(number) is int:
        real[0], imag[0] = number, 0
    elif isinstance(number, Complex) or isinstance(number, BFLOAT16.type):
        value = complex(number)
        real[0], imag[0] = value.real, value.imag
    else:
        raise TypeError(
            f"{name} is a {type(number).__name__}; pass a Python or NumPy number, as float({name})"
        )
    return 0


cpdef bint exceeds_float16(double number) noexcept:
    """Return whether `number` is nonzero and outside float16's normal range."""
    return number != 0 and not 2.0**-14 <= fabs(number) <= 65504


cdef object call_product(
    kind, tuple own_fields, a, b, third, alpha, beta, bias, activation, out, out_dtype,
    bint explains,
):
    """Run a `Matmul` or a subclass `kind`, whose operand after the bias is `third`.

    Return all of its operands, or only its plan if `explains` is true.
    """
    cdef MatmulScalars scalars
    if is_quantized(a) or is_quantized(b) or is_quantized(third):
        raise TypeError("matmul takes no Quantized operand; use fuselt.linear, or dequantize() it")
    read_number("alpha", alpha, &scalars.alpha, &scalars.alpha_imag)
    read_number("beta", beta, &scalars.beta, &scalars.beta_imag)
    cdef Binding binding = binding_of(activation)
    memcpy(scalars.of_activation, binding.numbers, binding.number_count * sizeof(double))
    fields = (
        binding.activation,
        dtype_of(out_dtype),
        scalars.alpha == 1 and scalars.alpha_imag == 0,
        <float>(fabs(scalars.alpha) + fabs(scalars.alpha_imag)) == 0,
        scalars.beta == 0 and scalars.beta_imag == 0,
        scalars.alpha_imag != 0 or scalars.beta_imag != 0,
        exceeds_float16(scalars.alpha) or exceeds_float16(scalars.beta),
    )
    cdef Dispatcher dispatcher = dispatcher_for(kind, *fields, *own_fields)
    operands = (a, b, bias, third, out) + binding.arrays
    return dispatcher.call(operands, <double*>&scalars, settings_now(), explains)


cpdef object call_matmul(a, b, c, alpha, beta, bias, activation, out, out_dtype, bint explains):
    """Run `matmul`. If `explains` is true, return the plan instead of running it."""
    results = call_product(
        Matmul, (), a, b, c, alpha, beta, bias, activation, out, out_dtype, explains
    )
    return results if explains else results[OUT]


cpdef object call_matmul_reduce(a, b, reduction, alpha, bias, activation, out, bint explains):
    """Run `matmul_reduce`. If `explains` is true, return the plan instead of running it."""
    if not isinstance(reduction, str):
        raise TypeError(f"reduction={reduction!r} is not a name; pass one of {REDUCTIONS}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction={reduction!r} is unknown: {suggest(reduction, REDUCTIONS)}")
    results = call_product(
        MatmulReduce, (reduction,), a, b, None, alpha, 1.0, bias, activation, out, None, explains
    )
    return results if explains else results[OUT]


cpdef object call_matmul_topk(a, b, k, largest, alpha, bias, activation, bint explains):
    """Run `matmul_topk`. If `explains` is true, return the plan instead of running it."""
    if type(k) is not int and (isinstance(k, bool) or not isinstance(k, Integral)):
        raise TypeError(f"k={k!r} is not an integer; pass the number of values to keep")
    if not isinstance(largest, (bool, np.bool_)):
        raise TypeError(f"largest={largest!r}; pass True or False")
    fields = (int(k), bool(largest))
    results = call_product(
        MatmulTopk, fields, a, b, None, alpha, 1.0, bias, activation, None, None, explains
    )
    return results if explains else (results[OUT], results[INDICES])


cpdef object call_matmul_chain(a, b, v, alpha, bias, activation, out, out_dtype, bint explains):
    """Run `matmul_chain`. If `explains` is true, return the plan instead of running it."""
    results = call_product(
        MatmulChain, (), a, b, v, alpha, 1.0, bias, activation, out, out_dtype, explains
    )
    return results if explains else results[OUT]


def linear(
    x, weight, bias=None, *, activation=None, residual=None, out=None, out_dtype=None,
    quantize_input=None,
):
    """Compute ``activation(x @ weight.T + bias) + residual``, in one launch where possible.

    Parameters
    ----------
    x : array or Quantized, shape (..., K)
        A CuPy array, or any CUDA array with DLPack or ``__cuda_array_interface__``, of any
        strides. If every operand is a NumPy array, NumPy computes the result.
    weight : array or Quantized, shape (N, K)
        For weights stored as (K, N), pass ``weight.T``: nothing is copied.
    bias : array, shape (N,) or (1, N), optional
    activation : str, tuple or formula, optional
        "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "mish", "leaky_relu" or
        ``("leaky_relu", slope)``; or "swiglu", "geglu" or "geglu_tanh", which halve the
        result's width; or a formula from `fuselt.activation`.
    residual : array, optional
        Added after the activation. It broadcasts to the result.
    out : array, optional
        Where to put the result. It may overlap any input, and its old contents are ignored.
    out_dtype : dtype, optional
        The result's dtype. By default the dtype of `out`, else the promotion of `x` and `weight`.
    quantize_input : bool, optional
        Whether to quantise a floating `x` on the fly when the weight is quantised. The default is
        True for FP8 weights, and for int8 weights with per-tensor or per-row scales.

    Returns
    -------
    array
        `out`, or a new C-contiguous array of shape (..., N).
    """
    return call_linear(
        x, weight, bias, activation, residual, out, out_dtype, quantize_input, False, None, False
    )


def matmul(
    a, b, *, c=None, alpha=1.0, beta=1.0, bias=None, activation=None, out=None, out_dtype=None
):
    """Compute ``activation(alpha * (a @ b) + beta * c + bias)``.

    Parameters
    ----------
    a, b : array
        With the shape rules of `numpy.matmul`. int8 by int8, with nothing else, gives int32.
    c : array, optional
        It broadcasts to the product, and is not read if `beta` is 0.
    alpha, beta : number
    bias : array, optional
        One value for each index of the product's last axis.
    activation, out, out_dtype
        As for `linear`.

    Returns
    -------
    array
        `out`, or a new C-contiguous array.
    """
    return call_matmul(a, b, c, alpha, beta, bias, activation, out, out_dtype, False)


def matmul_reduce(a, b, reduction, *, alpha=1.0, bias=None, activation=None, out=None):
    """Reduce the last axis of ``activation(alpha * (a @ b) + bias)``, without storing it whole.

    No intermediate value is rounded to half precision, and the result is bitwise reproducible from
    run to run. Ties, NaN and an empty axis behave as in NumPy.

    Parameters
    ----------
    a, b, alpha, bias, activation
        As for `matmul`.
    reduction : str
        "sum", "max", "min" or "logsumexp", whose result has the accumulator's dtype (float32 for
        half-precision inputs); or "argmax" or "argmin", whose result is int64.
    out : array, optional
        Where to put the result. Real values may go in an array of any real floating type.

    Returns
    -------
    array
        `out`, or a new C-contiguous array.
    """
    return call_matmul_reduce(a, b, reduction, alpha, bias, activation, out, False)


def matmul_topk(a, b, k, *, largest=True, alpha=1.0, bias=None, activation=None):
    """Return the best `k` along the last axis of ``activation(alpha * (a @ b) + bias)``.

    A GPU never stores the product whole. No value is rounded to half precision, and the result is
    bitwise reproducible from run to run. Ties go to the lower index, and NaN is the greatest value.

    Parameters
    ----------
    a, b, alpha, bias, activation
        As for `matmul`, but real.
    k : int
        From 0 to the length of the last axis.
    largest : bool
        Whether the best values are the largest or the smallest.

    Returns
    -------
    values : array
        Best first, in the accumulator's dtype (float32 for half-precision inputs).
    indices : array of int64
    """
    return call_matmul_topk(a, b, k, largest, alpha, bias, activation, False)


def matmul_chain(a, b, v, *, alpha=1.0, bias=None, activation=None, out=None, out_dtype=None):
    """Compute ``activation(alpha * (a @ b) + bias) @ v``, without storing the first product whole.

    The shapes and types are those of two `matmul` calls. The result is bitwise reproducible from
    run to run.

    Parameters
    ----------
    a, b, alpha, bias, activation
        As for `matmul`, but real.
    v : array, shape (N,) or (..., N, T)
    out, out_dtype
        As for `linear`.

    Returns
    -------
    array
        `out`, or a new C-contiguous array.
    """
    return call_matmul_chain(a, b, v, alpha, bias, activation, out, out_dtype, False)


for function in (linear, matmul, matmul_reduce, matmul_topk, matmul_chain):
    function.__module__ = "fuselt"
