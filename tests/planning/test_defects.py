"""Each known defect is avoided where it exists, whether an algorithm is fresh or stored."""

import pytest

from fuselt import lt
from fuselt._planning import defects
from fuselt._planning.builder import Choice
from fuselt._planning.sizes import Slot
from support import HALF, each, float16, float32, float64
from support.planning import (
    ADA,
    BLACKWELL,
    HOPPER,
    Algorithm,
    Script,
    array,
    names,
    only_call,
    plan_backward,
    plan_linear,
    plan_matmul,
    split,
)

SIZE = (512, 1024, 768)
BAD_DEPTH = 64 * 11 * 8 + 8  # eleven splits of whole stages leave eight terms over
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
        stored = Choice(algorithm=algorithm.to_bytes())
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
        for depth in range(4096, 12_000, 7):
            measured = splits > 1 and depth // 64 % splits == 0 and 0 < depth % 64 < splits
            assert defects.split_drops_tail(depth, 2, splits) == measured, (depth, splits)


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
    plan = plan_linear(32, BAD_DEPTH, 32, **offer(split(11), target))
    assert only_call(plan).algorithm == (SOUND if is_affected else split(11))
    assert mentions(plan, "split-k-tail") == is_affected

    plan = plan_linear(32, BAD_DEPTH, 32, backend="gemm", script=Script(target=target))
    assert (plan.workspace_bytes == 0) == is_affected


@pytest.mark.parametrize(
    ("depth", "algorithm"),
    [(BAD_DEPTH - 8, split(11)), (BAD_DEPTH, split(8)), (BAD_DEPTH, split(11, identifier=14))],
)
def test_other_splits_are_kept(offer, depth, algorithm):
    assert only_call(plan_linear(32, depth, 32, **offer(algorithm))).algorithm == algorithm


def test_the_dropped_tail_is_judged_by_the_depth_after_padding():
    plan = plan_linear(
        32, BAD_DEPTH - 3, 32, choose=Choice("padded"), script=Script([split(11), SOUND])
    )
    assert (only_call(plan).gemm.depth, only_call(plan).algorithm) == (BAD_DEPTH, SOUND)


def test_if_every_offer_is_defective_one_that_does_not_split_is_asked_for():
    script = Script(lambda gemm: [split(11)] if gemm.reduction_mask else [SOUND])
    assert only_call(plan_linear(32, BAD_DEPTH, 32, script=script)).algorithm == SOUND


def test_a_weight_gradient_s_template_can_be_judged_at_each_row_count():
    step = only_call(plan_backward(BAD_DEPTH, 32, 32, needs="w", script=Script([split(11)])))
    assert defects.striking(HOPPER, step.gemm.at(BAD_DEPTH), step.algorithm) == [
        defects.SPLIT_K_TAIL
    ]
    assert defects.striking(HOPPER, step.gemm.at(BAD_DEPTH + 8), step.algorithm) == []
    assert plan_backward(BAD_DEPTH + 8, 32, 32, needs="w", backend="gemm").workspace_bytes == 0


@each("scheme", [Scheme.INPLACE, Scheme.OUTPUT_TYPE])
def test_narrow_partial_sums_need_their_flag(offer, scheme):
    narrow = split(4, scheme=scheme)
    assert only_call(plan_linear(*SIZE, **offer(narrow))).algorithm == SOUND
    plan = plan_linear(*SIZE, **offer(narrow), allow_fp16_reduced_precision_reduction=True)
    assert only_call(plan).algorithm == narrow


@pytest.mark.parametrize(
    ("identifier", "target", "is_fused"),
    [
        (66, HOPPER, True),
        (20, HOPPER, False),
        (23, HOPPER, False),
        (24, HOPPER, False),
        (9999, HOPPER, False),
        (66, hopper_with(99, 0, 0), False),
        (66, HOPPER._replace(capability=(99, 0)), False),
    ],
)
def test_relu_is_fused_only_where_it_is_known_to_keep_nan(offer, identifier, target, is_fused):
    plan = plan_linear(*SIZE, activation="relu", **offer(Algorithm(identifier), target))
    assert only_call(plan).algorithm.id == identifier, "the fastest algorithm is kept"
    assert bool(only_call(plan).gemm.epilogue & lt.Epilogue.RELU) == is_fused
    assert mentions(plan, "relu-loses-nan") != is_fused


@each("dtype", [*HALF, float32])
def test_a_split_that_adds_the_bias_late_is_given_unrounded_sums(offer, dtype):
    plan = plan_linear(*SIZE, dtype, **offer(split(4, identifier=21)))
    assert (only_call(plan).algorithm.id, only_call(plan).gemm.d.dtype) == (21, float32)
    assert mentions(plan, "late-bias") == (dtype in HALF)


def test_the_float64_gelu_epilogue_is_never_used():
    gemm = only_call(plan_linear(*SIZE, float64, activation="gelu_tanh")).gemm
    assert not gemm.epilogue & lt.Epilogue.GELU
    struck = defects.striking(HOPPER, gemm._replace(epilogue=lt.Epilogue.GELU), SOUND)
    assert [defect.name for defect in struck] == ["coarse-gelu"]


@each("backend", ["cublaslt", "gemm"])
def test_a_leading_dimension_past_int32_is_never_passed(backend):
    plan = plan_linear(3, 64, 64, arrays={"x": array(3, 64, strides=(2**30, 1))}, backend=backend)
    assert only_call(plan).addresses.b.slot == Slot.SCRATCH
    assert mentions(plan, "wide-stride")


def test_an_unaligned_bias_is_copied():
    plan = plan_linear(*SIZE, arrays={"bias": array(768, offset=4)})
    assert only_call(plan).addresses.bias.slot == Slot.SCRATCH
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
    assert (names(plan), only_call(plan).gemm.d.dtype) == (["gemm", "finish"], float32)
    assert mentions(plan, "gemm-rounds-early")


@pytest.mark.parametrize(
    ("version", "is_affected"),
    [((13, 5, 0), False), ((13, 5, 1), True), ((13, 6, 0), True), ((13, 7, 0), False)],
)
def test_the_versions_that_cannot_be_asked_during_a_capture(version, is_affected):
    assert defects.QUERY_IN_CAPTURE.affects(hopper_with(*version)) == is_affected


def test_a_stored_algorithm_runs_only_where_it_is_offered():
    """The library's check does not see addresses, so only its heuristic knows what is safe."""
    stored = Choice(algorithm=split(4).to_bytes())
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
