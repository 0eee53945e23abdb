"""What the forward pass saves for the backward pass: one value per pre-activation `z`.

The value is stored in the output dtype, and is usually `z` itself. The derivative of a built-in
activation changes slowly, so rounding `z` adds little error to the gradient. A user-defined
activation can amplify that rounding without limit. So for a half-precision output, the forward pass
computes such an activation's derivative from the unrounded `z`, and saves the derivative instead.

The derivative of a user-defined activation, or the `z` of a gated one, can be outside float16's
range even though the final gradient is inside it. In float16, these values are therefore saved in
an encoding with a wider range; see `compress_range` in math.cuh.
"""

from collections.abc import Sequence

from fuselt._dtypes import FLOAT16, HALVES, DType
from fuselt._problem.activations import Activation, Math, Value


def _saves_derivative(activation: Activation, result: DType) -> bool:
    return activation.needs_exact_sums and result in HALVES


def _is_compressed(activation: Activation, result: DType) -> bool:
    return result == FLOAT16 and (activation.needs_exact_sums or activation.gated)


def saves_pre_activation(activation: Activation, result: DType) -> bool:
    """Return True if what is saved is `z` itself, or its sign if the gradient needs no more."""
    return not (_saves_derivative(activation, result) or _is_compressed(activation, result))


def saving_instructions(activation: Activation, result: DType) -> float:
    """Return roughly how many instructions `values_to_save` takes for each element."""
    return activation.derivative_instructions if _saves_derivative(activation, result) else 0


def values_to_save(
    m: Math, activation: Activation, result: DType, z: Sequence[Value], parameters: Sequence[Value]
) -> list[Value]:
    """Return the value to save for each `z`, not yet rounded to the output dtype `result`.

    `z` has two entries for a gated activation, and otherwise one.
    """
    if _saves_derivative(activation, result):
        z = activation.derivatives(m, z, parameters)
    return [*map(m.compress_range, z)] if _is_compressed(activation, result) else [*z]


def gradients_from_saved(
    m: Math,
    activation: Activation,
    result: DType,
    saved: Sequence[Value],
    dy: Value,
    parameters: Sequence[Value],
) -> list[Value]:
    """Return the gradient of each pre-activation, from `dy` and what `values_to_save` returned."""
    if _is_compressed(activation, result):
        saved = [*map(m.expand_range, saved)]
    if _saves_derivative(activation, result):
        return [m.chain(derivative, dy) for derivative in saved]
    return activation.backward(m, saved, dy, parameters)
