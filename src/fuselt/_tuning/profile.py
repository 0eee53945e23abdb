"""What a tuned choice is a choice for: a problem, less all that should not change the choice."""

from typing import Any, NamedTuple

from fuselt._options import Options
from fuselt._planning.layouts import runs_down_columns
from fuselt._planning.problem import Problem
from fuselt._planning.sizes import bucket_top, round_up
from fuselt._planning.views import VECTOR_BYTES, View, alignment_of, dense_strides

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


class Profile(NamedTuple):
    """A stand-in for a problem, in buffers of its own, and its name in the tuning file."""

    problem: Problem
    key: str


def options_key(options: Options) -> str:
    """Name the options that can change which plan is fastest."""
    return " ".join(f"{name}={getattr(options, name)}" for name in _RELEVANT_OPTIONS)


def _stand_in(view: View, slot: int, shape: tuple[int, ...]) -> tuple[View, str]:
    """Return a compact view of `shape` that has the order, alignment and repeats of `view`."""
    by_columns = runs_down_columns(view)
    if by_columns:
        view, shape = view.transposed(), (*shape[:-2], shape[-1], shape[-2])
    itemsize = view.dtype.itemsize
    alignment = alignment_of(view.alignment(), 0 if any(view.margin) else view.shape[-1] * itemsize)
    stored = [1 if stride == 0 else size for size, stride in zip(shape, view.strides, strict=True)]
    stored[-2:] = (size + spare for size, spare in zip(stored[-2:], view.margin, strict=True))
    stored[-1] = (
        round_up(stored[-1], VECTOR_BYTES // itemsize) + alignment % VECTOR_BYTES // itemsize
    )
    dense = dense_strides(stored, itemsize)
    strides = tuple(new if old else 0 for old, new in zip(view.strides, dense, strict=True))
    result = View(slot, view.dtype, shape, strides, alignment, margin=view.margin)
    repeats = "".join("." if stride == 0 else "*" for stride in strides)
    label = (
        f"{view.dtype},{'F' if by_columns else 'C'}{repeats},{alignment}{'+' * any(view.margin)}"
    )
    return result.transposed() if by_columns else result, label


def profile_of(problem: Problem) -> Profile:
    """Return the one profile of every row count in the problem's bucket."""
    rows, depth = int(problem.rows), int(problem.depth)
    rows, depth = (rows, bucket_top(depth)) if problem.depth_varies else (bucket_top(rows), depth)
    views: dict[str, Any] = {}
    labels = []
    for slot, (name, view) in enumerate(problem.views()):
        if name == "a":
            matrix = (rows, depth)
        elif name == "b":
            matrix = (problem.columns, depth)
        else:
            matrix = (view.shape[-2] if name == "b_parts" else rows, view.shape[-1])
        views[name], label = _stand_in(view, slot, (*view.shape[:-2], *matrix))
        labels.append(f"{name}={label}")
    sizes = "x".join(map(str, (*problem.batch_shape, rows, depth, problem.columns)))
    key = f"{sizes} {problem.activation.name} {' '.join(labels)}"
    return Profile(problem._replace(**views), key)
