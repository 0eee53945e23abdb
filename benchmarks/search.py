"""Nearest neighbours and kernel products, beside PyTorch in bands of rows and FlashLib."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import cupy

import fuselt
from benchmarks import data, device, timing
from benchmarks.formulas import CHECKED_ROWS, GAMMA, TOLERANCES, gaussian
from benchmarks.run import Run, explained, free_memory, in_parallel, parser, ratio, under

FUSELT, CUBLASLT, TORCH, FLASHLIB = "fuselt", "fuselt on cublaslt", "torch", "flashlib"
BAND_BYTES = (1 << 28, 1 << 30, 1 << 32)  # PyTorch is timed at the fastest of these
SLOW_US = 200_000  # a longer call is timed once, since the rounds would repeat it over 30 times
OFFSET, RECALL_ROWS = 30.0, 1024
SUM_MS = 11.3 / 3  # on an H100, a third of the time of a kernel that is not tuned for a small K
WARMING_POINTS, PLANNED_POINTS = 1_000_000, 3_000_000


class Case(NamedTuple):
    work: str  # "nearest", "chain" or "sum"
    size: tuple[int, int, int]  # MxKxN. A chain or a sum is of K(x, x), so its M and N are equal.
    dtype: str = "float32"
    width: int = 0  # the number of neighbours, or of the columns of v
    points: str = "normal"  # or "offset", "worst order" or "shuffled"
    peers: tuple[str, ...] = (CUBLASLT, TORCH)

    def __str__(self) -> str:
        work = {"nearest": f"{self.width} nearest", "chain": f"{self.width}-column chain"}
        words = [work.get(self.work, self.work), self.dtype, "x".join(map(str, self.size))]
        return ", ".join(words if self.points == "normal" else [*words, self.points])


class Operands(NamedTuple):
    """The points, their squared norms in the compute type, and the chain's right-hand side."""

    x: Any
    y: Any
    xx: Any
    yy: Any
    v: Any


class Bar(NamedTuple):
    """A bound on one contender's time for `case`, over fuselt's time for `base`."""

    case: Case
    contender: str
    base: Case
    bound: dict[str, float]


SEARCH, QUICK_SEARCH = (16384, 128, 131072), (8192, 128, 65536)
TEN = Case("nearest", SEARCH, "float32", 10, peers=(TORCH, FLASHLIB))
HALF_TEN = TEN._replace(dtype="float16")
MANY, HALF_MANY = (case._replace(width=64, peers=()) for case in (TEN, HALF_TEN))
CHAIN = Case("chain", (65536, 64, 65536), "float32", 16, peers=(TORCH,))
SHORT_CHAIN, DOUBLE_CHAIN = CHAIN._replace(size=(65536, 8, 65536)), CHAIN._replace(dtype="float64")
SUM = Case("sum", SHORT_CHAIN.size, peers=())
BARS = [
    Bar(TEN, TORCH, TEN, {"least": 7}),
    Bar(TEN, FLASHLIB, TEN, {"least": 1.2}),
    Bar(HALF_TEN, FLASHLIB, HALF_TEN, {"least": 2.3}),
    Bar(MANY, FUSELT, TEN, {"most": 2}),
    Bar(HALF_MANY, FUSELT, HALF_TEN, {"most": 2}),
    Bar(CHAIN, TORCH, CHAIN, {"least": 5.5}),
    Bar(SHORT_CHAIN, TORCH, SHORT_CHAIN, {"least": 5.5}),
    Bar(DOUBLE_CHAIN, TORCH, DOUBLE_CHAIN, {"least": 3.2}),
]
# The cases of one inner list are timed in turn with each other.
GROUPS = {
    "bars": [[TEN, MANY], [HALF_TEN, HALF_MANY], [CHAIN], [SHORT_CHAIN, SUM], [DOUBLE_CHAIN]],
    "shapes": [
        [Case("nearest", (1, 128, 1_000_000), "float32", 10)],
        [Case("nearest", (16, 128, 1_000_000), "float32", 10)],
        [Case("nearest", (1_000_000, 64, 1000), "float32", 10)],
        [Case("nearest", (4096, 768, 131072), "float16", 10)],
        [Case("nearest", (8192, 3, 65536), "float32", 10)],
        [Case("nearest", (8192, 3, 65536), "float64", 10)],
        [Case("nearest", QUICK_SEARCH, "float32", 100)],
        [Case("nearest", (2048, 128, 65536), "float32", 2000)],
        [
            Case("nearest", QUICK_SEARCH, "float32", 10, each)
            for each in ("worst order", "shuffled")
        ],
        [Case("nearest", (1000, 32, 1000), "float32", 10)],
        [Case("nearest", (100, 16, 10000), "float32", 5)],
        *([Case("chain", (16384, 64, 16384), "float32", columns)] for columns in (1, 32, 128)),
        [Case("chain", (16384, 64, 16384), "float16", 16)],
        [Case("chain", (16384, 512, 16384), "float32", 16)],
        [Case("chain", (16384, 3, 16384), "float32", 16)],
        [Case("chain", (16384, 3, 16384), "float64", 16)],
        [Case("chain", (1000, 32, 1000), "float32", 16)],
    ],
}


def compute_type(case: Case) -> str:
    return "float32" if case.dtype == "float16" else case.dtype


def operands_of(case: Case) -> Operands:
    """Draw tensors. `data.random` would repeat its rows, and a search gains from duplicates."""
    torch, (m, k, n) = device.load_torch(), case.size
    torch.manual_seed(0)
    draw = partial(torch.randn, device="cuda", dtype=getattr(torch, compute_type(case)))
    x, y, v = draw(m, k), draw(n, k), draw(n, case.width if case.work == "chain" else 1)
    if case.points == "normal":
        x, y = x * k**-0.5, y * k**-0.5
    elif case.points == "offset":
        x, y = x + OFFSET, y + OFFSET
    else:
        # The queries are so near the origin that each finds every point nearer than the last.
        radii = torch.linspace(2, 1, n, device="cuda")
        x, y = x * (0.1 / n), y * (radii / y.norm(dim=1))[:, None]
        if case.points == "shuffled":
            y = y[torch.randperm(n, device="cuda")]
    if case.work != "nearest":
        x = y
    x, y, v = (each.to(getattr(torch, case.dtype)) for each in (x, y, v))
    xx, yy = (each.to(getattr(torch, compute_type(case))).square().sum(1) for each in (x, y))
    return Operands(x, y, xx[:, None], yy, v)


def fused(case: Case, arrays: Operands) -> partial[Any]:
    x, y, xx, yy, v = arrays
    if case.work == "nearest":
        return partial(fuselt.matmul_topk, x, y.T, case.width, largest=False, alpha=-2.0, bias=yy)
    kernel = gaussian(xx, yy, GAMMA)
    if case.work == "chain":
        return partial(fuselt.matmul_chain, x, y.T, v, activation=kernel)
    return partial(fuselt.matmul_reduce, x, y.T, "sum", activation=kernel)


def with_fuselt(case: Case, tensors: Operands) -> partial[Any]:
    return fused(case, Operands(*map(data.to_cupy, tensors)))


def on_cublaslt(case: Case, tensors: Operands) -> timing.Call:
    return under({"backend": "cublaslt"}, with_fuselt(case, tensors))


def in_bands(case: Case, tensors: Operands, rows: int) -> timing.Call:
    """Return PyTorch's spelling, which stores this many rows of the product at a time."""
    torch = device.load_torch()
    x, y, xx, yy, v = (each.to(tensors.x.dtype) for each in tensors)
    bands, row_terms, column_terms = x.split(rows), (GAMMA * xx).split(rows), -GAMMA * yy

    def joined(parts: Sequence[Any]) -> Any:
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def nearest() -> Any:
        best = [torch.addmm(yy, b, y.T, alpha=-2).topk(case.width, largest=False) for b in bands]
        return tuple(map(joined, zip(*best, strict=True)))

    def chain_of(band: Any, row_term: Any) -> Any:
        return torch.addmm(column_terms, band, y.T, alpha=2 * GAMMA).sub_(row_term).exp_() @ v

    return nearest if case.work == "nearest" else lambda: joined([*map(chain_of, bands, row_terms)])


def with_torch(case: Case, tensors: Operands) -> timing.Call:
    m, _, n = case.size
    heights = {min(m, size // (n * tensors.x.element_size())) for size in BAND_BYTES}
    calls = [in_bands(case, tensors, rows) for rows in sorted(heights)]
    for call in calls:
        call()  # which loads its kernels and allocates its bands
    return min(calls, key=once_us)


def load_flash_knn() -> Any:
    return import_module("flashlib").flash_knn  # which imports the kernels, and Triton


def with_flashlib(case: Case, tensors: Operands) -> timing.Call:
    """Return FlashLib's fastest spelling, which leaves out the pass that finds the distances."""
    search = load_flash_knn()
    return lambda: (None, search(tensors.x, tensors.y, case.width, return_distances=False))


BUILDERS: dict[str, Callable[[Case, Operands], timing.Call]] = {
    FUSELT: with_fuselt,
    CUBLASLT: on_cublaslt,
    TORCH: with_torch,
    FLASHLIB: with_flashlib,
}


def once_us(call: timing.Call) -> float:
    device.stream().synchronize()
    start = time.perf_counter()
    call()
    device.stream().synchronize()
    return (time.perf_counter() - start) * 1e6


def sampled_rows(case: Case, count: int) -> slice:
    """Return about `count` rows that end with the last. An odd step visits every row of a tile."""
    m = case.size[0]
    step = m // count | 1
    return slice((m - 1) % step, None, step)


def exact_scores(tensors: Operands, rows: slice) -> Any:
    """Return the squared distances from these queries, less their own squared norms, in float64."""
    x, y = tensors.x[rows].double(), tensors.y.double()
    return y.square().sum(1) - 2 * (x @ y.T)


def taken(result: Any, rows: slice) -> Any:
    """Copy some rows of any contender's result to a tensor, and poison the result."""
    array = data.to_cupy(result)
    found = data.to_torch(array)[rows].clone()
    data.poison(array)
    return found


def error_of(case: Case, tensors: Operands, result: Any) -> float:
    """Compare some rows with float64. Neighbours are compared by score, since some nearly tie."""
    rows = sampled_rows(case, CHECKED_ROWS)
    scores = exact_scores(tensors, rows)
    if case.work != "nearest":
        kernel = (-GAMMA * (scores + tensors.xx[rows].double())).exp()
        exact = kernel @ tensors.v.double() if case.work == "chain" else kernel.sum(1)
        return float((taken(result, rows) - exact).abs().max() / exact.abs().max())
    values, indices = result[0], taken(result[1], rows).long()
    # An index out of range would end the run, since PyTorch asserts on the GPU.
    if indices.min() < 0 or indices.max() >= len(tensors.y):
        raise ArithmeticError("an index is out of range")
    if (indices.sort().values.diff() == 0).any():
        raise ArithmeticError("a row has the same index twice")
    best = scores.topk(case.width, largest=False).values
    errors = (scores.gather(1, indices) - best).abs()
    if values is not None:
        errors = errors.maximum((taken(values, rows) - best).abs())
    return float(errors.max())


def tolerance_of(case: Case, contender: str) -> float:
    if contender == FLASHLIB:  # it multiplies float32 in TF32, whose significand is float16's
        return TOLERANCES["float16"]
    is_rounded = contender == TORCH or case.work == "chain"
    return TOLERANCES[case.dtype if is_rounded else compute_type(case)]


def contenders_of(case: Case, absent: set[str]) -> list[str]:
    return [name for name in (FUSELT, *case.peers) if name not in absent]


def compile_all(cases: Sequence[Case]) -> None:
    def make(build: Callable[[Case, Operands], timing.Call], case: Case, tensors: Operands) -> None:
        with suppress(Exception):  # the checked run reports it
            build(case, tensors)()

    operands = {case: operands_of(case) for case in cases}
    in_parallel(
        partial(make, BUILDERS[name], case, tensors)
        for case, tensors in operands.items()
        for name in (FUSELT, *case.peers)
        if name.startswith(FUSELT)
    )


def measure(run: Run, group: Sequence[Case], absent: set[str], rounds: int) -> dict[str, Any]:
    """Check every contender of these cases, time them in turn, and return a row for each case."""
    rows: dict[str, Any] = {str(case): {"us": {}, "not_in_graph": []} for case in group}
    calls, places = {}, {}
    for case in group:
        label, tensors = str(case), operands_of(case)
        with run.attempt(label):
            plan = explained(with_fuselt(case, tensors))
            rows[label] |= {"backend": plan.backend, "plan": str(plan)}
        for name in contenders_of(case, absent):
            builder = {name: partial(BUILDERS[name], case, tensors)}
            check = partial(error_of, case, tensors)
            for right in run.checked(label, builder, check, tolerance_of(case, name)).values():
                if (us := once_us(right)) > SLOW_US:
                    rows[label]["us"][name] = us
                    rows[label]["not_in_graph"].append(name)
                else:
                    key = f"{name} ({label})"
                    calls[key], places[key] = right, (rows[label], name)
    times = run.times("timing", calls, rounds=rounds)
    for key, (row, name) in places.items():
        row["us"][name] = times["us"][key]
        row.setdefault("spread", {})[name] = times["spread"][key]
        if key in times["not_in_graph"]:
            row["not_in_graph"].append(name)
    return rows


def measure_recall(run: Run, case: Case, absent: set[str]) -> None:
    """Record the share of the true neighbours that each finds, where the norms dwarf the gaps."""
    tensors, rows = operands_of(case), sampled_rows(case, RECALL_ROWS)
    truth = exact_scores(tensors, rows).topk(case.width, largest=False).indices
    recalls = run.record["recall"][str(case)] = {}
    for name in contenders_of(case, absent):
        with run.attempt(f"recall, {case}", name):
            found = taken(BUILDERS[name](case, tensors)()[1], rows)
            recalls[name] = float((truth[:, :, None] == found[:, None, :]).any(2).double().mean())


def planning_ms(case: Case, points: int) -> float:
    """Time the first plan for this many points. Planning reads no values, so none are drawn."""
    empty = partial(cupy.empty, dtype=case.dtype)
    x, norms = empty((points, case.size[1])), empty(points)
    call = fused(case, Operands(x, x, norms[:, None], norms, empty((points, case.width))))
    start = time.perf_counter()
    explained(call)
    return (time.perf_counter() - start) * 1e3


def record_bars(run: Run, cases: Sequence[Case], absent: set[str]) -> None:
    """Record the bars of these cases' times, and measure those of recall and of planning."""

    def us(case: Case, contender: str) -> float | None:
        found: float | None = run.record["cases"].get(str(case), {}).get("us", {}).get(contender)
        return found

    for case, contender, base, bound in BARS:
        if case in cases:
            over = f"{contender}'s time over ours" if base == case else f"over {base.width} nearest"
            value = ratio(us(case, contender), us(base, FUSELT))
            run.bar(f"{over}: {case}", value, **bound)
    if SUM in cases:
        run.bar(f"milliseconds: {SUM}", ratio(us(SUM, FUSELT), 1000), most=SUM_MS)
    for case in (each._replace(points="offset") for each in (TEN, HALF_TEN) if each in cases):
        with run.attempt(f"recall, {case}"):
            measure_recall(run, case, absent)
        if case.dtype == "float32":
            recalls = run.record["recall"].get(str(case), {})
            value = ratio(recalls.get(FUSELT), recalls.get(TORCH))
            run.bar(f"recall over torch's: {case}", value, least=1)
    for case in (each for each in (TEN, CHAIN, SUM) if each in cases):
        planned = case._replace(size=(PLANNED_POINTS, case.size[1], PLANNED_POINTS))
        label, value = f"milliseconds to plan: {planned}", None
        with run.attempt(label):
            planning_ms(case, WARMING_POINTS)
            value = planning_ms(case, PLANNED_POINTS)
        run.bar(label, value, most=50)


def has_flashlib() -> bool:
    try:
        load_flash_knn()
    except Exception as error:  # noqa: BLE001  (an optional peer may fail in any way)
        print(f"Skipping FlashLib, which cannot be imported: {error!r}", flush=True)
        return False
    return True


def main() -> int:
    cli = parser(__doc__)
    cli.add_argument("--only", choices=GROUPS, help="run one of the two tables")
    cli.add_argument("--match", default="", help="run the cases whose label has this text")
    cli.add_argument("--no-flashlib", action="store_true", help="leave FlashLib out")
    cli.add_argument("--rounds", type=int, default=3, help="samples of each time; 2 or more")
    arguments = cli.parse_args()
    if arguments.rounds < 2:
        cli.error("--rounds must be 2 or more")
    chosen = [
        (table, group)
        for table, groups in GROUPS.items()
        for group in groups
        if arguments.only in (None, table) and any(arguments.match in str(case) for case in group)
    ]
    if not chosen:
        cli.error(f"no case's label has {arguments.match!r}")
    cases = [case for _, group in chosen for case in group]
    run = Run("search", arguments)
    if not run.has_torch():
        return run.finish() or 1
    wants_flashlib = not arguments.no_flashlib and any(FLASHLIB in case.peers for case in cases)
    absent = set() if wants_flashlib and has_flashlib() else {FLASHLIB}
    device.load_torch().set_float32_matmul_precision("highest")
    run.record |= {"cases": {}, "recall": {}}
    with run.attempt("compiling"):
        compile_all(cases)
    for table, group in chosen:
        with run.attempt(str(group[0])):
            free_memory()
            for label, row in measure(run, group, absent, arguments.rounds).items():
                run.record["cases"][label] = row | {"table": table}
        run.save()  # so that a run that is cut short keeps its results
    record_bars(run, cases, absent)
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
