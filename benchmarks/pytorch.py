"""fuselt in eager PyTorch: the host's time for a call on tensors, and training steps."""

import copy
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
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
TF32_ROWS = (2048, 16384)
# The points and the hidden widths of physics-informed networks, which have 2 inputs and 1 output.
PHYSICS = [(2000, (32,) * 4), (10_000, (20,) * 8), (100_000, (128,) * 4)]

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


def wall_times(
    run: Run, label: str, builders: dict[str, Any], exact: Any, tolerance: float, count: int
) -> Samples:
    """Time steps that are launched one by one, so that a slow host shows."""
    calls = run.checked(label, builders, partial(worst_error, exact), tolerance)
    bursts = {name: timing.looped(call) for name, call in calls.items()}
    wall = timing.host_samples(bursts, count=count, rounds=11, wait=True, rests=True)
    host = timing.host_samples(bursts, count=count, rounds=2, rests=True)
    run.record["steps"][label] = {
        name: timing.summarise(wall[name], "clock")._asdict()
        | {"host": statistics.median(host[name])}
        for name in calls
    }
    return wall


def block_step(run: Run, label: str, rows: int, count: int, dtype: str) -> Samples:
    """Time the GELU block before and after the swap. float32 runs under PyTorch's TF32 switch."""
    torch = device.load_torch()
    from fuselt.torch import Linear

    torch.manual_seed(0)
    nn, like = torch.nn, {"device": "cuda", "dtype": getattr(torch, dtype)}
    x, dy = torch.randn(rows, WIDTH, **like), torch.randn(rows, WIDTH, **like)
    up, down = nn.Linear(WIDTH, HIDDEN, **like), nn.Linear(HIDDEN, WIDTH, **like)
    eager = nn.Sequential(up, nn.GELU(), down)
    fused = nn.Sequential(Linear.from_module(up, activation="gelu"), Linear.from_module(down))
    exact = step_of(copy.deepcopy(eager).float(), x.float(), dy.float())()
    builders = {"fuselt": partial(step_of, fused, x, dy), "torch": partial(step_of, eager, x, dy)}
    torch.set_float32_matmul_precision("high")
    try:
        return wall_times(run, label, builders, exact, checking.TOLERANCE[STEP_DTYPE], count)
    finally:
        torch.set_float32_matmul_precision("highest")


def physics_step_of(network: Any, parameters: list[Any], points: Any) -> timing.Call:
    """Return a step on Burgers' equation, whose loss has first and second derivatives."""
    grad, x = device.load_torch().autograd.grad, points.detach().requires_grad_()

    def step() -> list[Any]:
        u = network(x)[:, 0]
        u_t, u_x = grad(u.sum(), x, create_graph=True)[0].unbind(1)
        u_xx = grad(u_x.sum(), x, create_graph=True)[0][:, 1]
        return [*grad((u_t + u * u_x - 0.01 * u_xx).square().mean(), parameters)]

    return step


def physics_step(run: Run, label: str, rows: int, widths: tuple[int, ...]) -> Samples:
    """Time a tanh network in float32: as PyTorch's layers, as `Linear` layers, and as `mlp`."""
    torch = device.load_torch()
    from fuselt.torch import Linear, mlp

    torch.manual_seed(0)
    nn, points = torch.nn, torch.randn(rows, 2, device="cuda")
    layers = nn.ModuleList(nn.Linear(k, n) for k, n in pairwise((2, *widths, 1))).cuda()

    def build(name: str, dtype: Any = torch.float32) -> timing.Call:
        *hidden, last = own = copy.deepcopy(layers).to(dtype)
        if name == "torch":
            network = nn.Sequential(*(each for h in hidden for each in (h, nn.Tanh())), last)
        elif name == "fuselt":
            swapped = (Linear.from_module(each, activation="tanh") for each in hidden)
            network = nn.Sequential(*swapped, Linear.from_module(last))
        else:
            weights, biases = [each.weight for each in own], [each.bias for each in own]
            network = partial(mlp, weights=weights, biases=biases, activation="tanh")
        return physics_step_of(network, [*own.parameters()], points.to(dtype))

    builders = {name: partial(build, name) for name in ("fuselt", "mlp", "torch")}
    exact = build("torch", torch.float64)()
    tolerance = checking.TOLERANCE["float32"] * 3 * len(layers)
    return wall_times(run, label, builders, exact, tolerance, 2)


def steps() -> Iterator[tuple[str, Any, float]]:
    """Yield each step's label, the function that times it, and its bar."""
    for rows, (count, least) in STEPS.items():
        yield f"{rows} rows", partial(block_step, rows=rows, count=count, dtype=STEP_DTYPE), least
    for rows in TF32_ROWS:
        yield f"{rows} rows in TF32", partial(block_step, rows=rows, count=3, dtype="float32"), 1
    for rows, widths in PHYSICS:
        label = f"physics-informed, {rows} points, {len(widths)} layers of {widths[0]}"
        yield label, partial(physics_step, rows=rows, widths=widths), 0.9


def main() -> int:
    run = Run("pytorch", parser(__doc__).parse_args())
    run.record["problem"] = f"{M}x{K}x{N} {DTYPE}, bias and GELU"
    run.record["block"] = f"{WIDTH} to {HIDDEN} to {WIDTH} with GELU, {STEP_DTYPE}"
    run.record["steps"] = {}
    calls: Samples = {}
    if not run.has_torch():
        return run.finish() or 1
    with run.attempt("per call"):
        calls = per_call(run)
    run.record["over_arrays"] = over = {
        name: paired(calls, name, sub, ARRAYS) for name in (TENSORS, TWO_STREAMS)
    }
    run.bar("us over CuPy arrays, tensors on one stream", over[TENSORS], most=4)
    speed = paired(calls, "torch", truediv, "fuselt.torch")
    run.bar("PyTorch / fuselt.torch, host time of a call", speed, least=1)
    for label, time_step, least in steps():
        samples: Samples = {}
        with run.attempt(label):
            samples = time_step(run, label)
        for name in [each for each in samples if each != "torch"] or ["fuselt"]:
            speed = paired(samples, "torch", truediv, name)
            run.bar(f"PyTorch / {name}, step, {label}", speed, least=least)
        run.save()
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
