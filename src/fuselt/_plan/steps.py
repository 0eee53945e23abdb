"""What planning produces: a list of launches, with the reasons for them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuselt import lt
from fuselt._jit.arguments import Arguments
from fuselt._jit.kernel import Kernel


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    """One launch: a `KernelStep`, or a cuBLAS or cuBLASLt call, which its backend defines."""

    backend: str | None  # the backend to avoid if this step fails, or None if there is none
    writes: frozenset[str]  # the buffers that the step writes
    compute_type: lt.ComputeType | None = None  # None unless the step is a GEMM

    @property
    def workspace_bytes(self) -> int:
        """The size of the workspace that the step gets."""
        return 0

    @abstractmethod
    def describe(self, sizes: Mapping[str, int] | None = None) -> str:
        """Describe the step at the dynamic `sizes`, or by default at their upper bounds."""

    def as_run(self, sizes: Mapping[str, int]) -> "Step":
        """Return the step with whatever it leaves to be chosen at launch, for these sizes."""
        return self

    def __str__(self) -> str:
        return self.describe()


class LaunchShape(NamedTuple):
    """How a kernel's threads are arranged, and the dynamic shared memory of each block."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    cluster: tuple[int, int, int] = (1, 1, 1)
    shared_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class KernelStep(Step):
    """One launch of a kernel of ours."""

    summary: str
    kernel: Kernel
    shape: LaunchShape
    arguments: Arguments

    def describe(self, sizes: Mapping[str, int] | None = None) -> str:
        return f"{self.kernel.symbol}: {self.summary}"


@dataclass(frozen=True)
class Plan:
    """The launches of one call, in order."""

    steps: tuple[Step, ...]
    backend: str  # the backend of the first GEMM
    scratch_bytes: int
    reasons: tuple[str, ...]  # why the planner chose these steps, for `explain`
    fallbacks: tuple[str, ...]  # why faster plans failed
    warnings: tuple[str, ...]  # the cuBLAS defects that only an upgrade can fix
    is_provisional: bool  # a later call may get a better plan, so this one is not cached

    def as_run(self, sizes: Mapping[str, int]) -> "Plan":
        """Return the plan as a call with these dynamic sizes runs it, for `explain`."""
        return replace(self, steps=tuple(step.as_run(sizes) for step in self.steps))

    @property
    def products(self) -> list[Step]:
        """The steps that multiply matrices."""
        return [step for step in self.steps if step.compute_type is not None]

    @property
    def workspace_bytes(self) -> int:
        """The largest workspace of any step."""
        return max((step.workspace_bytes for step in self.steps), default=0)
