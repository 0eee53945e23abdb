"""The sizes that one launch cannot take, and the axis along which to cut such a problem."""

from fuselt._backends.hopper.operands import forms_of
from fuselt._dtypes import COMPLEX64, FLOAT32
from fuselt._jit.arguments import TMA_BATCH_AXES
from fuselt._options import Options
from fuselt._plan.builder import SCRATCH_FLOOR
from fuselt._plan.precision import may_split
from fuselt._problem.problem import Axis, Problem
from fuselt._problem.sizes import round_up, upper
from fuselt._rewrites.pieces import largest_batch_axis

_MOST_INDICES = 1 << 29  # of rows, columns, K and tiles, which the kernel counts in 32 bits
_MOST_COPIED_K = 1 << 20  # so that a copy of the fewest rows fits in scratch
_MOST_WEIGHT_SCRATCH = SCRATCH_FLOOR // 2


def _copies_too_much_of_b(options: Options, problem: Problem) -> bool:
    _, n, k = problem.max_mnk
    copies = 2 if problem.dtype == COMPLEX64 else forms_of(options, problem)[1].is_copied
    padded = round_up(n, 64 if n > 64 else 1) * round_up(k, 64)
    return copies * padded * problem.dtype.itemsize > _MOST_WEIGHT_SCRATCH


def _may_cut_weight(problem: Problem) -> bool:
    """Return True if cutting N or K is possible and worth it, as it is against FMA kernels."""
    needs_whole_rows = problem.activation.gated or problem.epilogue.reduction
    has_bits = "saved_signs" in problem.epilogue
    return problem.dtype in (FLOAT32, COMPLEX64) and not (needs_whole_rows or has_bits)


def reason_to_decline(options: Options, problem: Problem) -> str | None:
    """Return why no cut would bring `problem` within the limits, or None."""
    (_, n, k), may_cut = problem.max_mnk, _may_cut_weight(problem)
    most_k = _MOST_INDICES if may_cut and may_split(options) else _MOST_COPIED_K
    if n > _MOST_INDICES or k > most_k:
        return f"takes no N over 2**29, and here no K over 2**{most_k.bit_length() - 1}"
    if not may_cut and _copies_too_much_of_b(options, problem):
        return "would need too much scratch for a copy of the weight"
    return None


def axis_of_rows(problem: Problem) -> Axis:
    """Return a batch axis or M, either of which can always be cut."""
    return largest_batch_axis(problem) if problem.batch_shape else "m"


def axis_past_limits(options: Options, problem: Problem) -> Axis | None:
    """Return the axis to cut in half, or None if one launch can take the problem."""
    batch, (m, n, k) = [upper(size) for size in problem.batch_shape], problem.max_mnk
    if len(batch) > TMA_BATCH_AXES:
        return batch.index(min(batch)) - len(batch) - 2
    if max(m, upper(problem.batches) * (m // 64 + 2) * (n // 32 + 1)) > _MOST_INDICES:
        return axis_of_rows(problem)
    if _copies_too_much_of_b(options, problem):
        return "k" if k > max(m, n) and may_split(options) else "n"
    return "k" if k > _MOST_COPIED_K and forms_of(options, problem)[0].is_copied else None
