"""What autograd may ask of the layer in ordinary training."""

import weakref
from functools import partial

import pytest

import fuselt
from pytorch.tensors import M, N, fused, in_float64, only, under_a_mode, wave, with_no_kernels
from support import each, float32, float64


@pytest.fixture(params=["eager", "operator"])
def layer(request, torch):
    """A GELU layer on each route."""
    return fused("gelu") if request.param == "eager" else under_a_mode(fused("gelu"))


def test_gradcheck(torch, device, layer):
    operands = [*device.layer(dtype=float64), device.normal((N,), float64, requires_grad=True)]
    assert torch.autograd.gradcheck(layer, operands, fast_mode=True)
    frozen = [operands[0], *(tensor.detach() for tensor in operands[1:])]
    assert torch.autograd.gradcheck(layer, frozen, fast_mode=True)


@each("activation", [None, "swiglu", "mish", wave(2.0)])
@with_no_kernels
def test_gradcheck_of_every_element(torch, device, activation):
    assert torch.autograd.gradcheck(fused(activation), device.layer((2, 2), 3, 4, float64))


def test_checkpointing_in_both_forms(torch, device):
    from torch.utils.checkpoint import checkpoint

    operands = device.layer()
    expected = torch.autograd.grad(fused("gelu")(*operands).sum(), operands)
    for use_reentrant in (False, True):
        operands = device.layer()
        checkpoint(fused("gelu"), *operands, use_reentrant=use_reentrant).sum().backward()
        assert all(map(torch.equal, (tensor.grad for tensor in operands), expected))


@each("activation", [None, "gelu"])
@with_no_kernels
def test_a_checkpoint_whose_first_pass_alone_is_under_a_mode(device, activation):
    from torch.utils.checkpoint import checkpoint

    counted = under_a_mode(partial(checkpoint, fused(activation), use_reentrant=False))
    device.check(counted, device.reference(activation), device.layer())


@each("activation", [None, "relu", "tanh"])
@with_no_kernels
def test_the_result_may_be_changed_in_place(device, activation):
    ours, theirs = fused(activation), device.reference(activation)
    device.check(lambda *t: ours(*t).mul_(2), lambda *t: 2 * theirs(*t), device.layer())


@each("index", [0, 1, 2])
@only("numpy")
def test_an_operand_that_was_changed_in_place_is_noticed(torch, device, index):
    operands = [*device.layer()[:2], device.normal((N,))]
    y = fused(wave(height=operands[2]))(*operands[:2])
    with torch.no_grad():
        operands[index].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@with_no_kernels
def test_a_frozen_layer_does_not_keep_its_input(device):
    leaf, weight = device.layer()[0], device.layer(requires_grad=False)[1]
    x = leaf + 1
    y, kept = fused("gelu")(x, weight), weakref.ref(x.untyped_storage())
    del x
    assert y.requires_grad
    assert kept() is None


@only("cuda")
def test_the_backward_pass_has_the_forward_pass_s_options(torch, device, caplog):
    from fuselt._dispatch.cache import forget_plans

    operands, dy = device.layer(dtype=float32), device.normal((M, N), float32)
    with fuselt.options(backend="gemm"):
        y = fused(None)(*operands)
    forget_plans()
    with caplog.at_level("DEBUG", "fuselt.planning"):
        torch.autograd.grad(y, operands, dy)
    assert "planned backward on gemm" in caplog.text


@each("activation", [None, "relu", "gelu"])
def test_a_gradient_that_is_zero_and_has_no_memory(torch, device, activation):
    operands = device.layer()
    gradients = torch.autograd.grad(fused(activation)(*operands).sgn().sum(), operands)
    assert all(map(torch.equal, gradients, map(torch.zeros_like, operands)))


def test_a_gradient_that_wraps_other_tensors(torch, device):
    two_tensor = pytest.importorskip("torch.testing._internal.two_tensor")
    operands, dy = device.layer(), device.normal((M, N))
    y = fused("gelu")(*operands)
    expected = torch.autograd.grad(y, operands, dy, retain_graph=True)
    gradients = torch.autograd.grad(y, operands, two_tensor.TwoTensor(dy, 2 * dy))
    for gradient, each_expected in zip(gradients, expected, strict=True):
        device.assert_close(gradient.a, in_float64(each_expected))
        assert torch.equal(gradient.b, 2 * gradient.a)
