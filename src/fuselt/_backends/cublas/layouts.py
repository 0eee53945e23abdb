"""Passing views to cuBLAS: in place if their strides allow it, and otherwise as copies."""

import math
from typing import NamedTuple

from fuselt._backends.cublas.defects import INT32_LIMIT, SHARED_BATCH, WIDE_STRIDE
from fuselt._backends.cublas.gemm import Layout
from fuselt._dtypes import DType
from fuselt._passes.copy import aligned_copy, copy
from fuselt._plan.builder import Builder
from fuselt._problem.sizes import Size, in_elements, round_up, upper
from fuselt._problem.views import VECTOR_BYTES, View, merged_stride

# The cuBLAS defect `shared-batch` (see defects.py) can affect input matrices smaller than this.
# NVIDIA puts the limit at a few hundred KB.
_SMALL_INPUT_BYTES = 1 << 20


class MatrixForm(NamedTuple):
    """The size, storage order and alignment in which cuBLAS is to receive one matrix."""

    rows: Size
    columns: Size
    is_column_major: bool
    is_aligned: bool  # every row, or column, must start on a 16-byte boundary


def layout_of(view: View, is_column_major: bool) -> Layout | None:
    """Describe `view` as a column-major cuBLAS matrix, or return None if its strides forbid that.

    Unless `is_column_major`, the view is row-major, and the layout describes its transpose.
    """
    if is_column_major:
        view = view.transposed()
    itemsize, (count, length) = view.dtype.itemsize, view.shape[-2:]
    row_bytes = upper(length) * itemsize
    pitch = round_up(row_bytes, VECTOR_BYTES) if count == 1 else view.strides[-2]
    batch_stride = merged_stride(view.shape[:-2], view.strides[:-2])
    if batch_stride is None or upper(batch_stride) < 0 or not view.has_contiguous_rows:
        return None
    if not row_bytes <= upper(pitch) < INT32_LIMIT:
        return None
    ld, batch_stride = in_elements(pitch, itemsize), in_elements(batch_stride, itemsize)
    return Layout(view.dtype, length, count, ld, batch_stride, view.alignment())


def without_copy(view: View, dtype: DType, form: MatrixForm) -> View | None:
    """Return `view` resized to `form`, or None if matching `dtype` and `form` needs a copy."""
    grown = view.resized(form.rows, form.columns)
    layout = grown and layout_of(grown, form.is_column_major)
    if layout is None or layout.dtype != dtype:
        return None
    return None if form.is_aligned and layout.alignment < VECTOR_BYTES else grown


def overlaps_in_batches(builder: Builder, view: View) -> bool:
    """Return True if an input would hit the defect `shared-batch`, and note that in the plan.

    cuBLAS then reads out of bounds because the batch's matrices overlap in memory, so each matrix
    needs its own copy.
    """
    if not SHARED_BATCH.affects(builder.target):
        return False
    *batch, rows, columns = view.max_shape
    span = sum(view.max_spans[-2:]) + view.dtype.itemsize
    batch_strides = zip(batch, view.max_strides, strict=False)
    overlaps = any(size > 1 and abs(stride) < span for size, stride in batch_strides)
    if overlaps and math.prod((rows, columns, view.dtype.itemsize)) < _SMALL_INPUT_BYTES:
        SHARED_BATCH.record(builder)
        return True
    return False


def library_matrix(builder: Builder, name: str, view: View, dtype: DType, form: MatrixForm) -> View:
    """Return an input with the given `dtype` and `form`: in place, or as a zero-padded copy."""
    needs_own_batches = overlaps_in_batches(builder, view)
    if (usable := without_copy(view, dtype, form)) and not needs_own_batches:
        return usable
    if max(view.max_strides[-2:]) >= INT32_LIMIT:
        WIDE_STRIDE.record(builder)
    return aligned_copy(
        builder,
        name,
        view,
        dtype,
        (form.rows, form.columns),
        column_major=form.is_column_major,
        may_share=not needs_own_batches,
    )


def library_vector(builder: Builder, name: str, view: View, dtype: DType, length: Size) -> View:
    """Return the first row of `view` as a contiguous, aligned vector of `length` elements."""
    row = view.with_axes((1, view.shape[-1]), (0, view.strides[-1]))
    grown = row.resized(1, length)
    is_usable = row.dtype == dtype and row.alignment() == VECTOR_BYTES
    if grown and grown.has_contiguous_rows and is_usable:
        return grown
    duplicate = builder.dense_scratch((1, upper(length)), dtype)._replace(shape=(1, length))
    copy(builder, row, duplicate, f"{name}, as {length} aligned {dtype}")
    return duplicate
