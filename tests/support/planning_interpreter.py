"""Executing a plan's words with NumPy, to test the planner. It says nothing of the real kernels.

Each step is done in float64 and rounded once where it is stored. Every address must lie in an
operand or in the scratch, and every promise that a step makes to its kernel or to the library
(alignment, bounds, no overlap of what is read and written) is checked.
"""

import ctypes
import functools
import re
import struct
from types import SimpleNamespace

import numpy as np

from fuselt import lt
from fuselt._planning.plan import KernelStep
from fuselt._planning.sizes import Slot
from support.activations import function_of
from support.arrays import FILLER
from support.data import bfloat16, float32, widen
from support.planning import address_of, span

_FIELDS = re.compile(r"^struct (\w+) \{\n((?:  [\w*]+ [^\n(]*;.*\n)+)", re.MULTILINE)


def poisoned(size):
    """Return `size` aligned bytes of NaN."""
    raw = np.full(size + 256, FILLER, np.uint8)
    start = -address_of(raw) % 256
    return raw[start : start + size]


@functools.lru_cache(maxsize=256)
def _structures(kernel):
    """Return the (type, name, is an array) of each structure's fields, from the kernel's source."""
    structures = {}
    for name, body in _FIELDS.findall(kernel.source()):
        lines = (line.split(";")[0].split(maxsplit=1) for line in body.splitlines())
        structures[name] = [
            (kind, re.search(r"\w+", field)[0], "[RANK]" in field)
            for kind, fields in lines
            for field in fields.split(",")
        ]
    return structures


def _double(bits):
    return struct.unpack("d", struct.pack("q", bits))[0]


def _unpack(kernel, kind, words):
    structures, rank = _structures(kernel), dict(kernel.constants)["RANK"]
    if kind not in structures:
        return _double(next(words)) if kind == "double" else next(words)
    fields = {
        name: tuple(next(words) for _ in range(rank)) if many else _unpack(kernel, inner, words)
        for inner, name, many in structures[kind]
    }
    return SimpleNamespace(**fields)


def _number(real, imag):
    return complex(real, imag) if imag else real


def _function(name, slope):
    return function_of(("leaky_relu", slope) if name == "leaky_relu" else name)


class Machine:
    """Memory as (low, high, is writable) regions, and the values that a launch supplies."""

    def __init__(self, regions, slots, rows):
        self.regions, self.slots, self.rows = list(regions), dict(slots), rows
        self.slots[Slot.ZERO] = 0

    def run(self, plan):
        scratch = poisoned(plan.scratch_bytes)
        self.slots[Slot.SCRATCH] = start = address_of(scratch)
        self.regions.append((start, start + plan.scratch_bytes, True))
        for step in plan.steps:
            self.read = []
            with np.errstate(all="ignore"):
                if isinstance(step, KernelStep):
                    _Kernel(self, step).run()
                else:
                    _call_library(self, step)

    def value(self, word):
        return word.constant + word.per_row * self.rows + self.slots[word.slot]

    def require_owned(self, low, high, *, writes=False):
        assert any(
            start <= low and high <= stop and (is_writable or not writes)
            for start, stop, is_writable in self.regions
        ), "a step reaches outside its memory"

    def array(self, address, shape, strides, dtype, *, writes=False):
        """Return memory as an array. Within a step, what is written is read only in place."""
        dtype = np.dtype(dtype)
        if not all(shape):
            return np.empty(shape, dtype)
        low, high = span(address, shape, strides, dtype.itemsize)
        self.require_owned(low, high, writes=writes)
        steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
        assert not any(n % dtype.itemsize for n in (address, *steps)), "an element is split"
        memory = (ctypes.c_char * (high - low)).from_address(low)
        view = np.ndarray(shape, dtype, memory, address - low, strides)
        if writes:
            assert all(steps), "an element is written twice"
            for other in self.read:
                is_same = (address_of(other), other.shape, other.strides) == (
                    address,
                    shape,
                    strides,
                )
                assert is_same or not np.shares_memory(view, other), "a step races with itself"
        else:
            self.read.append(view)
        return view


def _call_library(machine, step):
    gemm = step.gemm.at(machine.rows)
    at = step.addresses._make(map(machine.value, step.addresses))
    alpha, beta = (_number(*map(_double, map(machine.value, s))) for s in (step.alpha, step.beta))

    def matrix(layout, address, *, writes=False):
        size = layout.dtype.itemsize
        strides = (layout.batch_stride * size if gemm.batches > 1 else 0, size, layout.ld * size)
        assert layout.ld >= layout.rows > 0
        assert layout.batch_stride >= 0
        assert not any(n % layout.alignment for n in (address, *strides[::2])), "not so aligned"
        shape = (gemm.batches, layout.rows, layout.columns)
        return machine.array(address, shape, strides, layout.dtype, writes=writes)

    def vector(address, length, dtype):
        assert address % 16 == 0
        return widen(machine.array(address, (length,), (dtype.itemsize,), dtype))

    a, b = widen(matrix(gemm.a, at.a)), widen(matrix(gemm.b, at.b))
    total = (a.mT if gemm.transa else a) @ (b.mT if gemm.transb else b)
    assert total.shape[1:] == gemm.d[1:3] == gemm.c[1:3]
    if step.algorithm is None:
        assert (at.c, gemm.c, gemm.epilogue) == (at.d, gemm.d, lt.Epilogue.DEFAULT)
    if gemm.a.dtype.itemsize == 1:
        assert (gemm.transa, gemm.transb, gemm.depth % 16, gemm.d.rows % 16) == (True, False, 0, 0)
        assert min(gemm.a.alignment, gemm.b.alignment, gemm.d.alignment) == 16
    if gemm.scaling is not None:
        m, n = gemm.d[1:3] if gemm.scaling == lt.MatrixScale.OUTER_VEC_32F else (1, 1)
        total = total * vector(at.a_scale, m, float32)[:, None] * vector(at.b_scale, n, float32)
    total = alpha * total if alpha else np.zeros_like(total)  # BLAS skips the product
    if beta:
        assert gemm.c.dtype == gemm.d.dtype
        total = total + beta * widen(matrix(gemm.c, at.c))
    assert bool(at.bias) == bool(gemm.epilogue & lt.Epilogue.BIAS)
    if at.bias:
        total = total + vector(at.bias, gemm.d.rows, gemm.d.dtype)[:, None]
    for flag, name in ((lt.Epilogue.RELU, "relu"), (lt.Epilogue.GELU, "gelu_tanh")):
        if gemm.epilogue & flag:
            total = function_of(name).value(total)
    matrix(gemm.d, at.d, writes=True)[...] = total


class _Kernel:
    """One launch. Each method without an underscore stands for the `.cu` file of its name."""

    def __init__(self, machine, step):
        self.machine, self.step, self.activation = machine, step, step.kernel.activation
        self.k = SimpleNamespace(**dict(step.kernel.constants))
        words = iter([machine.value(word) for word in step.words])
        self.p = _unpack(step.kernel, "Arguments", words)
        assert next(words, None) is None, "there are more words than fields"
        self.extent = getattr(self.p, "epilogue", self.p).extent
        assert self.extent.batches == np.prod(self.extent.batch_shape)
        self.sums_wide = self.extent.columns * (2 if self.activation.gated else 1)

    def run(self):
        assert min(*self.step.grid, *self.step.block) >= 1
        assert max(self.step.grid[1:]) <= 65535
        assert np.prod(self.step.block) <= self.k.THREADS
        getattr(self, self.step.kernel.name, self._product)()

    def _view(self, matrix, dtype, rows=None, columns=None, *, writes=False, packs=True):
        rows = self.extent.rows if rows is None else rows
        shape = (
            *self.extent.batch_shape,
            rows,
            self.extent.columns if columns is None else columns,
        )
        strides = (*matrix.batch_strides, matrix.row_stride, matrix.column_stride)
        if all(shape):
            self.machine.require_owned(matrix.begin, matrix.end)
            if packs and self.k.ALIGNED:
                starts = [s for n, s in zip(shape[:-1], strides, strict=False) if n > 1]
                assert not any(n % 16 for n in (matrix.data, *starts)), "a row is not aligned"
                assert matrix.column_stride == np.dtype(dtype).itemsize
                assert shape[-1] % getattr(self.k, "LANES", 1) == 0
        return self.machine.array(matrix.data, shape, strides, dtype, writes=writes)

    def _padded(self, dtype, rows, columns):
        source = self._view(self.p.source, dtype, rows, columns)
        values = np.zeros((*source.shape[:-2], self.extent.rows, self.extent.columns), dtype)
        values[..., :rows, :columns] = source
        return values

    def _activate(self, z, slope):
        name = self.activation.name
        return z if name == "identity" else _function(name, slope).value(z)

    def _epilogue(self, z, *, packs=True):
        e, k = self.p.epilogue, self.k

        def addend(matrix, dtype, columns=self.sums_wide):
            return widen(self._view(matrix, dtype, None, columns, packs=packs).astype(k.Result))

        if k.SCALED:
            if e.row_scale.data:
                z = z * self._view(e.row_scale, float32, None, 1, packs=False)
            z = z * self._view(e.column_scale, float32, None, self.sums_wide, packs=packs)
        if k.HAS_ALPHA:
            z = z * _number(e.alpha.real, e.alpha.imag)
        if k.HAS_C and e.c.data:
            z = z + _number(e.beta.real, e.beta.imag) * addend(e.c, k.CType)
        if k.HAS_BIAS and e.bias.data:
            z = z + addend(e.bias, k.BiasType)
        y = self._activate(z[..., : self.extent.columns], e.slope)
        if self.activation.gated:
            y = y * z[..., self.extent.columns :]
        if k.HAS_RESIDUAL and e.residual.data:
            y = y + addend(e.residual, k.ResidualType, None)
        self._view(e.out, k.Result, writes=True, packs=packs)[...] = y

    def _product(self):
        """Any kernel that multiplies two matrices and applies the epilogue."""
        p, k, is_thin = self.p, self.k, hasattr(self.p, "tall")
        a, b = (p.tall, p.few)[:: 1 if k.TALL_IS_A else -1] if is_thin else (p.a, p.b)
        depth = p.depth if hasattr(p, "depth") else k.TERMS
        types = (k.AType, k.BType) if hasattr(k, "AType") else (k.Source, k.Source)
        a = widen(self._view(a, types[0], None, depth, packs=is_thin))
        b = widen(self._view(b, types[1], self.sums_wide, depth, packs=is_thin))
        assert not is_thin or (self.extent.columns if k.TALL_IS_A else self.extent.rows) <= k.FEW
        self._epilogue(a @ b.mT, packs=not is_thin)

    def finish(self):
        if self.k.EMPTY_SUM:
            self._epilogue(np.zeros((*self.extent.batch_shape, self.extent.rows, self.sums_wide)))
        else:
            self._epilogue(widen(self._view(self.p.product, self.k.Source, None, self.sums_wide)))

    def copy(self):
        values = self._padded(self.k.Source, self.p.source_rows, self.p.source_columns)
        self._view(self.p.out, self.k.Result, writes=True)[...] = values.astype(self.k.Result)

    def split(self):
        values = self._padded(float32, self.p.source_rows, self.p.source_columns)
        high = values.astype(bfloat16)
        for name, part in (("high", high), ("cross", high), ("low", values - high.astype(float32))):
            self._view(getattr(self.p, name), bfloat16, writes=True)[...] = part

    def _bits(self, matrix, *, writes=False):
        columns = -(-self.extent.columns // 8)
        return self._view(matrix, np.uint8, None, columns, writes=writes, packs=False)

    def signs(self):
        z = self._view(self.p.z, self.k.Result, writes=True)
        self._bits(self.p.signs, writes=True)[...] = np.packbits(~(z <= 0), -1, "little")
        if self.k.ACTIVATES:
            z[...] = self._activate(widen(z), self.p.slope)

    def derive(self):
        p, k, columns = self.p, self.k, self.extent.columns
        dz = dy = widen(self._view(p.dy, k.Source))
        if k.SAVED:
            if k.SIGNS:
                z = widen(np.unpackbits(self._bits(p.saved), -1, columns, "little"))
            else:
                z = widen(self._view(p.saved, k.Result, None, self.sums_wide))
            function, gate = _function(self.activation.name, p.slope), z[..., :columns]
            dz = dy * function.derivative(gate)
            if self.activation.gated:
                dz = np.concatenate([dz * z[..., columns:], dy * function.value(gate)], axis=-1)
        if k.WRITES:
            self._view(p.dz, k.Result, None, self.sums_wide, writes=True)[...] = dz
        if p.sums.data:
            parts = self.step.grid[1]
            sums = self._view(p.sums, k.Total, parts, self.sums_wide, writes=True, packs=False)
            totals = np.array([rows.sum(axis=0) for rows in np.array_split(dz[0], parts)]) * p.scale
            sums[...] = widen(sums) + totals if p.accumulate else totals

    def quantize(self):
        p, k = self.p, self.k
        values = self._padded(k.Source, self.extent.rows, p.source_columns).astype(float32)
        largest = np.abs(values).max(axis=-1, keepdims=True, initial=0)
        if not k.PER_ROW:
            assert p.maxima_count == np.prod(self.step.grid)
            maxima = self.machine.array(p.maxima, (p.maxima_count,), (4,), float32, writes=True)
            if k.MEASURES:
                maxima[...] = largest.max(initial=0)
                return
            largest = maxima.max()
        scale = np.where(largest == 0, 1, largest / np.float32(k.LIMIT)).astype(float32)
        if k.PER_ROW:
            self._view(p.scale, float32, None, 1, writes=True, packs=False)[...] = scale
        else:
            self.machine.array(p.scale.data, (), (), float32, writes=True)[...] = scale
        codes = np.clip(values / scale, -k.LIMIT, k.LIMIT)
        codes = np.rint(codes) if k.Result == np.int8 else codes
        self._view(p.out, k.Result, writes=True)[...] = codes
