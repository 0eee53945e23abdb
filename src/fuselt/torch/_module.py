"""`fuselt.torch.Linear`, the `torch.nn.Module` form of the fused layer."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn import Parameter
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import fuse_linear_bn_eval

from fuselt._api.bindings import binding_of
from fuselt._api.formulas import ActivationArgument
from fuselt._operations.checks import result_width
from fuselt.torch._functional import linear, plan_linear

# PyTorch numbers hooks from 0 in each process, so an ID that it assigned could clash with another
# hook's after unpickling.
_HOOK_ID = -1
_PARALLEL_STYLES = "torch.distributed.tensor.parallel.style"


def _require_call(_module: Any, _inputs: Any) -> None:
    """Do nothing, as a forward pre-hook. Pickles may name this function, so it must stay here.

    The fast path of `nn.TransformerEncoderLayer` reads its linear layers' weights without calling
    the layers, which would skip the activation. A hook on any submodule disables that fast path.
    """


class Linear(torch.nn.Module):
    """A layer with the state of a `torch.nn.Linear`, and an activation fused into its matmul.

    It is not a subclass of `torch.nn.Linear`, because tools that find that class assume that the
    layer has no activation. `out_features` is the number of rows of the weight, so with a gated
    activation the result has half that many columns. A tensor that is bound to the parameter `p` of
    an activation formula appears in the state dict as `activation_p`.
    """

    __constants__ = ("in_features", "out_features")

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: ActivationArgument = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = Parameter(torch.empty(out_features, in_features, device=device, dtype=dtype))
        values = Parameter(self.weight.new_empty(out_features)) if bias else None
        self.register_parameter("bias", values)
        self.reset_parameters()
        self._set_activation(activation)
        self._forward_pre_hooks[_HOOK_ID] = _require_call

    def reset_parameters(self) -> None:
        """Initialise the weight and the bias as `torch.nn.Linear` does."""
        torch.nn.Linear.reset_parameters(cast(torch.nn.Linear, self))

    @classmethod
    def from_module(cls, linear: torch.nn.Linear, *, activation: ActivationArgument = None) -> Self:
        """Return a layer that shares the parameters of `linear`."""
        if not isinstance(linear, torch.nn.Linear | Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; pass a torch.nn.Linear")
        parameters = dict(linear.named_parameters(recurse=False))
        if "weight" not in parameters or torch.nn.parameter.is_lazy(linear.weight):
            raise ValueError(
                "linear's weight is computed, or not yet made, so it cannot be shared; call "
                "fuselt.torch.linear(x, linear.weight, linear.bias) instead"
            )
        is_plain = getattr(linear.forward, "__func__", None) is torch.nn.Linear.forward
        has_hooks = linear._forward_hooks or linear._forward_pre_hooks
        if not is_plain or has_hooks or linear._backward_hooks or linear._backward_pre_hooks:
            raise ValueError(
                "linear has its own forward, or forward or backward hooks, which the new layer "
                "would lose; pass a plain torch.nn.Linear, and add any hooks to the result"
            )
        if activation is not None and isinstance(linear, NonDynamicallyQuantizableLinear):
            raise ValueError(
                "linear is the out_proj of an nn.MultiheadAttention, which reads its weight and "
                "would skip the activation; apply the activation to the attention's result"
            )
        sizes = linear.in_features, linear.out_features
        layer = cls(*sizes, linear.bias is not None, "meta", activation=activation)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    @property
    def activation(self) -> ActivationArgument:
        """The activation. A formula is bound to the tensors that the module holds now."""
        if not self._tensor_names:
            return cast(ActivationArgument, self._activation)
        tensors = {parameter: getattr(self, name) for parameter, name in self._tensor_names.items()}
        return cast(ActivationArgument, self._activation(**self._other_values, **tensors))

    def _set_activation(self, activation: Any) -> None:
        """Set the activation, and register a formula's tensors as parameters or buffers.

        The module keeps no other reference to those tensors, because `to` may replace them.
        """
        binding = binding_of(activation)
        result_width(self.out_features, binding.activation, "out_features")
        for name in getattr(self, "_tensor_names", {}).values():
            delattr(self, name)
        self._activation: Any = activation
        self._tensor_names: dict[str, str] = {}  # the attribute for each parameter of the formula
        self._other_values: dict[str, Any] = {}
        # The formula's tensors that have no values yet, because `to_empty` moved them from meta.
        self._uninitialized: set[str] = set()
        if not any(isinstance(array, Tensor) for array in binding.arrays):
            return
        self._activation = binding.formula
        for parameter, value in zip(binding.formula._names, binding.values, strict=True):
            if not isinstance(value, Tensor):
                self._other_values[parameter] = value
                continue
            name = self._tensor_names[parameter] = f"activation_{parameter}"
            if isinstance(value, Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            self._set_activation(value)
            return
        # `fuse_linear_bn_eval` accepts any module with a weight, so the only way to detect it is to
        # see it assigning an attribute.
        is_folding = sys._getframe(1).f_code is fuse_linear_bn_eval.__code__
        if is_folding and self._activation is not None:
            raise TypeError(
                "fuse_linear_bn_eval would move the norm inside this layer's activation; keep the "
                "norm as a separate module"
            )
        super().__setattr__(name, value)

    @property
    def __class__(self) -> type:
        """This class, but `torch.nn.Linear` to `ColwiseParallel` and `RowwiseParallel`.

        They take no other class. They shard the parameters and still call the layer, so its
        activation is kept.
        """
        is_sharding = sys._getframe(1).f_globals.get("__name__") == _PARALLEL_STYLES
        return torch.nn.Linear if is_sharding else type(self)

    @__class__.setter
    def __class__(self, cls: type) -> None:  # parametrizations and FSDP assign a subclass
        vars(object)["__class__"].__set__(self, cls)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        # Leave out our hook, so that torch.load(weights_only=True) needs only this class as a safe
        # global. If the user has added hooks, keep the dictionary: their handles refer to it.
        if [*self._forward_pre_hooks] == [_HOOK_ID]:
            state["_forward_pre_hooks"] = OrderedDict()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "activation" in state:  # 0.2.0 stored it as a plain attribute
            self._set_activation(vars(self).pop("activation"))
        self._forward_pre_hooks[_HOOK_ID] = _require_call

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the tensors, keeping the values of a formula's tensors even under `to_empty`.

        Those values would otherwise be lost: `reset_parameters` does not set them, and a state dict
        need not contain them.
        """
        before = {name: getattr(self, name).data for name in self._tensor_names.values()}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            new = getattr(self, name).data
            if old.is_meta:
                self._uninitialized.add(name)
            elif new.data_ptr() != old.data_ptr():
                new.copy_(old)
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        """Load the state dict, which may omit a formula's tensor that already has values."""
        for name in self._tensor_names.values():
            tensor = getattr(self, name)
            if 0 in tensor.stride() and not isinstance(tensor, Parameter):
                setattr(self, name, tensor.clone())  # an expanded tensor cannot be copied into
        arguments = state_dict, prefix, local_metadata, strict, missing_keys, *rest
        super()._load_from_state_dict(*arguments)
        for name in self._tensor_names.values():
            if prefix + name not in missing_keys:
                self._uninitialized.discard(name)
            elif name not in self._uninitialized and not getattr(self, name).is_meta:
                missing_keys.remove(prefix + name)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Tensor:  # noqa: A002
        """Compute ``activation(input @ weight.T + bias) + residual``."""
        # Bypassing Module.__getattr__ saves as much of the host's time as the pre-hook costs. FX
        # finds the parameters through that method.
        parameters = {} if is_fx_symbolic_tracing() else self._parameters
        weight: Any = parameters["weight"] if "weight" in parameters else self.weight  # noqa: SIM401
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        activation = self.activation if self._tensor_names else self._activation
        return linear(input, weight, bias, activation=activation, residual=residual)

    def _plan(self, input: Tensor, residual: Tensor | None) -> Any:  # noqa: A002
        operands = input, self.weight, self.bias
        return plan_linear(*operands, activation=self.activation, residual=residual)

    def extra_repr(self) -> str:
        """Return what `repr` shows between its parentheses."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, activation={self.activation!r}"
