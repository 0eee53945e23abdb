"""The one-pass kernels that go round a product: copies before it and the finish after it."""

from collections.abc import Sequence

from fuselt._dtypes import DType
from fuselt._kernels.source import Constant
from fuselt._planning.arguments import (
    Geometry,
    all_aligned,
    describe_epilogue,
    epilogue_constants,
    epilogue_views,
    epilogue_words,
    extent_words,
    lanes_for,
    launch,
    matrix_words,
    sweep_geometry,
)
from fuselt._planning.builder import Builder
from fuselt._planning.problem import Problem
from fuselt._planning.sizes import fixed, word
from fuselt._planning.views import VECTOR_BYTES, View

# Rows that a thread has in flight. An unaligned pack takes twice the registers.
_ALIGNED_DEPTH, _UNALIGNED_DEPTH = 4, 2


def sweep_over(
    out: View, others: Sequence[View], lanes: int, *, leads: bool = True
) -> tuple[Geometry, dict[str, Constant]]:
    """Return the geometry and constants of a sweep over `out` that also accesses `others`."""
    aligned = all_aligned([out, *others], lanes)
    depth = _ALIGNED_DEPTH if aligned else _UNALIGNED_DEPTH
    lead = VECTOR_BYTES // out.dtype.itemsize - 1 if leads and out.alignment() < VECTOR_BYTES else 0
    constants: dict[str, Constant] = {"ALIGNED": aligned, "LANES": lanes, "DEPTH": depth}
    return sweep_geometry(out.shape, lanes, depth, lead), constants


def copy(builder: Builder, source: View, out: View, summary: str) -> None:
    """Convert `source` into the top left of `out`, and fill the rest with zeros."""
    while len(out.shape) < 2:
        source, out = (
            source.with_new_axis(-1 - len(out.shape)),
            out.with_new_axis(-1 - len(out.shape)),
        )
    if out.size == 0:
        return
    if len(out.shape) > 3:
        fixed(out.shape[0])  # several batch axes are multiplied out
    if out.is_column_major:
        source, out = source.transposed(), out.transposed()
    geometry, constants = sweep_over(out, [source], lanes_for(source.dtype, out.dtype))
    words = extent_words(out.shape) + matrix_words(out) + matrix_words(source)
    words += map(word, source.shape[-2:])
    constants |= {"Source": source.dtype, "Result": out.dtype}
    launch(builder, "copy", summary, geometry, words, constants, writes=[out])


def dense_copy(builder: Builder, view: View, summary: str, dtype: DType | None = None) -> View:
    """Return a C-contiguous copy of `view` in scratch."""
    duplicate = builder.dense_scratch(view.shape, view.dtype if dtype is None else dtype)
    copy(builder, view, duplicate, summary)
    return duplicate


def finish(builder: Builder, problem: Problem, product: View | None) -> None:
    """Apply the problem's whole epilogue to `product`, or to zeros if there is none."""
    if problem.out.is_column_major and not (problem.activation.gated or problem.is_scaled):
        problem = problem.mapped(View.transposed)
        product = product and product.transposed()
    source = problem.accumulator if product is None else product.dtype
    others = epilogue_views(problem) + ([] if product is None else [product])
    geometry, constants = sweep_over(problem.out, others, lanes_for(source, problem.out.dtype))
    constants |= epilogue_constants(problem) | {"Source": source, "EMPTY_SUM": product is None}
    launch(
        builder,
        "finish",
        describe_epilogue(problem),
        geometry,
        epilogue_words(problem) + matrix_words(product, problem.out),
        constants,
        writes=[problem.out],
        activation=problem.activation,
    )
