"""Buckets of row counts, and the plans that serve them."""

import hypothesis
import pytest
from hypothesis import strategies as st

from fuselt._problem.sizes import (
    LARGEST_UNBUCKETED,
    ROWS,
    Dynamic,
    bucket_top,
    bucket_width,
    lower,
    resolved,
)
from support import each
from support.planning import Script, array, only_call, plan_backward, plan_linear

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")


@hypothesis.given(st.integers(1, 5000) | st.integers(1, 2**40))
def test_a_bucket_is_a_short_run_of_row_counts(rows):
    top = bucket_top(rows)
    bottom = top - bucket_width(rows) + 1
    assert bottom <= rows <= top <= 2 * bottom
    assert bucket_top(bottom) == bucket_top(top) == top
    assert bucket_top(bottom - 1) == bottom - 1
    assert lower(Dynamic((ROWS,), top)) <= bottom


def test_a_few_rows_are_planned_exactly_and_many_have_few_buckets():
    assert all(bucket_top(rows) == rows for rows in range(1, LARGEST_UNBUCKETED + 1))
    assert len({bucket_top(rows) for rows in range(1, 100_000)}) < 200


def bucket_of(rows):
    top = bucket_top(rows)
    return top - bucket_width(rows) + 1, rows, top


@each("size", [(1024, 512), (1001, 1023)])
def test_every_row_count_of_a_bucket_has_one_plan(size):
    plans = [plan_linear(rows, *size, activation="gelu") for rows in bucket_of(5000)]
    assert plans[0] == plans[1] == plans[2]
    gemm = only_call(plans[0]).gemm
    assert isinstance(gemm.d.columns, Dynamic)
    assert [resolved(getattr(gemm, name).columns, {ROWS: 5000}) for name in "bcd"] == [5000] * 3


def test_the_weight_gradient_has_a_dynamic_k():
    gemm = only_call(plan_backward(5000, 1024, 512, needs="w")).gemm
    assert isinstance(gemm.k, Dynamic)
    assert gemm.at({ROWS: 5000}).k == 5000


@pytest.mark.parametrize(
    "plan",
    [
        lambda rows, script: plan_linear(rows, 1024, 512, script=script),
        lambda rows, script: plan_backward(rows, 1024, 512, script=script),
        lambda rows, script: plan_linear(
            rows, 64, 64, script=script, arrays={"x": array(64, rows, strides=(8192, 1)).T}
        ),
    ],
    ids=["forward", "backward", "by columns"],
)
def test_the_heuristic_is_asked_about_the_bucket_and_not_the_row_count(plan):
    scripts = {rows: Script() for rows in (bucket_top(5000) - 16, bucket_top(5000))}
    for rows, script in scripts.items():
        plan(rows, script)
    first, second = (script.queries for script in scripts.values())
    assert first == second != []
