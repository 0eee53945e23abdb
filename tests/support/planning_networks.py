"""The interpreter's stand-in for network.cu."""

import copy
import itertools
import re
from types import SimpleNamespace

import numpy as np

from fuselt._backends.network.shape import CHUNK
from fuselt._jit.arguments import Matrix, flattened
from fuselt._jit.kernel import cuda_type
from support.arrays import FILLER
from support.data import REAL, float32, widen
from support.planning import address_of

_VALUES = {"true": True, "false": False}
_VALUES |= {cuda_type(dtype): dtype for dtype in map(np.dtype, (*REAL, bool, *"bBhHiIlL"))}
_MOST_WORDS = 512  # in the 4 KiB of a kernel's parameters
_LINE_BYTES, _SWIZZLE_PERIOD = 128, 1024
_WRITTEN = ("out", "saved_z")


def _padded(size, multiple=16):
    return size + -size % multiple


def _chunk_bytes(s, rows, dtype):
    """Return the size of that many of a weight's rows in shared memory, as in weights.cuh."""
    lines = _padded(s.K, 64) // 64 * rows if s.IS_K_MAJOR else _padded(s.K)
    return lines * _LINE_BYTES * (3 if dtype == float32 else 1)


def segments_of(kernel):
    """Return the members of each layer's `Segment`, from the generated source."""
    layers = []
    for text in kernel.preamble.split("template <> struct Segment")[1:]:
        pairs = re.findall(r"^(?:using|static constexpr \w+) (\w+) = (.+);$", text, re.MULTILINE)
        members = SimpleNamespace(**{n: int(v) if v.isdigit() else _VALUES[v] for n, v in pairs})
        assert len(layers) == members.FIRST
        layers += [members] * members.COUNT
    return layers


class NetworkKernels:
    """Mixed into the interpreter's `_Kernel`."""

    def _rows_of(self, matrix, dtype, rows, columns, *, is_aligned, writes=False):
        """Return a matrix. Aligned rows are accessed in whole vectors, so their ends are spoilt."""
        view = self._view(matrix, dtype, rows, columns, writes=writes)[0]
        if is_aligned:
            assert matrix.data % 16 == 0, "a matrix is not aligned"
            assert rows == 1 or matrix.row_stride % 16 == 0, "a row is not aligned"
            assert matrix.column_stride == dtype.itemsize
            size = columns * dtype.itemsize
            shape, strides = (rows, _padded(size) - size), (matrix.row_stride, 1)
            ends = self.machine.array(matrix.data + size, shape, strides, np.uint8, writes=writes)
            if writes:
                ends[...] = FILLER
        return view

    def _weight(self, matrix, s):
        n = s.BRANCHES * s.N
        shape = (n, s.K) if s.IS_K_MAJOR else (s.K, n)
        assert not s.IS_ALIGNED or (s.K if s.IS_K_MAJOR else s.N) % 8 == 0
        lines = self._view(matrix, s.Weight, *shape)[0]
        if s.IS_ALIGNED:
            vector = min(16, 8 * s.Weight.itemsize)
            assert matrix.column_stride == s.Weight.itemsize
            assert matrix.data % vector == 0 == matrix.row_stride * (len(lines) > 1) % vector
        return widen((lines if s.IS_K_MAJOR else lines.T).astype(self.k.Source))

    def _layer(self, s, formula, epilogue):
        """Return a kernel whose epilogue is this layer's, and the arrays that it writes."""
        layer, rows = copy.copy(self), self.extent.rows
        layer.formula, layer.activation = formula, formula.activation
        layer.extent, layer.z_columns = self.extent._replace(columns=s.N), s.BRANCHES * s.N
        layer.p = SimpleNamespace(epilogue=epilogue)
        assert (formula.activation.branches, formula.result) == (s.BRANCHES, s.Result)
        assert list(vars(epilogue)) == [name for name, _ in formula.operands]
        assert bool(epilogue.out.data) == s.STORES
        if not s.STORES:
            layer.registers = np.empty((rows, s.N), s.Result)
            start, size = address_of(layer.registers), layer.registers.nbytes
            self.machine.regions.append((start, start + size, True))
            epilogue.out = Matrix(start, start, start + size, *layer.registers.strides, (0,))
        return layer

    def _operands_of(self, layer, s, *, written):
        """Check what is promised of a layer's inputs or its outputs, and return them by name."""
        arrays = {}
        for index, (name, dtype) in enumerate(layer.formula.operands):
            if dtype is not None and (name in _WRITTEN) == written:
                is_aligned = s.ALIGNED_OPERANDS >> index & 1 and (name != "out" or s.STORES)
                branches = s.BRANCHES if name == "saved_z" else 1
                assert not is_aligned or branches == 1 or s.N * dtype.itemsize % 16 == 0
                matrix, shape = getattr(layer.p.epilogue, name), (self.extent.rows, branches * s.N)
                arrays[name] = self._rows_of(
                    matrix, dtype, *shape, is_aligned=is_aligned, writes=written
                )
        return arrays

    def _require_room(self, segments):
        """Check that the ring, the weights, biases, sums and barriers fit, one after another."""
        k, shape = self.k, self.step.shape
        columns = [s.BRANCHES * _padded(s.N) for s in segments]
        chunks = [
            [
                _chunk_bytes(s, min(CHUNK, count - first), k.Source)
                for first in range(0, count, CHUNK)
            ]
            for s, count in zip(segments, columns, strict=True)
        ]
        end = k.STREAMS * k.STAGES * k.STAGE_BYTES
        for layer, (s, sizes) in enumerate(zip(segments, chunks, strict=True)):
            assert sum(columns[: s.FIRST]) == s.FIRST_COLUMN
            assert s.COUNT == 1 or (s.K == s.N and s.IS_HIDDEN)
            if s.IS_RESIDENT:
                start = s.FIRST_BYTE + (layer - s.FIRST) * s.BYTES
                assert start >= end, "two weights overlap"
                assert start % _SWIZZLE_PERIOD == 0
                end = start + sum(sizes)
            else:
                assert max(sizes) <= k.STAGE_BYTES
        assert all(s.IS_RESIDENT for s in segments) != k.STREAMS
        assert k.STAGES > 1 or not k.STREAMS
        assert k.STAGE_BYTES % _SWIZZLE_PERIOD == 0
        assert sum(columns) == k.ALL_COLUMNS
        assert end <= k.BIASES_OFFSET
        assert k.BIASES_OFFSET + 4 * k.ALL_COLUMNS <= k.SUMS_OFFSET
        sums_bytes = k.SUMS_COLUMNS * k.CONSUMER_WARPS * 4 * k.ALL_COLUMNS
        assert k.SUMS_OFFSET + sums_bytes <= k.BARRIERS_OFFSET
        assert shape.shared_bytes >= k.BARRIERS_OFFSET + 16 * k.STAGES * k.STREAMS
        assert shape.block == (k.THREADS, 1, 1)
        assert (k.THREADS > 32 * k.CONSUMER_WARPS) == k.STREAMS
        assert k.CONSUMER_WARPS % 4 == 0 or not k.USES_WGMMA

    def network(self):
        p, k, rows, scopes = self.p, self.k, self.extent.rows, dict(self.step.kernel.scopes)
        segments = segments_of(self.step.kernel)
        self._require_room(segments)
        words = len([*flattened(self.step.arguments)])
        assert words <= _MOST_WORDS, "the arguments do not fit a launch"
        assert rows > 0
        assert [s.IS_LAST for s in segments] == [s.FIRST == segments[-1].FIRST for s in segments]
        assert [s.IS_HIDDEN for s in segments] == [i < len(p.hidden) for i in range(len(segments))]
        assert len(p.saved) == len(segments) or not k.READS_SAVED
        assert any(s.SUMS_COLUMNS for s in segments) == k.SUMS_COLUMNS
        layers = [
            self._layer(s, scopes["hidden" if s.IS_HIDDEN else "last"], epilogue)
            for s, epilogue in zip(segments, (*p.hidden, p.last)[: len(segments)], strict=True)
        ]
        # Warps are in different layers at once, so all is read before anything is written.
        x = self._rows_of(p.x.matrix, k.XSource, rows, segments[0].K, is_aligned=k.X_ALIGNED)
        weights, biases = [*map(self._weight, p.weights, segments)], []
        for layer, s, bias in zip(layers, segments, p.biases, strict=True):
            self._operands_of(layer, s, written=False)
            assert not bias.data or (k.HAS_BIASES and (bias.row_stride == 0 or rows == 1))
            own = self._view(bias, s.Bias, 1, layer.z_columns) if bias.data else np.zeros(1)
            biases.append(widen(own.astype(s.Result)))

        h, written, totals = x.astype(k.Source), [], []
        for layer, s, weight, bias in zip(layers, segments, weights, biases, strict=True):
            assert (h.dtype, h.shape[1]) == (k.Source, s.K)
            outputs = self._operands_of(layer, s, written=True)
            layer._epilogue(widen(h)[None] @ weight.T + bias)
            h, written = outputs["out"].copy(), [*written, *outputs.values()]
            totals.append(np.full(s.BRANCHES * _padded(s.N), np.nan))
            totals[-1][: s.N] = widen(h).sum(0) if s.SUMS_COLUMNS else 0
        if k.SUMS_COLUMNS:
            blocks = self.step.shape.grid[0]
            written.append(
                self._view(p.column_sums, float32, blocks, k.ALL_COLUMNS, writes=True)[0]
            )
            written[-1][...] = 0
            written[-1][-1] = np.concatenate(totals)  # any split of the sums will do
        for first, second in itertools.combinations(written, 2):
            assert not np.shares_memory(first, second), "two layers write the same memory"
