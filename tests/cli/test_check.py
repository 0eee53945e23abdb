"""`fuselt check`: that it passes, and that it would notice what it is there to notice."""

import numpy as np
import pytest

import fuselt
from fuselt._activations import ACTIVATIONS
from fuselt._cli import check, layers
from fuselt._cli.cases import CASES
from fuselt._planning.defects import DEFECTS
from support import REAL, each, gpu

linear = fuselt.linear


def dropping_the_tail(x, weight, bias, **keywords):
    linear(x[:, :-1], weight[:, :-1], bias, **keywords)


def losing_nan(x, weight, bias, **keywords):
    linear(np.nan_to_num(x), weight, bias, **keywords)


def rounding_before_the_bias(x, weight, bias, *, out, activation):
    out[...] = linear(x, weight, activation=activation) + bias


def rounding_each_half(x, weight, bias, *, out, activation):
    half = x.shape[1] // 2
    with np.errstate(all="ignore"):
        out[...] = linear(x[:, :half], weight[:, :half]) + linear(x[:, half:], weight[:, half:])


def in_float32(x, weight, bias, **keywords):
    linear(x.astype(np.float32), weight.astype(np.float32), bias, **keywords)


def writing_nothing(*_, **__):
    pass


@pytest.fixture
def sabotage(monkeypatch, no_gpu):
    """Return a function that narrows the self-test to one name's cases and swaps `linear`."""

    def install(name, fault):
        monkeypatch.setattr(check, "CASES", [case for case in CASES if case.name == name])
        monkeypatch.setattr(fuselt, "explain", lambda *_, **__: fuselt.Explanation("host", False))
        monkeypatch.setattr(fuselt, "linear", fault)

    return install


def test_every_defect_has_a_trigger():
    assert {defect.name for defect in DEFECTS} <= {case.name for case in CASES}


@pytest.mark.usefixtures("no_gpu")
def test_with_no_gpu_it_checks_the_host_and_says_so(command):
    status, out, err = command("check")
    assert (status, err) == (0, "")
    assert out.startswith("Only the host backend is checked. No GPU")
    assert out.endswith(f"{len(CASES)} ok, 0 wrong, 0 failed, 0 skipped\n")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("split-k-tail", dropping_the_tail),
        ("fused", dropping_the_tail),
        ("relu-loses-nan", losing_nan),
        ("late-bias", rounding_before_the_bias),
        ("narrow-partial-sums", rounding_each_half),
        ("gemm-rounds-early", rounding_each_half),
        ("coarse-gelu", in_float32),
        ("narrow-partial-sums", writing_nothing),
    ],
)
def test_a_wrong_result_fails_it(command, sabotage, name, fault):
    sabotage(name, fault)
    ended = command("check --json")
    assert (ended.status, ended.record["passed"]) == (1, False)
    assert {result["status"] for result in ended.record["results"]} == {"wrong"}
    assert "WRONG" in command("check").out


@pytest.mark.parametrize(
    ("error", "status", "word"),
    [
        (fuselt.CublasError("the reason", 13), 1, "failed"),
        (MemoryError("the reason"), 0, "skipped"),
    ],
)
def test_an_error_is_reported_with_its_case(command, sabotage, error, status, word):
    def raising(*_, **__):
        raise error

    sabotage("gated", raising)
    ended = command("check")
    assert ended.status == status
    assert f"on host: {word}: the reason" in ended.out


@each("activation", [None, *ACTIVATIONS])
@each("dtype", REAL)
def test_the_plain_formulas_agree_with_the_library(dtype, activation):
    operands = layers.normal_operands(20, 48, 32, dtype)
    result = linear(*operands, activation=activation)
    error = layers.error_of(result, layers.in_float64(operands, activation))
    assert error <= layers.tolerance(dtype, 48)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_the_gpu_whatever_the_precision_options(command):
    with fuselt.options(fp32_precision="tf32", allow_fp16_accumulation=True):
        ended = command("check --json")
    results = ended.record["results"]
    assert [result for result in results if result["status"] in ("wrong", "failed")] == []
    assert ended.status == 0
    ran_on = {result["ran_on"] for result in results if result["status"] == "ok"}
    assert ran_on == {"cublaslt", "gemm", "skinny", "reference", "host"}
    if gpu.capability() == 90:
        skipped = [result for result in results if result["status"] == "skipped"]
        assert all(result["case"].startswith(("wide-", "query-")) for result in skipped), skipped
