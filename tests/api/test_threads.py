"""Many threads at once, each with its own operands of one shape."""

import contextlib
import sysconfig

import numpy as np
import pytest

import fuselt
from support import (
    DEVICES,
    assert_within,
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
    result_shape,
    run_python,
    run_threads,
)
from support.jobs import JOBS

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")

THREADS = 16
CALLS = 25


def race(backend, job, stream_of):
    """Have each thread repeat one call with its own bias, and check every result."""
    size, activation = job.size, job.activation
    n = size[2]
    x, weight, _ = layer(*size, float16)
    biases = integers((THREADS, n), float16, limit=100)
    arrays, on_device = backend.put_all(x, weight), backend.put(biases)
    out = backend.blank((THREADS, CALLS, *result_shape(size[::2], activation)), float16)
    if backend.on_gpu:
        gpu.synchronize()

    def work(index):
        with backend.forced(), stream_of(index):
            for call in range(CALLS):
                fuselt.linear(
                    *arrays, on_device[index], activation=activation, out=out[index, call]
                )

    run_threads(THREADS, work)
    if backend.on_gpu:
        gpu.synchronize()
    for index, results in enumerate(fetch(out)):
        expected = expect_linear(x, weight, biases[index], activation=activation)
        assert_within(results[0], expected, f"thread {index}'s result")
        assert (results == results[0]).all()


RACED = ["fused", "split", "gated", "few rows"]


@each("job", RACED)
def test_threads_on_the_default_stream(backend, job):
    race(backend, JOBS[job], lambda _: contextlib.nullcontext())


@each("job", RACED)
@on(*DEVICES)
def test_threads_on_their_own_streams(backend, job):
    streams = [gpu.new_stream() for _ in range(THREADS)]
    race(backend, JOBS[job], streams.__getitem__)


@each("job", RACED)
@on(*DEVICES)
def test_threads_on_one_shared_stream(backend, job):
    stream = gpu.new_stream()
    race(backend, JOBS[job], lambda _: stream)


@each("job", ["split", "gated"])
@on("auto", "gemm")
def test_threads_on_the_per_thread_stream_which_has_one_address_for_all(backend, job):
    @contextlib.contextmanager
    def per_thread(_):
        with gpu.cupy.cuda.Stream.ptds as stream:
            yield
            stream.synchronize()

    race(backend, JOBS[job], per_thread)


@on("host", "auto", "gemm")
def test_threads_meet_new_shapes_and_row_counts_together(backend):
    x, weight, bias = layer(160, 184, 112, float32)
    arrays = backend.put_all(x, weight, bias)

    def work(index):
        order = np.random.default_rng(index).permutation(12).tolist()
        sizes = [(17 + 11 * step + index, 96 + 8 * step) for step in order]
        with backend.forced():
            return {
                (m, k): fuselt.linear(arrays[0][:m, :k], arrays[1][:, :k], arrays[2])
                for m, k in sizes
            }

    for results in run_threads(THREADS, work):
        for (m, k), y in results.items():
            assert_within(y, expect_linear(x[:m, :k], weight[:, :k], bias))


@on("host", "auto")
def test_threads_share_one_backward(backend):
    values = layer(300, 40, 48, float32)
    _, backward = fuselt.linear_vjp(*backend.put_all(*values), activation="relu")
    seeds = integers((8, 300, 48), float32, 5)
    on_device = backend.put(seeds)
    for dy, gradients in zip(seeds, run_threads(8, lambda i: backward(on_device[i])), strict=True):
        for name, expected in expect_gradients(*values, dy, activation="relu").items():
            assert_within(getattr(gradients, name), expected, name)


@on("auto", "gemm")
def test_threads_make_the_first_calls_of_a_process_together(backend):
    code = f"""
        import cupy
        import numpy as np

        import fuselt
        from fuselt import lt
        from support import run_threads

        made = []
        for name in ("Handle", "BlasHandle"):
            kind = getattr(lt, name)
            setattr(lt, name, lambda kind=kind: made.append(kind) or kind())
        x = cupy.asarray(np.ones((1024, 16384), np.float64))  # which the library takes
        fuselt.set_options(backend={backend.name!r})
        results = run_threads(16, lambda _: fuselt.linear(x, x, activation="gelu").get())
        assert all((y == 16384).all() for y in results)
        assert len(made) == len(set(made)) > 0
    """
    run_python(code)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_a_free_threaded_python_turns_the_gil_on():
    """The plan cache and the streams' events rely on it."""
    assert run_python("import sys, fuselt; print(sys._is_gil_enabled())").stdout == "True\n"
