"""What the float16 accumulation and reduction flags cost in error, and save in time."""

from functools import partial

import numpy as np
from _common import exact_linear, microseconds, random_layer, relative_error, require_gpu, xp

import fuselt

# The options, and the error that each must stay under.
SETTINGS = {
    "default": ({}, 5e-4),
    "allow_split_k=False": ({"allow_split_k": False}, 5e-4),
    "allow_fp16_reduced_precision_reduction": (
        {"allow_fp16_reduced_precision_reduction": True},
        1e-2,
    ),
    "allow_fp16_accumulation": ({"allow_fp16_accumulation": True}, 5e-2),
}


def compare(m: int, k: int, n: int) -> None:
    x, weight, bias = random_layer(m, k, n, np.float16)
    expected = exact_linear(x[:64], weight, bias)
    operands = [xp.asarray(array) for array in (x, weight, bias)]
    layer = partial(fuselt.linear, *operands)
    print(f"\n{f'{m}x{k}x{n} float16':40} {'error':>8} {'us':>7}  splits  compute type")
    for name, (changes, limit) in SETTINGS.items():
        with fuselt.options(**changes):
            error = relative_error(layer()[:64], expected)
            time = microseconds(layer, repeats=100)
            plan = fuselt.explain(fuselt.linear, *operands)
        splits = plan.algorithm.split_k if plan.algorithm else "-"
        compute = plan.compute_type.name if plan.compute_type else "-"
        print(f"{name:40} {error:8.1e} {time:7.1f}  {splits:>6}  {compute}")
        assert error < limit


if __name__ == "__main__":
    require_gpu()
    compare(2048, 4096, 2048)
    # With few results and long sums, the library shares each sum among blocks: split-K.
    compare(128, 32768, 128)
