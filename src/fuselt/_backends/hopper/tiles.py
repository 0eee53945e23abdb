"""The tiles, and how each shares out a block's shared memory. See layout.cuh."""

from typing import NamedTuple

SLAB = 64
SWIZZLE_BYTES = 128
PATCH_ROWS = 16
_CONSUMER_WARPS = 8
_SHARED_BYTES = 227 << 10  # the most that a block can have
_BARRIER_BYTES = 256
_MOST_STAGES = 12


class HopperConfig(NamedTuple):
    """What is None is left to the cost model."""

    tile: str | None = None
    cluster: int | None = None
    band: int | None = None
    exp: int = 0
    stages: int = 0
    patch: int = 0


class Tile(NamedTuple):
    """The part of the product that a block sums at a time."""

    m: int
    n: int
    is_pingpong: bool

    def __str__(self) -> str:
        return f"{'pingpong' if self.is_pingpong else 'cooperative'} {self.m}x{self.n}"


class SharedMemory(NamedTuple):
    """A ring of stages, each consumer warp's buffers for patches, and the barriers."""

    stages: int
    patch_buffers: int
    total_bytes: int

    @classmethod
    def of(cls, tile: Tile, patch_row_bytes: int, config) -> "SharedMemory":
        """Take as many stages as fit beside one buffer, then a second buffer if that fits."""
        stage = (tile.m + tile.n) * SWIZZLE_BYTES
        buffer = _CONSUMER_WARPS * PATCH_ROWS * patch_row_bytes
        room = ((113 << 10) if config.exp & 32 else _SHARED_BYTES) - _BARRIER_BYTES
        stages = config.stages or min((room - buffer) // stage, _MOST_STAGES)
        buffers = min((room - stages * stage) // buffer, 2)
        return cls(stages, buffers, stages * stage + buffers * buffer + _BARRIER_BYTES)
