"""The state that fuselt keeps for each GPU: its properties, loaded kernels and cuBLAS handles."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fuselt import lt
from fuselt._plan.target import Target
from fuselt._runtime.functions import Functions

# The bandwidth to assume for an integrated GPU, which uses the host's memory and may report no
# memory clock.
_SHARED_MEMORY_BYTES_PER_US = 2.7e5
_PDL_DRIVER = 12030  # the first driver version that can capture a programmatic dependent launch
# The device attribute that reports MPS, and the first driver version that has it.
_MPS_ENABLED, _MPS_ATTRIBUTE_DRIVER = 133, 12030
_MPS_PIPES = "/tmp/nvidia-mps"  # where an MPS client looks for the daemon by default

_State = TypeVar("_State")

# Without this lock, threads that start together could each create a handle. The spare handles would
# then be destroyed while other threads are making cuBLAS calls.
_setting_up = threading.RLock()


def _may_be_mps_share(ordinal: int) -> bool:
    """Return True if MPS may limit this process to some of the SMs.

    A limit that is set in the MPS daemon is invisible here, so every MPS client counts as limited.
    """
    import cupy

    runtime = cupy.cuda.runtime
    if os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "") not in ("", "100"):
        return True
    if runtime.driverGetVersion() < _MPS_ATTRIBUTE_DRIVER:
        return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", _MPS_PIPES), "control").exists()
    return bool(runtime.deviceGetAttribute(_MPS_ENABLED, ordinal))


def current_target() -> Target:
    """Describe the current GPU and the cuBLAS that is loaded."""
    import cupy

    gpu = cupy.cuda.Device()
    properties, attributes = cupy.cuda.runtime.getDeviceProperties(gpu.id), gpu.attributes
    # The clock is in kHz and the bus width in bits, and memory makes two transfers per clock.
    bandwidth = attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 4000
    return Target(
        properties["name"].decode(),
        (properties["major"], properties["minor"]),
        properties["multiProcessorCount"],
        lt.version(),
        clock_mhz=attributes["ClockRate"] / 1000,
        peak_bytes_per_us=bandwidth or _SHARED_MEMORY_BYTES_PER_US,
        l2_bytes=attributes["L2CacheSize"],
        shared_bytes=attributes["MaxSharedMemoryPerBlockOptin"],
        is_mps_share=_may_be_mps_share(gpu.id),
        overrides_tf32=os.environ.get("NVIDIA_TF32_OVERRIDE", "") not in ("", "0"),
    )


class Device:
    """One GPU, which must be the current device whenever this object is created or used.

    This class implements the planner's `Gpu` protocol.
    """

    def __init__(self) -> None:
        import cupy

        self.target = current_target()
        self.has_pdl: bool = (  # see launch.cuh
            self.target.capability >= (9, 0) and cupy.cuda.runtime.driverGetVersion() >= _PDL_DRIVER
        )
        self.functions = Functions(self.target.capability)
        self._states: dict[object, Any] = {}

    def state(self, kind: Callable[[Target], _State]) -> _State:
        """Return this GPU's one instance of a backend's state, making it at first use."""
        if kind not in self._states:
            with _setting_up:
                if kind not in self._states:
                    self._states[kind] = kind(self.target)
        state: _State = self._states[kind]
        return state


_devices: dict[int, Device] = {}


def device_for(ordinal: int) -> Device:
    """Return the `Device` for `ordinal`, which must be the current device."""
    if ordinal not in _devices:
        with _setting_up:
            if ordinal not in _devices:
                _devices[ordinal] = Device()
    return _devices[ordinal]
