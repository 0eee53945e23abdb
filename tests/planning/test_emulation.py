"""Where `allow_cublas_emulation` changes a plan, and that it changes nothing elsewhere."""

import dataclasses

import pytest

import fuselt
from fuselt import lt
from fuselt._backends.cublas import defects
from fuselt._backends.cublas.runtime.descriptors import descriptors_for
from fuselt._tuning.keys import section_of
from support import bfloat16, complex64, complex128, each, float16, float32, float64
from support.planning import (
    BLACKWELL,
    GPUS,
    HOPPER,
    RTX_4090,
    RTX_5090,
    Algorithm,
    Script,
    names,
    only_call,
    plan_linear,
    tuned_to,
)

SIZE = (4096, 4096, 4096)
BF16X9 = lt.ComputeType.COMPUTE_32F_EMULATED_16BFX9
FIXED_POINT = lt.ComputeType.COMPUTE_64F_EMULATED_FIXEDPOINT
NATIVE = Algorithm(id=23)
EMULATING = Algorithm(id=70, workspace_bytes=1 << 30, floating_point_emulation_support=True)


def library(target=RTX_5090, emulated=(EMULATING, NATIVE), **behaviour):
    """Return a script that offers `emulated`, or `emulated(gemm)`, for an emulated compute type."""

    def offers(gemm):
        if gemm.compute_type not in (BF16X9, FIXED_POINT):
            return [NATIVE]
        answers = emulated(gemm) if callable(emulated) else emulated
        return [each for each in answers if each.workspace_bytes <= gemm.workspace_limit]

    return Script(offers, target=target, **behaviour)


def allowed(script, dtype=float64, size=SIZE, **circumstances):
    circumstances = {"bias": False, "allow_cublas_emulation": True} | circumstances
    return plan_linear(*size, dtype, script=script, **circumstances)


def assert_as_by_default(script, dtype=float64, **circumstances):
    """Check that the option changes no step and adds no warning. Return the plan."""
    plan = allowed(script, dtype, **circumstances)
    default = allowed(script, dtype, **circumstances, allow_cublas_emulation=False)
    assert dataclasses.replace(plan, reasons=()) == dataclasses.replace(default, reasons=())
    return plan


def was_asked(script):
    return any(query.compute_type in (BF16X9, FIXED_POINT) for query in script.queries)


@each("dtype", [float16, bfloat16, float32, float64, complex64, complex128])
@each("name", GPUS)
def test_which_gpus_emulate_which_types(name, dtype):
    script = library(GPUS[name])
    allowed(script, dtype, allow_cublas_emulation=False)
    assert not was_asked(script)
    if dtype in (float32, complex64) and name == "B200":
        assert only_call(allowed(script, dtype)).compute_type == BF16X9
    elif dtype in (float64, complex128) and name not in ("T4", "B200"):
        assert only_call(allowed(script, dtype)).compute_type == FIXED_POINT
    else:
        assert_as_by_default(script, dtype)
        assert not was_asked(script)


@pytest.mark.parametrize(
    ("dtype", "capability", "version", "emulates"),
    [
        (float32, (10, 0), (12, 8, 5), False),
        (float32, (10, 0), (12, 9, 2), True),
        (float32, (10, 3), (13, 7, 0), True),
        (float32, (11, 0), (13, 7, 0), False),
        (float64, (8, 9), (12, 9, 2), False),
        (float64, (8, 9), (13, 0, 2), False),
        (float64, (8, 9), (13, 1, 0), True),
        (float64, (10, 3), (13, 11, 0), False),
        (float64, (11, 0), (13, 11, 0), False),
        (float64, (12, 1), (13, 11, 0), True),
    ],
)
def test_the_versions_and_capabilities_at_the_edges(dtype, capability, version, emulates):
    script = library(BLACKWELL._replace(capability=capability, cublas_version=version))
    assert (only_call(allowed(script, dtype)).algorithm == EMULATING) == emulates


def refusing(_):
    raise fuselt.CublasError("refused", lt.Status.INTERNAL_ERROR)


@pytest.mark.parametrize(
    "behaviour",
    [
        {"emulated": []},
        {"emulated": [Algorithm(id=24), EMULATING]},
        {"emulated": refusing},
        {"accepts": lambda _, algorithm: algorithm != EMULATING},
    ],
    ids=["nothing offered", "native is faster", "an error", "cannot run"],
)
def test_it_is_only_a_permission(behaviour):
    plan = assert_as_by_default(library(**behaviour), fallback="raise")
    assert "cuBLASLt offers no faster emulation of this product" in plan.reasons


@pytest.mark.parametrize(
    "circumstances",
    [
        {"batch_invariant": True},
        {"allow_split_k": False},
        {"saves_memory": True},
        {"backend": "gemm"},
        {"failed": ["cublaslt"]},
    ],
    ids=str,
)
@pytest.mark.parametrize(("target", "dtype"), [(RTX_5090, float64), (BLACKWELL, float32)])
def test_what_rules_it_out(target, dtype, circumstances):
    script = library(target)
    assert_as_by_default(script, dtype, **circumstances)
    assert not was_asked(script)


def test_float32_that_is_not_plain_is_left_alone():
    assert_as_by_default(library(BLACKWELL), float32, fp32_precision="tf32")
    assert_as_by_default(library(BLACKWELL), float32, fp32_precision="bf16x3")
    assert_as_by_default(library(BLACKWELL._replace(overrides_tf32=True)), float32)


def test_a_step_gets_the_workspace_that_it_asks_for_within_the_limit():
    needed = EMULATING.workspace_bytes
    assert allowed(library()).workspace_bytes == needed
    assert allowed(library(), workspace_bytes=needed).workspace_bytes == needed
    assert_as_by_default(library(), workspace_bytes=needed - 1)
    greedy = [EMULATING._replace(workspace_bytes=(8 << 30) + 1)]
    assert_as_by_default(library(emulated=greedy))
    assert allowed(library(emulated=greedy), workspace_bytes=9 << 30).workspace_bytes > 8 << 30


@each("size", [(1024, 1024, 1024), (4096, 256, 4096), SIZE])
@each("activation", [None, "relu", "gelu"])
@each("name", ["A100", "3090", "4090", "5090"])
def test_a_large_float64_layer_is_emulated_even_if_no_epilogue_can_be(name, activation, size):
    script = library(GPUS[name], lambda gemm: [EMULATING] * (gemm.epilogue == lt.Epilogue.DEFAULT))
    plan = allowed(script, size=size, bias=True, activation=activation)
    assert only_call(plan).algorithm == EMULATING


def test_an_emulated_epilogue_is_tried_like_any_other():
    layer = {"dtype": float32, "bias": True, "activation": "relu"}
    assert names(allowed(library(BLACKWELL), **layer)) == ["cublaslt"]
    plan = allowed(library(BLACKWELL, faults=lambda *_: [defects.RELU_LOSES_NAN]), **layer)
    assert names(plan) == ["cublaslt", "apply_epilogue"]
    assert only_call(plan).compute_type == BF16X9


def test_a_native_algorithm_is_not_tried_under_the_emulated_type():
    script = library(BLACKWELL, [NATIVE])
    assert_as_by_default(script, float32, bias=True, activation="relu")
    assert {trial.compute_type for trial, _ in script.trials} == {lt.ComputeType.COMPUTE_32F}


def test_tuning_may_choose_another_emulating_algorithm_or_native_arithmetic():
    other = EMULATING._replace(tile_id=5)
    script = library(emulated=[EMULATING, other, NATIVE])
    assert only_call(allowed(script, choose=tuned_to(other))).algorithm == other
    assert_as_by_default(script, choose=tuned_to(NATIVE))


def test_the_tuning_file_names_the_option_only_when_it_is_on():
    off, on = (section_of(HOPPER, fuselt.Options(allow_cublas_emulation=x)) for x in (False, True))
    assert on == f"{off} allow_cublas_emulation=True"


def test_float64_stays_native_on_gpus_with_tensor_memory():
    plan = assert_as_by_default(library(BLACKWELL))
    assert any("emulation-tensor-memory" in reason for reason in plan.reasons)


def test_a_defect_of_an_emulating_algorithm_leaves_no_warning_on_the_native_plan():
    old = BLACKWELL._replace(cublas_version=(13, 1, 0))  # its algorithm 66 has `tensor-memory`
    assert not assert_as_by_default(library(old, [EMULATING._replace(id=66)]), float32).warnings


@pytest.mark.parametrize(
    ("dtype", "version", "size", "emulates"),
    [
        (complex128, (13, 1, 0), (32767, 64, 65537), True),
        (complex128, (13, 1, 0), (32767, 64, 65538), False),
        (complex128, (13, 3, 0), (32767, 64, 65538), True),
        (float64, (13, 1, 0), (32767, 64, 65538), True),
    ],
)
def test_a_complex_result_that_would_overflow_the_index(dtype, version, size, emulates):
    gemm = only_call(allowed(library(), dtype)).gemm
    gemm = gemm._replace(d=gemm.d._replace(rows=size[2], columns=size[0]))
    found = defects.spoiling(RTX_4090._replace(cublas_version=version), gemm, EMULATING)
    assert [defect.name for defect in found] == ([] if emulates else ["emulation-overflow"])


@pytest.mark.skipif(lt.version() < (13, 1), reason="needs cuBLAS 13.1")
@pytest.mark.parametrize(("target", "dtype"), [(RTX_5090, float64), (BLACKWELL, float32)])
def test_the_library_is_told_to_be_performant_and_accurate(target, dtype):
    def settings(**options):
        gemm = only_call(allowed(library(target), dtype, **options)).gemm
        return descriptors_for(gemm).operation.emulation_descriptor

    assert settings(allow_cublas_emulation=False) is None
    assert settings().strategy is lt.EmulationStrategy.PERFORMANT
    assert settings().fixedpoint_mantissa_control is lt.MantissaControl.DYNAMIC
    assert settings().special_values_support is lt.SpecialValuesSupport.DEFAULT
