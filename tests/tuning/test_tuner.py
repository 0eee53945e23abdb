"""Autotuning on the GPU. Where a test needs a winner, it rigs the clock and nothing else."""

import pytest

import fuselt
from fuselt._backends import BACKENDS
from fuselt._backends.cublas.defects import SPLIT_K_TAIL
from fuselt._backends.cublas.runtime.library import Library
from fuselt._dispatch.cache import forget_plans
from fuselt._plan.builder import Context
from fuselt._planner.alternatives import plan_alone
from fuselt._tuning import choices as tuned_choices
from fuselt._tuning import tuner
from fuselt._tuning.store import FILE_NAME
from fuselt._tuning.workbench import Workbench
from support import (
    Arena,
    Backend,
    assert_within,
    bfloat16,
    check_linear,
    check_matmul,
    check_vjp,
    each,
    expect_matmul,
    fetch,
    float16,
    float32,
    float64,
    gpu,
    integers,
    layer,
    relative_error,
    run_python,
)
from support.chains import check_chain
from support.jobs import Job
from support.planning import UNPADDED, library_steps, only_call, tuned_to
from support.planning_gpu import foreign_algorithm, plan_of, warned
from support.quantized import E4M3, INT8, expect_quantized, from_codes, require_format
from support.reductions import check_reduce, whole_numbers
from support.searches import check_topk

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("device"),
    pytest.mark.usefixtures("without_hopper_or_direct"),
]

GPU = Backend("auto")
SIZE = (256, 512, 384)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Turn tuning on, in an empty folder. Yield the choices that the tuner makes."""
    choices = []

    def watched(*arguments):
        choices.append(tuner.tune(*arguments))
        return choices[-1]

    monkeypatch.setattr(tuned_choices, "tune", watched)
    with fuselt.options(autotune=True, tuning_cache=tmp_path):
        yield choices


def rig_clock(monkeypatch, ratio=0.5):
    """Make each program seem to take `ratio` of the time of the one before it."""
    monkeypatch.setattr(
        Workbench, "times", lambda _, programs, rounds: [ratio**i for i in range(len(programs))]
    )


def bare_operands(rows=SIZE[0]):
    return layer(rows, *SIZE[1:], float16)[:2]


def algorithm_now(rows=SIZE[0]):
    return fuselt.explain(fuselt.linear, *GPU.put_all(*bare_operands(rows))).algorithm


def check_batches():
    check_matmul(GPU, integers((6, 40, 64), float16), integers((6, 64, 48), float16, 1), alpha=0.5)


def check_training():
    check_vjp(GPU, *layer(300, 64, 48, float16), integers((300, 48), float16))


def check_bf16x3():
    with fuselt.options(fp32_precision="bf16x3"):
        check_linear(GPU, *layer(1024, 1024, 1024, float32), prepared=True)


def check_quantized(name):
    require_format(GPU, name)
    x, weight = (
        from_codes(GPU, integers((rows, 128), float32, rows), [0.25] * rows, name, bfloat16)
        for rows in (100, 96)
    )
    assert_within(fuselt.linear(x, weight), expect_quantized(x, weight))


def check_few_quantized_rows(name, per, **keywords):
    x = integers((5, 512), float16)
    weight = fuselt.quantize(GPU.put(integers((384, 512), float16, 1)), name, per=per)
    with fuselt.options(autotune=False, tuning_cache=None):
        untuned = fetch(fuselt.linear(GPU.put(x), weight, out_dtype=float32, **keywords))
    tuned = fetch(fuselt.linear(GPU.put(x), weight, out_dtype=float32, **keywords))
    assert relative_error(tuned, untuned) < 1e-3


def check_reduction(reduction):
    x, weight, _ = layer(600, 64, 1024, float16)
    check_reduce(GPU, x, weight.T, reduction)


KINDS = {
    "fused": lambda: check_linear(GPU, *layer(250, 512, 384, float16), activation="relu"),
    "float32": lambda: check_linear(GPU, *layer(96, 256, 128, float32), activation="gelu_tanh"),
    "float64": lambda: check_linear(GPU, *layer(96, 256, 128, float64), activation="relu"),
    "gated": lambda: check_linear(GPU, *layer(40, 256, 128, float16), activation="swiglu"),
    "few rows": lambda: check_linear(GPU, *layer(2, 256, 1024, float16), activation="gelu"),
    "long sum": lambda: check_linear(GPU, *layer(24, 8200, 24, float16)),
    "odd": lambda: check_linear(GPU, *layer(300, 203, 101, float16)),
    "prepared": lambda: check_linear(GPU, *layer(300, 203, 101, float16), prepared=True),
    "by columns": lambda: check_linear(
        GPU, *layer(100, 256, 128, float16)[:2], layouts={"x": "fortran", "out": "fortran"}
    ),
    "batches": check_batches,
    "training": check_training,
    "bf16x3": check_bf16x3,
    "fp8": lambda: check_quantized(E4M3),
    "int8": lambda: check_quantized(INT8),
    "int4": lambda: check_few_quantized_rows("int4", (1, 128)),
    "int8 on the fly": lambda: check_few_quantized_rows(INT8, "row"),
    "argmin": lambda: check_reduction("argmin"),
    "sum": lambda: check_reduction("sum"),
    "search": lambda: check_topk(GPU, *whole_numbers(600, 64, 1024)[:2], 10),
    "chain": lambda: check_chain(
        GPU, *whole_numbers(600, 64, 1024)[:2], integers((1024, 16), float16)
    ),
}


@each("clock", ["real", "rigged"])
@each("kind", KINDS)
def test_a_tuned_call_is_right_and_is_tuned_once(monkeypatch, tuned, kind, clock):
    if clock == "rigged":
        rig_clock(monkeypatch)
    KINDS[kind]()
    count = len(tuned)
    forget_plans()
    KINDS[kind]()
    assert len(tuned) == count > 0


def test_the_default_stays_unless_it_is_clearly_beaten(monkeypatch, tuned):
    rig_clock(monkeypatch, ratio=0.9999)
    check_linear(GPU, *bare_operands())
    assert tuned == [{}]


def test_a_winner_replaces_earlier_plans_and_serves_its_whole_bucket(monkeypatch, tuned):
    rig_clock(monkeypatch)
    with fuselt.options(autotune=False):
        default = algorithm_now()
    check_linear(GPU, *bare_operands())
    winner = algorithm_now()
    assert winner != default

    forget_plans()
    check_linear(GPU, *bare_operands(SIZE[0] - 5))
    assert algorithm_now(SIZE[0] - 5) == winner
    assert [choice["cublaslt"].algorithm for choice in tuned] == [winner.to_bytes().hex()]
    with fuselt.options(autotune=False):
        assert algorithm_now() == winner
    with fuselt.options(autotune=False, tuning_cache=None):
        assert algorithm_now() == default


def test_tuning_leaves_the_plans_of_other_problems_alone(monkeypatch, tuned, caplog):
    rig_clock(monkeypatch)
    other = Job((40, 72, 48)).prepare(GPU)
    other()
    check_linear(GPU, *bare_operands())
    with caplog.at_level("DEBUG", "fuselt.planning"):
        other()
    assert (len(tuned), caplog.records) == (2, [])


@pytest.mark.real_gpu
def test_another_process_follows_the_choice_without_timing(monkeypatch, tuned, tmp_path):
    rig_clock(monkeypatch)
    check_linear(GPU, *bare_operands())
    code = f"""
        import fuselt
        from fuselt._tuning import choices
        from support import Backend, check_linear, float16, layer

        choices.tune = None
        backend, operands = Backend("auto"), layer(*{SIZE}, float16)[:2]
        check_linear(backend, *operands)
        print(fuselt.explain(fuselt.linear, *backend.put_all(*operands)).algorithm.to_bytes().hex())
    """
    process = run_python(code, FUSELT_TUNING_CACHE=tmp_path, FUSELT_AUTOTUNE=1)
    assert process.stdout.strip() == tuned[0]["cublaslt"].algorithm


def test_a_choice_holds_only_under_the_options_it_was_made_with(monkeypatch, tuned):
    rig_clock(monkeypatch)
    counts = []
    for options in ({}, {"nvtx": True, "fallback": "raise"}, {"allow_split_k": False}):
        with fuselt.options(**options):
            check_linear(GPU, *bare_operands())
        counts.append(len(tuned))
    assert counts == [1, 1, 2]


def test_explaining_and_capturing_leave_tuning_to_the_next_plain_call(tuned, tmp_path):
    run = Job(SIZE, "relu").prepare(GPU)
    fuselt.explain(fuselt.linear, run.x, run.weight, run.bias, activation="relu", out=run.out)
    graph, _ = gpu.capture(run)
    graph.launch()
    gpu.synchronize()
    run.check()
    assert (tuned, list(tmp_path.iterdir())) == ([], [])

    run.change_input(1)
    run()
    run.check()
    assert len(tuned) == 1
    assert (tmp_path / FILE_NAME).exists()


def test_batch_invariance_is_not_tuned(tuned):
    with fuselt.options(batch_invariant=True):
        check_linear(GPU, *bare_operands())
    assert tuned == []


def test_the_caller_s_arrays_are_used_once(tuned):
    a, b, c = (integers(shape, float32) for shape in ((96, 256), (256, 128), (96, 128)))
    arena = Arena(GPU, {"a": a, "b": b, "c": c})
    fuselt.matmul(arena["a"], arena["b"], c=arena["c"], out=arena["c"])
    assert_within(arena.assert_unchanged(but=["c"])["c"], expect_matmul(a, b, c=c))
    assert len(tuned) == 1


@pytest.mark.parametrize(("lost", "kept"), [(0, UNPADDED), (8, {})])
def test_a_faster_candidate_that_loses_terms_is_rejected(monkeypatch, tuned, lost, kept):
    def candidates(device, options, problem):
        shorter = problem.piece("k", 0, problem.k - lost)
        for choice, posed in (({}, problem), (UNPADDED, shorter)):
            yield choice, plan_alone(Context(device, options, BACKENDS), posed, choice)

    monkeypatch.setattr(tuner, "candidate_plans", candidates)
    rig_clock(monkeypatch)
    check_linear(GPU, *bare_operands())
    assert tuned == [kept]


def test_with_no_memory_to_tune_in_the_call_still_runs(tuned, tmp_path):
    run = Job(SIZE, "relu").prepare(GPU)
    with fuselt.options(workspace_bytes=0), gpu.allocations(most=0) as sizes:
        run()
    run.check()
    assert sizes
    assert (tuned, list(tmp_path.iterdir())) == ([], [])


def test_a_corrupt_file_costs_one_warning_and_no_second_tuning(tuned, tmp_path):
    (tmp_path / FILE_NAME).write_text("{")
    with warned(RuntimeWarning) as texts:
        check_linear(GPU, *bare_operands())
        forget_plans()
        check_linear(GPU, *bare_operands())
    assert (len(texts), len(tuned), (tmp_path / FILE_NAME).read_text()) == (1, 1, "{")


def test_garbage_in_place_of_an_algorithm_is_survived(tmp_path):
    """It has a process of its own, in case the library were ever handed these bytes."""
    code = f"""
        import random
        import fuselt
        from fuselt._backends.cublas.config import LibraryConfig
        from fuselt._tuning import choices
        from support import Backend, check_linear, float16, layer

        noise = [random.Random(seed).randbytes(64) for seed in range(6)]
        for index, garbage in enumerate([bytes(64), bytes([255] * 64), *noise]):
            choices.tune = lambda *_: dict(cublaslt=LibraryConfig(algorithm=garbage.hex()))
            with fuselt.options(autotune=True, tuning_cache=f"{tmp_path}/{{index}}"):
                check_linear(Backend("auto"), *layer(*{SIZE}, float16)[:2])
    """
    run_python(code)
    assert len(list(tmp_path.glob(f"*/{FILE_NAME}"))) == 8


def store_algorithm(monkeypatch, algorithm):
    monkeypatch.setattr(tuned_choices, "tune", lambda *_: tuned_to(algorithm))


@pytest.mark.usefixtures("tuned")
def test_a_stored_algorithm_of_another_problem_gives_way_to_the_default(device, monkeypatch):
    step = only_call(plan_of(*GPU.put_all(*bare_operands())))
    store_algorithm(monkeypatch, foreign_algorithm(device.state(Library), step.gemm))
    check_linear(GPU, *bare_operands())
    assert algorithm_now() == step.algorithm


def find_dropped_tail(device):
    """Return a size, and an algorithm that the library offers for it though it drops terms."""
    for side in (64, 16, 128):
        for k in range(4104, 40000, 64):
            x = gpu.cupy.empty((side, k), float16)
            gemm = library_steps(plan_of(x, x))[0].gemm
            for algorithm in device.state(Library).heuristics(gemm, 8):
                if SPLIT_K_TAIL.spoils(device.target, gemm, algorithm):
                    return (side, k, side), algorithm
    raise AssertionError("the library offers no algorithm with the defect")


@pytest.mark.usefixtures("tuned")
def test_a_stored_algorithm_with_a_known_defect_is_not_run(device, monkeypatch):
    gpu.require_hopper("the split-K defect")
    if not SPLIT_K_TAIL.affects(device.target):
        pytest.skip("this library is free of the defect")
    with fuselt.options(backend="cublaslt"):
        size, defective = find_dropped_tail(device)
        store_algorithm(monkeypatch, defective)
        operands = layer(*size, float16)[:2]
        check_linear(GPU, *operands)
        explanation = fuselt.explain(fuselt.linear, *GPU.put_all(*operands))
    assert explanation.algorithm != defective
    assert SPLIT_K_TAIL.name in str(explanation)
