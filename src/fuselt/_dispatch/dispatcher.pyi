from typing import Any

from fuselt._dtypes import Array
from fuselt._operations.base import Operation
from fuselt._options import Settings

MAX_PLANS: int

def forget_plans() -> None: ...
def plan_count() -> int: ...

class Dispatcher:
    def __init__(self, operation: Operation) -> None: ...
    @property
    def operation(self) -> Operation: ...
    def __call__(
        self,
        *operands: Any,
        alpha: float = ...,
        slope: float = ...,
        settings: Settings | None = ...,
    ) -> list[Array]: ...

def dispatcher_for(operation_type: type[Operation], *fields: object) -> Dispatcher: ...
