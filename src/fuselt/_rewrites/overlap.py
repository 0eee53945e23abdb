"""Copying the operands that kernels cannot use in place, due to overlap or misalignment."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from fuselt._passes.copy import copy
from fuselt._plan.builder import Builder
from fuselt._problem.views import View


def _has_misaligned_elements(view: View) -> bool:
    """Return True if an element is not aligned to its own size, so that no kernel can load it."""
    return not view.is_empty and view.alignment(slice(None)) < view.dtype.itemsize


def _duplicate(builder: Builder, view: View, summary: str) -> View:
    source = view.without_repeats()
    duplicate = builder.dense_scratch(source.shape, view.dtype)
    if _has_misaligned_elements(view):
        copy(builder, source.as_bytes(), duplicate.as_bytes(), summary)
    else:
        copy(builder, source, duplicate, summary)
    return duplicate.broadcast(view.shape)


@contextmanager
def with_safe_operands(
    builder: Builder,
    views: Mapping[str, View],
    written: Collection[str],
    overlapping: Collection[str],
    in_place: Mapping[str, str],
) -> Iterator[dict[str, View]]:
    """Yield views in which every element is aligned and no input overlaps an output unsafely.

    `overlapping` names the inputs that share memory with an output, which are copied to scratch.
    The exceptions are in `in_place`, which maps an input to an output with the same address and
    layout. Such an input is given that output's view. A misaligned output is computed in scratch,
    and is copied back after the `with` block.
    """
    safe = dict(views)
    for name, view in views.items():
        if name in in_place:
            continue
        if _has_misaligned_elements(view):
            safe[name] = _duplicate(builder, view, f"{name}, whose elements are not aligned")
        elif name in overlapping:
            safe[name] = _duplicate(builder, view, f"{name}, which the result would overwrite")
    yield safe | {name: safe[output] for name, output in in_place.items()}
    for name in written:
        if name in views and safe[name] is not views[name]:
            copy(builder, safe[name].as_bytes(), views[name].as_bytes(), f"{name}, back in place")
