"""The interface between the planner and the backends: `Context`, `Backend` and `Builder`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

from fuselt._dtypes import DType
from fuselt._errors import UnsupportedError
from fuselt._options import Options
from fuselt._plan.steps import Plan, Step
from fuselt._plan.target import Target
from fuselt._problem.problem import Problem
from fuselt._problem.quantized import QuantizedProblem
from fuselt._problem.sizes import Dynamic, Size, lower, round_up, upper
from fuselt._problem.variables import SCRATCH
from fuselt._problem.views import VECTOR_BYTES, View, dense_strides

SCRATCH_ALIGNMENT = 256
SCRATCH_FLOOR = 256 << 20
MAX_STEPS = 1 << 14
_LEAST_ROOM = 32 << 20
_SCRATCH_CEILING = 2**31 - 1  # so that the library can index every copy

_State = TypeVar("_State")

Config: TypeAlias = Any  # an instance of one backend's `Config`
# Backends by name, each with its config, or None for its default one. The first that can do the
# product does, whatever the rules say; an empty choice leaves all to them. Tuning makes choices,
# and a backend adds itself to one so that its pieces keep its config.
Choice: TypeAlias = Mapping[str, Config]


class Gpu(Protocol):
    """All that planning may ask of a GPU. The tests pass a scripted one."""

    @property
    def target(self) -> Target:
        """Its traits."""

    def state(self, kind: Callable[[Target], _State]) -> _State:
        """Return this GPU's one instance of a backend's state, such as a library's handle."""


class NoConfig(NamedTuple):
    """The `Config` of a backend that has nothing to choose."""


class Backend(ABC):
    """One way to compute a product. `_backends/__init__.py` lists them, the most special first."""

    name: ClassVar[str]
    # A named tuple that says how to do a product. The tuning file holds it, so each field has a
    # default, and is a `bool`, `int` or `str`, or that or None.
    Config: ClassVar[Any] = NoConfig
    can_be_forced: ClassVar[bool] = True  # by the option `backend`
    is_tunable: ClassVar[bool] = False  # tuned choices are followed even when it is forced
    tile_rows: ClassVar[int] = 1  # a product takes as long as one of a multiple of this many rows
    can_save: ClassVar[bool] = False  # it writes the epilogue's outputs for a backward pass itself
    can_reduce: ClassVar[bool] = False  # it reduces the result's rows, and never stores them

    def declines(self, context: "Context", problem: Problem) -> str | None:
        """Return why it cannot do `problem` under the options, to follow its name; else None."""
        return None

    def propose(self, context: "Context", problem: Problem) -> Any:
        """Return a `Config` if it expects to beat the backends listed after it; else None."""
        return self.Config()

    def candidates(self, context: "Context", problem: Problem) -> Iterator[Any]:
        """Yield each `Config` that the tuner should time."""
        return iter(())

    def is_valid(self, config: Any) -> bool:
        """Say whether a `Config` from the tuning file is one that it could have made."""
        return True

    @abstractmethod
    def emit(self, builder: "Builder", problem: Problem, config: Any) -> None:
        """Add the steps that compute `problem`."""

    def emit_quantized(self, builder: "Builder", problem: QuantizedProblem) -> bool:
        """Add steps that read the codes as they are, if that can be done and pays. Say if so."""
        return False

    def tolerates_pdl(self, target: Target) -> bool:
        """Say whether its launches are still right if the kernel before lets them start early."""
        return True


@dataclass(frozen=True)
class Context:
    """All that a plan depends on besides the call."""

    gpu: Gpu
    options: Options
    backends: Sequence[Backend]
    tuned_choice: Callable[[Problem], Choice] = lambda _: {}
    failed: frozenset[str] = frozenset()  # backends that must not be tried again
    saves_memory: bool = False  # memory is short: use no scratch that is merely faster

    @property
    def target(self) -> Target:
        """The GPU's traits."""
        return self.gpu.target

    @property
    def forced(self) -> Backend | None:
        """The backend that the options force, if any."""
        return next((each for each in self.backends if each.name == self.options.backend), None)

    def require_fallback_allowed(self, error: Exception) -> None:
        """Raise `error`, unless the options allow a slower plan in place of it."""
        if self.options.fallback == "raise":
            raise error from None
        if self.options.batch_invariant:
            error.add_note("batch_invariant=True forbids a fallback, which would change the bits")
            raise error from None


class BackendError(Exception):
    """A backend has found, while planning, that it cannot do a problem after all."""

    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self.backend = backend

    def as_public(self, sizes: Mapping[str, int]) -> Exception:
        """Return what to tell the user of a call with these dynamic sizes."""
        return UnsupportedError(f"backend {self.backend!r} cannot do this product")


class CaptureError(Exception):
    """These backends cannot plan during the capture that is in progress."""

    def __init__(self, reason: str, *backends: str) -> None:
        super().__init__(reason)
        self.backends = frozenset(backends)


class OverBudgetError(Exception):
    """The problem needs too much scratch to be done in one piece."""


@dataclass
class Builder:
    """A plan in the making."""

    context: Context
    backend: str | None = None  # the one that is adding steps
    choice: Choice = field(default_factory=dict)  # for the product that is being planned
    steps: list[Step] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)
    is_provisional: bool = False
    _scratch_top: int = 0
    _scratch_peak: int = 0
    _scratch_limit: int | None = None

    @property
    def target(self) -> Target:
        """The GPU's traits."""
        return self.context.target

    @property
    def options(self) -> Options:
        """The call's options."""
        return self.context.options

    def add(self, step: Step) -> None:
        """Append a launch."""
        if len(self.steps) >= MAX_STEPS:
            raise UnsupportedError(
                f"this call would take more than {MAX_STEPS} launches; pass smaller operands"
            )
        self.steps.append(step)

    def note(self, reason: str) -> None:
        """Record why the plan is as it is."""
        if reason not in self.reasons:
            self.reasons.append(reason)

    def fall_back_once(self, trouble: str, error: Exception) -> None:
        """Record that this call alone gets a slower plan, or raise `error` if it may not."""
        self.context.require_fallback_allowed(error)
        self.is_provisional = True
        if trouble not in self.fallbacks:
            self.fallbacks.append(trouble)

    def scratch(self, shape: Sequence[Size], dtype: DType, *, column_major: bool = False) -> View:
        """Reserve a matrix or batch whose rows, or columns, start on 16-byte boundaries."""
        if column_major:
            return self.scratch((*shape[:-2], shape[-1], shape[-2]), dtype).transposed()
        pitch = round_up(upper(shape[-1]), max(1, VECTOR_BYTES // dtype.itemsize))
        # A size that has been rounded cannot be a factor of a stride.
        outer = (upper(n) if isinstance(n, Dynamic) and n.period > 1 else n for n in shape[:-1])
        return self.dense_scratch((*outer, pitch), dtype)._replace(shape=tuple(shape))

    def dense_scratch(self, shape: Sequence[Size], dtype: DType) -> View:
        """Reserve a C-contiguous array."""
        strides = dense_strides(shape, dtype.itemsize)
        view = View(SCRATCH, dtype, tuple(shape), strides, offset=self._scratch_top)
        self._scratch_top += round_up(view.max_elements * dtype.itemsize, SCRATCH_ALIGNMENT)
        if self._scratch_limit is not None and self._scratch_top > self._scratch_limit:
            raise OverBudgetError
        self._scratch_peak = max(self._scratch_peak, self._scratch_top)
        return view

    def has_room(self, size: int) -> bool:
        """Say whether the budget has `size` bytes left."""
        return self._scratch_limit is None or self._scratch_limit - self._scratch_top >= size

    def require_room(self, size: int = 0) -> None:
        """Raise unless the budget has `size` bytes left, and enough for pieces of useful size."""
        if not self.has_room(max(size, _LEAST_ROOM)):
            raise OverBudgetError

    @contextmanager
    def scratch_budget(self, problem: Problem) -> Iterator[None]:
        """Bound the scratch inside to a quarter of the problem's memory, or 256 MiB if more."""
        matrices = (view.without_repeats() for view in (problem.a, problem.b, problem.out))
        size = sum(math.prod(map(lower, view.shape)) * view.dtype.itemsize for view in matrices)
        if self.options.batch_invariant:
            size = 0  # the pieces must not depend on the row count
        budget = min(max(SCRATCH_FLOOR, size // 4), _SCRATCH_CEILING)
        self._scratch_limit = self._scratch_top + budget
        try:
            yield
        finally:
            self._scratch_limit = None

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Free the scratch reserved inside afterwards. On an exception, drop its steps too."""
        steps, reasons = len(self.steps), len(self.reasons)
        top, peak, warnings = self._scratch_top, self._scratch_peak, set(self.warnings)
        try:
            yield
        except Exception:
            del self.steps[steps:], self.reasons[reasons:]
            self._scratch_peak, self.warnings = peak, warnings
            raise
        finally:
            self._scratch_top = top

    @contextmanager
    def acting_as(self, backend: str, choice: Choice) -> Iterator[None]:
        """Enter a `scope` whose steps are those of one backend."""
        outer = self.backend, self.choice
        self.backend, self.choice = backend, choice
        try:
            with self.scope():
                yield
        finally:
            self.backend, self.choice = outer

    def build(self) -> Plan:
        """Return the plan. One with no product is named for the forced or the last backend."""
        products = (step.backend for step in self.steps if step.compute_type is not None)
        return Plan(
            tuple(self.steps),
            next(products, None) or (self.context.forced or self.context.backends[-1]).name,
            self._scratch_peak,
            (*(f"fallback: {trouble}" for trouble in self.fallbacks), *self.reasons),
            tuple(self.fallbacks),
            tuple(sorted(self.warnings)),
            self.is_provisional,
        )
