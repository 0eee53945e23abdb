"""Generating the CUDA device functions for the epilogue and for the activation's gradient.

A formula is elementwise arithmetic written in Python. It is run on the tracer's symbols, and each
recorded operation becomes one CUDA statement.

The generated code also defines `Result`, the output type; `Work`, the type in which it computes;
and `BRANCHES`, the number of accumulators per output element. `BRANCHES` is 2 for a gated
activation, which takes one from each half of the GEMM's columns, and otherwise 1.
"""

import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fuselt._dtypes import DType, work_type
from fuselt._jit.kernel import cuda_type, declarations
from fuselt._problem.activations import Activation
from fuselt._problem.epilogue import Epilogue, evaluate, role_of
from fuselt._problem.saved import gradients_from_saved
from fuselt._problem.tracing.expression import INPUT, Expression, Node
from fuselt._problem.tracing.functions import FUNCTIONS
from fuselt._problem.tracing.tracer import Symbol, Trace
from fuselt._problem.views import View

_PRODUCT = "product_"  # the prefix of the accumulator variables: product_0 and product_1
_MOST_UNROLLED_INSTRUCTIONS = 200  # a longer formula would take minutes to compile if unrolled


def _preamble(activation: Activation, work: DType, result: DType) -> list[str]:
    constants = (("Work", work), ("Result", result), ("BRANCHES", activation.branches))
    return [*declarations(constants), '#include "math.cuh"']


def _literal(number: float) -> str:
    if math.isfinite(number):
        return f"Work({number!r})"
    return "Work(__longlong_as_double({}LL))".format(*struct.unpack("q", struct.pack("d", number)))


def _doubled_term(node: Node, nodes: tuple[Node, ...]) -> int | None:
    """Return the index of `x` if the node is `2 * x` or `x * 2`."""
    pairs = (node.terms, node.terms[::-1]) if node.function == "multiply" else ()
    return next((other for factor, other in pairs if nodes[factor].label == (2.0).hex()), None)


def _text(node: Node, nodes: tuple[Node, ...]) -> str:
    """Return a node as a CUDA expression. The label of an input node is already valid CUDA."""
    if not node.terms:
        return node.label if node.function == INPUT else _literal(float.fromhex(node.label))
    terms = [f"t{term}" for term in node.terms]
    # Doubling is exact, so fusing it with an addition changes a result only by avoiding an
    # overflow. That saves every squared distance an instruction.
    for place, term in enumerate(node.terms if node.function == "unfused_add" else ()):
        if (doubled := _doubled_term(nodes[term], nodes)) is not None:
            return f"multiply_add(Work(2), t{doubled}, {terms[1 - place]})"
    if node.function != "round_to_result":
        return FUNCTIONS[node.function].cuda.format(*terms)
    rounded = f"convert<Work>(convert<Result>({terms[0]}))"
    # The kernel may pass the product already in the output type, and it then needs no rounding.
    if nodes[node.terms[0]].label.startswith(_PRODUCT):
        return f"same<Given, Result> ? {terms[0]} : {rounded}"
    return rounded


def _statements(trace: Trace, targets: Mapping[str, Symbol]) -> list[str]:
    """Return CUDA statements that compute each symbol and assign it to its key in `targets`."""
    nodes, results = Expression.of(trace.nodes, [symbol.index for symbol in targets.values()])
    return [
        *(f"const auto t{index} = {_text(node, nodes)};" for index, node in enumerate(nodes)),
        *(f"{target} = t{index};" for target, index in zip(targets, results, strict=True)),
    ]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _with_angles(lines: list[str]) -> list[str]:
    """Wrap `lines` in `with_angles` from trigonometry.cuh if they compute a sine or a cosine."""
    if not any("angles." in line for line in lines):
        return lines
    return ["with_angles([&](auto& angles) {", *_indented(lines), "});"]


def _bits(flags: Iterable[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


class EpilogueFormula(NamedTuple):
    """Generates `evaluate_epilogue(epilogue, memory, products)`, for a vector of N elements.

    The generated function holds only the arithmetic. It does every load and store through `memory`,
    an object that each kernel supplies to suit its own data layout. strided_epilogue.cuh has the
    implementation for arbitrary strides.
    """

    activation: Activation
    work_type: DType
    result: DType
    operands: tuple[tuple[str, DType | None], ...]  # (name, dtype); the dtype is None for a scalar
    per_row: frozenset[str]  # the inputs that do not vary along a row
    instructions: float  # estimated instructions per element

    @classmethod
    def of(cls, epilogue: Epilogue, summed_in: DType, result: DType) -> "EpilogueFormula":
        """Return the generator for `epilogue`, given the accumulator and output dtypes."""
        operands = tuple(
            (name, operand.dtype if isinstance(operand, View) else None)
            for name, operand in epilogue.operands.items()
        )
        work = work_type(summed_in, result)
        return cls(
            epilogue.activation, work, result, operands, epilogue.per_row, epilogue.instructions
        )

    def _operand_traits(self) -> list[str]:
        names = [name for name, _ in self.operands]
        traits = {
            "is_per_row": _bits(name in self.per_row for name in names),
            "is_out": _bits(name == "out" for name in names),
            "is_addend": _bits(role_of(name).is_addend for name in names),
        }
        return [
            f"enum class OperandName {{ {', '.join(names)} }};",
            *(
                f"template <OperandName NAME> constexpr bool {trait} = {bits} >> int(NAME) & 1;"
                for trait, bits in traits.items()
            ),
            f"constexpr int OPERANDS = {len(names)};",
            "// The type to which the epilogue converts an operand.",
            "template <OperandName NAME> using Taken = Choose<is_addend<NAME>, Result, Work>;",
        ]

    def source(self) -> str:
        """Return the CUDA source of the function, with the types and constants that it needs."""
        trace, types, branches = Trace(), dict(self.operands), range(self.activation.branches)
        loads = {f"{_PRODUCT}{i}": f"convert_all<Work>(products[{i}])" for i in branches}
        products = [trace.input(f"{name}.at[i]") for name in loads]

        def read(name: str, branch: int) -> Symbol:
            if (dtype := types[name]) is None:
                return trace.input(f"scalar_as<Work>(epilogue.{name})")
            load = f"memory.template load<OperandName::{name}, {cuda_type(dtype)}>"
            vector = f"{load}(epilogue.{name}, {branch})"
            vector = f"convert_all<Result>({vector})" if role_of(name).is_addend else vector
            loads[f"{name}_{branch}"] = f"convert_all<Work>({vector})"
            return trace.input(f"{name}_{branch}.at[i]")

        vectors, targets, stores = [], {}, []
        outputs = evaluate(trace, self.activation, self.result, types, products, read)
        for name, values in outputs.items():
            for branch, value in enumerate(values):
                vector, is_bits = f"{name}_{branch}", role_of(name).is_bits
                stored = vector if is_bits else f"convert_all<Result>({vector})"
                vectors.append(f"Vector<{'bool' if is_bits else 'Work'}, N> {vector};")
                targets[f"{vector}.at[i]"] = value
                store = f"memory.template store<OperandName::{name}>"
                stores.append(f"{store}(epilogue.{name}, {branch}, {stored});")
        loop = [
            "#pragma unroll" + " 1" * (self.instructions > _MOST_UNROLLED_INSTRUCTIONS),
            "for (int i = 0; i < N; ++i) {",
            *_indented(_statements(trace, targets)),
            "}",
        ]
        declared = [f"const auto {name} = {load};" for name, load in loads.items()]
        return "\n".join(
            [
                *_preamble(self.activation, self.work_type, self.result),
                *self._operand_traits(),
                "template <class Memory, class Given, int N>",
                "__forceinline__ void evaluate_epilogue(const Epilogue& epilogue, Memory&& memory,",
                "    const Vector<Given, N> (&products)[BRANCHES]) {",
                *_indented([*declared, *vectors, *_with_angles(loop), *stores]),
                "}",
            ]
        )


class GradientFormula(NamedTuple):
    """Generates `gradient(p, row, column, z, dy, dz)`, the activation's gradient for one element.

    `z` holds the values saved by the forward pass. The activation's parameters are read from the
    kernel's arguments `p`.
    """

    activation: Activation
    work_type: DType
    result: DType
    array_types: tuple[tuple[str, DType], ...] = ()  # (name, dtype) of each array parameter

    def source(self) -> str:
        """Return the CUDA source of the function, with the types and constants that it needs."""
        trace, activation, types = Trace(), self.activation, dict(self.array_types)

        def read(name: str) -> Any:
            if name not in types:
                return trace.input(f"scalar_as<Work>(p.{name})")
            element = f"element<{cuda_type(types[name])}>(p.{name}, row, column)"
            return trace.input(f"convert<Work>({element})")

        z = [trace.input(f"z[{branch}]") for branch in range(activation.branches)]
        dy, parameters = trace.input("dy"), [*map(read, activation.parameters)]
        dz = gradients_from_saved(trace, activation, self.result, z, dy, parameters)
        targets = {f"dz[{branch}]": value for branch, value in enumerate(dz)}
        is_long = activation.instructions > _MOST_UNROLLED_INSTRUCTIONS // 2
        return "\n".join(
            [
                *_preamble(activation, self.work_type, self.result),
                '#include "matrix.cuh"',
                "__noinline__" if is_long else "__forceinline__",
                "void gradient(const Arguments& p, const Row& row, i64 column,",
                "    const Work (&z)[BRANCHES], Work dy, Work (&dz)[BRANCHES]) {",
                *_indented(_with_angles(_statements(trace, targets))),
                "}",
            ]
        )
