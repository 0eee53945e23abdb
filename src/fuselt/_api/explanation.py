"""`explain`: what a call would do, and why."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuselt import lt
from fuselt._api.functions import call_linear, call_matmul, linear, matmul
from fuselt._api.layer import Linear
from fuselt._backends.cublas.step import LibraryStep
from fuselt._plan.steps import Plan

_MOST_STEPS_SHOWN = 8


@dataclass(frozen=True)
class Explanation:
    """A call's plan. Printed, it gives the steps and the reasons for them.

    Attributes
    ----------
    backend : str
        What computes the product: "hopper", "cublaslt", "gemm", "skinny", "direct", "reference"
        or "host".
    fused : bool
        Whether the whole job is one call of that backend.
    compute_type : lt.ComputeType or None
        How products are formed and summed; None on the host.
    alignment : int or None
        The bytes, up to 16, to which all of the library's matrices are aligned; None without it.
    workspace_bytes : int
        The memory that the library is given.
    scratch_bytes : int
        The memory for copies and intermediate results.
    algorithm : lt.Algorithm or None
        cuBLASLt's, with its `id`, `split_k` and `reduction_scheme`.
    """

    backend: str
    fused: bool
    compute_type: lt.ComputeType | None = None
    alignment: int | None = None
    workspace_bytes: int = 0
    scratch_bytes: int = 0
    algorithm: lt.Algorithm | None = None
    _lines: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n  ".join(self._lines)


def _explanation(plan: Plan | None) -> Explanation:
    if plan is None:
        return Explanation("host", False, _lines=("host: NumPy, since every operand is its array",))
    count = len(plan.steps)
    memory = f"{plan.workspace_bytes:,} bytes of workspace, {plan.scratch_bytes:,} of scratch"
    lines = [f"{plan.backend}: {count} {'launch' if count == 1 else 'launches'}, {memory}"]
    lines += [f"{i}. {step}" for i, step in enumerate(plan.steps[:_MOST_STEPS_SHOWN], 1)]
    if count > _MOST_STEPS_SHOWN:
        lines.append(f"... and {count - _MOST_STEPS_SHOWN} more")
    lines += [f"- {reason}" for reason in plan.reasons]
    first = next((step for step in plan.steps if isinstance(step, LibraryStep)), None)
    return Explanation(
        plan.backend,
        count <= 1,
        plan.products[0].compute_type if plan.products else lt.ComputeType.COMPUTE_32F,
        None if first is None else first.alignment,
        plan.workspace_bytes,
        plan.scratch_bytes,
        None if first is None else first.algorithm,
        tuple(lines),
    )


def explain(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Plan ``call(*args, **kwargs)`` under the current options, without making the call.

    Parameters
    ----------
    call : `linear`, `matmul` or a `Linear`
    """
    if not (call is linear or call is matmul or isinstance(call, Linear)):
        raise TypeError(f"call is {call!r}; pass fuselt.linear, fuselt.matmul or a fuselt.Linear")
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.apply_defaults()
    if isinstance(call, Linear):
        return _explanation(call._plan(**bound.arguments))
    if call is matmul:
        return _explanation(call_matmul(**bound.arguments, explains=True))
    plan = call_linear(**bound.arguments, is_prepared=False, b_parts=None, explains=True)
    return _explanation(plan)
