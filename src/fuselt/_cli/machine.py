"""Describing the current GPU without loading cuBLAS, so that this works if cuBLAS is missing."""

from typing import NamedTuple

from fuselt._libraries.installation import require_gpu


class Gpu(NamedTuple):
    """One GPU and its driver."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    driver_cuda: tuple[int, int]  # the newest CUDA that the driver supports

    def __str__(self) -> str:
        return (
            f"{self.name} (sm_{self.capability[0]}{self.capability[1]}, "
            f"{self.multiprocessors} multiprocessors, {self.memory_bytes / 2**30:.0f} GiB, "
            f"driver for CUDA {self.driver_cuda[0]}.{self.driver_cuda[1]})"
        )


def current_gpu() -> Gpu:
    """Return CuPy's current GPU, or raise `LibraryNotFoundError` with the remedy."""
    require_gpu()
    import cupy

    runtime = cupy.cuda.runtime
    properties = runtime.getDeviceProperties(runtime.getDevice())
    driver = runtime.driverGetVersion()
    return Gpu(
        properties["name"].decode(),
        (properties["major"], properties["minor"]),
        properties["multiProcessorCount"],
        properties["totalGlobalMem"],
        (driver // 1000, driver % 1000 // 10),
    )
