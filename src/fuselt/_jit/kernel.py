"""One specialisation of a `.cu` file, and the assembly of its complete source."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from fuselt._dtypes import DType
from fuselt._jit.arguments import TENSOR_MAP, CType
from fuselt._problem.activations import Activation

Constant: TypeAlias = bool | int | DType

_CUDA_TYPES = {
    "bool": "bool",
    "int4": "int4_pair",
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
_SHARED_HEADERS = Path(__file__).parents[1] / "_cuda"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Formula(Protocol):
    """A generator of the epilogue or gradient function that a kernel calls; see formulas.py."""

    @property
    def activation(self) -> Activation:
        """The activation that the generated function applies or differentiates."""

    def source(self) -> str:
        """Return the generated CUDA source."""


@dataclass(frozen=True)
class Kernel:
    """A `.cu` file together with everything else that its source is generated from.

    The file defines `KERNEL(Arguments p) { ... }`. It may use `constants`, the function that
    `formula` generates, and any header in its own folder or in `_cuda`. `KERNEL(Arguments p, n)`
    passes `n` to `__launch_bounds__`, which limits register use so that `n` blocks fit on an SM; 0
    sets no limit.
    """

    file: Path
    constants: tuple[tuple[str, Constant], ...]
    arguments: CType
    formula: Formula | None = None
    preamble: str = ""  # any other generated code
    # In place of `formula`, several epilogues. Each is in the namespace of its name, and takes the
    # kernel argument of that name.
    scopes: tuple[tuple[str, Formula], ...] = ()

    @property
    def name(self) -> str:
        """The name of the `.cu` file, without its extension."""
        return self.file.stem

    @property
    def symbol(self) -> str:
        """The name that a profiler shows."""
        return f"fuselt_{self.name}"

    @property
    def has_user_formula(self) -> bool:
        """Whether the kernel's activation was defined by the user with `fuselt.activation`."""
        formulas = (self.formula, *(formula for _, formula in self.scopes))
        return any(each and each.activation.is_user_defined for each in formulas)

    def source(self) -> str:
        """Return the whole translation unit."""
        # TMA takes the address of a tensor map, which must point at the kernel parameter itself.
        # `__grid_constant__` stops the compiler from making a local copy, as it also would in order
        # to index an array of epilogues.
        has_maps = any(field.name == TENSOR_MAP.name for _, field in self.arguments.fields)
        parameter = "const __grid_constant__ parameter" if has_maps or self.scopes else "parameter"
        bounds = "__launch_bounds__(THREADS, ##__VA_ARGS__)"
        head = f'extern "C" __global__ {bounds} void {self.symbol}({parameter})'
        parts = [
            '#include "numbers.cuh"',
            *declarations(self.constants),
            '#include "launch.cuh"',
            *dict.fromkeys(self.arguments.structs()),
            self.formula.source() if self.formula else "",
            *(self._scoped(name, formula) for name, formula in self.scopes),
            self.preamble,
            f"#define KERNEL(parameter, ...) {head}",
            f'#include "{self.file.name}"',
        ]
        return self._expanded("generated", "\n".join(parts), set())

    def _scoped(self, name: str, formula: Formula) -> str:
        """Return a formula with its own copy of the headers, which depend on its result's type."""
        source = self._expanded(name, formula.source(), set())
        return f"namespace {name} {{\nusing Epilogue = {name.capitalize()};\n{source}\n}}"

    def _expanded(self, name: str, text: str, included: set[str]) -> str:
        """Inline each file at its first `#include`, so that the disk cache's key covers headers."""

        def header(match: re.Match[str]) -> str:
            if match[1] in included:
                return ""
            included.add(match[1])
            own = self.file.with_name(match[1])
            path = own if own.exists() else _SHARED_HEADERS / match[1]
            next_line = text.count("\n", 0, match.start()) + 2
            return f'{self._expanded(path.name, _text(path), included)}\n#line {next_line} "{name}"'

        return f'#line 1 "{name}"\n{_INCLUDE.sub(header, text)}'


def cuda_type(dtype: DType) -> str:
    """Return the CUDA type name for `dtype`. numbers.cuh defines the names that C++ lacks."""
    return _CUDA_TYPES[dtype.name]


def declarations(constants: Iterable[tuple[str, Constant]]) -> Iterator[str]:
    """Yield a type alias or a `constexpr` for each constant."""
    for name, value in constants:
        if isinstance(value, np.dtype):
            yield f"using {name} = {cuda_type(value)};"
        else:
            yield f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


@cache
def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")
