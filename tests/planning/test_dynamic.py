"""A size that is bound at launch never decays to its upper bound, whichever axis it is on."""

import math
import operator

import hypothesis
import numpy as np
import pytest

import fuselt
from fuselt._backends import BACKENDS
from fuselt._plan.builder import Builder, Context
from fuselt._planner.product import plan_product
from fuselt._problem.sizes import (
    Dynamic,
    StaticSizeNeededError,
    bucket_width,
    resolved,
    size_product,
    static,
    strided_count,
    upper,
)
from fuselt._problem.views import View
from planning.whole_epilogue import ACTIVATIONS, SCALARS, expected_of, operands_for, problem_of
from support import assert_equal, each, float16, float32, same_bits
from support.planning import address_of, span_of
from support.planning_interpreter import Machine, poisoned
from support.planning_runs import World, draw_world, seeded

SIZE = Dynamic(("size",), 40)
AXES = ("m", "n", "k", "batch")
# The axes of each operand. None is one of size 1.
OPERANDS = {
    "a": ("batch", "m", "k"),
    "b": ("batch", "n", "k"),
    "bias": ("n",),
    "row_scale": ("m", None),
    "column_scale": ("n",),
    **dict.fromkeys(("c", "residual", "out", "saved_z"), ("batch", "m", "n")),
}


@each("name", ["add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "lshift", "and_"])
def test_a_dynamic_size_has_no_arithmetic(name):
    for pair in ((SIZE, 2), (2, SIZE), (SIZE, SIZE), (np.int64(2), SIZE)):
        with pytest.raises(TypeError):
            getattr(operator, name)(*pair)


@each("name", ["lt", "le", "gt", "ge"])
def test_a_dynamic_size_has_no_order(name):
    for pair in ((SIZE, 2), (2, SIZE), (SIZE, SIZE)):
        with pytest.raises(TypeError):
            getattr(operator, name)(*pair)


@pytest.mark.parametrize("use", [int, float, operator.index, operator.neg, range, np.empty])
def test_a_dynamic_size_is_not_a_number(use):
    with pytest.raises(TypeError):
        use(SIZE)


def test_only_upper_gives_the_bound():
    assert (upper(SIZE), resolved(SIZE, {"size": 33}), size_product((SIZE,))) == (40, 33, SIZE)
    assert upper(SIZE) != SIZE
    with pytest.raises(StaticSizeNeededError):
        static(SIZE)


def test_a_product_of_sizes_follows_them_all():
    product = size_product((SIZE, 2, Dynamic(("other",), 16), SIZE))
    assert (upper(product), resolved(product, {"size": 33, "other": 9})) == (51200, 33 * 33 * 18)


@each("period", [2, 4, 8])
def test_a_strided_count_follows_its_size(period):
    for first in range(period):
        count = strided_count(SIZE, first, period)
        assert upper(count) == len(range(first, 40, period))
        for size in range(33, 41):
            assert resolved(count, {"size": size}) == len(range(first, size, period))


class Product:
    """Operands that lie in the corners of arrays which have room for the largest sizes."""

    def __init__(self, sizes, dtype, activation=None, extras=("bias",), by_columns=()):
        self.sizes, self.dtype, self.activation = sizes, dtype, activation
        self.names, self.by_columns = ("a", "b", "out", *extras), by_columns

    def __repr__(self):
        return f"Product({vars(self)})"

    def _shape(self, name):
        return tuple(self.sizes.get(axis, 1) for axis in OPERANDS[name])

    def _room(self, name):
        dtype = float32 if name.endswith("scale") else self.dtype
        shape = [upper(size) for size in self._shape(name)]
        flat = poisoned(math.prod(shape) * dtype.itemsize).view(dtype)
        if name in self.by_columns:
            return flat.reshape(shape[0], shape[2], shape[1]).mT
        return flat.reshape(shape)

    def plan(self, world, backend="auto", **options):
        views = {}
        for name in self.names:
            room, shape = self._room(name), self._shape(name)
            views[name] = View(name, room.dtype, shape, room.strides).broadcast(shape)
        problem = problem_of(views, ACTIVATIONS[self.activation])
        context = Context(
            world.script(),
            fuselt.Options(backend=backend, **options),
            BACKENDS,
            lambda _: world.choice,
            frozenset(world.failed),
            world.saves_memory,
        )
        builder = Builder(context)
        plan_product(builder, problem._replace(k_varies=isinstance(problem.k, Dynamic)))
        return builder.build()

    def check(self, plan, variables):
        """Run the plan. Whatever lies past these sizes is NaN, and must stay as it is."""
        m, n, k, batch = (resolved(self.sizes.get(axis, 1), variables) for axis in AXES)
        every = operands_for(m, k, n, self.dtype, self.activation, (batch,))
        values = {name: every[name] for name in self.names}
        rooms, corners = {name: self._room(name) for name in values}, {}
        for name, room in rooms.items():
            corners[name] = room[tuple(map(slice, values[name].shape))]
            corners[name][...] = values[name]
        before = {name: room.copy() for name, room in rooms.items()}
        outputs = expected_of(values, self.activation)

        regions = [(*span_of(corner), name in outputs) for name, corner in corners.items()]
        addresses = {name: address_of(room) for name, room in rooms.items()}
        Machine(regions, variables | addresses | SCALARS).run(plan)
        for name, expected in outputs.items():
            assert_equal(corners[name], expected)
            corners[name][...] = values[name]
            assert same_bits(rooms[name], before[name]), f"{name} is written past its size"

    def check_both_ends_of_the_buckets(self, plan):
        dynamic = (size for size in self.sizes.values() if isinstance(size, Dynamic))
        tops = {size.names[0]: size.upper for size in dynamic}
        self.check(plan, {name: top - bucket_width(top) + 1 for name, top in tops.items()})
        self.check(plan, tops)


@each("axis", AXES)
def test_a_kernel_takes_a_dynamic_size_on_any_axis(axis):
    sizes = {"m": 24, "n": 40, "k": 48, "batch": 3, axis: SIZE}
    case = Product(sizes, float16, "relu", ("bias", "c", "residual"))
    case.check_both_ends_of_the_buckets(case.plan(World(), "reference"))


@each("backend", ["cublaslt", "gemm"])
@pytest.mark.parametrize(
    ("axis", "by_columns"), [("m", ()), ("n", ("out",)), ("k", ("a", "b")), ("batch", ())]
)
def test_the_library_takes_a_dynamic_size_on_any_outermost_axis(axis, by_columns, backend):
    case = Product({"m": 24, "n": 40, "k": 48, axis: SIZE}, float32, None, (), by_columns)
    case.check_both_ends_of_the_buckets(case.plan(World(), backend))


def test_a_plan_for_the_upper_bound_fails_this_check():
    fixed, dynamic = (Product({"m": m, "n": 40, "k": 48}, float16) for m in (40, SIZE))
    with pytest.raises(AssertionError):
        dynamic.check_both_ends_of_the_buckets(fixed.plan(World()))


def draw_product(random, axes):
    sizes = {axis: random.choice([1, 3, 8, 21, 32, 70, 136]) for axis in "mnk"}
    sizes["batch"] = random.choice([1, 1, 1, 3])
    for axis in axes:
        top = random.choice([16, 24] if axis == "batch" else [16, 40, 144])
        sizes[axis] = Dynamic((f"size of {axis}",), top)
    groups = [["bias"], ["c"], ["residual"], ["row_scale", "column_scale"], ["saved_z"]]
    extras = [name for group in groups if random.random() < 0.3 for name in group]
    by_columns = [name for name in ("a", "b", "c", "out") if random.random() < 0.35]
    activation = random.choice([None, None, "relu", "leaky_relu"])
    return Product(sizes, random.choice([float16, float32]), activation, extras, by_columns)


@each("axes", [*((axis,) for axis in AXES), ("m", "n"), ("batch", "m"), AXES])
def test_a_plan_is_right_for_its_whole_bucket_or_is_not_made(axes):
    served = []

    @seeded(60)
    def check(random):
        case, world = draw_product(random, axes), draw_world(random)
        precision = random.choice(["ieee", "tf32", "bf16x3"])
        hypothesis.note(f"{case} {precision} in {world}")
        try:
            with world.interpreting():
                plan = case.plan(world, fp32_precision=precision)
        except StaticSizeNeededError:
            return
        case.check_both_ends_of_the_buckets(plan)
        served.append(plan)

    check()
    assert served
