"""A hint mends a slip of the hand, and never names something that means something else."""

import numpy as np
import pytest

import fuselt
from support import each

ONES = np.ones((2, 2), np.float32)
OTHER_FUNCTIONS = """
    sin sinh tan atanh hardtanh tanhshrink elu selu celu prelu rrelu relu6 relu2 glu reglu seglu
    siglu swiglu_tanh relu_tanh quick_gelu leaky_gelu leaky_elu softplus softmax softsign sign
    hsigmoid hardsigmoid logsigmoid hardswish hardmish smish
"""
SLIPS = {
    "ReLU": "relu",
    "rleu": "relu",
    "rellu": "relu",
    "relu ": "relu",
    "gleu": "gelu",
    "tahn": "tanh",
    "leaky-relu": "leaky_relu",
    "LeakyReLU": "leaky_relu",
    "leky_relu": "leaky_relu",
    "gelu tanh": "gelu_tanh",
    "sigmod": "sigmoid",
    "sigmoud": "sigmoid",
    "SwiGLU": "swiglu",
}


@each("name", OTHER_FUNCTIONS.split())
def test_another_function_gets_the_list_and_no_hint(name):
    for activation in (name, (name, 0.1)):
        with pytest.raises(ValueError, match="is unknown: Choose from 'relu'"):
            fuselt.linear(ONES, ONES, activation=activation)


@each("typed", SLIPS)
def test_a_slip_gets_its_hint(typed):
    with pytest.raises(ValueError, match=f"did you mean '{SLIPS[typed]}'"):
        fuselt.linear(ONES, ONES, activation=typed)


@each("name", ["int2", "uint8", "int16", "float8_e4m3", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_another_format_gets_the_list_and_no_hint(name):
    with pytest.raises(ValueError, match="is unknown: Choose from"):
        fuselt.quantize(ONES, name)


def test_a_mistyped_format_gets_its_hint():
    with pytest.raises(ValueError, match="did you mean 'float8_e5m2'"):
        fuselt.quantize(ONES, "flaot8-e5m2")
