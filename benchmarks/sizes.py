"""The host time of calls whose sizes have not been seen before, against PyTorch's."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy

from benchmarks import device
from benchmarks.calls import Call, Layout, dense
from benchmarks.contenders import POOL_BYTES, checked, operands_of, with_fuselt, with_torch
from benchmarks.run import Run, parser

CACHE = 4096  # the room for keys or values


class Sweep(NamedTuple):
    """One call at each of the sizes. Only the last of the passes is timed."""

    operands: Callable[[int], dict[str, Layout]]
    sizes: Sequence[int] = range(1000, 1500)
    passes: int = 1


def _scores(t: int) -> dict[str, Layout]:
    return {"a": dense(1, 128), "b": dense(t, 128).T}


def _mix(t: int) -> dict[str, Layout]:
    return {"a": dense(1, t), "b": dense(t, 128)}


def _heads(t: int) -> Layout:
    return dense(4, t, 12, 64).swapaxes(1, 2)


LENGTHS, WEIGHT = range(200, 600), dense(1024, 1024)
SWEEPS = {
    "q @ keys[:t].T": Sweep(_scores),
    "p @ values[:t]": Sweep(_mix),
    "q @ keys[:t].T, all heads": Sweep(
        lambda t: {"a": dense(32, 1, 128), "b": dense(32, CACHE, 128)[:, :t].mT}
    ),
    "p @ values[:t], all heads": Sweep(
        lambda t: {"a": dense(32, 1, t), "b": dense(32, CACHE, 128)[:, :t]}
    ),
    "2,500 lengths of keys, second pass": Sweep(_scores, range(1, 2501), passes=2),
    "2,500 lengths of values, second pass": Sweep(_mix, range(1, 2501), passes=2),
    "attention's scores": Sweep(lambda t: {"a": _heads(t), "b": _heads(t).mT}, LENGTHS),
    "attention's mix": Sweep(lambda t: {"a": dense(4, 12, t, t), "b": _heads(t)}, LENGTHS),
    "a batch count": Sweep(lambda count: {"a": dense(count, 64, 64), "b": dense(count, 64, 64)}),
    "rows, with a broadcast residual": Sweep(
        lambda m: {"x": dense(m, 2, 1024), "weight": WEIGHT, "residual": dense(2, 1024)}
    ),
    "rows, in Fortran order": Sweep(lambda m: {"x": dense(1024, m).T, "weight": WEIGHT}),
    "a[:m] @ v": Sweep(lambda m: {"a": dense(m, 1024), "b": dense(1024)}),
}


def host_us(call: Callable[[], Any]) -> float:
    device.stream().synchronize()
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def measure(sweep: Sweep, dtype: str) -> dict[str, float]:
    operands = [operands_of(Call("", dtype, sweep.operands(size))) for size in sweep.sizes]
    calls = [(with_fuselt(None, arrays), with_torch(None, tensors)) for arrays, tensors in operands]
    # With no room in the pools, each larger result would time the driver's allocator.
    cupy.empty(POOL_BYTES, "uint8")
    device.load_torch().empty(POOL_BYTES // 4, device="cuda")
    for _ in range(sweep.passes):
        ours, theirs = zip(*[tuple(map(host_us, pair)) for pair in calls], strict=True)
    medians = {"fuselt": statistics.median(ours), "torch": statistics.median(theirs)}
    return {"sizes": len(calls), **medians, "mean": statistics.mean(ours)}


def main() -> int:
    run = Run("sizes", parser(__doc__).parse_args())
    if not run.has_torch():
        return run.finish() or 1
    run.record["calls"] = rows = {}
    for dtype in ("float16", "float32"):
        for name, sweep in SWEEPS.items():
            with run.attempt(name):
                rows[f"{dtype} {name}"] = measure(sweep, dtype)
                # Afterwards, since a check would have made the size an old one.
                checked(run, Call(name, dtype, sweep.operands(sweep.sizes[-1])))
    speeds = [row["torch"] / row["fuselt"] for row in rows.values()]
    run.bar("the worst median, against PyTorch", min(speeds, default=None), least=1)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
