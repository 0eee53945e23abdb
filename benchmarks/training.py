"""Every activation, forward and backward, beside PyTorch; and the epilogue pass's bandwidth."""

import sys
from functools import partial
from typing import Any

import fuselt
from benchmarks import checking, data, device, peers, roofline, timing
from benchmarks.problems import ACTIVATIONS, GATED
from benchmarks.run import Run, fastest, parser, ratio, under

DTYPE = "float16"
TOLERANCE = checking.TOLERANCE[DTYPE]
LARGE, SMALL = (4096, 768, 3072), (64, 256, 256)
# A short K, so that the product hides little, and a result ten times an H100's L2 cache.
STREAMING = (65536, 64, 4096)
OWN_PASS = [name for name in ACTIVATIONS if name not in ("relu", "gelu_tanh")]
TRAINED = ("gelu", "relu")

Row = dict[str, Any]


def versus_torch(times: Row) -> Row:
    ours, theirs = times["us"].get("fuselt"), fastest(times["us"], "torch")
    return times | {"fuselt_us": ours, "torch_us": theirs, "speedup": ratio(theirs, ours)}


def forward(run: Run, activation: str, with_torch: bool) -> Row:
    x, weight, bias = data.operands(*LARGE, DTYPE)
    builders = {"fuselt": lambda: partial(fuselt.linear, x, weight, bias, activation=activation)}
    if with_torch:
        for name, layer in peers.torch_spellings(activation).items():
            builders[name] = partial(peers.torch_call, layer, x, [weight], bias)
    label, expected = f"forward {activation}", checking.Forward(x, weight, bias, activation)
    return versus_torch(run.times(label, run.checked(label, builders, expected.error, TOLERANCE)))


def steps(
    run: Run, size: tuple[int, int, int], activation: str, with_torch: bool
) -> dict[str, timing.Call]:
    """Return checked calls that each run forward, then backward to all three gradients."""
    x, weight, bias = data.operands(*size, DTYPE)
    dy = data.random((size[0], size[2]), DTYPE, seed=4)

    def ours() -> tuple[Any, ...]:
        _y, backward = fuselt.linear_vjp(x, weight, bias, activation=activation)
        gradients = backward(dy)
        return gradients.x, gradients.weight, gradients.bias

    def in_torch() -> timing.Call:
        # torch._addmm_activation has no derivative, so F.linear is the only fused spelling.
        torch, function = device.load_torch(), peers.torch_activation(activation)
        leaves = [data.to_torch(array).detach().requires_grad_() for array in (x, weight, bias)]
        grad, linear, tdy = torch.autograd.grad, torch.nn.functional.linear, data.to_torch(dy)
        return lambda: grad(function(linear(*leaves)), leaves, tdy)

    builders = {"fuselt": lambda: ours} | ({"torch": in_torch} if with_torch else {})
    expected = checking.Backward(x, weight, bias, dy, activation)
    # A sum within rounding of zero may land on the other side of ReLU's kink, which costs a term.
    tolerance = 5 * TOLERANCE if activation == "relu" else TOLERANCE
    return run.checked(f"step {activation}", builders, expected.error, tolerance)


def large_step(run: Run, activation: str, with_torch: bool) -> Row:
    return versus_torch(run.times(f"step {activation}", steps(run, LARGE, activation, with_torch)))


def small_step(run: Run, activation: str, with_torch: bool) -> Row:
    calls = steps(run, SMALL, activation, with_torch)
    bursts = {name: timing.looped(call) for name, call in calls.items()}
    times = timing.host_times(bursts, count=40, rounds=21, wait=True)
    return versus_torch({"us": {name: each.median for name, each in times.items()}})


def epilogue_pass(run: Run) -> dict[str, Row]:
    """Time the pass as the layer less the same layer with no activation."""
    x, weight, bias = data.operands(*STREAMING, DTYPE)
    calls: dict[str, timing.Call] = {}
    for activation in (None, *OWN_PASS):
        layer = partial(fuselt.linear, x, weight, bias, activation=activation)
        builder = {f"fuselt {activation}": partial(under, {"backend": "cublaslt"}, layer)}
        expected = checking.Forward(x, weight, bias, activation)
        calls |= run.checked("epilogue pass", builder, expected.error, TOLERANCE)
    us = run.times("epilogue pass", calls)["us"]
    product_bytes = STREAMING[0] * STREAMING[2] * x.itemsize
    run.record["copy_tb_s"] = roofline.copy_bandwidth() / 1e6
    rows = {}
    for activation in OWN_PASS:
        if f"fuselt {activation}" in us:
            extra = us[f"fuselt {activation}"] - us["fuselt None"]
            # A gate or a slope can shrink a sum that overflows float16, so the product is float32.
            is_wide = activation in (*GATED, "leaky_relu")
            bandwidth = product_bytes * ((1.5 if activation in GATED else 2) + 2 * is_wide) / extra
            share = bandwidth / roofline.copy_bandwidth()
            rows[activation] = {"us": extra, "tb_s": bandwidth / 1e6, "of_copy": share}
    return rows


def add_bars(run: Run) -> None:
    def figures(part: str, field: str = "speedup") -> dict[str, float]:
        return {name: row[field] for name, row in run.record[part].items() if row[field]}

    def worst(what: str, values: dict[str, float], least: float) -> None:
        name = min(values, key=values.get, default=None)
        run.bar(f"{what} ({name}, of {len(values)})", values.get(name), least=least)

    others = figures("forward")
    run.bar("PyTorch / fuselt, forward, gelu", others.pop("gelu", None), least=1.1)
    worst("PyTorch / fuselt, forward, worst other", others, 1)
    for name, least in (("gelu", 1.3), ("relu", 1.15)):
        run.bar(f"PyTorch / fuselt, step, {name}", figures("step").get(name), least=least)
    for name in TRAINED:
        run.bar(f"PyTorch / fuselt, small step, {name}", figures("small_step").get(name), least=2.5)
    worst("epilogue pass / device copy, worst", figures("epilogue_pass", "of_copy"), 0.85)


def main() -> int:
    run = Run("training", parser(__doc__).parse_args())
    with_torch = run.has_torch()
    sizes = {"large": LARGE, "small": SMALL, "streaming": STREAMING}
    run.record["sizes"] = {k: "x".join(map(str, size)) + f" {DTYPE}" for k, size in sizes.items()}
    for part, measure, activations in (
        ("forward", forward, ACTIVATIONS),
        ("step", large_step, TRAINED),
        ("small_step", small_step, TRAINED),
    ):
        run.record[part] = {}
        for activation in activations:
            with run.attempt(f"{part} {activation}"):
                run.record[part][activation] = measure(run, activation, with_torch)
    run.record["epilogue_pass"] = {}
    with run.attempt("epilogue pass"):
        run.record["epilogue_pass"] = epilogue_pass(run)
    add_bars(run)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
