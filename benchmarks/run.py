"""One run of a benchmark: its checks, failures and bars, and the JSON that records them."""

import argparse
import contextlib
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cupy

import fuselt
from benchmarks import device, report, timing

PEER_LENIENCY = 4  # peers round between steps, and may hold partial sums in half precision


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return the arguments that every benchmark takes."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--out", type=Path, default=Path(), help="the folder for the results")
    result.add_argument("--no-chart", action="store_true", help="leave charts to benchmarks.report")
    return result


def under(options: Mapping[str, Any], call: timing.Call) -> timing.Call:
    """Return the call, made under fuselt options of its own."""

    def scoped() -> Any:
        with fuselt.options(**options):
            return call()

    return scoped


def in_parallel(calls: Iterable[timing.Call]) -> None:
    """Make each call once on several cores, since compiling would else be most of a run."""

    def make(call: timing.Call) -> None:
        call()  # and drop its result at once

    pending = list(calls)
    device.stream().synchronize()  # the other threads are not on this stream
    with ThreadPoolExecutor() as pool:
        list(pool.map(make, pending))
    cupy.cuda.Device().synchronize()


def explained(call: partial[Any]) -> fuselt.Explanation:
    return fuselt.explain(call.func, *call.args, **call.keywords)


def free_memory() -> None:
    """Empty CuPy's pool and PyTorch's."""
    cupy.get_default_memory_pool().free_all_blocks()
    device.load_torch().cuda.empty_cache()


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


def paired(
    samples: dict[str, list[float]],
    first: str,
    combine: Callable[[float, float], float],
    second: str,
) -> float | None:
    """Compare round by round, since the processor's speed drifts by more than the differences."""
    if first not in samples or second not in samples:
        return None
    return statistics.median(map(combine, samples[first], samples[second]))


def fastest(times: Mapping[str, float], prefix: str) -> float | None:
    """Return the least time among contenders whose names start with prefix."""
    return min((us for name, us in times.items() if name.startswith(prefix)), default=None)


class Run:
    """Collects results and goes on past failures. Our contenders' names start with "fuselt"."""

    def __init__(self, benchmark: str, arguments: argparse.Namespace, stem: str | None = None):
        try:
            device.stream()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            sys.exit(f"This benchmark needs a GPU: {error}")
        # "As installed" must not pick up choices that this user has tuned before.
        fuselt.set_options(tuning_cache=None, autotune=False)
        arguments.out.mkdir(parents=True, exist_ok=True)
        self.path = arguments.out / f"{stem or benchmark}.json"
        self.chart = not arguments.no_chart
        self.started = time.perf_counter()
        self.record: dict[str, Any] = {
            "benchmark": benchmark,
            "card": device.card(),
            "bars": [],
            "failures": [],
        }

    def fail(self, label: str, name: str, error: Exception) -> None:
        ours = name.startswith("fuselt")
        if ours and not self.failed:  # once: the rest are often its echoes
            traceback.print_exception(error, limit=-4)
        message = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        self.record["failures"].append({"where": f"{label}, {name}", "ours": ours, "why": message})

    @property
    def failed(self) -> bool:
        return any(failure["ours"] for failure in self.record["failures"])

    @contextlib.contextmanager
    def attempt(self, label: str, name: str = "fuselt") -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001  (recorded, so that the run can go on)
            self.fail(label, name, error)

    def has_torch(self) -> bool:
        with self.attempt("import", "torch"):
            device.load_torch()
            return True
        return False

    def checked(
        self,
        label: str,
        builders: Mapping[str, Callable[[], timing.Call]],
        error_of: Callable[[Any], float],
        tolerance: float,
    ) -> dict[str, timing.Call]:
        """Build each contender and run it once; return those whose result is right."""
        calls = {}
        for name, build in builders.items():
            limit = tolerance if name.startswith("fuselt") else tolerance * PEER_LENIENCY
            with self.attempt(label, name):
                call = build()
                error = error_of(call())
                if not error <= limit:  # so that NaN fails
                    raise ArithmeticError(f"wrong result: error {error:.2e}, limit {limit:.0e}")
                calls[name] = call
        return calls

    def times(self, label: str, calls: Mapping[str, timing.Call], **how: Any) -> dict[str, Any]:
        """Device times, as fields for a row of the record."""
        times = timing.device_times(calls, on_error=lambda *why: self.fail(label, *why), **how)
        return {
            "us": {name: each.median for name, each in times.items()},
            "spread": {name: each.spread for name, each in times.items()},
            "not_in_graph": [name for name, each in times.items() if each.method != "graph"],
        }

    def bar(
        self, what: str, value: float | None, *, least: float = -math.inf, most: float = math.inf
    ) -> None:
        """Record a target with its measured figure; None if that could not be measured."""
        met = None if value is None else bool(least <= value <= most)
        target = f">= {least:g}" if most == math.inf else f"<= {most:g}"
        self.record["bars"].append({"what": what, "target": target, "value": value, "met": met})

    def save(self) -> None:
        self.record["versions"] = device.versions()
        self.record["seconds"] = round(time.perf_counter() - self.started, 1)
        self.path.write_text(json.dumps(self.record, indent=1) + "\n")

    def finish(self) -> int:
        """Write and print the results. The exit status is 1 if anything of ours failed."""
        self.save()
        print(report.render(self.record, markdown=False), flush=True)
        if self.chart and find_spec("matplotlib"):
            report.draw(self.record, self.path.with_suffix(".png"))
        return int(self.failed)
