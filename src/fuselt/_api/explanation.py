"""`explain`: what a call would do, and why."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fuselt import lt
from fuselt._api import network_training, training
from fuselt._api.functions import (
    call_linear,
    call_matmul,
    call_matmul_chain,
    call_matmul_reduce,
    call_matmul_topk,
    linear,
    matmul,
    matmul_chain,
    matmul_reduce,
    matmul_topk,
)
from fuselt._api.layer import Linear
from fuselt._api.networks import call_mlp, mlp
from fuselt._api.quantized import plan_quantize, quantize
from fuselt._backends.cublas.step import LibraryStep
from fuselt._plan.steps import Plan


@dataclass(frozen=True)
class Explanation:
    """How a call would run. Printing it lists the kernel launches and why they were chosen.

    Attributes
    ----------
    backend : str
        The backend that computes the GEMM: "hopper", "cublaslt", "gemm", "skinny", "direct",
        "network", "reference" or "host". It is "pytorch" where `fuselt.torch` runs PyTorch's own
        operations in place of fuselt's kernels.
    fused : bool
        Whether the whole call takes at most one kernel launch, or one cuBLASLt or cuBLAS call.
    compute_type : lt.ComputeType or None
        The precision in which the GEMM multiplies and accumulates; None on the host or in PyTorch.
    alignment : int or None
        The common alignment in bytes, up to 16, of the matrices passed to cuBLASLt or cuBLAS; None
        if neither is called.
    workspace_bytes : int
        The size of the workspace given to cuBLASLt or cuBLAS.
    scratch_bytes : int
        The size of the temporary memory for copies and intermediate results.
    algorithm : lt.Algorithm or None
        The cuBLASLt algorithm, with its `id`, `split_k` and `reduction_scheme`.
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


def _explanation(plan: Plan | str | None) -> Explanation:
    """Describe a plan. In its place, fuselt.torch may give the reason why it runs plain PyTorch."""
    if isinstance(plan, str):
        return Explanation("pytorch", False, _lines=(f"pytorch: {plan}",))
    if plan is None:
        return Explanation("host", False, _lines=("host: no operand is on a GPU",))
    count = len(plan.steps)
    memory = f"{plan.workspace_bytes:,} bytes of workspace, {plan.scratch_bytes:,} of scratch"
    lines = [f"{plan.backend}: {count} {'launch' if count == 1 else 'launches'}, {memory}"]
    launches = Counter(map(str, plan.steps))  # in order of first appearance
    for number, (text, times) in enumerate(launches.items(), 1):
        lines.append(f"{number}. {text}" + f" ({times} times)" * (times > 1))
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


_PLANNERS: list[tuple[Callable[..., Any], Callable[..., Plan | None]]] = [
    (linear, partial(call_linear, is_prepared=False, b_parts=None, explains=True)),
    (matmul, partial(call_matmul, explains=True)),
    (matmul_reduce, partial(call_matmul_reduce, explains=True)),
    (matmul_topk, partial(call_matmul_topk, explains=True)),
    (matmul_chain, partial(call_matmul_chain, explains=True)),
    (mlp, partial(call_mlp, explains=True)),
    (training.linear_vjp, training.plan_forward),
    (network_training.mlp_vjp, network_training.plan_forward),
    (quantize, plan_quantize),
]


def _planner_of(call: Any) -> Callable[..., Plan | None] | None:
    """Return a function that takes the arguments of `call` by keyword and returns its plan.

    Return None if `explain` does not support `call`.
    """
    for function, planner in _PLANNERS:
        if function is call:
            return planner
    if inspect.ismethod(call) and call.__name__ in ("__call__", "forward", "dequantize"):
        return getattr(call.__self__, "_plan", None)
    return getattr(call, "_plan", None) if callable(call) and not isinstance(call, type) else None


def explain(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Plan ``call(*args, **kwargs)`` under the current options, without making the call.

    Parameters
    ----------
    call : callable
        Any of fuselt's functions that computes, a `Linear`, a `Quantized`'s `dequantize`, or a
        backward function. For the equivalents in `fuselt.torch`, only the forward pass is
        explained.
    """
    planner = _planner_of(call)
    if planner is None:
        raise TypeError(
            f"call is {call!r}; pass one of fuselt's functions, such as fuselt.linear, or a Linear"
        )
    # The arguments of a PyTorch module are those of its `forward`.
    function = call if isinstance(call, Linear) else getattr(call, "forward", call)
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return _explanation(planner(**bound.arguments))
