from typing import Any

from fuselt._api.definitions import Definition
from fuselt._dtypes import Array
from fuselt._problem.activations import Activation

class Binding:
    activation: Activation
    arrays: tuple[Array, ...]
    formula: Any
    values: list[Any]
    def by_name(self) -> dict[str, Any]: ...

class Binder:
    _definition: Definition
    _names: tuple[str, ...]
    _defaults: tuple[Any, ...]
    def __init__(self, definition: Definition) -> None: ...

def bind(formula: Binder, values: tuple[Any, ...], by_name: dict[str, Any], /) -> Binding: ...
def binding_of(argument: object) -> Binding: ...
