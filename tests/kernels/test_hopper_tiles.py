"""Every tile compiles with no spills and no serialised wgmma, which would be right but slow."""

import re

import pytest

from fuselt._backends.hopper import HopperConfig
from fuselt._backends.hopper.tiles import FLOAT32_ONLY_TILES, FLOAT32_TILES, PRESPLIT_TILES, TILES
from fuselt._operations.reduction import MatmulReduce
from fuselt._operations.training import Forward
from fuselt._problem.activations import ACTIVATIONS, IDENTITY
from support import bfloat16, each, float16, float32
from support.compiling import complaints, log_of
from support.planning import SKINNY, array, plan_call, plan_linear

SIZE = (4096, 768, 3072)


def kernel_of(plan):
    (step,) = plan.products
    assert step.kernel.name == "hopper"
    return step.kernel


def first_kernel(planner, configs):
    """Return the kernel of the first config whose tile the planner accepts."""
    plans = ((config.tile, planner(choose={"hopper": config})) for config in configs)
    return kernel_of(next(plan for tile, plan in plans if f"takes {tile} tiles" in plan.reasons))


def layer(*size, **keywords):
    return lambda **circumstances: plan_linear(*size, **keywords, **circumstances)


def forward(activation, n, **more):
    arrays = {"x": array(4096, 768), "weight": array(n, 768), "bias": array(n), **more}
    return lambda **circumstances: plan_call(
        Forward(ACTIVATIONS[activation]), arrays, **circumstances
    )


TRANSPOSED = {
    "x": array(4096, 768, strides=(1, 4096)),
    "weight": array(3072, 768, strides=(1, 3072)),
}
VARIANTS = {
    "gated": layer(*SIZE, bfloat16, activation="geglu_tanh"),
    "transposed": layer(*SIZE, arrays=TRANSPOSED),
    "odd": layer(4096, 768, 3071, activation="silu"),
    "residual": layer(*SIZE, activation="gelu", arrays={"residual": array(4096, 3072)}),
    "odd residual": layer(4096, 768, 3071, arrays={"residual": array(4096, 3071)}),
    "float32 result": layer(*SIZE, float16, activation="relu", out_dtype=float32),
    "tf32": layer(*SIZE, float32, activation="gelu", fp32_precision="tf32"),
    "saved sums": forward("gelu", 3072),
    "saved signs": forward("relu", 3072),
    "saved sums and residual": forward("gelu", 3072, residual=array(4096, 3072)),
    "saved signs and residual": forward("relu", 3072, residual=array(4096, 3072)),
    "odd saved signs": forward("leaky_relu", 3071),
    "odd saved sums": forward("geglu", 3070),
}


@each("tile", [name for name, tile in TILES.items() if tile not in FLOAT32_ONLY_TILES])
def test_each_tile(tile):
    plan = plan_linear(*SIZE, bfloat16, activation="gelu", choose={"hopper": HopperConfig(tile)})
    assert f"takes {tile} tiles" in plan.reasons
    assert complaints(log_of(kernel_of(plan))) == []


@pytest.mark.parametrize("is_pingpong", [True, False])
@each("variant", VARIANTS)
def test_each_variant_on_the_largest_tile_that_it_can_take(variant, is_pingpong):
    tiles = [tile for tile in TILES.values() if tile.is_pingpong == is_pingpong]
    tiles.sort(key=lambda tile: tile.accumulators, reverse=True)
    configs = (HopperConfig(str(tile)) for tile in tiles)
    assert complaints(log_of(first_kernel(VARIANTS[variant], configs))) == []


BY_COLUMNS = {
    "x": array(4096, 768, dtype=float32, strides=(1, 4096)),
    "weight": array(3072, 768, dtype=float32, strides=(1, 3072)),
}
FLOAT32_VARIANTS = {
    "plain": layer(*SIZE, float32, activation="relu"),
    "bf16x3": layer(*SIZE, float32, activation="relu", fp32_precision="bf16x3"),
    "transposed": layer(*SIZE, float32, activation="tanh", arrays=BY_COLUMNS),
    "residual": layer(*SIZE, float32, arrays={"residual": array(4096, 3072, dtype=float32)}),
    "odd": layer(4096, 768, 3071, float32),
}


@each("presplits", [False, True])
@each("variant", FLOAT32_VARIANTS)
def test_float32_on_the_widest_tile_that_it_can_take(variant, presplits):
    tiles = map(str, reversed(PRESPLIT_TILES if presplits else FLOAT32_TILES))
    configs = (HopperConfig(tile, 1, 1, presplits) for tile in tiles)
    assert complaints(log_of(first_kernel(FLOAT32_VARIANTS[variant], configs))) == []


@each("reduction", ["argmin", "logsumexp"])
@each("tile", ["pingpong 128x128", "cooperative 128x256"])
def test_a_reduction_that_keeps_its_rows_across_tiles(tile, reduction):
    operation = MatmulReduce(IDENTITY, None, False, False, False, False, reduction=reduction)
    arrays = {"a": array(1 << 20, 64), "b": array(1024, 64).T, "bias": array(1024)}
    plan = plan_call(operation, arrays, choose={"hopper": HopperConfig(tile)})
    assert f"takes {tile} tiles" in plan.reasons
    assert dict(plan.steps[0].kernel.constants)["SWEEPS"]
    assert complaints(log_of(plan.steps[0].kernel)) == []


@each("rows", [1, 8])
def test_a_gemv_spills_nothing_to_fit_four_blocks(rows):
    (step,) = plan_linear(rows, 4096, 4096, bfloat16, activation="silu", choose=SKINNY).steps
    assert (step.kernel.name, complaints(log_of(step.kernel))) == ("gemv", [])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("? 208 : 240", "? 208 : 168", "bytes s|C75"),
        ("wait_for_products<1>();", "sums[0][0] += step;", "C7517"),
    ],
)
def test_a_slow_kernel_would_be_noticed(old, new, complaint):
    kernel = kernel_of(plan_linear(*SIZE, choose={"hopper": HopperConfig("pingpong 128x160")}))
    assert re.search(
        complaint, " ".join(complaints(log_of(kernel, lambda text: text.replace(old, new))))
    )
