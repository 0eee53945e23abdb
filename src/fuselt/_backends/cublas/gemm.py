"""The description of one GEMM in cuBLAS's own, column-major terms."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from fuselt import lt
from fuselt._dtypes import DType
from fuselt._problem.sizes import Size, resolved, variables_in

TOO_LITTLE_TO_SPLIT = 4096  # a workspace of this many bytes is too small for split-K
# cuBLASLt's algorithm 66 asks for a workspace for a 4-byte tile counter, but runs as fast without.
OPTIONAL_WORKSPACE = 16
SCALE_BLOCK = 128  # the length along K that one block scale covers

GemmAxis: TypeAlias = Literal["m", "n", "k"]  # for a row-major result, m is the problem's N


class Layout(NamedTuple):
    """A column-major matrix. Sizes are in elements, and each column's `alignment` is in bytes."""

    dtype: DType
    rows: Size
    columns: Size
    ld: Size
    batch_stride: Size
    alignment: int

    @property
    def sizes(self) -> tuple[Size, Size, Size, Size]:
        """The fields that may be dynamic."""
        return self.rows, self.columns, self.ld, self.batch_stride

    def at(self, sizes: Mapping[str, int]) -> "Layout":
        """Return the layout for one launch, given the values of the dynamic sizes."""
        rows, columns, ld, batch_stride = (resolved(size, sizes) for size in self.sizes)
        return Layout(self.dtype, rows, columns, ld, batch_stride, self.alignment)


class Gemm(NamedTuple):
    """`D = epilogue(op(A) @ op(B) + C)`, without the addresses."""

    transa: bool
    transb: bool
    a: Layout
    b: Layout
    c: Layout
    d: Layout
    batches: Size
    compute_type: lt.ComputeType
    scale_type: DType
    epilogue: lt.Epilogue
    addend: Literal["c", "residual"] | None  # what C is; a residual may be added after rounding
    c_is_d: bool
    scaling: lt.MatrixScale | None  # A's scale mode; with 128x128 blocks in A, B has 1x128 blocks
    fast_accumulation: bool
    sm_count_target: int
    reduction_mask: lt.ReductionScheme
    workspace_limit: int

    @property
    def m(self) -> Size:
        """D's rows."""
        return self.d.rows

    @property
    def n(self) -> Size:
        """D's columns."""
        return self.d.columns

    @property
    def k(self) -> Size:
        """The length of each dot product."""
        return self.a.rows if self.transa else self.a.columns

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the launch variables that the sizes depend on."""
        sizes = (*self.a.sizes, *self.b.sizes, *self.c.sizes, *self.d.sizes, self.batches)
        return tuple(variables_in(sizes))

    def at(self, sizes: Mapping[str, int]) -> "Gemm":
        """Return the GEMM for one launch, given the values of the dynamic sizes."""
        a, b, c, d = (matrix.at(sizes) for matrix in (self.a, self.b, self.c, self.d))
        return self._replace(a=a, b=b, c=c, d=d, batches=resolved(self.batches, sizes))

    def __str__(self) -> str:
        operations = "NT"[self.transa] + "NT"[self.transb]
        batches = f" batches={self.batches}" if self.batches != 1 else ""
        return (
            f"{operations} m={self.m} n={self.n} k={self.k}{batches} "
            f"lda={self.a.ld} ldb={self.b.ld} ldd={self.d.ld}, {self.a.dtype} to {self.d.dtype}, "
            f"{self.compute_type.name}, epilogue {self.epilogue.name}"
        )


def uses_split_k(algorithm: lt.Algorithm) -> bool:
    """Return True if an algorithm splits K. If its count is negative, its workspace decides."""
    has_partial_sums = algorithm.workspace_bytes > TOO_LITTLE_TO_SPLIT
    return algorithm.split_k > 1 or (algorithm.split_k < 0 and has_partial_sums)
