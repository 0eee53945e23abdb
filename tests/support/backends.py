"""The backends as test parameters, each able to hold arrays where it computes."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

import fuselt
from fuselt._backends import direct, forcible_names
from fuselt._backends.direct import Direct, DirectConfig
from fuselt._backends.direct.sweep import SWEEP_TILES, Sweep
from fuselt._backends.hopper import Hopper
from fuselt._backends.skinny import Skinny
from fuselt._dispatch.cache import forget_plans
from support.arrays import FILLER, Arena, blank, device_bytes
from support.gpu import cupy, require_capability
from support.planning import preferring, without
from support.routes import launching

DEVICES = ("auto", *forcible_names())
BACKENDS = ("host", *DEVICES)


def backend_parameters(*names):
    """Return backends' names as parameters, marked `gpu` where they need one."""
    return [pytest.param(name, marks=() if name == "host" else pytest.mark.gpu) for name in names]


def on(*names):
    """Run a test with the `backend` fixture on these backends or kernels only.

    Write it nearest the function. The backend then varies slowest, so that parallel workers do
    not all compile the same kernel at the same moment.
    """
    return pytest.mark.parametrize("backend", backend_parameters(*names), indirect=True)


def each(name, values):
    """Parametrize one argument, with ids that spell out dtypes and shapes."""
    return pytest.mark.parametrize(name, values, ids=_spelt)


def _spelt(value):
    return "x".join(map(_spelt, value)) if isinstance(value, tuple) else str(value)


@dataclasses.dataclass(frozen=True)
class Backend:
    """One of `BACKENDS`."""

    name: str

    @property
    def on_gpu(self):
        return self.name != "host"

    @property
    def xp(self):
        return cupy if self.on_gpu else np

    def forced(self):
        """Return a scope in which this thread's calls use this backend."""
        return fuselt.options(backend=self.name if self.on_gpu else "auto")

    def put(self, values, layout="c"):
        """Return a copy of a NumPy array that this backend can use."""
        return Arena(self, {"array": values}, {"array": layout})["array"]

    def put_all(self, *arrays):
        """Return such a copy of each array. None stays None."""
        return [None if values is None else self.put(values) for values in arrays]

    def blank(self, shape, dtype):
        """Return a contiguous array of NaN, made in place."""
        if not self.on_gpu:
            return blank(shape, dtype)
        array = cupy.empty(shape, dtype)
        array.data.memset_async(FILLER, array.nbytes)
        return array

    def assign(self, array, values):
        """Overwrite a contiguous array."""
        assert array.flags.c_contiguous
        assert (array.shape, array.dtype) == (values.shape, values.dtype)
        if self.on_gpu:
            device_bytes(array)[0].set(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        else:
            array[...] = values

    def tile(self, block, rows):
        """Return `rows` rows that repeat those of `block`, with no large array on the way."""
        shape = (rows, *block.shape[1:])
        if not self.on_gpu:
            return np.resize(block, shape)
        array = cupy.empty(shape, block.dtype)
        self.assign(array[: len(block)], block[:rows])
        filled = block.nbytes
        while filled < array.nbytes:
            count = min(filled, array.nbytes - filled)
            (array.data + filled).copy_from_device_async(array.data, count)
            filled += count
        return array


# What no option can force: the backend that takes every product that it can, its config, and the
# kernels of which a test must then launch one.
_PROPOSALS = {
    "skinny": ("skinny", Skinny.Config(), "gemv small_k small_k_mma"),
    "direct": ("direct", DirectConfig(), "direct"),
    "tiled": ("direct", DirectConfig("64x64/1"), "tiled"),
    "sweep": ("direct", DirectConfig(next(iter(SWEEP_TILES))), "sweep"),
}


@contextlib.contextmanager
def _skipping_unless_possible(tile):
    """Skip the test in the end, if another tile of sweep.cu had to stand in for this one."""
    are_possible, sweep_for = [], direct._sweep_for

    def watched(context, problem, config):
        are_possible.append(Sweep(context.target, problem, SWEEP_TILES[tile]).is_possible)
        return sweep_for(context, problem, config)

    with mock.patch.object(direct, "_sweep_for", watched):
        yield
    if not all(are_possible):
        pytest.skip(f"{tile} does not fit this reduction")


@dataclasses.dataclass(frozen=True)
class ForcedKernel(Backend):
    """One kernel of ours, which takes all that it can. `tile_name` replaces its usual one."""

    tile_name: str | None = None

    @contextlib.contextmanager
    def forced(self):
        if self.name in ("tiled", "sweep"):
            require_capability(80, f"the {self.name} kernel")
        owner, config, kernels = _PROPOSALS[self.name]
        config = DirectConfig(self.tile_name) if self.tile_name else config
        with (
            _skipping_unless_possible(self.tile_name)
            if self.tile_name in SWEEP_TILES
            else contextlib.nullcontext(),
            without(Skinny, Direct, Hopper),
            preferring({owner: config}),
            launching(kernels),
        ):
            try:
                yield
            finally:
                forget_plans()


def backend_named(name):
    """Return one of `BACKENDS`, or the kernel "skinny", "direct", "tiled" or "sweep"."""
    return (ForcedKernel if name in _PROPOSALS else Backend)(name)
