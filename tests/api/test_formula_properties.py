"""Random formulas: values against float64 NumPy, and gradients against finite differences."""

from random import Random

import numpy as np

from support import (
    BACKENDS,
    HALF,
    REAL,
    Backend,
    each,
    float16,
    float32,
    float64,
    integers,
    layer,
    normal,
    on,
)
from support.bounds import Bounded, epsilon
from support.formulas import check_gradient, check_layer, draw_use
from support.reductions import REDUCTIONS, check_reduce
from support.routes import assert_fuses, assert_reduces

HOST = Backend("host")


def draw_type(random, chosen):
    return random.choice({"hopper": HALF, "skinny": (*HALF, float32)}.get(chosen.name, REAL))


def check_values(chosen, random):
    dtype, gated = draw_type(random, chosen), random.random() < 0.3
    m = random.randint(1, 4) if chosen.name == "skinny" else random.randint(5, 150)
    k, n = 8 * random.randint(2, 12), 8 * random.randint(3, 20)
    use = draw_use(random, (m, n), REAL, gated=gated)
    values = layer(m, k, n * (1 + gated), dtype, random.getrandbits(16))
    return check_layer(chosen, use, *values)


def check_gradients(chosen, random):
    dtype, gated, n = draw_type(random, chosen), random.random() < 0.3, 8 * random.randint(3, 9)
    use = draw_use(random, (40, n), REAL, gated=gated)
    # Multiples of 2**-20 at the finest, so that adding a step to one is exact.
    z = integers((40, n * (1 + gated)), dtype, random.getrandbits(16), limit=3 << 20, scale=2**-20)
    return check_gradient(chosen, use, z, normal((40, n), dtype, 1))


def check_reduction(chosen, random):
    dtype, gated = draw_type(random, chosen), random.random() < 0.3
    m, k, n = random.randint(2, 150), 8 * random.randint(2, 12), random.randint(2, 300)
    use = draw_use(random, (m, n), REAL, gated=gated)
    x, weight, bias = layer(m, k, n * (1 + gated), dtype, random.getrandbits(16))
    return check_reduce(chosen, x, weight.T, random.choice(REDUCTIONS), use=use, bias=bias)


@each("seed", range(2))
@on(*BACKENDS, "skinny", "direct", "tiled")
def test_values(backend, seed):
    assert_fuses(backend, check_values(backend, Random(f"values {backend.name} {seed}")))


@on(*BACKENDS, "tiled")
def test_gradients(backend):
    check_gradients(backend, Random(f"gradients {backend.name}"))


@each("seed", range(2))
@on("host", "hopper", "sweep", "cublaslt")
def test_reductions(backend, seed):
    assert_reduces(backend, check_reduction(backend, Random(f"reductions {backend.name} {seed}")))


@each("shard", range(4))
@each("check", ["values", "gradients", "reduction"])
def test_many_more_on_the_host(check, shard):
    run = {"values": check_values, "gradients": check_gradients, "reduction": check_reduction}
    for seed in range(30):
        run[check](HOST, Random(f"{check} {shard} {seed}"))


@each("dtype", [float16, float32, float64])
def test_the_bounds_are_tight_enough_to_mean_something(dtype):
    """A few formulas sit on a kink everywhere, as `maximum(z, z)` does, and have wide ones."""
    work, random = float64 if dtype == float64 else float32, Random(str(dtype))
    z = Bounded.exactly(normal((20, 24), dtype))
    uses = [draw_use(random, (20, 24), [dtype]) for _ in range(30)]
    assert np.mean([use.value(z, work).error < 1e3 * epsilon(work) for use in uses]) > 0.9
    assert np.mean([use.slopes(z, work).error < 1e3 * epsilon(float32) for use in uses]) > 0.9
