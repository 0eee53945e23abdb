"""Choosing cuBLASLt's algorithm. Heuristic and tuned algorithms pass the same checks.

A query is a `Gemm` that is passed to cuBLASLt's heuristic. A bucket is the range of row counts that
share one plan, and `row_axis` is the cuBLAS axis along which those rows run.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fuselt import lt
from fuselt._backends.cublas.defects import Defect, spoiling
from fuselt._backends.cublas.gemm import (
    OPTIONAL_WORKSPACE,
    TOO_LITTLE_TO_SPLIT,
    Gemm,
    GemmAxis,
    Layout,
    uses_split_k,
)
from fuselt._backends.cublas.runtime.library import Library
from fuselt._backends.cublas.trials import experiments_for, trial_gemm
from fuselt._dtypes import HALVES
from fuselt._errors import CublasError
from fuselt._plan.builder import BackendError, Builder
from fuselt._plan.precision import INVARIANT_ROWS
from fuselt._problem.sizes import bucket_top, round_up, upper
from fuselt._problem.views import VECTOR_BYTES, alignment_of

_FEW_ANSWERS, _MANY_ANSWERS = 8, 32  # how many algorithms to ask the heuristic for
_LEAST_RAGGED_ROWS, _LEAST_RAGGED_FLOPS = 256, 3e9  # see `_ragged_query`
_UNSPLIT_ROWS, _UNSPLIT_COLUMNS_PER_SM = 128, 24  # see `_better_on_hopper`
_BUSY_WAVES = 0.6  # the fewest waves at which an algorithm without split-K keeps the GPU busy
_SHORT_K = 1024  # up to this K, the epilogue takes a large part of a tile's time
_TILE_128X128 = 20  # CUBLASLT_MATMUL_TILE_128x128
_ALIGNMENT_BELOW_TMA = 8
_UTILISATION_GIVEN_UP = 0.04  # the utilisation that the 128x128 tile may lose and still be chosen
# Split-K costs a launch, plus some time per split. It saves at most `_MOST_US_PER_K` for each
# element of K that it takes off a block.
_SPLIT_K_US, _US_PER_SPLIT, _MOST_US_PER_K = 3.0, 0.12, 0.018


class NoAlgorithmError(BackendError):
    """cuBLASLt has no usable algorithm for a GEMM."""

    def __init__(self, gemm: Gemm) -> None:
        super().__init__("cublaslt")
        self._gemm = gemm

    def as_public(self, sizes: Mapping[str, int]) -> Exception:
        gemm, status = self._gemm.at(sizes), lt.Status.NOT_SUPPORTED
        message = f"cuBLASLt offers no algorithm (CUBLAS_STATUS_{status.name}) for {gemm}"
        return CublasError(message, status)


class DefectiveTypeError(NoAlgorithmError):
    """Every algorithm for the matrices' type has a known defect, so another type must be used."""

    def __init__(self, gemm: Gemm, defects: Sequence[Defect]) -> None:
        super().__init__(gemm)
        self.defects = defects


class UnfaithfulError(Exception):
    """The best algorithm may lose NaN or round early in this epilogue, so less must be fused."""


class UntriedError(UnfaithfulError):
    """The epilogue's trial could not run this time."""


def choose_algorithm(
    builder: Builder, gemm: Gemm, row_axis: GemmAxis, tuned: str | None
) -> lt.Algorithm:
    """Return the best algorithm for `gemm` that is free of defects, preferring `tuned`."""
    if builder.options.batch_invariant and row_axis == "n":
        return _invariant_algorithm(builder, gemm)
    algorithm = _first_unspoilt(builder, gemm, _best_first(builder, gemm, row_axis, tuned))
    _require_faithful(builder, gemm, algorithm)
    return algorithm


def algorithm_for_exact_sizes(builder: Builder, gemm: Gemm, workspace: int) -> lt.Algorithm:
    """Return the best algorithm for a `gemm` of static sizes, within that many workspace bytes."""
    limit, offered = max(workspace, OPTIONAL_WORKSPACE), _likeliest(builder, gemm, gemm)
    algorithm = _first_unspoilt(builder, gemm, (a for a in offered if a.workspace_bytes <= limit))
    _require_faithful(builder, gemm, algorithm)
    return algorithm


def tuning_queries(gemm: Gemm, row_axis: GemmAxis) -> list[tuple[Gemm, int]]:
    """Return the queries whose algorithms tuning may choose from, each with its result count."""
    bucket = _bucket_query(gemm, row_axis)
    return [
        (bucket, _MANY_ANSWERS),
        (_ragged_query(bucket, row_axis), _FEW_ANSWERS),
        (_unsplit_query(bucket), _FEW_ANSWERS),
    ]


def _library(builder: Builder) -> Library:
    return builder.context.gpu.state(Library)


def _best_first(
    builder: Builder, gemm: Gemm, row_axis: GemmAxis, tuned: str | None
) -> Iterator[lt.Algorithm]:
    library, bucket = _library(builder), _bucket_query(gemm, row_axis)
    if tuned:
        # Only the heuristic knows which algorithms suit an alignment, so use the tuned algorithm
        # only if the heuristic offers it.
        queries = tuning_queries(gemm, row_axis)
        offered = (each for query in queries for each in library.heuristics(*query))
        yield from (algorithm for algorithm in offered if algorithm.to_bytes().hex() == tuned)
    yield from _likeliest(builder, bucket, _ragged_query(bucket, row_axis))
    for query in (gemm, _query_without_tma(bucket)):
        yield from library.heuristics(query, _FEW_ANSWERS)


def _likeliest(builder: Builder, gemm: Gemm, query: Gemm) -> Iterator[lt.Algorithm]:
    """Yield the heuristic's answers to `query`, in the order of their likely speed on `gemm`."""
    library = _library(builder)
    if gemm.reduction_mask and (offered := library.heuristics(query, _FEW_ANSWERS)):
        if _splits_in_vain(gemm, offered[0]):
            yield from library.heuristics(_unsplit_query(gemm), _FEW_ANSWERS)
        else:
            yield from _better_on_hopper(builder, gemm, offered[0])
        yield from offered
    yield from library.heuristics(_unsplit_query(gemm), _FEW_ANSWERS)


def _invariant_algorithm(builder: Builder, gemm: Gemm) -> lt.Algorithm:
    """Return the one algorithm that serves every row count and batch count."""
    single = {name: getattr(gemm, name)._replace(batch_stride=0) for name in "abcd"}
    nominal = _resized(gemm._replace(batches=1, **single), "n", INVARIANT_ROWS)
    queries = (_unsplit_query(query) for query in (nominal, _query_without_tma(nominal)))
    library = _library(builder)
    offered = (each for query in queries for each in library.heuristics(query, _FEW_ANSWERS))
    algorithm = _first_unspoilt(builder, nominal, offered)
    _require_faithful(builder, nominal, algorithm)
    algorithm = _first_unspoilt(builder, gemm, [algorithm])
    try:
        _require_faithful(builder, gemm, algorithm)
    except UnfaithfulError:  # fusing less at this row count alone would change the bits
        raise NoAlgorithmError(gemm) from None
    return algorithm


def _first_unspoilt(builder: Builder, gemm: Gemm, offered: Iterable[lt.Algorithm]) -> lt.Algorithm:
    """Return the first algorithm that can run `gemm` and is free of defects."""
    lasting: list[Defect] = []  # the defects that only another cuBLAS version would remove
    for candidate in offered:
        algorithm = _library(builder).check(gemm, candidate)
        limit = max(gemm.workspace_limit, OPTIONAL_WORKSPACE)
        if algorithm is None or algorithm.workspace_bytes > limit:
            continue
        defects = spoiling(builder.target, gemm, algorithm)
        if not defects:
            return algorithm
        for defect in defects:
            defect.record(builder)
        lasting += (defect for defect in defects if defect.needs_upgrade)
    raise DefectiveTypeError(gemm, lasting) if lasting else NoAlgorithmError(gemm)


def _require_faithful(builder: Builder, gemm: Gemm, algorithm: lt.Algorithm) -> None:
    """Raise unless a test run on this GPU shows that the epilogue keeps NaN and rounds once."""
    if not experiments_for(gemm, algorithm):
        return
    try:
        verdict = _library(builder).verdict(trial_gemm(gemm), algorithm)
    except MemoryError as error:
        builder.fall_back_once("there is no memory to test cuBLASLt's epilogue", error)
        verdict = None
    if verdict is None:
        raise UntriedError("fuses less, since cuBLASLt's epilogue could not be tested")
    if verdict:
        raise UnfaithfulError(verdict[0])


def _resized(gemm: Gemm, axis: GemmAxis, size: int) -> Gemm:
    """Return `gemm` with `axis` set to `size`, static sizes, and dense, equally aligned layouts."""

    def dense(layout: Layout, axes: str) -> Layout:
        itemsize = layout.dtype.itemsize
        rows = size if axes[0] == axis else upper(layout.rows)
        columns = size if axes[1] == axis else upper(layout.columns)
        ld = round_up(rows, VECTOR_BYTES // itemsize)
        alignment = alignment_of(layout.alignment, upper(layout.rows) * itemsize)
        batch_stride = layout.batch_stride and ld * columns
        return Layout(layout.dtype, rows, columns, ld, batch_stride, alignment)

    return gemm._replace(
        a=dense(gemm.a, "km" if gemm.transa else "mk"),
        b=dense(gemm.b, "nk" if gemm.transb else "kn"),
        c=dense(gemm.c, "mn"),
        d=dense(gemm.d, "mn"),
        batches=upper(gemm.batches),
    )


def _bucket_query(gemm: Gemm, row_axis: GemmAxis) -> Gemm:
    """Return the query that stands for the whole bucket of `gemm`, at its largest row count."""
    return _resized(gemm, row_axis, bucket_top(upper(getattr(gemm, row_axis))))


def _ragged_query(bucket: Gemm, row_axis: GemmAxis) -> Gemm:
    """Return the query for one row fewer, whose best algorithm suits the rest of the bucket.

    At a round row count, the heuristic omits the tile shapes that fit the counts just below it. A
    small GEMM keeps the round count: there are many such kernels, and loading them would cost more
    host time than they save.
    """
    m, n, k = upper(bucket.m), upper(bucket.n), upper(bucket.k)
    is_plain = row_axis == "n" and not bucket.transb and bucket.a.dtype in HALVES
    is_large = n >= _LEAST_RAGGED_ROWS and 2 * m * n * k >= _LEAST_RAGGED_FLOPS
    return _resized(bucket, "n", n - 1) if is_plain and is_large else bucket


def _unsplit_query(gemm: Gemm) -> Gemm:
    """Return the query for algorithms without split-K.

    The workspace is limited too. Given only a reduction mask of 0, the heuristic often returns a
    kernel that is several times slower.
    """
    limit = min(gemm.workspace_limit, TOO_LITTLE_TO_SPLIT)
    return gemm._replace(reduction_mask=lt.ReductionScheme.NONE, workspace_limit=limit)


def _query_without_tma(gemm: Gemm) -> Gemm:
    """Return a query whose answers leave out algorithm 66, which has most of the known defects.

    For aligned matrices the heuristic may offer nothing else. TMA needs 16-byte alignment, so a
    query that promises less gets the older tensor-core kernels.
    """
    layouts = {name: getattr(gemm, name) for name in "abcd"}
    return gemm._replace(
        **{
            name: layout._replace(alignment=min(layout.alignment, _ALIGNMENT_BELOW_TMA))
            for name, layout in layouts.items()
        }
    )


def _splits_in_vain(gemm: Gemm, algorithm: lt.Algorithm) -> bool:
    """Return True if an algorithm's split-K would cost more time than it saves.

    The heuristic's first choice can have a hundred splits for a K of about a hundred.
    """
    splits, k = algorithm.split_k, upper(gemm.k)
    return splits > 1 and _MOST_US_PER_K * (k - k / splits) < _SPLIT_K_US + _US_PER_SPLIT * splits


def _utilisation(algorithm: lt.Algorithm) -> float:
    """Return the share of the GPU that is busy, given that the last wave may not be full."""
    return algorithm.waves / max(1, math.ceil(algorithm.waves))


def _better_on_hopper(builder: Builder, gemm: Gemm, first: lt.Algorithm) -> Iterator[lt.Algorithm]:
    """Yield algorithms that beat the heuristic's `first` on Hopper, in two cases it misjudges."""
    if builder.target.capability != (9, 0) or gemm.d.dtype not in HALVES:
        return
    short_k = _SHORT_K * (2 if gemm.epilogue & lt.Epilogue.GELU else 1)
    is_epilogue_bound = gemm.a.dtype in HALVES and upper(gemm.k) <= short_k
    if uses_split_k(first):
        # With few rows, narrow tiles stream the weight as fast, and save the reduction's launch.
        columns_per_sm = upper(gemm.m) * upper(gemm.batches) / builder.target.sm_count
        if columns_per_sm >= _UNSPLIT_COLUMNS_PER_SM and upper(gemm.n) <= _UNSPLIT_ROWS:
            others = _library(builder).heuristics(_unsplit_query(gemm), _FEW_ANSWERS)
            yield from (a for a in others[:1] if a.id == first.id and a.waves >= _BUSY_WAVES)
    elif gemm.transa and not gemm.transb and first.waves > 2 and is_epilogue_bound:
        # The 128x128 kernel runs one tile's epilogue while it multiplies the next.
        others = _library(builder).heuristics(gemm, _MANY_ANSWERS)
        for other in others:
            is_as_busy = _utilisation(other) >= _utilisation(others[0]) - _UTILISATION_GIVEN_UP
            if (other.id, other.tile_id) == (first.id, _TILE_128X128) and is_as_busy:
                yield other
