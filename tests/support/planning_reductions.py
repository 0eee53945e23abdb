"""The interpreter's kernels that reduce rows: to one value, to their best k, or by a chain."""

import re

import numpy as np

from support.data import float32, widen

_ONE_VALUE = re.compile(r"using Reduction = (\w+)<Work(?:, (true|false))?")
_LAST_INT32, _LAST_INT64 = 2**31 - 1, 2**63 - 1


def _count(size, step):
    return -(-size // step)


def _shifts(maxima):
    return np.where(np.isfinite(maxima), widen(maxima), 0)


class ReductionKernels:
    """Methods of the interpreter's `_Kernel`."""

    def _in_groups(self, partials, types, columns, *, writes=False):
        """Return the values of a `Partials`, and its extras if there is a second type."""
        return [
            self._plain(matrix, dtype, None, columns, writes=writes)
            for matrix, dtype in zip(partials[: len(types)], types, strict=True)
        ]

    def _groups_of(self, y, count=None):
        width = self.p.partials.width
        starts = range(0, count * width if count else y.shape[-1], width)
        return [(start, y[..., start : start + width]) for start in starts]

    def _reduce_groups(self, y):
        """Stand for the reducer that the kernel's preamble names."""
        preamble = self.step.kernel.preamble
        if self.step.kernel.name == "select_rows":
            self._select_in_shared_memory(y.astype(self.formula.result))
        elif "top_k.cuh" in preamble:
            self._select_in_registers(y.astype(self.formula.result))
        elif "chain.cuh" in preamble:
            self._chain(y.astype(self.formula.result))
        else:
            self._reduce_to_one_value(y)

    def sweep(self):
        p, k, e, shape = self.p, self.k, self.extent, self.step.shape
        assert p.partials.width * self.activation.branches % k.TILE_N == 0
        assert p.groups == _count(e.columns, p.partials.width)
        assert e.batches * _count(e.rows, k.TILE_M) * p.groups <= shape.grid[0] < 2**31
        assert shape.block[0] == k.THREADS == 32 * k.TILE_M // k.WARP_M
        of_a = (k.TILE_M if k.A_K_MAJOR else k.TILE_K) * k.A_PITCH
        of_b = (k.TILE_N if k.B_K_MAJOR else k.TILE_K) * k.B_PITCH
        elements = min(_count(p.k, k.TILE_K), k.A_STAGES) * of_a + k.STAGES * of_b
        assert elements * k.Source.itemsize <= shape.shared_bytes
        self._require_row_vectors()
        self._epilogue(self._multiply_panels())

    def hopper_reduce(self):
        tiles, rest = divmod(self.p.partials.width * self.activation.branches, self.k.TILE_N)
        assert (tiles > 1, rest, self.p.span_columns) == (self.k.SWEEPS, 0, self.p.partials.width)
        self.hopper()

    def _one_value(self):
        """Return the name of the struct in reduction.cuh, and the NumPy functions that it uses."""
        name, seeks_max = _ONE_VALUE.search(self.step.kernel.preamble).groups()
        if seeks_max == "false":
            return name, np.min, np.argmin
        return name, np.sum if name == "Sum" else np.max, np.argmax

    def _partials(self, dtype, *, writes=False):
        """Return the groups' values, and then any indices or sums."""
        extras = {"ArgExtreme": [np.int32], "LogSumExp": [dtype]}.get(self._one_value()[0], [])
        groups = _count(self.extent.columns, self.p.partials.width)
        return self._in_groups(self.p.partials, [dtype, *extras], groups, writes=writes)

    def _reduce_to_one_value(self, y):
        name, reduce, find = self._one_value()
        values, *extras = self._partials(self.formula.result, writes=True)
        for group, (_, part) in enumerate(self._groups_of(y)):
            values[..., group] = reduce(part, -1)
            if name == "ArgExtreme":
                extras[0][..., group] = find(part, -1)
            elif name == "LogSumExp":
                extras[0][..., group] = np.exp(part - _shifts(values[..., [group]])).sum(-1)

    def reduce_rows(self):
        e, shape = self.extent, self.step.shape
        groups = _count(e.columns, self.p.partials.width)
        assert shape.grid[0] * shape.block[1] >= e.batches * e.rows * groups
        self._epilogue(widen(self._view(self.p.product, self.k.Source, None, self.z_columns)))

    def combine_partials(self):
        k, (lanes, rows, _) = self.k, self.step.shape.block
        assert self.step.shape.grid[0] * rows >= self.extent.batches * self.extent.rows
        assert lanes * rows == k.THREADS
        (name, reduce, find), (values, *extras) = self._one_value(), self._partials(k.Work)
        if name == "ArgExtreme":
            best = find(values, -1, keepdims=True)
            total = (best * self.p.partials.width + np.take_along_axis(extras[0], best, -1))[..., 0]
        elif name == "LogSumExp":
            total = np.logaddexp.reduce(_shifts(values) + np.log(widen(extras[0])), -1)
        else:
            total = reduce(widen(values), -1)
        self._view(self.p.out, k.Result, None, 1, writes=True)[..., 0] = total

    @property
    def _worst(self):
        return -np.inf if self.k.SEEKS_MAX else np.nan

    def _order(self, values, indices):
        is_nan = np.isnan(values)
        numbers = np.where(is_nan, 0, values)
        return np.lexsort(
            (indices, *((-numbers, ~is_nan) if self.k.SEEKS_MAX else (numbers, is_nan)))
        )

    def _best(self, entries, length, padding_index=_LAST_INT64):
        """Return a sorted run of the best of several (values, indices), filled up with padding."""
        shape = (*entries[0][0].shape[:-1], length)
        padding = np.full(shape, self._worst), np.full(shape, padding_index)
        values, indices = (np.concatenate(each, -1) for each in zip(*entries, padding, strict=True))
        order = self._order(values, indices)[..., :length]
        return [np.take_along_axis(each, order, -1) for each in (values, indices)]

    def _load_runs(self, partials, dtype, count, length, *, are_sorted=True):
        arrays = self._in_groups(partials, [dtype, np.int64], count * length)
        runs = [*zip(*(np.split(each.copy(), count, -1) for each in arrays), strict=True)]
        for values, indices in runs:
            assert indices.min() >= 0, "a run has not been written"
            places = slice(None if are_sorted else -1, None)  # the worst always comes last
            order = self._order(values, indices)[..., places]
            assert np.all(order == np.arange(length)[places]), "a run is not sorted"
        return runs

    def _store_runs(self, partials, dtype, runs):
        joined = [np.concatenate(each, -1) for each in zip(*runs, strict=True)]
        arrays = self._in_groups(partials, [dtype, np.int64], joined[0].shape[-1], writes=True)
        assert not np.shares_memory(*arrays)
        for array, entries in zip(arrays, joined, strict=True):
            array[...] = entries

    @staticmethod
    def _entries(values, first):
        return values, np.broadcast_to(first + np.arange(values.shape[-1]), values.shape)

    def _loses_to_the_ceiling(self, values, indices):
        """Say which entries come after the last one that an earlier slice has found, if any."""
        if not self.p.continues:
            return np.ones(values.shape, bool)
        (ceiling,) = self._load_runs(self.p.ceiling, values.dtype, 1, 1)
        assert ceiling[1].max() < self.extent.columns, "the ceiling is not one of the row's entries"
        pairs = (
            np.stack(np.broadcast_arrays(*each), -1)
            for each in zip((values, indices), ceiling, strict=True)
        )
        return self._order(*pairs)[..., 0] == 1  # the sort is stable, so a tie is not admitted

    def _select_in_registers(self, y):
        assert 0 < self.p.kept <= self.k.CAPACITY
        runs = []
        for start, part in self._groups_of(y):
            entries, padding = self._entries(part, start), (self._worst, start + _LAST_INT32)
            is_admitted = self._loses_to_the_ceiling(*entries)
            admitted = [np.where(is_admitted, *each) for each in zip(entries, padding, strict=True)]
            runs.append(self._best([admitted], self.p.kept, padding[1]))
        self._store_runs(self.p.partials, y.dtype, runs)

    def _select_in_shared_memory(self, y):
        p = self.p
        groups = [
            [self._entries(part, p.first_column + start)]
            for start, part in self._groups_of(y, p.groups)
        ]
        if p.continues:
            earlier = self._load_runs(p.partials, y.dtype, p.groups, p.kept, are_sorted=False)
            groups = [[*group, run] for group, run in zip(groups, earlier, strict=True)]
        runs = [self._best(group, p.kept) for group in groups]
        if not p.sorts:
            order = [*reversed(range(p.kept - 1)), p.kept - 1]
            runs = [[each[..., order] for each in run] for run in runs]
        self._store_runs(p.partials, y.dtype, runs)

    def select_rows(self):
        p, k, e, shape = self.p, self.k, self.extent, self.step.shape
        assert shape.grid[0] >= e.batches * e.rows * p.groups
        assert p.groups * p.partials.width >= e.columns
        assert p.partials.width % k.VECTOR_WIDTH == 0
        assert shape.shared_bytes >= p.capacity * (self.formula.result.itemsize + 8)
        can_filter = p.kept + k.THREADS * k.VECTOR_WIDTH <= p.capacity
        assert can_filter or p.continues * p.kept + p.partials.width <= p.capacity
        self._epilogue(widen(self._view(p.product, k.Source, None, self.z_columns)))

    def merge_runs(self):
        p, e, (fan, height, _) = self.p, self.extent, self.step.shape.block
        entries = e.batches * e.rows * p.merged_runs * fan * p.partials.width
        assert entries <= self.step.shape.grid[0] * height < 2**32
        assert fan in (1, 2, 4, 8, 16, 32)
        assert p.merged_runs * fan >= p.runs, "some runs are left out"
        assert p.out.width <= fan * p.partials.width, "some places are not written"
        assert p.out.values.data != p.partials.values.data, "a merge cannot work in place"
        runs = self._load_runs(p.partials, self.k.Work, p.runs, p.partials.width)
        nothing = [each[..., :0] for each in runs[0]]
        starts = range(0, p.merged_runs * fan, fan)
        merged = [
            self._best([nothing, *runs[first : first + fan]], p.out.width) for first in starts
        ]
        self._store_runs(p.out, self.k.Work, merged)

    def _packed_v(self, rows, *, writes=False):
        """Each row holds its values as they are, in place of the order of packed_v.cuh."""
        k, matrix = self.k, self.p.packed_v
        size = (
            (6 if k.Second == float32 else k.Second.itemsize) if k.IS_FOR_MMA else k.Total.itemsize
        )
        assert (matrix.row_stride, matrix.column_stride) == (k.V_WIDTH * size, 1)
        assert not any(n % 16 for n in (matrix.data, *matrix.batch_strides))
        assert rows % (16 if k.IS_FOR_MMA else 8) == 0
        assert k.V_WIDTH % 8 == 0 or not k.IS_FOR_MMA
        packed = self._plain(matrix, np.uint8, rows, matrix.row_stride, writes=writes)
        return packed[..., : k.V_WIDTH * k.Second.itemsize].view(k.Second)

    def pack_v(self):
        p, k, e = self.p, self.k, self.extent
        per_row = k.V_WIDTH // 4 if k.IS_FOR_MMA else _count(k.V_WIDTH * k.Total.itemsize, 16)
        assert self.step.shape.grid[0] * k.THREADS >= p.rows * per_row
        v, packed = self._view(p.v, k.VSource), self._packed_v(p.rows, writes=True)
        packed[...] = 0
        packed[..., : e.rows, : e.columns] = v.astype(k.Second)

    def _chain(self, y):
        """The kernel reads the packed `v` for whole tiles, and `v` itself on its slow path."""
        p, k, columns = self.p, self.k, self.extent.columns
        tile = k.TILE_N // self.activation.branches
        assert ("MmaChain" in self.step.kernel.preamble) == k.IS_FOR_MMA
        assert p.kept <= k.V_WIDTH
        packed = widen(self._packed_v(_count(columns, tile) * tile))
        v = widen(self._plain(p.v, k.VSource, columns, p.kept).astype(k.Second))
        assert np.array_equal(packed[..., :columns, : p.kept], v, equal_nan=True)
        assert not packed[..., columns:, :].any(), "the padding is not zero"
        sums = [
            widen(part) @ v[..., start : start + part.shape[-1], :]
            for start, part in self._groups_of(y)
        ]
        (out,) = self._in_groups(p.partials, [k.Total], len(sums) * p.kept, writes=True)
        out[...] = np.concatenate(sums, -1)
