"""An activation as the arguments of an operator or a traced call, which take no Python object.

The activation is passed as a string, the *recipe*. For a built-in activation the recipe is its
name. For a formula it is one letter per parameter ("n" for a number, "a" for an array), a colon,
and the serialised formula. The parameters' values are passed in two lists, `numbers` and `arrays`.
"""

from functools import lru_cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fuselt._api.bindings import Binding, bind, binding_of
from fuselt._api.definitions import Definition, PendingBinding
from fuselt._api.formulas import ActivationArgument, Formula


@torch.compiler.substitute_in_graph(bind, skip_signature_check=True)
def _traceable_bind(formula: Any, values: tuple[Any, ...], by_name: dict[str, Any]) -> Any:
    names, defaults = formula._names[len(values) :], formula._defaults[len(values) :]
    if len(values) > len(formula._names) or any(name not in names for name in by_name):
        raise TypeError("a formula takes one value for each of its parameters")
    rest = [by_name.get(name, default) for name, default in zip(names, defaults, strict=True)]
    return PendingBinding(formula, [*values, *rest])


def _formula_and_values(activation: ActivationArgument) -> tuple[Any, list[Any]]:
    if isinstance(activation, Formula):
        return activation, [*activation._defaults]
    if isinstance(activation, (Binding, PendingBinding)):
        return activation.formula, activation.values
    return None, []


def _is_number(value: Any) -> bool:
    return isinstance(value, (Real, torch.SymFloat, torch.SymInt))


def arrays_of(activation: ActivationArgument) -> list[Any]:
    """Return a formula's arrays, in a way that torch.compile can trace."""
    return [each for each in _formula_and_values(activation)[1] if not _is_number(each)]


def encoded(activation: Any) -> tuple[str, list[float], list[Tensor]]:
    """Return an activation's recipe, numbers and arrays."""
    formula, values = _formula_and_values(activation)
    if formula is not None:
        kinds = "".join(["n" if _is_number(value) else "a" for value in values])
        numbers = [float(value) for value in values if _is_number(value)]
        return f"{kinds}:{formula._text}", numbers, arrays_of(activation)
    if isinstance(activation, (tuple, list)):
        name, slope = activation
        if not _is_number(slope):
            binding_of(activation)  # for its error
        return name, [float(slope)], []
    return activation or "", [], []


@lru_cache(maxsize=256)
def _formula(text: str) -> Formula:
    return Formula(Definition.from_text(text))


def decoded(recipe: str, numbers: list[float], arrays: list[Tensor]) -> Binding:
    """Undo `encoded`."""
    kinds, colon, text = recipe.partition(":")
    numbers = [*map(float, numbers)]  # which makes torch.compile specialise a symbolic number
    if not colon:
        return binding_of((recipe, *numbers) if numbers else recipe or None)
    values: dict[str, Any] = {"n": iter(numbers), "a": iter(arrays)}
    return _formula(text)(*(next(values[kind]) for kind in kinds))
