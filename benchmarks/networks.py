"""Whole networks, beside eager PyTorch's best spelling and beside fuselt layer by layer."""

import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import fuselt
from benchmarks import checking, data, device, peers, timing
from benchmarks.problems import GATED
from benchmarks.pytorch import worst_error
from benchmarks.run import Run, explained, fastest, free_memory, in_parallel, parser, ratio
from fuselt._backends.network.shape import FORMS
from fuselt._dispatch.cache import forget_plans

FUSELT, BY_LAYER, COMPILE = "fuselt", "fuselt by layer", "compile"
ROWS = 786_432
WALL_CALLS, WALL_ROUNDS = 100, 15
COMPILE_THREADS = 3  # for each of the six processes that run torch.compile

sine = fuselt.activation(np.sin)


class Case(NamedTuple):
    rows: int
    widths: tuple[int, ...]  # of the input, and then of each layer's output
    activation: str
    dtype: str = "float16"
    work: str = "inference"  # or "step", "step with dx", "wall on arrays" or "wall on tensors"
    uses_wgmma: bool = True

    @property
    def trains(self) -> bool:
        return self.work.startswith("step")

    @property
    def is_on_tensors(self) -> bool:
        return self.trains or self.work == "wall on tensors"

    def __str__(self) -> str:
        runs = [(width, len([*same])) for width, same in groupby(self.widths)]
        widths = "-".join(f"{width}x{count}" if count > 1 else str(width) for width, count in runs)
        words = [self.work, self.dtype, self.activation, widths, f"{self.rows} rows"]
        return ", ".join(words if self.uses_wgmma else [*words, "mma.sync"])


class Operands(NamedTuple):
    x: Any
    weights: Sequence[Any]
    biases: Sequence[Any]


def widths_of(inputs: int, width: int, outputs: int, hidden: int = 4) -> tuple[int, ...]:
    return (inputs, *[width] * hidden, outputs)


def changed(cases: Sequence[Case], **fields: Any) -> list[Case]:
    return [case._replace(**fields) for case in cases]


SIX = [Case(ROWS, widths_of(64, w, 16), name) for w in (64, 128, 256) for name in ("relu", "silu")]
FOUR = SIX[:4]
ODD = [
    Case(ROWS, widths_of(3, 50, 1), "relu"),
    Case(ROWS, widths_of(39, 50, 2), "silu"),
    Case(ROWS, widths_of(63, 100, 3), "relu"),
    Case(ROWS, widths_of(3, 100, 4), "silu"),
    Case(ROWS, widths_of(39, 200, 4), "relu"),
    Case(ROWS, widths_of(63, 200, 1), "silu"),
]
BLOCK = Case(16384, (1024, 4096, 1024), "gelu", "bfloat16", "step with dx")
# Each bar is on the geometric mean of PyTorch's time over ours.
BARS = {
    "six networks": (SIX, 4.5),
    "odd sizes": (ODD, 4),
    "four without wgmma": (changed(FOUR, uses_wgmma=False), 3.8),
    "four in float32": (changed(FOUR, dtype="float32"), 3),
    "six steps in bfloat16": (changed(SIX, dtype="bfloat16", work="step"), 2.7),
    "four steps in float32": (changed(FOUR, dtype="float32", work="step"), 2.3),
    "a step of the GELU block": ([BLOCK], 1.17),
    "256 rows on arrays": (changed(FOUR, rows=256, work="wall on arrays"), 5),
    "256 rows on tensors": (changed(FOUR, rows=256, work="wall on tensors"), 5),
}
SHAPES = [
    Case(1, widths_of(17, 256, 6, 2), "tanh", "float32"),
    Case(1, widths_of(32, 96, 8, 3), "gelu"),
    Case(64, (784, 128, 10), "relu", "float32"),
    Case(10_000, (784, 128, 10), "relu"),
    Case(1000, widths_of(2, 20, 1, 9), "tanh", "float32"),
    Case(100_000, widths_of(2, 20, 1, 9), "tanh", "float32"),
    Case(10_000, widths_of(2, 20, 1, 9), "tanh", "float64"),
    Case(100_000, widths_of(32, 32, 3, 1), "relu"),
    Case(100_000, widths_of(2, 96, 3, 3), "sine", "float32"),
    Case(5000, widths_of(40, 160, 12, 5), "gelu", "bfloat16"),
    Case(100_000, widths_of(40, 160, 12, 5), "gelu", "bfloat16"),
    Case(30_000, widths_of(40, 160, 12, 2), "gelu", "float32"),
    Case(50_000, widths_of(96, 96, 96, 2), "swiglu", "bfloat16"),
    Case(20_000, widths_of(64, 512, 8, 3), "relu"),
    Case(300, widths_of(63, 256, 4, 7), "relu"),
    Case(128, (784, 128, 10), "relu", "float32", "step"),
    Case(10_000, widths_of(2, 20, 1, 9), "tanh", "float32", "step"),
    Case(10_000, widths_of(3, 32, 1, 3), "tanh", "float64", "step"),
    Case(65_536, widths_of(2, 96, 3, 3), "sine", "float32", "step"),
    Case(256, widths_of(32, 32, 4, 2), "gelu", "float32", "step with dx"),
    Case(100_000, widths_of(40, 160, 12, 5), "gelu", "bfloat16", "step"),
    Case(50_000, widths_of(96, 96, 96, 2), "swiglu", "bfloat16", "step with dx"),
    Case(20_000, widths_of(64, 512, 8, 3), "silu", "bfloat16", "step"),
]
TABLES = {"bars": [case for cases, _ in BARS.values() for case in cases], "shapes": SHAPES}

drawn = cache(data.random)  # many cases share their input, which is large


def arrays_of(case: Case) -> Operands:
    weights, biases = [], []
    for layer, (k, n) in enumerate(pairwise(case.widths), 1):
        is_gated = case.activation in GATED and layer < len(case.widths) - 1
        columns = 2 * n if is_gated else n
        weights.append(drawn((columns, k), case.dtype, seed=2 * layer, scale=k**-0.5))
        biases.append(drawn((columns,), case.dtype, seed=2 * layer + 1, scale=0.25))
    return Operands(drawn((case.rows, case.widths[0]), case.dtype, seed=1), weights, biases)


def tensors_of(case: Case, dtype: Any = None) -> Operands:
    """Return new leaves, which share the arrays' memory unless they have another dtype."""

    def leaf(array: Any, trains: bool) -> Any:
        tensor = data.to_torch(array)
        return tensor.to(dtype or tensor.dtype).detach().requires_grad_(trains)

    x, *parameters = arrays_of(case)
    weights, biases = ([leaf(array, case.trains) for array in each] for each in parameters)
    return Operands(leaf(x, case.work == "step with dx"), weights, biases)


def call_of(case: Case, forward: timing.Call, operands: Operands) -> timing.Call:
    """Return the forward pass, or else a step whose loss is half the result's sum of squares."""
    if not case.trains:
        return forward
    grad, (x, weights, biases) = device.load_torch().autograd.grad, operands
    leaves = [each for each in (x, *weights, *biases) if each.requires_grad]

    def step() -> list[Any]:
        y = forward()
        dy = y.detach()
        return [dy, *grad(y, leaves, dy)]

    return step


def by_layer(hidden: peers.Layer, last: peers.Layer, operands: Operands) -> timing.Call:
    *layers, (last_weight, last_bias) = zip(operands.weights, operands.biases, strict=True)

    def forward() -> Any:
        x = operands.x
        for weight, bias in layers:
            x = hidden(x, weight, bias)
        return last(x, last_weight, last_bias)

    return forward


def our_arguments(case: Case) -> tuple[Any, Operands, Any]:
    """Return the module that has our functions for this case, the operands and the activation."""
    activation = sine if case.activation == "sine" else case.activation
    if case.is_on_tensors:
        return fuselt.torch, tensors_of(case), activation
    return fuselt, arrays_of(case), activation


def fused(case: Case) -> partial[Any]:
    module, operands, activation = our_arguments(case)
    return partial(module.mlp, *operands, activation=activation)


def with_fuselt(case: Case) -> timing.Call:
    forward = fused(case)
    return call_of(case, forward, Operands(*forward.args))


def with_fuselt_layers(case: Case) -> timing.Call:
    module, operands, activation = our_arguments(case)
    hidden = partial(module.linear, activation=activation)
    return call_of(case, by_layer(hidden, module.linear, operands), operands)


def torch_spellings(case: Case) -> dict[str, peers.Layer]:
    """Return the spellings of a hidden layer that could be PyTorch's fastest."""
    linear = device.load_torch().nn.functional.linear
    if case.activation == "sine":
        return {
            "torch linear": lambda x, w, b: linear(x, w, b).sin(),
            "torch in place": lambda x, w, b: linear(x, w, b).sin_(),
        }
    # A separate pass for the bias is never faster, and _addmm_activation has no derivative.
    left_out = ("torch mm", "torch fused") if case.trains else ("torch mm",)
    spellings = peers.torch_spellings(case.activation)
    return {name: layer for name, layer in spellings.items() if name not in left_out}


def with_torch(case: Case, spelling: str = "torch linear", dtype: Any = None) -> timing.Call:
    tensors, linear = tensors_of(case, dtype), device.load_torch().nn.functional.linear
    return call_of(case, by_layer(torch_spellings(case)[spelling], linear, tensors), tensors)


def with_compile(case: Case) -> timing.Call:
    torch = device.load_torch()
    torch.compiler.reset()  # after a few shapes on one function it would silently run eagerly
    # The graph is ours, as for every contender.
    mode = "max-autotune-no-cudagraphs"
    return torch.compile(with_torch(case), mode=mode, dynamic=False, fullgraph=True)


def fill_compile_cache(case: Case) -> None:
    """Compile a case in a process of its own, so that the run finds it in Inductor's cache."""
    from torch._inductor import config

    config.compile_threads = COMPILE_THREADS
    with device.load_torch().no_grad():
        with_compile(case)()


def compile_in_processes(cases: Sequence[Case]) -> None:
    with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_compile_cache, cases))


OURS: dict[str, Callable[[Case], timing.Call]] = {FUSELT: with_fuselt, BY_LAYER: with_fuselt_layers}


def compile_all(cases: Sequence[Case]) -> None:
    autograd = device.load_torch().autograd

    def make(call: timing.Call) -> None:
        # Autograd has one thread for the GPU, which would compile the backward passes in turn.
        with suppress(Exception), autograd.set_multithreading_enabled(False):
            call()  # the checked run reports any error

    # A step compiles its kernels one after another, so the steps start first.
    ordered = sorted(cases, key=lambda case: not case.trains)
    in_parallel(partial(make, build(case)) for build in OURS.values() for case in ordered)
    free_memory()


@contextmanager
def without_wgmma() -> Iterator[None]:
    """Leave the network kernel only the forms that GPUs other than Hopper have."""
    others = {name: form for name, form in FORMS.items() if not form.uses_wgmma}
    forget_plans()
    try:
        with mock.patch.dict(FORMS, others, clear=True):
            yield
    finally:
        forget_plans()


def as_tensors(result: Any) -> list[Any]:
    if isinstance(result, list):
        return result
    return [result if device.load_torch().is_tensor(result) else data.to_torch(result)]


def measure(run: Run, case: Case, rounds: int, compiles: bool) -> dict[str, Any]:
    """Check every contender against float64, time them in turn, and return the case's row."""
    label, row = str(case), {}
    with run.attempt(label):
        plan = explained(fused(case))
        row = {"backend": plan.backend, "plan": str(plan)}
    builders = {name: partial(build, case) for name, build in OURS.items()}
    builders |= {name: partial(with_torch, case, name) for name in torch_spellings(case)}
    if compiles:
        builders[COMPILE] = partial(with_compile, case)
    exact = as_tensors(with_torch(case, dtype=device.load_torch().float64)())
    tolerance = checking.TOLERANCE[case.dtype] * (len(case.widths) - 1)
    calls = run.checked(label, builders, lambda y: worst_error(exact, as_tensors(y)), tolerance)
    if case.work.startswith("wall"):
        bursts = {name: timing.looped(call) for name, call in calls.items()}
        times = timing.host_times(bursts, count=WALL_CALLS, rounds=WALL_ROUNDS, wait=True)
        row |= {"us": {name: each.median for name, each in times.items()}, "not_in_graph": [*times]}
    else:
        row |= run.times(label, calls, rounds=rounds)
    us = row["us"]
    us["torch"] = fastest(us, "torch")
    others = ("torch", BY_LAYER, COMPILE)
    return row | {"speeds": {name: ratio(us.get(name), us.get(FUSELT)) for name in others}}


def record_means(run: Run, chosen: Sequence[Case]) -> None:
    """Record each group's geometric means and its bar. A mean needs all the cases of its group."""

    def mean(cases: Sequence[Case], name: str) -> float | None:
        rows = [run.record["cases"].get(str(case)) for case in cases]
        speeds = [row and row["speeds"][name] for row in rows]
        return statistics.geometric_mean(speeds) if all(speeds) else None

    for group, (cases, least) in (BARS | {"other shapes": (SHAPES, None)}).items():
        if any(case in chosen for case in cases):
            means = {name: mean(cases, name) for name in ("torch", BY_LAYER, COMPILE)}
            run.record["means"][group] = means
            if least:
                run.bar(f"PyTorch's time over ours: {group}", means["torch"], least=least)


def main() -> int:
    cli = parser(__doc__)
    cli.add_argument("--only", choices=TABLES, help="run one of the two tables")
    cli.add_argument("--match", default="", help="run the cases whose label has this text")
    cli.add_argument("--rounds", type=int, default=5, help="samples of each time; 2 or more")
    cli.add_argument(
        "--compile",
        action="store_true",
        help="add torch.compile with max-autotune to the six networks, which takes minutes",
    )
    arguments = cli.parse_args()
    if arguments.rounds < 2:
        cli.error("--rounds must be 2 or more")
    chosen = {
        case: table
        for table, cases in TABLES.items()
        for case in cases
        if arguments.only in (None, table) and arguments.match in str(case)
    }
    if not chosen:
        cli.error(f"no case's label has {arguments.match!r}")
    run = Run("networks", arguments)
    if not run.has_torch():
        return run.finish() or 1
    torch = device.load_torch()
    torch.set_float32_matmul_precision("highest")
    run.record |= {"cases": {}, "means": {}}
    compiled = [case for case in SIX if arguments.compile and case in chosen]
    if compiled:
        with run.attempt("compiling", COMPILE):
            compile_in_processes(compiled)
    for uses_wgmma, forms in ((True, nullcontext), (False, without_wgmma)):
        cases = [case for case in chosen if case.uses_wgmma == uses_wgmma]
        with forms():
            with run.attempt("compiling"):
                compile_all(cases)
            for case in cases:
                with run.attempt(str(case)), torch.set_grad_enabled(case.trains):
                    row = measure(run, case, arguments.rounds, case in compiled)
                    run.record["cases"][str(case)] = row | {"table": chosen[case]}
                run.save()  # so that a run that is cut short keeps its results
    record_means(run, [*chosen])
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
