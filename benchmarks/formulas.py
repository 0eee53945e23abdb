"""Formulas and reductions, beside the bare cuBLAS product, plain CuPy and `torch.compile`."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np

import fuselt
from benchmarks import data, device, timing
from benchmarks.run import Run, fastest, free_memory, parser, ratio, under

TOLERANCES = {"float16": 2e-3, "float32": 1e-4, "float64": 1e-12}
CHECKED_ROWS = 61
GAMMA = 0.5


@fuselt.activation
def sine(z: Any, frequency: float = 30.0) -> Any:
    return np.sin(frequency * z)


@fuselt.activation
def gaussian(z: Any, xx: Any, yy: Any, gamma: float) -> Any:
    return np.exp(gamma * (2 * z - xx - yy))


class Work(NamedTuple):
    """Both spellings take the points `x` and `y`, and their squared norms."""

    fused: Callable[..., Any]
    plain: Callable[..., Any]  # which first takes NumPy, CuPy or PyTorch


SINE = Work(
    lambda x, y, *_: fuselt.linear(x, y, activation=sine),
    lambda xp, x, y, *_: xp.sin(30 * (x @ y.T)),
)
RBF = Work(
    lambda x, y, xx, yy: fuselt.matmul(x, y.T, activation=gaussian(xx, yy, GAMMA)),
    lambda xp, x, y, xx, yy: xp.exp(GAMMA * (2 * (x @ y.T) - xx - yy)),
)
ARGMIN = Work(
    lambda x, y, _, yy: fuselt.matmul_reduce(x, y.T, "argmin", alpha=-2.0, bias=yy),
    lambda _, x, y, __, yy: (yy - 2 * (x @ y.T)).argmin(1),
)
# Each with MxKxN, its type, and the most that it may take of the bare product's time.
CASES = [
    ("sin(30 z)", SINE, (1 << 20, 64, 64), "float16", 1.25),
    ("an RBF matrix", RBF, (16384, 64, 16384), "float32", 1.7),
    ("an RBF matrix", RBF, (16384, 64, 16384), "float64", 1.7),
    ("argmin", ARGMIN, (1 << 20, 64, 1024), "float16", 0.6),
    ("argmin", ARGMIN, (1 << 20, 64, 1024), "float32", 1.4),
]


def operands_of(size: tuple[int, int, int], dtype: str) -> list[cupy.ndarray]:
    m, k, n = size
    x, y = (data.random((rows, k), dtype, seed=i, scale=k**-0.5) for i, rows in enumerate((m, n)))
    xx, yy = (cupy.square(each).sum(axis=1) for each in (x, y))
    return [x, y, xx[:, None], yy]


def error_of(work: Work, operands: list[cupy.ndarray], result: Any) -> float:
    """Compare some rows with float64 NumPy. A label's error is how much nearer the best one is."""
    rows = slice(None, None, len(operands[0]) // CHECKED_ROWS)
    x, y, xx, yy = operands
    x, y, xx, yy = (each.get().astype(np.float64) for each in (x[rows], y, xx[rows], yy))
    found = (result := data.to_cupy(result))[rows].get()
    data.poison(result)
    if work is not ARGMIN:
        return float(np.abs(found - work.plain(np, x, y, xx, yy)).max())
    distances = yy - 2 * x @ y.T
    return float((distances[np.arange(len(x)), found] - distances.min(axis=1)).max())


def measure(
    run: Run, label: str, work: Work, operands: list[cupy.ndarray], compile_mode: str | None
) -> dict[str, Any]:
    torch, tensors = device.load_torch(), [*map(data.to_torch, operands)]
    builders = {
        "fuselt": lambda: partial(work.fused, *operands),
        "fuselt on cublaslt": lambda: under(
            {"backend": "cublaslt"}, partial(work.fused, *operands)
        ),
        "cupy": lambda: partial(work.plain, cupy, *operands),
    }
    if compile_mode:
        compiled = torch.compile(partial(work.plain, torch), mode=compile_mode, dynamic=False)
        builders["compile"] = lambda: partial(compiled, *tensors)
    tolerance = TOLERANCES[operands[0].dtype.name]
    calls = run.checked(label, builders, partial(error_of, work, operands), tolerance)
    calls["bare torch"] = partial(torch.mm, tensors[0], tensors[1].T)
    calls["bare library"] = under({"backend": "cublaslt"}, partial(fuselt.linear, *operands[:2]))
    row = run.times(label, calls, eager=["cupy"], rounds=7)
    return row | {"bare": fastest(row["us"], "bare")}


def binding_costs(run: Run) -> None:
    """Time a call with a name, and calls that first bind new values."""
    x, weight, xx, yy = operands_of((64, 256, 256), "float16")
    layer, numbers = partial(fuselt.linear, out=fuselt.linear(x, weight)), itertools.count(1.0)
    calls = {
        "a name": lambda: layer(x, weight, activation="tanh"),
        "a number": lambda: layer(x, weight, activation=sine(frequency=next(numbers))),
        "two arrays and a number": lambda: layer(
            x, weight, activation=gaussian(xx, yy, next(numbers))
        ),
    }
    times = timing.host_times({name: timing.looped(call) for name, call in calls.items()})
    run.record["host"] = us = {name: each.median for name, each in times.items()}
    for name in [*calls][1:]:
        run.bar(f"host time over a name's, binding {name}, us", us[name] - us["a name"], most=3)


def main() -> int:
    cli = parser(__doc__)
    cli.add_argument("--compile", default="default", help="torch.compile's mode, or '' for none")
    arguments = cli.parse_args()
    run = Run("formulas", arguments)
    if not run.has_torch():
        return run.finish() or 1
    run.record["cases"] = rows = {}
    for name, work, size, dtype, most in CASES:
        label = f"{name}, {dtype}, {'x'.join(map(str, size))}"
        with run.attempt(label):
            row = rows[label] = measure(
                run, label, work, operands_of(size, dtype), arguments.compile
            )
            run.bar(
                f"over the bare product: {label}",
                ratio(row["us"].get("fuselt"), row["bare"]),
                most=most,
            )
        free_memory()
    with run.attempt("host time"):
        binding_costs(run)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
