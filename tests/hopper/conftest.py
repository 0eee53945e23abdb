import pytest

import fuselt
from fuselt._backends.hopper import HopperConfig
from support import Backend, gpu

BLOCKS = 6


@pytest.fixture
def hopper():
    """The backend, forced for the whole test."""
    gpu.require_hopper("the hopper backend")
    backend = Backend("hopper")
    with backend.forced():
        yield backend


@pytest.fixture
def take(hopper, follow):
    """A function that sets the schedule, and returns a check that a call took it.

    A carve-out leaves a few blocks, so that small arrays take each block through many tiles.
    """

    def choose(tile, cluster, splits=1, presplits=False):
        follow({"hopper": HopperConfig(tile, cluster, splits, presplits)})
        marks = {
            f"takes {tile} tiles": True,
            "clusters": cluster > 1,
            "splits of K": splits > 1,
            "fuselt_presplit": presplits,
        }

        def as_chosen(plan):
            return all((mark in str(plan)) == is_due for mark, is_due in marks.items())

        return as_chosen

    with fuselt.options(sm_carveout=gpu.multiprocessors() - BLOCKS):
        yield choose
