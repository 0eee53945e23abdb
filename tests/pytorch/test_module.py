"""`fuselt.torch.Linear` is a `torch.nn.Linear` with an activation."""

import copy
import pickle

import pytest

import fuselt
from pytorch.tensors import K, M, N, only, wave
from support import each, float32


def test_from_module_shares_the_parameters(torch, device):
    x, weight, bias = device.layer()
    original = torch.nn.Linear(K, N).eval()
    original.weight, original.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    layer = fuselt.torch.Linear.from_module(original, activation="gelu")
    assert layer.weight is original.weight
    assert layer.bias is original.bias
    assert not layer.training
    device.check(
        lambda x, _, __, residual: layer(x, residual=residual),
        device.reference("gelu"),
        [x, *original.parameters(), device.normal((M, N), requires_grad=True)],
    )


@each("bias", [True, False])
def test_its_state_is_that_of_pytorch_s_layer(torch, bias):
    theirs = torch.nn.Linear(K, N, bias, dtype=torch.float64)
    ours = fuselt.torch.Linear(K, N, bias, dtype=torch.float64, activation=wave(torch.ones(N)))
    assert isinstance(ours, torch.nn.Linear)
    for layer in (ours, fuselt.torch.Linear.from_module(theirs)):
        layer.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(layer.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@each("how", ["deepcopy", "pickle"])
@only("cpu")
def test_a_copy_computes_the_same_with_its_own_parameters(torch, device, how):
    x = device.normal((M, K), float32)
    for activation in ("swiglu", ("leaky_relu", 0.2), wave, wave(2.0, device.normal((N,)))):
        layer = fuselt.torch.Linear(K, N, activation=activation)
        other = copy.deepcopy(layer) if how == "deepcopy" else pickle.loads(pickle.dumps(layer))
        assert type(other) is fuselt.torch.Linear
        assert other.weight.data_ptr() != layer.weight.data_ptr()
        assert torch.equal(other(x), layer(x))


@pytest.mark.usefixtures("torch")
def test_its_repr_names_the_activation():
    sizes = "in_features=8, out_features=4, bias=False"
    for activation, shown in [("gelu", "'gelu'"), (wave(2.0), "wave(2.0, 1.0)")]:
        layer = fuselt.torch.Linear(8, 4, bias=False, activation=activation)
        assert repr(layer) == f"Linear({sizes}, activation={shown})"


def test_what_cannot_make_a_layer_is_refused(torch):
    linear = fuselt.torch.Linear
    with pytest.raises(ValueError, match="relu"):
        linear(8, 4, activation="rleu")
    with pytest.raises(ValueError, match=r"out_features.*even"):
        linear(8, 5, activation="swiglu")
    with pytest.raises(TypeError, match=r"torch\.nn\.Linear"):
        linear.from_module(torch.nn.ReLU())
    normalised = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(8, 4))
    for module in (normalised, torch.nn.LazyLinear(4)):
        with pytest.raises(ValueError, match="cannot be shared"):
            linear.from_module(module)


def test_from_module_refuses_what_it_would_lose(torch):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, prehooked, patched = (torch.nn.Linear(8, 4) for _ in range(3))
    hooked.register_forward_hook(lambda _, __, y: 2 * y)
    prehooked.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    patched.forward = torch.relu
    fused = fuselt.torch.Linear(8, 4, activation="relu")
    for module in (Doubled(8, 4), hooked, prehooked, patched, fused):
        with pytest.raises(ValueError, match="would lose"):
            fuselt.torch.Linear.from_module(module)
