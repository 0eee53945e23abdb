"""How well the cost model chooses between `hopper` and cuBLASLt, on random layers."""

import math
import statistics
import sys
from functools import partial
from random import Random
from typing import Any

import cupy

import fuselt
from benchmarks import checking, data, timing
from benchmarks.problems import Shape
from benchmarks.run import Run, parser, under

BACKENDS = ("auto", "cublaslt", "hopper")
KINDS = ("plain",) * 6 + ("residual", "residual", "transposed weight", "odd K", "odd N")
ACTIVATIONS = (None, None, "relu", "gelu", "silu", "swiglu")
SLOWER = 1.05  # than the library, beyond noise


def draw(random: Random) -> Shape:
    """Return a layer of 9 to 32,768 rows. Its group says what is unusual about it."""

    def size(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    kind = random.choice(KINDS)
    activation = random.choice(ACTIVATIONS if kind == "plain" else (None, "gelu"))
    m, k, n = size(9, 1 << 15), 64 * size(1, 200), 64 * size(1, 200)
    if m * k * n > 1 << 36 or k * n > 1 << 25:
        return draw(random)
    k, n = k - 3 * (kind == "odd K"), n - 3 * (kind == "odd N")
    return Shape(f"{m}x{k}x{n}", kind, m, k, n, "float16", activation)


def measure(run: Run, shape: Shape) -> dict[str, Any]:
    x, weight, bias = data.operands(shape.m, shape.k, shape.n, shape.dtype)
    weights = timing.weights_for(shape.m, weight)
    if shape.group == "transposed weight":
        weights = [each.reshape(shape.k, shape.n).T for each in weights]
    has_residual = shape.group == "residual"
    residual = cupy.zeros((shape.m, shape.width), shape.dtype) if has_residual else None
    layer = partial(fuselt.linear, x, bias=bias, activation=shape.activation, residual=residual)
    builders = {
        f"fuselt {backend}": partial(under, {"backend": backend}, timing.rotate(layer, weights))
        for backend in BACKENDS
    }
    expected = checking.Forward(x, weights[0], bias, shape.activation)
    calls = run.checked(shape.name, builders, expected.error, checking.TOLERANCE[shape.dtype])
    times = run.times(shape.name, calls, period=len(weights), rounds=3)["us"]
    backend = fuselt.explain(fuselt.linear, x, weights[0], **layer.keywords).backend
    us = {name: times[f"fuselt {name}"] for name in BACKENDS}
    return shape._asdict() | {"backend": backend, "us": us}


def main() -> int:
    cli = parser(__doc__)
    cli.add_argument("--layers", type=int, default=250)
    cli.add_argument("--seed", type=int, default=1)
    arguments = cli.parse_args()
    run, random = Run("choices", arguments), Random(arguments.seed)
    rows = run.record["layers"] = []
    for shape in (draw(random) for _ in range(arguments.layers)):
        with run.attempt(shape.name):
            rows.append(measure(run, shape))
        run.save()
    if rows:
        gains = [row["us"]["cublaslt"] / row["us"]["auto"] for row in rows]
        losses = [row["us"]["auto"] / min(row["us"].values()) for row in rows]
        slower = statistics.fmean(gain < 1 / SLOWER for gain in gains)
        run.bar("cuBLASLt / installed", statistics.geometric_mean(gains), least=1.15)
        run.bar("installed / the better backend", statistics.geometric_mean(losses), most=1.03)
        run.bar("share of layers over 5% slower than on cuBLASLt", slower, most=0.02)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
