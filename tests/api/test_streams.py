"""Work goes to CuPy's current stream, and the host never waits for it."""

import numpy as np
import pytest

import fuselt
from support import (
    DEVICES,
    assert_equal,
    assert_within,
    blank,
    each,
    expect_gradients,
    expect_linear,
    fetch,
    float16,
    float32,
    gpu,
    integers,
    layer,
    on,
    same_bits,
)
from support.gpu import cupy
from support.jobs import JOBS

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")


def copy(target, source):
    target.data.copy_from_device_async(source.data, source.nbytes)


@each("job", JOBS)
@on(*DEVICES)
def test_a_call_waits_its_turn_and_returns_at_once(backend, job):
    """The input arrives only after a stall, so work on any other stream would read NaN."""
    run = JOBS[job].prepare(backend)
    real, run.x = run.x, backend.blank(run.x.shape, float16)
    gpu.synchronize()
    with gpu.new_stream():
        run()  # loads the kernels, which may wait
        with gpu.stalled():
            if real.size:
                copy(run.x, real)
            run()
            run()
    run.check()


@on(*DEVICES)
def test_a_new_row_count_does_not_wait(backend):
    values = layer(128, 256, 128, float16)
    x, weight, bias = backend.put_all(*values)
    gpu.synchronize()
    with gpu.new_stream():
        for m in (121, 127):  # loads the kernels of the sizes between
            fuselt.linear(x[:m], weight, bias, activation="gelu")
        with gpu.stalled():
            results = [fuselt.linear(x[:m], weight, bias, activation="gelu") for m in (123, 125)]
    for y in results:
        assert_within(y, expect_linear(values[0][: len(y)], *values[1:], activation="gelu"))


@on(*DEVICES)
def test_training_does_not_wait(backend):
    values, dy = layer(2000, 40, 48, float32), integers((2000, 48), float32, 5)
    real, weight, bias, seed = backend.put_all(*values, dy)
    x = backend.blank(real.shape, float32)
    gpu.synchronize()

    def step():
        return fuselt.linear_vjp(x, weight, bias, activation="relu")[1](seed)

    with gpu.new_stream():
        step()
        with gpu.stalled():
            copy(x, real)
            gradients = step()
    for name, expected in expect_gradients(*values, dy, activation="relu").items():
        assert_within(getattr(gradients, name), expected, name)


@each("per", ["tensor", "row"])
@on("auto")
def test_quantizing_and_preparing_do_not_wait(backend, per):
    real, weight, bias = backend.put_all(*layer(64, 256, 128, float16, exact=False))
    x = backend.put(blank(real.shape, float16))
    gpu.synchronize()

    def step(x):
        return fuselt.Linear(fuselt.quantize(weight, "int8", per=per), bias)(x)

    with gpu.new_stream():
        expected = fetch(step(real))
        with gpu.stalled():
            copy(x, real)
            y = step(x)
    assert same_bits(y, expected)


@each("job", ["split", "gated", "copied"])
@on(*DEVICES)
def test_streams_that_one_thread_feeds_do_not_share_scratch(backend, job):
    runs = [JOBS[job].prepare(backend, seed) for seed in range(6)]
    streams = [gpu.new_stream() for _ in runs]
    runs[0]()
    gpu.synchronize()
    gpu.delay(0.01)  # so that all the streams start together
    start = cupy.cuda.get_current_stream().record()
    for stream in streams:
        stream.wait_event(start)
    for _ in range(10):
        for run, stream in zip(runs, streams, strict=True):
            with stream:
                run()
    gpu.synchronize()
    for run in runs:
        run.check()


@on(*DEVICES)
def test_each_call_sees_the_result_of_the_one_before(backend):
    start, step = integers((64, 64), float32), integers((64,), float32, 1)
    y, identity, bias = backend.put_all(start, np.eye(64, dtype=float32), step)
    gpu.synchronize()
    with gpu.new_stream() as stream:
        for _ in range(100):
            y = fuselt.linear(y, identity, bias)
        stream.synchronize()
    assert_equal(y, start + 100 * step)
