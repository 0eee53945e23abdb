"""The one formula that turns a launch's `Work` into a time, and its fitted coefficients.

`python -m benchmarks.calibrate` writes the coefficients for one compute capability to a file in
`calibrations`. A GPU with no file borrows Hopper's, and gives cuBLASLt the benefit of the doubt.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from fuselt._plan.target import Target
from fuselt._plan.work import Counts, Work

# The clocks per unit of each count, by name. "overlap" is the exponent in `fitted_clocks`.
Coefficients: TypeAlias = Mapping[str, float]

FOLDER = Path(__file__).with_name("calibrations")
BORROWED = (9, 0)

# With no calibration, assume that whatever our kernels do inside an SM takes this much longer.
_PESSIMISM = 1.25
# Assume too that memory's time hides all but a tenth of that work, and that slow arithmetic hides
# only half of memory's time.
_EXPOSED_WORK, _EXPOSED_MEMORY = 0.1, 0.5
# Bandwidth measured on Hopper says little about another GPU. So with no calibration, every kernel's
# memory traffic takes at least this multiple of its time at the peak rate.
_LEAST_MEMORY = {"dram": 1.15, "cold": 1.15, "l2": 1.5}
_DEFAULT_OVERLAP = 2.0


def file_for(capability: tuple[int, int]) -> Path:
    """Return where the calibration of a compute capability is kept."""
    return FOLDER / "sm_{}{}.json".format(*capability)


@cache
def coefficients_for(capability: tuple[int, int]) -> Mapping[str, Coefficients] | None:
    """Return each kernel's coefficients, or None if nobody has calibrated such a GPU."""
    path = file_for(capability)
    return json.loads(path.read_bytes())["kernels"] if path.exists() else None


def is_calibrated(target: Target) -> bool:
    """Say whether the coefficients were fitted on a GPU like this one."""
    return coefficients_for(target.capability) is not None


def _total(counts: Counts, coefficients: Coefficients) -> Any:
    """Return the clocks of `counts`. A count that has no coefficient is already in clocks."""
    total = 0.0
    for name, count in counts.items():
        total += count * coefficients.get(name, 1.0)
    return total


def fitted_clocks(work: Work, coefficients: Coefficients, slowdown: float = 1.0) -> Any:
    """Return the serial time plus that of the busiest resource, or more if others are close to it.

    The fit calls this with an array in place of each count.
    """
    power = coefficients.get("overlap", _DEFAULT_OVERLAP)
    busy = _total(work.traffic.counts, coefficients) ** power
    for counts in work.overlapped:
        busy = busy + (slowdown * _total(counts, coefficients)) ** power
    return _total(work.serial, coefficients) + busy ** (1 / power)


def roofline_us(target: Target, work: Work) -> float:
    """Return the time that the GPU's peak rates allow."""
    return max(work.arithmetic_clocks, work.traffic.least_clocks) / target.clock_mhz


def _borrowed_clocks(work: Work) -> float:
    """Return the clocks of a kernel on a GPU that has no coefficients for it."""
    coefficients = (coefficients_for(BORROWED) or {}).get(work.kernel, {})
    serial: float = _total(work.serial, coefficients)
    memory = sum(work.traffic.counts.get(name, 0) * each for name, each in _LEAST_MEMORY.items())
    if not work.is_ours:
        return max(float(fitted_clocks(work, coefficients)), serial + memory)
    busiest: float = max((_total(counts, coefficients) for counts in work.overlapped), default=0)
    return max(
        float(fitted_clocks(work, coefficients, _PESSIMISM)),
        serial + memory + _EXPOSED_WORK * busiest,
        serial + work.arithmetic_clocks / work.worst_efficiency + _EXPOSED_MEMORY * memory,
    )


def estimate_us(target: Target, work: Work) -> float:
    """Return how long a launch should take. That is never less than its roofline."""
    own = (coefficients_for(target.capability) or {}).get(work.kernel)
    clocks: float = fitted_clocks(work, own) if own else _borrowed_clocks(work)
    return max(clocks / target.clock_mhz, roofline_us(target, work))
