# cython: binding=True, boundscheck=False, wraparound=False
"""`mlp`, in Cython so that a cached call runs no Python frame."""

from collections.abc import Iterable, Mapping

from libc.string cimport memcpy

from fuselt._api.bindings cimport MOST_PARAMETERS, Binding, binding_of
from fuselt._dispatch.dispatcher cimport Dispatcher, settings_now

from fuselt._api import quantized
from fuselt._dispatch.dispatcher import dispatcher_for
from fuselt._operations.checks import parse_dtype
from fuselt._operations.network import Mlp

cdef object Quantized = quantized.Quantized


cdef tuple as_tuple(str name, arrays):
    if type(arrays) is list or type(arrays) is tuple:
        return tuple(arrays)
    # An array can be iterated too, but its rows are not what the caller means.
    if not isinstance(arrays, Iterable) or isinstance(arrays, Mapping) or hasattr(arrays, "shape"):
        raise TypeError(f"{name} is a {type(arrays).__name__}; pass a list with one for each layer")
    return tuple(arrays)


cpdef tuple checked_layers(x, weights, biases):
    """Validate the form of a network's arguments, and return its weights and biases as tuples."""
    cdef tuple of_weights = as_tuple("weights", weights)
    cdef Py_ssize_t depth = len(of_weights)
    cdef tuple of_biases = (None,) * depth if biases is None else as_tuple("biases", biases)
    if depth == 0:
        raise ValueError("weights is empty; pass at least one layer's")
    if len(of_biases) != depth:
        raise ValueError(
            f"there are {depth} weights and {len(of_biases)} biases; pass a bias or None for each "
            "layer"
        )
    for array in (x, *of_weights):
        if type(array) is Quantized:
            raise TypeError("mlp takes no Quantized operand; use fuselt.linear, or dequantize() it")
    return of_weights, of_biases


cpdef object call_mlp(
    x, weights, biases, activation, output_activation, out, out_dtype, bint explains
):
    """Run `mlp`. If `explains` is true, return the plan instead of running it."""
    cdef double scalars[2 * (1 + MOST_PARAMETERS)]
    cdef tuple of_weights, of_biases
    of_weights, of_biases = checked_layers(x, weights, biases)
    cdef Binding hidden = binding_of(activation), last = binding_of(output_activation)
    memcpy(scalars, hidden.numbers, hidden.number_count * sizeof(double))
    memcpy(scalars + hidden.number_count, last.numbers, last.number_count * sizeof(double))
    dtype = None if out_dtype is None else parse_dtype("out_dtype", out_dtype)
    cdef Dispatcher dispatcher = dispatcher_for(
        Mlp, len(of_weights), hidden.activation, last.activation, dtype
    )
    operands = (x, out, *of_weights, *hidden.arrays, *last.arrays, *of_biases)
    results = dispatcher.call(operands, scalars, settings_now(), explains)
    return results if explains else (<list>results)[dispatcher.out_index]


def mlp(
    x, weights, biases=None, *, activation=None, output_activation=None, out=None, out_dtype=None
):
    """Run `x` through several layers, in one launch if they are narrow.

    The result is that of one `linear` call for each layer, within rounding. The weights are read on
    every call.

    Parameters
    ----------
    x : array, shape (..., K)
    weights : sequence of arrays, each of shape (N, K)
        Each K is the width of the output before it.
    biases : sequence of arrays or None, optional
    activation : str, tuple or formula, optional
        Follows every layer but the last. It takes the same forms as in `linear`.
    output_activation : str, tuple or formula, optional
        Follows the last layer.
    out, out_dtype
        As for `linear`, in the last layer.

    Returns
    -------
    array
        `out`, or a new C-contiguous array of shape (..., N).
    """
    return call_mlp(x, weights, biases, activation, output_activation, out, out_dtype, False)


mlp.__module__ = "fuselt"
