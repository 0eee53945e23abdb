"""Reading the 4-bit tensors of GPTQ and AWQ checkpoints.

Both put eight codes in each 32-bit word: GPTQ those of eight inputs, and AWQ those of eight
outputs. A layer is read only once, so NumPy repacks it, wherever its tensors are.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fuselt._dispatch.operands import are_on_host
from fuselt._dtypes import INT32, UINT8, Array
from fuselt._frameworks.foreign import as_array
from fuselt._operations.checks import require_real
from fuselt._operations.codes import pack_nibbles, unpack_nibbles
from fuselt._problem.sizes import ceil_div, ceil_power
from fuselt._problem.views import byte_span

_WORD = np.dtype(np.uint32)
_CODES_PER_WORD = 8
_ONE_IN_EACH_NIBBLE = 0x11111111
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word keeps each of its outputs, from its low end
_BAND_WORDS = 1 << 18  # repacked at a time, so that the temporaries stay small
_USUAL_MULTIPLE = 32  # of a group size that is not a power of two


class Int4Weight(NamedTuple):
    """An (N, K) weight in the layout of `Quantized`."""

    data: Array  # uint8, (N, K / 2)
    scale: Array  # (N, groups)
    zero_point: Array  # uint8, (N, groups)
    group_size: int
    order: Array | None  # int32, (K,): column j of `data` is column `order[j]` of the weight


def read_gptq(
    qweight: Array, qzeros: Array, scales: Array, g_idx: Array | None, version: int
) -> Int4Weight:
    """Check and repack the tensors of `Quantized.from_gptq`."""
    if version not in (1, 2):
        raise ValueError(
            f"version={version!r} is unknown; pass 1 if the checkpoint's format is 'gptq', "
            "or 2 if it is 'gptq_v2'"
        )
    given = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    tensors, device = _adopted(given if g_idx is None else given | {"g_idx": g_idx})
    _check_shapes(tensors, is_awq=False)
    k, order = len(tensors["qweight"]) * _CODES_PER_WORD, None
    if g_idx is None:
        group_size = _inferred_group_size(tensors, k, is_awq=False)
    else:
        group_size, order = _sorted_groups(tensors, k)

    zeros = _fetched(tensors["qzeros"]).view(_WORD)
    if version == 1:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
        zeros = zeros + _ONE_IN_EACH_NIBBLE
    zero_point = unpack_nibbles(np.ascontiguousarray(zeros).view(UINT8)).T
    data = _gptq_data(_fetched(tensors["qweight"]), order)
    scale = _fetched(tensors["scales"]).T.copy()
    return _placed(Int4Weight(data, scale, zero_point.copy(), group_size, order), device)


def read_awq(qweight: Array, qzeros: Array, scales: Array) -> Int4Weight:
    """Check and repack the tensors of `Quantized.from_awq`."""
    tensors, device = _adopted({"qweight": qweight, "qzeros": qzeros, "scales": scales})
    _check_shapes(tensors, is_awq=True)
    group_size = _inferred_group_size(tensors, len(tensors["qweight"]), is_awq=True)

    zero_point = _awq_codes(_fetched(tensors["qzeros"]))
    data = _awq_data(_fetched(tensors["qweight"]))
    scale = _fetched(tensors["scales"]).T.copy()
    return _placed(Int4Weight(data, scale, zero_point, group_size, None), device)


def _adopted(given: Mapping[str, Any]) -> tuple[dict[str, Array], Any]:
    """Return the tensors as arrays of the right types, and their GPU if they are on one."""
    tensors = {name: as_array(name, value) for name, value in given.items()}
    on_host = are_on_host(tensors)
    for name in ("qweight", "qzeros"):
        if (array := tensors[name]).dtype not in (INT32, _WORD):
            raise TypeError(
                f"{name} has dtype {array.dtype} and shape {array.shape}; pass it packed in int32, "
                "as the checkpoint holds it"
            )
    require_real("scales", tensors["scales"].dtype)
    if "g_idx" in tensors and tensors["g_idx"].dtype.kind not in "iu":
        raise TypeError(f"g_idx has dtype {tensors['g_idx'].dtype}; pass integers, such as int32")
    if on_host:
        return tensors, None
    device = tensors["qweight"].device
    for name, array in tensors.items():
        if array.device.id != device.id:
            raise ValueError(
                f"qweight is on GPU {device.id} but {name} is on GPU {array.device.id}; "
                "move them to one"
            )
    return tensors, device


def _inconsistent(tensors: Mapping[str, Array], explanation: str) -> ValueError:
    *first, last = (f"{name} has shape {array.shape}" for name, array in tensors.items())
    return ValueError(f"{', '.join(first)} and {last}{explanation}")


def _check_shapes(tensors: Mapping[str, Array], *, is_awq: bool) -> None:
    kind, packed = ("AWQ", "(K, N / 8)") if is_awq else ("GPTQ", "(K / 8, N)")
    remedy = (
        f"; pass the tensors of one 4-bit {kind} layer, of shapes {packed}, (groups, N / 8) "
        "and (groups, N)"
    )
    shapes = [tensors[name].shape for name in ("qweight", "qzeros", "scales")]
    if any(len(shape) != 2 or 0 in shape for shape in shapes):
        raise _inconsistent(tensors, remedy)
    (rows, width), (zero_rows, zero_width), (groups, n) = shapes
    if zero_rows != groups:
        raise _inconsistent(tensors, remedy)
    bits, spare = divmod(32 * zero_width, n)
    if not spare and bits != 4 and 2 <= bits <= 8 and width in (n, zero_width):
        raise _inconsistent(tensors, f", as for codes of {bits} bits{remedy}")
    if zero_width * _CODES_PER_WORD != n:
        raise _inconsistent(tensors, remedy)
    if width == (zero_width if is_awq else n):
        return
    if width in (n, zero_width):
        other = "GPTQ" if is_awq else "AWQ"
        raise _inconsistent(tensors, f", as in {other}; use Quantized.from_{other.lower()}")
    if is_awq and rows == groups:
        remedy = f", as in AWQ's GEMV layout and not its GEMM layout{remedy}"
    raise _inconsistent(tensors, remedy)


def _inferred_group_size(tensors: Mapping[str, Array], k: int, *, is_awq: bool) -> int:
    """Return the size that cuts `k` inputs into as many groups as there are scales."""
    groups = len(tensors["scales"])
    least = ceil_div(k, groups)
    power = ceil_power(least)  # no other power of two can fit
    power_fits, divides = (groups - 1) * power < k, k % groups == 0
    are_usual = divides and least % _USUAL_MULTIPLE == 0
    # Where both sizes are plausible, AWQ has no `g_idx` to ask, and its tools make equal groups.
    if (divides and (groups == 1 or least == power or not power_fits)) or (is_awq and are_usual):
        size = least
    elif not power_fits:
        remedy = "the tensors of one layer" if is_awq else "g_idx, or the tensors of one layer"
        raise _inconsistent(
            tensors,
            f", but {k} inputs make neither {groups} equal groups, nor {groups} whose size is a "
            f"power of two; pass {remedy}",
        )
    elif are_usual:
        raise _inconsistent(
            tensors,
            f", which fit groups of {least} and of {power}; pass g_idx, which is "
            f"arange({k}) // group_size if the checkpoint has none",
        )
    else:
        size = power
    _require_even(tensors, k, size)
    return size


def _require_even(tensors: Mapping[str, Array], k: int, group_size: int) -> None:
    if k % 2 or group_size % 2:
        raise _inconsistent(
            tensors,
            f", which make {k} inputs in groups of {group_size}, but int4 packs pairs of inputs; "
            "pass a layer in which both are even",
        )


def _sorted_groups(tensors: Mapping[str, Array], k: int) -> tuple[int, Array | None]:
    """Return the group size that `g_idx` shows, and the order that sorts it, if one is needed."""
    groups = len(tensors["scales"])
    if tensors["g_idx"].shape != (k,):
        raise _inconsistent(tensors, f"; pass a group for each input, in a g_idx of shape ({k},)")
    g_idx = _fetched(tensors["g_idx"])
    if g_idx.min() < 0 or g_idx.max() >= groups:
        raise _inconsistent(
            tensors,
            f", with values from {g_idx.min()} to {g_idx.max()}; pass this layer's g_idx, whose "
            f"values are from 0 to {groups - 1}",
        )
    sizes = np.bincount(g_idx.astype(np.intp), minlength=groups)
    size = int(sizes[0])
    is_wrong = sizes != size
    is_wrong[-1] = not 0 < sizes[-1] <= size
    if is_wrong.any():
        group = is_wrong.argmax()
        raise _inconsistent(
            tensors,
            f", which puts {size} inputs in group 0 and {sizes[group]} in group {group}; pass a "
            "whole layer, whose groups are equal but for a shorter last one",
        )
    _require_even(tensors, k, size)
    is_sorted = (g_idx[:-1] <= g_idx[1:]).all()
    return size, None if is_sorted else np.argsort(g_idx, kind="stable").astype(INT32)


def _bands(words: Array) -> Iterator[slice]:
    """Cut the columns of a matrix into runs of about `_BAND_WORDS` elements."""
    step = max(_BAND_WORDS // len(words), 1)
    return (slice(start, start + step) for start in range(0, words.shape[1], step))


def _gptq_data(qweight: Array, order: Array | None) -> Array:
    data = np.empty((qweight.shape[1], len(qweight) * _WORD.itemsize), UINT8)
    for band in _bands(qweight):
        pairs = qweight[:, band].T.copy().view(UINT8)  # a word's bytes are already in our order
        data[band] = pairs if order is None else pack_nibbles(unpack_nibbles(pairs).take(order, 1))
    return data


def _awq_codes(words: Array) -> Array:
    """Unpack and transpose words of shape (rows, N / 8), to codes of shape (N, rows)."""
    words = words.T.copy()
    codes = np.empty((len(words) * _CODES_PER_WORD, words.shape[1]), UINT8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[output::_CODES_PER_WORD] = (words >> 4 * nibble) & 15
    return codes


def _awq_data(qweight: Array) -> Array:
    k, width = qweight.shape
    data = np.empty((width * _CODES_PER_WORD, k // 2), UINT8)
    for band in _bands(qweight):
        rows = slice(band.start * _CODES_PER_WORD, band.stop * _CODES_PER_WORD)
        data[rows] = pack_nibbles(_awq_codes(qweight[:, band]))
    return data


def _fetched(array: Array) -> Array:
    """Return an array on the host. Moving it as bytes needs no kernel, whatever its type."""
    if isinstance(array, np.ndarray):
        return array
    import cupy

    before, length = byte_span(array.shape, array.strides, array.itemsize)
    with array.device:
        span = cupy.ndarray((length,), UINT8, array.data + -before).get()
    return np.ndarray(array.shape, array.dtype, span, before, array.strides)


def _placed(weight: Int4Weight, device: Any) -> Int4Weight:
    """Move a weight from the host to `device`, unless that is None."""
    if device is None:
        return weight
    import cupy

    def moved(array: Array) -> Array:
        result = cupy.empty(array.shape, array.dtype)
        cupy.ndarray((array.nbytes,), UINT8, result.data).set(array.reshape(-1).view(UINT8))
        return result

    with device:
        data, scale, zero_point = map(moved, (weight.data, weight.scale, weight.zero_point))
        order = None if weight.order is None else moved(weight.order)
        cupy.cuda.get_current_stream().synchronize()  # so that any stream may use the weight
    return Int4Weight(data, scale, zero_point, weight.group_size, order)
