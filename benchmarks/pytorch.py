"""fuselt in eager PyTorch: the host's time for a call on tensors, and a training step."""

import copy
import statistics
import sys
from functools import partial
from operator import sub, truediv
from typing import Any

import fuselt
from benchmarks import checking, data, device, timing
from benchmarks.run import Run, paired, parser

M, K, N, DTYPE = 64, 256, 256, "float16"
ARRAYS, TENSORS, TWO_STREAMS = "fuselt, arrays", "fuselt, tensors", "fuselt, tensors, two streams"
WIDTH, HIDDEN, STEP_DTYPE = 1024, 4096, "bfloat16"
# By row count: the steps in a burst, which make about 10 ms on an H100, and the bar.
STEPS = {16384: (8, 1.07), 2048: (24, 0.95)}

Samples = dict[str, list[float]]


def per_call(run: Run) -> Samples:
    """Time one call, again and again. Each is spelt in full, so none pays for a wrapper."""
    torch = device.load_torch()
    from fuselt.torch import linear as on_torch

    x, weight, bias = data.operands(M, K, N, DTYPE)
    tx, tweight, tbias = map(data.to_torch, (x, weight, bias))
    pweight, pbias = torch.nn.Parameter(tweight), torch.nn.Parameter(tbias)
    linear, plain, gelu = fuselt.linear, torch.nn.functional.linear, torch.nn.functional.gelu
    other_stream = torch.cuda.default_stream()

    def on_two_streams(count: int = 1) -> Any:
        with torch.cuda.stream(other_stream):
            for _ in range(count - 1):
                linear(tx, tweight, tbias, activation="gelu")
            return linear(tx, tweight, tbias, activation="gelu")

    builders = {
        ARRAYS: lambda: lambda: linear(x, weight, bias, activation="gelu"),
        TENSORS: lambda: lambda: linear(tx, tweight, tbias, activation="gelu"),
        TWO_STREAMS: lambda: on_two_streams,
        "fuselt.torch": lambda: lambda: on_torch(tx, pweight, pbias, activation="gelu"),
        "torch": lambda: lambda: gelu(plain(tx, pweight, pbias)),
    }
    expected = checking.Forward(x, weight, bias, "gelu")
    with torch.no_grad():
        calls = run.checked("per call", builders, expected.error, checking.TOLERANCE[DTYPE])
        bursts = {n: c if n == TWO_STREAMS else timing.looped(c) for n, c in calls.items()}
        samples = timing.host_samples(bursts, count=100, rounds=61)
    run.record["per_call"] = {n: timing.summarise(s, "clock")._asdict() for n, s in samples.items()}
    return samples


def step_of(block: Any, x: Any, dy: Any) -> timing.Call:
    """Return a call that runs forward and backward, and returns the result and every gradient."""
    x = x.detach().requires_grad_()
    leaves = [x, *block.parameters()]

    def step() -> list[Any]:
        for leaf in leaves:
            leaf.grad = None
        y = block(x)
        y.backward(dy)
        return [y, *(leaf.grad for leaf in leaves)]

    return step


def worst_error(expected: list[Any], results: list[Any]) -> float:
    """Return the largest relative error. The results are spoilt afterwards, as in `checking`."""
    torch = device.load_torch()
    with torch.no_grad():
        errors = [(got - e).norm() / e.norm() for got, e in zip(results, expected, strict=True)]
        for result in results:
            result.fill_(torch.nan)
    return torch.stack(errors).max().item()


def training_step(run: Run, rows: int, count: int) -> Samples:
    """Time steps that are launched one by one, so that a slow host shows. Return the wall times."""
    torch = device.load_torch()
    from fuselt.torch import Linear

    torch.manual_seed(0)
    nn, like = torch.nn, {"device": "cuda", "dtype": getattr(torch, STEP_DTYPE)}
    x, dy = torch.randn(rows, WIDTH, **like), torch.randn(rows, WIDTH, **like)
    up, down = nn.Linear(WIDTH, HIDDEN, **like), nn.Linear(HIDDEN, WIDTH, **like)
    eager = nn.Sequential(up, nn.GELU(), down)
    fused = nn.Sequential(Linear.from_module(up, activation="gelu"), Linear.from_module(down))
    expected = step_of(copy.deepcopy(eager).float(), x.float(), dy.float())()
    builders = {"fuselt": partial(step_of, fused, x, dy), "torch": partial(step_of, eager, x, dy)}
    error_of, tolerance = partial(worst_error, expected), checking.TOLERANCE[STEP_DTYPE]
    calls = run.checked(f"step, {rows} rows", builders, error_of, tolerance)
    bursts = {name: timing.looped(call) for name, call in calls.items()}
    wall = timing.host_samples(bursts, count=count, rounds=15, wait=True, rests=True)
    host = timing.host_samples(bursts, count=count, rounds=7, rests=True)
    run.record["steps"][rows] = {
        name: timing.summarise(wall[name], "clock")._asdict()
        | {"host": statistics.median(host[name])}
        for name in calls
    }
    return wall


def main() -> int:
    run = Run("pytorch", parser(__doc__).parse_args())
    run.record["problem"] = f"{M}x{K}x{N} {DTYPE}, bias and GELU"
    run.record["block"] = f"{WIDTH} to {HIDDEN} to {WIDTH} with GELU, {STEP_DTYPE}"
    run.record["steps"] = {}
    calls: Samples = {}
    steps: dict[int, Samples] = {rows: {} for rows in STEPS}
    if not run.has_torch():
        return run.finish() or 1
    with run.attempt("per call"):
        calls = per_call(run)
    for rows, (count, _) in STEPS.items():
        with run.attempt(f"step, {rows} rows"):
            steps[rows] = training_step(run, rows, count)
    run.record["over_arrays"] = over = {
        name: paired(calls, name, sub, ARRAYS) for name in (TENSORS, TWO_STREAMS)
    }
    run.bar("us over CuPy arrays, tensors on one stream", over[TENSORS], most=4)
    speed = paired(calls, "torch", truediv, "fuselt.torch")
    run.bar("PyTorch / fuselt.torch, host time of a call", speed, least=1)
    for rows, (_, least) in STEPS.items():
        speed = paired(steps[rows], "torch", truediv, "fuselt")
        run.bar(f"PyTorch / fuselt.torch, step, {rows} rows", speed, least=least)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
