"""The precision flags change the arithmetic where they say so, and nowhere else."""

import math

import numpy as np
import pytest

import fuselt
from fuselt.lt import ReductionScheme
from support import (
    DEVICES,
    HALF,
    assert_equal,
    assert_within,
    bfloat16,
    check_linear,
    each,
    expect_linear,
    float16,
    float32,
    float64,
    gpu,
    layer,
    on,
    relative_error,
    run_threads,
    same_bits,
)
from support.bounds import epsilon
from support.routes import as_bf16x3, assert_takes, splitting_k, taking

# Few results and many terms, where the library likes to split K.
LONG = [(4, 32768, 4), (4, 32768, 8), (32, 16384, 32), (16, 8192, 128), (64, 16384, 64)]
ODD = [(33, 16383, 35), (128, 4097, 128)]  # where the library likes narrow partial sums
REDUCED_REDUCTION = {
    float16: "allow_fp16_reduced_precision_reduction",
    bfloat16: "allow_bf16_reduced_precision_reduction",
}
IN_THE_RESULT_TYPE = (ReductionScheme.INPLACE, ReductionScheme.OUTPUT_TYPE)


@on("auto", "cublaslt")
def test_float16_accumulation_loses_precision_only_while_it_is_allowed(backend):
    values = layer(256, 4096, 256, float16, exact=False)
    arrays, exact = backend.put_all(*values), expect_linear(*values).value
    before = fuselt.linear(*arrays)
    with fuselt.options(allow_fp16_accumulation=True):
        during = fuselt.linear(*arrays)
    assert same_bits(fuselt.linear(*arrays), before)
    # One rounding costs at most half an epsilon; hundreds of them cost more, but far from all.
    assert relative_error(before, exact) < epsilon(float16) / 2 < relative_error(during, exact)
    assert relative_error(during, exact) < math.sqrt(4096) * epsilon(float16)


@each("types", [(float16, float32), (bfloat16, bfloat16), (float32, float16), (float64, float64)])
@on(*DEVICES)
def test_float16_accumulation_leaves_other_calls_alone(backend, types):
    arrays = backend.put_all(*layer(64, 2048, 64, types[0], exact=False))
    plain = fuselt.linear(*arrays, out_dtype=types[1])
    with fuselt.options(allow_fp16_accumulation=True):
        assert same_bits(fuselt.linear(*arrays, out_dtype=types[1]), plain)


@each("dtype", HALF)
@on("cublaslt")
def test_partial_sums_are_held_in_a_half_type_only_when_that_is_allowed(backend, dtype):
    other = REDUCED_REDUCTION[bfloat16 if dtype == float16 else float16]
    changed = []
    for size in LONG + ODD:
        arrays = backend.put_all(*layer(*size, dtype, exact=False))
        algorithm = fuselt.explain(fuselt.linear, *arrays).algorithm
        assert algorithm.reduction_scheme not in IN_THE_RESULT_TYPE
        plain = fuselt.linear(*arrays)
        with fuselt.options(**{other: True}):
            assert same_bits(fuselt.linear(*arrays), plain)
        with fuselt.options(**{REDUCED_REDUCTION[dtype]: True}):
            algorithm = fuselt.explain(fuselt.linear, *arrays).algorithm
            if algorithm.split_k > 1 and algorithm.reduction_scheme in IN_THE_RESULT_TYPE:
                changed.append(not same_bits(fuselt.linear(*arrays), plain))
    if not changed:
        pytest.skip("this library prefers no reduced-precision reduction at these sizes")
    assert any(changed)


@each("dtype", [float16, float32, float64])
@on("auto", "cublaslt")
@pytest.mark.usefixtures("without_hopper_or_direct")
def test_split_k_can_be_forbidden(backend, dtype):
    if dtype != float64:
        arrays = backend.put_all(*layer(*LONG[2], dtype))
        assert_takes(fuselt.explain(fuselt.linear, *arrays), splitting_k)
    with fuselt.options(allow_split_k=False):
        for size in LONG[1:4]:
            values = layer(*size, dtype)
            arrays = backend.put_all(*values)
            explanation = fuselt.explain(fuselt.linear, *arrays)
            assert explanation.backend != "gemm"
            assert not splitting_k(explanation)
            assert_within(fuselt.linear(*arrays), expect_linear(*values))


@on("cublaslt")
def test_forbidding_split_k_changes_the_order_of_a_long_sum(backend):
    gpu.require_hopper("that a long sum is split")
    arrays = backend.put_all(*layer(32, 16384, 32, float32, exact=False))
    with taking(splitting_k):
        split = fuselt.linear(*arrays)
    with fuselt.options(allow_split_k=False):
        assert not same_bits(fuselt.linear(*arrays), split)


@on("auto", "cublaslt", "gemm")
def test_tf32_keeps_eleven_bits_only_while_it_is_allowed(backend):
    gpu.require_capability(80, "TF32")
    values = layer(512, 512, 512, float32, exact=False)
    arrays, exact = backend.put_all(*values), expect_linear(*values).value
    before = fuselt.linear(*arrays)
    with fuselt.options(fp32_precision="tf32"):
        during = fuselt.linear(*arrays)
        assert_within(during, expect_linear(*values))
    assert same_bits(fuselt.linear(*arrays), before)
    assert relative_error(before, exact) < math.sqrt(512) * epsilon(float32)
    assert 2.0**-14 < relative_error(during, exact) < 2.0**-9


@each("precision", ["tf32", "bf16x3"])
@each("dtype", [float16, bfloat16, float64])
@on("auto", "gemm")
def test_the_float32_precision_leaves_other_types_alone(backend, dtype, precision):
    size = (1024, 1024, 1024)  # at which float32 would be split
    arrays = backend.put_all(*layer(*size, dtype, exact=False))
    plain = fuselt.linear(*arrays)
    with fuselt.options(fp32_precision=precision):
        assert same_bits(fuselt.linear(*arrays), plain)
        if (backend.name, precision) == ("auto", "bf16x3"):
            single = backend.xp.empty(size[:2], float32)
            assert_takes(fuselt.explain(fuselt.linear, single, single), as_bf16x3)


@on("cublaslt")
def test_each_thread_computes_under_its_own_flags(backend):
    arrays = backend.put_all(*layer(128, 2048, 128, float16, exact=False))

    def compute(index):
        with fuselt.options(backend="cublaslt", allow_fp16_accumulation=bool(index % 2)):
            return [fuselt.linear(*arrays) for _ in range(10)]

    alone = [compute(0)[0], compute(1)[0]]
    assert not same_bits(*alone)
    for index, results in enumerate(run_threads(4, compute)):
        assert all(same_bits(y, alone[index % 2]) for y in results)


@pytest.mark.usefixtures("restore_options")
@on("cublaslt")
def test_process_defaults_reach_a_call_that_was_already_planned(backend):
    arrays = backend.put_all(*layer(128, 2048, 128, float16, exact=False))
    before = fuselt.linear(*arrays)
    with fuselt.options(allow_fp16_accumulation=True):
        scoped = fuselt.linear(*arrays)
    fuselt.set_options(allow_fp16_accumulation=True)
    assert same_bits(fuselt.linear(*arrays), scoped)
    assert not same_bits(scoped, before)


@each("limit", [0, 4096, 2**20])
@on("auto", "cublaslt", "gemm")
def test_the_workspace_limit_holds(backend, limit):
    with fuselt.options(workspace_bytes=limit):
        for dtype in (float16, float32):
            values = layer(32, 16384, 32, dtype)
            arrays = backend.put_all(*values)
            assert fuselt.explain(fuselt.linear, *arrays).workspace_bytes <= limit
            assert_within(fuselt.linear(*arrays), expect_linear(*values))


@each("carveout", [1, 16, 100, 10_000])
@on(*DEVICES)
def test_a_carveout_is_only_a_hint(backend, carveout):
    with fuselt.options(sm_carveout=carveout):
        for size in [(3, 512, 256), (300, 264, 256), (24, 11528, 24)]:
            check_linear(backend, *layer(*size, float16), activation="relu")


@each("alpha", [2.0**17, 2.0**-30])
@on("auto", "cublaslt", "gemm")
def test_scalars_that_float16_cannot_hold_are_summed_in_float32(backend, alpha):
    value = 2.0**-6 if alpha > 1 else 2.0**10
    a = backend.put(np.full((64, 64), value, float16))
    with fuselt.options(allow_fp16_accumulation=True):
        y = fuselt.matmul(a, a, alpha=alpha, c=backend.put(np.ones(64, float16)), beta=2)
    assert_equal(y, alpha * 64 * value**2 + 2)
