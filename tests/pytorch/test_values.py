"""`fuselt.torch.linear` gives the values and gradients of PyTorch's own functions."""

import itertools

import numpy as np
import pytest

import fuselt
from fuselt._operations.host import _NumpyMath
from fuselt._problem.tracing.functions import FUNCTIONS, UFUNCS
from pytorch.tensors import K, M, N, case, fused, in_float64, only, wave, with_no_kernels
from support import ACTIVATIONS, HALF, REAL, each, float16, float32, float64, result_shape

BUILT_IN = [None, *ACTIVATIONS, ("leaky_relu", 0.2)]


def activations_and_types():
    """On a GPU each pair compiles kernels, so there the half types take turns."""
    for activation, half in zip(BUILT_IN, itertools.cycle(HALF)):
        yield from (case("cpu", activation, dtype) for dtype in REAL)
        yield from (case("cuda", activation, dtype) for dtype in (half, float64))


@pytest.mark.parametrize(
    ("device", "activation", "dtype"), [*activations_and_types()], indirect=["device"]
)
def test_every_built_in_activation(device, activation, dtype):
    operands = device.layer((2, 10), dtype=dtype)
    y = device.check_layer(activation, operands)
    assert y.dtype == operands[0].dtype
    assert y.is_contiguous()


def test_without_gradients_or_a_bias(torch, device):
    x, weight, bias = device.layer(requires_grad=False)
    y = device.check_layer("gelu", [x, weight, bias])
    device.check_layer("gelu", [x, weight.requires_grad_(), None])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            again = fuselt.torch.linear(x, torch.nn.Parameter(weight), bias, activation="gelu")
        assert not again.requires_grad
        assert torch.equal(again, y)


def test_a_formula_unbound_or_bound_with_numbers_or_tensors(torch, device):
    operands, height = device.layer(), device.normal((N,), float32)
    device.check_layer(wave, operands, function=lambda z: torch.sin(0.5 * z))
    device.check_layer(wave(2, height=3.0), operands, function=lambda z: 3 * torch.sin(2 * z))
    device.check_layer(
        wave(height=height), operands, function=lambda z: in_float64(height) * torch.sin(0.5 * z)
    )


def test_a_gated_formula(device):
    formula = fuselt.activation(lambda gate, up: np.tanh(gate) * up + gate, gated=True)
    device.check_layer(
        formula,
        device.layer(),
        function=lambda z: z[:, : N // 2].tanh() * z[:, N // 2 :] + z[:, : N // 2],
    )


@each("dtype", [float32, float64])
@each("name", [*UFUNCS, "where", "unfused_add"])
def test_each_function_of_a_formula_is_the_host_s(torch, name, dtype):
    from fuselt.torch._formulas import _TorchMath

    numbers = np.array([-np.inf, -8, -2.5, -1, -0.5, -0.0, 0, 0.3, 1, 1.5, 2, 9, np.inf, np.nan])
    count, conditions = FUNCTIONS[name].cuda.count("{}"), FUNCTIONS[name].condition_terms
    axes = [[False, True]] * conditions + [numbers.astype(dtype)] * (count - conditions)
    terms = [term.ravel() for term in np.meshgrid(*axes)]
    with np.errstate(all="ignore"):
        expected = _NumpyMath(dtype, dtype).apply(name, *terms)
    math = _TorchMath(torch.empty(0, dtype=getattr(torch, dtype.name)))
    got = math.apply(name, *map(torch.from_numpy, terms)).numpy()
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("activation", "shape"),
    [
        (None, (2, 10, N)),
        ("relu", (2, 10, N)),
        ("leaky_relu", (10, N)),
        ("gelu", (N,)),
        ("swiglu", (2, 1, N // 2)),
    ],
    ids=str,
)
def test_a_residual_broadcasts_and_leaves_the_activation_s_gradient_alone(
    device, activation, shape
):
    device.check_layer(
        activation, [*device.layer((2, 10)), device.normal(shape, requires_grad=True)]
    )


@each("activation", ["relu", "leaky_relu"])
@only("cuda")
def test_a_residual_stays_out_of_signs_that_a_pass_saves(device, activation):
    operands = [*device.layer((2, 10)), device.normal((10, N), requires_grad=True)]
    with fuselt.options(backend="cublaslt"):
        device.check_layer(activation, operands)


def test_a_residual_of_another_type_promotes_as_plus_does(torch, device):
    for shape, dtype in [((M, N), torch.float32), ((N,), torch.float32), ((), torch.bfloat16)]:
        operands = [*device.layer(), device.normal(shape, float32, requires_grad=True)]
        assert device.check_layer("gelu", operands, dtype=torch.bfloat16).dtype == dtype


def test_matrices_of_two_types_meet_in_the_wider(torch, device):
    x, (_, weight, bias) = device.layer(dtype=float16)[0], device.layer(dtype=float32)
    assert device.check_layer("gelu", [x, weight, bias]).dtype == torch.float32


def test_any_number_of_leading_axes_and_of_rows(device):
    for rows in [(), (1,), (2, 1, 5, 2), (0,), (2, 0)]:
        device.check_layer("gelu", device.layer(rows))


@each("activation", [None, "relu", "swiglu"])
@each("size", [(0, K, N), (M, 0, N), (M, K, 0), (3, 7, 10)])
@with_no_kernels
def test_empty_and_odd_sizes(torch, device, size, activation):
    operands = device.layer(*size)
    y = fused(activation)(*operands)
    assert y.shape == result_shape(size[::2], activation)
    gradients = torch.autograd.grad(y.sum(), operands)
    assert [each.shape for each in gradients] == [each.shape for each in operands]
    if size[2]:
        device.check_layer(activation, operands)


def test_operands_that_are_not_contiguous(device):
    x, weight, bias = device.layer((10, 2), 2 * K, 2 * N)
    views = x.transpose(0, 1)[..., K:], weight[:K, :N].T, bias[::2]
    assert device.check_layer("gelu", views).is_contiguous()


def test_a_gradient_that_is_expanded(device):
    for activation in (None, "gelu"):
        for dy in (device.normal(()), device.normal((N,))):
            device.check_layer(activation, device.layer(), dy=dy.expand(M, N))


def test_any_of_the_operands_may_be_frozen(device):
    for needs in itertools.product([False, True], repeat=4):
        operands = zip([*device.layer(), device.normal((M, N))], needs, strict=True)
        device.check_layer("gelu", [tensor.requires_grad_(need) for tensor, need in operands])


@only("cpu", "cuda")
def test_autocast_converts_as_for_pytorch_s_own_layer(torch, device):
    operands = [*device.layer(dtype=float32), device.normal((M, N), float32, requires_grad=True)]
    ours = torch.autocast(device.name, torch.bfloat16)(fused("gelu"))
    theirs = device.reference("gelu")
    assert device.check(ours, theirs, operands[:3], dtype=torch.bfloat16).dtype == torch.bfloat16
    assert device.check(ours, theirs, operands, dtype=torch.bfloat16).dtype == torch.float32
    assert device.check(ours, theirs, device.layer(dtype=float64)).dtype == torch.float64


@only("numpy")
def test_autocast_leaves_the_backward_pass_in_the_forward_pass_s_type(torch, device):
    with torch.autocast("cpu", torch.bfloat16):
        ours = torch.autocast("cpu", enabled=False)(fused("gelu"))
        device.check(ours, device.reference("gelu"), device.layer(dtype=float32))


@only("cpu")
def test_meta_tensors_give_the_result_s_shape(torch, device):
    y = fused("swiglu")(*(tensor.to("meta") for tensor in device.layer()))
    assert (y.shape, y.dtype, y.is_meta) == ((M, N // 2), torch.bfloat16, True)


@each("case_name", ["sine", "quotient", "swiglu"])
def test_training_sees_the_sum_that_inference_sees(torch, device, case_name):
    """Each sum would lose its meaning, or overflow, if it were rounded to the result's type."""
    dtype, x, weight, activation, function, dy, expected = {
        "sine": (
            torch.bfloat16, [[8, 1 / 32]], [[1, 1]], wave(30.0), lambda z: (30 * z).sin(), 1, 0.822,
        ),
        "quotient": (
            torch.float16, [[256]], [[256]], fuselt.activation(lambda z: z / 1024),
            lambda z: z / 1024, 1, 64,
        ),
        "swiglu": (
            torch.float16, [[256, 1 / 8]], [[512, 0], [0, 1 / 8]], "swiglu", None, 2**-10, 2048,
        ),
    }[case_name]  # fmt: skip
    x, weight, dy = (torch.tensor(v, dtype=dtype, device=device.name) for v in (x, weight, [[dy]]))
    inferred = fused(activation)(x, weight)
    operands = [x.requires_grad_(), weight.requires_grad_()]
    y = device.check_layer(activation, operands, function=function, dy=dy)
    assert y.item() == inferred.item() == pytest.approx(expected, rel=2**-8)
