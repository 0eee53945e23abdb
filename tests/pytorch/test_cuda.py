"""On a GPU the layer lives in PyTorch's streams, memory and graphs."""

import pytest

import fuselt
from fuselt._dispatch import dispatcher
from fuselt._dispatch.cache import forget_plans
from pytorch.tensors import M, N, capturing, fused, in_float64, only
from support import each, gpu

pytestmark = only("cuda")


def train(torch, tensors, dy):
    """Return a GELU layer's result and gradients."""
    y = fused("gelu")(*tensors)
    return [y.detach(), *torch.autograd.grad(y, tensors, dy)]


def assign(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.detach().copy_(source.detach())


def test_both_passes_run_on_the_current_stream(torch, device):
    real, real_dy = device.layer(), device.normal((M, N))
    expected = train(torch, real, real_dy)
    tensors, dy = device.layer(), device.normal((M, N))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first round's allocations may make the host wait
            for tensor in (*tensors, dy):
                tensor.detach().zero_()
            torch.cuda.synchronize()
            torch.cuda._sleep(10**8)  # cycles
            assign(tensors, real)
            y = fused("gelu")(*tensors)
            torch.cuda._sleep(10**8)
            dy.copy_(real_dy)
            got = [y.detach(), *torch.autograd.grad(y, tensors, dy)]
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, expected))


def test_results_and_scratch_come_from_pytorch_s_allocator(torch, device):
    tensors, dy = device.layer(), device.normal((M, N))
    train(torch, tensors, dy)  # planning may run a trial, which does use CuPy's pool
    y = fused("gelu")(*tensors)
    before = torch.cuda.memory_stats()
    with gpu.allocations() as sizes, torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(y, tensors, dy)  # in this thread, whose allocator is seen
        y = fused("gelu")(*tensors)
    count = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert sizes == []
    assert count - before["allocation.all.allocated"] >= len([*gradients, y, "saved", "scratch"])


@each("is_planned", [True, False])
@each("backend_name", ["auto", "cublaslt"])
def test_a_forward_pass_is_captured(torch, device, backend_name, is_planned):
    tensors, graph = device.layer(requires_grad=False), torch.cuda.CUDAGraph()
    forget_plans()
    with fuselt.options(backend=backend_name):
        if is_planned:
            fused("relu")(*tensors)
        with capturing(torch, graph):
            y = fused("relu")(*tensors)
    for seed in (1, 2):
        assign(tensors, device.layer(seed=seed))
        graph.replay()
        device.assert_close(y, device.reference("relu")(*map(in_float64, tensors)))


@each("is_planned", [True, False])
def test_a_training_step_is_captured(torch, device, is_planned):
    tensors, dy, graph = device.layer(), device.normal((M, N)), torch.cuda.CUDAGraph()
    train(torch, device.layer(), dy)  # on other leaves, as autograd ties each to a stream
    if not is_planned:
        forget_plans()
    with capturing(torch, graph):
        captured = train(torch, tensors, dy)
        tensors[1].detach().sub_(captured[2])
    for seed in (1, 2):
        fresh = device.layer(seed=seed)
        assign([*tensors, dy], [*fresh, device.normal((M, N), seed=seed)])
        graph.replay()
        expected = train(torch, fresh, dy)
        assert all(map(torch.equal, captured, expected))
        assert torch.equal(tensors[1], fresh[1] - expected[2])


def test_a_cached_call_makes_no_cupy_view(torch, device, monkeypatch):
    tensors, dy = device.layer(), device.normal((M, N))
    expected = train(torch, tensors, dy)
    for name in ("as_arrays", "as_unordered_array"):
        monkeypatch.setattr(dispatcher, name, lambda *_: pytest.fail("it left the fast path"))
    assert all(map(torch.equal, train(torch, tensors, dy), expected))


def test_with_no_room_for_scratch_a_call_does_without(torch, device, monkeypatch):
    from fuselt.torch import _cuda

    allocate, refused = _cuda._empty_strided_cuda, []

    def all_but_scratch(shape, strides, dtype):
        if dtype == torch.uint8:
            refused.append(shape)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return allocate(shape, strides, dtype)

    tensors = device.layer(512, 1023, 512, requires_grad=False)  # which are copied to align them
    monkeypatch.setattr(_cuda, "_empty_strided_cuda", all_but_scratch)
    with fuselt.options(fallback="silent"):
        y = fused("gelu")(*tensors)
    monkeypatch.undo()
    assert refused
    device.assert_close(y, device.reference("gelu")(*map(in_float64, tensors)))


def test_with_no_room_for_the_result_the_error_is_pytorch_s(torch, device):
    """The result takes 2 TiB, which cuBLASLt can still cover within the limit on launches."""
    x, weight = (device.normal((1, 8)).expand(1 << 20, 8) for _ in range(2))
    with pytest.raises(torch.OutOfMemoryError):
        fused(None)(x, weight)
