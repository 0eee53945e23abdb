from collections.abc import Iterable
from typing import Any

from numpy.typing import DTypeLike

from fuselt._api.formulas import ActivationArgument
from fuselt._dtypes import Array

def checked_layers(
    x: Array, weights: Iterable[Array], biases: Iterable[Array | None] | None
) -> tuple[tuple[Array, ...], tuple[Array | None, ...]]: ...
def call_mlp(
    x: Array,
    weights: Iterable[Array],
    biases: Iterable[Array | None] | None,
    activation: ActivationArgument,
    output_activation: ActivationArgument,
    out: Array | None,
    out_dtype: DTypeLike | None,
    explains: bool,
) -> Any: ...
def mlp(
    x: Array,
    weights: Iterable[Array],
    biases: Iterable[Array | None] | None = None,
    *,
    activation: ActivationArgument = None,
    output_activation: ActivationArgument = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array: ...
