"""The epilogue: all the elementwise work that follows a GEMM, described as data.

An `Epilogue` holds an activation and a set of named operands, each an array or a scalar. With
`product` as the GEMM's accumulator and `z` as the pre-activation, it computes

    z   = alpha * (row_scale * column_scale * product) + beta * c + bias
    out = activation(z) + residual

and leaves out any operand that is absent. To add an operand, give it a row in `ROLES` and a line in
`evaluate`. The host backend, every kernel's arguments and the planner's transformations are all
derived from those two definitions.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from fuselt._dtypes import DType
from fuselt._problem.activations import IDENTITY, Activation, Math, Value
from fuselt._problem.saved import saving_instructions, values_to_save
from fuselt._problem.variables import Double, Scalar
from fuselt._problem.views import View

EpilogueOperand: TypeAlias = View | Scalar
Reduction: TypeAlias = Literal["sum", "max", "min", "logsumexp", "argmax", "argmin"]
# These reduce a row to several values. "largest" and "smallest" select its top k values, and
# "chain" multiplies it by a second matrix, `Problem.v`.
WideReduction: TypeAlias = Literal["largest", "smallest", "chain"]


class Role(NamedTuple):
    """How the epilogue uses one operand."""

    # True if the operand is used before the activation. Such an array has N columns, like the GEMM.
    # Any other array has the shape of `out`, which has N / 2 columns under a gated activation.
    belongs_to_z: bool = False
    is_output: bool = False
    is_addend: bool = False  # the operand is converted to the output dtype before it is added
    is_bits: bool = False  # a bit mask: eight columns per byte, the first in the lowest bit


# An activation's parameters are operands too, with the default role.
ROLES = {
    "out": Role(is_output=True),
    "c": Role(belongs_to_z=True, is_addend=True),
    "bias": Role(belongs_to_z=True, is_addend=True),
    "residual": Role(is_addend=True),
    "row_scale": Role(belongs_to_z=True),
    "column_scale": Role(belongs_to_z=True),
    "alpha": Role(belongs_to_z=True),
    "beta": Role(belongs_to_z=True),
    # Outputs for the backward pass. `saved_z` holds `z` in the form that saved.py describes.
    # `saved_signs` holds only one bit per element, which is set unless z <= 0.
    "saved_z": Role(belongs_to_z=True, is_output=True),
    "saved_signs": Role(belongs_to_z=True, is_output=True, is_bits=True),
    # `reduced` receives each row's reduction. If that is one value, its column stride is 0. When it
    # is present, `out` only gives the shape and dtype of the values to reduce, and has no memory.
    "reduced": Role(is_output=True),
}
SAVED = ("saved_z", "saved_signs")


def role_of(name: str) -> Role:
    """Return the role of an operand, or of an activation's parameter."""
    return ROLES.get(name, Role())


def evaluate(
    m: Math,
    activation: Activation,
    result: DType,
    names: Collection[str],
    products: Sequence[Value],
    read: Callable[[str, int], Value],
) -> dict[str, list[Value]]:
    """Compute the epilogue, and return the values of each output that is listed in `names`.

    This function holds all of the epilogue's arithmetic and accesses no memory itself. `names`
    lists the operands that are present, `result` is the output dtype, and `read(name, branch)`
    supplies an input.

    A branch is one half of the columns under a gated activation, and otherwise all of them.
    `products` has one accumulator value per branch, and so does each output that `belongs_to_z`.
    """
    sums = []
    for branch, product in enumerate(products):
        z = product
        # A fused reduction is instruction-bound, so apply alpha and the bias in one FMA. No
        # reduction has scales or `c`.
        if {"reduced", "alpha", "bias"} <= {*names}:
            sums.append(m.multiply_add(z, read("alpha", branch), read("bias", branch)))
            continue
        scales = [read(name, branch) for name in ("row_scale", "column_scale") if name in names]
        if scales:
            z = m.times_both(z, *scales) if len(scales) == 2 else z * scales[0]
        if "alpha" in names:
            z = z * read("alpha", branch)
        if "c" in names:
            z = m.multiply_add(read("c", branch), read("beta", branch), z)
        if "bias" in names:
            z = m.add(z, read("bias", branch))
        sums.append(z)
    outputs, parameters = {}, [read(name, 0) for name in activation.parameters]
    if "saved_z" in names:
        outputs["saved_z"] = values_to_save(m, activation, result, sums, parameters)
    # Test `z` after rounding, because some backends only have `z` in the output dtype.
    if "saved_signs" in names:
        outputs["saved_signs"] = [~(m.round_to_result(z) <= 0) for z in sums]
    if "out" in names:
        y = activation.forward(m, sums, parameters)
        outputs["out"] = [m.add(y, read("residual", 0)) if "residual" in names else y]
    return outputs


@dataclass(frozen=True)
class Epilogue:
    """The work that follows a GEMM: an activation, and the operands present, in `ROLES` order.

    Every array has the GEMM's batch axes. Only `c` and `residual` may share memory with `out`, and
    only by having exactly the same address and layout.
    """

    operands: Mapping[str, EpilogueOperand]
    activation: Activation = IDENTITY
    # If alpha is 0, cuBLAS must not apply it: cuBLAS would skip the GEMM, and a NaN in the product
    # would not reach the result as it should.
    alpha_is_zero: bool = False
    exceeds_float16: bool = False  # alpha or beta is outside float16's normal range
    reduction: Reduction | WideReduction | None = None  # of each row of `out`

    @classmethod
    def of(
        cls, activation: Activation = IDENTITY, /, **operands: EpilogueOperand | None
    ) -> "Epilogue":
        """Build an epilogue. Activation parameters not in `operands` become launch-time scalars."""
        parameters = {name: Scalar(Double(name)) for name in activation.parameters}
        return cls(parameters, activation).with_operands(**operands)

    def __contains__(self, name: str) -> bool:
        return name in self.operands

    @property
    def out(self) -> View:
        """The main output array."""
        out = self.operands["out"]
        assert isinstance(out, View)
        return out

    def array(self, name: str) -> View | None:
        """Return the array operand `name`, or None if it is absent."""
        operand = self.operands.get(name)
        return operand if isinstance(operand, View) else None

    def scalar(self, name: str, default: Scalar) -> Scalar:
        """Return the scalar operand `name`, or `default` if it is absent."""
        operand = self.operands.get(name)
        return operand if isinstance(operand, Scalar) else default

    def arrays(self) -> Iterator[tuple[str, View]]:
        """Yield the inputs and outputs that are arrays, by name."""
        return ((name, each) for name, each in self.operands.items() if isinstance(each, View))

    @property
    def outputs(self) -> list[View]:
        """The arrays that are written."""
        return [view for name, view in self.arrays() if role_of(name).is_output]

    @property
    def per_row(self) -> frozenset[str]:
        """The names of the input arrays that are constant along each row (column stride 0)."""
        inputs = ((name, view) for name, view in self.arrays() if not role_of(name).is_output)
        return frozenset(name for name, view in inputs if view.strides[-1] == 0)

    @property
    def row_vectors(self) -> frozenset[str]:
        """The names of the input arrays that vary along a row, and are the same in every row."""
        inputs = ((name, view) for name, view in self.arrays() if not role_of(name).is_output)
        return frozenset(name for name, view in inputs if view.strides[-2] == 0) - self.per_row

    @property
    def is_scaled(self) -> bool:
        """Whether the accumulators are multiplied by the scales of quantised matrices."""
        return "row_scale" in self.operands or "column_scale" in self.operands

    @property
    def saves(self) -> bool:
        """Whether the epilogue also writes an array for the backward pass."""
        return any(name in self.operands for name in SAVED)

    @property
    def instructions(self) -> float:
        """Estimated instructions per element for the activation and any saved derivative."""
        saved = self.array("saved_z")
        extra = saving_instructions(self.activation, saved.dtype) if saved else 0
        return self.activation.instructions + extra

    @property
    def only_converts(self) -> bool:
        """Whether the epilogue does nothing but convert the accumulators to the output dtype."""
        return self.activation is IDENTITY and len(self.operands) == 1

    def with_operands(self, **changes: EpilogueOperand | None) -> "Epilogue":
        """Return a copy with operands added or replaced. A value of None removes the operand."""
        merged = dict.fromkeys(ROLES) | dict(self.operands) | changes
        return replace(self, operands={n: each for n, each in merged.items() if each is not None})

    def mapped(self, change: Callable[[View], View]) -> "Epilogue":
        """Return a copy with `change` applied to every array operand."""
        return self.with_operands(**{name: change(view) for name, view in self.arrays()})

    def stored_in(self, out: View) -> "Epilogue":
        """Return this epilogue without its reduction, writing the values to `out` instead."""
        return replace(self.with_operands(out=out, reduced=None), reduction=None)

    def up_to_z(self, out: View) -> "Epilogue":
        """Return the first stage of this epilogue, which writes the pre-activation `z` to `out`."""
        later = (n for n in self.operands if role_of(n).is_output or not role_of(n).belongs_to_z)
        first_part = self.with_operands(**dict.fromkeys(later) | {"out": out})
        return replace(first_part, activation=IDENTITY)

    def from_z(self) -> "Epilogue":
        """Return the second stage of this epilogue, which computes `out` from `z`."""
        operands = {n: each for n, each in self.operands.items() if not role_of(n).belongs_to_z}
        return Epilogue(operands, self.activation)

    def __str__(self) -> str:
        hidden = ("out", "reduced", "beta", *self.activation.parameters)
        names = [name for name in self.operands if name not in hidden]
        before = [name for name in names if role_of(name).belongs_to_z]
        activation = [] if self.activation is IDENTITY else [self.activation.name]
        parts = [*before, *activation, *(name for name in names if name not in before)]
        parts += [f"partial {self.reduction}"] if self.reduction else []
        return ", ".join(parts) or "no epilogue"
