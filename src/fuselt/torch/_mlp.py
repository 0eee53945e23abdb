"""`fuselt.torch.mlp`, which takes the route with the least host overhead: see _routing.py."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fuselt._api.formulas import ActivationArgument
from fuselt._api.networks import checked_layers
from fuselt._settings import current_settings
from fuselt.torch import (
    _autograd,
    _network,
    _network_operators,
    _options,
    _plain,
    _recipes,
    _routing,
    _second_order,
)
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
    call treats streams, options, TF32 and second derivatives as that function does.

    Parameters
    ----------
    x : Tensor, shape (..., K)
    weights : sequence of Tensors, each of shape (N, K)
        Each K is the width of the output before it.
    biases : sequence of Tensors or None, optional
    activation : str, tuple or formula, optional
        Follows every layer but the last. A formula's arrays are tensors.
    output_activation : str, tuple or formula, optional
        Follows the last layer.
    """
    activations = activation, output_activation
    if torch.compiler.is_compiling():
        return _compiled_mlp(x, weights, biases, activations)
    network, operands, why_plain, needs_graph = _inspected(x, weights, biases, activations)
    if why_plain in (_routing.TRACED, _routing.SUBCLASS):
        return _plain.network(activations, *operands, layer=_plain.traced_layer)
    if x.is_nested:
        return _plain.network(activations, *operands, layer=_one_layer)
    attributes = _second_order.count_call(operands[1]) if needs_graph else None
    if why_plain:
        _network.check(network, operands)
        return _plain.writable(_plain.network(network.bindings, *operands))
    operands = _routing.autocast(operands)
    if _routing.is_under_a_mode():
        return _network_operators.mlp(operands, activations, needs_graph)
    settings = _options.for_forward()
    if needs_graph:
        return _autograd.apply_network(settings, network, attributes, *operands)
    y: Tensor = _network.forward(settings, network, operands, saves=False)["out"]
    return y


def _inspected(
    x: Tensor, weights: Any, biases: Any, activations: tuple[Any, Any]
) -> tuple[_network.Network, tuple[Any, ...], str | None, bool]:
    """Return the network, its operands, and what `_routing.inspect` returns."""
    weights, biases = checked_layers(x, weights, biases)
    network, matrices = _network.network_of(len(weights), *activations), (x, *weights)
    why_plain, needs_graph = _routing.inspect(
        "mlp", network.names, matrices, biases, network.arrays
    )
    return network, matrices + biases, why_plain, needs_graph


def _compiled_mlp(x: Tensor, weights: Any, biases: Any, activations: tuple[Any, Any]) -> Tensor:
    """Run `mlp` without the Cython and the caches of `_inspected`, which cannot be traced."""
    weights = tuple(weights)
    biases = (None,) * len(weights) if biases is None else tuple(biases)
    if not weights or len(biases) != len(weights):
        checked_layers(x, weights, biases)  # for its error
    names = ["x"] + ["a weight"] * len(weights) + ["a bias"] * len(biases)
    arrays = _recipes.arrays_of(activations[0]) + _recipes.arrays_of(activations[1])
    why_plain, needs_graph = _routing.inspect("mlp", names, (x, *weights), biases, arrays)
    if why_plain:
        return _plain.network(activations, x, *weights, *biases, layer=_plain.traced_layer)
    operands = _routing.autocast((x, *weights, *biases))
    return _network_operators.mlp(operands, activations, needs_graph)


def _one_layer(activation: ActivationArgument, *operands: Any) -> Tensor:
    return linear(*operands, activation=activation)


def plan_mlp(
    x: Tensor,
    weights: Iterable[Tensor],
    biases: Iterable[Tensor | None] | None = None,
    *,
    activation: ActivationArgument = None,
    output_activation: ActivationArgument = None,
) -> Any:
    """Return the plan of the forward pass, or why it runs as plain PyTorch, for `explain`."""
    activations = activation, output_activation
    network, operands, why_plain, saves = _inspected(x, weights, biases, activations)
    if why_plain:
        if why_plain != _routing.SUBCLASS:
            _network.check(network, operands)
        return None if why_plain == _routing.NOT_ON_A_GPU else why_plain
    operands = _routing.autocast(operands)
    return _network.forward(current_settings(), network, operands, saves=saves, explains=True)


mlp._plan = plan_mlp  # type: ignore[attr-defined]
