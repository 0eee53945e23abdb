"""`activation`, and the formulas that it makes."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, overload

from fuselt._api.bindings import Binder, Binding, bind
from fuselt._api.definitions import Definition


class Formula(Binder):
    """An activation of the user's own. Call it to bind its parameters."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.__name__, self.__doc__ = definition.name, definition.doc
        self._text = definition.as_text()

    def __call__(self, /, *values: Any, **by_name: Any) -> Binding:
        return bind(self, values, by_name)  # in Python, so that torch.compile can trace it

    def __reduce__(self) -> tuple[Any, ...]:
        return restored_formula, (self._definition.as_record(),)

    def __repr__(self) -> str:
        return f"<formula {self._definition.name}({', '.join(self._names)})>"


ActivationArgument: TypeAlias = str | tuple[str, float] | Formula | Binding | None


def restored_formula(record: Mapping[str, Any]) -> Formula:
    """Undo pickling. Pickles name this function, so it must stay where it is."""
    return Formula(Definition.from_record(record))


@overload
def activation(function: Callable[..., Any], *, gated: bool = False) -> Formula: ...
@overload
def activation(*, gated: bool = False) -> Callable[[Callable[..., Any]], Formula]: ...
def activation(function: Callable[..., Any] | None = None, *, gated: bool = False) -> Any:
    """Make an activation of a function that is written with NumPy's or CuPy's ufuncs.

    The function is traced once, here, and then runs inside the product's kernel. The result works
    wherever an activation's name does. If it has parameters, call it with their values first.

    Parameters
    ----------
    function : callable
        It takes the sum, and then up to 16 parameters: real numbers, or real arrays that broadcast
        to the result. It may do up to 256 elementwise operations.
    gated : bool
        It takes two sums, from the first half of the columns and from the second.

    Examples
    --------
    >>> @fuselt.activation
    ... def sine(z, frequency=30.0):
    ...     return np.sin(frequency * z)
    >>> y = fuselt.linear(x, weight, bias, activation=sine(frequency=10.0))
    """
    if not isinstance(gated, bool):
        raise TypeError(f"gated={gated!r} is not a bool; pass True or False")
    if function is None:
        return partial(activation, gated=gated)
    return Formula(Definition.trace(function, gated=gated))


activation.__module__ = "fuselt"
