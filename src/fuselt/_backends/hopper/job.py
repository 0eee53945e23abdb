"""A problem as the plain numbers that its speed depends on, and the ways to schedule it."""

from typing import NamedTuple

from fuselt._backends.hopper.operands import addends, forms_of, tma_outputs
from fuselt._backends.hopper.tiles import SLAB, SWIZZLE_BYTES, TILES, Tile
from fuselt._plan.builder import Context
from fuselt._plan.target import Target
from fuselt._problem.activations import IDENTITY
from fuselt._problem.problem import Problem
from fuselt._problem.sizes import ceil_div, round_up, upper

_BAND_ROWS = 2048


class Schedule(NamedTuple):
    """A tile, and the blocks in a cluster: 1, or 2 that share their loads of `b`."""

    tile: Tile
    cluster: int

    def __str__(self) -> str:
        return f"{self.tile} tiles" + " in clusters of 2" * (self.cluster == 2)


class Job(NamedTuple):
    """Sizes are at their largest."""

    target: Target
    multiprocessors: int  # that it may use
    m: int
    n: int
    k_bytes: int
    batches: int
    branches: int
    result_bytes: int  # of an element
    b_is_k_major: bool
    stores_by_tma: bool
    has_costly_activation: bool
    saves: bool
    matrix_addends: int

    @classmethod
    def of(cls, context: Context, problem: Problem) -> "Job":
        """Describe a product of half types or TF32."""
        target, activation, (m, n, k) = context.target, problem.activation, problem.max_mnk
        return cls(
            target,
            max(1, target.multiprocessors - context.options.sm_carveout),
            m,
            n,
            k * problem.dtype.itemsize,
            upper(problem.batches),
            activation.branches,
            problem.out.dtype.itemsize,
            forms_of(problem)[1].is_k_major,
            bool(tma_outputs(problem)),
            not (activation is IDENTITY or activation.sign_suffices),
            problem.epilogue.saves,
            len(addends(problem)[1]),
        )

    @property
    def steps(self) -> int:
        """The stages that one tile takes."""
        return ceil_div(self.k_bytes, SWIZZLE_BYTES)

    def suits(self, tile: Tile) -> bool:
        """Say whether the kernel can be built with this tile."""
        if tile.n // self.branches % (32 if self.b_is_k_major else SLAB):
            return False
        if self.has_costly_activation and self.result_bytes == 4:
            return tile.sums_per_thread <= 112  # exact functions outgrow the instruction cache
        if self.saves and not self.stores_by_tma:
            return tile.sums_per_thread <= 96  # any more would spill registers, here and below
        return tile.sums_per_thread <= (160 if self.matrix_addends else 192)

    def patch_columns(self, tile: Tile) -> int:
        """Return a patch's width: 128 bytes, if the tile and the registers allow."""
        is_wide = self.result_bytes == 2 and tile.n // self.branches % 64 == 0
        return 64 if is_wide and self.stores_by_tma else 32  # plain stores take more registers

    def schedules(self) -> list[Schedule]:
        """Return all that can run."""
        clusters = (1, 2) if self.multiprocessors > 1 else (1,)
        return [Schedule(t, c) for t in TILES.values() if self.suits(t) for c in clusters]

    def tiles(self, schedule: Schedule) -> int:
        """Count them, with those below the last row that fill up a cluster."""
        down = round_up(ceil_div(self.m, schedule.tile.m), schedule.cluster)
        return down * ceil_div(self.n, schedule.tile.n) * self.batches

    def blocks(self, schedule: Schedule) -> int:
        """Return the size of the grid."""
        return min(
            self.tiles(schedule), self.multiprocessors // schedule.cluster * schedule.cluster
        )

    def band_height(self, schedule: Schedule) -> int:
        """Return how many tiles the blocks go down before they move right."""
        if self.n * self.k_bytes <= self.target.l2_bytes // 4:
            return (
                2  # `b` stays in L2 in any order, so each tile of `a` may as well be used at once
            )
        return _BAND_ROWS // schedule.tile.m
