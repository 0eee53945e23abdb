"""Plans, executed by the NumPy interpreter, against float64.

Limits are shrunk so that small problems are padded, split and cut in pieces. Each plan is made for
a bucket's largest row count and is run at whichever one the case has.
"""

import dataclasses
import math

import hypothesis
import numpy as np
import pytest

import fuselt
from fuselt._backends.direct import DirectConfig
from support import (
    ACTIVATIONS,
    GATED,
    HALF,
    LAYOUTS,
    REAL,
    Arena,
    Backend,
    assert_equal,
    assert_within,
    blank,
    check_linear,
    check_matmul,
    check_vjp,
    each,
    expect_linear,
    expect_matmul,
    float16,
    float32,
    integers,
    layer,
    normal,
    result_shape,
    widen,
)
from support.cases import draw_case
from support.planning import AMPERE, PADDED, SKINNY, TURING, UNPADDED, library_steps, names
from support.planning_interpreter import poisoned
from support.planning_runs import SMALL_SCRATCH, World, draw_layouts, draw_world, seeded
from support.quantized import E4M3, E5M2, INT8, codes_of, expect_quantized, from_codes, scales_of

HOST = Backend("host")
TILED = {"direct": DirectConfig("32x32/4")}


def draw_size(random, most=150):
    return random.choice(
        [1, random.randint(1, 9), 8 * random.randint(1, most // 8), *[random.randint(1, most)] * 3]
    )


def draw_activation(random):
    return random.choice([None] * 6 + ["relu"] * 3 + list(ACTIVATIONS))


def draw_layer(random, dtype, *, exact=True):
    rows = (*random.choice([(), (), (), (2,), (3, 2)]), draw_size(random, 100))
    activation, n = draw_activation(random), draw_size(random)
    n += n % 2 * (activation in GATED)
    return *layer(rows, draw_size(random, 400), n, dtype, exact=exact), activation


@seeded(400)
def test_any_call(random):
    case, world = draw_case(random.randint, ["host"]), draw_world(random)
    hypothesis.assume(max(math.prod(each.shape) for each in case.operands.values()) < 40_000)
    world = dataclasses.replace(world, target=random.choice([world.target] * 3 + [TURING, AMPERE]))
    if case.options.get("batch_invariant"):
        world = dataclasses.replace(world, epilogues=True)
    hypothesis.note(f"{case} in {world}")
    with world.interpreting():
        case.check()


@seeded(120)
def test_layers_keep_to_the_scratch_bound(random):
    dtype, world = random.choice(REAL), draw_world(random)
    world = dataclasses.replace(world, shrunk=("scratch", *world.shrunk), epilogues=True)
    x, weight, bias, activation = draw_layer(random, dtype)
    shape = result_shape((*x.shape[:-1], len(weight)), activation)
    call = {
        "activation": activation,
        "residual": random.choice([None, None, integers(shape, dtype)]),
        "prepared": random.random() < 0.5,
        "layouts": draw_layouts(random, "x", "weight", "bias", "residual", "out", chance=0.4),
    }
    options = {
        "fp32_precision": random.choice(["ieee", "tf32", "bf16x3"]),
        "batch_invariant": random.random() < 0.3,
    }
    hypothesis.note(f"{x.shape} {weight.shape} {dtype} {call} {options} in {world}")
    with world.interpreting() as plans, fuselt.options(**options):
        result = check_linear(HOST, x, weight, bias, **call)
    quarter = (x.nbytes + weight.nbytes + result.nbytes) // 4
    assert plans[-1].scratch_bytes <= max(SMALL_SCRATCH, quarter)


def check_bf16x3(random):
    """Return whether a matrix was split, which is only ever a permission."""
    world = draw_world(random)
    world = dataclasses.replace(
        world, shrunk=("costs", *world.shrunk), failed=(), saves_memory=False
    )
    x, weight, bias, activation = draw_layer(random, float32, exact=False)
    dy = normal(result_shape((*x.shape[:-1], len(weight)), activation), float32)
    layouts = draw_layouts(random, "x", "weight", "dy", "dweight", chance=0.4)
    hypothesis.note(f"{x.shape} {weight.shape} {activation} {layouts} in {world}")
    with world.interpreting() as plans, fuselt.options(fp32_precision="bf16x3"):
        check_linear(HOST, x, weight, bias, activation=activation, prepared=True, layouts=layouts)
        check_vjp(
            HOST, x, weight, bias, dy, activation=activation, layouts=layouts,
            dweight=normal(weight.shape, float32), accumulate=random.random() < 0.5,
        )  # fmt: skip
    return any("split_float32" in names(plan) for plan in plans)


def test_bf16x3_forward_and_backward():
    splits = []
    seeded(25)(lambda random: splits.append(check_bf16x3(random)))()
    assert sum(splits) > len(splits) / 2


@seeded(120)
def test_quantized_products(random):
    world, dtype = draw_world(random), random.choice(REAL[:3])
    x_format, weight_format = random.choice(
        [(E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3), (INT8, INT8)]
    )
    x, weight, bias, activation = draw_layer(random, dtype)
    layouts = draw_layouts(random, "x", "weight", "bias", "residual", "out", chance=0.4)
    per = {name: random.choice(["tensor", "row"]) for name in ("x", "weight")}
    on_the_fly = x_format != E5M2 and random.random() < 0.5
    shape = result_shape((*x.shape[:-1], len(weight)), activation)
    residual = random.choice([None, None, integers(shape, dtype)])
    hypothesis.note(f"{x.shape} {weight.shape} {dtype} {activation} {layouts} {per} in {world}")

    def quantized(name, values, stored):
        scale = 2.0 ** integers(values.shape[:-1] if per[name] == "row" else (), float32)
        return from_codes(HOST, np.sign(values), scale / 8, stored, dtype, layouts[name])

    values = {"x": x, "bias": bias, "residual": residual, "out": blank(shape, dtype)}
    arena, weight = Arena(HOST, values, layouts), quantized("weight", weight, weight_format)
    x = fuselt.quantize(x, x_format, per="row") if on_the_fly else quantized("x", x, x_format)
    given = {
        "x": arena["x"] if on_the_fly else x,
        "residual": arena["residual"],
        "out": arena["out"],
    }
    with world.interpreting():
        if random.random() < 0.5:
            fuselt.Linear(weight, arena["bias"], activation=activation)(**given)
        else:
            fuselt.linear(weight=weight, bias=arena["bias"], activation=activation, **given)
    expected = expect_quantized(x, weight, bias, activation=activation, residual=residual)
    assert_within(arena.assert_unchanged(but=["out"])["out"], expected)


@seeded(100)
def test_quantizing_and_dequantizing(random):
    dtype, stored = random.choice(REAL[:3]), random.choice([E4M3, E5M2, INT8])
    shape = tuple(draw_size(random, 24) for _ in range(random.randint(1, 4)))
    per, layout = random.choice(["tensor", "row"]), random.choice(LAYOUTS)
    values = HOST.put(normal(shape, dtype), layout)
    weight = integers((5, shape[-1]), dtype)
    hypothesis.note(f"{shape} {dtype} {stored} {per} {layout}")
    expected = fuselt.quantize(values, stored, per=per)
    with draw_world(random).interpreting():
        quantized = fuselt.quantize(values, stored, per=per)
        floats, product = quantized.dequantize(), fuselt.linear(quantized, weight)
    assert_equal(quantized.scale, expected.scale)
    assert_equal(codes_of(quantized), codes_of(expected))
    assert_equal(floats, (codes_of(expected) * scales_of(expected)).astype(dtype))
    assert_within(product, expect_linear(floats, weight))


@pytest.mark.usefixtures("without_hopper_or_direct")
@seeded(60)
def test_rows_of_one_misalignment_taken_together(random):
    dtype, activation = random.choice(HALF), random.choice([None, "relu", "gelu_tanh"])
    rows, n = random.randint(128, 200), random.randint(128, 200)
    x, weight, bias = layer(rows, 8 * random.randint(1, 12), n + (n % 8 == 0), dtype)
    call = {
        "activation": activation,
        "prepared": random.random() < 0.5,
        "layouts": draw_layouts(random, "bias", chance=0.4) | random.choice([{}, {"out": "odd"}]),
    }
    hypothesis.note(f"{x.shape} {weight.shape} {dtype} {call}")
    world = World(
        choice={"cublaslt": None}, shrunk=("interleaving",), epilogues=random.random() < 0.8
    )
    with world.interpreting() as plans, fuselt.options(backend=random.choice(["auto", "cublaslt"])):
        check_linear(HOST, x, weight, random.choice([bias, bias, None]), **call)
    assert len(library_steps(plans[-1])) > 1


def carve(random, memory, shape, dtype):
    """Return a matrix somewhere in `memory`, either way round, whose elements may be unaligned."""
    step = random.choice([16, 16, dtype.itemsize, 1])
    offset = step * random.randint(0, (memory.size - math.prod(shape) * dtype.itemsize) // step)
    return np.ndarray(shape, dtype, memory, offset, order=random.choice("CCF"))


@seeded(250)
def test_an_output_that_overlaps_its_inputs(random):
    dtype, world = random.choice(REAL), draw_world(random)
    m, k, n = (draw_size(random, 100) for _ in range(3))
    k = random.choice([k, n])
    activation, is_residual = random.choice([None, None, "relu", "silu"]), random.random() < 0.5
    memory = poisoned(2 * max(m * k, k * n, m * n) * dtype.itemsize)
    shapes = {"a": (m, k), "b": (k, n), "term": (m, n), "bias": (n,)}
    values = {
        name: integers(shape, dtype, index) for index, (name, shape) in enumerate(shapes.items())
    }
    shared, out = random.choice([*shapes, "term"]), carve(random, memory, (m, n), dtype)
    arrays = {name: array.copy() for name, array in values.items()}
    is_same = shapes[shared] == out.shape and random.random() < 0.7
    arrays[shared] = out if is_same else carve(random, memory, shapes[shared], dtype)
    arrays[shared][...] = values[shared]
    hypothesis.note(f"{m, k, n} {dtype} {activation} {shared} {is_same} {is_residual} in {world}")

    def call(linear, matmul, a, b, term, bias, **rest):
        bias = bias if k % 2 else None
        if is_residual:
            return linear(a, b.T, bias, residual=term, activation=activation, **rest)
        return matmul(a, b, c=term, beta=-1, bias=bias, activation=activation, **rest)

    with world.interpreting():
        call(fuselt.linear, fuselt.matmul, **arrays, out=out)
    assert_within(out, call(expect_linear, expect_matmul, **values))


@each("activation", ["relu", "swiglu"])
def test_a_sum_in_parts(activation):
    with World(choice={"direct": None}).interpreting() as plans:
        check_linear(HOST, *layer(2, 40_000, 12, float32), activation=activation)
    assert names(plans[0]) == ["direct", "sum_parts"]


@pytest.mark.usefixtures("without_hopper_or_direct")
@pytest.mark.parametrize(
    ("choice", "product"),
    [(UNPADDED, "cublaslt"), (PADDED, "cublaslt"), (SKINNY, "small_k_mma"), (TILED, "tiled")],
    ids=["unpadded", "padded", "skinny", "tiled"],
)
@each("activation", ["relu", "swiglu"])
def test_one_plan_serves_every_row_count_of_its_bucket(activation, choice, product):
    with World(choice=choice).interpreting() as plans:
        for rows in range(33, 41):
            check_linear(HOST, *layer(rows, 21, 38, float16), activation=activation)
    assert all(plan.steps == plans[0].steps for plan in plans)
    has_no_gate = (product, activation) == ("small_k_mma", "swiglu")
    assert ("cublaslt" if has_no_gate else product) in names(plans[0])
    assert ("copy" in names(plans[0])) == (choice == PADDED)


@each("shrunk", [(), ("limits",)])
@each("failed", [(), ("cublaslt",)])
def test_plain_int8_is_exact(shrunk, failed):
    a, b = integers((2, 37, 203), np.int8, limit=127), integers((203, 53), np.int8, 1, limit=127)
    with World(shrunk=shrunk, failed=failed).interpreting() as plans:
        product = fuselt.matmul(a, b)
    assert plans[0].backend == ("gemm" if failed else "cublaslt")
    assert (len(plans[0].products) > 1) == bool(shrunk)
    assert product.dtype == np.int32
    assert_equal(product, widen(a) @ widen(b))


@pytest.mark.parametrize(
    ("world", "backend"),
    [
        (World(choice={"direct": None}), "direct"),
        (World(choice={"hopper": None}), "hopper"),
        (World(failed=("direct", "hopper")), "cublaslt"),
        (World(failed=("direct", "hopper"), shrunk=("limits",)), "cublaslt"),
        (World(failed=("direct", "hopper", "cublaslt")), "gemm"),
    ],
    ids=["direct", "hopper", "cublaslt", "cublaslt in pieces", "gemm"],
)
def test_a_zero_alpha_keeps_nan(world, backend):
    """The library, if it were given this alpha, would skip the product."""
    a, b = integers((20, 200), float32), integers((200, 24), float32)
    a[3, 150] = np.nan
    with world.interpreting() as plans:
        result = check_matmul(HOST, a, b, c=integers((20, 24), float32), alpha=0.0)
    assert (plans[0].backend, len(plans[0].products) > 1) == (backend, bool(world.shrunk))
    assert np.isnan(result).any(axis=1).tolist() == [row == 3 for row in range(20)]


@each("shrunk", ["scratch", "limits"])
def test_the_shrunken_limits_do_cut_a_small_problem(shrunk):
    with World(choice=PADDED, shrunk=(shrunk,)).interpreting() as plans:
        check_linear(HOST, *layer(150, 201, 147, float16))
    assert names(plans[0]).count("cublaslt") > 1


@pytest.mark.parametrize("fault", ["a step left out", "too little scratch"])
def test_the_interpreter_notices_a_wrong_plan(monkeypatch, fault):
    plan = World.plan

    def spoilt(*arguments):
        sound = plan(*arguments)
        if fault == "a step left out":
            return dataclasses.replace(sound, steps=sound.steps[1:])
        return dataclasses.replace(sound, scratch_bytes=sound.scratch_bytes - 256)

    monkeypatch.setattr(World, "plan", spoilt)
    with World(choice=PADDED).interpreting(), pytest.raises(AssertionError):
        check_linear(HOST, *layer(40, 21, 38, float16))


@pytest.mark.parametrize(
    ("size", "activation"),
    [((2, 256, 1040), None), ((2, 256, 1040), "swiglu"), ((1030, 256, 2), None)],
)
def test_the_gemv_s_grid_covers_the_tall_side(size, activation):
    values = layer(*size, float16)
    with World(choice={"skinny": None}).interpreting() as plans:
        y = fuselt.linear(*values, activation=activation)
    assert "gemv" in names(plans[0])
    assert_within(y, expect_linear(*values, activation=activation))


@each("activation", ["relu", "leaky_relu", "gelu"])
@each("dtype", [float16, float32])
@each("choice", [{}, {"unfused": None}])
def test_training_on_a_batch_that_is_longer_than_its_rows_and_does_not_merge(
    choice, dtype, activation
):
    x, (_, weight, bias) = integers((12, 5, 32), dtype)[:, :4], layer(1, 32, 64, dtype)
    dy = integers((12, 4, 64), dtype, 5)
    with World(choice=choice).interpreting() as plans:
        y, backward = fuselt.linear_vjp(x, weight, bias, activation=activation)
        dx = backward(dy).x
    expected_y, expected = fuselt.linear_vjp(x, weight, bias, activation=activation)
    assert not choice or names(plans[0])[-1] == "apply_epilogue"
    np.testing.assert_allclose(y, expected_y, rtol=2**-9)
    np.testing.assert_allclose(dx, expected(dy).x, rtol=2**-6, atol=2**-4)
