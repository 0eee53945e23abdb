"""Executing a plan with NumPy, to test the planner. It says nothing of the real kernels.

Each step is done in float64 and rounded once where it is stored. Every address must lie in an
operand or in the scratch, and every promise that a step makes to its kernel or to the library
(alignment, bounds, no overlap of what is read and written) is checked.
"""

import ctypes
import dataclasses
import struct
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

from fuselt import lt
from fuselt._dtypes import FLOAT8S
from fuselt._jit.arguments import TensorMap, as_sum
from fuselt._operations.host import _NumpyMath
from fuselt._plan.steps import KernelStep
from fuselt._problem.activations import IDENTITY
from fuselt._problem.gradients import FROM_OUTPUT, Gradient
from fuselt._problem.saved import gradients_from_saved, values_to_save
from fuselt._problem.sizes import resolved
from fuselt._problem.tracing.traced import TracedActivation
from fuselt._problem.variables import SCRATCH, Double
from support.activations import function_of
from support.arrays import FILLER, span
from support.data import bfloat16, float16, float32, widen
from support.planning import address_of
from support.planning_codes import CodeKernels
from support.planning_networks import NetworkKernels
from support.planning_reductions import ReductionKernels

IN_FLOAT64 = _NumpyMath(np.dtype(np.float64), np.dtype(np.float64))


def poisoned(size):
    """Return `size` aligned bytes of NaN."""
    raw = np.full(size + 256, FILLER, np.uint8)
    start = -address_of(raw) % 256
    return raw[start : start + size]


def _bits(value):
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else value


def _number(scalar):
    return complex(*scalar) if scalar.imag else scalar.real


class Machine:
    """Memory as (low, high, is writable) regions, and the launch variables by name."""

    def __init__(self, regions, variables):
        self.regions = list(regions)
        self.variables = {name: _bits(value) for name, value in variables.items()}

    def run(self, plan):
        scratch = poisoned(plan.scratch_bytes)
        self.variables[SCRATCH] = start = address_of(scratch)
        self.regions.append((start, start + plan.scratch_bytes, True))
        for step in plan.steps:
            self.read = []
            with np.errstate(all="ignore"):
                if isinstance(step, KernelStep):
                    _Kernel(self, step).run()
                else:
                    _call_library(self, step)

    def bound(self, argument):
        """Return an argument, or a structure of them, as a launch would fill it in."""
        if isinstance(argument, Mapping):
            return SimpleNamespace(**{name: self.bound(each) for name, each in argument.items()})
        if isinstance(argument, tuple):
            return getattr(argument, "_make", tuple)(map(self.bound, argument))
        if isinstance(argument, TensorMap):
            address, *axes = self.bound((argument.address, argument.shape, argument.strides))
            return dataclasses.replace(argument, address=address, shape=axes[0], strides=axes[1])
        constant, terms = as_sum(argument)
        bits = constant + sum(resolved(term, self.variables) for term in terms)
        is_double = isinstance(argument, float | Double)
        return struct.unpack("d", struct.pack("q", bits))[0] if is_double else bits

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
                place = address_of(other), other.shape, other.strides
                is_same = place == (address, shape, strides)
                assert is_same or not np.shares_memory(view, other), "a step races with itself"
        else:
            self.read.append(view)
        return view


def _call_library(machine, step):
    gemm, at = step.gemm.at(machine.variables), machine.bound(step.addresses)
    alpha, beta = map(_number, machine.bound((step.alpha, step.beta)))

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
    if has_blocks := gemm.scaling == lt.MatrixScale.BLK128x128_32F:
        assert (gemm.m % 4, gemm.n % 4, gemm.batches) == (0, 0, 1)
        blocks, down = np.arange(gemm.k) // 128, np.arange(gemm.m) // 128
        count, pitch = blocks[-1] + 1, blocks[-1] // 4 * 4 + 4
        of_a = vector(at.a_scale, (down[-1] + 1) * pitch, float32).reshape(-1, pitch)
        a = a * of_a[down][:, blocks].T
        b = b * vector(at.b_scale, count * gemm.n, float32).reshape(count, -1)[blocks]
    total = (a.mT if gemm.transa else a) @ (b.mT if gemm.transb else b)
    assert total.shape[1:] == gemm.d[1:3] == gemm.c[1:3]
    if step.algorithm is None:
        assert (at.c, gemm.c, gemm.epilogue) == (at.d, gemm.d, lt.Epilogue.DEFAULT)
    if gemm.a.dtype.itemsize == 1:
        assert (gemm.transa, gemm.transb, gemm.k % 16, gemm.d.rows % 16) == (True, False, 0, 0)
        assert min(gemm.a.alignment, gemm.b.alignment, gemm.d.alignment) == 16
    if gemm.scaling is not None and not has_blocks:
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


def _require_whole_vectors(matrix, width):
    *axes, (length, step) = zip(matrix.shape, matrix.strides, strict=True)
    starts = (address_of(matrix), *(stride for size, stride in axes if size > 1))
    assert width == 1 or (step == matrix.itemsize and length % width == 0)
    assert width == 1 or not any(start % (width * matrix.itemsize) for start in starts)


class _Kernel(CodeKernels, NetworkKernels, ReductionKernels):
    """One launch. Each method without an underscore stands for the `.cu` file of its name."""

    def __init__(self, machine, step):
        self.machine, self.step, self.formula = machine, step, step.kernel.formula
        self.k = SimpleNamespace(**dict(step.kernel.constants))
        self.p = machine.bound(step.arguments)
        self.extent = self.p.extent
        assert self.extent.batches == np.prod(self.extent.batch_shape)
        self.activation = self.formula.activation if self.formula else IDENTITY
        self.z_columns = self.extent.columns * self.activation.branches

    def run(self):
        grid, block = self.step.shape.grid, self.step.shape.block
        assert min(*grid, *block) >= 1
        assert max(grid[1:]) <= 65535
        assert np.prod(block) <= self.k.THREADS
        getattr(self, self.step.kernel.name)()

    def _view(self, matrix, dtype, rows=None, columns=None, *, writes=False, in_vectors=True):
        rows = self.extent.rows if rows is None else rows
        columns = self.extent.columns if columns is None else columns
        shape = (*self.extent.batch_shape, rows, columns)
        strides = (*matrix.batch_strides, matrix.row_stride, matrix.column_stride)
        if all(shape):
            self.machine.require_owned(matrix.begin, matrix.end)
            if in_vectors and self.k.ALIGNED:
                starts = [s for n, s in zip(shape[:-1], strides, strict=False) if n > 1]
                assert not any(n % 16 for n in (matrix.data, *starts)), "a row is not aligned"
                assert matrix.column_stride == np.dtype(dtype).itemsize
                assert columns % getattr(self.k, "VECTOR_WIDTH", 1) == 0
        return self.machine.array(matrix.data, shape, strides, dtype, writes=writes)

    def _padded(self, dtype, rows, columns):
        source = self._view(self.p.source, dtype, rows, columns)
        values = np.zeros((*source.shape[:-2], self.extent.rows, self.extent.columns), dtype)
        values[..., :rows, :columns] = source
        return values

    def _signs(self, matrix, *, writes=False):
        columns = -(-self.extent.columns // 8)
        return self._view(matrix, np.uint8, None, columns, writes=writes, in_vectors=False)

    def _function(self, holder):
        """Return the reference's activation, with the parameters that are fields of `holder`."""
        parameters = [getattr(holder, name).real for name in self.activation.parameters]
        name = self.activation.name
        return function_of((name, *parameters) if parameters else name)

    def _epilogue(self, z, *, in_vectors=True):
        e, types, result = self.p.epilogue, dict(self.formula.operands), self.formula.result

        def operand(name, columns=self.z_columns, *, writes=False):
            matrix, is_per_row = getattr(e, name), name in self.formula.per_row
            columns, vectors = (1, False) if is_per_row else (columns, in_vectors)
            return self._view(matrix, types[name], None, columns, writes=writes, in_vectors=vectors)

        def addend(name, columns=self.z_columns):
            return widen(operand(name, columns).astype(result))

        if "row_scale" in types:
            z = z * operand("row_scale", 1)
        if "column_scale" in types:
            z = z * operand("column_scale")
        if "alpha" in types:
            z = z * _number(e.alpha)
        if "c" in types:
            z = z + _number(e.beta) * addend("c")
        if "bias" in types:
            z = z + addend("bias")
        y, values = z[..., : self.extent.columns], []
        if isinstance(self.activation, TracedActivation | Gradient):
            values = self._parameters(e, lambda name: operand(name, None))
            y = self.activation.forward(IN_FLOAT64, self._branches(z), values) + np.zeros_like(y)
        elif self.activation is not IDENTITY:
            y = self._function(e).value(y)
            y = y * z[..., self.extent.columns :] if self.activation.gated else y
        if "residual" in types:
            y = y + addend("residual", None)
        if "saved_z" in types:
            saved = values_to_save(IN_FLOAT64, self.activation, result, self._branches(z), values)
            operand("saved_z", writes=True)[...] = np.concatenate(
                [np.broadcast_to(s, y.shape) for s in saved], -1
            )
        if "saved_signs" in types:
            signs = ~(z.astype(result) <= 0)
            self._signs(e.saved_signs, writes=True)[...] = np.packbits(signs, -1, "little")
        if "reduced" in types:
            self._reduce_groups(y)
        elif "out" in types:
            operand("out", None, writes=True)[...] = y

    def _branches(self, z):
        return np.split(z, self.activation.branches, axis=-1)

    def _parameters(self, holder, array_of):
        arrays, names = self.activation.array_parameters, self.activation.parameters
        return [widen(array_of(n)) if n in arrays else getattr(holder, n).real for n in names]

    def _require_row_vectors(self):
        for index, (name, _) in enumerate(self.formula.operands):
            if self.k.ROW_VECTORS >> index & 1:
                assert getattr(self.p.epilogue, name).row_stride == 0

    def _multiply(self, a, b, k, types, *, in_vectors=False):
        a = widen(self._view(a, types[0], None, k, in_vectors=in_vectors))
        return a @ widen(self._view(b, types[1], self.z_columns, k, in_vectors=in_vectors)).mT

    def reference(self):
        self._epilogue(self._multiply(self.p.a, self.p.b, self.p.k, (self.k.AType, self.k.BType)))

    def gemv(self):
        p, k = self.p, self.k
        e, (grid, block, *_) = self.extent, self.step.shape
        tall, few = (e.rows, e.columns) if k.TALL_IS_A else (e.columns, e.rows)
        assert few <= k.FEW
        assert grid[0] * block[2] * 8 * k.TILES >= tall * self.z_columns // e.columns
        assert grid[1] >= e.batches
        a, b = (p.tall, p.few) if k.TALL_IS_A else (p.few, p.tall)
        product = self._multiply(a, b, p.k, [k.Source] * 2, in_vectors=True)
        self._epilogue(product, in_vectors=False)

    def _factors(self):
        p, rows = self.p, (self.extent.rows, self.z_columns)
        return [
            self._view(matrix, self.k.Source, count, p.k, in_vectors=False)
            for matrix, count in zip((p.a, p.b), rows, strict=True)
        ]

    def direct(self):
        p, k, e = self.p, self.k, self.extent
        (blocks, _, _), (lanes, items, warps) = self.step.shape.grid, self.step.shape.block
        assert blocks * items >= e.batches * -(-e.rows // k.TILE_M) * -(-e.columns // k.TILE_N)
        assert (lanes * items * warps, lanes * warps > 1) == (k.THREADS, k.IS_SLICED)
        assert p.k % k.DEPTH == 0
        a, b = self._factors()
        for matrix, along_k, down in ((a, k.A_ALONG_K, k.A_DOWN), (b, k.B_ALONG_K, k.B_DOWN)):
            _require_whole_vectors(*((matrix, k.DEPTH) if along_k else (matrix.mT, down)))
        assert e.columns % k.B_DOWN == 0
        product = widen(a) @ widen(b).mT
        if k.IS_IN_PARTS:
            product[1:] = 0  # any split of the sum will do
        self._epilogue(product)

    def _multiply_panels(self):
        k, e, (a, b) = self.k, self.extent, self._factors()
        for matrix, is_k_major, width in ((a, k.A_K_MAJOR, k.A_WIDTH), (b, k.B_K_MAJOR, k.B_WIDTH)):
            _require_whole_vectors(matrix if is_k_major else matrix.mT, width)
        assert k.B_K_MAJOR or e.columns % k.B_WIDTH == 0
        return widen(a) @ widen(b).mT

    def tiled(self):
        k, e = self.k, self.extent
        tiles = e.batches * -(-e.rows // k.TILE_M) * -(-self.z_columns // k.TILE_N)
        assert self.step.shape.grid[0] >= tiles
        assert self.step.shape.shared_bytes == k.SHARED_BYTES <= 99 << 10
        assert e.columns % k.VECTOR_WIDTH == 0
        self._epilogue(self._multiply_panels())

    def sum_parts(self):
        p = self.p
        starts = (p.parts.data + part * p.part_stride for part in range(p.count))
        parts = (
            self._view(p.parts._replace(data=start), self.k.Accumulator, None, self.z_columns)
            for start in starts
        )
        self._epilogue(sum(map(widen, parts)))

    def small_k(self):
        grid, block, *_ = self.step.shape
        assert grid[0] * block[0] * self.k.VECTOR_WIDTH >= self.extent.columns
        self._epilogue(self._multiply(self.p.a, self.p.b, self.k.K, [self.k.Source] * 2))

    def small_k_mma(self):
        assert self.p.k <= 32 * self.k.K_STEPS
        assert self.step.shape.grid[0] * 32 * self.k.GROUPS >= self.extent.columns
        self._epilogue(self._multiply(self.p.a, self.p.b, self.p.k, [self.k.Source] * 2))

    def _tensor(self, tensor_map):
        """Return what a map describes, with the extent's batch axes. It must be valid."""
        address, dtype, shape, strides, box, swizzle, _ = dataclasses.astuple(tensor_map)
        assert not any(n % 16 or n < 0 for n in (address, *strides)), "TMA cannot address it"
        assert max(box) <= 256
        assert box[-1] * dtype.itemsize == swizzle <= 128 or (swizzle, dtype) == (0, np.uint64)
        array = self.machine.array(address, shape, (*strides, dtype.itemsize), dtype)
        return array.reshape(*self.extent.batch_shape, *shape[-2:])

    def presplit(self):
        """Each group's stage gets its 8 by 32 values as float32, in place of their parts."""
        p, k, e = self.p, self.k, self.extent
        assert self.step.shape.grid[0] * self.step.shape.block[1] >= p.groups * p.steps
        blocks = np.prod(self.step.shape.grid)
        self.machine.array(p.unsafe, (blocks,), (1,), np.uint8, writes=True)[...] = 0
        branches, batch = p.groups // p.branch_groups, e.batch_shape
        b = self._view(p.b, k.Source, branches * e.rows).reshape(*batch, branches, e.rows, -1)
        if k.IS_COMPLEX:
            blocks = [np.stack(row, -1) for row in ((b.real, -b.imag), (b.imag, b.real))]
            b = np.stack(blocks, -3).reshape(*batch, 1, 2 * e.rows, -1)
        padded = np.zeros((*batch, branches, 8 * p.branch_groups, 32 * p.steps), float32)
        padded[..., : b.shape[-2], : b.shape[-1]] = b
        stages = padded.reshape(*batch, p.groups, 8, p.steps, 32).swapaxes(-3, -2)
        words = p.steps * 64 * k.PARTS
        parts = self._view(p.parts, np.uint64, p.groups, words, writes=True, in_vectors=False)
        parts.view(float32).reshape(*batch, p.groups, p.steps, -1, 32)[..., :8, :] = stages

    def _presplit_weight(self, k):
        parts, batch = self._tensor(self.p.b).copy().view(float32), self.extent.batch_shape
        stages = parts.reshape(*batch, parts.shape[-2], -1, 4 * self.k.PARTS, 32)[..., :8, :]
        b = stages.swapaxes(-3, -2).reshape(
            *batch, -1, 8 * self.p.branch_groups, stages.shape[-3] * 32
        )
        assert self.p.unsafe % 16 == self.p.unsafe_bytes % 16 == 0
        assert not self.machine.array(self.p.unsafe, (self.p.unsafe_bytes,), (1,), np.uint8).any()
        assert not b[..., k:].any(), "the padding is not zero"
        return b[..., : self.extent.columns, :k].reshape(*batch, self.z_columns, k)

    def hopper(self):
        p, k, shape = self.p, self.k, self.step.shape
        assert shape.grid[0] % shape.cluster[0] == p.band_height % shape.cluster[0] == 0
        assert shape.shared_bytes <= 227 << 10
        assert p.a.dtype.itemsize == k.Source.itemsize
        assert p.b.dtype == (np.uint64 if k.IS_PRESPLIT else k.Source)
        assert p.a.dtype == k.Source or p.a.dtype in FLOAT8S
        assert p.a.rounds_to_tf32 == p.b.rounds_to_tf32 == (k.Source == float32 and k.PARTS == 1)
        a = self._tensor(p.a) if k.A_IS_K_MAJOR else self._tensor(p.a).mT
        length = a.shape[-1] if k.SPLITS_K else p.k
        b = self._presplit_weight(length) if k.IS_PRESPLIT else self._tensor(p.b)
        b = b if k.B_IS_K_MAJOR else b.mT
        assert (a.shape[-2:], b.shape[-2:]) == (
            (self.extent.rows, length),
            (self.z_columns, length),
        )
        if k.SPLITS_K:
            assert (p.k * k.Source.itemsize % 128, len(a) * p.k >= length) == (0, True)
            splits = np.arange(len(a)).reshape(-1, *[1] * (a.ndim - 1))
            a, b = (np.where(np.arange(length) // p.k == splits, widen(each), 0) for each in (a, b))
        assert k.B_IS_K_MAJOR or not self.activation.gated or self.extent.columns % 8 == 0
        self._require_row_vectors()
        for index, (name, dtype) in enumerate(self.formula.operands):
            is_vector = k.ROW_VECTORS >> index & 1 or name in self.formula.per_row
            if name in ("c", "residual") and not is_vector:
                self._view(getattr(p.epilogue, name), dtype)  # checks what ALIGNED promises
        inputs = (getattr(p.epilogue, name, None) for name in ("c", "bias", "residual"))
        reads_out = any(each and each.data == p.epilogue.out.data for each in inputs)
        assert p.keeps_tiles_apart == (reads_out or hasattr(p, "partials"))
        assert not k.HOLDS_ADDEND or self.extent.columns % 8 == 0, "a branch is not aligned"
        if k.STORES_BY_TMA:
            width = self.extent.columns * self.formula.result.itemsize
            starts = [p.epilogue.out.data]
            if z := getattr(p.epilogue, "saved_z", None):
                starts += (z.data + branch * width for branch in range(self.activation.branches))
            assert [each.address for each in p.stores] == starts
            assert {each.shape[-2:] for each in p.stores} == {self.extent[:2]}
            assert not any(n % 16 for each in p.stores for n in (each.address, *each.strides))
        self._epilogue(widen(a) @ widen(b).mT, in_vectors=False)

    def apply_epilogue(self):
        if self.k.HAS_PRODUCT:
            self._epilogue(widen(self._view(self.p.product, self.k.Source, None, self.z_columns)))
        else:
            self._epilogue(np.zeros((*self.extent.batch_shape, self.extent.rows, self.z_columns)))

    def copy(self):
        values = self._padded(self.k.Source, self.p.source_rows, self.p.source_columns)
        self._view(self.p.out, self.k.Result, writes=True)[...] = values.astype(self.k.Result)

    def split_float32(self):
        values = self._padded(float32, self.p.source_rows, self.p.source_columns)
        high = values.astype(bfloat16)
        for name, part in (("high", high), ("cross", high), ("low", values - high.astype(float32))):
            self._view(getattr(self.p, name), bfloat16, writes=True)[...] = part

    def _gradients(self, z, dy):
        p, types, result = self.p, dict(self.formula.array_types), self.formula.result
        if isinstance(self.activation, TracedActivation) or self.activation in FROM_OUTPUT.values():
            values = self._parameters(
                p, lambda n: self._view(getattr(p, n), types[n], in_vectors=False)
            )
            dz = gradients_from_saved(IN_FLOAT64, self.activation, result, z, dy, values)
            return [branch + np.zeros_like(dy) for branch in dz]
        if self.activation.gated and result == float16:
            z = [*map(IN_FLOAT64.expand_range, z)]
        function = self._function(p)
        dz = dy * function.derivative(z[0])
        return [dz * z[1], dy * function.value(z[0])] if self.activation.gated else [dz]

    def activation_backward(self):
        p, k, columns, result = self.p, self.k, self.extent.columns, self.formula.result
        dz = dy = widen(self._view(p.dy, k.Source))
        if k.HAS_SIGNS or k.HAS_Z:
            if k.HAS_SIGNS:
                z = widen(np.unpackbits(self._signs(p.saved), -1, columns, "little"))
            else:
                z = widen(self._view(p.saved, result, None, self.z_columns))
            dz = np.concatenate(self._gradients(self._branches(z), dy), axis=-1)
        if k.WRITES_DZ:
            self._view(p.dz, result, None, self.z_columns, writes=True)[...] = dz
        if p.sums.data:
            parts = self.step.shape.grid[1]
            sums = self._view(p.sums, k.Total, parts, self.z_columns, writes=True, in_vectors=False)
            totals = np.array([rows.sum(axis=0) for rows in np.array_split(dz[0], parts)])
            totals *= _number(p.scale)
            sums[...] = widen(sums) + totals if p.accumulate else totals
