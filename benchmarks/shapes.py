"""Kernel time of whole layers, beside PyTorch, CuPy, nvmath-python and the roofline."""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import fuselt
from benchmarks import checking, data, device, peers, roofline, timing
from benchmarks.problems import HELD_OUT, SHAPES, Shape, parse_shape
from benchmarks.run import Run, fastest, parser, ratio, under

PEERS = ("torch", "cupy", "nvmath", "compile")
OURS, LAYER, TUNED = "fuselt", "fuselt Linear", "fuselt tuned"
NOISE = 0.97  # a ratio from here up is a tie

Row = dict[str, Any]
Builders = dict[str, Callable[[], timing.Call]]


def our_builders(shape: Shape, operands: tuple[Any, ...], folder: str, row: Row) -> Builders:
    """Offer fuselt as installed, through Linear and tuned. Each notes its plan in the row."""
    x, weights, bias = operands
    act = shape.activation

    def note(name: str, explanation: Any) -> None:
        row["backend"][name], row["plan"][name] = str(explanation.backend), str(explanation)

    def installed(name: str = OURS) -> timing.Call:
        note(name, fuselt.explain(fuselt.linear, x, weights[0], bias, activation=act))
        return timing.rotate(lambda w: fuselt.linear(x, w, bias, activation=act), weights)

    def through_layer() -> timing.Call:
        layers = [fuselt.Linear(w, bias, activation=act) for w in weights]
        note(LAYER, fuselt.explain(layers[0], x))
        return timing.rotate(lambda layer: layer(x), layers)

    def tuned() -> timing.Call:
        options = {"autotune": True, "tuning_cache": folder}
        with fuselt.options(**options):
            device.stream().synchronize()
            start = time.perf_counter()
            fuselt.linear(x, weights[0], bias, activation=act)
            device.stream().synchronize()
            row["tuning_s"] = time.perf_counter() - start
            return under(options, installed(TUNED))

    return {OURS: installed, LAYER: through_layer, TUNED: tuned}


def peer_builders(
    shape: Shape, operands: tuple[Any, ...], chosen: Collection[str], stack: contextlib.ExitStack
) -> Builders:
    act = shape.activation
    builders: Builders = {}
    if "torch" in chosen:
        for name, layer in peers.torch_spellings(act).items():
            builders[name] = partial(peers.torch_call, layer, *operands)
    if "compile" in chosen:
        builders["compile"] = lambda: peers.torch_call(peers.torch_compiled(act), *operands)
    if "cupy" in chosen and act in peers.CUPY_ACTIVATIONS:
        builders["cupy"] = partial(peers.cupy_call, *operands, act)
    if "nvmath" in chosen and act in peers.NVMATH_EPILOGUES:
        builders["nvmath"] = partial(peers.nvmath_call, *operands, act, stack)
    return builders


def bare_builders(operands: tuple[Any, ...], chosen: Collection[str]) -> Builders:
    """Return the product with no bias or activation: the faster of ours and PyTorch's counts."""
    x, weights, _ = operands
    builders: Builders = {"fuselt bare": lambda: timing.rotate(partial(fuselt.linear, x), weights)}
    if "torch" in chosen:
        builders["bare torch"] = partial(peers.torch_call, lambda x, w, _: x.mm(w.t()), *operands)
    return builders


def measure(run: Run, shape: Shape, arguments: argparse.Namespace, folder: str) -> Row:
    row: Row = shape._asdict() | {"size": shape.size, "backend": {}, "plan": {}}
    x, weight, bias = data.operands(shape.m, shape.k, shape.n, shape.dtype)
    weights = timing.weights_for(shape.m, weight)
    operands = (x, weights, bias)
    whole, bare = checking.Forward(x, weight, bias, shape.activation), checking.Forward(x, weight)
    check = partial(run.checked, shape.name, tolerance=checking.TOLERANCE[shape.dtype])
    stack = contextlib.ExitStack()
    try:
        calls = check(our_builders(shape, operands, folder, row), whole.error)
        calls |= check(peer_builders(shape, operands, arguments.peers, stack), whole.error)
        calls |= check(bare_builders(operands, arguments.peers), bare.error)
        row |= run.times(
            shape.name, calls, period=len(weights), rounds=arguments.rounds, eager=["cupy"]
        )
        us = row["us"]
        spelling = min((name for name in us if name.startswith("torch")), key=us.get, default=None)
        hosts = [name for name in (OURS, spelling, "cupy", "nvmath") if name in calls]
        on_host = timing.host_times({n: timing.looped(calls[n]) for n in hosts}, count=4, rounds=3)
    finally:
        with run.attempt(shape.name, "nvmath"):
            stack.close()
    return row | {
        "torch_spelling": spelling,
        "torch_us": fastest(us, "torch"),
        "bare_us": min((us[name] for name in us if "bare" in name), default=None),
        "host_us": {name: each.median for name, each in on_host.items()},
        "speedup": {n: ratio(fastest(us, "torch"), us.get(n)) for n in (OURS, LAYER, TUNED)},
        "roofline_us": roofline.floor_us(shape),
    }


def add_bars(run: Run, rows: Sequence[Row]) -> None:
    """Each bar is taken over the shapes that were measured, and says how many those are."""

    def bar(
        what: str, pick: Callable[..., Any], values: dict[str, float | None], **target: float
    ) -> None:
        known = {name: value for name, value in values.items() if value is not None}
        if not known:
            run.bar(what, None, **target)
        elif pick in (min, max):
            name = pick(known, key=known.get)
            run.bar(f"{what} ({name}, of {len(known)})", known[name], **target)
        else:
            run.bar(f"{what} ({len(known)} shapes)", pick(known.values()), **target)

    def speedups(name: str, group: str | None = None) -> dict[str, float | None]:
        return {r["name"]: r["speedup"][name] for r in rows if group in (None, r["group"])}

    def against(peer: str, name: str) -> dict[str, float | None]:
        return {r["name"]: ratio(r["us"].get(peer), r["us"].get(name)) for r in rows}

    mean = statistics.geometric_mean
    bar("PyTorch / installed, geometric mean", mean, speedups(OURS), least=1.24)
    bar("PyTorch / tuned, geometric mean", mean, speedups(TUNED), least=1.28)
    bar("PyTorch / installed, worst", min, speedups(OURS), least=0.93)
    bar("PyTorch / tuned, worst", min, speedups(TUNED), least=0.97)
    bar("PyTorch / installed, odd", mean, speedups(OURS, "odd"), least=2.6)
    bar("PyTorch / Linear, odd", mean, speedups(LAYER, "odd"), least=3)
    bar("PyTorch / installed, few-rows", mean, speedups(OURS, "few-rows"), least=1.12)
    doubles = {
        r["name"]: ratio(r["us"].get(OURS), r["bare_us"]) for r in rows if r["dtype"] == "float64"
    }
    bar("installed / bare product, float64", max, doubles, most=1.2)
    tuning = {
        r["name"]: r.get("tuning_s")
        for r in rows
        if r["dtype"].endswith("16") and r["m"] * r["k"] * r["n"] <= 4096**3
    }
    bar("seconds to tune, half precision, worst", max, tuning, most=1)
    bar("CuPy / installed, worst", min, against("cupy", OURS), least=NOISE)
    bar("nvmath-python / tuned, worst", min, against("nvmath", TUNED), least=NOISE)
    run.bar("torch.compile / installed, lmhead", against("compile", OURS).get("lmhead"), least=1)


def read_arguments() -> tuple[argparse.Namespace, list[Shape]]:
    cli = parser(__doc__)
    cli.add_argument("--only", nargs="+", metavar="NAME", help="names of shapes or of groups")
    cli.add_argument("--shape", action="append", default=[], metavar="MxKxN:DTYPE:ACTIVATION")
    cli.add_argument("--held-out", action="store_true", help="use the second list of shapes")
    cli.add_argument(
        "--peers", nargs="*", choices=PEERS, default=list(PEERS[:3]), help="default: not compile"
    )
    cli.add_argument("--rounds", type=int, default=11, help="samples of each contender")
    arguments = cli.parse_args()
    if arguments.rounds < 2:
        cli.error("--rounds must be at least 2")
    try:
        extra = [parse_shape(text) for text in arguments.shape]
    except ValueError as error:
        cli.error(str(error))
    listed = HELD_OUT if arguments.held_out else SHAPES
    if arguments.only:
        wanted = set(",".join(arguments.only).split(","))
        known = {word for shape in listed for word in (shape.name, shape.group)}
        if unknown := wanted - known:
            cli.error(f"--only {min(unknown)}: choose from {', '.join(sorted(known))}")
        return arguments, [s for s in listed if wanted & {s.name, s.group}] + extra
    return arguments, [*listed, *extra] if arguments.held_out or not extra else extra


def main() -> int:
    arguments, shapes = read_arguments()
    run = Run("shapes", arguments, "shapes-held-out" if arguments.held_out else None)
    if {"torch", "compile"} & set(arguments.peers) and not run.has_torch():
        arguments.peers = [peer for peer in arguments.peers if peer not in ("torch", "compile")]
    if "nvmath" in arguments.peers:
        arguments.peers.remove("nvmath")
        with run.attempt("import", "nvmath"):
            import nvmath.linalg.advanced  # noqa: F401

            arguments.peers.append("nvmath")
            run.record["nvmath_tuning_iterations"] = peers.NVMATH_TUNING_ITERATIONS
    rows = run.record["shapes"] = []
    with run.attempt("ceilings"):
        # First, while the GPU is cool.
        rates = {d: roofline.arithmetic_rate(d) / 1e6 for d in sorted({s.dtype for s in shapes})}
        run.record["ceilings"] = {"copy_tb_s": roofline.copy_bandwidth() / 1e6, "tflop_s": rates}
    with tempfile.TemporaryDirectory() as folder:
        for shape in shapes:
            print(shape.name, end=" ", file=sys.stderr, flush=True)
            with run.attempt(shape.name):
                rows.append(measure(run, shape, arguments, folder))
            run.save()  # a run that is cut short still leaves its figures
    print(file=sys.stderr)
    add_bars(run, rows)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
