"""Calls inside CUDA graph capture."""

import gc
import time

import numpy as np
import pytest

import fuselt
from support import (
    DEVICES,
    assert_within,
    bfloat16,
    each,
    expect_gradients,
    expect_linear,
    expect_matmul,
    fetch,
    float16,
    float32,
    gpu,
    integers,
    layer,
    on,
    run_python,
    run_threads,
    same_bits,
)
from support.gpu import cupy
from support.jobs import JOBS, Job
from support.routes import as_bf16x3, assert_spares_the_weight, padding

pytestmark = pytest.mark.usefixtures("without_hopper_or_direct")


@each("job", JOBS)
@on(*DEVICES)
def test_a_graph_replays_on_new_data(backend, job):
    run = JOBS[job].prepare(backend)
    run()
    eager = fetch(run.out)
    run.out = backend.blank(run.out.shape, run.out.dtype)
    graph, _ = gpu.capture(run)
    assert np.isnan(fetch(run.out)).all(), "capturing ran something"
    graph.launch()
    assert same_bits(run.out, eager)
    if run.x.size:
        run.change_input(seed=1)
    graph.launch()
    run.check()


@each("size", [(7, 256, 128), (77, 264, 136), (21, 12296, 40)])
@on(*DEVICES)
def test_a_shape_first_seen_during_capture(backend, size):
    values = layer(*size, bfloat16)
    arrays, expected = backend.put_all(*values), expect_linear(*values, activation="relu")
    graph, y = gpu.capture(lambda: fuselt.linear(*arrays, activation="relu"))
    graph.launch()
    assert_within(y, expected)
    assert_within(fuselt.linear(*arrays, activation="relu"), expected)


@each("mode", ["Global", "ThreadLocal"])
@on(*DEVICES)
def test_the_strict_capture_modes(backend, mode):
    """These forbid cudaMalloc, so the results are allocated beforehand; scratch is fuselt's job."""
    new = Job((45, 8200, 56 + 8 * len(mode)), "swiglu")
    runs = [job.prepare(backend) for job in (JOBS["fused"], JOBS["split"], JOBS["gated"], new)]
    for run in runs[:-1]:
        run()
    gc.collect()  # a finaliser that frees device memory would spoil the capture
    for run in runs:
        run.out = backend.blank(run.out.shape, float16)
    graph, _ = gpu.capture(lambda: [run() for run in runs], mode=mode)
    graph.launch()
    for run in runs:
        run.check()


@pytest.mark.slow
@pytest.mark.gpu
@each("case", [("auto", "Relaxed"), ("gemm", "Relaxed"), ("auto", "Global")])
def test_a_process_whose_first_call_is_captured(case):
    name, mode = case
    process = run_python(
        f"""
        from support import Backend, gpu
        from support.jobs import JOBS

        runs = [JOBS[job].prepare(Backend("auto")) for job in ("split", "gated", "few rows")]
        graph, _ = gpu.capture(lambda: [run() for run in runs], mode="{mode}")
        graph.launch()
        for run in runs:
            run.check()
        print("replayed")
        """,
        FUSELT_BACKEND=name,
    )
    assert process.stdout == "replayed\n"


@each("job", ["long and small", "split", "gated", "copied"])
@on(*DEVICES)
def test_a_graph_keeps_its_scratch(backend, job):
    run, stream = JOBS[job].prepare(backend), gpu.new_stream()

    def capture(_):
        with backend.forced():
            return gpu.capture(run, stream=stream)[0]

    def markers():
        sizes = [2**25, 2**22, 2**20, *[2**17, 2**14, 2**12, 2**9] * 4]
        return [backend.blank((size,), np.uint8) for size in sizes]

    (graph,) = run_threads(1, capture)
    gc.collect()
    with stream:
        marked = markers()  # these take what the capture gave back to the pool
    cupy.get_default_memory_pool().free_all_blocks()
    marked += markers()  # and these what the pool gave back to the driver
    gpu.synchronize()
    graph.launch()
    run.check()
    assert all(fetch(array).min() == 0xFF for array in marked)


@each("job", ["split", "gated", "copied"])
@on(*DEVICES)
def test_graphs_captured_on_one_stream_replay_at_once_beside_eager_calls(backend, job):
    *captured, eager = (JOBS[job].prepare(backend, seed) for seed in range(3))
    origin, *streams = (gpu.new_stream() for _ in range(3))
    graphs = [gpu.capture(lambda r=r: [r() for _ in range(8)], stream=origin)[0] for r in captured]
    with origin:
        eager()
        gpu.delay(0.01)  # so that all three start together
        start = origin.record()
        for graph, stream in zip(graphs, streams, strict=True):
            stream.wait_event(start)
            for _ in range(3):
                graph.launch(stream)
        for _ in range(24):
            eager()
    gpu.synchronize()
    for run in (*captured, eager):
        run.check()


@each("job", ["padded", "gated", "split"])
@each("has_out", [True, False])
@on("auto", "gemm")
def test_a_graph_takes_no_memory_that_queued_work_still_uses(backend, job, has_out):
    queued, captured = (JOBS[job].prepare(backend, seed) for seed in range(2))
    origin, other = gpu.new_stream(), gpu.new_stream()
    arrays, activation = (captured.x, captured.weight, captured.bias), JOBS[job].activation
    addresses = []

    def allocate(size):
        block = cupy.get_default_memory_pool().malloc(size)
        addresses.append(range(block.ptr, block.ptr + size))
        return block

    with origin, cupy.cuda.using_allocator(allocate):
        queued()
        gpu.synchronize()
        gpu.delay(0.02)
        start = origin.record()
        for _ in range(60):
            queued()
        cupy.empty_like(queued.out).data.memset_async(0xFF, queued.out.nbytes)
        in_use, addresses[:] = addresses[:], []
        origin.begin_capture()
        y = fuselt.linear(*arrays, activation=activation, out=captured.out if has_out else None)
        graph = origin.end_capture()
    assert not any(max(a.start, b.start) < min(a.stop, b.stop) for a in addresses for b in in_use)
    other.wait_event(start)
    for _ in range(20):
        graph.launch(other)
    gpu.synchronize()
    captured.out = y
    queued.check()
    captured.check()


@pytest.mark.slow
@on("auto")
def test_graphs_on_new_streams_leave_the_pool_flat(backend):
    arrays, pool = backend.put_all(*layer(1029, 1035, 517, float16)), cupy.cuda.MemoryPool()
    streams, totals = [], []  # the streams are kept so that each has a new address
    with cupy.cuda.using_allocator(pool.malloc):
        for _ in range(100):
            streams.append(gpu.new_stream())
            graph, y = gpu.capture(
                lambda: fuselt.linear(*arrays, activation="gelu"), stream=streams[-1]
            )
            graph.launch(streams[-1])
            streams[-1].synchronize()
            del graph, y
            totals.append(pool.total_bytes())
            time.sleep(0.002)  # the driver reports a graph's end from a thread of its own
    assert 0 < totals[-1] <= 10 * totals[0]


@on("auto")
def test_a_capture_reuses_the_memory_of_results_that_it_drops(backend):
    x, weight, _ = backend.put_all(*layer(64, 256, 128, float16))
    _, addresses = gpu.capture(lambda: {fuselt.linear(x, weight).data.ptr for _ in range(20)})
    assert len(addresses) <= 2


@on(*DEVICES)
def test_a_capture_that_forks_into_two_streams(backend):
    left, right = (JOBS["split"].prepare(backend, seed) for seed in (1, 2))
    side = gpu.new_stream()

    def fork():
        main = cupy.cuda.get_current_stream()
        side.wait_event(main.record())
        left()
        with side:
            right()
        main.wait_event(side.record())

    gpu.capture(fork)[0].launch()
    left.check()
    right.check()


@on(*DEVICES)
def test_a_graph_keeps_the_scalars_and_bias_of_each_call(backend):
    a, b = integers((3, 24, 40), float32, 1), integers((3, 40, 32), float32, 2)
    c, biases = integers((24, 32), float32, 3), integers((3, 32), float32, 4)
    *pair, on_device, rows = backend.put_all(a, b, c, biases)

    def settings(i):
        return {"alpha": i + 1, "beta": -i, "activation": ("leaky_relu", 0.25 * i)}

    def call(i):
        return fuselt.matmul(*pair, c=on_device, bias=rows[i], **settings(i))

    graph, results = gpu.capture(lambda: [call(0), call(1)])
    call(2)
    graph.launch()
    for i, y in enumerate(results):
        assert_within(y, expect_matmul(a, b, c=c, bias=biases[i], **settings(i)))


@each("dtype", [float16, float32])
@on("auto")
def test_a_layer_first_called_during_capture_works_before_the_graph_has_run(backend, dtype):
    """Under bf16x3 the first call splits a float32 weight, which a captured call leaves undone."""
    values = layer(2048, 1001, 1023, dtype)
    x, weight, bias = backend.put_all(*values)
    with fuselt.options(fp32_precision="bf16x3"):
        prepared, expected = fuselt.Linear(weight, bias), expect_linear(*values)
        graph, y = gpu.capture(lambda: prepared(x))
        assert_within(prepared(x), expected, "the eager result")
        assert_spares_the_weight(prepared, x, weight, as_bf16x3 if dtype == float32 else padding)
    graph.launch()
    assert_within(y, expected)


@on(*DEVICES)
def test_a_captured_training_step_accumulates_on_each_replay(backend):
    values, dy = layer(2000, 40, 48, float16), integers((2000, 48), float16, 5)
    zeros = {"dweight": np.zeros((48, 40), float32), "dbias": np.zeros(48, float32)}
    *arrays, seed, dweight, dbias = backend.put_all(*values, dy, *zeros.values())

    def step():
        _, backward = fuselt.linear_vjp(*arrays, activation="relu")
        return backward(seed, dweight=dweight, dbias=dbias, accumulate=True)

    graph, gradients = gpu.capture(step)
    for _ in range(3):
        graph.launch()
    thrice = expect_gradients(*values, dy, activation="relu", **zeros, param_scale=3)
    for name, expected in thrice.items():
        assert_within(getattr(gradients, name), expected, name)


@on("auto")
def test_a_graph_keeps_what_a_discarded_backward_had_saved(backend):
    values, dy = layer(200, 40, 48, float32), integers((200, 48), float32, 5)
    *arrays, seed = backend.put_all(*values, dy)
    stream = gpu.new_stream()

    def step():
        y, backward = fuselt.linear_vjp(*arrays, activation="gelu")
        return y, backward(seed)

    graph, (y, gradients) = gpu.capture(step, stream=stream)
    with stream:
        marked = [backend.blank(y.shape, float32) for _ in range(8)]
    gpu.synchronize()
    graph.launch()
    assert_within(gradients.x, expect_gradients(*values, dy, activation="gelu")["x"])
    assert all(np.isnan(fetch(array)).all() for array in marked)


@each("per", ["tensor", "row"])
@on("auto")
def test_quantizing_in_a_graph_follows_the_data(backend, per):
    values = layer(64, 256, 128, float16, exact=False)
    x, weight, bias = backend.put_all(*values)
    weight = fuselt.quantize(weight, "int8", per=per)
    graph, y = gpu.capture(lambda: fuselt.linear(x, weight, bias))
    for factor in (8, 0.125):  # a maximum left over from the first replay would spoil the second
        backend.assign(x, values[0] * float16.type(factor))
        graph.launch()
        assert same_bits(y, fuselt.linear(x, weight, bias))


@on("auto")
def test_nothing_is_tuned_during_capture(backend, tmp_path):
    run = Job((88, 200, 104), "relu").prepare(backend)
    with fuselt.options(autotune=True, tuning_cache=tmp_path):
        graph, _ = gpu.capture(run)
    graph.launch()
    run.check()
    assert list(tmp_path.rglob("*.json")) == []


@on("auto")
def test_a_refused_call_leaves_the_capture_intact(backend):
    run = JOBS["fused"].prepare(backend)

    def calls():
        with pytest.raises(ValueError, match="weight"):
            fuselt.linear(run.x, run.weight.T)
        assert fuselt.explain(fuselt.linear, run.x[:50, :104], run.weight[:, :104]).backend
        run()

    gpu.capture(calls)[0].launch()
    run.check()
