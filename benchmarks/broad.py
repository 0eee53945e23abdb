"""Over a thousand ordinary calls, against the better of PyTorch and CuPy."""

import functools
import re
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cupy
import numpy as np

import fuselt
from benchmarks import data, device, timing
from benchmarks.calls import Call, dense, generate
from benchmarks.run import PEER_LENIENCY, Run, parser

POOL_BYTES = 2 << 30
SLOWER = 1.15
TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 1e-4, "complex64": 1e-4}
DOUBLE_TOLERANCE = 1e-11

Arrays = Mapping[str, Any]


@functools.cache
def _pool(dtype: str) -> tuple[cupy.ndarray, Any]:
    """Return the memory of one type's operands. The values are small, so that no sum overflows."""
    real = {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)
    pool = data.random((POOL_BYTES // np.dtype(real).itemsize,), real, seed=1, scale=0.125)
    device.stream().synchronize()
    return pool.view(dtype), data.to_torch(pool, dtype if real == dtype else real)


def operands_of(call: Call) -> tuple[Arrays, Arrays]:
    """Return the call's operands as CuPy's arrays, and as tensors in the same memory."""
    (pool, reals), start, arrays, tensors = _pool(call.dtype), 0, {}, {}
    flat = reals.view(getattr(device.load_torch(), call.dtype))
    for name, layout in call.operands.items():
        strides = [stride * pool.itemsize for stride in layout.strides]
        memory = pool.data + start * pool.itemsize
        arrays[name] = cupy.ndarray(layout.shape, pool.dtype, memory, strides)
        tensors[name] = flat.as_strided(layout.shape, layout.strides, start)
        span = sum(
            (size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True)
        )
        start += span // 512 * 512 + 512
    return arrays, tensors


def with_fuselt(activation: str | None, operands: Arrays) -> timing.Call:
    given = dict(operands)
    if (dy := given.pop("dy", None)) is not None:
        return lambda: fuselt.linear_vjp(**given, activation=activation)[1](dy)
    function = fuselt.linear if "x" in given else fuselt.matmul
    return functools.partial(function, **given, activation=activation)


def with_torch(activation: str | None, operands: Arrays) -> timing.Call:
    torch = device.load_torch()
    x, weight, bias, residual, dy, a, b, c = map(
        operands.get, ("x", "weight", "bias", "residual", "dy", "a", "b", "c")
    )
    functional, aten = torch.nn.functional, torch.ops.aten
    activate = getattr(functional, activation) if activation else lambda z: z

    def layer() -> Any:
        y = activate(functional.linear(x, weight, bias))
        return y if residual is None else y.add_(residual)

    def step() -> Any:  # what autograd would launch
        activate(z := functional.linear(x, weight, bias))
        if activation == "relu":
            dz = aten.threshold_backward(dy, z, 0)
        else:
            dz = getattr(aten, f"{activation}_backward")(dy, z) if activation else dy
        return dz @ weight, dz.T @ x, dz.sum(0)

    def product() -> Any:
        if c is None:
            return a @ b
        return torch.addmm(c, a, b) if a.ndim == 2 else (a @ b).add_(c)

    return product if x is None else layer if dy is None else step


def with_cupy(activation: str | None, operands: Arrays) -> timing.Call | None:
    """Return None where CuPy would need more launches than PyTorch, or lacks the type."""
    a, b, *terms = operands.values()
    if activation or "dy" in operands or a.dtype.name == "bfloat16":
        return None
    b = b.T if "x" in operands else b

    def product() -> cupy.ndarray:
        y = a.dot(b) if b.ndim <= 2 else a @ b
        for term in terms:
            y += term
        return y

    return product


def _error(result: Any, expected: Any) -> float:
    if isinstance(expected, tuple):
        return max(map(_error, result, expected))
    if isinstance(result, cupy.ndarray):
        result = data.to_torch(cupy.ascontiguousarray(result)).view(result.shape)
    return float((result - expected).abs().max() / max(expected.abs().max(), 0.1))


def checked(run: Run, call: Call) -> dict[str, timing.Call]:
    """Return the contenders whose result is that of PyTorch in double precision."""
    torch, (arrays, tensors) = device.load_torch(), operands_of(call)
    wide = torch.complex128 if "complex" in call.dtype else torch.float64
    expected = with_torch(call.activation, {n: t.to(wide) for n, t in tensors.items()})()
    contenders = {
        "fuselt": with_fuselt(call.activation, arrays),
        "torch": with_torch(call.activation, tensors),
        "cupy": with_cupy(call.activation, arrays),
    }
    builders = {name: (lambda f=each: f) for name, each in contenders.items() if each}
    tolerance = TOLERANCES.get(call.dtype, DOUBLE_TOLERANCE) * PEER_LENIENCY ** ("dy" in arrays)
    return run.checked(str(call), builders, lambda result: _error(result, expected), tolerance)


def compile_all(calls: list[Call]) -> None:
    """Make each call once on several cores, since compiling would else be most of the run."""

    def make(call: Call, arrays: Arrays) -> None:
        for contender in (with_fuselt, with_cupy):
            with suppress(Exception):  # the checked run reports it
                contender(call.activation, arrays)()

    with ThreadPoolExecutor() as pool:
        list(pool.map(make, calls, [operands_of(call)[0] for call in calls]))
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()


def plan_of(call: Call) -> str:
    if "dy" in call.operands:
        return "-"
    function = fuselt.linear if "x" in call.operands else fuselt.matmul
    explanation = fuselt.explain(function, **operands_of(call)[0], activation=call.activation)
    steps = re.findall(r"\d\. (?:fuselt_)?([\w]+)", str(explanation))
    return ", ".join(dict.fromkeys(steps)) + f" ({len(steps)} launches)" * (len(steps) > 3)


def measure(run: Run, call: Call) -> dict[str, Any] | None:
    contenders = checked(run, call)
    with run.attempt(str(call)):
        us = timing.brief_times(contenders, stalled=["cupy"])
        peer = min(time for name, time in us.items() if name != "fuselt")
        row = {"kind": call.kind, "call": str(call), "plan": plan_of(call), "us": us}
        return row | {"speed": peer / us["fuselt"]}
    return None


def _rewritten(name: str, arrays: Arrays) -> timing.Call:
    """Return the best way to write one of the broadcast examples by hand, with fuselt or `@`."""
    a, b, *residual = arrays.values()
    if residual:
        return lambda: (a.view(-1, a.shape[-1]) @ b.T).view(*a.shape[:-1], -1).add_(residual[0])
    return (
        (lambda: b[..., 0] @ a.T)
        if name.endswith("left")
        else lambda: a[:, :, 0].transpose(0, 1) @ b
    )


def named_examples(run: Run) -> None:
    """Time the calls that have bars of their own."""
    x, weight = dense(4096, 2, 1024), dense(1024, 1024)
    examples = {
        "a residual of (2, N)": {"x": x, "weight": weight, "residual": dense(2, 1024)},
        "a residual of (4096, 1, N)": {"x": x, "weight": weight, "residual": dense(4096, 1, 1024)},
        "a matrix shared on the left": {"a": dense(4096, 4096), "b": dense(192, 4096, 1)},
        "a batch shared on the right": {"a": dense(4096, 256, 1, 100), "b": dense(256, 100, 100)},
    }
    tiny = {"a": dense(10**6, 3, 3), "b": dense(10**6, 3, 3)}

    def compare(name: str, operands: Arrays, peer: Callable[[Arrays], timing.Call]) -> float:
        arrays, tensors = operands_of(Call(name, "float32", dict(operands)))
        us = timing.brief_times({"fuselt": with_fuselt(None, arrays), "peer": peer(tensors)})
        return us["peer"] / us["fuselt"]

    speed = compare("tiny", tiny, functools.partial(with_torch, None))
    run.bar("a million float32 3x3 products, against PyTorch", speed, least=12)
    for name, operands in examples.items():
        speed = compare(name, operands, functools.partial(_rewritten, name))
        run.bar(f"{name}, against its rewrite by hand", speed, least=0.7)


def main() -> int:
    cli = parser(__doc__)
    cli.add_argument("--calls", type=int, default=1200, help="how many to generate")
    cli.add_argument("--seed", type=int, default=0, help="another gives other calls")
    arguments = cli.parse_args()
    run, calls = Run("broad", arguments), list(generate(arguments.calls, arguments.seed))
    if not run.has_torch():
        return run.finish() or 1
    compile_all(calls)
    run.record["calls"] = rows = list(filter(None, (measure(run, call) for call in calls)))
    speeds = [row["speed"] for row in rows]
    run.bar("geometric mean, against the better peer", statistics.geometric_mean(speeds), least=1.3)
    run.bar("share over 15% slower", statistics.mean(s < 1 / SLOWER for s in speeds), most=0.02)
    run.bar("the worst call", min(speeds), least=0.67)
    with run.attempt("the named examples"):
        named_examples(run)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
