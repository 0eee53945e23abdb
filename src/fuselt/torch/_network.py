"""A network's fused forward and backward passes on a GPU, without autograd.

A network's `operands` are one flat sequence: `x`, each layer's weight, and then each layer's bias
or None. The flags that say which gradients are needed, and the gradients, have the same order.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fuselt._api.bindings import binding_of
from fuselt._api.formulas import ActivationArgument
from fuselt._api.network_training import values_of
from fuselt._dispatch.dispatcher import Dispatcher, dispatcher_for
from fuselt._operations.network import Mlp, numbered
from fuselt._operations.network_training import MlpBackward, MlpForward
from fuselt._settings import Settings
from fuselt.torch import _checks, _cuda, _layer, _options

_FLOATING = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_dtype_of = attrgetter("dtype")


@cache
def operand_names(depth: int) -> tuple[str, ...]:
    """Return the names of a network's operands."""
    return ("x", *numbered("weights", depth), *numbered("biases", depth))


class Network:
    """An MLP call without its operands: the depth, the activations and their parameter values."""

    __slots__ = ("arrays", "bindings", "depth", "fields", "inference", "names", "parameters")

    def __init__(
        self, depth: int, activation: ActivationArgument, output_activation: ActivationArgument
    ) -> None:
        hidden, last = binding_of(activation), binding_of(output_activation)
        self.depth, self.names = depth, operand_names(depth)
        self.bindings, self.arrays = (hidden, last), hidden.arrays + last.arrays
        # The first constructor arguments of `Mlp`, `MlpForward` and `MlpBackward`.
        self.fields = depth, hidden.activation, last.activation
        self.parameters = values_of(None, (), hidden, last)
        self.inference = dispatcher_for(Mlp, *self.fields, None)

    def forward_dispatcher(self, *, saves: bool) -> Dispatcher:
        """Return the forward pass's dispatcher. With `saves`, it also saves what backward needs."""
        return dispatcher_for(MlpForward, *self.fields) if saves else self.inference

    def values_of(self, operands: Sequence[Tensor | None]) -> dict[str, Any]:
        """Return the activations' parameters and `operands` by name. The biases may be omitted."""
        values = self.parameters.copy()
        values.update(zip(self.names, operands))  # noqa: B905 (any keyword makes zip slower)
        return values


_named_network = lru_cache(maxsize=256)(Network)


def network_of(depth: int, activation: Any, output_activation: Any) -> Network:
    """Return the `Network`. It is cached only if each activation is a string or None.

    Any other activation may hold a tensor, which the cache would keep alive.
    """
    if (activation is None or type(activation) is str) and (
        output_activation is None or type(output_activation) is str
    ):
        return _named_network(depth, activation, output_activation)
    return Network(depth, activation, output_activation)


def _checked_dtypes(matrices: Sequence[Tensor]) -> set[torch.dtype]:
    """Return the dtypes of `x` and the weights, or raise an error if one is not floating."""
    dtypes = set(map(_dtype_of, matrices))
    if not dtypes <= _FLOATING:
        for weight in matrices[1:]:
            _checks.require_floating(matrices[0], weight)
    return dtypes


def check(network: Network, operands: Sequence[Any]) -> None:
    """Raise the errors of `forward`, for a call that runs as plain PyTorch."""

    def check_all() -> None:
        _checked_dtypes(operands[: network.depth + 1])
        _checks.check_operation(network.inference.operation, network.values_of(operands))

    _checks.check_once(network.fields, (*operands, *network.arrays), check_all)


def forward(
    settings: Settings,
    network: Network,
    operands: Sequence[Any],
    *,
    saves: bool,
    explains: bool = False,
) -> Any:
    """Return the result as "out" and, if `saves` is true, what `backward` needs as "saved".

    If `explains` is true, return the plan instead of running it.
    """
    settings = _options.with_tf32_switch(settings, _checked_dtypes(operands[: network.depth + 1]))
    dispatcher, values = network.forward_dispatcher(saves=saves), network.values_of(operands)
    return _layer.run_checked(dispatcher, settings, values, explains)


def backward(
    settings: Settings,
    network: Network,
    needs: Sequence[bool],
    dy: Tensor,
    saved: Tensor,
    *operands: Any,
) -> _layer.Gradients:
    """Return the gradient of each operand, with None where `needs` is false."""
    first_bias = network.depth + 1
    matrices, biases = operands[:first_bias], operands[first_bias:]
    forms = tuple(map(_cuda.bias_form, biases, needs[first_bias:]))
    wanted = needs[0], tuple(needs[1:first_bias]), forms
    dispatcher = dispatcher_for(MlpBackward, *network.fields, *wanted)
    settings = _options.with_tf32_switch(settings, _checked_dtypes(matrices))
    # `saved` holds whole matrices one after another, so it must be dense even if a saved-tensor
    # hook has stored it some other way.
    values = network.values_of(matrices) | {"dy": dy.resolve_neg(), "saved": saved.contiguous()}
    return tuple(_cuda.run(dispatcher, settings, values).values())
