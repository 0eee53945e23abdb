"""What `fuselt.matmul_chain` must give, and a checked call of it."""

import numpy as np

import fuselt
from support.arrays import guarded_allocations
from support.bounds import Bounded, assert_within, product
from support.data import widen
from support.expected import arithmetic_of, expect_matmul, promote
from support.formulas import expect_formula, run_guarded, stored
from support.reductions import exact_values


def _finite_sizes(array):
    return np.where(np.isfinite(array), np.abs(array), 0)


@np.errstate(all="ignore")
def expect_chain(a, b, v, *, use=None, exact=True, out_dtype=None, **terms):
    """Bound two `matmul` calls. `exact` promises that the first rounds only when it stores."""
    first_type = promote(a.dtype, b.dtype)
    matrices = promote(first_type, v.dtype)
    dtype = np.dtype(out_dtype or matrices)
    if exact:
        first = Bounded.exactly(exact_values(a, b, use=use, **terms).astype(first_type))
    else:
        first = expect_formula(use, a, b, **terms) if use else expect_matmul(a, b, **terms)
    arithmetic, v = arithmetic_of(matrices, dtype), widen(v)
    second = product(first.value, v, arithmetic)
    if not exact:
        carried = product(first.error, np.abs(v), arithmetic)
        return stored(second.loosened(carried.value + carried.error), dtype)
    # No order of summation rounds whole numbers whose total fits the accumulator.
    left, right = _finite_sizes(first.value), _finite_sizes(v)
    are_whole = not (np.any(left % 1) or np.any(right % 1))
    is_exact = are_whole & (left @ right < 1 / arithmetic.addition)
    return stored(Bounded(second.value, np.where(is_exact, 0, second.error)), dtype)


def check_chain(backend, a, b, v, *, use=None, bias=None, layouts=None, exact=True, **settings):
    """Check `fuselt.matmul_chain`; `settings` may have `alpha` and `out_dtype`.

    Return the `Explanation`. By default `b` is stored as a layer's weight is.
    """
    expected = expect_chain(a, b, v, use=use, bias=bias, exact=exact, **settings)
    operands, like = {"a": a, "b": b, "v": v, "bias": bias}, (expected.value.shape, expected.dtype)
    layouts = {"b": "transposed", **(layouts or {})}
    if "out" in layouts:
        settings.pop("out_dtype", None)  # the type of `out` says it
    with guarded_allocations(backend):
        got, plan = run_guarded(
            backend, fuselt.matmul_chain, operands, use, layouts, like, settings
        )
    assert_within(got, expected)
    return plan
