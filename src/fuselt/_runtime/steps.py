"""The base class for steps of a plan that call an external library, such as cuBLASLt."""

from abc import abstractmethod
from collections.abc import Mapping

from fuselt._plan.steps import Step
from fuselt._runtime.device import Device
from fuselt._runtime.launches import Launch


class ExternalStep(Step):
    """A step that calls an external library. The backend's subclass supplies the `Launch`."""

    @abstractmethod
    def make_launch(self, device: Device, slots: Mapping[str, int]) -> Launch:
        """Return the `Launch` that executes this step on `device`.

        The addresses, sizes and scalars that change each time the plan runs are passed in one array
        (see launches.pxd). `slots` maps the name of each to its index there.
        """
