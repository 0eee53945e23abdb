"""Ask what a call will do, run it on each backend, and watch it fall back."""

import warnings
from typing import Any

import numpy as np
from _common import ON_GPU, exact_linear, random_layer, relative_error, say_where, xp

import fuselt

say_where()
# K is odd, so on a GPU the operands are worth padding, in scratch memory.
x, weight, bias = random_layer(4096 if ON_GPU else 256, 1001, 2048, np.float16)
expected = np.maximum(exact_linear(x[-64:], weight, bias), 0)
x, weight, bias = xp.asarray(x), xp.asarray(weight), xp.asarray(bias)


def check(y: Any) -> None:
    error = relative_error(y[-64:], expected)
    print(f"Relative error against float64: {error:.1e}")
    assert error < 1e-3


# "gemm" and "reference" are what runs when cuBLASLt has no algorithm or returns an error.
for backend in ("auto", "gemm", "reference") if ON_GPU else ("auto",):
    print(f"\nbackend={backend!r}")
    with fuselt.options(backend=backend):
        print(fuselt.explain(fuselt.linear, x, weight, bias, activation="relu"))
        check(fuselt.linear(x, weight, bias, activation="relu"))

if ON_GPU:
    print("\nWith no memory left for scratch")
    out = xp.zeros((len(x), len(weight)), np.float16)
    full_pool = xp.cuda.MemoryPool()
    full_pool.set_limit(size=1)
    with (
        xp.cuda.using_allocator(full_pool.malloc),
        fuselt.options(workspace_bytes=0, fallback="warn"),  # or "silent", or "raise"
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", fuselt.FallbackWarning)
        for _ in range(2):  # only the first call warns
            fuselt.linear(x, weight, bias, activation="relu", out=out)
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}")
    if not caught:
        print("The plan for this GPU needs no scratch, so there was no fallback.")
    check(out)
else:
    print("\nThe other backends and the fallback need a GPU.")
