"""Kernel time of whole layers, beside PyTorch, CuPy, nvmath-python, quack and the roofline."""

import argparse
import contextlib
import importlib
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
from benchmarks.tables import VARIANTS

PEERS = ("torch", "cupy", "nvmath", "compile", "quack")
OURS, LAYER, TUNED = "fuselt", "fuselt Linear", "fuselt tuned"
LIBRARY, ON_LIBRARY = "fuselt cublaslt", {"backend": "cublaslt"}
NOISE = 0.97  # a ratio from here up is a tie

Row = dict[str, Any]
Builders = dict[str, Callable[[], timing.Call]]


def our_builders(shape: Shape, operands: tuple[Any, ...], folder: str, row: Row) -> Builders:
    """Offer fuselt as installed, through Linear, on cuBLASLt and tuned. Each notes its plan."""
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

    def on_library() -> timing.Call:
        with fuselt.options(**ON_LIBRARY):
            return under(ON_LIBRARY, installed(LIBRARY))

    def tuned() -> timing.Call:
        # Twice from nothing: only the first time compiles the kernels that the disk cache lacks.
        for figure in ("tuning_s", "retuning_s"):
            options = {"autotune": True, "tuning_cache": f"{folder}/{figure}"}
            with fuselt.options(**options):
                device.stream().synchronize()
                start = time.perf_counter()
                fuselt.linear(x, weights[0], bias, activation=act)
                device.stream().synchronize()
                row[figure] = time.perf_counter() - start
        with fuselt.options(**options):
            return under(options, installed(TUNED))

    return {OURS: installed, LAYER: through_layer, LIBRARY: on_library, TUNED: tuned}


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
    if "quack" in chosen and peers.suits_quack(shape):
        for name, tile in peers.QUACK_TILES.items():
            builders[name] = partial(peers.quack_call, *operands, act, tile)
    return builders


def bare_builders(operands: tuple[Any, ...], chosen: Collection[str]) -> Builders:
    """Return cuBLAS's product with no bias or activation, through fuselt and through PyTorch."""
    x, weights, _ = operands
    ours = under(ON_LIBRARY, timing.rotate(partial(fuselt.linear, x), weights))
    builders: Builders = {"fuselt bare": lambda: ours}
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
    ours = our_builders(shape, operands, folder, row)
    if arguments.no_tuning:
        del ours[TUNED]
    stack = contextlib.ExitStack()
    try:
        calls = check(ours, whole.error)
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
        "quack_us": fastest(us, "quack"),
        "bare_us": min((us[name] for name in us if "bare" in name), default=None),
        "host_us": {name: each.median for name, each in on_host.items()},
        "speedup": {name: ratio(fastest(us, "torch"), us.get(name)) for name in VARIANTS},
        "roofline_us": roofline.floor_us(shape),
    }


def add_bars(run: Run, rows: Sequence[Row], is_held_out: bool) -> None:
    """Each bar is taken over the measured shapes, and says how many. Means are geometric."""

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

    def group(name: str) -> list[Row]:
        return [r for r in rows if r["group"] == name]

    def speedups(name: str, among: Sequence[Row]) -> dict[str, float | None]:
        return {r["name"]: r["speedup"][name] for r in among}

    def over_bare(among: Sequence[Row]) -> dict[str, float | None]:
        return {r["name"]: ratio(r["us"].get(OURS), r["bare_us"]) for r in among}

    def against(peer: str, name: str) -> dict[str, float | None]:
        return {r["name"]: ratio(fastest(r["us"], peer), r["us"].get(name)) for r in rows}

    mean = statistics.geometric_mean
    activated, rest = group("activated"), [r for r in rows if r["group"] != "activated"]
    halves = [r for r in rows if r["dtype"].endswith("16")]
    # A mean gain over PyTorch depends on the shapes chosen, so each list has its own bars.
    if is_held_out:
        bar("PyTorch / installed, odd", mean, speedups(OURS, group("odd")), least=2.4)
    else:
        tall = [r for r in halves if r["group"] == "regular" and r["m"] > timing.FEW_ROWS]
        for what, values, least in (
            ("installed, activated", speedups(OURS, activated), 1.6),
            ("installed, regular, half precision, over 128 rows", speedups(OURS, tall), 1.11),
            ("installed, all but activated", speedups(OURS, rest), 1.38),
            ("tuned, all but activated", speedups(TUNED, rest), 1.28),
            ("installed, odd", speedups(OURS, group("odd")), 2.6),
            ("Linear, odd", speedups(LAYER, group("odd")), 3),
            ("installed, few-rows", speedups(OURS, group("few-rows")), 1.12),
        ):
            bar(f"PyTorch / {what}", mean, values, least=least)
        compiled = against("compile", OURS).get("lmhead")
        run.bar("torch.compile / installed, lmhead", compiled, least=1.05)
    bar("PyTorch / installed, worst but activated", min, speedups(OURS, rest), least=NOISE)
    bar("PyTorch / tuned, worst but activated", min, speedups(TUNED, rest), least=NOISE)
    bar("installed / bare cuBLAS, activated", mean, over_bare(activated), most=1)
    bar("installed / bare cuBLAS, activated, worst", max, over_bare(activated), most=1.15)
    doubles = [r for r in rows if r["dtype"] == "float64"]
    bar("installed / bare cuBLAS, float64", max, over_bare(doubles), most=1.2)
    for figure, when in (("tuning_s", "with any compiling"), ("retuning_s", "once compiled")):
        seconds = {r["name"]: r.get(figure) for r in halves if r["m"] * r["k"] * r["n"] <= 4096**3}
        bar(f"seconds to tune {when}, half precision, worst", max, seconds, most=1)
    bar("CuPy / installed, worst", min, against("cupy", OURS), least=NOISE)
    bar("nvmath-python / tuned, worst", min, against("nvmath", TUNED), least=NOISE)
    bar("quack / installed", mean, against("quack", OURS), least=1)


def read_arguments() -> tuple[argparse.Namespace, list[Shape]]:
    cli = parser(__doc__)
    cli.add_argument("--only", nargs="+", metavar="NAME", help="names of shapes or of groups")
    cli.add_argument("--shape", action="append", default=[], metavar="MxKxN:DTYPE:ACTIVATION")
    cli.add_argument("--held-out", action="store_true", help="use the second list of shapes")
    cli.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS[:3]),
        help="default: the first three",
    )
    cli.add_argument("--no-tuning", action="store_true", help="leave out the tuned contender")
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
    on_torch = {"torch", "compile", "quack"}
    if on_torch & set(arguments.peers) and not run.has_torch():
        arguments.peers = [peer for peer in arguments.peers if peer not in on_torch]
    for peer, module in (("nvmath", "nvmath.linalg.advanced"), ("quack", "quack.gemm_interface")):
        if peer in arguments.peers:
            arguments.peers.remove(peer)
            with run.attempt("import", peer):
                importlib.import_module(module)
                arguments.peers.append(peer)
    if "nvmath" in arguments.peers:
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
    add_bars(run, rows, arguments.held_out)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
