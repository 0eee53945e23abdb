"""The dispatcher's own reading of a call: its key, its folded rows and its overlaps."""

import math
from dataclasses import dataclass

import hypothesis
import pytest
from hypothesis import strategies as st

import fuselt
from fuselt._operations.base import Operation, Result
from fuselt._operations.linear import Layer
from fuselt._problem.activations import IDENTITY, RELU
from fuselt._problem.sizes import (
    LARGEST_UNBUCKETED,
    ROWS,
    Dynamic,
    bucket_top,
    bucket_width,
    resolved,
    upper,
)
from fuselt._problem.views import dense_strides
from support import bfloat16, each, float16, float32
from support.arrays import span
from support.planning import MATMUL, NOT_ROWS, address_of, array, array_at, inspect
from support.planning_runs import seeded

LAYER = Layer(IDENTITY, None, False)
K, N = 16, 24


def read(x, *, operation=LAYER, exact=False, **others):
    """Return the checked call, its folded rows and its key, with no other size dynamic."""
    arrays, names = {"x": x, "weight": array(N, K), **others}, [*NOT_ROWS, *[ROWS] * exact]
    call, sizes, key = inspect(operation, arrays, exact=names)
    return call, sizes[ROWS], key


def key_of(x, **keywords):
    return read(x, **keywords)[2]


def inside(base, offset, *shape, dtype=float16, strides=None):
    """Return an array that starts `offset` of its elements after `base`."""
    strides = tuple(step * dtype.itemsize for step in strides or dense_strides(shape, 1))
    return array_at(address_of(base) + offset * dtype.itemsize, shape, dtype, strides)


class RefusalIsAResult(Layer):
    """A layer that raises nothing, so that a bad call has a key too."""

    def check(self, arrays):
        try:
            return super().check(arrays)
        except (TypeError, ValueError):
            return {"refused": Result((), float16)}


LEADING = [(), (0,), (1,), (8,), (2, 4), (33,), (40,), (41,), (5, 8), (8, 5), (1, 36), (2, 3, 6)]
LEADING += [(35,), (39,), (K,), (N,), (11, 9), (13, 11), (11, 11)]
TRAITS = {
    "is_present": [True, False],
    "leading": [None, *LEADING],  # None for the call's
    "extra_columns": [0, 1, 3],
    "dtype": [float16, bfloat16, float32],
    "offset": [0, 1, 2, 4, 8, 16],
    "gap": [0, 1, 8, -1, -2],  # after each row
    "outer_gap": [0, 8],
    "order": ["rows", "columns", "reversed", "repeated"],
    "is_in_out": [False, True],
}
NAMES = ("x", "weight", "bias", "residual", "out")


def operand_with(name, traits, leading, memory):
    own = {"weight": (N,), "bias": ()}.get(name, leading)
    own = own if traits["leading"] is None else traits["leading"]
    shape = (*own, (K if name in ("x", "weight") else N) + traits["extra_columns"])
    strides = list(dense_strides((*own, shape[-1] + traits["gap"]), 1))
    if len(shape) > 2:
        strides[0] += traits["outer_gap"]
    strides = {
        "rows": strides,
        "columns": dense_strides(shape[::-1], 1)[::-1],
        "reversed": [-step for step in strides[:-1]] + strides[-1:],
        "repeated": [0] * len(own) + strides[-1:],
    }[traits["order"]]
    base = memory if name == "out" or traits["is_in_out"] else array(1)
    return inside(base, traits["offset"], *shape, dtype=traits["dtype"], strides=strides)


def assert_describes(views, arrays, sizes):
    """At the call's own sizes each view is its array, and no size is past its bound."""
    for name, given in arrays.items():
        view = views[name]
        shape, strides = ([resolved(n, sizes) for n in each] for each in (view.shape, view.strides))
        assert all(n <= upper(size) for n, size in zip(shape, view.shape, strict=True))
        assert math.prod(shape) == given.size
        if given.size:
            assert span(0, shape, strides, 1) == span(0, given.shape, given.strides, 1)


def changed(random, traits, count):
    traits = {name: dict(own) for name, own in traits.items()}
    for _ in range(count):
        name, trait = random.choice(NAMES), random.choice(list(TRAITS))
        traits[name][trait] = random.choice(TRAITS[trait])
    return traits


def test_equal_keys_mean_equal_checked_calls():
    """A key that is in the cache is not checked again, so no bad call may have a good one's."""
    operation, seen, shared = RefusalIsAResult(IDENTITY, None, False), {}, set()
    plain = {name: {trait: values[0] for trait, values in TRAITS.items()} for name in NAMES}

    @seeded(60)
    def check(random):
        base, usual = changed(random, plain, random.randint(0, 4)), random.choice(LEADING)
        for _ in range(60):
            traits, memory = changed(random, base, random.randint(0, 2)), array(1)
            leading = random.choice([usual, random.choice(LEADING)])
            arrays = {
                name: operand_with(name, own, leading, memory)
                for name, own in traits.items()
                if own["is_present"] or name in operation.required
            }
            exact = random.choice([(), (), (), NOT_ROWS, [ROWS]])
            call, sizes, key = inspect(operation, arrays, exact=exact)
            is_refused, shape = "refused" in operation.check(arrays), arrays["x"].shape
            found = is_refused, call.views, call.new_results, call.overlapping, call.in_place
            assert_describes(call.views, arrays, sizes)
            first, first_shape = seen.setdefault(key, (found, shape))
            assert found == first, (leading, traits)
            if shape != first_shape:
                shared.add(key)

    check()
    assert len(shared) > 20  # keys that calls of different shapes had


def test_a_key_has_no_address_but_has_the_operation_and_the_options():
    key = key_of(array(40, K))
    assert key_of(array(40, K)) == key_of(array(40, K, offset=8)) == key
    assert key_of(array(40, K), operation=Layer(RELU, None, False)) != key
    with fuselt.options(allow_split_k=False):
        assert key_of(array(40, K)) != key


def test_each_alignment_has_its_own_key():
    readings = [read(array(40, K, offset=offset)) for offset in (1, 2, 4, 8)]
    assert [call.views["x"].base_alignment for call, _, _ in readings] == [2, 4, 8, 16]
    assert len({key for _, _, key in readings}) == 4


def test_the_row_counts_of_a_bucket_share_a_key_and_no_others_do():
    buckets = {}
    for rows in range(2, 1200):
        buckets.setdefault(key_of(array(rows, K)), []).append(rows)
    assert [set(map(bucket_top, counts)) for counts in buckets.values()] == [
        {top} for top in sorted(set(map(bucket_top, range(2, 1200))))
    ]


@hypothesis.given(st.integers(3, 2**40) | st.integers(2, 40).map(lambda power: 2**power + 1))
def test_the_key_s_buckets_are_the_planner_s(rows):
    top = bucket_top(rows)
    bottom = top - bucket_width(rows) + 1
    below, *within, above = (key_of(array(n, K)) for n in (bottom - 1, bottom, rows, top, top + 1))
    assert within == [within[0]] * 3
    assert below != within[0] != above


def test_rows_are_dynamic_unless_they_are_few_or_wanted_exactly():
    def rows_of(count, **keywords):
        call, _, _ = read(array(count, K), **keywords)
        assert call.views["out"].shape[0] == call.views["x"].shape[0]
        return call.views["x"].shape[0]

    assert rows_of(33) == Dynamic((ROWS,), 40)
    assert rows_of(33, exact=True) == 33
    assert rows_of(LARGEST_UNBUCKETED) == LARGEST_UNBUCKETED
    exact = [key_of(array(rows, K), exact=True) for rows in (33, 40)]
    assert len({key_of(array(40, K)), *exact}) == 3


def folding(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@folding(
    {
        "dense": ((5, 8, K), None, K, {}),
        "gaps between rows": ((5, 8, K), (160, 20, 1), 20, {}),
        "any stride on an axis of size 1": ((5, 1, 8, K), (8 * K, 3, K, 1), K, {}),
        "reversed rows": ((5, 8, K), (-8 * K, -K, 1), -K, {}),
        "one row repeated": ((5, 8, K), (0, 0, 1), 0, {}),
        "with out and a residual": ((5, 8, K), None, K, {"out": (5, 8, N), "residual": (5, 8, N)}),
        "with a residual that has no rows": ((5, 8, K), None, K, {"residual": (N,)}),
    }
)
def test_leading_axes_that_fold_into_rows(case):
    shape, strides, row_stride, others = case
    others = {name: array(*each) for name, each in others.items()}
    call, rows, key = read(array(*shape, strides=strides), **others)
    x = call.views["x"]
    assert (rows, x.shape, x.strides) == (40, (Dynamic((ROWS,), 40), K), (2 * row_stride, 2))
    matrices = {n: array(40, N) if each.ndim > 1 else each for n, each in others.items()}
    assert key == key_of(array(40, K, strides=(row_stride, 1)), **matrices)


@folding(
    {
        "a vector": ((K,), None, {}),
        "no rows": ((0, K), None, {}),
        "a gap between matrices": ((5, 8, K), (9 * K, K, 1), {}),
        "leading axes swapped": ((5, 8, K), (K, 5 * K, 1), {}),
        "by columns": ((40, K), (1, 40), {}),
        "rows that overlap": ((40, K), (K - 1, 1), {}),
        "a residual that is broadcast": ((5, 8, K), None, {"residual": ((8, N), None)}),
        "a residual of one row": ((40, K), None, {"residual": ((1, N), None)}),
        "out by columns": ((40, K), None, {"out": ((40, N), (1, 40))}),
    }
)
def test_leading_axes_that_stay_as_they_are(case):
    shape, strides, others = case
    others = {name: array(*own, strides=steps) for name, (own, steps) in others.items()}
    call, rows, _ = read(array(*shape, strides=strides), **others)
    assert (rows, call.views["x"].shape, call.views["out"].shape) == (0, shape, (*shape[:-1], N))


@pytest.mark.parametrize(("b", "rows"), [((K, N), 40), ((5, K, N), 0), ((K,), 0)])
def test_rows_fold_only_against_one_matrix(b, rows):
    assert inspect(MATMUL, {"a": array(5, 8, K), "b": array(*b)})[1][ROWS] == rows


@pytest.mark.parametrize(
    ("offset", "strides", "overlaps", "is_in_place"),
    [
        (0, None, True, True),
        (0, (N + 8, 1), True, False),
        (8, None, True, False),
        (40 * N - 1, None, True, False),
        (40 * N, None, False, False),
        (1 - 40 * N, None, True, False),
        (-40 * N, None, False, False),
        (79 * N - 1, (-N, 1), True, False),
        (79 * N, (-N, 1), False, False),
    ],
)
def test_overlap_is_found_to_the_element(offset, strides, overlaps, is_in_place):
    out = array(40, N)
    residual, apart = (inside(base, offset, 40, N, strides=strides) for base in (out, array(1)))
    call, _, key = read(array(40, K), residual=residual, out=out)
    assert call.overlapping == ({"residual"} if overlaps else set())
    assert call.in_place == ({"residual": "out"} if is_in_place else {})
    assert (key != key_of(array(40, K), residual=apart, out=out)) == overlaps


def test_only_a_residual_of_out_s_own_type_stays_in_place():
    out = array(40, K)
    call, _, _ = read(out, weight=array(K, K), out=out)
    assert (call.overlapping, call.in_place) == ({"x"}, {})
    call, _, _ = read(
        array(40, K), weight=array(K, K), residual=inside(out, 0, 40, K, dtype=bfloat16), out=out
    )
    assert (call.overlapping, call.in_place) == ({"residual"}, {})


def test_inputs_may_share_memory_and_an_empty_array_overlaps_nothing():
    x = array(N, K)
    assert read(x, weight=x, out=array(N, N))[0].overlapping == set()
    assert read(array(0, K), weight=x, out=inside(x, 8, 0, N))[0].overlapping == set()


@dataclass(frozen=True)
class Many(Operation):
    """Forty operands. It is only ever read."""

    name = "many"
    operands = have_rows = (*(f"input_{index}" for index in range(39)), "out")
    required = ("input_0",)
    written = ("out",)
    plan = compute = None

    def check(self, arrays):
        return {}


@each("leading", [(40,), (2, 2, 2, 5)])
def test_each_of_forty_operands_is_read_and_is_in_the_key(leading):
    arrays = {name: array(*leading, 8 + index) for index, name in enumerate(Many.operands)}
    call, sizes, key = inspect(Many(), arrays, exact=NOT_ROWS)
    assert sizes[ROWS] == math.prod(leading)
    assert {name: view.shape[1] for name, view in call.views.items()} == {
        name: each.shape[-1] for name, each in arrays.items()
    }
    keys = [key]
    for name in Many.operands[1:-1]:
        shape = arrays[name].shape
        for other in (None, array(*shape, offset=1), inside(arrays["out"], 0, *shape)):
            call, _, key = inspect(Many(), arrays | {name: other}, exact=NOT_ROWS)
            keys.append(key)
        assert call.overlapping == {name}
    assert len(set(keys)) == len(keys)


def test_a_key_says_which_operands_are_present():
    keys = {
        inspect(Many(), {"input_0": array(40, 8), name: array(40, 8)})[2]
        for name in Many.operands[1:]
    }
    assert len(keys) == 39
