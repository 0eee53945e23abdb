"""Each known defect is avoided where it exists, whether an algorithm is fresh or stored."""

import numpy as np
import pytest

import fuselt
from fuselt import lt
from fuselt._backends.cublas import defects
from fuselt._dispatch import fallback
from fuselt._dtypes import E4M3, INT8
from fuselt._operations.linear import Layer
from fuselt._problem.activations import IDENTITY
from fuselt._problem.sizes import ROWS, upper
from fuselt._problem.variables import SCRATCH
from support import assert_equal, complex64, complex128, each, float16, float32, float64
from support.planning import (
    ADA,
    BLACKWELL,
    HOPPER,
    NOT_ROWS,
    PADDED,
    RTX_4090,
    RTX_5090,
    Algorithm,
    Script,
    array,
    inspect,
    library_steps,
    names,
    only_call,
    plan_backward,
    plan_linear,
    plan_matmul,
    plan_quantized,
    plan_with_fallback,
    split,
    tuned_to,
)
from support.planning_gpu import warned
from support.planning_runs import World

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")

SIZE = (512, 1024, 768)
BAD_K = 64 * 11 * 8 + 8  # eleven splits of whole stages leave eight terms over
SOUND = Algorithm()
Scheme = lt.ReductionScheme


def hopper_with(*version):
    return HOPPER._replace(cublas_version=version)


@pytest.fixture(params=["fresh", "stored"])
def offer(request):
    """Return the planner's circumstances when `algorithm` is the first that it considers."""

    def circumstances(algorithm, target=HOPPER):
        if request.param == "fresh":
            return {"script": Script([algorithm, SOUND], target=target)}
        stored = tuned_to(algorithm)
        return {"script": Script([SOUND, algorithm], target=target), "choose": stored}

    return circumstances


def mentions(plan, name):
    assert name in [defect.name for defect in defects.DEFECTS]
    return any(name in reason for reason in plan.reasons)


def test_every_defect_is_in_the_table_once_with_its_source():
    named = [value for value in vars(defects).values() if isinstance(value, defects.Defect)]
    assert set(named) <= set(defects.DEFECTS)
    assert len({defect.name for defect in defects.DEFECTS}) == len(defects.DEFECTS)
    assert all(defect.source and defect.description for defect in defects.DEFECTS)


def test_the_split_k_condition_is_the_one_that_was_measured():
    for splits in range(1, 65):
        for k in range(4096, 12_000, 7):
            measured = splits > 1 and k // 64 % splits == 0 and 0 < k % 64 < splits
            assert defects.split_drops_tail(k, 64, splits) == measured, (k, splits)


@pytest.mark.parametrize(
    ("target", "is_affected"),
    [
        (hopper_with(12, 6, 1), False),
        (hopper_with(12, 6, 3), True),
        (hopper_with(13, 1, 0), True),
        (hopper_with(14, 0, 0), False),
        (ADA, False),
        (BLACKWELL, True),
        (BLACKWELL._replace(capability=(11, 0)), True),
        (BLACKWELL._replace(capability=(12, 0)), False),
    ],
)
def test_the_dropped_tail_by_version_and_gpu(offer, target, is_affected):
    plan = plan_linear(32, BAD_K, 32, **offer(split(11), target))
    assert only_call(plan).algorithm == (SOUND if is_affected else split(11))
    assert mentions(plan, "split-k-tail") == is_affected

    plan = plan_linear(32, BAD_K, 32, backend="gemm", script=Script(target=target))
    assert (plan.workspace_bytes == 0) == is_affected


@pytest.mark.parametrize(
    ("k", "algorithm"),
    [(BAD_K - 8, split(11)), (BAD_K, split(8)), (BAD_K, split(11, identifier=14))],
)
def test_other_splits_are_kept(offer, k, algorithm):
    assert only_call(plan_linear(32, k, 32, **offer(algorithm))).algorithm == algorithm


def test_the_dropped_tail_is_judged_by_the_algorithm_s_own_stage():
    k, short_stages = 32 * 11 * 9 + 8, split(11)._replace(stages_id=34)
    for algorithm, expected in ((split(11), split(11)), (short_stages, SOUND)):
        plan = plan_linear(32, k, 32, script=Script([algorithm, SOUND]))
        assert only_call(plan).algorithm == expected


def test_the_dropped_tail_is_judged_by_k_after_padding():
    plan = plan_linear(32, BAD_K - 3, 32, choose=PADDED, script=Script([split(11), SOUND]))
    assert (only_call(plan).gemm.k, only_call(plan).algorithm) == (BAD_K, SOUND)


def test_if_every_offer_is_defective_one_that_does_not_split_is_asked_for():
    script = Script(lambda gemm: [split(11)] if gemm.reduction_mask else [SOUND])
    assert only_call(plan_linear(32, BAD_K, 32, script=script)).algorithm == SOUND


def test_a_weight_gradient_s_plan_can_be_judged_at_each_row_count():
    step = only_call(
        plan_backward(BAD_K, 32, 32, needs="w", script=Script([split(11)]), exact=NOT_ROWS)
    )
    for rows, expected in ((BAD_K, [defects.SPLIT_K_TAIL]), (BAD_K + 8, [])):
        assert defects.spoiling(HOPPER, step.gemm.at({ROWS: rows}), step.algorithm) == expected
    assert plan_backward(BAD_K + 8, 32, 32, needs="w", backend="gemm").workspace_bytes == 0


@each("scheme", [Scheme.INPLACE, Scheme.OUTPUT_TYPE])
def test_narrow_partial_sums_need_their_flag(offer, scheme):
    narrow = split(4, scheme=scheme)
    assert only_call(plan_linear(*SIZE, **offer(narrow))).algorithm == SOUND
    plan = plan_linear(*SIZE, **offer(narrow), allow_fp16_reduced_precision_reduction=True)
    assert only_call(plan).algorithm == narrow


def test_the_float64_gelu_epilogue_is_never_used():
    gemm = only_call(plan_linear(*SIZE, float64, activation="gelu_tanh")).gemm
    assert not gemm.epilogue & lt.Epilogue.GELU
    found = defects.spoiling(HOPPER, gemm._replace(epilogue=lt.Epilogue.GELU), SOUND)
    assert [defect.name for defect in found] == ["coarse-gelu"]


@each("backend", ["cublaslt", "gemm"])
def test_a_leading_dimension_past_int32_is_never_passed(backend):
    plan = plan_linear(3, 64, 64, arrays={"x": array(3, 64, strides=(2**30, 1))}, backend=backend)
    assert only_call(plan).addresses.b.buffer == SCRATCH
    assert mentions(plan, "wide-stride")


def test_an_unaligned_bias_is_copied():
    plan = plan_linear(*SIZE, arrays={"bias": array(768, offset=4)})
    assert only_call(plan).addresses.bias.buffer == SCRATCH
    assert mentions(plan, "unaligned-bias")


def test_a_broadcast_c_is_never_passed_as_such():
    plan = plan_matmul(array(512, 1024), array(1024, 768), c=array(768))
    assert only_call(plan).gemm.c.ld >= 768
    assert mentions(plan, "broadcast-c")


def test_a_half_c_is_never_added_in_place():
    a, b, out = array(512, 1024), array(1024, 768), array(512, 768)
    step = only_call(plan_matmul(a, b, c=out, out=out))
    assert step.addresses.c != step.addresses.d or step.gemm.d.dtype == float32


def test_gemm_is_not_trusted_to_round_a_half_sum_once():
    plan = plan_linear(*SIZE, float16, bias=False, backend="gemm")
    assert (names(plan), only_call(plan).gemm.d.dtype) == (["gemm", "apply_epilogue"], float32)
    assert mentions(plan, "gemm-rounds-early")


@pytest.mark.parametrize(
    ("version", "is_affected"),
    [((13, 5, 0), False), ((13, 5, 1), True), ((13, 6, 0), True), ((13, 7, 0), False)],
)
def test_the_versions_that_cannot_be_asked_during_a_capture(version, is_affected):
    assert defects.QUERY_IN_CAPTURE.affects(hopper_with(*version)) == is_affected


def test_a_stored_algorithm_runs_only_where_it_is_offered():
    """The library's check does not see addresses, so only its heuristic knows what is safe."""
    stored = tuned_to(split(4))
    script = Script(lambda gemm: [SOUND, split(4)] if gemm.b.alignment == 16 else [SOUND])
    assert only_call(plan_linear(64, 512, 64, script=script, choose=stored)).algorithm == split(4)
    assert only_call(plan_linear(64, 514, 64, script=script, choose=stored)).algorithm == SOUND


def test_an_algorithm_is_checked_against_the_real_problem(offer):
    circumstances = offer(Algorithm(5))
    circumstances["script"].accepts = lambda gemm, algorithm: algorithm.id != 5 or gemm.b.ld == 1024
    assert only_call(plan_linear(*SIZE, **circumstances)).algorithm == Algorithm(5)
    wide = {"x": array(512, 1024, strides=(2048, 1))}
    assert only_call(plan_linear(*SIZE, arrays=wide, **circumstances)).algorithm == SOUND


def test_an_algorithm_keeps_to_the_workspace_limit(offer):
    assert only_call(plan_linear(*SIZE, workspace_bytes=1000, **offer(split(4)))).algorithm == SOUND


@each("circumstances", [{"workspace_bytes": 0}, {"saves_memory": True}])
def test_a_tile_counter_is_done_without_where_there_is_no_workspace(circumstances):
    script = Script([Algorithm(workspace_bytes=4)])
    assert plan_linear(*SIZE, script=script).workspace_bytes == 4
    plan = plan_linear(*SIZE, script=script, **circumstances)
    assert (plan.backend, plan.workspace_bytes) == ("cublaslt", 0)


@each("backend", ["cublaslt", "gemm"])
@pytest.mark.parametrize(
    ("target", "is_affected"),
    [(RTX_5090, True), (RTX_5090._replace(cublas_version=(13, 6, 1)), False), (HOPPER, False)],
)
def test_a_small_shared_input_is_copied_for_each_batch(target, is_affected, backend):
    circumstances = {"script": Script(target=target), "backend": backend}
    plan = plan_matmul(array(128, 64), array(32, 64, 256), **circumstances)
    assert (only_call(plan).gemm.b.batch_stride > 0) == is_affected
    assert mentions(plan, "shared-batch") == is_affected

    windows = array(32, 128, 64, strides=(64, 64, 1))
    plan = plan_matmul(windows, array(32, 64, 256), c=array(128, 256), **circumstances)
    assert (only_call(plan).gemm.b.batch_stride == 128 * 64) == is_affected
    assert only_call(plan).gemm.c.batch_stride > 0 or not is_affected

    large = plan_matmul(array(1024, 1024), array(32, 1024, 256), **circumstances)
    assert only_call(large).gemm.b.batch_stride == 0


@each("shapes", [((200_000, 64), (64, 64)), ((3, 64, 64), (3, 64, 64))])
def test_an_int8_product_that_is_refused_is_cut(shapes):
    def offers(gemm):
        return [SOUND] * (gemm.batches == 1 and upper(gemm.d.columns) <= 65536)

    a, b = (array(*shape, dtype=INT8) for shape in shapes)
    plan = plan_matmul(a, b, script=Script(offers))
    assert sum(step.gemm.d.columns for step in library_steps(plan)) == a.size // 64
    assert mentions(plan, "int8-refused")
    assert len(library_steps(plan_matmul(a, b))) == 1


@pytest.mark.parametrize(
    ("target", "triggers"),
    [
        (HOPPER, True),
        (BLACKWELL, True),
        (BLACKWELL._replace(cublas_version=(13, 6, 0)), False),
        (RTX_5090._replace(cublas_version=(13, 3, 0)), False),
    ],
)
def test_our_kernels_hold_their_successor_back_where_it_reads_scales_early(target, triggers):
    plan = plan_quantized(*SIZE, E4M3, per_row=True, on_the_fly=True, script=Script(target=target))
    assert names(plan)[:2] == ["quantize", "cublaslt"]
    assert dict(plan.steps[0].kernel.constants)["TRIGGERS_PDL"] == triggers


def test_a_share_of_a_gpu_runs_no_large_clusters():
    large, small = Algorithm(cluster_shape_id=6), Algorithm(cluster_shape_id=3)
    assert only_call(plan_linear(*SIZE, script=Script([large, small]))).algorithm == large
    script = Script([large, small], target=HOPPER._replace(is_mps_share=True))
    assert only_call(plan_linear(*SIZE, script=script)).algorithm == small
    assert names(plan_linear(*SIZE, script=script, failed=["cublaslt"])) == ["reference"]
    assert plan_linear(*SIZE, float32, script=script, backend="gemm").backend == "gemm"
    with pytest.raises(fuselt.UnsupportedError, match="MPS"):
        plan_linear(*SIZE, script=script, backend="gemm")


def offers_by_alignment(gemm):
    """The real heuristic offers only algorithm 66 for matrices that TMA can read."""
    return [SOUND if gemm.a.alignment >= 16 else Algorithm(21)]


def warnings_of(plan):
    return " ".join(plan.warnings)


@pytest.mark.parametrize(
    ("version", "fixed"),
    [
        ((12, 8, 4), "12.8.5"),
        ((12, 8, 5), None),
        ((12, 9, 1), "12.9.2"),
        ((12, 9, 3), None),
        ((13, 0, 2), "13.1.1"),
        ((13, 1, 2), None),
        ((13, 2, 1), "13.2.2"),
        ((13, 3, 0), None),
    ],
)
def test_tensor_memory_is_escaped_and_names_the_version_to_install(version, fixed):
    target = BLACKWELL._replace(cublas_version=version)
    plans = [
        plan_linear(*SIZE, script=Script([SOUND, Algorithm(21)], target=target)),
        plan_linear(*SIZE, script=Script(offers_by_alignment, target=target)),
        plan_linear(*SIZE, script=Script(target=target), backend="gemm"),
    ]
    assert [only_call(plan).algorithm.id for plan in plans[:2]] == [21 if fixed else 66] * 2
    assert only_call(plans[2]).gemm.a.dtype == (float32 if fixed else float16)
    for plan in plans:
        assert f"install cuBLAS {fixed} " in warnings_of(plan) if fixed else not plan.warnings


SPARK = RTX_5090._replace(name="GB10", capability=(12, 1))


@pytest.mark.parametrize(
    ("stored", "target", "defect", "remedy"),
    [
        (E4M3, RTX_4090, "illegal-access", "13.3 "),
        (E4M3, ADA, "illegal-access", "13.3 "),
        (E4M3, RTX_5090, "illegal-access", "13.3 "),
        (
            INT8,
            hopper_with(12, 9, 3),
            "int8-wrong",
            "13.0.2 or a later release that has the fix, which needs CUDA 13",
        ),
    ],
)
def test_a_type_that_meets_a_defect_never_reaches_the_library(stored, target, defect, remedy):
    plan = plan_quantized(*SIZE, stored, script=Script(target=target))
    assert only_call(plan).gemm.a.dtype == float16
    (warning,) = plan.warnings
    assert f"'{defect}'" in warning
    assert f"install cuBLAS {remedy}" in warning

    mended = target._replace(cublas_version=(13, 3, 0))
    plan = plan_quantized(*SIZE, stored, script=Script(target=mended))
    assert (only_call(plan).gemm.a.dtype, warnings_of(plan)) == (stored, "")


@each("backend", ["cublaslt", "gemm"])
def test_half_types_are_multiplied_as_float32_on_dgx_spark(backend):
    plan = plan_linear(*SIZE, script=Script(target=SPARK), backend=backend)
    assert only_call(plan).gemm.a.dtype == float32
    assert "cuBLAS 13.3 " in warnings_of(plan)
    assert not plan_linear(*SIZE, script=Script(target=RTX_5090)).warnings


def test_an_int8_product_stays_exact_in_a_wider_type():
    a, b = np.full((24, 2200), -128, np.int8), np.full((2200, 40), 127, np.int8)
    a[:, 0] = 1  # the sum is then odd, and too large for float32
    with World(hopper_with(12, 9, 3)).interpreting() as plans:
        assert_equal(fuselt.matmul(a, b), 127 - 2199 * 128 * 127)
    assert {step.gemm.a.dtype for step in library_steps(plans[0])} == {float16}


def test_float32_stays_float32_under_nvidia_tf32_override():
    script = Script(target=HOPPER._replace(overrides_tf32=True))
    for backend in ("cublaslt", "gemm"):
        plan = plan_linear(*SIZE, float32, script=script, backend=backend)
        assert only_call(plan).gemm.compute_type == lt.ComputeType.COMPUTE_32F_PEDANTIC
    plan = plan_linear(*SIZE, float32, script=script, fp32_precision="tf32")
    assert only_call(plan).gemm.compute_type == lt.ComputeType.COMPUTE_32F_FAST_TF32


def test_complex_numbers_escape_tensor_memory_in_a_wider_type():
    script = Script(target=BLACKWELL._replace(cublas_version=(13, 0, 2)))
    plan = plan_linear(*SIZE, complex64, script=script, backend="gemm", fp32_precision="tf32")
    assert only_call(plan).gemm.a.dtype == complex128


def test_a_defect_is_warned_of_once_and_only_by_a_call(monkeypatch):
    monkeypatch.setattr(fallback, "_defects_warned_of", set())
    script = Script(offers_by_alignment, target=BLACKWELL._replace(cublas_version=(13, 1, 0)))
    with warned(RuntimeWarning) as texts:
        for rows in (512, 1024):
            arrays = {"x": array(rows, 1024), "weight": array(768, 1024)}
            call, _, _ = inspect(Layer(IDENTITY, None, False), arrays, script)
            plan_with_fallback(fallback.Attempt(call), rows).announce()
    assert len(texts) == 1
