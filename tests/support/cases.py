"""Whole calls as plain values, and a Hypothesis strategy for them.

A `Case` prints as the expression that makes it, so `Case(...).check()` repeats a failure.
"""

import dataclasses
import itertools
import math
import random

import numpy as np
from hypothesis import strategies as st

import fuselt
from support.activations import GATED, POINTWISE
from support.arrays import Layout
from support.backends import Backend
from support.checks import check_linear, check_matmul, check_vjp
from support.data import integers, normal, weight_scale
from support.expected import result_shape

REAL = ["float16", "bfloat16", "float32", "float64"]
EDGES = [1, 0, 2, 3, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 40, 63, 64, 65, 72, 127, 128, 129, 136]
ACTIVATIONS = [None] * 6 + ["relu"] * 3 + [*POINTWISE, *GATED, ("leaky_relu", -0.25)]
OPTIONS = [
    {"allow_fp16_accumulation": True},
    {
        "allow_fp16_reduced_precision_reduction": True,
        "allow_bf16_reduced_precision_reduction": True,
    },
    {"fp32_precision": "tf32"},
    {"fp32_precision": "bf16x3"},
    {"sm_carveout": 24},
    {"workspace_bytes": 0},
    {"workspace_bytes": 2**16, "allow_fp16_accumulation": True},
]


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array, apart from its values."""

    shape: tuple[int, ...]
    dtype: str
    layout: Layout | None = None
    repeated_axis: int | None = None  # which has a stride of zero

    def values(self, seed, exact, scale):
        values = (integers if exact else normal)(self.shape, self.dtype, seed, scale=scale)
        if self.repeated_axis is None or values.size == 0:
            return values
        return np.broadcast_to(values.take([0], self.repeated_axis), self.shape)


@dataclasses.dataclass(frozen=True)
class Case:
    """One call: `linear`, `Linear`, `matmul` or `linear_vjp`."""

    call: str
    backend: str
    operands: dict[str, Operand]
    settings: dict
    out: Layout | None
    options: dict
    exact: bool
    seed: int

    def check(self):
        backend, values = Backend(self.backend), {"bias": None}
        layouts = {name: operand.layout for name, operand in self.operands.items()}
        if self.out is not None:
            layouts["out"] = self.out
        k = next(iter(self.operands.values())).shape[-1]
        for index, (name, operand) in enumerate(self.operands.items()):
            scale = weight_scale(k) if name in ("weight", "b") else 1.0
            values[name] = operand.values((self.seed, index), self.exact, scale)
        check = {"matmul": check_matmul, "linear_vjp": check_vjp}.get(self.call, check_linear)
        prepared = {"prepared": True} if self.call == "Linear" else {}
        with backend.forced(), fuselt.options(**self.options):
            check(backend, **values, **self.settings, **prepared, layouts=layouts)


class _Drawer:
    """Draws the parts of one case. The simplest choice always comes first, for shrinking."""

    def __init__(self, between):
        self.between = between
        self.tidy = not self.chance(6)  # otherwise few cases would reach the aligned kernels

    def pick(self, choices):
        return choices[self.between(0, len(choices) - 1)]

    def chance(self, tenths):
        return self.between(0, 9) >= 10 - tenths

    def size(self):
        if self.tidy and self.chance(7):
            return 8 * self.between(1, 20)
        return self.pick(EDGES) if self.chance(5) else self.between(1, 100)

    def sizes(self):
        """Return M, K and N, and whether they are small enough to have batches too."""
        m, k, n, kind = self.size(), self.size(), self.size(), self.between(0, 99)
        if kind < 84:
            return m, k, n, True
        if kind < 92:  # a long sum, often just past a multiple of 64
            return m % 41, 64 * self.between(8, 100) + self.pick([8, 16, 0, 1, 37]), n % 41, False
        if kind < 95:
            return m % 10, k + 64, 1024 + 3 * n, False
        if kind < 98:
            return 512 + 3 * m, k + 64, n % 10, False
        if kind < 99 or self.chance(8):
            return 8192 + m, k % 33, 8 * (n % 4) + self.chance(3), False
        return 2048 + m, 900 + k, 900 + n, False  # large enough to be padded

    def batch(self):
        return tuple(self.pick([2, 1, 3] * 5 + [0]) for _ in range(self.pick([0, 0, 1, 1, 2, 3])))

    def broadcastable(self, shape):
        if not self.chance(4):
            return shape
        kept = shape[self.between(0, len(shape)) :]
        return tuple(1 if self.chance(3) else size for size in kept)

    def layout(self, ndim):
        axes, ones = tuple(range(ndim)), (1,) * ndim
        if self.tidy or not self.chance(6):
            order = axes[:-2] + axes[-2:][::-1] if self.chance(3) else axes
            return Layout(order, ones, gap=self.pick([0, 0, 0, 8]))
        order = self.pick(list(itertools.permutations(axes))) if self.chance(4) else axes
        steps = tuple(self.pick([1, 1, -1, 2, -2]) for _ in axes) if self.chance(4) else ones
        return Layout(order, steps, self.pick([0, 0, 1, 2, 4, 8]), self.pick([0, 0, 1, 2, 3, 4, 8]))

    def operand(self, shape, dtype, *, written=False):
        repeated = shape and not (written or self.tidy) and self.chance(1)
        axis = self.between(0, len(shape) - 1) if repeated else None
        return Operand(shape, dtype, self.layout(len(shape)), axis)

    def types(self, call):
        """Return the dtypes of the two matrices and the other operands, and the settings."""
        dtype, kind = self.pick(REAL[:3] * 2 + REAL[3:]), self.between(0, 19)
        if call == "linear_vjp" or kind < 16:
            return [dtype] * 3, {"activation": self.pick(ACTIVATIONS)}
        if kind < 17:
            return [self.pick(["complex64", "complex128"])] * 3, {}
        # Each combination of types and activation compiles kernels of its own, so these are few.
        settings = {"activation": self.pick([None, "relu", "swiglu"])}
        if kind < 18:
            return [self.pick(REAL[:2])] * 3, {**settings, "out_dtype": "float32"}
        return [self.pick(REAL) for _ in range(3)], {
            **settings,
            "out_dtype": self.pick([None, *REAL]),
        }

    def options(self, call, backend, dtypes):
        choices = list(OPTIONS)
        if backend != "gemm":
            choices.append({"allow_split_k": False})
            if call in ("linear", "Linear") and dtypes[0] in REAL:
                choices.append({"batch_invariant": True})
        return self.pick(choices) if self.chance(3) else {}


class _TiledDrawer(_Drawer):
    """Draws what `hopper` takes, in sizes of several tiles, for a GPU that has few blocks free."""

    def size(self):
        return 8 * self.between(8, 100) + (0 if self.tidy else self.pick([0, 1, 3, 4, 7]))

    def sizes(self):
        return self.size(), self.size(), self.size(), True

    def batch(self):
        return self.pick([(), (), (), (2,), (3,), (2, 2)])

    def types(self, call):
        settings = {"activation": self.pick(ACTIVATIONS)}
        if call != "linear_vjp" and self.chance(2):
            settings["out_dtype"] = "float32"
        return [self.pick(REAL[:2] * 3 + ["float32"])] * 3, settings

    def options(self, call, backend, dtypes):
        carveout = self.pick([0, 120, 127, 10_000])
        return {"sm_carveout": carveout, "fp32_precision": self.pick(["tf32", "bf16x3"])}


def _matmul_operands(drawer, sizes, batch, dtypes, settings):
    m, k, n = sizes
    first, second = (*drawer.broadcastable(batch), m, k), (*drawer.broadcastable(batch), k, n)
    vector = drawer.between(0, 19)
    if vector in (16, 19) and settings.get("activation") not in GATED:
        second = (k,)
    if vector in (17, 18, 19):
        first = (k,)
    rows, columns = first[-2:-1], second[-1:] if len(second) > 1 else ()
    shape = (*np.broadcast_shapes(first[:-2], second[:-2]), *rows, *columns)
    operands = {"a": drawer.operand(first, dtypes[0]), "b": drawer.operand(second, dtypes[1])}
    if drawer.chance(4):
        operands["c"] = drawer.operand(drawer.broadcastable(shape), dtypes[2])
        settings["beta"] = drawer.pick([1.0, -1.0, 0.0, 0.5, 0.3])
    if columns and drawer.chance(5):
        operands["bias"] = drawer.operand(drawer.pick([(n,), (1, n)]), dtypes[2])
    settings["alpha"] = drawer.pick([1.0, 1.0, 1.0, -2.0, 0.25, 0.7])
    return operands, result_shape(shape, settings.get("activation"))


def _layer_operands(drawer, call, sizes, batch, dtypes, settings):
    m, k, n = sizes
    rows = () if drawer.between(0, 19) == 19 else (*batch, m)
    shape = result_shape((*rows, n), settings.get("activation"))
    operands = {
        "x": drawer.operand((*rows, k), dtypes[0]),
        "weight": drawer.operand((n, k), dtypes[1]),
    }
    if drawer.chance(7):
        operands["bias"] = drawer.operand(drawer.pick([(n,), (n,), (1, n)]), dtypes[2])
    if call != "linear_vjp":
        if drawer.chance(3):
            operands["residual"] = drawer.operand(drawer.broadcastable(shape), dtypes[2])
        return operands, shape

    operands["dy"] = drawer.operand(shape, dtypes[0])
    if drawer.chance(4):
        dtype = "float32" if dtypes[0] in REAL[:2] and drawer.chance(5) else dtypes[0]
        for name in ("weight", "bias"):
            if name in operands:
                operands[f"d{name}"] = drawer.operand(operands[name].shape, dtype, written=True)
        settings["accumulate"] = drawer.chance(5)
    settings["param_scale"] = drawer.pick([1.0, 1.0, 0.5, -0.3])
    return operands, None


def draw_case(between, backends, kind=_Drawer):
    """Make a valid call on one of `backends`, from the integers that `between(low, high)` gives."""
    drawer = kind(between)
    call = drawer.pick(["linear"] * 4 + ["matmul"] * 4 + ["Linear", "linear_vjp"])
    backend = drawer.pick(backends)
    dtypes, settings = drawer.types(call)
    m, k, n, small = drawer.sizes()
    batch = drawer.batch() if small else ()
    if math.prod(batch) > 4:
        m, k, n = m % 41, k % 73, n % 41
    sizes = m, k, n + n % 2 * (settings.get("activation") in GATED)
    if call == "matmul":
        operands, shape = _matmul_operands(drawer, sizes, batch, dtypes, settings)
    else:
        operands, shape = _layer_operands(drawer, call, sizes, batch, dtypes, settings)
    out = drawer.layout(len(shape)) if shape is not None and drawer.chance(6) else None
    options = drawer.options(call, backend, dtypes)
    return Case(
        call, backend, operands, settings, out, options, drawer.chance(6), drawer.between(0, 99)
    )


@st.composite
def cases(draw, backends):
    """Draw cases that Hypothesis can vary and shrink part by part."""
    return draw_case(lambda low, high: draw(st.integers(low, high)), backends)


def independent_cases(backends, salt, kind=_Drawer):
    """Draw each case from one seed. Varying parts makes a third of a long run repeat itself."""
    seeds = st.integers(0, 2**64 - 1)
    return seeds.map(
        lambda seed: draw_case(random.Random(f"{salt} {seed}").randint, backends, kind)
    )


def tiled_cases(salt):
    """Draw independent cases for `hopper`."""
    return independent_cases(["hopper"], salt, _TiledDrawer)
