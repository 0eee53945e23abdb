"""Batch counts, K and N change from call to call, and share plans as row counts do."""

import hypothesis
import pytest
from hypothesis import strategies as st

from fuselt._problem.sizes import Dynamic, side_divisor, side_top
from support import float32
from support.planning import MATMUL, array, inspect, plan_call

CACHE = 4096  # the room in a cache of keys or values


def heads_first(length):
    return array(4, 12, length, 64, strides=(length * 768, 64, 768, 1))


CALLS = {
    "q @ keys[:t].T": lambda t: (array(1, 128), array(128, t, strides=(1, 128))),
    "p @ values[:t]": lambda t: (array(1, t), array(t, 128)),
    "a batch of cached keys": lambda t: (
        array(32, 1, 128),
        array(32, 128, t, strides=(CACHE * 128, 1, 128)),
    ),
    "scores": lambda t: (array(4, 12, t, 64), array(4, 12, t, 64).transpose(0, 1, 3, 2)),
    "scores, heads first": lambda t: (heads_first(t), heads_first(t).transpose(0, 1, 3, 2)),
    "p @ v": lambda t: (array(4, 12, t, t), array(4, 12, t, 64)),
    "p @ v, heads first": lambda t: (array(4, 12, t, t), heads_first(t)),
    "a batch count": lambda t: (array(t, 64, 64), array(t, 64, 64)),
    "Fortran order": lambda t: (array(256, t).T, array(256, 512)),
    "a[:m] @ v": lambda t: (array(t, 512, dtype=float32), array(512, dtype=float32)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("sizes", [(1025, 1151), (1026, 1150), (1028, 1148), (1032, 1144)])
def test_the_sizes_of_a_class_share_a_key_and_a_plan(call, sizes):
    first, second = (dict(zip("ab", call(size), strict=True)) for size in sizes)
    assert inspect(MATMUL, first)[2] == inspect(MATMUL, second)[2]
    assert plan_call(MATMUL, first) == plan_call(MATMUL, second)


@hypothesis.given(st.integers(9, 5000) | st.integers(9, 2**40), st.integers(0, 100))
def test_the_top_of_a_side_s_class_is_in_it(size, room):
    for top in (side_top(size), side_top(size, size + room)):
        assert size <= top <= 2 * size
        assert top % side_divisor(size) == 0
        assert side_divisor(size) >= 8 or side_divisor(top) == side_divisor(size)
    assert side_top(size, size + room) <= size + room


def shape_of(a):
    return inspect(MATMUL, {"a": a, "b": array(3, a.shape[-1], 8)})[0].views["a"].shape


def test_a_round_side_is_exact_and_a_round_batch_count_is_not():
    assert shape_of(array(128, 1, 192, 256)) == (Dynamic(("size1",), 128), 1, 192, 256)


def test_a_size_never_outgrows_the_stride_that_holds_it():
    assert shape_of(array(8, 1033, strides=(1100, 1)))[1].upper == 1099


def test_sizes_whose_elements_may_overlap_are_exact():
    assert shape_of(array(33, 1033, strides=(1000, 1))) == (33, 1033)
