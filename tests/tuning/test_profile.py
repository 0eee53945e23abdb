"""What a tuned choice is filed under, and the stand-in problem that is timed for it."""

import dataclasses

import hypothesis
import numpy as np
import pytest

import fuselt
from fuselt._planning.builder import Choice
from fuselt._tuning import bench, tuner
from fuselt._tuning.chooser import Chooser, section_of
from fuselt._tuning.profile import profile_of
from fuselt._tuning.store import Store
from support import bfloat16, each, float16, float32, integers
from support.cases import _case
from support.planning import (
    AMPERE,
    HOPPER,
    Algorithm,
    Script,
    address_of,
    array,
    only_call,
    plan_backward,
    plan_linear,
    split,
)
from support.planning_interpreter import Machine, poisoned
from support.planning_runs import World, scalar_slots, seeded


def problem_of(plan, *arguments, **keywords):
    problems = []
    plan(*arguments, **keywords, choose=lambda problem: problems.append(problem) or Choice())
    return problems[-1]


def key_of(m=250, k=512, n=384, dtype=float16, **keywords):
    return profile_of(problem_of(plan_linear, m, k, n, dtype, **keywords)).key


def test_a_bucket_has_one_key_whatever_its_row_stride():
    assert key_of(250) == key_of(256) == key_of(arrays={"x": array(250, 512, strides=(1024, 1))})
    first, second = (problem_of(plan_backward, rows, 512, 384, needs="w") for rows in (250, 256))
    assert profile_of(first) == profile_of(second)


def test_all_that_can_change_the_fastest_plan_is_in_the_key():
    keys = [
        key_of(),
        key_of(m=300),
        key_of(k=520),
        key_of(n=392),
        key_of(dtype=bfloat16),
        key_of(out_dtype=float32),
        key_of(activation="relu"),
        key_of(bias=False),
        key_of(arrays={"residual": array(250, 384)}),
        key_of(arrays={"x": array(250, 512, offset=1)}),
        key_of(arrays={"weight": array(512, 384).T}),
        key_of(k=509),
        key_of(k=509, prepared=True),
    ]
    assert len(set(keys)) == len(keys)


def test_sections_keep_gpus_versions_and_options_apart():
    options = fuselt.Options()
    targets = [HOPPER, AMPERE, HOPPER._replace(multiprocessors=114)]
    targets += [HOPPER._replace(cublas_version=(13, 1, 1))]
    changes = {"fp32_precision": "tf32", "sm_carveout": 8, "workspace_bytes": 0}
    changes |= {
        name: not on for name, on in vars(options).items() if name.startswith(("allow", "fp8"))
    }
    sections = [section_of(target, options) for target in targets]
    sections += [
        section_of(HOPPER, dataclasses.replace(options, **{n: v})) for n, v in changes.items()
    ]
    assert len(set(sections)) == len(sections)
    same = dataclasses.replace(
        options, autotune=True, nvtx=True, fallback="raise", tuning_cache=None
    )
    assert section_of(HOPPER, same) == sections[0]


@each("autotune", [False, True])
def test_a_stored_choice_is_followed_and_a_missing_one_is_put_off(tmp_path, autotune):
    options = fuselt.Options(tuning_cache=tmp_path, autotune=autotune)
    Store(tmp_path).put(
        section_of(HOPPER, options), key_of(), Choice(algorithm=split(4).to_bytes())
    )
    chooser = Chooser(Script(), options, may_tune=False)
    script = Script([Algorithm(), split(4)])
    assert only_call(plan_linear(245, 512, 384, choose=chooser, script=script)).algorithm == split(
        4
    )
    assert not chooser.postponed
    assert only_call(plan_linear(300, 512, 384, choose=chooser)).algorithm == Algorithm()
    assert chooser.postponed == autotune


def test_the_candidates_are_distinct_and_sound_and_the_default_is_first():
    depth = 64 * 11 * 8 + 8
    problem = profile_of(problem_of(plan_linear, 8, depth, 35, activation="relu")).problem
    script = Script([Algorithm(), split(11), split(4), Algorithm()])
    choices, plans = zip(*tuner._candidates(script, fuselt.Options(), problem), strict=True)
    assert choices[0] == Choice()
    assert len({plan.steps for plan in plans}) == len(plans)
    assert {choice.route for choice in choices} >= {None, "skinny", "padded"}
    assert {step.algorithm for plan in plans for step in plan.library_steps} == {
        Algorithm(),
        split(4),
    }


@seeded(150)
def test_every_candidate_stays_inside_the_bench_s_buffers_and_agrees(random):
    case, problems = _case(random.randint, ["host"]), []
    hypothesis.assume(max(np.prod(each.shape) for each in case.operands.values()) < 20_000)
    hypothesis.note(str(case))
    with World(shrunk=("costs",)).interpreting(
        lambda problem: problems.append(problem) or Choice()
    ):
        case.check()
        for problem in (profile_of(problem).problem for problem in problems):
            options = fuselt.Options(**case.options)
            results = [
                result_of(plan, problem)
                for _, plan in tuner._candidates(Script(), options, problem)
            ]
            if problem.b_parts is None:  # the bench's parts are not those of its weight
                assert all(tuner.agree(results[0], result, problem.out.dtype) for result in results)


def result_of(plan, problem):
    """Interpret `plan` on operands such as the bench makes for comparing results."""
    buffers = {}
    for _, view in problem.views():
        buffers[view.slot] = memory = poisoned(bench._extent(view))
        if view is not problem.out:
            values = memory.view(view.dtype)
            values[...] = integers(values.shape, float32, view.slot, limit=1)
    slots = {slot: address_of(memory) for slot, memory in buffers.items()}
    regions = [
        (at, at + buffers[slot].size, slot == problem.out.slot) for slot, at in slots.items()
    ]
    Machine(regions, slots | scalar_slots(), 0).run(plan)
    return buffers[problem.out.slot]


@each(
    "dtype",
    [float16, bfloat16, float32, np.dtype("float64"), np.dtype("complex64"), np.dtype("int32")],
)
@pytest.mark.parametrize("fault", ["a lost term", "an element left unwritten"])
def test_results_disagree_over_one_wrong_element(dtype, fault):
    expected = integers((100,), dtype, limit=20)
    actual = expected.copy()
    assert tuner.agree(expected.view(np.uint8), actual.view(np.uint8), dtype)
    if fault == "a lost term":
        actual[77] += 1
    else:
        actual[77:78].view(np.uint8).fill(0xFF)
    assert not tuner.agree(expected.view(np.uint8), actual.view(np.uint8), dtype)
