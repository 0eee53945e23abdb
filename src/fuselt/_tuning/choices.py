"""Supplying the planner with tuned choices, from the tuning file or by running the tuner."""

import logging
import threading
from functools import cached_property

from fuselt._errors import FuseltError
from fuselt._options import Options
from fuselt._plan.builder import AnyProblem, Choice
from fuselt._problem.sizes import StaticSizeNeededError
from fuselt._runtime.device import Device
from fuselt._runtime.program import StepError
from fuselt._tuning.keys import section_of, stand_in_for, variables_tuned_exactly
from fuselt._tuning.store import store_for
from fuselt._tuning.tuner import tune

_log = logging.getLogger("fuselt.tuning")
_one_at_a_time = threading.Lock()  # two tuners would spoil each other's timings


def _interruptions() -> tuple[type[Exception], ...]:
    """Return the exception types with which tuning may fail for a temporary reason.

    The reasons are a lack of memory, and a stream capture that another thread has invalidated.
    """
    import cupy

    return MemoryError, StepError, FuseltError, cupy.cuda.runtime.CUDARuntimeError


class TunedChoices:
    """Finds the tuned choice for each GEMM of one plan, and runs the tuner if that is enabled.

    A quantised layer, or a forward pass that saves for training, is tuned as a whole. So is the
    ordinary product inside it, if its route has one. A fused network is not tuned.
    """

    def __init__(
        self, device: Device, options: Options, *, may_tune: bool, stream: int = 0
    ) -> None:
        self._device, self._options, self._may_tune = device, options, may_tune
        self._stream = stream  # the caller's stream
        self._problems: list[AnyProblem] = []
        self.tuned_keys: set[str] = set()  # the keys that were newly tuned for this plan
        self.has_postponed = False  # tuning was asked for, but could not be done now

    @cached_property
    def keys(self) -> frozenset[str]:
        """The tuning file's keys for the plan's GEMMs. Read this only after planning has ended."""
        return frozenset(stand_in_for(problem).key for problem in self._problems)

    def __call__(self, problem: AnyProblem) -> Choice:
        """Return the stored choice, a newly tuned one, or `{}` for the default plan."""
        options = self._options
        self._problems.append(problem)
        store, section = store_for(options.tuning_cache), section_of(self._device.target, options)
        if not options.autotune and (options.tuning_cache is None or not store.keys(section)):
            return {}
        stand_in, key = stand_in_for(problem)
        if names := variables_tuned_exactly(problem, key, store.keys(section)):
            raise StaticSizeNeededError(*names)
        choice = store.get(section, key)
        if choice is not None or not options.autotune:
            return choice or {}
        if not self._may_tune:
            self.has_postponed = True
            return {}
        with _one_at_a_time:
            choice = store.get(section, key)
            if choice is None:
                try:
                    choice = tune(self._device, options, stand_in, self._stream)
                except _interruptions() as error:
                    _log.info("could not tune %s: %r", key, error)
                    return {}
                _log.info("tuned %s: %s", key, choice)
                store.put(section, key, choice)
                self.tuned_keys.add(key)
        return choice
