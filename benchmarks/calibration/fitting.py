"""Fits each kernel's coefficients to the timings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from benchmarks.calibration.timings import Timed
from fuselt._plan.builder import OverBudgetError
from fuselt._plan.calibration import Coefficients, fitted_clocks, roofline_us
from fuselt._plan.work import Counts, Traffic, Work

# The loss is each plan's error in log time, plus the time that a wrong choice would lose.
HUBER, REGRET_WEIGHT, SOFTNESS = 0.1, 1.0, 0.05
# To be slower than one call of cuBLASLt is worse than to miss a gain, since any peer can make that.
BEHIND_CUBLAS_WEIGHT = 1.0
# A coefficient that few timings depend on stays near those of the kernel's other types, and near
# its starting value.
PULL_TO_FAMILY, PULL_TO_START = 0.05, 0.002
LEAST_WEIGHT = 0.3
LONG_CLOCKS = 50_000  # an error in a call that is longer than this counts for more
ITERATIONS, STEP = 600, 1e-5


class Launches(NamedTuple):
    """All the launches of one kernel, as one `Work` whose counts are arrays."""

    work: Work
    plans: np.ndarray  # the index of the plan that each belongs to
    repeats: np.ndarray
    roofline: np.ndarray  # in clocks

    @classmethod
    def of(cls, rows: list[tuple[int, Work, float, float]]) -> "Launches":
        plans, works, repeats, roofline = zip(*rows, strict=True)
        groups = zip(*(work.overlapped for work in works), strict=True)
        stacked = Work(
            works[0].kernel,
            _stacked(work.serial for work in works),
            tuple(map(_stacked, groups)),
            Traffic(_stacked(work.traffic.counts for work in works), 0),
        )
        return cls(stacked, np.array(plans), np.array(repeats), np.array(roofline))

    @property
    def counts(self) -> dict[str, np.ndarray]:
        groups = (self.work.serial, *self.work.overlapped, self.work.traffic.counts)
        return {name: count for group in groups for name, count in group.items()}

    def clocks(self, coefficients: Coefficients) -> np.ndarray:
        return self.repeats * np.maximum(fitted_clocks(self.work, coefficients), self.roofline)


def _stacked(many: Iterable[Counts]) -> dict[str, np.ndarray]:
    rows = list(many)
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, 0) for row in rows], float) for name in names}


class Table:
    """Every timed plan, with its launches grouped by kernel."""

    def __init__(self, timed: Iterable[Timed]):
        rows, samples, routes, clocks, is_library = defaultdict(list), [], [], [], []
        for number, each in enumerate(timed):
            target, planner = each.target, each.planner
            for choice, us in each.times:
                try:
                    launches = planner.dry_run(choice).launches
                except OverBudgetError:
                    continue
                for work, repeats in launches:
                    roofline = roofline_us(target, work) * target.clock_mhz
                    rows[work.kernel].append((len(clocks), work, repeats, roofline))
                samples.append(number)
                routes.append(f"{number} {[work.kernel for work, _ in launches]}")
                is_library.append(len(launches) == 1 and not launches[0][0].is_ours)
                clocks.append(us * target.clock_mhz)
        self.kernels = {name: Launches.of(rows[name]) for name in sorted(rows)}
        _, self.starts, self.samples = np.unique(samples, return_index=True, return_inverse=True)
        self.measured = np.log(clocks)
        self.loss_if_chosen = self.measured - self._least(self.measured)
        # A plan that is far slower than its sample's best only has to be seen to be slow.
        self.weights = np.exp(-self.loss_if_chosen).clip(LEAST_WEIGHT)
        # A kernel with many tiles must not outweigh cuBLASLt, which has one plan in each sample.
        _, routes = np.unique(routes, return_inverse=True)
        self.weights /= np.bincount(routes, self.weights)[routes].clip(1) ** 0.5
        importance = 1 + np.log1p(np.exp(self._least(self.measured)) / LONG_CLOCKS)
        self.weights *= importance
        library = self._least(np.where(is_library, self.measured, np.inf))
        self.loss_if_chosen += BEHIND_CUBLAS_WEIGHT * np.maximum(0, self.measured - library)
        self.loss_if_chosen *= importance

    def _least(self, values: np.ndarray) -> np.ndarray:
        return np.minimum.reduceat(values, self.starts)[self.samples]

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts)[self.samples]

    def totals(self, clocks: Mapping[str, np.ndarray]) -> np.ndarray:
        size = len(self.measured)
        return sum(np.bincount(self.kernels[name].plans, clocks[name], size) for name in clocks)

    def loss(self, totals: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss, and its derivative by each plan's estimate."""
        estimated = np.log(totals)
        error = estimated - self.measured
        smoothed = np.hypot(error, HUBER)
        odds = np.exp((self._least(estimated) - estimated) / SOFTNESS)
        chances = odds / self._sums(odds)
        regrets = self._sums(chances * self.loss_if_chosen)
        loss = self.weights @ smoothed + REGRET_WEIGHT * regrets[self.starts].sum()
        slopes = self.weights * error / smoothed
        slopes += REGRET_WEIGHT * chances * (regrets - self.loss_if_chosen) / SOFTNESS
        return loss, slopes / totals


def _start_of(table: Table, launches: Launches, name: str, given: float | None) -> float:
    """Return where the search for a coefficient begins.

    A new count starts as a twentieth of the time, where it occurs. An old one starts no lower than
    a hundredth of that, because the search moves logarithms and could never raise it from near 0.
    """
    if name == "overlap":
        return given or 2.0
    counts = launches.counts[name]
    ratios = np.exp(table.measured[launches.plans[counts > 0]]) / counts[counts > 0]
    guess = 0.05 * float(np.quantile(ratios, 0.25))
    return max(given or guess, guess / 100)


def _family_of(kernel: str, name: str) -> str:
    return f"{kernel.split(maxsplit=1)[0]} {name}"


def fit(table: Table, start: Mapping[str, Coefficients]) -> dict[str, dict[str, float]]:
    """Return each kernel's coefficients. The search begins at those in `start`.

    A count that is 0 in all of a kernel's timings gets the mean coefficient of its other types.
    """
    keys = [
        (kernel, name)
        for kernel, each in table.kernels.items()
        for name in (*each.counts, "overlap")
        if name == "overlap" or each.counts[name].any()
    ]
    first = np.log([
        _start_of(table, table.kernels[kernel], name, start.get(kernel, {}).get(name))
        for kernel, name in keys
    ])  # fmt: skip
    family_names, families = np.unique([_family_of(*key) for key in keys], return_inverse=True)

    def means(logs: np.ndarray) -> np.ndarray:
        return np.bincount(families, logs) / np.bincount(families)

    def unpacked(logs: np.ndarray) -> dict[str, dict[str, float]]:
        coefficients = defaultdict(dict)
        for (kernel, name), log in zip(keys, logs, strict=True):
            coefficients[kernel][name] = math.exp(log)
        return coefficients

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = unpacked(logs)
        clocks = {name: each.clocks(coefficients[name]) for name, each in table.kernels.items()}
        loss, slopes = table.loss(table.totals(clocks))
        slopes_of = {name: slopes[each.plans] for name, each in table.kernels.items()}
        gradient = np.empty_like(logs)
        for index, (kernel, name) in enumerate(keys):
            moved = coefficients[kernel] | {name: coefficients[kernel][name] * (1 + STEP)}
            change = table.kernels[kernel].clocks(moved) - clocks[kernel]
            gradient[index] = slopes_of[kernel] @ change / STEP
        apart = logs - means(logs)[families]
        loss += PULL_TO_FAMILY * apart @ apart + PULL_TO_START * (logs - first) @ (logs - first)
        return loss, gradient + 2 * PULL_TO_FAMILY * apart + 2 * PULL_TO_START * (logs - first)

    bounds = [(0, math.log(8)) if name == "overlap" else (-30, 15) for _, name in keys]
    options = {"maxiter": ITERATIONS, "maxcor": 30}
    best = minimize(objective, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    fitted, typical = unpacked(best.x), dict(zip(family_names, np.exp(means(best.x)), strict=True))

    def rounded(kernel: str, name: str) -> float:
        return float(f"{fitted[kernel].get(name) or typical.get(_family_of(kernel, name), 0):.3g}")

    return {
        kernel: {name: rounded(kernel, name) for name in (*each.counts, "overlap")}
        for kernel, each in table.kernels.items()
    }
