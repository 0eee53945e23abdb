"""A large cuBLASLt call gets the algorithm of its exact sizes, inside its bucket's plan."""

import pytest

import fuselt
from fuselt._backends.cublas.runtime.library import Library
from fuselt._dispatch.cache import forget_plans, plan_count
from support import check_linear, float16, gpu, layer, on, same_bits

ROWS = (2057, 2200, 2304)  # one bucket


@pytest.fixture
def queried_rows(monkeypatch):
    rows, heuristics = set(), Library.heuristics

    def watched(library, gemm, count):
        rows.add(gemm.n)
        return heuristics(library, gemm, count)

    monkeypatch.setattr(Library, "heuristics", watched)
    forget_plans()
    return rows


@on("cublaslt")
def test_only_a_large_call_asks_about_its_own_rows(backend, queried_rows):
    x, weight, bias = layer(max(ROWS), 4352, 960, float16)
    check_linear(backend, x[: ROWS[0], :64], weight[:64, :64], bias[:64], activation="relu")
    assert ROWS[0] not in queried_rows
    forget_plans()
    for rows in ROWS:
        check_linear(backend, x[:rows], weight, bias, activation="relu")
    assert (queried_rows >= set(ROWS), plan_count()) == (True, 1)


@on("cublaslt")
def test_the_bits_do_not_depend_on_the_sizes_that_came_before(backend):
    x, weight = backend.put_all(*layer(max(ROWS), 4352, 960, float16, exact=False)[:2])

    def results(order):
        forget_plans()
        return {rows: fuselt.linear(x[:rows], weight) for rows in order}

    first, second = results(ROWS), results(ROWS[::-1])
    assert all(same_bits(first[rows], second[rows]) for rows in ROWS)


@on("cublaslt")
def test_explain_shows_the_algorithm_that_runs(backend):
    gpu.require_hopper("tiles that differ within a bucket")
    x, weight = (backend.blank((rows, 4352), float16) for rows in (max(ROWS), 960))
    plans = [fuselt.explain(fuselt.linear, x[:rows], weight) for rows in ROWS]
    assert len({plan.algorithm.to_bytes() for plan in plans}) > 1
