"""Each path through the kernel once, on small arrays with nothing to spare round them.

Run these under compute-sanitizer. CuPy's pool packs arrays together, which would hide a stray
access from it.
"""

import numpy as np
import pytest

import fuselt
from fuselt._backends.hopper import HopperConfig
from support import assert_equal, complex64, each, float16, float32, gpu, integers
from support.routes import launching

pytestmark = pytest.mark.gpu

PRODUCT_OF_HALVES = fuselt.activation(lambda gate, up: gate * up, gated=True)


def layer(x, weight, bias, term):
    return [fuselt.linear(x, weight, bias, activation="relu", residual=term)]


def training(x, weight, bias, term):
    y, backward = fuselt.linear_vjp(x, weight, bias, activation="relu")
    return [y, *backward(term)]


def batches(x, weight, bias, term):
    a, b = x.reshape(2, -1, x.shape[1]), weight.reshape(2, -1, x.shape[1]).transpose(0, 2, 1)
    return [fuselt.matmul(a, b, out_dtype=float32)]


def gated(x, weight, bias, term):
    return [fuselt.linear(x, weight, bias, activation=PRODUCT_OF_HALVES)]


def search(x, weight, bias, term):
    return fuselt.matmul_topk(x, weight.T, 10, bias=bias)


def chain(x, weight, bias, term):
    return [fuselt.matmul_chain(x, weight.T, term[:13].T, bias=bias)]


def check_exact_allocations(follow, config, call, size, dtype):
    (m, k, n), cupy = size, gpu.cupy
    shapes = [(m, k), (n, k), (n,), (m, n)]
    signs = (np.sign(integers(shape, float16, seed)) for seed, shape in enumerate(shapes))
    host = [each.astype(dtype) for each in signs]
    follow({"hopper": config})
    all_but_two = gpu.multiprocessors() - 2
    with cupy.cuda.using_allocator(None), fuselt.options(sm_carveout=all_but_two):
        results = call(*map(cupy.asarray, host))
    for result, expected in zip(results, call(*host), strict=True):
        assert_equal(result, expected)


@each("size", [(328, 584, 272), (266, 67, 202), (6, 72, 24)])
@pytest.mark.parametrize("call", [layer, training, batches])
@each("config", [HopperConfig("pingpong 64x64", 2), HopperConfig("cooperative 128x192", 1)])
def test_a_call_stays_inside_its_arrays(hopper, follow, config, call, size):
    check_exact_allocations(follow, config, call, size, float16)


@each("size", [(328, 292, 272), (266, 67, 202)])
@pytest.mark.parametrize("call", [training, batches, gated])
@each("presplits", [False, True])
@each("schedule", [(2, 1), (1, 3)])
def test_float32_stays_inside_its_arrays(hopper, follow, schedule, presplits, call, size):
    config = HopperConfig("cooperative 128x64", *schedule, presplits)
    check_exact_allocations(follow, config, call, size, float32)


@each("size", [(328, 136, 1101), (266, 67, 202)])
@pytest.mark.parametrize("call", [search, chain])
@each("case", [(float16, "pingpong 64x64", 2), (float32, "cooperative 128x64", 1)])
def test_a_reducer_stays_inside_its_arrays(hopper, follow, case, call, size):
    dtype, *schedule = case
    with launching("hopper_reduce"):
        check_exact_allocations(follow, HopperConfig(*schedule), call, size, dtype)


def test_the_slow_path_of_a_chain_stays_inside_its_arrays(hopper, follow):
    def huge(x, weight, bias, term):
        return chain(x, weight, bias, term * 2.0**112)

    with launching("hopper_reduce"):
        check_exact_allocations(
            follow, HopperConfig("cooperative 128x64"), huge, (266, 67, 202), float32
        )


def test_complex64_and_the_slow_path_stay_inside_their_arrays(hopper, follow):
    def huge(x, weight, bias, term):
        return [fuselt.linear(x * 2.0**120, weight)]

    check_exact_allocations(follow, HopperConfig(), huge, (130, 37, 67), complex64)
