"""Options and real addresses, as the libraries receive them."""

import pytest

import fuselt
from fuselt import lt
from fuselt._backends.cublas import padding
from fuselt._backends.cublas.runtime import launches
from support import (
    Backend,
    assert_within,
    bfloat16,
    check_linear,
    each,
    float16,
    float32,
    float64,
    integers,
    layer,
)
from support.planning_gpu import watch_gemm
from support.quantized import E4M3, expect_quantized, from_codes, require_format

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("device", "library_first")]

GPU = Backend("auto")
Compute, Data = lt.ComputeType, lt.DataType
COMPUTE_TYPES = [
    (float16, {}, Compute.COMPUTE_32F, Data.R_32F),
    (float16, {"allow_fp16_accumulation": True}, Compute.COMPUTE_16F, Data.R_16F),
    (bfloat16, {"allow_fp16_accumulation": True}, Compute.COMPUTE_32F, Data.R_32F),
    (float32, {}, Compute.COMPUTE_32F, Data.R_32F),
    (float32, {"fp32_precision": "tf32"}, Compute.COMPUTE_32F_FAST_TF32, Data.R_32F),
    (float64, {"fp32_precision": "tf32"}, Compute.COMPUTE_64F, Data.R_64F),
]


@pytest.fixture
def launched(monkeypatch):
    """The descriptors with which `cublasLtMatmul` is called."""
    made, real = [], launches.descriptors_for

    def watched(gemm):
        made.append(real(gemm))
        return made[-1]

    monkeypatch.setattr(launches, "descriptors_for", watched)
    return made


def run(dtype, **options):
    with fuselt.options(**options):
        check_linear(GPU, *layer(40, 64, 48, dtype)[:2])


@pytest.mark.parametrize(("dtype", "options", "compute", "scale"), COMPUTE_TYPES, ids=str)
def test_the_compute_type(queries, launched, dtype, options, compute, scale):
    run(dtype, backend="cublaslt", **options)  # "auto" may decline a permission
    for descriptor in (queries[0].descriptor, launched[-1].operation):
        assert (descriptor.compute_type, descriptor.scale_type) == (compute, scale)


@pytest.mark.parametrize(
    ("dtype", "options", "mask"),
    [
        (float16, {}, 2),
        (float16, {"allow_fp16_reduced_precision_reduction": True}, 7),
        (float16, {"allow_bf16_reduced_precision_reduction": True}, 2),
        (bfloat16, {}, 2),
        (bfloat16, {"allow_bf16_reduced_precision_reduction": True}, 7),
        (bfloat16, {"allow_fp16_reduced_precision_reduction": True}, 2),
        (float16, {"allow_split_k": False, "allow_fp16_reduced_precision_reduction": True}, 0),
        (float32, {"allow_split_k": False}, 0),
        (float64, {"allow_split_k": False}, 0),
        (float16, {"batch_invariant": True}, 0),
    ],
    ids=str,
)
def test_the_reduction_mask(queries, dtype, options, mask):
    run(dtype, **options)
    assert queries[0].preference.reduction_scheme_mask == mask


@each("limit", [None, 0, 1 << 20])
def test_the_workspace_limit(device, queries, limit):
    run(float16, workspace_bytes=limit)
    default = (32 if device.target.capability >= (9, 0) else 4) << 20
    assert queries[0].preference.max_workspace_bytes == (default if limit is None else limit)


@each("carveout", [0, 8])
def test_the_carveout(device, queries, launched, carveout):
    run(float16, sm_carveout=carveout)
    target = device.target.sm_count - carveout if carveout else 0
    assert queries[0].descriptor.sm_count_target == target
    assert launched[-1].operation.sm_count_target == target


@each("fast", [False, True])
def test_fast_accumulation(queries, launched, fast):
    require_format(GPU, E4M3)
    x, weight = (
        from_codes(GPU, integers((rows, 64), float32, rows), 0.5, E4M3, bfloat16)
        for rows in (32, 48)
    )
    with fuselt.options(fp8_fast_accumulation=fast):
        assert_within(fuselt.linear(x, weight), expect_quantized(x, weight))
    assert queries[0].descriptor.fast_accum == launched[-1].operation.fast_accum == fast


@pytest.mark.parametrize(("dtype", "options", "compute", "_scale"), COMPUTE_TYPES, ids=str)
def test_plain_gemm_is_given_the_options_too(device, monkeypatch, dtype, options, compute, _scale):
    calls = watch_gemm(monkeypatch, device)
    run(dtype, backend="gemm", sm_carveout=8, workspace_bytes=1 << 20, **options)
    (call,) = calls
    assert call["compute_type"] == compute
    assert call["math_mode"] & lt.MathMode.DISALLOW_REDUCED_PRECISION_REDUCTION
    assert call["sm_count_target"] == device.target.sm_count - 8
    assert call["workspace_bytes"] <= 1 << 20


@pytest.mark.parametrize(
    ("name", "matrix"), [("weight", "a"), ("x", "b"), ("residual", "c"), ("out", "d")]
)
def test_each_alignment_comes_from_its_own_operand(monkeypatch, queries, name, matrix):
    monkeypatch.setattr(padding, "may_gain", lambda *_: False)
    x, weight, _ = layer(40, 64, 48, float16)
    residual = integers((40, 48), float16)
    for layout, alignment in {"c": 16, "shifted_4": 8, "shifted_2": 4, "shifted_1": 2}.items():
        queries.clear()
        check_linear(GPU, x, weight, residual=residual, layouts={"out": "c", name: layout})
        preference = queries[0].preference
        asked = {each: getattr(preference, f"min_alignment_{each}_bytes") for each in "abcd"}
        assert asked == dict.fromkeys("abcd", 16) | {matrix: alignment}


def test_an_odd_row_stride_lowers_the_alignment_too(monkeypatch, queries):
    monkeypatch.setattr(padding, "may_gain", lambda *_: False)
    check_linear(GPU, *layer(40, 64, 48, float16)[:2], layouts={"x": "odd"})
    assert queries[0].preference.min_alignment_b_bytes == 2


def test_each_launch_has_its_own_row_count_and_bias(queries, launched):
    kept = []
    for rows in (33, 40, 37):
        kept.append(GPU.put_all(*layer(rows, 64, 48, float16)))
        fuselt.linear(*kept[-1])
        descriptors = launched[-1]
        assert descriptors.operation.epilogue == lt.Epilogue.BIAS
        assert descriptors.operation.bias_pointer == kept[-1][2].data.ptr
        assert (descriptors.b.cols, descriptors.c.cols, descriptors.d.cols) == (rows,) * 3
    assert queries[0].descriptor.bias_pointer != 0, "the heuristic reads its alignment"
