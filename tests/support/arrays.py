"""Arrays of any layout between guard bytes, on the host or the device.

Everything is laid out by NumPy and moved as plain bytes. A strided copy or a cast on the device
would have CuPy compile a kernel, which takes far longer than any test here.
"""

import contextlib
import dataclasses

import numpy as np

from support.gpu import cupy

FILLER = 0xFF  # NaN in every floating-point type, so reading a gap spoils the result
GUARD_BYTES = 512


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an array's elements lie. Distances count elements."""

    order: tuple[int, ...]  # the axes, from the slowest to the fastest
    steps: tuple[int, ...]  # for each axis: 2 skips every other place, -1 runs backwards
    gap: int = 0  # left unused after each run along an axis
    offset: int = 0  # from an aligned address

    def strides(self, values):
        """Return strides in bytes. An axis along which `values` is broadcast stays so."""
        strides, run = [0] * values.ndim, 1
        for axis in reversed(self.order):
            if values.size and values.shape[axis] > 1 and values.strides[axis] == 0:
                continue
            strides[axis] = run * self.steps[axis] * values.itemsize
            run = run * abs(self.steps[axis]) * max(values.shape[axis], 1) + self.gap
        return tuple(strides)


def _named_layouts(shape):
    axes = tuple(range(len(shape)))
    swapped = axes[:-2] + axes[-2:][::-1]
    ones = (1,) * len(shape)
    rows, columns = (1, 1, *shape)[-2:]
    return {
        "c": Layout(axes, ones),
        "fortran": Layout(axes[::-1], ones),
        "transposed": Layout(swapped, ones),
        "padded": Layout(axes, ones, gap=8 + -columns % 8),
        "odd": Layout(axes, ones, gap=1 + columns % 2),
        "odd_transposed": Layout(swapped, ones, gap=1 + rows % 2),
        "stepped": Layout(axes, (2,) * len(shape)),
        "skipped_rows": Layout(axes, (3, *ones[1:])),
        "reversed": Layout(axes, (-1,) * len(shape)),
        "reversed_rows": Layout(axes, (-1, *ones[1:])),
        "reversed_columns": Layout(axes, (*ones[1:], -1)),
        "shifted_1": Layout(axes, ones, offset=1),
        "shifted_2": Layout(axes, ones, offset=2),
        "shifted_4": Layout(axes, ones, offset=4),
    }


LAYOUTS = tuple(_named_layouts((1, 1)))


def span(address, shape, strides, itemsize):
    """Return the lowest address of an array's bytes, and the one past the highest."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = address + sum(min(reach, 0) for reach in reaches)
    return (low, low + sum(map(abs, reaches)) + itemsize) if all(shape) else (address, address)


def device_bytes(array):
    """Return the bytes that a CuPy array spans, and where its first element is among them."""
    low, high = span(0, array.shape, array.strides, array.itemsize)
    return cupy.ndarray((high - low,), np.uint8, array.data + low), -low


def fetch(array):
    """Return a C-contiguous NumPy copy of a NumPy or CuPy array."""
    if isinstance(array, np.ndarray | np.generic):
        return np.array(array, order="C")
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    memory, start = device_bytes(array)
    view = np.ndarray(array.shape, array.dtype, memory.get(), start, array.strides)
    return np.asarray(view, order="C")


def blank(shape, dtype):
    """Return an array of NaN, for an `out` whose old contents must not be read."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(FILLER)
    return array


def same_bits(first, second):
    """Return whether two arrays, on either side, agree in shape, dtype and every bit."""
    first, second = fetch(first), fetch(second)
    alike = first.shape == second.shape and first.dtype == second.dtype
    return alike and first.tobytes() == second.tobytes()


@contextlib.contextmanager
def guarded_allocations(backend):
    """Fill what the block allocates on the GPU with NaN, and check the bytes around it afterwards.

    That covers scratch, and results for which a call takes no `out`.
    """
    if not backend.on_gpu:
        yield
        return
    guards, allocate = [], cupy.cuda.get_allocator()

    def allocate_with_guards(size):
        block = allocate(size + 2 * GUARD_BYTES)
        block.memset_async(FILLER, size + 2 * GUARD_BYTES)
        guards.extend([block, block + (GUARD_BYTES + size)])
        return block + GUARD_BYTES

    with cupy.cuda.using_allocator(allocate_with_guards):
        yield
    for start in guards:
        guard = cupy.ndarray((GUARD_BYTES,), np.uint8, start).get()
        assert (guard == FILLER).all(), "bytes beside a result or the scratch were overwritten"


class Arena:
    """Named arrays in one buffer, so that a stray write to any byte near them is seen.

    `values` maps names to NumPy arrays or None. `layouts` maps some of the names to a `Layout` or
    one of `LAYOUTS`; the rest are C-contiguous. `arrays` holds what to pass to fuselt.
    """

    def __init__(self, backend, values, layouts=None):
        self._places = {}
        end = GUARD_BYTES
        for name, value in values.items():
            if value is None:
                continue
            layout = (layouts or {}).get(name) or "c"
            if isinstance(layout, str):
                layout = _named_layouts(value.shape)[layout]
            strides = layout.strides(value)
            low, high = span(0, value.shape, strides, value.itemsize)
            start = end + layout.offset * value.itemsize - low
            self._places[name] = (value.shape, value.dtype, start, strides)
            end = start + high + GUARD_BYTES + -(start + high) % GUARD_BYTES

        self._image = np.full(end, FILLER, np.uint8)
        for name in self._places:
            self._view(self._image, name)[...] = values[name]
        if backend.on_gpu:
            self._buffer = cupy.empty(end, np.uint8)
            self._buffer.set(self._image)
        else:
            self._buffer = self._image.copy()
        self.arrays = dict.fromkeys(values) | {n: self._view(self._buffer, n) for n in self._places}

    def _view(self, buffer, name):
        shape, dtype, start, strides = self._places[name]
        if isinstance(buffer, np.ndarray):
            return np.ndarray(shape, dtype, buffer, start, strides)
        return cupy.ndarray(shape, dtype, buffer.data + start, strides)

    def __getitem__(self, name):
        return self.arrays[name]

    def assert_unchanged(self, *, but=()):
        """Check every byte outside the elements of the arrays in `but`, and return those arrays."""
        now, allowed = fetch(self._buffer), self._image.copy()
        written = {name: self._view(now, name).copy() for name in but}
        for name, values in written.items():
            self._view(allowed, name)[...] = values
        changed = np.flatnonzero(now != allowed)
        if changed.size:
            starts = {name: place[2] for name, place in self._places.items()}
            raise AssertionError(
                f"{changed.size} bytes were overwritten, from {changed[0]} to {changed[-1]}; "
                f"the arrays start at {starts}"
            )
        return written
