"""Tracers, tensor subclasses, autocast and the FLOP counter treat a layer as PyTorch's own."""

import copy

import pytest

import fuselt
from pytorch import networks
from pytorch.tensors import K, M, N, in_float64, only, wave, with_no_kernels
from support import each, float32


@pytest.fixture(params=["linear", "mlp"])
def blocks(request, torch, device):
    """A block on fuselt, and the plain block with the same values."""
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self, up, _, down):
            super().__init__()
            self.up, self.down = up, down

        def forward(self, x):
            weights, biases = [self.up.weight, self.down.weight], [self.up.bias, self.down.bias]
            return fuselt.torch.mlp(x, weights, biases, activation="gelu")

    theirs = nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, 8)).to(device.name)
    block = copy.deepcopy(theirs)
    return (Network(*block) if request.param == "mlp" else swapped(torch, block)), theirs


def swapped(torch, block):
    block[0] = fuselt.torch.Linear.from_module(block[0], activation="gelu")
    block[1], block[2] = torch.nn.Identity(), fuselt.torch.Linear.from_module(block[2])
    return block


def assert_same_step(torch, ours, theirs, x, **tolerances):
    def step(block):
        y = block(x)
        gradients = torch.autograd.grad(y.square().sum(), [*block.parameters()])
        return y, sorted(gradients, key=lambda gradient: gradient.shape)

    torch.testing.assert_close(step(ours), step(theirs), **tolerances)


def traced_by(torch, tracer, block, x):
    if tracer == "fx":
        return torch.fx.symbolic_trace(block)
    if tracer == "jit":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this PyTorch has no torch.jit.trace")
        return torch.jit.trace(block, (x,))
    with torch.no_grad():
        rows = ({0: torch.export.Dim("rows")},)
        strict = tracer == "strict export"
        return torch.export.export(block, (x,), dynamic_shapes=rows, strict=strict).module()


TRACERS = ["fx", "jit", "export", "strict export"]
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")


@each("tracer", TRACERS)
def test_a_traced_block_infers_and_trains_as_the_plain_block_does(torch, device, blocks, tracer):
    traced = traced_by(torch, tracer, blocks[0], device.normal((M, K), float32))
    assert_same_step(torch, traced, blocks[1], device.normal((M + 1, K), float32, 5))


@each("tracer", TRACERS)
@with_no_kernels
def test_a_traced_layer_has_its_formula_s_parameter(torch, device, tracer):
    formula = fuselt.activation(lambda z, scale: z / (1 + abs(scale * z)))
    layer = fuselt.torch.Linear(K, N, activation=formula(torch.nn.Parameter(torch.rand(N))))
    x = device.normal((M, K), float32)
    traced = traced_by(torch, tracer, layer, x)
    with torch.no_grad():
        layer.activation_scale.mul_(2)
    torch.testing.assert_close(traced(x), layer(x))
    traced(x).sum().backward()
    expected = torch.autograd.grad(layer(x).sum(), layer.activation_scale)[0]
    torch.testing.assert_close(traced.activation_scale.grad, expected)


@each("pre_dispatch", [False, True])
def test_make_fx_records_pytorch_s_operations(torch, device, blocks, pre_dispatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(blocks[0], pre_dispatch=pre_dispatch)(device.normal((M, K), float32))
    x = device.normal((M, K), float32, 5)
    torch.testing.assert_close(traced(x), blocks[1](x))
    assert "fuselt" not in traced.code


@each("tracer", ["export", "strict export"])
def test_an_exported_block_follows_autocast(torch, device, blocks, tracer):
    x = device.normal((M, K), float32)
    exported = traced_by(torch, tracer, blocks[0], x)
    with torch.autocast(device.name, torch.bfloat16):
        assert exported(x).dtype == torch.bfloat16
        assert torch.equal(exported(x), blocks[1](x))


@each("frozen", [0, 1, 2])
def test_the_flop_counter_counts_both_passes(torch, device, blocks, frozen):
    from torch.utils.flop_counter import FlopCounterMode

    def flops(block):
        for parameter in [*block.parameters()][:frozen]:
            parameter.requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            block(device.normal((2, M, K), float32)).sum().backward()
        return counter.get_total_flops()

    assert flops(blocks[0]) == flops(blocks[1]) > 2 * 2 * M * K * N


@each("activation", ["gelu", wave])
@each("call", ["linear", "mlp"])
@only("cpu", "cuda")
def test_a_loop_under_autocast_casts_the_weight_once(torch, device, call, activation):
    layer, copies = fuselt.torch.Linear(K, K, device=device.name, activation=activation), set()

    def pack(tensor):
        if tensor.shape == (K, K):
            copies.add((tensor.dtype, tensor.untyped_storage().data_ptr()))
        return tensor.detach()

    y = device.normal((M, K), float32, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    with torch.autocast(device.name, torch.bfloat16), hooks:
        for _ in range(100):
            y = (
                layer(y)
                if call == "linear"
                else networks.fused(None, activation)(y, *layer.parameters())
            )
        y = torch.nn.functional.linear(y, layer.weight)
    assert [dtype for dtype, _ in copies] == [torch.bfloat16]
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


def test_a_subclass_sees_pytorch_s_operations(torch, device, blocks):
    two_tensor = pytest.importorskip("torch.testing._internal.two_tensor")
    x = device.normal((M, K), float32)
    pair = two_tensor.TwoTensor(x, 2 * x)
    y = blocks[0](pair)
    torch.testing.assert_close([y.a, y.b], [blocks[1](x), blocks[1](2 * x)])
    explanation = fuselt.explain(fuselt.torch.linear, pair, blocks[1][0].weight)
    assert str(explanation) == "pytorch: an operand is a tensor subclass"


def test_a_jagged_tensor(torch, device, blocks):
    x = device.normal((M, K), float32)
    y = blocks[0](torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged))
    device.assert_close(y.values(), in_float64(blocks[1](x)))


def run_sharded(rank, folder):
    """Shard a block over two processes. Raise an error unless it trains as the plain block does."""
    import torch
    from torch import distributed, nn
    from torch.distributed.tensor import parallel

    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    theirs, x = nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, 8)), torch.randn(M, K)
    ours, mesh = swapped(torch, copy.deepcopy(theirs)), distributed.init_device_mesh("cpu", (2,))
    ours[2].activation = "tanh"  # which must follow the sum over both processes
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(ours, mesh, plan)
    assert ours[0].weight.to_local().shape == (N // 2, K)
    results = ours(x), theirs(x).tanh()
    torch.testing.assert_close(results[0] + 0, results[1])
    for y in results:
        y.square().sum().backward()
    gradients = [each.grad.full_tensor() for each in ours.parameters()]
    torch.testing.assert_close(gradients, [each.grad for each in theirs.parameters()])
    distributed.destroy_process_group()


@pytest.mark.slow
def test_tensor_parallelism(torch, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_sharded, (tmp_path,), nprocs=2)


@each("order", ["quantize, then swap", "swap, then quantize"])
@with_no_kernels
def test_torchao_s_quantised_weights(torch, device, order):
    quantization, nn = pytest.importorskip("torchao.quantization"), torch.nn

    def quantized(block):
        kinds = nn.Linear, fuselt.torch.Linear
        config = quantization.Int8WeightOnlyConfig()
        quantization.quantize_(block, config, lambda module, _: isinstance(module, kinds))
        return block

    theirs = nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, 8))
    block, x = copy.deepcopy(theirs), device.normal((M, K), float32)
    is_first = order == "quantize, then swap"
    ours = swapped(torch, quantized(block)) if is_first else quantized(swapped(torch, block))
    assert torch.equal(ours(x), quantized(theirs)(x))
    assert fuselt.explain(ours[0], x).backend == "pytorch"
