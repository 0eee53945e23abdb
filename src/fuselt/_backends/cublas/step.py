"""A cuBLAS call as a step of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuselt import lt
from fuselt._backends.cublas.exact_sizes import ExactAlgorithms
from fuselt._backends.cublas.gemm import Gemm, GemmAxis, uses_split_k
from fuselt._backends.cublas.runtime.launches import GemmLaunch, MatmulLaunch
from fuselt._problem.variables import NULL, Address, Scalar
from fuselt._runtime.device import Device
from fuselt._runtime.driver import RelaxedCapture
from fuselt._runtime.launches import Launch
from fuselt._runtime.steps import ExternalStep


class Addresses(NamedTuple):
    """The device addresses of a `Gemm`'s operands."""

    a: Address
    b: Address
    c: Address
    d: Address
    bias: Address = NULL
    a_scale: Address = NULL
    b_scale: Address = NULL


@dataclass(frozen=True, kw_only=True)
class LibraryStep(ExternalStep):
    """One call of `cublasLtMatmul` or, if `algorithm` is None, of `cublasGemmEx`."""

    gemm: Gemm
    addresses: Addresses
    alpha: Scalar
    beta: Scalar
    algorithm: lt.Algorithm | None
    row_axis: GemmAxis  # the cuBLAS axis whose size is the call's row count
    exact_algorithms: ExactAlgorithms | None = field(default=None, compare=False)

    def exact_algorithm(self, sizes: Mapping[str, int]) -> lt.Algorithm | None:
        """Return the algorithm that a call with these dynamic sizes runs in place of the plan's."""
        if self.exact_algorithms is None:
            return None
        with RelaxedCapture():  # a trial allocates memory, and waits for a stream of its own
            return self.exact_algorithms.at(sizes)

    def as_run(self, sizes: Mapping[str, int]) -> "LibraryStep":
        return replace(self, algorithm=self.exact_algorithm(sizes) or self.algorithm)

    @property
    def workspace_bytes(self) -> int:
        limit = self.gemm.workspace_limit
        return limit if self.algorithm is None else min(self.algorithm.workspace_bytes, limit)

    @property
    def alignment(self) -> int:
        """The common alignment in bytes, up to 16, of all the call's matrices."""
        return min(each.alignment for each in (self.gemm.a, self.gemm.b, self.gemm.c, self.gemm.d))

    def describe(self, sizes: Mapping[str, int] | None = None) -> str:
        gemm = self.gemm if sizes is None else self.gemm.at(sizes)
        if self.algorithm is None:
            return f"cuBLAS gemm: {gemm}"
        split = f", split-K {self.algorithm.split_k}" if uses_split_k(self.algorithm) else ""
        return f"cublasLtMatmul: {gemm}, algorithm {self.algorithm.id}{split}"

    def make_launch(self, device: Device, slots: Mapping[str, int]) -> Launch:
        return (GemmLaunch if self.algorithm is None else MatmulLaunch)(self, device, slots)
