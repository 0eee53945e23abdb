"""What the examples share: the array module, random data, a timer and an error norm."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

try:
    import cupy as xp

    ON_GPU = xp.cuda.runtime.getDeviceCount() > 0
except (ImportError, RuntimeError):
    ON_GPU = False
if not ON_GPU:
    xp = np

_generator = np.random.default_rng(0)


def say_where() -> None:
    print("Running on the GPU." if ON_GPU else "No GPU was found, so this runs on NumPy.")


def require_gpu() -> None:
    if not ON_GPU:
        print("This example needs a GPU, and none was found.")
        sys.exit(0)


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the chart")


def chart_folder(description: str | None) -> Path:
    """Parse a command line that has only --out, and return that folder."""
    parser = argparse.ArgumentParser(description=description)
    add_out_argument(parser)
    return parser.parse_args().out


def save_chart(figure: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    print(f"Saved {path}")


def normal(*shape: int, dtype: Any = np.float32, scale: float = 1.0) -> np.ndarray:
    """Return random values on the host, the same on every run."""
    return (_generator.standard_normal(shape, np.float32) * scale).astype(dtype, copy=False)


def random_layer(m: int, k: int, n: int, dtype: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an input, a weight and a bias on the host."""
    x, weight = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype, scale=k**-0.5)
    return x, weight, normal(n, dtype=dtype)


def exact_linear(x: np.ndarray, weight: np.ndarray, bias: Any = 0.0) -> np.ndarray:
    """Return x @ weight.T + bias in float64."""
    return x.astype(np.float64) @ weight.astype(np.float64).T + bias


def to_host(array: Any) -> np.ndarray:
    return array.get() if hasattr(array, "get") else array


def relative_error(result: Any, expected: np.ndarray) -> float:
    difference = to_host(result).astype(np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def microseconds(call: Callable[[], object], repeats: int = 20) -> float:
    """Return the wall time of one call, waiting for the GPU: the median of five bursts."""

    def burst() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if ON_GPU:
            xp.cuda.get_current_stream().synchronize()
        return (time.perf_counter() - start) * 1e6 / repeats

    burst()  # the first call plans and compiles
    return statistics.median(burst() for _ in range(5))
