"""The interface between the planner and a backend, and all that a backend may know of a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from fuselt._errors import UnsupportedError
from fuselt._options import Options
from fuselt._plan.steps import Plan
from fuselt._plan.target import Target
from fuselt._plan.work import Work
from fuselt._problem.network import Network
from fuselt._problem.problem import Problem
from fuselt._problem.quantized import QuantizedProblem

if TYPE_CHECKING:
    from fuselt._plan.builder import Builder

_State = TypeVar("_State")
_Problem = TypeVar("_Problem", Problem, QuantizedProblem, Network)

AnyProblem: TypeAlias = Problem | QuantizedProblem

Config: TypeAlias = Any  # an instance of one backend's `Config`
# Overrides the cost model. It maps a route's name to a config, or to None for a rewrite or for a
# backend's cheapest config. The chooser takes the first of these routes that is available.
Choice: TypeAlias = Mapping[str, Config]


class Gpu(Protocol):
    """All that planning may ask of a GPU. The tests pass a scripted one."""

    @property
    def target(self) -> Target:
        """The GPU's hardware facts."""

    def state(self, kind: Callable[[Target], _State]) -> _State:
        """Return this GPU's one instance of a backend's state, such as a cuBLASLt handle."""


class NoConfig(NamedTuple):
    """The `Config` of a backend that has nothing to choose."""


class Candidate(NamedTuple):
    """One config of a backend, with the work that its product kernel would do."""

    config: Config
    work: Work
    extra_work: tuple[Work, ...] = ()  # of any launches that only this config needs


class Backend(ABC, Generic[_Problem]):
    """One family of kernels that compute a product. `_backends/__init__.py` lists them."""

    name: ClassVar[str]  # as in `explain` and the option `backend`
    problem_type: ClassVar[type] = Problem
    # A named tuple that says how to run a product. The tuning file holds it, so each field has a
    # default, and is a `bool`, `int` or `str`, or one of those or None.
    Config: ClassVar[Any] = NoConfig
    can_be_forced: ClassVar[bool] = True  # by the option `backend`
    is_tunable: ClassVar[bool] = False
    # A general backend takes nearly any product. Only the first one that is able to competes, and
    # the later ones are its fallbacks.
    is_general: ClassVar[bool] = False
    can_save: ClassVar[bool] = False  # its epilogue can write `saved_z` and `saved_signs`
    can_reduce: ClassVar[bool] = False  # its kernel can reduce each row without storing the product

    @property
    def key(self) -> str:
        """The backend's name in a choice. Backends that share a `name` must differ in this."""
        return self.name

    def declines(self, context: "Context", problem: _Problem) -> str | None:
        """Return why this backend cannot run `problem`, or None.

        The error message puts the reason after the backend's name, as in "has no FP8".
        """
        return None

    def candidates(self, context: "Context", problem: _Problem) -> Iterable[Candidate]:
        """Return the configs that compete for `problem`. A general backend needs none."""
        return ()

    def variants(self, context: "Context", config: Config, plan: Plan) -> Iterable[Config]:
        """Return more configs for the tuner to time, given the plan that `config` has led to."""
        return ()

    def is_valid(self, config: Config) -> bool:
        """Say whether this backend could have made a `Config` that is in the tuning file."""
        return True

    @abstractmethod
    def emit(self, builder: "Builder", problem: _Problem, config: Config) -> None:
        """Add the steps that compute `problem`. A stored `config` may not suit the problem."""

    def tolerates_pdl(self, target: Target) -> bool:
        """Say whether this backend's kernels are right under programmatic dependent launch."""
        return True


@dataclass(frozen=True)
class Context:
    """All that a plan depends on besides the call."""

    gpu: Gpu
    options: Options
    backends: Sequence[Backend[Any]]
    tuned_choice: Callable[[AnyProblem], Choice] = lambda _: {}
    failed: frozenset[str] = frozenset()  # the names of backends that must not be tried again
    saves_memory: bool = False  # memory is short, so use no scratch that is only for speed

    @property
    def target(self) -> Target:
        """The GPU's hardware facts."""
        return self.gpu.target

    @property
    def forced(self) -> Backend[Any] | None:
        """The backend that the options force, if any."""
        forcible = (each for each in self.backends if each.can_be_forced)
        return next((each for each in forcible if each.name == self.options.backend), None)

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
