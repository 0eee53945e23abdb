"""The CUDA functions that are generated from the epilogue's and the activations' formulas.

Each defines two types: `Result`, and `Work`, in which it computes. `BRANCHES` is 2 under a gated
activation, and otherwise 1.
"""

from typing import NamedTuple

from fuselt._dtypes import DType, work_type
from fuselt._jit.kernel import cuda_type, declarations
from fuselt._jit.tracer import Symbol, Trace
from fuselt._problem.activations import Activation
from fuselt._problem.epilogue import Epilogue, evaluate, role_of
from fuselt._problem.views import View


def _preamble(activation: Activation, work: DType, result: DType) -> list[str]:
    constants = (("Work", work), ("Result", result), ("BRANCHES", activation.branches))
    return [*declarations(constants), '#include "math.cuh"']


class _EpilogueTrace(Trace):
    """A trace that does not round a product which has come in the result's type."""

    def __init__(self, branches: int) -> None:
        super().__init__()
        self.products = [Symbol(self, f"product_{branch}.at[i]") for branch in range(branches)]

    def round_to_result(self, z: Symbol | float) -> Symbol:
        rounded = super().round_to_result(z)
        if z in self.products:
            return self.apply("same<Given, Result> ? {} : {}", z, rounded)
        return rounded


class EpilogueFormula(NamedTuple):
    """`evaluate_epilogue(epilogue, memory, products)`, for N elements of one row.

    It holds the arithmetic, and leaves every access to `memory`, which each kernel supplies in the
    form that suits it. strided_epilogue.cuh has the general one.
    """

    activation: Activation
    work_type: DType
    result: DType
    operands: tuple[tuple[str, DType | None], ...]  # a scalar has no type

    @classmethod
    def of(cls, epilogue: Epilogue, summed_in: DType, result: DType) -> "EpilogueFormula":
        """Return the formula for an epilogue on a product that is `summed_in` that type."""
        operands = tuple(
            (name, operand.dtype if isinstance(operand, View) else None)
            for name, operand in epilogue.operands.items()
        )
        return cls(epilogue.activation, work_type(summed_in, result), result, operands)

    def source(self) -> str:
        """Return the function, with the types and constants that it needs."""
        trace, types = _EpilogueTrace(self.activation.branches), dict(self.operands)
        loads = {
            f"product_{branch}": f"convert_all<Work>(products[{branch}])"
            for branch in range(self.activation.branches)
        }

        def read(name: str, branch: int) -> Symbol:
            dtype, role = types[name], role_of(name)
            if dtype is None:
                return Symbol(trace, f"scalar_as<Work>(epilogue.{name})")
            access = f"<OperandName::{name}, {cuda_type(dtype)}>(epilogue.{name}"
            if role.is_per_row:
                loads[name] = f"convert<Work>(memory.template load_per_row{access}))"
                return Symbol(trace, name)
            vector = f"memory.template load{access}, {branch})"
            vector = f"convert_all<Result>({vector})" if role.is_addend else vector
            loads[f"{name}_{branch}"] = f"convert_all<Work>({vector})"
            return Symbol(trace, f"{name}_{branch}.at[i]")

        vectors, assignments, stores = [], [], []
        for name, values in evaluate(trace, self.activation, types, trace.products, read).items():
            for branch, value in enumerate(values):
                vector, is_bits = f"{name}_{branch}", role_of(name).is_bits
                stored = vector if is_bits else f"convert_all<Result>({vector})"
                vectors.append(f"Vector<{'bool' if is_bits else 'Work'}, N> {vector};")
                assignments.append(f"{vector}.at[i] = {value.text};")
                store = f"memory.template store<OperandName::{name}>"
                stores.append(f"{store}(epilogue.{name}, {branch}, {stored});")
        return "\n".join(
            [
                *_preamble(self.activation, self.work_type, self.result),
                f"enum class OperandName {{ {', '.join(types)} }};",
                "template <class Memory, class Given, int N>",
                "__forceinline__ void evaluate_epilogue(const Epilogue& epilogue, Memory&& memory,",
                "    const Vector<Given, N> (&products)[BRANCHES]) {",
                *(f"  const auto {name} = {load};" for name, load in loads.items()),
                *(f"  {line}" for line in vectors),
                "#pragma unroll",
                "  for (int i = 0; i < N; ++i) {",
                *(f"    {line}" for line in (*trace.statements(), *assignments)),
                "  }",
                *(f"  {line}" for line in stores),
                "}",
            ]
        )


class GradientFormula(NamedTuple):
    """`gradient(p, z, dy, dz)`, for one element. The activation's parameters are fields of `p`."""

    activation: Activation
    work_type: DType
    result: DType

    def source(self) -> str:
        """Return the function, with the types and constants that it needs."""
        trace, activation = Trace(), self.activation
        z = [Symbol(trace, f"z[{branch}]") for branch in range(activation.branches)]
        parameters = [Symbol(trace, f"scalar_as<Work>(p.{name})") for name in activation.parameters]
        dz = activation.backward(trace, z, Symbol(trace, "dy"), parameters)
        return "\n".join(
            [
                *_preamble(activation, self.work_type, self.result),
                "__forceinline__ void gradient(const Arguments& p, const Work (&z)[BRANCHES],",
                "    Work dy, Work (&dz)[BRANCHES]) {",
                *(f"  {line}" for line in trace.statements()),
                *(f"  dz[{branch}] = {value.text};" for branch, value in enumerate(dz)),
                "}",
            ]
        )
