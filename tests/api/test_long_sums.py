"""No term of a long sum is lost, at any of more than 2,000 lengths.

One of the library's algorithms drops the end of K when it splits the sum and K is just past a
multiple of 64, so the lengths crowd there. The data are -1, 0 and 1, which makes every sum exact.
"""

import numpy as np
import pytest

import fuselt
from fuselt._backends.direct import DirectConfig
from support import bfloat16, each, fetch, float16, float32, integers, on
from support.routes import assert_takes, on_direct, on_library

pytestmark = pytest.mark.slow

LONGEST = 70_000


def lengths(backend):
    """Return the lengths, longest first so that each allocation fits in the one before."""
    others = np.random.default_rng(0).integers(4000, LONGEST + 1, 750)
    others[150:] -= others[150:] % 8  # the affected kernels need a multiple of 8
    chosen = {*range(4040, LONGEST, 64), *range(4048, LONGEST, 192), *others.tolist(), 14088, 11528}
    chosen |= set(range(4056, LONGEST, 384))
    assert len(chosen) >= 2000
    return sorted(chosen, reverse=True)[:: 1 if backend.on_gpu else 200]


def prefix_products(a, b, ends):
    """Return `a[:, :k] @ b[:k]` for each `k` of `ends`, which fall."""
    a, b, rising = a.astype(float32), b.astype(float32), ends[::-1]
    steps = [a[:, i:j] @ b[i:j] for i, j in zip([0, *rising], rising, strict=False)]
    return np.cumsum(steps, axis=0)[::-1]


def wrong_lengths(results, exact, ends):
    wrong = (fetch(results) != exact.astype(results.dtype)).reshape(len(ends), -1).any(axis=1)
    return np.array(ends)[wrong].tolist()


@each(
    "case",
    [
        (float16, 1, 8, "c", 1),
        (bfloat16, 24, 32, "c", 1),  # too large for the kernels for few rows or columns
        (float16, 32, 24, "transposed", 3),
    ],
)
@on("host", "auto", "cublaslt", "gemm")
@pytest.mark.usefixtures("without_hopper_or_direct")
def test_every_k_of_a_layer(backend, case):
    check_every_k(backend, on_library, *case)


@each("tile", [None, "16x32/8"])
@on("auto")
def test_every_k_on_direct(backend, follow, tile):
    follow({"direct": DirectConfig(tile)})
    check_every_k(backend, on_direct, float16, 3, 8, "c", 1)


def check_every_k(backend, route, dtype, m, n, stored, stride):
    x, weight = integers((m, LONGEST), dtype, 1, limit=1), integers((n, LONGEST), dtype, 2, limit=1)
    bias, ends = integers((n,), dtype, 3), lengths(backend)[::stride]
    arrays = backend.put(x), backend.put(weight, stored), backend.put(bias)
    out = backend.blank((len(ends), m, n), dtype)
    for index, k in enumerate(ends):
        fuselt.linear(arrays[0][:, :k], arrays[1][:, :k], arrays[2], out=out[index])
    if backend.on_gpu:
        for k in (ends[0], ends[-1]):
            operands = arrays[0][:, :k], arrays[1][:, :k], arrays[2]
            plan = fuselt.explain(fuselt.linear, *operands, out=out[0])
            assert_takes(plan, route)
    exact = prefix_products(x, weight.T, ends) + bias.astype(float32)
    assert wrong_lengths(out, exact, ends) == []


@each("case", [(float16, float16, 1), (bfloat16, float32, 3)])
@on("host", "auto", "cublaslt", "gemm", "hopper")
def test_every_row_count_of_a_weight_gradient(backend, case):
    """Here neighbouring lengths share a plan, which must be checked against each of them."""
    dtype, gradient_dtype, stride = case
    x, dy = integers((LONGEST, 32), dtype, 1, limit=1), integers((LONGEST, 24), dtype, 2, limit=1)
    ends = lengths(backend)[::stride]
    inputs, seeds, weight, bias = backend.put_all(x, dy, x[:24], dy[0])
    dweight = backend.blank((len(ends), 24, 32), gradient_dtype)
    dbias = backend.blank((len(ends), 24), gradient_dtype)
    for index, rows in enumerate(ends):
        _, backward = fuselt.linear_vjp(inputs[:rows], weight, bias)
        backward(seeds[:rows], needs=("weight", "bias"), dweight=dweight[index], dbias=dbias[index])
    assert wrong_lengths(dweight, prefix_products(dy.T, x, ends), ends) == []
    assert (
        wrong_lengths(dbias, prefix_products(dy.T, np.ones((LONGEST, 1)), ends)[..., 0], ends) == []
    )


@on("host", "auto", "cublaslt", "gemm")
def test_batches_of_long_sums(backend):
    a = integers((2, 24, LONGEST), float16, 1, limit=1)
    b = integers((2, 24, LONGEST), float16, 2, limit=1)
    ends, (first, second) = lengths(backend)[::7], backend.put_all(a, b)
    out = backend.blank((len(ends), 2, 24, 24), float16)
    for index, k in enumerate(ends):
        fuselt.matmul(first[..., :k], second[..., :k].transpose(0, 2, 1), out=out[index])
    exact = np.stack([prefix_products(a[i], b[i].T, ends) for i in range(2)], axis=1)
    assert wrong_lengths(out, exact, ends) == []
