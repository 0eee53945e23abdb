"""The speed and error of float32 and complex64, against CuPy and PyTorch with TF32 off."""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

import fuselt
from benchmarks import data, device, timing
from benchmarks.calls import Call, dense
from benchmarks.contenders import checked
from benchmarks.run import Run, fastest, parser, under

LAYERS = [
    (4096, 4096, 4096), (8192, 8192, 8192), (4096, 768, 3072), (4096, 3072, 768),
    (2048, 384, 1536), (1024, 1024, 1024), (8192, 288, 96), (16384, 64, 16384),
    (262144, 256, 256), (1048576, 128, 128), (1048576, 64, 64),
]  # fmt: skip
RELU_LAYERS = "layers with ReLU"
BF16X3 = {"fp32_precision": "bf16x3"}
SEARCH, SEARCH_BAND = (16384, 128, 131072), 2048
SEARCH_MS = 15.8 / 3  # on Hopper, a third of the time of the FMA route, which other GPUs take
SIDE = 2048  # of the results whose errors are measured


def layer(m: int, k: int, n: int, activation: str, **more: Any) -> Call:
    operands = {"x": dense(m, k), "weight": dense(n, k), "bias": dense(n), **more}
    return Call("", "float32", operands, activation)


def product(a: Any, b: Any, dtype: str = "float32") -> Call:
    return Call("", dtype, {"a": a, "b": b})


def works() -> Iterator[tuple[str, float, Call, dict[str, str]]]:
    """Yield each call with its group, the group's bar and fuselt's options."""
    for size in LAYERS:
        yield RELU_LAYERS, 2.4, layer(*size, "relu"), {}
    orders = dense(4096, 4096), dense(4096, 4096).T
    for call in (product(a, b) for a in orders for b in orders):
        yield str(call), 2.5, call, {}
    for side in (2048, 4096):
        call = product(dense(side, side), dense(side, side), "complex64")
        yield str(call), 2.3, call, {}
    yield (
        "a tanh layer and its gradients",
        2.2,
        layer(4096, 768, 3072, "tanh", dy=dense(4096, 3072)),
        {},
    )
    for x in (dense(1048576, 256), dense(65536, 4096)):
        yield f"X.T @ X of {x.shape}", 2.0, product(x.T, x), {}
    for size in (LAYERS[0], LAYERS[2]):
        yield f"bf16x3 at {size}", 4.1, layer(*size, "relu"), BF16X3


def speed_row(run: Run, label: str, calls: dict[str, timing.Call]) -> dict[str, Any]:
    us = run.times(label, calls, rounds=5, eager=["cupy"])["us"]
    peer = fastest(us, "torch")
    times = {"us": us["fuselt"], "cupy_us": us.get("cupy"), "torch_us": peer}
    return {"call": label, **times, "speed": peer / us["fuselt"]}


def time_works(run: Run) -> None:
    speeds: dict[tuple[str, float], list[float]] = {}
    for group, bar, call, options in works():
        label = " ".join([str(call), *options.values()])
        with run.attempt(label):
            calls = checked(run, call)
            if group != RELU_LAYERS:  # a bare product of CuPy's runs PyTorch's kernel
                calls.pop("cupy", None)
            row = speed_row(run, label, calls | {"fuselt": under(options, calls["fuselt"])})
            if group == RELU_LAYERS:
                (m, k), (n, _) = (call.operands[name].shape for name in ("x", "weight"))
                row["size"] = f"{m}x{k}x{n}"
            run.record["speeds"].append(row)
            speeds.setdefault((group, bar), []).append(row["speed"])
    for (group, bar), values in speeds.items():
        run.bar(group, statistics.geometric_mean(values), least=bar)


def time_search(run: Run) -> None:
    """Time an argmin, beside PyTorch in bands of rows."""
    x, points, bias = data.operands(*SEARCH, "float32")
    search = partial(fuselt.matmul_reduce, x, points.T, "argmin", bias=bias)
    torch, tensors = device.load_torch(), [data.to_torch(each) for each in (x, points, bias)]

    def in_bands() -> Any:
        bands = tensors[0].split(SEARCH_BAND)
        return torch.cat([torch.addmm(tensors[2], band, tensors[1].T).argmin(1) for band in bands])

    # The operands repeat, so two indices may be equally near.
    found = (points[each.ravel()] for each in (search(), data.to_cupy(in_bands())))
    if cupy.equal(*found).all(axis=1).mean() < 0.999:
        raise ArithmeticError("the nearest points differ from PyTorch's")
    row = speed_row(run, "argmin {}x{}x{}".format(*SEARCH), {"fuselt": search, "torch": in_bands})
    run.record["speeds"].append(row)
    run.bar("argmin, in milliseconds", row["us"] / 1000, most=SEARCH_MS)


def error_cases(torch: Any) -> Iterator[tuple[str, Any, Any]]:
    def draw(distribution: Callable[..., Any], k: int) -> list[Any]:
        return [distribution(SIDE, k, device="cuda") for _ in "xw"]

    torch.manual_seed(0)
    for k in (32, 256, 4096):
        yield f"normal, K = {k:,}", *draw(torch.randn, k)
    for k in (32, 256, 65536):
        yield f"positive, K = {k:,}", *draw(torch.rand, k)
    (x, w), spread = draw(torch.randn, 512), torch.logspace(-12, 12, 512, device="cuda")
    yield "columns from 1e-12 to 1e12", x * spread, w / spread
    yield "x near 1e37", x * 1e37, w * 1e-20
    yield "x near 1e-36", x * 1e-36, w * 1e30
    yield "x subnormal", x * 1e-41, w * 1e30
    yield "x from a sharp softmax", (30 * x).softmax(1), w
    yield "the identity", draw(torch.randn, SIDE)[0], torch.eye(SIDE, device="cuda")
    yield "integers", *((300 * each).round() for each in draw(torch.randn, 64))


def measure_errors(run: Run) -> None:
    """Record the error's norm over the result's, and its worst share of the sum of |x||w|."""
    worst_ratio = 0.0
    for label, x, w in error_cases(device.load_torch()):
        exact, size = x.double() @ w.double().T, x.double().abs() @ w.double().abs().T
        ours = partial(fuselt.linear, x, w)
        calls = {"fuselt": ours, "torch": partial(x.matmul, w.T)}
        row = speed_row(run, label, calls)
        for name, y in (("fuselt", data.to_torch(ours())), ("cublas", calls["torch"]())):
            error = (y - exact).abs()
            row[name] = [float(error.norm() / exact.norm()), float((error / size).max())]
        run.record["errors"].append(row)
        pairs = zip(row["fuselt"], row["cublas"], strict=True)
        worst_ratio = max(worst_ratio, *(own / max(other, 1e-30) for own, other in pairs))
    run.bar("the error over cuBLAS's, worst", worst_ratio, most=1)


def main() -> int:
    run = Run("float32", parser(__doc__).parse_args())
    if not run.has_torch():
        return run.finish() or 1
    run.record |= {"speeds": [], "errors": []}
    for part in (time_works, time_search, measure_errors):
        with run.attempt(part.__name__):
            part(run)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
