"""Random calls against float64, between guard bytes.

The long run is `pytest tests/api/test_properties.py -n 16 --cases 20000`.
"""

import collections
import dataclasses

import hypothesis
import pytest

import fuselt
from support import gpu
from support.cases import cases, independent_cases, tiled_cases

pytestmark = pytest.mark.slow

SHARDS = 16
MOST_FAILURES = 8
WEIGHTED_BACKENDS = ["auto"] * 3 + ["cublaslt", "gemm"] * 2 + ["reference"]


@hypothesis.settings(max_examples=400)
@hypothesis.given(cases(["host"]))
def test_random_calls_on_the_host(case):
    case.check()


def check_on_gpu(case, tally):
    """Check a case. A forced library backend may refuse it, and then `auto` must do it."""
    try:
        case.check()
    except fuselt.UnsupportedError:
        if case.backend not in ("cublaslt", "gemm", "hopper"):
            raise
        tally["GPU property cases refused by a forced backend and run on auto"] += 1
        dataclasses.replace(case, backend="auto").check()


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_calls_on_the_gpu(request, shard):
    check_shard(request, shard, independent_cases(WEIGHTED_BACKENDS, shard))


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_calls_in_many_tiles_on_hopper(request, shard):
    gpu.require_hopper("the hopper backend")
    check_shard(request, shard, tiled_cases(shard), share=0.5)


def check_shard(request, shard, strategy, share=1.0):
    """Failures are listed and not shrunk: one run on a GPU should find as many as it can."""
    wanted = len(range(shard, int(share * request.config.getoption("cases")), SHARDS))
    if wanted == 0:
        pytest.skip("--cases leaves this shard nothing")
    tally, failures = collections.Counter(), []

    @hypothesis.seed(shard)
    @hypothesis.settings(max_examples=wanted, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategy)
    def run(case):
        if len(failures) >= MOST_FAILURES or (failures and gpu.context_is_broken()):
            return
        tally["GPU property cases run"] += 1
        try:
            check_on_gpu(case, tally)
        except Exception as error:  # noqa: BLE001 (every kind is reported below)
            failures.append(f"{case}\n    {type(error).__name__}: {error}")

    run()
    request.node.user_properties.append(("tally", dict(tally)))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    assert tally.pop("GPU property cases run") == wanted
    assert tally.total() <= 1 + wanted // 20, "forced backends refuse too much"
