"""The `host` backend, which runs the GEMM and the kernels' epilogue definitions with NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fuselt._dtypes import INT8, Array, DType, accumulator, work_type
from fuselt._operations.base import Arrays, Numbers
from fuselt._problem.activations import Activation, Math
from fuselt._problem.epilogue import ROLES, Reduction, evaluate, role_of
from fuselt._problem.saved import gradients_from_saved
from fuselt._problem.tracing.functions import FUNCTIONS


class _NumpyMath(Math):
    """`Math` on NumPy arrays. It computes in the dtype `work`, for an output of dtype `result`."""

    def __init__(self, work: DType, result: DType) -> None:
        self._work, self._result = work, result

    def apply(self, function: str, *terms: Any) -> Array:
        count = FUNCTIONS[function].condition_terms
        return FUNCTIONS[function].on_host(*terms[:count], *map(self.number, terms[count:]))

    def number(self, value: Any) -> Array:
        return np.asarray(value, self._work)

    def round_to_result(self, z: Array) -> Array:
        return z.astype(self._result).astype(z.dtype)


def multiply(a: Array, b: Array, dtype: DType) -> Array:
    """Return `a @ b`, with the inputs converted to `dtype` and summed in its accumulator type."""
    if dtype == INT8:  # float64 is exact for int8 dot products, and NumPy multiplies it with BLAS
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)
    wide = accumulator(dtype)
    a, b = (matrix.astype(dtype, copy=False).astype(wide, copy=False) for matrix in (a, b))
    return a @ b


def _branches(activation: Activation, z: Array) -> list[Array]:
    """Split `z` into its two halves of columns for a gated activation, or else return `[z]`."""
    return np.split(z, 2, axis=-1) if activation.gated else [z]


def _joined(branches: Sequence[Array], shape: tuple[int, ...]) -> Array:
    return np.concatenate([np.broadcast_to(branch, shape) for branch in branches], axis=-1)


def apply_epilogue(
    product: Array, activation: Activation, arrays: Arrays, scalars: Mapping[str, complex]
) -> None:
    """Apply the epilogue to the GEMM result `product`, and write the outputs in `arrays`.

    The operands are the activation's parameters and the entries of `arrays` and `scalars` that
    `ROLES` names. Other entries are ignored.
    """
    result = arrays["out"].dtype
    product = np.asarray(product).astype(work_type(product.dtype, result))

    def read(name: str, branch: int) -> Array:
        if name in scalars:
            return scalars[name]
        role, array = role_of(name), arrays[activation.array_parameters.get(name, name)]
        values = (array.astype(result) if role.is_addend else array).astype(product.dtype)
        if not role.belongs_to_z:
            return values
        # Drop the leading axis of a (1, N) bias if the product has fewer axes than the bias.
        values = values.reshape(values.shape[max(0, values.ndim - product.ndim) :])
        return _branches(activation, np.broadcast_to(values, product.shape))[branch]

    names, m = ROLES.keys() & {*arrays, *scalars}, _NumpyMath(product.dtype, result)
    sums = _branches(activation, product)
    for name, branches in evaluate(m, activation, result, names, sums, read).items():
        values = _joined(branches, sums[0].shape) if len(branches) > 1 else branches[0]
        arrays[name][...] = np.packbits(values, -1, "little") if role_of(name).is_bits else values


def activation_backward(
    activation: Activation, saved: Array, dy: Array, arrays: Arrays, scalars: Numbers
) -> Array:
    """Return the gradient of the pre-activation, in the dtype of `dy`."""
    m, operands = _NumpyMath(dy.dtype, dy.dtype), activation.array_parameters
    values = (arrays[operands[p]] if p in operands else scalars[p] for p in activation.parameters)
    branches, parameters = _branches(activation, m.number(saved)), [*map(m.number, values)]
    dz = gradients_from_saved(m, activation, saved.dtype, branches, dy, parameters)
    return _joined(dz, dy.shape)


def reduce(values: Array, reduction: Reduction) -> Array:
    """Reduce the last axis."""
    if reduction != "logsumexp":
        return getattr(values, reduction)(axis=-1)
    most = values.max(axis=-1, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(most), most, 0)
    return np.log(np.exp(values - shift).sum(axis=-1)) + shift[..., 0]


def ranking(values: Array, largest: bool) -> Array:
    """Return the indices that order the last axis from best to worst. Ties keep their order."""
    if not largest:
        return np.argsort(values, axis=-1, kind="stable")
    # Negating the values would leave NaN at the end, so sort them backwards instead.
    return values.shape[-1] - 1 - ranking(values[..., ::-1], largest=False)[..., ::-1]
