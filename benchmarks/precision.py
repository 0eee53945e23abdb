"""The speed and error of every precision mode, and what batch invariance costs."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import fuselt
from benchmarks import data, device, peers, timing
from benchmarks.checking import TOLERANCE, Forward
from benchmarks.run import Run, fastest, parser, ratio, under

LAYER, CUBE, LONG = (4096, 768, 3072), (4096, 4096, 4096), (2048, 16384, 2048)
INVARIANT_ROWS = (1, 4, 16, 64, 256, 1024, 4096, 8192)
FP8 = "float8_e4m3fn"

Row = dict[str, Any]


class Mode(NamedTuple):
    dtype: str
    tolerance: float  # against the float64 product of the operands as the mode is given them
    options: Mapping[str, Any] = {}
    format: str | None = None
    per: str = "row"
    on_the_fly: bool = False
    as_layer: bool = False


_quantised = partial(Mode, "bfloat16", TOLERANCE["bfloat16"])
_split = partial(Mode, "float32", 1e-4, {"fp32_precision": "bf16x3"})
MODES = {
    "ieee": Mode("float32", TOLERANCE["float32"], {"fp32_precision": "ieee"}),
    "bf16x3": _split(),
    "bf16x3 Linear": _split(as_layer=True),
    "tf32": Mode("float32", 2e-3, {"fp32_precision": "tf32"}),
    "float16": Mode("float16", TOLERANCE["float16"]),
    "float16 accumulation": Mode("float16", 2e-2, {"allow_fp16_accumulation": True}),
    "bfloat16": Mode("bfloat16", TOLERANCE["bfloat16"]),
    "fp8 per tensor": _quantised(format=FP8, per="tensor"),
    "fp8 per row": _quantised(format=FP8),
    "fp8 fast": _quantised({"fp8_fast_accumulation": True}, format=FP8, per="tensor"),
    "fp8 on the fly": _quantised(format=FP8, on_the_fly=True),
    "int8": _quantised(format="int8"),
    "int8 on the fly": _quantised(format="int8", on_the_fly=True),
}


def scaled_mm(mode: Mode, x: Any, weight: Any, bias: Any) -> timing.Call:
    """PyTorch's FP8 product, on the very bytes and scales that fuselt gets."""
    torch = device.load_torch()
    scale_shapes = ((-1, 1), (1, -1)) if mode.per == "row" else ((), ())
    return partial(
        torch._scaled_mm,
        data.to_torch(x.data, FP8),
        data.to_torch(weight.data, FP8).t(),
        data.to_torch(x.scale).reshape(scale_shapes[0]),
        data.to_torch(weight.scale).reshape(scale_shapes[1]),
        bias=data.to_torch(bias),
        out_dtype=torch.bfloat16,
        use_fast_accum=mode.options.get("fp8_fast_accumulation", False),
    )


def prepare(
    run: Run, name: str, operands: tuple[Any, ...], truth: Forward, with_torch: bool
) -> tuple[Row, dict[str, timing.Call]]:
    """Return a mode's errors, and the checked calls of fuselt and of PyTorch in that mode."""
    mode, (x, weight, bias) = MODES[name], operands
    given = x
    if mode.format:
        x, weight = (fuselt.quantize(array, mode.format, per=mode.per) for array in (x, weight))
        given = given if mode.on_the_fly else x
    if mode.as_layer:
        function, arguments = fuselt.Linear(weight, bias), (given,)
    else:
        function, arguments = fuselt.linear, (given, weight, bias)
    call = under(mode.options, partial(function, *arguments))
    builders = {f"fuselt {name}": lambda: call}
    if with_torch and name in ("ieee", "float16", "bfloat16"):
        for spelling, layer in peers.torch_spellings(None).items():
            builders[f"torch {name}: {spelling}"] = partial(
                peers.torch_call, layer, x, [weight], bias
            )
    elif with_torch and mode.format == FP8 and not mode.on_the_fly:
        builders[f"torch {name}: _scaled_mm"] = partial(scaled_mm, mode, x, weight, bias)
    expected = Forward(x, weight, bias)
    row = {
        "error": truth.error(call()),
        "arithmetic_error": expected.error(call()),
        "plan": str(under(mode.options, partial(fuselt.explain, function, *arguments))()),
    }
    return row, run.checked(name, builders, expected.error, mode.tolerance)


def side_by_side(run: Run, size: tuple[int, int, int], with_torch: bool) -> dict[str, Row]:
    """Every mode on one layer. "error" counts the rounding of the float32 operands too."""
    operands = {dtype: data.operands(*size, dtype) for dtype in {m.dtype for m in MODES.values()}}
    truth = Forward(*operands["float32"])
    rows, calls = {}, {}
    for name, mode in MODES.items():
        with run.attempt(f"{name} at {size}"):
            rows[name], checked = prepare(run, name, operands[mode.dtype], truth, with_torch)
            calls |= checked
    us = run.times(f"modes at {size}", calls)["us"]
    for name, row in rows.items():
        row |= {"us": us.get(f"fuselt {name}"), "torch_us": fastest(us, f"torch {name}:")}
    return rows


def long_sum() -> Row:
    """Positive terms never cancel, so this is where an accumulator's rounding adds up."""
    m, k, n = LONG
    x = data.random((m, k), "float32", seed=1, positive=True)
    weight = data.random((n, k), "float32", seed=2, positive=True)
    with fuselt.options(fp32_precision="bf16x3"):
        plan = str(fuselt.explain(fuselt.linear, x, weight))
        return {"error": Forward(x, weight).error(fuselt.linear(x, weight)), "plan": plan}


def invariance(run: Run, dtype: str) -> Row:
    """Return the time with and without batch_invariant, and whether the first row kept its bits."""
    whole, weight, bias = data.operands(max(INVARIANT_ROWS), *CUBE[1:], dtype)
    times, first_rows = {}, set()
    for m in INVARIANT_ROWS:
        label, x, weights = f"{m} {dtype} rows", whole[:m], timing.weights_for(m, weight)
        free = timing.rotate(partial(fuselt.linear, x, bias=bias), weights)
        invariant = under({"batch_invariant": True}, free)
        builders = {"fuselt": lambda call=free: call, "fuselt invariant": lambda c=invariant: c}
        calls = run.checked(label, builders, Forward(x, weight, bias).error, TOLERANCE[dtype])
        first_rows.add(invariant()[0].get().tobytes())
        times[str(m)] = run.times(label, calls, period=len(weights), rounds=5)["us"]
    return {"us": times, "distinct_first_rows": len(first_rows)}


def label_of(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def add_bars(run: Run) -> None:
    def figure(size: tuple[int, int, int], mode: str, field: str = "us") -> float | None:
        return run.record["modes"].get(label_of(size), {}).get(mode, {}).get(field)

    for size in (LAYER, CUBE):
        speedup = ratio(figure(size, "ieee", "torch_us"), figure(size, "bf16x3"))
        run.bar(f"PyTorch IEEE / bf16x3, {label_of(size)}", speedup, least=3)
        run.bar(f"bf16x3 error, {label_of(size)}", figure(size, "bf16x3", "error"), most=1e-5)
    long_error = run.record.get("long_sum", {}).get("error")
    run.bar(f"bf16x3 error, positive data, {label_of(LONG)}", long_error, most=2e-5)
    for mode in ("fp8 per tensor", "fp8 per row", "fp8 fast"):
        speedup = ratio(figure(CUBE, mode, "torch_us"), figure(CUBE, mode))
        run.bar(f"torch._scaled_mm / {mode}", speedup, least=0.97)
    speedup = ratio(figure(CUBE, "bfloat16"), figure(CUBE, "fp8 on the fly"))
    run.bar("bfloat16 / fp8 on the fly", speedup, least=1.2)
    errors = [figure(CUBE, name, "arithmetic_error") for name in MODES if MODES[name].format]
    worst = None if None in errors else max(errors)
    run.bar("quantised against dequantised, worst (bfloat16 rounding)", worst, most=2**-8)
    for dtype, row in run.record["invariance"].items():
        run.bar(f"distinct first rows, batch_invariant {dtype}", row["distinct_first_rows"], most=1)


def main() -> int:
    run = Run("precision", parser(__doc__).parse_args())
    with_torch = run.has_torch()
    run.record |= {"modes": {}, "invariance": {}, "invariant_layer": label_of(CUBE[1:])}
    for size in (LAYER, CUBE):
        with run.attempt(f"modes at {size}"):
            run.record["modes"][label_of(size)] = side_by_side(run, size, with_torch)
    with run.attempt("long sum"):
        run.record["long_sum"] = long_sum()
    for dtype in ("bfloat16", "float32"):
        with run.attempt(f"batch invariance, {dtype}"):
            run.record["invariance"][dtype] = invariance(run, dtype)
    add_bars(run)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
