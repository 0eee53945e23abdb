"""Launches that overlap on the GPU: chains, many streams, and graphs. All fill the GPU."""

import numpy as np
import pytest

import fuselt
from fuselt._backends.hopper import HopperConfig
from support import assert_equal, each, float16, gpu, integers, run_threads
from support.routes import fused_by_hopper, taking

pytestmark = pytest.mark.gpu

SIZE, LINKS = 2048, 12
CONFIGS = [HopperConfig("pingpong 128x128", 2), HopperConfig("cooperative 128x256", 1)]


def shift():
    """Return the matrix `s` for which `x @ s.T` is `x` rolled one column to the right."""
    return np.roll(np.eye(SIZE, dtype=float16), 1, axis=0)


def through_x(s, zeros, previous, out):
    fuselt.linear(previous, s, zeros, out=out)


def through_the_weight(s, zeros, previous, out):
    fuselt.linear(s, previous, zeros, out=out)


def through_the_bias(s, zeros, previous, out):
    fuselt.linear(s, s, previous[-1], out=out)  # the last row is written last


def through_the_residual(s, zeros, previous, out):
    fuselt.linear(s, s, zeros, residual=previous, out=out)


# Each link, and what it does in NumPy.
CHAINS = {
    "x": (through_x, lambda y: np.roll(y, 1, axis=1)),
    "weight": (through_the_weight, lambda y: np.roll(y.T, 1, axis=0)),
    "bias": (through_the_bias, lambda y: np.eye(SIZE, dtype=y.dtype) + y[-1]),
    "residual": (through_the_residual, lambda y: np.eye(SIZE, dtype=y.dtype) + y),
}


class Chain:
    """Two buffers that take turns, so that a launch also overwrites what the last one read."""

    def __init__(self, backend, name, seed=0):
        self.link, self.in_numpy = CHAINS[name]
        first = integers((SIZE, SIZE), float16, seed, limit=50)
        self.constants = backend.put_all(shift(), np.zeros(SIZE, float16))
        self.buffers = [backend.put(first), backend.blank(first.shape, float16)]
        self.expected = first.astype(np.float32)
        with taking(fused_by_hopper):
            self.link(*self.constants, *self.buffers)

    def run(self, links=LINKS):
        for turn in range(links):
            self.link(*self.constants, self.buffers[turn % 2], self.buffers[1 - turn % 2])

    def check(self, links):
        for _ in range(links):
            self.expected = self.in_numpy(self.expected)
        assert_equal(self.buffers[0], self.expected)


@each("name", CHAINS)
@each("config", CONFIGS)
def test_an_operand_is_the_result_of_the_launch_before(hopper, follow, config, name):
    follow({"hopper": config})
    chain = Chain(hopper, name)
    gpu.delay(0.01)  # so that the launches are all queued before the first starts
    chain.run()
    graph, _ = gpu.capture(chain.run)
    graph.launch()
    graph.launch()
    chain.check(3 * LINKS)


@each("config", CONFIGS)
def test_many_streams_at_once(hopper, follow, config):
    follow({"hopper": config})
    chains = [Chain(hopper, name, seed) for seed, name in enumerate(2 * list(CHAINS))]
    streams = [gpu.new_stream() for _ in chains]
    gpu.synchronize()
    for _ in range(LINKS // 2):
        for chain, stream in zip(chains, streams, strict=True):
            with stream:
                chain.run(2)
    gpu.synchronize()
    for chain in chains:
        chain.check(LINKS)


def test_each_node_of_a_graph_keeps_its_own_addresses_and_rows(hopper):
    x, s = integers((SIZE, SIZE), float16), hopper.put(shift())
    counts = (SIZE, SIZE - 1, SIZE - 100)  # one bucket, so one plan
    inputs = [hopper.put(x[-rows:]) for rows in counts]
    outs = [hopper.blank(x.shape, float16) for _ in counts]

    def calls():
        for rows, out in zip(inputs, outs, strict=True):
            fuselt.linear(rows, s, out=out[: len(rows)])

    gpu.capture(calls)[0].launch()
    for rows, out in zip(counts, outs, strict=True):
        assert_equal(out[:rows], np.roll(x[-rows:], 1, axis=1))
        assert_equal(out[rows:], np.nan)


def test_threads_share_a_plan_and_keep_their_own_addresses(hopper):
    chains = [Chain(hopper, "x", seed) for seed in range(4)]
    gpu.synchronize()

    def work(index):
        with fuselt.options(backend="hopper"), gpu.new_stream():
            chains[index].run()

    run_threads(len(chains), work)
    gpu.synchronize()
    for chain in chains:
        chain.check(LINKS)
