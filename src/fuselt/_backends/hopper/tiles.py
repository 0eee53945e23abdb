"""The tiles, and how each shares out a block's shared memory. layout.cuh mirrors this."""

from typing import NamedTuple

from fuselt._jit.wgmma import SWIZZLE_BYTES

PATCH_ROWS = 16  # a patch is the part of a tile that one warp stores at a time
GROUP_ROWS = 8  # the parts of a float32 `b` are stored in groups of rows; see float32_parts.cuh
_CONSUMER_WARPS = 8
_SHARED_BYTES = 227 << 10  # the most that a block can have
_MOST_STAGES = 16
_BARRIER_BYTES = 16 * _MOST_STAGES
_PART_STAGES = 3


class Tile(NamedTuple):
    """The part of the result that a block computes at a time."""

    m: int
    n: int
    is_pingpong: bool  # else the two consumer warpgroups cooperate on each tile

    @property
    def accumulators(self) -> int:
        """The accumulator registers of each consumer thread."""
        return self.m * self.n // (128 if self.is_pingpong else 256)

    @property
    def warp_rows(self) -> int:
        """The rows of each consumer warp."""
        return self.m // (4 if self.is_pingpong else 8)

    @property
    def swept_m(self) -> int:
        """The rows of a span that is several tiles wide; see scheduler.cuh."""
        return self.warp_rows * _CONSUMER_WARPS

    def __str__(self) -> str:
        return f"{'pingpong' if self.is_pingpong else 'cooperative'} {self.m}x{self.n}"


_PINGPONG = {64: (32, 64, 96, 128, 192, 256), 128: (64, 128, 160, 192)}
_COOPERATIVE = {128: (32, 64, 96, 128, 160, 192, 224, 256)}
TILES = {
    str(tile): tile
    for is_pingpong, sizes in ((True, _PINGPONG), (False, _COOPERATIVE))
    for tile in (Tile(m, n, is_pingpong) for m, widths in sizes.items() for n in widths)
}

# Split float32 needs two sets of accumulators, which limits the width. The tiles are cooperative,
# so that each stage of `b` is split into parts once for 128 rows.
FLOAT32_TILES = [TILES[f"cooperative 128x{n}"] for n in (32, 64, 96, 128)]
# With no splitter warpgroup, the consumers have the registers for wider tiles.
PRESPLIT_TILES = [TILES[f"cooperative 128x{n}"] for n in (64, 96, 128, 160, 192)]
# In other types, ping-pong tiles of these sizes are always faster.
FLOAT32_ONLY_TILES = {TILES[f"cooperative 128x{n}"] for n in (32, 64, 128)}

# Products whose sizes change from call to call, such as batches of matrices, prefer these tiles.
COMMON_TILES = [TILES[f"pingpong {size}"] for size in ("64x64", "64x128", "128x128")]
COMMON_TILES += [TILES[f"cooperative {size}"] for size in ("128x64", "128x128")]


def group_bytes(parts: int) -> int:
    """Return the size of the bfloat16 parts of one group of rows, in one pipeline stage."""
    return GROUP_ROWS * parts * SWIZZLE_BYTES // 2


class SharedMemory(NamedTuple):
    """A ring of stages, each consumer warp's staging buffers for TMA stores, and the barriers."""

    b_bytes: int  # of each stage
    stages: int
    part_stages: int  # in a second ring, for the bfloat16 parts of a float32 `b`
    patch_buffers: int
    total_bytes: int

    @classmethod
    def of(cls, tile: Tile, patch_row_bytes: int, parts: int, *, presplits: bool) -> "SharedMemory":
        """Take as many stages as fit beside one buffer, then a second buffer if that fits."""
        b_parts = tile.n // GROUP_ROWS * group_bytes(parts)
        b_bytes = b_parts if presplits else tile.n * SWIZZLE_BYTES
        stage = tile.m * SWIZZLE_BYTES + b_bytes
        buffer = _CONSUMER_WARPS * PATCH_ROWS * patch_row_bytes
        fixed = _BARRIER_BYTES + (parts > 1 and not presplits) * _PART_STAGES * b_parts
        room = _SHARED_BYTES - fixed
        stages = min((room - buffer) // stage, _MOST_STAGES)
        buffers = min((room - stages * stage) // buffer, 2)
        return cls(
            b_bytes, stages, _PART_STAGES, buffers, fixed + stages * stage + buffers * buffer
        )
