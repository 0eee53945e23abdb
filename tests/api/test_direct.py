"""The `direct` backend: small and narrow products of any type and strides."""

import itertools

import numpy as np
import pytest

import fuselt
from fuselt._backends.direct import DirectConfig
from support import (
    LAYOUTS,
    REAL,
    Backend,
    assert_equal,
    check_linear,
    check_matmul,
    complex64,
    complex128,
    each,
    fetch,
    float16,
    float32,
    float64,
    gpu,
    integers,
    layer,
    normal,
    result_shape,
    same_bits,
)
from support.routes import fused_by_direct, on_direct, taking

pytestmark = pytest.mark.gpu

GPU = Backend("auto")
TYPES = (*REAL, complex64, complex128)
# Batch axes, M, K and N, for each way to share out the work.
KINDS = {
    "a thread for each tile": ((3001,), 3, 3, 3),
    "whole vectors": ((2, 1300), 8, 8, 16),
    "lanes": ((3,), 37, 72, 53),
    "warps": ((), 2, 1000, 6),
    "parts": ((2,), 3, 40_000, 2),
    "large tiles": ((), 130, 136, 264),
}


@pytest.fixture
def direct(follow):
    follow({"direct": None})


def operands(kind, dtype):
    batch, m, k, n = KINDS[kind]
    limit = 1 if k > 1000 else 2
    return [
        integers((*batch, *s), dtype, seed, limit=limit) for seed, s in enumerate([(m, k), (k, n)])
    ]


@pytest.mark.usefixtures("direct")
@each("kind", KINDS)
@each("dtype", TYPES)
def test_each_way_to_share_the_work_in_each_order(dtype, kind):
    with taking(on_direct):
        for a, b in itertools.product(["c", "transposed"], repeat=2):
            check_matmul(GPU, *operands(kind, dtype), layouts={"a": a, "b": b, "out": "c"})


@each("size", [(4, 2001, 77), (37, 1000, 6), (13, 72, 250)])
def test_rows_that_each_take_the_tile_of_one_row(follow, size):
    follow({"direct": DirectConfig(by_rows=True)})
    with taking(on_direct):
        for x, weight in itertools.product(["c", "transposed"], repeat=2):
            check_linear(GPU, *layer(*size, float16), layouts={"x": x, "weight": weight})


@pytest.mark.usefixtures("direct")
@each("layout", LAYOUTS)
@each("case", [(float16, "whole vectors"), (float32, "lanes")])
def test_any_layout_of_every_operand(case, layout):
    a, b = operands(case[1], case[0])
    c = integers((*a.shape[:-1], b.shape[-1]), a.dtype, 3)
    with taking(fused_by_direct):
        check_matmul(GPU, a, b, c=c, beta=2, layouts=dict.fromkeys(("a", "b", "c", "out"), layout))


@pytest.mark.usefixtures("direct")
@each("activation", ["relu", "gelu", "swiglu"])
@each("size", [(3001, 3, 6), (37, 72, 54), (2, 40_000, 4)])
@each("dtype", [float16, float64])
def test_the_whole_epilogue(dtype, size, activation):
    residual = normal(result_shape(size[::2], activation), dtype, 4)
    with taking(on_direct):
        values = layer(*size, dtype, exact=False)
        check_linear(GPU, *values, activation=activation, residual=residual, layouts={"out": "c"})


@pytest.mark.usefixtures("direct")
@each("kind", KINDS)
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(kind):
    a, b = operands(kind, float32)
    a[..., -1, -1], b[..., 0, -1] = np.inf, np.nan
    with taking(on_direct):
        check_matmul(GPU, a, b, activation="relu")


@pytest.mark.usefixtures("direct")
def test_a_long_sum_is_shared_among_blocks_in_a_fixed_order_unless_that_is_forbidden():
    a, b = GPU.put_all(normal((300_000,), float32, 1), normal((300_000,), float32, 2))
    assert "fuselt_sum_parts" in str(fuselt.explain(fuselt.matmul, a, b))
    first, *others = (fetch(fuselt.matmul(a, b)) for _ in range(5))
    assert all(same_bits(first, other) for other in others)
    with fuselt.options(allow_split_k=False):
        assert fuselt.explain(fuselt.matmul, a, b).fused


@each(
    "shapes",
    [
        ((100_000, 3, 3), (100_000, 3, 3)),
        ((12, 1, 1, 1, 1, 3, 3), (12, 7, 5, 4, 12, 3, 1)),
        ((20_000, 16, 1), (20_000, 1, 16)),
        ((16, 128), (128, 128)),
        ((1, 1024), (1024, 512)),
        ((2048, 2048), (2048,)),
    ],
)
@pytest.mark.usefixtures("direct")
def test_small_matrices_and_vectors_take_one_launch(shapes):
    with taking(fused_by_direct):
        check_matmul(GPU, *(integers(shape, float32, seed) for seed, shape in enumerate(shapes)))


@pytest.mark.usefixtures("direct")
@each("kind", KINDS)
def test_a_call_stays_inside_its_arrays(kind):
    """Run this under compute-sanitizer, from which CuPy's pool would hide a stray access."""
    a, b = operands(kind, float16)
    with gpu.cupy.cuda.using_allocator(None), taking(on_direct):
        result = fuselt.matmul(gpu.cupy.asarray(a), gpu.cupy.asarray(b), out_dtype=float32)
    assert_equal(result, a.astype(float64) @ b.astype(float64))
