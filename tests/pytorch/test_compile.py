"""The operators, and the compiler that follows them."""

import numpy as np
import pytest

import fuselt
from fuselt._dispatch.dispatcher import MAX_DISPATCHERS, dispatcher_for
from pytorch.tensors import K, M, N, case, fused, in_float64, only, wave, with_no_kernels
from support import each, float32, result_shape


@pytest.mark.parametrize(
    ("device", "activation"),
    [case(device, name) for device in ("numpy", "cuda") for name in (None, "relu", "swiglu")],
    indirect=["device"],
)
def test_opcheck(torch, device, activation):
    from fuselt.torch._options import text as options

    operands, shape = device.layer((2, 10)), result_shape((2, 10, N), activation)
    residual, recipe = device.normal(shape, requires_grad=True), (activation or "", [], [])
    forward, backward = torch.ops.fuselt.linear.default, torch.ops.fuselt.linear_backward.default
    outcomes = [torch.library.opcheck(forward, (*operands, residual, *recipe, True, options))]

    frozen = [tensor.detach() for tensor in operands]
    outcomes.append(torch.library.opcheck(forward, (*frozen, None, *recipe, False, options)))
    saved = forward(*frozen, None, *recipe, True, options)[1]
    for needs in ([True, True, True], [True, False, False]):
        arguments = (device.normal(shape), saved, *frozen, *recipe, needs, options)
        outcomes.append(torch.library.opcheck(backward, arguments))
    assert {outcome for each in outcomes for outcome in each.values()} == {"SUCCESS"}


@each("activation", [None, "relu", "swiglu", ("leaky_relu", 0.2)])
@with_no_kernels
def test_built_in_activations(device, compiled, activation):
    residual = device.normal(result_shape((N,), activation), requires_grad=True)
    operands = [*device.layer(), residual]
    device.check(compiled(fused(activation)), device.reference(activation), operands)


def test_training_and_inference(torch, device, compiled):
    ours, theirs = compiled(fused("gelu")), device.reference("gelu")
    x, weight, bias = device.layer()
    device.check(ours, theirs, [x, weight, bias])
    device.check(ours, theirs, [x, weight.detach(), None])
    device.check(ours, theirs, device.layer(requires_grad=False))


@pytest.mark.slow
def test_inductor(device, compiled):
    def doubled(layer):
        return lambda x, *others: 2 * layer(2 * x, *others)

    ours = compiled(doubled(fused("relu")), "inductor")
    operands = [*device.layer((2, 10)), device.normal((2, 10, N), requires_grad=True)]
    device.check(ours, doubled(device.reference("relu")), operands)


def test_one_graph_serves_every_row_count(torch, device, compiled):
    ours, theirs = compiled(fused("relu"), dynamic=True), device.reference("relu")
    device.check(ours, theirs, device.layer(M))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (M - 1, M + 3):
            device.check(ours, theirs, device.layer(rows))


@only("cpu", "cuda")
def test_autocast_and_a_wider_residual(torch, device, compiled):
    ours = torch.autocast("cpu", torch.bfloat16)(compiled(fused("gelu"), dynamic=True))
    operands = [*device.layer(dtype=float32), device.normal((M, N), float32, requires_grad=True)]
    y = device.check(ours, device.reference("gelu"), operands, dtype=torch.bfloat16)
    assert y.dtype == torch.float32


@each("where", ["inside", "outside"])
def test_a_formula_s_values_are_never_stale(torch, device, compiled, where):
    def layer(activation, *operands):
        return fuselt.torch.linear(*operands, activation=activation)

    def binding(frequency, height, *operands):
        return layer(wave(frequency, height=height), *operands)

    inside, outside = compiled(binding), compiled(layer)
    for frequency, seed in [(0.5, 1), (0.5, 2), (2.0, 2), (0.25, 3)]:
        height = device.normal((N,), float32, seed)

        def ours(*operands, values=(frequency, height)):
            if where == "inside":
                return inside(*values, *operands)
            return outside(wave(*values), *operands)

        def function(z, frequency=frequency, height=height):
            return in_float64(height) * torch.sin(frequency * z)

        device.check(ours, device.reference(function), device.layer())


@with_no_kernels
def test_a_changed_activation_is_never_stale(torch, device, compiled):
    layer = compiled(lambda name, *operands: fuselt.torch.linear(*operands, activation=name))
    gated = fuselt.activation(lambda gate, up: gate * up, gated=True)
    for activation, function in [
        (("leaky_relu", 0.5), None),
        (("leaky_relu", 0.25), None),
        (wave, lambda z: torch.sin(0.5 * z)),
        (fuselt.activation(np.cos), torch.cos),
        (gated, lambda z: z[:, : N // 2] * z[:, N // 2 :]),
    ]:
        theirs = device.reference(function or activation)
        device.check(lambda *t, name=activation: layer(name, *t), theirs, device.layer())


@with_no_kernels
def test_a_formula_may_hold_numpy_s_numbers(torch, device, compiled):
    half = np.sqrt(0.25)
    by_default = fuselt.activation(lambda z, frequency=half: np.sin(frequency * z))
    for activation in (wave(half), wave(np.float32(half)), by_default):
        theirs = device.reference(lambda z: torch.sin(0.5 * z))
        device.check(compiled(fused(activation)), theirs, device.layer())


def test_a_module(torch, device, compiled):
    module = fuselt.torch.Linear(K, N, activation="gelu")
    x, weight, bias = device.layer()
    module.weight, module.bias = torch.nn.Parameter(weight), torch.nn.Parameter(bias)
    ours = compiled(module)
    device.check(lambda x, *_: ours(x), device.reference("gelu"), [x, *module.parameters()])


@only("numpy")
def test_a_new_formula_on_every_step_fills_no_cache_without_bound(torch, device):
    from fuselt.torch import _cuda, _operators, _recipes

    x, weight, _ = device.layer(1, 1, 1, requires_grad=False)
    for step in range(300):
        formula = fuselt.activation(lambda z: z + step)  # noqa: B023 (it is traced at once)
        _operators.linear(x, weight, None, None, formula, False)
        _cuda.backward_dispatcher(formula(), [True, True, False], None)
    assert _recipes._formula.cache_info().currsize <= 256
    assert dispatcher_for.cache_info().currsize <= MAX_DISPATCHERS
