"""The chooser against the committed timings, and against what the hardware allows."""

import functools
import math
import statistics

import numpy as np
import pytest
from benchmarks.calibration import timings
from benchmarks.calibration.fitting import Table, fit
from benchmarks.calibration.generating import generate
from benchmarks.calibration.judging import loss_of
from benchmarks.calibration.samples import Described, Planner

from fuselt._plan import calibration, chooser
from fuselt._plan.calibration import estimate_us
from fuselt._planner import routes
from support import bfloat16, complex64, each, float32
from support.planning import GPUS, Script, plan_linear

CALIBRATED = [divmod(int(path.stem[3:]), 10) for path in sorted(calibration.FOLDER.glob("*.json"))]
BACKENDS_WITH_TILES = ["hopper", "direct", "quantized"]


@functools.cache
def held_out(capability):
    return [each for each in timings.load(capability) if not each.is_fitted]


def estimate_of(timed, choice):
    launches = timed.planner.dry_run(choice).launches
    return sum(count * estimate_us(timed.target, work) for work, count in launches)


@each("capability", CALIBRATED)
def test_the_chosen_plans_of_calls_that_were_not_fitted_are_close_to_the_best(capability):
    judged = [loss_of(timed) for timed in held_out(capability)[::3]]
    losses = [loss for loss in judged if loss]
    assert len(losses) > 0.9 * len(judged) > 100
    assert statistics.geometric_mean(losses) < 1.04
    assert sum(loss > 1.4 for loss in losses) < 0.02 * len(losses)


def mean_loss_within(backend):
    """Judge a backend on the calls for which one of its plans was the best of several."""

    def is_contest(timed):
        best, _ = min(timed.times, key=lambda pair: pair[1])
        return backend in best and sum(backend in choice for choice, _ in timed.times) > 2

    contests = [*filter(is_contest, held_out((9, 0)))]
    losses = [loss_of(timed, backend) for timed in contests[:: len(contests) // 80]]
    # A plan that was not timed had looked hopeless.
    return statistics.geometric_mean(loss or 1.4 for loss in losses)


@each("backend", BACKENDS_WITH_TILES)
def test_each_backend_takes_a_good_tile(backend):
    assert mean_loss_within(backend) < 1.12  # this includes the gains that are not worth compiling


@each("backend", BACKENDS_WITH_TILES)
def test_a_backend_that_took_its_slowest_tile_would_be_noticed(monkeypatch, backend):
    monkeypatch.setattr(routes, "ranked", lambda *arguments: chooser.ranked(*arguments)[::-1])
    assert mean_loss_within(backend) > 1.25


def products_of(sample):
    views = sample.views
    first = views.get("x") or views["a"]
    if sample.depth:  # a backward pass need not use the first weight
        weights = (views[f"weights[{i}]"] for i in range("backward" in sample.extra, sample.depth))
        return first.max_shape[0] * sum(weight.max_elements for weight in weights)
    if sample.is_reduced:
        return first.max_elements * views["b"].max_shape[-1]
    return views["out"].max_elements * first.max_shape[-1] * (1 + (sample.activation == "swiglu"))


def roofline_of(target, sample):
    """Return the microseconds that a call needs at the peak rates, from its shapes alone."""
    views, is_rounded = sample.views, "fp32_precision" in sample.extra
    dtype = np.dtype(np.int8 if sample.scheme else sample.dtype)
    rate = target.products_per_clock(dtype, as_tf32=is_rounded)
    if dtype in (float32, complex64) and target.capability == (9, 0):  # six bfloat16 products
        rate = max(rate, target.products_per_clock(bfloat16) / (24 if dtype == complex64 else 6))
    rate *= target.sm_count * target.clock_mhz
    beyond_l2 = sum(view.max_bytes for view in views.values()) - target.l2_bytes
    return max(products_of(sample) / rate, beyond_l2 / target.peak_bytes_per_us)


@each("gpu", GPUS)
def test_no_estimate_of_one_launch_beats_the_roofline(gpu):
    target, checked = GPUS[gpu], 0
    for sample in generate(150, seed=7):
        planner = Planner(Described(target), sample)
        forks = planner.dry_run({}).forks
        for choice in [{}, *({route.name: None} for fork in forks[:1] for route in fork)]:
            launches = planner.dry_run(choice).launches
            if len(launches) == 1:
                (work, count), checked = launches[0], checked + 1
                assert count * estimate_us(target, work) >= 0.999 * roofline_of(target, sample)
    assert checked > 100


@each("capability", CALIBRATED)
def test_no_timing_beats_the_roofline_so_the_peak_rates_are_true(capability):
    for timed in held_out(capability):
        assert min(us for _, us in timed.times) > roofline_of(timed.target, timed.sample)


def test_pricing_asks_nothing_of_cublaslt():
    script = Script()
    plan = plan_linear(4096, 768, 3072, activation="gelu_tanh", script=script)
    assert plan.backend == "hopper"
    assert any("the runner-up, 'cublaslt'" in reason for reason in plan.reasons)
    assert (script.queries, script.trials) == ([], [])


def test_a_fit_follows_the_timings(monkeypatch):
    """The timings of a GPU that takes twice as long must give estimates that are twice as long."""
    monkeypatch.setattr("benchmarks.calibration.fitting.ITERATIONS", 40)
    some = [timed for timed in held_out((9, 0)) if timed.sample.kind == "tiny matrices"][:30]
    slower = [t._replace(times=[(choice, 2 * us) for choice, us in t.times]) for t in some]

    def bias():
        best = [(t, *min(t.times, key=lambda pair: pair[1])) for t in slower]
        return math.exp(statistics.median(math.log(estimate_of(t, c) / us) for t, c, us in best))

    assert bias() == pytest.approx(0.5, rel=0.2)
    fitted = fit(Table(slower), calibration.coefficients_for((9, 0)))
    monkeypatch.setattr(calibration, "coefficients_for", lambda _: fitted)
    assert bias() == pytest.approx(1, rel=0.15)
