"""`fuselt.torch.mlp`, which takes the route with the least host overhead: see _routing.py."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fuselt._api.formulas import ActivationArgument
from fuselt._api.networks import checked_layers
from fuselt._settings import current_settings
from fuselt.torch import _autograd, _network, _network_operators, _options, _recipes, _routing
from fuselt.torch._functional import linear


def mlp(
    x: Tensor,
    weights: Iterable[Tensor],
    biases: Iterable[Tensor | None] | None = None,
    *,
    activation: ActivationArgument = None,
    output_activation: ActivationArgument = None,
) -> Tensor:
    """Run `x` through several layers, in one launch if they are narrow.

    The result is that of one `fuselt.torch.linear` call for each layer, within rounding, and the
    call treats streams, options and TF32 as that function does. Only first derivatives are
    supported.

    Parameters
    ----------
    x : Tensor, shape (..., K)
    weights : sequence of Tensors, each of shape (N, K)
        Each K is the width of the output before it.
    biases : sequence of Tensors or None, optional
    activation : str, tuple or formula, optional
        Follows every layer but the last. A formula's arrays are tensors, and get no gradient.
    output_activation : str, tuple or formula, optional
        Follows the last layer.
    """
    if torch.compiler.is_compiling():
        return _traced_mlp(x, weights, biases, (activation, output_activation))
    network, operands, is_plain, needs_graph = _prepared(
        x, weights, biases, activation, output_activation
    )
    if _routing.needs_operator(is_plain) or x.is_nested:
        return _by_operators(operands, network.activations, needs_graph)
    if not _is_fused(x):
        _network.check(network, operands)
        return _by_layers(operands, network.activations)
    settings = _options.for_forward()
    if needs_graph:
        return _autograd.apply_network(settings, network, *operands)[0]
    y: Tensor = _network.forward(settings, network, operands, saves=False)["out"]
    return y


def _is_fused(x: Tensor) -> bool:
    """Return True if the whole network is one call, and False if each layer is a call."""
    return x.is_cuda


def _prepared(
    x: Tensor, weights: Any, biases: Any, activation: Any, output_activation: Any
) -> tuple[_network.Network, tuple[Any, ...], bool, bool]:
    """Return the network, its operands after autocast, and the flags of `_routing.inspect`."""
    weights, biases = checked_layers(x, weights, biases)
    network = _network.network_of(len(weights), activation, output_activation)
    matrices = (x, *weights)
    is_plain, needs_graph = _routing.inspect("mlp", network.names, matrices, biases, network.arrays)
    return network, _routing.autocast(matrices + biases), is_plain, needs_graph


def _traced_mlp(x: Tensor, weights: Any, biases: Any, activations: tuple[Any, Any]) -> Tensor:
    """Run `mlp` without the Cython and the caches of `_prepared`, which cannot be traced."""
    weights = tuple(weights)
    biases = (None,) * len(weights) if biases is None else tuple(biases)
    if not weights or len(biases) != len(weights):
        checked_layers(x, weights, biases)  # for its error
    names = ["x"] + ["a weight"] * len(weights) + ["a bias"] * len(biases)
    arrays = _recipes.arrays_of(activations[0]) + _recipes.arrays_of(activations[1])
    _, needs_graph = _routing.inspect("mlp", names, (x, *weights), biases, arrays)
    return _by_operators(_routing.autocast((x, *weights, *biases)), activations, needs_graph)


def _by_operators(
    operands: tuple[Any, ...], activations: tuple[Any, Any], needs_graph: bool
) -> Tensor:
    if operands[0].is_nested or not _is_fused(operands[0]):
        return _by_layers(operands, activations)
    return _network_operators.mlp(operands, activations, _routing.operator_saves(needs_graph))


def _by_layers(operands: tuple[Any, ...], activations: tuple[Any, Any]) -> Tensor:
    y: Tensor = operands[0]
    depth = len(operands) // 2
    for layer in range(1, depth + 1):
        activation = activations[1] if layer == depth else activations[0]
        y = linear(y, operands[layer], operands[depth + layer], activation=activation)
    return y


def plan_mlp(
    x: Tensor,
    weights: Iterable[Tensor],
    biases: Iterable[Tensor | None] | None = None,
    *,
    activation: ActivationArgument = None,
    output_activation: ActivationArgument = None,
) -> Any:
    """Return the plan of the forward pass, for `explain`."""
    network, operands, _, saves = _prepared(x, weights, biases, activation, output_activation)
    if _is_fused(x):
        return _network.forward(current_settings(), network, operands, saves=saves, explains=True)
    _network.check(network, operands)
    return None


mlp._plan = plan_mlp  # type: ignore[attr-defined]
