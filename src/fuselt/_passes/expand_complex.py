"""Expanding each element of a complex matrix into the real 2x2 block that multiplies like it."""

from pathlib import Path

from fuselt._dtypes import COMPLEX64
from fuselt._jit.arguments import Extent, Matrix
from fuselt._plan.builder import Builder
from fuselt._plan.kernels import add_kernel, elementwise_launch, vector_width
from fuselt._plan.work import elementwise_work
from fuselt._problem.sizes import times
from fuselt._problem.views import View


def expanded(builder: Builder, view: View) -> View:
    """Return the float32 matrix of 2N x 2K for a complex one of N x K, in the same order."""
    source = view if any(view.strides[:-2]) else view.without_repeats(keep=2)
    is_k_major = not source.prefers_column_major
    source = source if is_k_major else source.transposed()
    *batch, rows, columns = source.shape
    out = builder.scratch((*batch, times(rows, 2), columns), COMPLEX64)
    *batch_strides, pitch, step = out.strides
    even = out.with_axes(source.shape, (*batch_strides, times(pitch, 2), step))
    views = {"source": source, "even_rows": even, "odd_rows": even.moved(pitch)}
    width = vector_width(source.dtype, COMPLEX64)
    shape, constants = elementwise_launch(even, views.values(), width, aligns_stores=False)
    add_kernel(
        builder,
        Path(__file__).with_suffix(".cu"),
        shape,
        constants=constants
        | {"Source": source.dtype, "Result": COMPLEX64, "IS_K_MAJOR": is_k_major},
        arguments={
            "extent": Extent.of(source.shape),
            **{name: Matrix.of(each) for name, each in views.items()},
        },
        writes=[out],
        work=lambda: elementwise_work(builder.target, "copy", views.values()),
        summary="the weight, as a real matrix",
    )
    real = out.as_real() if is_k_major else out.as_real().transposed()
    return real.broadcast((*view.shape[:-2], *real.shape[-2:]))
