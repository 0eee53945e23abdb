"""A kernel's CUDA source: its constants, its activation, and the text of its `.cu` file."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TypeAlias

import numpy as np

from fuselt._activations import IDENTITY, Activation
from fuselt._dtypes import DType

Constant: TypeAlias = bool | int | DType

_CUDA_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_SIGNATURE = 'extern "C" __global__ __launch_bounds__(THREADS) void'
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """One variant of a `.cu` file. `constants` are the types and numbers that the file names."""

    name: str
    constants: tuple[tuple[str, Constant], ...]
    activation: Activation = IDENTITY

    @property
    def symbol(self) -> str:
        """The name that a profiler shows."""
        return f"fuselt_{self.name}"

    def source(self) -> str:
        """Return the whole translation unit."""
        return "\n".join(
            [
                _text("numbers.cuh"),
                *(_declaration(name, value) for name, value in self.constants),
                _declaration("GATED", self.activation.gated),
                _text("matrix.cuh"),
                _text("functions.cuh"),
                _activation_source(self.activation),
                f"#define KERNEL {_SIGNATURE} {self.symbol}",
                _text(f"{self.name}.cu"),
            ]
        )


def _declaration(name: str, value: Constant) -> str:
    if isinstance(value, np.dtype):
        return f"using {name} = {_CUDA_TYPES[value.name]};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


@cache
def _text(filename: str) -> str:
    text = (files("fuselt._kernels") / filename).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _text(match[1]), text)


class _Expression:
    """CUDA text that grows under Python's operators."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __neg__(self) -> "_Expression":
        return _form("(-{})", self)

    def __add__(self, other: "_Term") -> "_Expression":
        return _form("({} + {})", self, other)

    def __sub__(self, other: "_Term") -> "_Expression":
        return _form("({} - {})", self, other)

    def __rsub__(self, other: "_Term") -> "_Expression":
        return _form("({} - {})", other, self)

    def __mul__(self, other: "_Term") -> "_Expression":
        return _form("({} * {})", self, other)

    def __lt__(self, other: "_Term") -> "_Expression":
        return _form("({} < {})", self, other)

    def __le__(self, other: "_Term") -> "_Expression":
        return _form("({} <= {})", self, other)

    def __gt__(self, other: "_Term") -> "_Expression":
        return _form("({} > {})", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


_Term: TypeAlias = _Expression | float


def _form(pattern: str, *terms: _Term) -> _Expression:
    texts = (term.text if isinstance(term, _Expression) else f"T({term!r})" for term in terms)
    return _Expression(pattern.format(*texts))


class _CudaMath:
    """The activations' `Math`, as calls into functions.cuh. The compiler merges repeated terms."""

    slope = _Expression("slope")

    def where(self, condition: _Term, yes: _Term, no: _Term) -> _Expression:
        return _form("where({}, {}, {})", condition, yes, no)

    def divide(self, top: _Term, bottom: _Term) -> _Expression:
        return _form("divide({}, {})", top, bottom)

    def exp(self, z: _Term) -> _Expression:
        return _form("exponential({})", z)

    def tanh(self, z: _Term) -> _Expression:
        return _form("tanh({})", z)

    def normal_cdf(self, z: _Term) -> _Expression:
        return _form("normal_cdf({})", z)


@cache
def _activation_source(activation: Activation) -> str:
    math, z, dy = _CudaMath(), _Expression("z"), _Expression("dy")
    head = "template <class T> __forceinline__ T"
    return (
        f"{head} activate(T z, T slope) {{ return {activation.value(math, z).text}; }}\n"
        f"{head} gradient(T z, T dy, T slope) {{ return {activation.gradient(math, z, dy).text}; }}"
    )
