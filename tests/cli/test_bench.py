"""`fuselt bench`."""

import itertools

import pytest

import fuselt
from fuselt._cli import layers, timing


def test_timing_takes_turns_and_counts_the_wait(monkeypatch):
    now, queued, order = 0.0, 0.0, []

    def launch(name, seconds):
        nonlocal queued
        queued += seconds
        order.append(name)

    def wait():
        nonlocal now, queued
        now, queued = now + queued, 0.0

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now)
    calls = {"quick": lambda: launch("quick", 1e-4), "slow": lambda: launch("slow", 1e-2)}
    times = timing.microseconds(calls, wait, lambda _: None)
    assert times == pytest.approx({"quick": 100, "slow": 10_000})
    assert len(list(itertools.groupby(order))) > timing.ROUNDS


@pytest.mark.gpu
def test_it_prints_the_explanation_and_both_times(command):
    status, out, _ = command("bench 64x256x256")
    assert status == 0
    for part in ("64x256x256 float16", "1 launch", "within", "\ncupy ", "x as fast"):
        assert part in out


@pytest.mark.gpu
@pytest.mark.parametrize(
    "line", ["33x67x600 --dtype float32 --activation geglu", "1x512x768 --activation none"]
)
def test_its_record(command, line):
    ended = command(f"bench {line} --json")
    record, times = ended.record, ended.record["microseconds"]
    assert (ended.status, record["passed"], record["why_no_cupy"]) == (0, True, None)
    assert 0 < record["error"] <= record["tolerance"]
    assert record["speedup"] == pytest.approx(times["cupy"] / times["fuselt"])


@pytest.mark.gpu
def test_bfloat16_is_timed_whether_or_not_cupy_can_run_it(command):
    record = command("bench 64x256x256 --dtype bfloat16 --activation none --json").record
    assert record["microseconds"]["fuselt"] > 0
    assert (record["speedup"] is None) != (record["why_no_cupy"] is None)


@pytest.mark.gpu
def test_only_tune_keeps_a_choice(command, tmp_path):
    with fuselt.options(tuning_cache=tmp_path):
        assert command("bench 64x256x256").status == 0
        assert not (tmp_path / "tuning.json").exists()
        assert str(tmp_path / "tuning.json") in command("bench 64x256x256 --tune").out
        assert command("info --json").record["tuning_file"]["has_choices_for_here"]


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(command, monkeypatch):
    in_float64 = layers.in_float64
    monkeypatch.setattr(layers, "in_float64", lambda *layer: in_float64(*layer) + 0.1)
    status, out, _ = command("bench 64x256x256")
    assert status == 1
    assert "WRONG" in out
    assert "TFLOP" not in out


@pytest.mark.gpu
def test_a_shape_that_cannot_fit_gets_one_line(command):
    status, out, err = command("bench 9000000x9000000x9000000")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert "smaller shape" in err
