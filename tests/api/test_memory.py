"""Memory comes from CuPy's allocator, and running out of it leaves fuselt usable."""

import math
import weakref

import pytest

import fuselt
from support import (
    DEVICES,
    assert_within,
    each,
    expect_linear,
    float16,
    gpu,
    layer,
    on,
)
from support.gpu import cupy
from support.jobs import JOBS, Job
from support.routes import padding

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")


@on(*DEVICES)
def test_a_result_comes_from_the_current_allocator(backend):
    arrays = backend.put_all(*layer(64, 256, 128, float16))
    with gpu.allocations() as sizes:
        y = fuselt.linear(*arrays, activation="relu")
    assert y.nbytes in sizes


@on(*DEVICES)
def test_no_room_for_the_result_raises_cupy_s_error(backend):
    values = layer(512, 64, 1024, float16)
    arrays = backend.put_all(*values)
    for _ in range(2):  # before the call has a plan, and after
        with gpu.allocations(2**19), pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            fuselt.linear(*arrays)
        assert_within(fuselt.linear(*arrays), expect_linear(*values))


@on("auto")
def test_a_result_larger_than_the_device_raises_cupy_s_error(backend):
    run = JOBS["fused"].prepare(backend)
    side = math.isqrt(cupy.cuda.runtime.memGetInfo()[1])  # two bytes each, so twice too much
    x, weight = (cupy.broadcast_to(array[0], (side, 256)) for array in (run.x, run.weight))
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        fuselt.linear(x, weight)
    run()
    run.check()


@each("job", ["gated", "copied", "cast"])
@on(*DEVICES)
def test_with_no_room_for_a_copy_a_call_is_right_or_raises_cupy_s_error(backend, job):
    run = JOBS[job].prepare(backend)
    try:
        with fuselt.options(fallback="silent"), gpu.allocations(0):
            run()
    except cupy.cuda.memory.OutOfMemoryError:
        run()
    run.check()


@each("job", ["split", "padded"])
@on("auto")
def test_with_no_room_for_a_workspace_or_padding_a_call_falls_back(backend, job):
    run = JOBS[job].prepare(backend)
    run.check_route()
    gpu.synchronize()
    with gpu.new_stream() as stream, fuselt.options(fallback="silent"), gpu.allocations(0):
        run()
        stream.synchronize()
    run.check()


@on("auto")
def test_no_room_for_padding_warns_once_or_raises_as_asked(backend):
    gpu.require_hopper("where padding pays")
    run = Job((2048, 1003, 1024), route=padding).prepare(backend)
    run.check_route()
    gpu.synchronize()
    with gpu.new_stream() as stream, gpu.allocations(2**20):
        refusals = (cupy.cuda.memory.OutOfMemoryError, fuselt.FuseltError)
        with fuselt.options(fallback="raise"), pytest.raises(refusals):
            run()
        with pytest.warns(fuselt.FallbackWarning):
            run()
        run()
        stream.synchronize()
    run.check()


@on("host", "auto")
def test_a_call_keeps_no_operand_alive(backend):
    x, weight, bias = backend.put_all(*layer(40, 88, 56, float16))
    y = fuselt.linear(x, weight, bias, activation="gelu")
    prepared = fuselt.Linear(weight, bias)
    references = [weakref.ref(array) for array in (x, weight, bias, y, prepared(x))]
    del x, weight, bias, y
    assert [reference() is None for reference in references] == [True] * 5
