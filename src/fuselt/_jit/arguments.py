"""Kernel arguments, given as a dict of named Python values.

The CUDA definition of the argument struct and the bytes passed at launch are both generated from
that dict, so they cannot disagree. `Dynamic`, `Double` and `Address` are placeholders whose values
are filled in at each launch.

| In Python             | In CUDA                                             |
|-----------------------|-----------------------------------------------------|
| `int`, `Dynamic`      | `i64`                                               |
| `float`, `Double`     | `double`                                            |
| `Address`             | `char*`                                             |
| `TensorMap`           | `TensorMap`, encoded at each launch                 |
| a tuple               | an array                                            |
| a named tuple         | a struct of the same name and fields                |
| a dict                | a struct named after its key, as `struct Epilogue`  |
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fuselt._dtypes import DType
from fuselt._problem.epilogue import Epilogue
from fuselt._problem.sizes import Dynamic, Size, size_product
from fuselt._problem.variables import NULL, Address, Double
from fuselt._problem.views import View

TMA_BATCH_AXES = 2  # the number of batch axes in every tensor map that tma.cuh takes

Arguments: TypeAlias = Mapping[str, Any]
Word: TypeAlias = int | Dynamic | float | Double | Address  # one 8-byte field of the struct


class Extent(NamedTuple):
    """The shape that a kernel covers. There is always at least one batch axis."""

    rows: Size
    columns: Size
    batches: Size
    batch_shape: tuple[Size, ...]

    @classmethod
    def of(cls, shape: tuple[Size, ...]) -> "Extent":
        """Return the extent of a matrix, or of a batch of them."""
        batch_shape = shape[:-2] or (1,)
        return cls(shape[-2], shape[-1], size_product(batch_shape), batch_shape)


class Matrix(NamedTuple):
    """A strided matrix, or batch of them, for matrix.cuh. Strides are in bytes."""

    data: Address
    begin: Address  # every element is in [begin, end), so a wide load that stays there is safe
    end: Address
    row_stride: Size
    column_stride: Size
    batch_strides: tuple[Size, ...]

    @classmethod
    def of(cls, view: View | None) -> "Matrix":
        """Build the argument for an array. If `view` is None, `data` is a null pointer."""
        if view is None:
            return cls(NULL, NULL, NULL, 0, 0, (0,))
        *batch_strides, row_stride, column_stride = view.strides
        if view.shape[-1] == 1:
            column_stride = view.dtype.itemsize
        batch = tuple(batch_strides or [0])
        return cls(view.address, *view.bounds(), row_stride, column_stride, batch)


@dataclass(frozen=True)
class TensorMap:
    """The parameters of a TMA tensor map (`CUtensorMap`), which copies one box at a time."""

    address: Address
    dtype: DType
    shape: tuple[Size, ...]  # as in `View`, with the contiguous axis last
    strides: tuple[Size, ...]  # in bytes, for every axis but the last
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128
    # Have TMA round float32 to TF32 as it loads. The tensor cores would otherwise truncate.
    rounds_to_tf32: bool = False

    @classmethod
    def of(cls, view: View, box: tuple[int, ...], swizzle_bytes: int = 0) -> "TensorMap":
        """Build a tensor map for an array whose rows are contiguous and aligned to 16 bytes."""
        return cls(view.address, view.dtype, view.shape, view.strides[:-1], box, swizzle_bytes)

    @classmethod
    def of_matrices(cls, view: View, box: tuple[int, int], *, swizzles: bool = True) -> "TensorMap":
        """Build a tensor map for tma.cuh: two batch axes, and any swizzle as wide as the box."""
        while len(view.shape) < TMA_BATCH_AXES + 2:
            view = view.with_new_axis(-1 - len(view.shape))
        view = view.broadcast(view.shape)  # an axis of size 1 may have any stride, so set it to 0
        return cls.of(view, (1,) * TMA_BATCH_AXES + box, swizzles * box[1] * view.dtype.itemsize)


def epilogue_arguments(epilogue: Epilogue) -> Arguments:
    """Return the fields of `struct Epilogue`: a `Matrix` or a `Scalar` for each operand."""
    return {
        name: Matrix.of(operand) if isinstance(operand, View) else operand
        for name, operand in epilogue.operands.items()
    }


class CType(NamedTuple):
    """The C type of a kernel argument."""

    name: str
    fields: tuple[tuple[str, "CType"], ...] = ()
    length: int | None = None  # the element count if the type is an array

    def structs(self) -> Iterator[str]:
        """Yield the C definition of each nested struct, and then that of this struct."""
        for _, field in self.fields:
            yield from field.structs()
        if self.fields:
            members = (
                f"{field.name} {name}{f'[{field.length}]' if field.length else ''};"
                for name, field in self.fields
            )
            yield f"struct {self.name} {{ {' '.join(members)} }};"


_I64, _DOUBLE, TENSOR_MAP = CType("i64"), CType("double"), CType("TensorMap")
_LEAVES: dict[type, CType] = {
    int: _I64,
    Dynamic: _I64,
    float: _DOUBLE,
    Double: _DOUBLE,
    Address: CType("char*"),
    TensorMap: TENSOR_MAP,
}


def _is_maps(value: Any) -> bool:
    """Return whether `value` is a tensor map or a tuple of tensor maps."""
    return isinstance(value[0] if type(value) is tuple else value, TensorMap)


def _fields(value: Any) -> list[tuple[str, Any]]:
    """Return a struct's fields. Tensor maps go first, since they must be aligned to 64 bytes."""
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda field: not _is_maps(field[1]))
    return list(zip(value._fields, value, strict=True))


def c_type(value: Any, name: str = "arguments") -> CType:
    """Return the C type of one argument, or of the whole dict of arguments."""
    if leaf := _LEAVES.get(type(value)):
        return leaf
    if type(value) is tuple:
        return c_type(value[0], name)._replace(length=len(value))
    fields = tuple((field, c_type(member, field)) for field, member in _fields(value))
    if name != "arguments" and any(field.name == TENSOR_MAP.name for _, field in fields):
        raise TypeError(f"{name} holds a tensor map, which cannot be inside a struct")
    return CType(name.capitalize() if isinstance(value, Mapping) else type(value).__name__, fields)


def flattened(value: Any) -> Iterator[Word | TensorMap]:
    """Yield the leaf values in the order of the struct's fields. The struct has no padding."""
    if type(value) in _LEAVES:
        yield value
    else:
        for member in value if type(value) is tuple else (each for _, each in _fields(value)):
            yield from flattened(member)


def as_sum(word: Word) -> tuple[int, tuple[Dynamic, ...]]:
    """Split an 8-byte argument into constant bits and the values to add to them at each launch.

    A buffer's address and the bits of a launch-time double are returned as `Dynamic` values too, so
    that the launch code fills every field in the same way.
    """
    match word:
        case Address(None, offset, terms):
            return offset, terms
        case Address(str(buffer), offset, terms):
            return offset, (Dynamic((buffer,), upper=0), *terms)
        case Double(name):
            return 0, (Dynamic((name,), upper=0),)
        case Dynamic():
            return 0, (word,)
        case float():
            return struct.unpack("q", struct.pack("d", word))[0], ()
    assert isinstance(word, int)
    return word, ()
