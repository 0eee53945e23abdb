from collections.abc import Sequence

from fuselt._errors import CublasError
from fuselt._planning.plan import Plan
from fuselt._runtime.device import Device

class LaunchError(Exception):
    error: CublasError
    index: int

class Program:
    def __init__(self, plan: Plan, device: Device) -> None: ...
    @property
    def plan(self) -> Plan: ...
    def load(self) -> int: ...
    def run_on(self, addresses: Sequence[int], memory: int, stream: int) -> None: ...
