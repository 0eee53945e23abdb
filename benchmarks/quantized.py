"""Quantised layers through `Linear`, against fuselt's own bfloat16, from one row to thousands."""

import statistics
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np

import fuselt
from benchmarks import data, device, timing
from benchmarks.run import Run, in_parallel, parser, ratio

FP8, DTYPE = "float8_e4m3fn", "bfloat16"
LAYERS = [(4096, 4096), (4096, 14336), (14336, 4096)]  # K and N
ROWS = [1, 4, 16, 17, 32, 64, 65, 128, 256, 512, 1024, 4096, 8192]
CUBE, BLOCK = 4096, 128
TOLERANCE, CHECKED = 1e-2, 37  # of the largest result; the rows and columns that are checked


class Mode(NamedTuple):
    format: str | None
    per: Any = "row"
    quantize_input: bool = False


MODES = {
    "bfloat16": Mode(None),
    "int8": Mode("int8", quantize_input=True),
    "fp8": Mode(FP8, quantize_input=True),
    "int8 weight": Mode("int8"),
    "fp8 weight": Mode(FP8),
    "int4": Mode("int4", (1, BLOCK)),
}


def _wide(array: Any) -> np.ndarray:
    values = array.dequantize() if isinstance(array, fuselt.Quantized) else array
    return values.get().astype(np.float64)


def _error(expected: np.ndarray, result: Any) -> float:
    rows, columns = expected.shape
    found = _wide((result := data.to_cupy(result))[:rows])[:, :columns]
    data.poison(result)
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def layers_of(mode: Mode, weight: cupy.ndarray) -> list[fuselt.Linear]:
    """Return enough copies that each has left L2 before its turn comes again."""
    stored = fuselt.quantize(weight, mode.format, per=mode.per) if mode.format else weight
    size = stored.data.nbytes if mode.format else weight.nbytes
    # Weights are loaded evict-first, under which part of a shorter rotation stays in L2.
    count = max(2, -(-12 * device.l2_bytes() // size))
    return [fuselt.Linear(stored, quantize_input=mode.quantize_input) for _ in range(count)]


def measure_layer(run: Run, k: int, n: int, row_counts: list[int]) -> Iterable[dict[str, Any]]:
    x, weight, _ = data.operands(max(row_counts), k, n, DTYPE)
    layers = {name: layers_of(mode, weight) for name, mode in MODES.items()}
    in_parallel(partial(each[0], x[:rows]) for each in layers.values() for rows in row_counts)
    expected = {}
    for name, mode in MODES.items():
        a, b = x[:CHECKED], weight[:CHECKED]
        a = fuselt.quantize(a, mode.format, per="row") if mode.quantize_input else a
        b = fuselt.quantize(b, mode.format, per=mode.per) if mode.format else b
        expected[name] = _wide(a) @ _wide(b).T
    for rows in row_counts:
        label, part = f"{rows}x{k}x{n}", x[:rows]
        out, calls, periods = cupy.empty((rows, n), x.dtype), {}, {}
        for name, copies in layers.items():
            period = periods[f"fuselt {name}"] = len(copies) if rows <= timing.FEW_ROWS else 1
            call = timing.rotate(lambda layer, x=part, y=out: layer(x, out=y), copies[:period])
            error_of = partial(_error, expected[name][:rows])
            calls |= run.checked(label, {f"fuselt {name}": lambda c=call: c}, error_of, TOLERANCE)
        times = run.times(label, calls, period=periods, rounds=7)["us"]
        us = {name.removeprefix("fuselt "): time for name, time in times.items()}
        backends = {name: fuselt.explain(each[0], part).backend for name, each in layers.items()}
        yield {"rows": rows, "k": k, "n": n, "us": us, "backends": backends}


def block_scaled(run: Run) -> dict[str, float]:
    """Time FP8 in blocks beside `torch._scaled_mm`, on the same bytes and scales."""
    torch, (x, weight, _) = device.load_torch(), data.operands(CUBE, CUBE, CUBE, DTYPE)
    layer = fuselt.Linear(fuselt.quantize(weight, FP8, per=(BLOCK, BLOCK)))
    by_rows, weight = fuselt.quantize(x, FP8, per=(1, BLOCK)), layer.weight
    scale = cupy.asfortranarray(by_rows.scale)  # the order that cuBLASLt reads
    coded = fuselt.Quantized(by_rows.data, scale, FP8, DTYPE, block=(1, BLOCK))
    tensors = (data.to_torch(coded.data, FP8), data.to_torch(weight.data, FP8).t())
    scales = (data.to_torch(scale.T).t(), data.to_torch(weight.scale).t())
    builders = {
        "fuselt": lambda: partial(layer, coded),
        "fuselt, scales in C order": lambda: partial(layer, by_rows),
        "fuselt, x on the fly": lambda: partial(layer, x),
        "torch": lambda: partial(torch._scaled_mm, *tensors, *scales, out_dtype=torch.bfloat16),
    }
    error_of = partial(_error, _wide(coded)[:CHECKED] @ _wide(weight)[:CHECKED].T)
    return run.times("blocks", run.checked("blocks", builders, error_of, TOLERANCE))["us"]


def speeds_of(cases: list[dict[str, Any]]) -> dict[int, dict[str, float]]:
    """Return bfloat16's time over each mode's, by row count, as the mean over the layers."""
    return {
        rows: {
            name: statistics.geometric_mean(
                case["us"]["bfloat16"] / case["us"][name] for case in cases if case["rows"] == rows
            )
            for name in [*MODES][1:]
        }
        for rows in dict.fromkeys(case["rows"] for case in cases)
    }


def add_bars(run: Run, speeds: dict[int, dict[str, float]]) -> None:
    def bar(name: str, rows: int, least: float) -> None:
        run.bar(f"bfloat16 / {name}, {rows} rows", speeds.get(rows, {}).get(name), least=least)

    for name in [*MODES][1:]:
        for rows in (1, 16):
            bar(name, rows, 2.3 if name == "int4" else 1.65)
    bar("int4", 64, 1.7)
    bar("int4", 4096, 0.85)
    for name in ("int8", "fp8"):
        bar(name, min(speeds, key=lambda rows: speeds[rows][name]), 0.97)


def main() -> int:
    cli = parser(__doc__)
    cli.add_argument("--rows", type=int, nargs="+", default=ROWS, help="the row counts")
    cli.add_argument("--layer", type=int, nargs=2, action="append", metavar=("K", "N"))
    arguments = cli.parse_args()
    run = Run("quantized", arguments)
    run.record["cases"] = cases = []
    with run.attempt("layers"):
        for k, n in arguments.layer or LAYERS:
            cases += measure_layer(run, k, n, arguments.rows)
        run.record["speeds"] = speeds_of(cases)
        add_bars(run, run.record["speeds"])
    if run.has_torch():
        with run.attempt("blocks"):
            run.record["blocks"] = us = block_scaled(run)
            speed = ratio(us.get("torch"), us.get("fuselt"))
            run.bar("torch._scaled_mm / FP8 in blocks", speed, least=0.98)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
