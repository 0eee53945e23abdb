"""The keys of the tuning file, and the stand-in problem that is timed for each key.

One tuned choice serves a *bucket*, which is a range of neighbouring sizes (see _problem/sizes.py).
The tuner therefore times a *stand-in*: the problem at the largest sizes in its buckets, with
compact arrays that keep only the dtype, storage order, alignment and broadcasting of the real ones.
"""

from collections.abc import Iterable
from typing import NamedTuple

from fuselt._options import Options
from fuselt._plan.builder import AnyProblem
from fuselt._plan.target import Target
from fuselt._problem.problem import Problem, axis_of
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import ROWS, Dynamic, Size, bucket_top, round_up, upper, variables_in
from fuselt._problem.views import VECTOR_BYTES, View, alignment_of, dense_strides

_RELEVANT_OPTIONS = (
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_split_k",
    "fp32_precision",
    "fp8_fast_accumulation",
    "sm_carveout",
    "workspace_bytes",
    "backend",
)


class StandIn(NamedTuple):
    """A stand-in problem, in which each array has its own buffer, and its tuning key."""

    problem: AnyProblem
    key: str


def section_of(target: Target, options: Options) -> str:
    """Return the name of the tuning file's section for this GPU, cuBLAS version and options."""
    gpu = "{} sm_{}{}".format(target.name, *target.capability)
    version = ".".join(map(str, target.cublas_version))
    relevant = " ".join(f"{name}={getattr(options, name)}" for name in _RELEVANT_OPTIONS)
    # This option is named only when it is on, so that the sections of earlier releases still match.
    if options.allow_cublas_emulation:
        relevant += " allow_cublas_emulation=True"
    return f"{gpu} x{target.sm_count} | cuBLAS {version} | {relevant}"


def _quantized_stand_in(problem: QuantizedProblem) -> StandIn:
    def shape_of(name: str, view: View) -> tuple[int, ...]:
        is_of_weight = name.partition("_")[0] == "b"
        if is_of_weight or not has_one_row_per_scale:
            return view.max_shape
        *batch, rows, columns = view.max_shape
        return (*batch, bucket_top(rows), columns)

    block = problem.multiplied_x and problem.multiplied_x.block
    has_one_row_per_scale = not block or block[0] == 1
    compacted = {name: _compact(view, name, shape_of(name, view)) for name, view in problem.views()}
    views = {name: view for name, (view, _) in compacted.items()}
    labels = " ".join(f"{name}={label}" for name, (_, label) in compacted.items())
    stand_in = problem.with_views(**views)
    m, n, k = stand_in.max_mnk
    schemes = (problem.multiplied_x, problem.weight.scheme)
    blocks = "/".join(f"{each.format}{each.block or ''}" if each else "-" for each in schemes)
    key = f"{m}x{k}x{n} {problem.epilogue.activation.key} {blocks} {labels}"
    return StandIn(stand_in, key)


def stand_in_for(problem: AnyProblem) -> StandIn:
    """Return the stand-in that is shared by all the sizes in the problem's buckets.

    In the key, a dynamic size is written as `~` and the largest size in its bucket. The row count
    is always bucketed, so it has no `~`.
    """
    if isinstance(problem, QuantizedProblem):
        return _quantized_stand_in(problem)
    m, n, k = problem.max_mnk
    m, k = (m, bucket_top(k)) if problem.k_varies else (bucket_top(m), k)
    views, labels = {}, []
    for name, view in problem.views():
        *batch, rows, columns = view.max_shape
        rows = m if axis_of(name, -2) == "m" else rows
        columns = k if name in ("a", "b") else columns
        views[name], label = _compact(view, name, (*batch, rows, columns))
        labels.append(f"{name}={label}")
    tops = (*map(upper, problem.batch_shape), m, k, n)
    marks = ("~" * _is_marked(size) for size in _sizes(problem))
    sizes = "x".join(f"{mark}{top}" for mark, top in zip(marks, tops, strict=True))
    key = f"{sizes} {problem.activation.key} {' '.join(labels)}"
    key += f" {problem.epilogue.reduction}" if problem.epilogue.reduction else ""
    key += f" {problem.t}" if problem.t > 1 else ""
    return StandIn(problem.with_views(**views), key)


def _sizes(problem: Problem) -> tuple[Size, ...]:
    return (*problem.batch_shape, problem.m, problem.k, problem.n)


def _is_marked(size: Size) -> bool:
    return isinstance(size, Dynamic) and size.names != (ROWS,)


def variables_tuned_exactly(problem: AnyProblem, key: str, known: Iterable[str]) -> set[str]:
    """Return the size variables that must be constants for a stored choice to be found.

    `key` has ranges of sizes, but a key in `known` may be for exact sizes within those ranges. The
    problem can match such a key only if it is planned again with those sizes as constants.
    """
    if isinstance(problem, QuantizedProblem):  # only its row count is dynamic
        return set()
    own, rest = key.split(" ", 1)

    def may_be(size: Size, top: str, exact: str) -> bool:
        if not (isinstance(size, Dynamic) and _is_marked(size) and exact.isdecimal()):
            return exact == top
        return size.upper >> len(size.names) < int(exact) <= int(top[1:])

    for other in known if "~" in own else ():
        sizes, tops = other.removesuffix(f" {rest}").split("x"), own.split("x")
        if len(sizes) == len(tops) and all(map(may_be, _sizes(problem), tops, sizes)):
            triples = zip(_sizes(problem), tops, sizes, strict=True)
            if names := variables_in(size for size, top, exact in triples if exact != top) - {ROWS}:
                return names
    return set()


def _compact(view: View, buffer: str, shape: tuple[int, ...]) -> tuple[View, str]:
    """Return a compact view of `shape` that stands in for `view`, and its text in the key.

    The new view has the same storage order, alignment and broadcast axes as `view`.
    """
    if view.ndim == 1:
        row, label = _compact(view.at_least_2d(), buffer, (1, *shape))
        return row.with_axes(shape, row.strides[1:]), label
    by_columns = view.prefers_column_major
    if by_columns:
        view, shape = view.transposed(), (*shape[:-2], shape[-1], shape[-2])
    itemsize, is_padded = view.dtype.itemsize, any(view.padding)
    alignment = alignment_of(view.alignment(), 0 if is_padded else view.max_shape[-1] * itemsize)
    stored = [1 if stride == 0 else size for size, stride in zip(shape, view.strides, strict=True)]
    stored[-2:] = (size + spare for size, spare in zip(stored[-2:], view.padding, strict=True))
    misalignment = alignment % VECTOR_BYTES // itemsize
    is_dense_column = stored[-1] == 1 and alignment == itemsize  # such as a scale for each row
    if not is_dense_column:
        stored[-1] = round_up(stored[-1], VECTOR_BYTES // itemsize) + misalignment
    dense = dense_strides(stored, itemsize)
    strides = tuple(new if old else 0 for old, new in zip(view.strides, dense, strict=True))
    start = VECTOR_BYTES if is_dense_column and any(strides) else alignment
    result = View(buffer, view.dtype, shape, strides, start, padding=view.padding)
    repeats = "".join("." if stride == 0 else "*" for stride in strides)
    label = f"{view.dtype},{'F' if by_columns else 'C'}{repeats},{alignment}{'+' * is_padded}"
    return result.transposed() if by_columns else result, label
