"""`Quantized.from_gptq` and `Quantized.from_awq`."""

import pickle
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest

import fuselt
from support import (
    HALF,
    REAL,
    Arena,
    assert_equal,
    assert_within,
    bfloat16,
    each,
    expect_linear,
    fetch,
    float16,
    float32,
    integers,
    normal,
    on,
    same_bits,
    widen,
)

from_gptq, from_awq = fuselt.Quantized.from_gptq, fuselt.Quantized.from_awq

KINDS = ["gptq_v1", "gptq_v2", "gptq_reordered", "gptq_without_g_idx", "awq"]
AWQ_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # those that a word holds, from its low end


def words(*rows):
    return np.array(rows, np.uint32).view(np.int32)


def pack(codes, places=range(8)):
    """Put each eight codes of the last axis in a word. A code of -1 borrows from the next."""
    eights = codes.reshape(len(codes), -1, 8)
    total = sum(eights[..., place] * 16**nibble for nibble, place in enumerate(places))
    return (total % 2**32).astype(np.uint32).view(np.int32)


class Checkpoint(NamedTuple):
    kind: str
    tensors: dict
    values: np.ndarray  # (N, K), in float64

    def load(self, backend, layout="c"):
        arena = Arena(backend, self.tensors, dict.fromkeys(self.tensors, layout))
        weight = self.read(**arena.arrays)
        arena.assert_unchanged()
        return weight

    def read(self, **tensors):
        if self.kind == "awq":
            return from_awq(**tensors)
        return from_gptq(**tensors, version=2 if self.kind == "gptq_v2" else 1)


def checkpoint(kind, k=256, n=24, group_size=64, dtype=float16):
    """Return a random layer, whose values are exact in every type."""
    rng = np.random.default_rng(0)
    g_idx = np.arange(k, dtype=np.int32) // group_size
    if kind == "gptq_reordered":
        g_idx = rng.permutation(g_idx)
    grid = (g_idx.max() + 1, n)
    codes, zeros = rng.integers(0, 16, (k, n)), rng.integers(0, 16, grid)
    scales = rng.choice([-3, 1, 2, 3, 5, 8], grid) / 128  # some tools make negative ones
    if kind == "awq":
        tensors = {"qweight": pack(codes, AWQ_OUTPUTS), "qzeros": pack(zeros, AWQ_OUTPUTS)}
    else:
        tensors = {"qweight": pack(codes.T).T, "qzeros": pack(zeros - (kind != "gptq_v2"))}
    tensors["scales"] = scales.astype(dtype)
    if kind not in ("awq", "gptq_without_g_idx"):
        tensors["g_idx"] = g_idx
    return Checkpoint(kind, tensors, ((codes - zeros[g_idx]) * scales[g_idx]).T)


def check(backend, stored, group_size, layout="c"):
    weight, scales = stored.load(backend, layout), stored.tensors["scales"]
    assert (weight.format, weight.shape) == ("int4", stored.values.shape)
    assert (weight.dtype, weight.block) == (scales.dtype, (1, group_size))
    for array in (weight.data, weight.scale, weight.zero_point):
        assert isinstance(array, backend.xp.ndarray)
        assert array.flags.c_contiguous
    assert same_bits(weight.scale, scales.T)
    assert_equal(weight.dequantize(), stored.values)
    return weight


@on("host", "auto")
def test_gptq_words(backend):
    qweight = words([0x76543210, 0xFEDCBA98, 0, 0, 0, 0, 0, 0xF000000A])
    scales = np.array([[1, 2, 1, 1, 1, 1, 1, 0.5]], float16)
    tensors = backend.put_all(qweight, words([0x70000031]), scales)
    for version, less in [(1, 1), (2, 0)]:
        weight = from_gptq(*tensors, version=version)
        assert_equal(weight.zero_point, np.array([[1, 3, 0, 0, 0, 0, 0, 7]]).T + less)
        assert fetch(weight.data)[0].tolist() == [0x10, 0x32, 0x54, 0x76]
    values = fetch(from_gptq(*tensors).dequantize())
    assert values[0].tolist() == [-2, -1, 0, 1, 2, 3, 4, 5]
    assert values[1].tolist() == [8, 10, 12, 14, 16, 18, 20, 22]
    assert values[7].tolist() == [1, -4, -4, -4, -4, -4, -4, 3.5]


@on("host", "auto")
def test_awq_words(backend):
    qweight, qzeros = words([0x75316420], [0xFDB9ECA8]), words([0x00030010])
    weight = from_awq(*backend.put_all(qweight, qzeros, np.full((1, 8), 2, float16)))
    assert_equal(weight.zero_point, np.array([[0, 3, 1, 0, 0, 0, 0, 0]]).T)
    assert fetch(weight.data)[:, 0].tolist() == [0x80, 0x91, 0xA2, 0xB3, 0xC4, 0xD5, 0xE6, 0xF7]
    assert_equal(fetch(weight.dequantize())[:4], [[0, 16], [-4, 12], [2, 18], [6, 22]])


@on("host", "auto")
def test_in_version_1_a_zero_point_of_0_has_borrowed_from_the_next(backend):
    qzeros = words([0x7777776F], [0xF7777777], [0xEEEEEEEF], [0xEEEEEEEE])
    tensors = backend.put_all(np.zeros((4, 8), np.int32), qzeros, np.ones((4, 8), float16))
    expected = [[0] + [8] * 7, [8] * 7 + [0], [0] * 8, [15] * 8]
    assert fetch(from_gptq(*tensors).zero_point).T.tolist() == expected


@on("host", "auto")
def test_reordered_columns_are_sorted_stably(backend):
    g_idx = np.array([1, 0, 0, 1, 1, 0, 1, 0], np.int32)
    scales = np.array([[1] * 8, [10] * 8], float32)
    tensors = backend.put_all(words([0x76543210] * 8), words([0], [0]), scales, g_idx)
    weight = from_gptq(*tensors, version=2)
    assert same_bits(weight._order, np.array([1, 2, 5, 7, 0, 3, 4, 6], np.int32))
    assert_equal(weight.data, [0x21, 0x75, 0x30, 0x64])
    assert_equal(weight.dequantize(), [0, 1, 2, 30, 40, 5, 60, 7])


@each("dtype", REAL)
@each("kind", KINDS)
@on("host", "auto")
def test_scales_keep_their_type(backend, kind, dtype):
    weight = check(backend, checkpoint(kind, dtype=dtype), 64)
    assert (weight._order is not None) == (kind == "gptq_reordered")


@each("sizes", [(576, 128), (272, 128), (88, 32), (480, 96), (200, 200), (16, 2), (8, 8)])
@each("kind", KINDS)
@on("host", "auto")
def test_group_sizes(backend, kind, sizes):
    k, size = sizes
    check(backend, checkpoint(kind, k, 8, size), size)


@each("sizes", [(960, 128), (2880, 128), (448, 128), (4096, 32), (1152, 192)])
def test_without_g_idx_a_power_of_two_comes_first(sizes):
    k, size = sizes
    assert from_gptq(**checkpoint("gptq_without_g_idx", k, 8, size).tensors).block == (1, size)


@each("sizes", [(960, 128), (448, 128), (96, 64), (576, 192), (192, 96)])
def test_for_awq_too_unless_equal_groups_have_a_usual_size(sizes):
    k, size = sizes
    assert from_awq(**checkpoint("awq", k, 8, size).tensors).block == (1, size)


@each("sizes", [(576, 192), (576, 256), (960, 120), (1000, 96)])
@each("kind", ["gptq_v1", "gptq_reordered"])
@on("host", "auto")
def test_g_idx_settles_the_group_size(backend, kind, sizes):
    k, size = sizes
    check(backend, checkpoint(kind, k, 8, size), size)


@each("layout", ["transposed", "odd", "stepped", "reversed", "shifted_1"])
@each("kind", ["gptq_v1", "gptq_reordered", "awq"])
@on("host", "auto")
def test_layouts(backend, kind, layout):
    check(backend, checkpoint(kind, dtype=bfloat16), 64, layout)


@on("host", "auto")
def test_other_integer_types(backend):
    stored = checkpoint("gptq_reordered")
    for name in ("qweight", "qzeros"):
        stored.tensors[name] = stored.tensors[name].view(np.uint32)
    for dtype in (np.int64, np.uint64, np.uint8):
        stored.tensors["g_idx"] = stored.tensors["g_idx"].astype(dtype)
        check(backend, stored, 64)


@each("kind", ["gptq_v2", "gptq_reordered", "awq"])
@on("host", "auto")
def test_a_layer_that_is_repacked_in_several_bands(backend, kind):
    check(backend, checkpoint(kind, 2176, 1000, 128), 128)


@each("kind", ["gptq_v2", "gptq_reordered", "awq"])
def test_temporaries_are_small(kind):
    k, n = 8192, 8192
    stored = checkpoint(kind, k, 8, 128)
    tensors = {name: np.tile(array, n // 8) for name, array in stored.tensors.items()}
    tensors |= {name: array for name, array in stored.tensors.items() if name == "g_idx"}
    tracemalloc.start()
    try:
        weight = stored.read(**tensors)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * weight.data.nbytes


@each("kind", ["gptq_v2", "awq"])
def test_the_weight_shares_no_memory_with_the_tensors(kind):
    stored = checkpoint(kind, 8, 8, 8)  # so that the transposes are contiguous already
    weight = stored.read(**stored.tensors)
    for array in stored.tensors.values():
        array[...] = 0
    assert_equal(weight.dequantize(), stored.values)


@each("kind", ["gptq_reordered", "awq"])
@on("auto")
def test_other_frameworks_tensors(backend, kind):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    stored = checkpoint(kind)
    weight = stored.read(**{name: Foreign(backend.put(a)) for name, a in stored.tensors.items()})
    assert isinstance(weight.data, backend.xp.ndarray)
    assert_equal(weight.dequantize(), stored.values)


@each("dtype", [*HALF, float32])
@each("kind", ["gptq_v1", "gptq_reordered", "awq"])
@on("host", "auto")
def test_products(backend, kind, dtype):
    stored = checkpoint(kind, 576, 40, 128, dtype)
    weight, bias = stored.load(backend), normal((40,), dtype)
    prepared = fuselt.Linear(weight, backend.put(bias), activation="relu")
    for rows in (1, 70):
        x = integers((rows, 576), dtype, rows)
        expected = expect_linear(x, stored.values.astype(dtype), bias, activation="relu")
        x, b = backend.put_all(x, bias)
        assert_within(fuselt.linear(x, weight, b, activation="relu"), expected)
        assert_within(prepared(x), expected)


@each("dtype", HALF)
@each("kind", ["gptq_v1", "gptq_reordered", "awq"])
@on("host", "auto")
def test_pickling(backend, kind, dtype):
    stored = checkpoint(kind, 576, 40, 128, dtype)
    weight = stored.load(backend)
    prepared, x = fuselt.Linear(weight), backend.put(normal((3, 576), dtype))
    weight_copy, prepared_copy = pickle.loads(pickle.dumps((weight, prepared)))
    assert (weight_copy.block, weight_copy.dtype) == ((1, 128), dtype)
    assert_equal(weight_copy.dequantize(), stored.values)
    assert_equal(prepared_copy.weight.dequantize(), stored.values)
    assert same_bits(prepared_copy(x), prepared(x))


def blanks(backend, qweight, qzeros, scales):
    """Return tensors of these shapes."""
    arrays = np.zeros(qweight, np.int32), np.zeros(qzeros, np.int32), np.ones(scales, float16)
    return backend.put_all(*arrays)


@on("host", "auto")
def test_inconsistent_shapes_are_named(backend):
    gptq, awq = r"4-bit GPTQ.*\(K / 8, N\)", r"4-bit AWQ.*\(K, N / 8\)"
    for load, shapes, message in [
        (from_gptq, [(256, 4), (2, 4), (2, 32)], "use Quantized.from_awq"),
        (from_awq, [(32, 32), (2, 4), (2, 32)], "use Quantized.from_gptq"),
        (from_gptq, [(16, 32), (2, 2), (2, 32)], f"2 bits.*{gptq}"),
        (from_gptq, [(24, 32), (2, 3), (2, 32)], f"3 bits.*{gptq}"),
        (from_gptq, [(64, 32), (2, 8), (2, 32)], f"8 bits.*{gptq}"),
        (from_awq, [(256, 8), (2, 8), (2, 32)], f"8 bits.*{awq}"),
        (from_awq, [(64, 32), (64, 1), (64, 8)], f"GEMV.*{awq}"),
        (from_gptq, [(32, 40), (2, 4), (2, 32)], gptq),
        (from_gptq, [(32, 32), (3, 4), (2, 32)], gptq),
        (from_gptq, [(32, 32), (2, 32), (2, 32)], gptq),
        (from_gptq, [(32, 32), (2, 4), (32, 2)], gptq),
        (from_gptq, [(32, 32), (1, 4), (32,)], gptq),
        (from_gptq, [(2, 32, 32), (2, 4), (2, 32)], gptq),
        (from_gptq, [(0, 32), (2, 4), (2, 32)], gptq),
        (from_awq, [(256, 5), (2, 4), (2, 32)], awq),
        (from_gptq, [(72, 8), (3, 1), (3, 8)], "192 and of 256; pass g_idx"),
        (from_gptq, [(125, 8), (11, 1), (11, 8)], "1000 inputs.*11.*pass g_idx"),
        (from_gptq, [(1, 8), (9, 1), (9, 8)], "8 inputs.*9"),
        (from_awq, [(1000, 1), (11, 1), (11, 8)], "1000 inputs.*11"),
        (from_gptq, [(9, 8), (8, 1), (8, 8)], "groups of 9.*even"),
        (from_awq, [(72, 1), (8, 1), (8, 8)], "groups of 9.*even"),
        (from_awq, [(129, 1), (2, 1), (2, 8)], "129 inputs.*even"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            load(*blanks(backend, *shapes))
        for name, shape in zip(("qweight", "qzeros", "scales"), shapes, strict=True):
            assert f"{name} has shape {shape}" in str(caught.value)


@on("host", "auto")
def test_a_wrong_g_idx(backend):
    tensors = blanks(backend, (2, 8), (3, 1), (3, 8))
    for g_idx, message in [
        (np.zeros(15, int), r"g_idx has shape \(15,\).*shape \(16,\)"),
        (np.zeros((1, 16), int), r"g_idx has shape \(1, 16\).*shape \(16,\)"),
        (np.arange(16) // 4, "from 0 to 3.*from 0 to 2"),
        (np.arange(16) // 6 - 1, "from -1 to 1.*from 0 to 2"),
        (np.repeat([0, 1, 2], [6, 4, 6]), "6 inputs in group 0 and 4 in group 1"),
        (np.repeat([2, 1, 0], [8, 4, 4]), "4 inputs in group 0 and 8 in group 2"),
        (np.arange(16) // 8, "8 inputs in group 0 and 0 in group 2"),
        (np.arange(16) // 7, "groups of 7.*even"),
    ]:
        with pytest.raises(ValueError, match=rf"scales has shape \(3, 8\).*{message}"):
            from_gptq(*tensors, backend.put(g_idx))


@each("kind", ["gptq_v1", "awq"])
@on("host", "auto")
def test_wrong_types(backend, kind):
    stored = checkpoint(kind)
    tensors = Arena(backend, stored.tensors).arrays
    wrong = {"qweight": np.int16, "qzeros": np.float32, "scales": np.int32, "g_idx": np.float32}
    for name, array in stored.tensors.items():
        converted = backend.put(np.zeros(array.shape, wrong[name]))
        with pytest.raises(TypeError, match=f"{name} has dtype {converted.dtype}"):
            stored.read(**tensors | {name: converted})
        with pytest.raises(TypeError, match=f"{name} is a list"):
            stored.read(**tensors | {name: widen(array).tolist()})


@each("version", [0, 3, "gptq_v2", None])
def test_an_unknown_version(version):
    with pytest.raises(ValueError, match=rf"version={version!r}.*1.*'gptq'.*2.*'gptq_v2'"):
        from_gptq(**checkpoint("gptq_v1").tensors, version=version)


@each("kind", ["gptq_v1", "awq"])
@on("auto")
def test_host_and_device_do_not_mix(backend, kind):
    stored = checkpoint(kind)
    tensors = Arena(backend, stored.tensors).arrays
    for name, array in stored.tensors.items():
        with pytest.raises(TypeError, match=rf"{name} is a NumPy array.*cupy.asarray"):
            stored.read(**tensors | {name: array})
