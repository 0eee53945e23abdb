"""The hardware facts that planning uses. Nothing here is fitted; see calibration.py for that."""

from typing import NamedTuple

from fuselt._dtypes import COMPLEX128, COMPLEXES, FLOAT32, FLOAT64, HALVES, DType


class _Rates(NamedTuple):
    """The floating-point operations that one SM can do in a clock."""

    half: int  # on tensor cores, with float32 accumulators
    float32: int
    float64: int


# Each row holds from its compute capability up to the next one.
_RATES = {
    (0, 0): _Rates(128, 128, 4),
    (6, 0): _Rates(128, 128, 64),
    (6, 1): _Rates(256, 256, 8),
    (7, 0): _Rates(1024, 128, 64),
    (7, 2): _Rates(1024, 128, 4),
    (8, 0): _Rates(2048, 128, 128),
    (8, 6): _Rates(1024, 256, 4),
    (9, 0): _Rates(4096, 256, 256),
    (10, 0): _Rates(8192, 256, 128),
    (10, 1): _Rates(8192, 256, 4),
    (12, 0): _Rates(1024, 256, 4),
}


class Target(NamedTuple):
    """One GPU under one version of cuBLAS."""

    name: str
    capability: tuple[int, int]
    sm_count: int
    cublas_version: tuple[int, int, int]
    clock_mhz: float
    peak_bytes_per_us: float  # of DRAM
    l2_bytes: int
    shared_bytes: int  # the most shared memory that one block can have
    is_mps_share: bool = False  # MPS may limit this process to a part of the GPU
    overrides_tf32: bool = False  # NVIDIA_TF32_OVERRIDE makes cuBLAS round float32 to TF32

    @property
    def max_cluster_size(self) -> int:
        """The most blocks in a cluster that are sure to fit. An MPS share may be only two SMs."""
        if self.capability != (9, 0):
            return 1
        return 2 if self.is_mps_share else 8

    def memory_clocks(self, size: float) -> float:
        """Return the clocks that DRAM takes to move `size` bytes at its peak rate."""
        return size * self.clock_mhz / self.peak_bytes_per_us

    def products_per_clock(self, dtype: DType, *, as_tf32: bool = False) -> float:
        """Return the most multiply-adds of this type that one SM can do in a clock."""
        rates = _RATES[max(key for key in _RATES if key <= self.capability)]
        if dtype in HALVES or dtype.itemsize == 1 or (as_tf32 and self.capability >= (8, 0)):
            # GeForce cards run tensor cores at half rate with float32 accumulators.
            is_halved = "GeForce" in self.name and self.capability >= (7, 0) and dtype.kind != "i"
            # The rate is inversely proportional to the element size. For a 2-byte type, this
            # division turns flops into multiply-adds. A complex multiply-add is four real ones.
            size = 4 * FLOAT32.itemsize if dtype in COMPLEXES else dtype.itemsize
            return rates.half / size / (2 if is_halved else 1)
        flops = rates.float64 if dtype in (FLOAT64, COMPLEX128) else rates.float32
        return flops / (8 if dtype in COMPLEXES else 2)
