"""Importing `fuselt.torch`, explaining its calls, and what it says of bad input."""

import numpy as np
import pytest

import fuselt
from pytorch.tensors import K, M, N, only, wave
from support import run_python


@pytest.mark.slow
@pytest.mark.usefixtures("torch")
def test_pytorch_is_imported_only_when_it_is_used():
    code = """
        import sys
        import fuselt
        from fuselt import *

        print("torch" in sys.modules, fuselt.torch.linear.__module__, "torch" in sys.modules)
    """
    assert run_python(code).stdout.split() == ["False", "fuselt.torch", "True"]


def test_without_pytorch_the_error_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import fuselt.torch"
    assert "fuselt's extra `torch`" in run_python(code, check=False).stderr


def test_explain_takes_the_function_and_the_module(torch, device):
    x, weight, bias = device.layer()
    module = fuselt.torch.Linear(K, N, device=device.name, dtype=x.dtype, activation="gelu")
    for mode, saves in [(torch.enable_grad, True), (torch.no_grad, False)]:
        with mode():
            explanation = fuselt.explain(fuselt.torch.linear, x, weight, bias, activation="gelu")
            assert str(fuselt.explain(module, x)) == str(explanation)
            assert str(fuselt.explain(module.forward, x)) == str(explanation)
        assert (explanation.backend == "host") == (device.name == "cpu")
        if device.name == "cuda":
            assert "gelu" in str(explanation)
            assert ("saved_z" in str(explanation)) == saves
    with pytest.raises(ValueError, match=r"pass weight\.T"):
        fuselt.explain(fuselt.torch.linear, x, weight.T)


def test_bad_input_is_named_with_the_remedy(torch, device):
    x, weight, bias = device.layer(requires_grad=False)
    too_large = device.normal((2, M, N))
    mistakes = [
        (TypeError, r"x is a ndarray.*fuselt\.linear", {"x": np.ones((M, K))}),
        (TypeError, "weight is a NoneType", {"weight": None}),
        (TypeError, "bias is a float", {"bias": 1.0}),
        (TypeError, "floating type", {"x": x.int()}),
        (TypeError, "floating type", {"weight": weight.to(torch.complex64)}),
        (TypeError, "such as float16", {"weight": weight.to(torch.float8_e4m3fn)}),
        (TypeError, "such as float16", {"bias": bias.to(torch.complex64)}),
        (TypeError, r"x\.to_dense", {"x": x.cpu().to_sparse().to(device.name)}),
        (ValueError, "bias is on meta", {"bias": bias.to("meta")}),
        (ValueError, r"pass weight\.T", {"weight": weight.T}),
        (ValueError, "pass a matrix", {"weight": weight[0]}),
        (ValueError, "bias has shape", {"bias": bias[1:]}),
        (ValueError, "residual has shape", {"residual": too_large}),
        (ValueError, "residual has shape", {"residual": too_large.float()}),
        (ValueError, "relu", {"activation": "rleu"}),
        (ValueError, "even", {"weight": weight[1:], "bias": None, "activation": "swiglu"}),
        (TypeError, "formula's array is a ndarray", {"activation": wave(np.ones(N))}),
        (ValueError, "wave's frequency has shape", {"activation": wave(bias[1:])}),
    ]
    for error, message, change in mistakes:
        with pytest.raises(error, match=message):
            fuselt.torch.linear(**{"x": x, "weight": weight, "bias": bias} | change)


@only("cuda")
def test_operands_on_two_devices_are_refused(device):
    x, weight, _ = device.layer()
    with pytest.raises(ValueError, match="weight is on cpu but x is on cuda"):
        fuselt.torch.linear(x, weight.cpu())
    with pytest.raises(ValueError, match="weight is on cuda:0 but x is on cpu"):
        fuselt.torch.linear(x.cpu(), weight)
