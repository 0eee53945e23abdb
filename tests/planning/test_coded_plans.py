"""The routes of layers on quantised weights, and their plans in the interpreter."""

import dataclasses
import math

import hypothesis
import numpy as np
import pytest

import fuselt
from fuselt._backends.quantized import QuantizedConfig
from fuselt._dtypes import E4M3, INT4, INT8
from fuselt._plan.builder import SCRATCH_FLOOR
from fuselt._rewrites import dequantizing
from support import (
    ACTIVATIONS,
    GATED,
    LAYOUTS,
    REAL,
    Backend,
    assert_equal,
    bfloat16,
    each,
    integers,
    normal,
    result_shape,
)
from support.coded import check_coded, coded, values_of
from support.planning import AMPERE, HOPPER, TURING, Script, array, names, plan_quantized
from support.planning_runs import draw_world, seeded

HOST = Backend("host")
NAMES = ["int4", "int4", "int8", "float8_e4m3fn"]
PER = ["tensor", "row", (1, 32), (1, 64), (1, 128), (128, 128), (128, 128), (3, 10)]
GROUPS = {"block": (1, 128), "weight_only": True}


def draw_any_world(random):
    world = draw_world(random)
    return dataclasses.replace(world, target=random.choice([world.target] * 4 + [TURING, AMPERE]))


def draw_layout(random):
    return random.choice(LAYOUTS) if random.random() < 0.25 else "c"


@seeded(300)
def test_any_layer(random):
    dtype, activation = random.choice(REAL), random.choice([None] * 8 + list(ACTIVATIONS))
    rows = (*random.choice([(), (), (), (2,)]), random.choice([1, 5, 16, 33, 70, 270]))
    k = random.choice([2 * random.randint(1, 200), 32 * random.randint(1, 12)])
    n = random.randint(1, 70) * (2 if activation in GATED else random.choice([1, 2]))
    name, per, world = random.choice(NAMES), random.choice(PER), draw_any_world(random)
    details = {
        "scale_type": random.choice(REAL),
        "zero_points": random.random() < 0.7,
        "reordered": name == "int4" and isinstance(per, tuple) and random.random() < 0.3,
        "layout": draw_layout(random),
    }
    weight, x = coded(HOST, (n, k), name, per, dtype, **details), integers((*rows, k), dtype)
    if random.random() < 0.2:
        x = coded(HOST, x.shape, name, random.choice([*PER, (1, 128)]), dtype, seed=1)
    residual = integers(result_shape((rows[-1], n), activation), dtype)
    settings = {
        "activation": activation,
        "residual": random.choice([None, residual]),
        "quantize_input": random.random() < 0.5,
        "prepared": random.random() < 0.5,
        "layouts": {each: draw_layout(random) for each in ("x", "bias", "residual", "out")},
    }
    hypothesis.note(f"{x.shape} {weight} {details} {settings} in {world}")
    check_coded(HOST, x, weight, integers((n,), dtype), scope=world.interpreting, **settings)


@seeded(100)
def test_quantizing_and_dequantizing(random):
    shape = (
        *(random.randint(1, 9) for _ in range(random.randint(0, 2))),
        2 * random.randint(1, 80),
    )
    values = HOST.put(normal(shape, random.choice(REAL)), draw_layout(random))
    name, per = random.choice(NAMES), random.choice(PER)
    hypothesis.note(f"{shape} {values.dtype} {name} {per}")
    expected = fuselt.quantize(values, name, per=per)
    with draw_world(random).interpreting():
        made = fuselt.quantize(values, name, per=per)
        floats = made.dequantize()
    assert_equal(values_of(made), values_of(expected))
    assert_equal(floats, expected.dequantize())


@pytest.mark.parametrize(
    ("target", "kernel", "rows"),
    [
        *((AMPERE, "quantized_gemv", rows) for rows in (1, 4)),
        *((HOPPER, "quantized_wgmma", rows) for rows in (1, 16)),
    ],
)
def test_few_rows_are_one_launch_with_no_scratch_from_ampere_on(target, kernel, rows):
    cases = [
        (INT4, GROUPS),
        *((f, {way: True}) for f in (INT8, E4M3) for way in ("weight_only", "on_the_fly")),
    ]
    for format, keywords in cases:
        # With an 8-bit `x`, cuBLASLt can multiply the codes too, and on an A100 the estimates tie.
        choose = {"quantized": None} if "on_the_fly" in keywords else None
        given = {"script": Script(target=target), "choose": choose, **keywords}
        plan = plan_quantized(rows, 4096, 14336, format, activation="swiglu", **given)
        assert (names(plan), plan.scratch_bytes) == ([kernel], 0)


def first_reader(plan):
    """Name the first kernel that reads the weight's codes."""
    return next(name for name in names(plan) if name != "row_factors")


def test_hopper_decodes_a_weight_for_hundreds_of_rows_and_dequantizes_it_for_thousands():
    def first(rows, **circumstances):
        return first_reader(plan_quantized(rows, 5120, 5120, INT4, **GROUPS, **circumstances))

    assert [first(rows) for rows in (64, 256, 8192)] == [*["quantized_wgmma"] * 2, "dequantize"]
    assert first(256, sm_carveout=8) == "dequantize"


@each("target", [AMPERE, HOPPER])
def test_without_split_k_few_rows_are_still_one_launch(target):
    plan = plan_quantized(
        1, 14336, 1024, INT4, **GROUPS, allow_split_k=False, script=Script(target=target)
    )
    (step,) = plan.steps
    assert step.shape.grid[0] == 1


def test_a_tuned_tiling_that_is_no_longer_offered_is_passed_over():
    gone = QuantizedConfig("wgmma", "48x64x2048/2 on 256 threads, stages of 256, 1 to an SM")
    tuned = plan_quantized(48, 4096, 4096, INT4, **GROUPS, choose={"quantized": gone})
    untuned = plan_quantized(48, 4096, 4096, INT4, **GROUPS)
    assert [(s.kernel, s.shape) for s in tuned.steps] == [
        (s.kernel, s.shape) for s in untuned.steps
    ]


def test_only_tma_reads_a_weight_of_over_a_gibibyte():
    def first(target):
        plan = plan_quantized(1, 8192, 152064, INT8, weight_only=True, script=Script(target=target))
        return first_reader(plan)

    assert [first(HOPPER), first(AMPERE)] == ["quantized_wgmma", "dequantize"]


def test_more_rows_are_reordered_in_a_pass():
    def steps(rows):
        order = {"weight_order": array(4096, dtype="int32")}
        return names(plan_quantized(rows, 4096, 4096, INT4, arrays=order, **GROUPS))

    assert steps(1) == ["quantized_gemv"]
    assert steps(64) == ["permute_columns", "quantized_wgmma"]


def test_an_older_gpu_or_a_failed_kernel_dequantizes():
    for keywords in ({"script": Script(target=TURING)}, {"failed": ["skinny"]}):
        plan = plan_quantized(1, 4096, 4096, INT4, **GROUPS, **keywords)
        assert first_reader(plan) == "dequantize"


@each("activation", [None, "swiglu"])
def test_the_scratch_of_a_dequantized_weight_is_bounded(activation):
    plan = plan_quantized(4096, 8192, 57344, INT4, dtype=bfloat16, activation=activation, **GROUPS)
    assert 0 < plan.scratch_bytes <= dequantizing.BAND_BYTES + SCRATCH_FLOOR


@each("target", [AMPERE, HOPPER])
@each("on_the_fly", [False, True])
def test_the_scratch_of_a_tall_x_in_blocks_is_bounded(on_the_fly, target):
    blocks = {"block": (128, 128), "on_the_fly": on_the_fly, "script": Script(target=target)}
    plan = plan_quantized(270_001, 8192, 256, E4M3, **blocks)
    assert plan.scratch_bytes <= 2 * SCRATCH_FLOOR
    assert ("dequantize" in names(plan)) == (target == AMPERE)


@each("target", [AMPERE, HOPPER])
def test_int4_in_groups_of_16_is_decoded_in_the_product(target):
    groups = {"block": (1, 16), "weight_only": True, "script": Script(target=target)}
    assert names(plan_quantized(4, 4096, 4096, INT4, **groups)) == ["quantized_gemv"]


def test_blocks_of_fp8_use_the_library_s_modes_where_it_has_them():
    def steps(target):
        blocks = {"block": (128, 128), "on_the_fly": True, "script": Script(target=target)}
        return names(plan_quantized(4096, 4096, 4096, E4M3, **blocks))

    assert steps(HOPPER) == ["quantize_blocks", "cublaslt"]
    for target in (AMPERE, HOPPER._replace(cublas_version=(12, 8, 4))):
        assert steps(target)[:5] == ["quantize_blocks", *["row_factors", "dequantize"] * 2]


@each("format", [np.dtype(INT8), E4M3])
def test_hopper_takes_8_bit_layers_that_the_library_would_follow_with_a_pass(format):
    assert names(plan_quantized(4096, 4096, 4096, format, activation="gelu")) == ["hopper"]


def test_hopper_takes_the_fp8_products_that_the_library_is_slow_at():
    def backend(rows, k, *, per_row):
        return plan_quantized(rows, k, 5120, E4M3, per_row=per_row, dtype=bfloat16).backend

    assert backend(6144, 5120, per_row=True) == "hopper"
    assert backend(80, 12288, per_row=False) == "hopper"  # the library would not split K


def test_a_share_of_a_gpu_runs_our_kernels_in_no_large_clusters():
    def cluster_size(target):
        (step,) = plan_quantized(1, 14336, 1024, INT4, **GROUPS, script=Script(target=target)).steps
        return math.prod(step.shape.cluster)

    assert cluster_size(HOPPER._replace(is_mps_share=True)) <= 2 < cluster_size(HOPPER)
