"""Batches that share a matrix run as fewer, larger products, whatever the terms added to them."""

import hypothesis
import pytest

from fuselt._dispatch.checked import SIZE_NAMES
from fuselt._problem.sizes import upper
from support import (
    Backend,
    check_linear,
    check_matmul,
    each,
    float16,
    float32,
    integers,
    on,
)
from support.planning import array, names, only_call, plan_linear, plan_matmul, preferring
from support.planning_runs import draw_layouts, draw_world, seeded


def sizes_of(plan):
    gemm = only_call(plan).gemm
    return upper(gemm.batches), sorted((upper(gemm.m), upper(gemm.n)))


@pytest.mark.usefixtures("without_hopper_or_direct")
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((4096, 4096), (192, 4096, 1), (1, [192, 4096])),
        ((4096, 256, 1, 128), (256, 128, 128), (256, [128, 4096])),
    ],
)
def test_a_shared_axis_becomes_a_side_with_no_copy(a, b, expected):
    plan = plan_matmul(array(*a, dtype=float32), array(*b, dtype=float32), exact=SIZE_NAMES)
    assert sizes_of(plan) == expected


@pytest.mark.usefixtures("without_hopper_or_direct")
@each("shape", [(16, 1024), (16, 1, 1024), (16, 16, 1)])
def test_a_broadcast_residual_does_not_change_the_product(shape):
    arrays = {"x": array(16, 16, 1024, dtype=float32), "residual": array(*shape, dtype=float32)}
    plan = plan_linear(256, 1024, 1024, float32, arrays=arrays)
    assert (names(plan), sizes_of(plan)) == (["cublaslt", "apply_epilogue"], (1, [256, 1024]))


@pytest.mark.usefixtures("without_hopper_or_direct")
def test_a_few_rows_of_each_batch_are_gathered():
    x = array(16, 5, 1024, dtype=float32, strides=(8192, 1024, 1))
    plan = plan_linear(80, 1024, 4096, float32, arrays={"x": x})
    assert (names(plan), sizes_of(plan)) == (["copy", "cublaslt"], (1, [80, 4096]))


@pytest.mark.usefixtures("without_hopper_or_direct")
def test_a_large_shared_weight_is_not_read_again_for_each_batch():
    x = array(200, 2048, 7, dtype=float32).transpose(0, 2, 1)
    assert names(plan_linear(1400, 2048, 1536, float32, arrays={"x": x})) == ["copy", "cublaslt"]


@pytest.mark.usefixtures("without_hopper_or_direct")
@pytest.mark.parametrize(("k", "expected"), [(8192, ["copy", "cublaslt"]), (256, ["cublaslt"])])
def test_a_small_batch_of_long_sums_is_gathered_so_that_they_can_be_split(k, expected):
    x = array(2, 32, k, dtype=float32, strides=(200 * k, k, 1))
    assert names(plan_linear(64, k, 256, float32, arrays={"x": x})) == expected


def check_random_call(backend, random, sides):
    batch = [random.choice([1, 2, 3, 10]) for _ in range(random.randint(1, 3))]
    m, k, n = random.choice([1, 2, 9]), random.choice(sides), random.choice([1, 4, *sides])
    dtype, activation = random.choice([float16, float32]), random.choice([None, "relu"])

    def drawn(seed, *matrix):
        return integers((*(random.choice([1, size]) for size in batch), *matrix), dtype, seed)

    bias = random.choice([None, integers((n,), dtype, 3)])
    a, term = integers((*batch, m, k), dtype, 1), drawn(4, *(random.choice([1, s]) for s in (m, n)))
    hypothesis.note(f"{batch} {m, k, n} {dtype} {activation} {term.shape}")
    if random.random() < 0.3:
        weight, order = (
            integers((n, k), dtype, 2),
            draw_layouts(random, "x", "residual", "out", chance=0.25),
        )
        check_linear(backend, a, weight, bias, residual=term, activation=activation, layouts=order)
        return
    a, b = random.choice(
        [(a, drawn(2, k, n)), (drawn(1, m, k), integers((*batch, k, n), dtype, 2))]
    )
    c, order = random.choice([None, term]), draw_layouts(random, "a", "b", "out", chance=0.25)
    check_matmul(backend, a, b, c=c, bias=bias, activation=activation, layouts=order)


def test_random_sharing_interpreted():
    reasons = set()

    @seeded(300)
    def check(random):
        with preferring({"folded": None}), draw_world(random).interpreting() as plans:
            check_random_call(Backend("host"), random, [8, 21, 40])
        reasons.update(plans[0].reasons)

    check()
    assert "folds the batch into rows, at the price of an elementwise kernel" in reasons


@on("auto", "cublaslt")
def test_random_sharing(backend):
    seeded(25)(lambda random: check_random_call(backend, random, [72, 512]))()
