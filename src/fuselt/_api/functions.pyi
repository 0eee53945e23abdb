from typing import Any

from numpy.typing import DTypeLike

from fuselt._api.formulas import ActivationArgument
from fuselt._dtypes import Array
from fuselt._problem.epilogue import Reduction

def quantizes_input(weight: Array, quantize_input: bool | None) -> bool: ...
def call_linear(
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: ActivationArgument,
    residual: Array | None,
    out: Array | None,
    out_dtype: DTypeLike | None,
    quantize_input: bool | None,
    is_prepared: bool,
    b_parts: Array | None,
    explains: bool,
) -> Any: ...
def exceeds_float16(number: float) -> bool: ...
def call_matmul(
    a: Array,
    b: Array,
    c: Array | None,
    alpha: complex,
    beta: complex,
    bias: Array | None,
    activation: ActivationArgument,
    out: Array | None,
    out_dtype: DTypeLike | None,
    explains: bool,
) -> Any: ...
def call_matmul_reduce(
    a: Array,
    b: Array,
    reduction: Reduction,
    alpha: complex,
    bias: Array | None,
    activation: ActivationArgument,
    out: Array | None,
    explains: bool,
) -> Any: ...
def call_matmul_topk(
    a: Array,
    b: Array,
    k: int,
    largest: bool,
    alpha: float,
    bias: Array | None,
    activation: ActivationArgument,
    explains: bool,
) -> Any: ...
def call_matmul_chain(
    a: Array,
    b: Array,
    v: Array,
    alpha: float,
    bias: Array | None,
    activation: ActivationArgument,
    out: Array | None,
    out_dtype: DTypeLike | None,
    explains: bool,
) -> Any: ...
def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: ActivationArgument = None,
    residual: Array | None = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
    quantize_input: bool | None = None,
) -> Array: ...
def matmul(
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    bias: Array | None = None,
    activation: ActivationArgument = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array: ...
def matmul_reduce(
    a: Array,
    b: Array,
    reduction: Reduction,
    *,
    alpha: complex = 1.0,
    bias: Array | None = None,
    activation: ActivationArgument = None,
    out: Array | None = None,
) -> Array: ...
def matmul_topk(
    a: Array,
    b: Array,
    k: int,
    *,
    largest: bool = True,
    alpha: float = 1.0,
    bias: Array | None = None,
    activation: ActivationArgument = None,
) -> tuple[Array, Array]: ...
def matmul_chain(
    a: Array,
    b: Array,
    v: Array,
    *,
    alpha: float = 1.0,
    bias: Array | None = None,
    activation: ActivationArgument = None,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> Array: ...
