"""What `fuselt.matmul_topk` must give, a checked call of it, and rows that are hard to search."""

import numpy as np

import fuselt
from support.arrays import Arena, fetch, guarded_allocations
from support.bounds import Bounded, assert_equal, assert_within, working_type
from support.expected import promote
from support.formulas import sums_of
from support.reductions import exact_values


def ranking(values, largest):
    """Order the last axis from the best, with NaN as the greatest. Ties keep their order."""
    is_nan = np.isnan(values)
    numbers = np.where(is_nan, 0, values)
    return np.lexsort((-numbers, ~is_nan) if largest else (numbers, is_nan))


def assert_best(results, rows, k, dtype, *, largest=True):
    """Check values and indices against a stable sort of `rows`. Zeros may have either sign."""
    (values, indices), best = map(fetch, results), ranking(rows, largest)[..., :k]
    assert (values.dtype, values.shape) == (dtype, best.shape)
    np.testing.assert_array_equal(indices, best.astype(np.int64), strict=True)
    assert_equal(values, np.take_along_axis(rows, best, -1), "the values")


def assert_nearly_best(results, y, k, dtype, *, largest=True):
    """Check that the results are the best `k` of some finite rows within the `Bounded` `y`."""
    values, indices = map(fetch, results)
    assert (indices.dtype, indices.shape) == (np.int64, (*y.value.shape[:-1], k))
    assert indices.min() >= 0
    chosen = y.map(lambda array: np.take_along_axis(array, indices, -1))
    assert_within(values, Bounded(chosen.value, chosen.error, dtype), "the values")
    sign, is_left_out = 1 if largest else -1, np.ones(y.value.shape, bool)
    np.put_along_axis(is_left_out, indices, False, -1)
    assert np.all((~is_left_out).sum(-1) == k), "an index repeats"
    steps = sign * np.diff(values)
    assert np.all((steps < 0) | ((steps == 0) & (np.diff(indices) > 0))), "they are not in order"
    is_better = sign * y.value - y.error > sign * values[..., -1:]
    assert not np.any(is_left_out & is_better), "a better column is left out"


def check_topk(
    backend, a, b, k, *, largest=True, use=None, bias=None, layouts=None, exact=True, alpha=1.0
):
    """Check `fuselt.matmul_topk`, and return the `Explanation`.

    `exact` promises that no value is rounded. By default `b` is stored as a layer's weight is.
    """
    operands = {"a": a, "b": b, "bias": bias}
    layouts = {"b": "transposed", **(layouts or {})}
    arena = Arena(backend, operands | (use.arrays if use else {}), layouts)
    arguments = {name: arena[name] for name in operands} | {"k": k, "largest": largest}
    arguments |= {"alpha": alpha, "activation": use.bound(arena.arrays) if use else None}
    with guarded_allocations(backend):
        results = fuselt.matmul_topk(**arguments)
    arena.assert_unchanged()
    assert all(isinstance(each, backend.xp.ndarray) and each.flags.c_contiguous for each in results)
    work = working_type(promote(a.dtype, b.dtype))
    if exact:
        rows = exact_values(a, b, use=use, bias=bias, alpha=alpha)
        assert_best(results, rows, k, work, largest=largest)
    else:
        y = sums_of(a, b, work, bias=bias, alpha=alpha)
        assert_nearly_best(results, use.value(y, work) if use else y, k, work, largest=largest)
    return fuselt.explain(fuselt.matmul_topk, **arguments)


def draw_rows(rng, m, n):
    """Return rows full of ties, in which NaN, infinities and zeros are rare or common."""
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0])
    rows = np.empty((m, n))
    for row in rows:
        low = rng.integers(-9, 3)
        row[:] = rng.integers(low, low + rng.choice([1, 3, 9, 1000]), n)
        is_special = rng.random(n) < rng.choice([0, 3 / n, 30 / n, 0.5, 1 - 5 / n, 1])
        row[is_special] = rng.choice(rng.choice(specials, rng.integers(1, 5)), is_special.sum())
    return rows


def ordered_rows(n):
    """Return rows that are sorted, in steps or in teeth, both ways, and one that is level."""
    ramp = np.arange(n, dtype=np.float64)
    rising = np.array([ramp, ramp // 7, ramp // 300, ramp % 64, ramp % 1000, abs(ramp - n // 2)])
    return np.array([*rising, *-rising, np.full(n, 3.0)])
