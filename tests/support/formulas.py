"""Users' formulas and reductions: running error bounds, random formulas, and checked calls."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from unittest import mock

import numpy as np
import pytest
from scipy import special

import fuselt
from fuselt._backends.direct import Direct, DirectConfig
from fuselt._backends.hopper import Hopper
from fuselt._backends.skinny import Skinny
from fuselt._dispatch.cache import forget_plans
from support import gpu
from support.arrays import Arena, blank, fetch
from support.backends import BACKENDS, Backend, backend_parameters
from support.bounds import Arithmetic, Bounded, assert_within, epsilon, product, working_type
from support.data import float64, widen
from support.expected import arithmetic_of, promote
from support.routes import assert_takes

REDUCTIONS = ("sum", "max", "min", "logsumexp", "argmax", "argmin")

# What no option can force: the backend that offers to do every product, and its config.
_PROPOSALS = {
    "skinny": (Skinny, Skinny.Config()),
    "direct": (Direct, DirectConfig()),
    "tiled": (Direct, DirectConfig("64x64/1")),
}


@dataclasses.dataclass(frozen=True)
class Kernel(Backend):
    """One kernel of ours, which takes all that it can. `tile` replaces that of "tiled"."""

    tile: str | None = None

    @contextlib.contextmanager
    def forced(self):
        if self.name == "tiled" and gpu.capability() < 80:
            pytest.skip("the tiled kernel needs compute capability 8.0")
        owner, config = _PROPOSALS[self.name]
        offers = {Skinny: None, Direct: None, Hopper: None}
        offers[owner] = DirectConfig(self.tile) if self.tile else config
        with contextlib.ExitStack() as stack:
            for each, offer in offers.items():
                stack.enter_context(mock.patch.object(each, "propose", return_value=offer))
            stack.callback(forget_plans)
            forget_plans()
            yield


@pytest.fixture(params=backend_parameters(*BACKENDS, *_PROPOSALS))
def backend(request):
    """The fixture of that name, for which `@on` may also name "skinny", "direct" and "tiled"."""
    chosen = (Kernel if request.param in _PROPOSALS else Backend)(request.param)
    with chosen.forced():
        yield chosen


def _assert_launches(backend, plan, by_backend):
    """Check that our kernels in an `Explanation` include one of each set for the backend."""
    if not backend.on_gpu:
        assert plan.backend == "host"
        return
    launched = set(re.findall(r"fuselt_([a-z_]*[a-z])\b", str(plan)))

    def in_the_kernels_of_its_backend(_):
        return all(launched & set(names.split()) for names in by_backend.get(backend.name, ()))

    assert_takes(plan, in_the_kernels_of_its_backend)


def assert_fuses(backend, plan):
    """A kernel of ours does it all in one launch, and the library leaves the formula to a pass."""
    ours = {name: [name] for name in ("hopper", "direct", "tiled", "reference")}
    ours["skinny"] = ["gemv small_k small_k_mma"]
    passes = {name: ["apply_epilogue"] for name in ("cublaslt", "gemm")}
    _assert_launches(backend, plan, ours | passes)

    def in_one_launch(plan):
        return plan.fused and plan.scratch_bytes == 0

    assert_takes(plan, *[in_one_launch] * (backend.name in ours))


def assert_reduces(backend, plan):
    """Check which of the three kernels makes the partial results."""
    first = dict.fromkeys(("cublaslt", "gemm", "reference"), "reduce_rows")
    first |= {"hopper": "hopper_reduce", "tiled": "tiled_reduce"}
    _assert_launches(backend, plan, {name: [kernel] for name, kernel in first.items()})


# CUDA and NumPy document up to 5 ulp, to which the error of the float64 reference is added.
FUNCTION_ULPS = 8
_EXACT = ("negative", "absolute", "maximum", "minimum", "sign", "floor")
_ULPS = dict.fromkeys(_EXACT, 0) | dict.fromkeys(("add", "subtract", "multiply"), 1)
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_NEAR_A_ZERO = 1e-12  # the absolute error of a float32 sine or cosine of a huge angle


def _share(difference):
    return (np.sign(difference) + 1) * 0.5


# From the terms, the derivative by each.
_PARTIALS = {
    "negative": lambda _: (-1,),
    "absolute": lambda x: (np.sign(x),),
    "add": lambda *_: (1, 1),
    "subtract": lambda *_: (1, -1),
    "multiply": lambda a, b: (b, a),
    "divide": lambda a, b: (1 / b, -(a / b) / b),
    "maximum": lambda a, b: (_share(a - b), _share(b - a)),
    "minimum": lambda a, b: (_share(b - a), _share(a - b)),
    "hypot": lambda a, b: (a / np.hypot(a, b), b / np.hypot(a, b)),
    "logaddexp": lambda a, b: (np.exp(-np.logaddexp(0, b - a)), np.exp(-np.logaddexp(0, a - b))),
    "floor": lambda _: (0,),
    "sqrt": lambda x: (0.5 / np.sqrt(x),),
    "exp": lambda x: (np.exp(x),),
    "log": lambda x: (1 / x,),
    "log1p": lambda x: (1 / (1 + x),),
    "sin": lambda x: (np.cos(x),),
    "cos": lambda x: (-np.sin(x),),
    "tanh": lambda x: (1 / (np.cosh(x) * np.cosh(x)),),
    "arctan": lambda x: (1 / (1 + x * x),),
    "erf": lambda x: (2 / math.sqrt(math.pi) * np.exp(-x * x),),
}


class Tracked(np.lib.mixins.NDArrayOperatorsMixin):
    """Float64 values, with a running bound on the error of computing them in the type `work`.

    A condition's error is 1 where it could go either way. `slope` is the derivative by one input.
    """

    def __init__(self, value, error, work, slope=None):
        self.value, self.work, self.slope = value, work, slope
        self.error = np.where(np.isnan(error), np.inf, error)

    @classmethod
    def of(cls, term, work):
        """Return a constant or a parameter, which is converted to `work`."""
        if isinstance(term, Tracked):
            return term
        value = widen(term)
        return cls(value, np.abs(widen(value.astype(work)) - value), work)

    def __array_ufunc__(self, ufunc, _, *terms):
        name, terms = ufunc.__name__, [Tracked.of(term, self.work) for term in terms]
        value = ufunc(*(term.value for term in terms))
        if value.dtype == bool:
            doubt = sum(term.error for term in terms)
            is_near = name not in _COMPARISONS or np.abs(terms[0].value - terms[1].value) <= doubt
            return Tracked(value, 1.0 * ((doubt > 0) & is_near), self.work)
        # The errors are small enough that a function strays furthest at a corner of their box.
        corners = itertools.product(*((t.value - t.error, t.value + t.error) for t in terms))
        error = functools.reduce(np.maximum, (np.abs(ufunc(*each) - value) for each in corners))
        info, ulps = np.finfo(self.work), _ULPS.get(name, FUNCTION_ULPS)
        error = error + ulps * (info.eps * (np.abs(value) + error) + info.smallest_subnormal)
        error = error + _NEAR_A_ZERO * (name in ("sin", "cos") and self.work != float64)
        if all(term.slope is None for term in terms):
            return Tracked(value, error, self.work)
        partials = _PARTIALS[name](*(Tracked(t.value, t.error, self.work) for t in terms))
        parts = [t.slope * p for t, p in zip(terms, partials, strict=True) if t.slope is not None]
        return Tracked(value, error, self.work, sum(parts[1:], parts[0]))

    def __array_function__(self, function, _, terms, __):
        assert function is np.where
        chosen, yes, no = (Tracked.of(term, self.work) for term in terms)
        either = np.abs(yes.value - no.value) + yes.error + no.error
        error = np.where(chosen.error > 0, either, np.where(chosen.value, yes.error, no.error))
        slope = None
        if yes.slope is not None or no.slope is not None:
            slope = np.where(chosen, *(0 if t.slope is None else t.slope for t in (yes, no)))
        return Tracked(np.where(chosen.value, yes.value, no.value), error, self.work, slope)


@np.errstate(all="ignore")
def stored(bounded, dtype):
    """Round a `Bounded`, which may overflow. What is not finite must then be matched exactly."""
    value, error = np.broadcast_arrays(bounded.value, bounded.rounded(dtype).error)
    least = np.maximum(np.abs(value) - bounded.error, 0).astype(dtype)
    most = (np.abs(value) + bounded.error).astype(dtype)
    value = np.where(np.isinf(widen(least)), value * np.inf, value)
    error = np.where(np.isfinite(widen(most)), error, np.inf)
    return Bounded(value, np.where(np.isfinite(value), error, 0), dtype)


class Use:
    """A function for `fuselt.activation`, with numbers or NumPy arrays for its parameters."""

    def __init__(self, function, /, *, gated=False, **values):
        self.function, self.gated, self.values = function, gated, values
        self.arrays = {n: each for n, each in values.items() if isinstance(each, np.ndarray)}

    def bound(self, arrays):
        """Return the activation, with its arrays taken from `arrays`."""
        formula = fuselt.activation(self.function, gated=self.gated)
        return formula(**self.values | {name: arrays[name] for name in self.arrays})

    def on(self, backend):
        """Return the activation, with copies of its arrays that the backend can use."""
        return self.bound({name: backend.put(each) for name, each in self.arrays.items()})

    @np.errstate(all="ignore")
    def _tracked(self, z, work, *, by=None, step=0.0):
        parts = (np.split(a, 2, -1) if self.gated else [a] for a in (z.value, z.error))
        sums = [Tracked(value, error, work) for value, error in zip(*parts, strict=True)]
        if by is not None:
            slope = None if step else Tracked.of(1, work)
            sums[by] = Tracked(sums[by].value + step, sums[by].error, work, slope)
        values = {name: Tracked.of(each, work) for name, each in self.values.items()}
        return Tracked.of(self.function(*sums, **values), work), np.zeros(sums[0].value.shape)

    def value(self, z, work):
        """Bound the formula at the `Bounded` sums."""
        y, zeros = self._tracked(z, work)
        return Bounded(y.value + zeros, y.error + zeros)

    @np.errstate(all="ignore")
    def slopes(self, z, work, step=2.0**-24):
        """Bound its derivatives at exact sums, by central differences.

        The derivative lies between the two one-sided differences. The chain rule serves only to
        bound the rounding errors of a computation in `work`.
        """
        values, errors = [], []
        for by in range(1 + self.gated):
            y, zeros = self._tracked(z, work, by=by)
            low, high = (self._tracked(z, float64, by=by, step=h)[0] for h in (-step, step))
            spread = np.abs(high.value - 2 * y.value + low.value) + 2 * (low.error + high.error)
            values.append((high.value - low.value) / (2 * step) + zeros)
            errors.append(spread / step + (0 if y.slope is None else y.slope.error) + zeros)
        return Bounded(np.concatenate(values, -1), np.concatenate(errors, -1))


@np.errstate(all="ignore")
def sums_of(a, b, result, *, alpha=1.0, bias=None, c=None, beta=1.0):
    """Bound `z`, which nothing rounds to the result's type."""
    pairs = [(1, bias), (beta, c)]
    addends = [(scale, each.astype(result)) for scale, each in pairs if each is not None]
    arithmetic = arithmetic_of(promote(a.dtype, b.dtype), result)
    return product(a, b, arithmetic, alpha=alpha, addends=addends)


def expect_formula(use, a, b, *, residual=None, out_dtype=None, **terms):
    """Bound `use` of the sums of `a @ b` and the `terms` of `sums_of`, plus a residual."""
    matrices = promote(a.dtype, b.dtype)
    dtype = np.dtype(out_dtype or matrices)
    work = working_type(matrices, dtype)
    y = use.value(sums_of(a, b, dtype, **terms), work)
    if residual is not None:
        y = stored(stored(y, dtype) + Bounded.exactly(residual.astype(dtype)), work)
    return stored(y, dtype)


def _run(backend, call, operands, use, layouts, like, settings):
    """Make a call between guard bytes. Return its result and its `Explanation`."""
    if "out" in (layouts or {}):
        operands = operands | {"out": blank(*like)}
    arena = Arena(backend, operands | (use.arrays if use else {}), layouts)
    arguments = settings | {name: arena[name] for name in operands}
    if use:
        arguments["activation"] = use.bound(arena.arrays)
    result, plan = call(**arguments), fuselt.explain(call, **arguments)
    if "out" in operands:
        assert result is arena["out"]
        return arena.assert_unchanged(but=["out"])["out"], plan
    assert result.flags.c_contiguous
    arena.assert_unchanged()
    return fetch(result), plan


def check_layer(backend, use, x, weight, bias=None, *, residual=None, layouts=None, **settings):
    """Check `fuselt.linear` as `check_linear` does. Return the `Explanation`."""
    expected = expect_formula(use, x, weight.T, bias=bias, residual=residual, **settings)
    operands = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    like = expected.value.shape, expected.dtype
    got, plan = _run(backend, fuselt.linear, operands, use, layouts, like, settings)
    assert_within(got, expected)
    return plan


def check_product(backend, use, a, b, *, bias=None, c=None, layouts=None, **settings):
    """Check `fuselt.matmul` likewise."""
    expected = expect_formula(use, a, b, bias=bias, c=c, **settings)
    operands, like = {"a": a, "b": b, "bias": bias, "c": c}, (expected.value.shape, expected.dtype)
    got, plan = _run(backend, fuselt.matmul, operands, use, layouts, like, settings)
    assert_within(got, expected)
    return plan


def gradient_of_sums(backend, activation, z, dy):
    """Return the result and the gradient of `z`, from a layer whose `x` is the identity."""
    x, weight, dy = backend.put_all(np.eye(len(z), dtype=z.dtype), z.T.copy(), dy)
    y, backward = fuselt.linear_vjp(x, weight, activation=activation)
    return fetch(y), fetch(backward(dy, needs="weight").weight).T


def check_gradient(backend, use, z, dy):
    """Check `fuselt.linear_vjp` at the sums `z`. Return the bound on their gradient."""
    exact, work = Bounded.exactly(z), working_type(z.dtype)
    y, dz = gradient_of_sums(backend, use.on(backend), z, dy)
    assert_within(y, stored(use.value(exact, work), z.dtype), "y")
    with np.errstate(all="ignore"):
        expected = use.slopes(exact, work) * Bounded.exactly(np.tile(dy, 1 + use.gated))
    expected = stored(stored(expected, work), z.dtype)
    assert_within(dz, expected, "the gradient")
    return expected


@np.errstate(all="ignore")
def assert_reduced(array, y, reduction, work, dtype=None):
    """Check a reduction, in any order and in the type `work`, of the `Bounded` rows `y`."""
    got, count = fetch(array), y.value.shape[-1]
    doubts = np.where(np.isfinite(y.value), y.error, 0)
    doubt = doubts.max(-1, initial=0)
    if reduction.startswith("arg"):
        best = getattr(np, reduction)(y.value, -1)
        assert (got.dtype, got.shape) == (np.int64, best.shape)
        assert np.all((got >= 0) & (got < count))
        theirs, ours = (np.take_along_axis(y.value, i[..., None], -1)[..., 0] for i in (got, best))
        is_as_good = (doubt > 0) & (np.abs(theirs - ours) <= 2 * doubt)
        np.testing.assert_array_equal(got, np.where(is_as_good, got, best))
        return
    if reduction == "sum":
        total = product(y.value, np.ones(count), Arithmetic(epsilon(work)))
        rounding = count * epsilon(work) * (np.abs(y.value) + doubts).sum(-1)
        value, error = total.value, np.where(doubt > 0, doubts.sum(-1) + rounding, total.error)
    elif reduction == "logsumexp":
        # Each element may cost an addition and a rescaling, and the last sum is rounded.
        value = special.logsumexp(y.value, -1) if count else np.full(doubt.shape, -np.inf)
        error = doubt + epsilon(work) * (4 * count + 4 * FUNCTION_ULPS + 2 * np.abs(value))
    else:
        value, error = getattr(np, reduction)(y.value, -1), doubt
    value, dtype = np.asarray(value), np.dtype(dtype or work)
    expected = Bounded(value, np.where(np.isfinite(value), error, 0), dtype)
    assert_within(got, expected if dtype == work else stored(expected, dtype))


def check_reduce(backend, a, b, reduction, *, use=None, bias=None, layouts=None, **settings):
    """Check `fuselt.matmul_reduce`; `settings` may have `alpha`. Return the `Explanation`."""
    work = working_type(promote(a.dtype, b.dtype))
    y = sums_of(a, b, work, bias=bias, **settings)
    y = use.value(y, work) if use else y
    like = y.value.shape[:-1], np.int64 if reduction.startswith("arg") else work
    operands, settings = {"a": a, "b": b, "bias": bias}, settings | {"reduction": reduction}
    got, plan = _run(backend, fuselt.matmul_reduce, operands, use, layouts, like, settings)
    assert_reduced(got, y, reduction, work)
    return plan


# Each is finite wherever its terms are, though the untaken branch of a `where` may not be.
_STEPS = (
    "-{a}",
    "abs({a})",
    "{a} + {b}",
    "{a} - {b}",
    "{a} * np.tanh({b})",
    "{c} * {a} + {b}",
    "{a} / (1 + {b} * {b})",
    "np.sin({c} * {a})",
    "np.cos({a}) * {b}",
    "np.arctan({a})",
    "special.erf({a})",
    "np.exp(-abs({a}))",
    "np.log1p({a} * {a})",
    "np.sqrt(1 + {a} * {a})",
    "np.hypot({a}, 1 + abs({b}))",
    "np.logaddexp({a}, {b})",
    "np.maximum({a}, {b})",
    "np.minimum({a}, {c})",
    "np.floor({a}) * 0.25 + {b}",
    "np.where({a} > {c}, {a}, {b})",
    "np.where(({a} < {c}) & ~({b} >= 1) | ({a} > 2), {b}, {c} * {a})",
    "np.where({a} > 0.25, np.log({a}), {b})",
    "np.where({a} < 0.125, {b}, np.sqrt({a}))",
)


def draw_use(random, shape, dtypes, *, gated=False):
    """Return a random formula with its parameters, for a result of this shape."""
    rng, values = np.random.default_rng(random.getrandbits(32)), {}
    for name in ("p", "q", "r")[: random.randint(0, 3)]:
        axes = shape[random.choice([0, 0, random.randint(0, len(shape))]) :]
        array = rng.standard_normal([random.choice([size, size, 1]) for size in axes])
        is_array = random.random() < 0.7
        values[name] = array.astype(random.choice(dtypes)) if is_array else random.uniform(-2, 2)
    inputs = [*(("gate", "up") if gated else ("z",)), *values]
    names, lines = [*inputs], [f"def drawn({', '.join(inputs)}):", f"t0 = {' - '.join(inputs)}"]
    for index in range(random.randint(3, 8)):
        terms = {"a": f"t{index}", "b": random.choice(names), "c": round(random.uniform(-2, 2), 3)}
        lines.append(f"t{index + 1} = {random.choice(_STEPS).format(**terms)}")
        names.append(terms["a"])
    source = "\n    ".join([*lines, f"return t{index + 1}"])
    print(source)  # pytest shows it after a failure
    namespace = {"np": np, "special": special}
    exec(source, namespace)
    return Use(namespace["drawn"], gated=gated, **values)


def hard_rows(n=2101):
    """Return rows of ties, zeros, infinities and NaN, within tiles and groups and across them."""
    rng, inf, nan = np.random.default_rng(0), np.inf, np.nan
    places = [(0, 1), (1, 2), (7, 8), (9, 16), (63, 64), (70, 300), (1023, 1024), (1030, 2050)]
    places += [(n - 2, n - 1), (5, n - 1)]
    rows = [np.full(n, value) for value in (0.0, -0.0, 3.0, inf, -inf, nan, -1000.0, 1000.0)]
    for first, second in places:
        for sign in (1, -1):
            for rest, pair in [
                (rng.integers(-4, 5, n), (9, 9)),
                (-rng.integers(1, 5, n), (-0.0, 0.0)),
                (-rng.integers(1, 5, n), (0.0, -0.0)),
                (rng.integers(-4, 5, n), (nan, nan)),
                (rng.integers(-4, 5, n), (inf, nan)),
                (rng.integers(-4, 5, n), (nan, inf)),
                (rng.integers(-4, 5, n), (inf, inf)),
                (rng.integers(-4, 5, n), (inf, -inf)),
                (np.full(n, -inf), (-inf, -1000)),
                (np.full(n, -1000), (1000, 999)),
            ]:
                row = rest.astype(float64)
                row[[first, second]] = pair
                rows.append(sign * row)
    return np.array(rows)
