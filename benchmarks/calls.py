"""Generated calls of every ordinary kind, as plain data."""

import math
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

Layout: TypeAlias = np.ndarray  # of bytes, with no memory: only its shape and strides are read

TYPES = ["float16"] * 3 + ["bfloat16"] * 2 + ["float32"] * 4 + ["float64"] * 2
ALL_TYPES = [*TYPES, "complex64", "complex128"]
MOST_ELEMENTS, MOST_TERMS = 1 << 25, 1 << 35

ROWS = (1, 1, 2, 3, 4, 8, 13, 16, 32, 50, 64, 128, 200, 256, 512, 1000, 2048)
LAYERS = {
    "small": (32, 64, 96, 128, 256, 384, 512),
    "large": (768, 1024, 1536, 2048, 3072, 4096),
    "odd": (33, 77, 100, 250, 300, 500, 784, 1000, 1023, 2001),
}


class Call(NamedTuple):
    """`x` and `weight` make it `linear`, with `dy` its backward pass, and `a` and `b` `matmul`."""

    kind: str
    dtype: str
    operands: dict[str, Layout]
    activation: str | None = None

    def __str__(self) -> str:
        def described(layout: Layout) -> str:
            return "x".join(map(str, layout.shape)) + "'" * (not layout.flags.c_contiguous)

        arrays = (f"{name}={described(layout)}" for name, layout in self.operands.items())
        return " ".join(filter(None, (self.dtype, *arrays, self.activation)))


def dense(*shape: int) -> Layout:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)


def draw_size(random: Random, low: int, high: int, multiple: int = 1) -> int:
    """Draw a size whose logarithm is uniform, and round it to a multiple."""
    size = math.exp(random.uniform(math.log(low), math.log(high)))
    return max(1, round(size / multiple)) * multiple


def _matrix(random: Random, *shape: int, by_columns: float = 0.3) -> Layout:
    is_swapped = random.random() < by_columns
    return dense(*shape[:-2], shape[-1], shape[-2]).mT if is_swapped else dense(*shape)


def _activation(random: Random, dtype: str) -> str | None:
    return None if "complex" in dtype else random.choice([None, None, None, "relu", "gelu", "silu"])


def _sides(random: Random, *groups: str) -> list[int]:
    return random.choices(LAYERS[random.choice(groups or list(LAYERS))], k=2)


def _layer(random: Random, kind: str, x: Layout, n: int, **others: Layout) -> Call:
    dtype, bias = random.choice(ALL_TYPES), {"bias": dense(n)} if random.random() < 0.7 else {}
    operands = {"x": x, "weight": _matrix(random, n, x.shape[-1]), **bias, **others}
    return Call(kind, dtype, operands, _activation(random, dtype))


def _product(random: Random, kind: str, a: Layout, b: Layout, **others: Layout) -> Call:
    return Call(kind, random.choice(ALL_TYPES), {"a": a, "b": b, **others})


def plain_layer(random: Random) -> Call:
    k, n = _sides(random, group := random.choice(list(LAYERS)))
    x = _matrix(random, random.choice(ROWS), k, by_columns=0.2)
    return _layer(random, f"{group} layers", x, n)


def narrow_layer(random: Random) -> Call:
    sides = [
        random.choice([1, 2, 3, 5, 10, 16, 24, 100]),
        random.choice([64, 256, 784, 1024, 4096]),
    ]
    n, k = sides if random.random() < 0.7 else sides[::-1]
    return _layer(
        random, "narrow layers", _matrix(random, random.choice(ROWS), k, by_columns=0.1), n
    )


def strided_input(random: Random) -> Call:
    (k, n), batch, steps = (
        _sides(random),
        random.choice([2, 8, 32, 200]),
        random.choice([2, 7, 16, 128]),
    )
    x = random.choice([
        dense(batch, steps, k),
        dense(batch, steps + 5, k)[:, :steps],
        dense(batch, steps, 3 * k)[..., :k],
        dense(steps, batch, k).swapaxes(0, 1),
        dense(batch, k, steps).mT,
        dense(batch, steps, k)[:, 0],
        dense(batch, 2 * steps, k)[:, ::2],
    ])  # fmt: skip
    return _layer(random, "N-d inputs", x, n)


def broadcast_term(random: Random) -> Call:
    (k, n), batch, steps = _sides(random), random.choice([4, 32, 512]), random.choice([2, 16, 100])
    shape = random.choice([(steps, n), (batch, 1, n), (n,), (batch, steps, n), (batch, steps, 1)])
    if random.random() < 0.5:
        return _layer(random, "broadcast terms", dense(batch, steps, k), n, residual=dense(*shape))
    if random.random() < 0.5:
        return _product(
            random, "broadcast terms", dense(batch, steps, k), dense(k, n), c=dense(*shape)
        )
    m = random.choice(ROWS)
    c = dense(*random.choice([(m, 1), (1, n), (m, n)]))
    return _product(random, "broadcast terms", dense(m, k), _matrix(random, k, n), c=c)


def attention(random: Random) -> Call:
    batch, heads, width = (random.choice(each) for each in ((1, 4, 16), (8, 12, 32), (32, 64, 128)))
    length, is_heads_first = random.choice([17, 64, 128, 197, 500, 1024]), random.random() < 0.5
    queries = random.choice([1, length, length])

    def tokens(count: int) -> Layout:
        if is_heads_first:
            return dense(batch, heads, count, width)
        return dense(batch, count, heads, width).swapaxes(1, 2)

    scores = (tokens(queries), tokens(length).mT)
    a, b = random.choice([scores, (dense(batch, heads, queries, length), tokens(length))])
    return Call("attention", random.choice(TYPES), {"a": a, "b": b})


def batch_of_matrices(random: Random) -> Call:
    is_tiny = random.random() < 0.6
    sides = (1, 2, 3, 3, 4, 4, 6, 8, 16) if is_tiny else (16, 24, 32, 50, 64, 128, 256)
    count = random.choice([1000, 20_000, 100_000, 500_000] if is_tiny else [4, 30, 256, 2000])
    m, k, n = random.choice([random.choices(sides, k=3), [random.choice(sides)] * 3])
    a, b = _matrix(random, count, m, k, by_columns=0.2), _matrix(random, count, k, n)
    return _product(random, "tiny matrices" if is_tiny else "batches", a, b)


def shared_matrix(random: Random) -> Call:
    k, side = random.choice([_sides(random), _sides(random, "small"), [3, 3], [16, 8]])
    count, few, groups = (
        random.choice([6, 64, 500]),
        random.choice([1, 1, 4, 49]),
        random.choice([4, 16]),
    )
    a, b = random.choice([
        (dense(side, k), dense(count, k, few)),
        (dense(side, k), dense(count, few, k).mT),
        (dense(count, few, k), _matrix(random, k, side)),
        (dense(count, groups, few, k), dense(groups, k, side)),
        (dense(groups, 1, side, k), dense(groups, count, k, few)),
    ])  # fmt: skip
    return _product(random, "shared matrices", a, b)


def vectors(random: Random) -> Call:
    long, short = (
        random.choice([1000, 4096, 30_000, 1_000_000]),
        random.choice([3, 16, 100, 512, 4096]),
    )
    m, k = random.choice([(long, short), (short, long)])
    a, b = random.choice([
        (dense(long), dense(long)),
        (_matrix(random, m, k), dense(k)),
        (_matrix(random, m, k), dense(k)),
        (dense(k), _matrix(random, k, m)),
    ])  # fmt: skip
    return _product(random, "dots, matrix by vector", a, b)


def gram(random: Random) -> Call:
    x = dense(random.choice([200, 1000, 20_000, 300_000]), random.choice([3, 8, 32, 100, 512]))
    return _product(random, "Gram matrices", *random.choice([(x.T, x), (x.T, x), (x, x.T)]))


def gradients(random: Random) -> Call:
    (k, n), m, dtype = _sides(random), random.choice(ROWS), random.choice(TYPES)
    operands = {"x": dense(m, k), "weight": dense(n, k), "bias": dense(n), "dy": dense(m, n)}
    activation = _activation(random, dtype)
    # Rounding moves ReLU's step, so that its gradient could not be checked.
    return Call("gradients", dtype, operands, "gelu" if activation == "relu" else activation)


def tall_or_wide(random: Random) -> Call:
    """Return a very tall or wide matrix with short rows, by a vector or by a few columns."""
    long = random.choice([30_000, 50_257, 100_000, 250_000, 1_000_000])
    short, few = random.choice([30, 50, 64, 100, 300, 768]), random.choice([1, 1, 3, 10])
    a, b = random.choice([
        (_matrix(random, long, short), dense(short)),
        (_matrix(random, long, short), dense(short, few)),
        (dense(short), dense(short, long)),
        (dense(few, short), dense(short, long)),
    ])  # fmt: skip
    return _product(random, "tall or wide by few", a, b)


def tall_odd_layer(random: Random) -> Call:
    k, n = random.choices([5, 20, 30, 33, 50, 100, 300], k=2)
    if random.random() < 0.2:
        count = random.choice([300, 3000, 20_000])
        return _product(random, "tall, small odd sides", dense(count, k, k), dense(count, k, n))
    x = dense(random.choice([10_000, 30_000, 100_000]), k)
    return _layer(random, "tall, small odd sides", x, n)


def layer_of_few_waves(random: Random) -> Call:
    """Return a plain half-precision layer whose tiles fill the GPU only once or a few times."""
    m = random.choice([185, 384, 640, 768, 1100, 1536])
    k, n = random.choice([509, 640, 896, 1280, 1792]), random.choice([896, 1280, 2560, 9152])
    operands = {"x": dense(m, k), "weight": dense(n, k)}
    return Call("layers of a few waves", random.choice(["float16", "bfloat16"]), operands)


SHARES: dict[Callable[[Random], Call], int] = {
    plain_layer: 9,
    narrow_layer: 3,
    strided_input: 2,
    broadcast_term: 2,
    attention: 2,
    batch_of_matrices: 2,
    shared_matrix: 1,
    vectors: 1,
    gram: 1,
    gradients: 1,
    tall_or_wide: 1,
    tall_odd_layer: 1,
    layer_of_few_waves: 1,
}


def _is_moderate(call: Call) -> bool:
    """Say whether it is quick, and fits even when a peer expands the shared matrices."""
    a, b, *_ = call.operands.values()
    if "x" in call.operands:
        b = b.T
    batches = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    m, k, n = (1, *a.shape)[-2], a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    sizes = (m * k, m * n, k * n // (batches if "x" in call.operands else 1))
    terms = batches * m * k * n * np.dtype(call.dtype.replace("bfloat", "float")).itemsize // 2
    return batches * max(sizes) <= MOST_ELEMENTS and terms <= MOST_TERMS


def plain_half_layers(count: int, seed: int) -> Iterator[Call]:
    """Yield aligned layers of 512 rows or more with only a bias, where cuBLASLt is at its best."""
    random = Random(seed)
    while count:
        m, k, n = draw_size(random, 512, 16384), *(draw_size(random, 256, 8192, 64) for _ in "kn")
        operands = {"x": dense(m, k), "weight": dense(n, k), "bias": dense(n)}
        if _is_moderate(call := Call("plain", random.choice(["float16", "bfloat16"]), operands)):
            count -= 1
            yield call


def generate(count: int, seed: int) -> Iterator[Call]:
    """Yield distinct calls, of each kind in proportion to its share."""
    random, seen = Random(seed), set()
    for maker in random.choices(list(SHARES), list(SHARES.values()), k=count):
        while not _is_moderate(call := maker(random)) or str(call) in seen:
            pass
        seen.add(str(call))
        yield call
