"""Each benchmark's JSON record as tables."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Record = dict[str, Any]
SLOWER = 1.15  # times a peer's time, past which a call counts as slower
VARIANTS = {
    "fuselt": "installed",
    "fuselt Linear": "Linear",
    "fuselt tuned": "tuned",
    "fuselt cublaslt": "cublaslt",
}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def cell(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)


def by_group(record: Record) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for row in record["shapes"]:
        groups.setdefault(row["group"], []).append(row)
    return dict(sorted(groups.items(), key=lambda item: item[0] != "activated"))


def _clock_cells(row: Record) -> list[str]:
    return [cell(row["median"], ".2f"), cell(row["best"], ".2f"), cell(row["spread"], ".1%")]


def host(record: Record) -> Iterator[Table]:
    yield Table(
        f"Host time per call at {record['problem']}, us",
        ["contender", "backend", "median", "best", "spread"],
        [
            [name, record.get("backend", {}).get(name, "-"), *_clock_cells(row)]
            for name, row in record.get("per_call", {}).items()
        ],
    )
    yield Table(
        "Host time of a call with a new row count, us",
        ["contender", "median", "mean"],
        [[n, cell(r["median"]), cell(r["mean"])] for n, r in record.get("new_rows", {}).items()],
    )


def _shape_line(row: Record) -> list[str]:
    def time(name: str) -> str:
        return cell(row["us"].get(name)) + ("*" if name in row["not_in_graph"] else "")

    ours, bare = row["us"].get("fuselt"), row["bare_us"]
    backends = [backend for name, backend in row["backend"].items() if name != "fuselt cublaslt"]
    return [
        row["name"],
        row["size"],
        row["dtype"].replace("float", "f"),
        row["activation"] or "none",
        "/".join(dict.fromkeys(backends)),
        *map(time, VARIANTS),
        time(row["torch_spelling"]),
        *map(time, ("compile", "nvmath", "cupy")),
        cell(row.get("quack_us")),
        cell(bare),
        cell(row["roofline_us"]),
        cell(row["speedup"]["fuselt"], ".2f"),
        cell(ours / bare if ours and bare and row["group"] == "activated" else None, ".2f"),
        cell(row.get("tuning_s"), ".2f"),
    ]


def shapes(record: Record) -> Iterator[Table]:
    groups = by_group(record)
    header = ["shape", "MxKxN", "dtype", "activation", "backend", *VARIANTS.values(), "PyTorch"]
    header += ["compile", "nvmath", "CuPy", "quack", "bare", "roofline", "x", "/ bare", "tune s"]
    for group, rows in groups.items():
        title = f"{group}: kernel time, us (x: PyTorch's over installed; *: not in a graph)"
        yield Table(title, header, [_shape_line(row) for row in rows])

    def mean(rows: list[Record], name: str) -> str:
        values = [row["speedup"][name] for row in rows if row["speedup"].get(name)]
        return cell(statistics.geometric_mean(values) if values else None, ".3f")

    rest = [row for row in record["shapes"] if row["group"] != "activated"]
    yield Table(
        "PyTorch's time over ours, geometric mean",
        ["group", "shapes", *VARIANTS.values()],
        [
            [group, str(len(rows)), *(mean(rows, name) for name in VARIANTS)]
            for group, rows in (groups | {"all but activated": rest}).items()
            if rows
        ],
    )
    on_host: dict[str, list[float]] = {}
    for row in record["shapes"]:
        for name, us in row["host_us"].items():
            on_host.setdefault(name.split()[0], []).append(us)
    yield Table(
        "Host time per call over these shapes, us",
        ["contender", "median", "most"],
        [[name, cell(statistics.median(us)), cell(max(us))] for name, us in on_host.items()],
    )
    if ceilings := record.get("ceilings"):
        rates = ceilings["tflop_s"]
        yield Table(
            "Ceilings measured in this run",
            ["copy TB/s", *(f"{dtype} TFLOP/s" for dtype in rates)],
            [[cell(ceilings["copy_tb_s"], ".2f"), *map(cell, rates.values())]],
        )


def training(record: Record) -> Iterator[Table]:
    sizes = record["sizes"]
    for part, title in (
        ("forward", f"Forward at {sizes['large']}: kernel time, us"),
        ("step", f"Forward and backward at {sizes['large']}: kernel time, us"),
        ("small_step", f"Forward and backward at {sizes['small']}: wall time, us"),
    ):
        yield Table(
            title,
            ["activation", "fuselt", "PyTorch", "ratio"],
            [
                [name, cell(row["fuselt_us"]), cell(row["torch_us"]), cell(row["speedup"], ".2f")]
                for name, row in record[part].items()
            ],
        )
    yield Table(
        f"The epilogue pass at {sizes['streaming']}; "
        f"a device copy moves {cell(record.get('copy_tb_s'), '.2f')} TB/s",
        ["activation", "us", "TB/s", "of a copy"],
        [
            [name, cell(row["us"]), cell(row["tb_s"], ".2f"), cell(row["of_copy"], ".0%")]
            for name, row in record["epilogue_pass"].items()
        ],
    )


def precision(record: Record) -> Iterator[Table]:
    for size, modes in record["modes"].items():
        ieee = modes.get("ieee", {}).get("us")
        yield Table(
            f"{size} with bias: kernel time, us, and relative error norm against float64",
            ["mode", "fuselt", "PyTorch", "x ieee", "error", "error of the arithmetic alone"],
            [
                [
                    name,
                    cell(row["us"]),
                    cell(row["torch_us"]),
                    cell(ieee / row["us"] if ieee and row["us"] else None),
                    cell(row["error"], ".1e"),
                    cell(row["arithmetic_error"], ".1e"),
                ]
                for name, row in modes.items()
            ],
        )
    for dtype, result in record["invariance"].items():
        times = {
            m: (us.get("fuselt"), us.get("fuselt invariant")) for m, us in result["us"].items()
        }
        yield Table(
            f"batch_invariant on a {record['invariant_layer']} {dtype} layer: kernel time, us",
            ["rows", "default", "invariant", "cost"],
            [
                [m, cell(free), cell(fixed), cell(fixed / free if free and fixed else None, ".2f")]
                for m, (free, fixed) in times.items()
            ],
        )


def verdicts(record: Record) -> Iterator[Table]:
    words = {True: "met", False: "MISSED", None: "not measured"}
    yield Table(
        "Bars",
        ["measure", "bar", "measured", "verdict"],
        [
            [bar["what"], bar["target"], cell(bar["value"], ".4g"), words[bar["met"]]]
            for bar in record["bars"]
        ],
    )


def broad(record: Record) -> Iterator[Table]:
    rows = sorted(record.get("calls", ()), key=lambda row: row["speed"])
    contenders = ("fuselt", "torch", "torch fused", "cupy")

    def spread(kind: str, speeds: list[float]) -> list[str]:
        low, *_, high = statistics.quantiles(speeds * 2, n=10, method="inclusive")
        figures = statistics.geometric_mean(speeds), speeds[0], low, statistics.median(speeds), high
        slower = sum(speed < 1 / SLOWER for speed in speeds)
        return [kind, str(len(speeds)), *(cell(each, ".2f") for each in figures), str(slower)]

    kinds = {"all": [row["speed"] for row in rows]} if rows else {}
    for row in rows:
        kinds.setdefault(row["kind"], []).append(row["speed"])
    yield Table(
        "Speed against the better of PyTorch and CuPy",
        ["kind", "calls", "mean", "worst", "10%", "median", "90%", "over 15% slower"],
        [spread(*each) for each in sorted(kinds.items(), key=lambda item: -len(item[1]))],
    )
    yield Table(
        "The worst calls, us (' marks a view that is not C-contiguous)",
        ["call", "plan", *contenders],
        [
            [row["call"], row["plan"], *(cell(row["us"].get(n)) for n in contenders)]
            for row in rows[:30]
        ],
    )


def sizes(record: Record) -> Iterator[Table]:
    yield Table(
        "Median host time of a call at a new size, us",
        ["call", "sizes", "fuselt", "torch", "fuselt's mean"],
        [
            [name, str(row["sizes"]), *(cell(row[key]) for key in ("fuselt", "torch", "mean"))]
            for name, row in record.get("calls", {}).items()
        ],
    )


def quantized(record: Record) -> Iterator[Table]:
    cases, speeds = record.get("cases", []), record.get("speeds", {})
    names = [*cases[0]["backends"]] if cases else []
    yield Table(
        "Kernel time in us, and the backend's initial",
        ["MxKxN", *names],
        [
            [
                "{rows}x{k}x{n}".format(**case),
                *(f"{cell(case['us'].get(name))} {case['backends'][name][0]}" for name in names),
            ]
            for case in cases
        ],
    )
    yield Table(
        "bfloat16's time over each mode's, geometric mean",
        ["rows", *names[1:]],
        [[str(rows), *(cell(row[n], ".2f") for n in names[1:])] for rows, row in speeds.items()],
    )
    blocks = [[name, cell(us)] for name, us in record.get("blocks", {}).items()]
    yield Table("FP8 in blocks at 4096 cubed", ["contender", "us"], blocks)


def formulas(record: Record) -> Iterator[Table]:
    names = ("fuselt", "fuselt on cublaslt", "cupy", "compile")
    yield Table(
        "The bare product's time in us, and the others' over it",
        ["work", "bare", *names],
        [
            [
                label,
                cell(row["bare"]),
                *(
                    cell(row["us"][n] / row["bare"] if n in row["us"] else None, ".2f")
                    for n in names
                ),
            ]
            for label, row in record.get("cases", {}).items()
        ],
    )
    host = record.get("host", {})
    yield Table(
        "Host time of a call, us",
        ["with", "median"],
        [[n, cell(us, ".2f")] for n, us in host.items()],
    )


def pytorch(record: Record) -> Iterator[Table]:
    yield Table(
        f"Host time per call at {record['problem']}, us",
        ["contender", "median", "best", "spread", "over arrays"],
        [
            [name, *_clock_cells(row), cell(record["over_arrays"].get(name), ".2f")]
            for name, row in record.get("per_call", {}).items()
        ],
    )
    yield Table(
        f"Training steps, us. Those with only a row count are of {record['block']}",
        ["step", "contender", "wall", "spread", "host alone"],
        [
            [step, name, cell(row["median"]), cell(row["spread"], ".1%"), cell(row["host"])]
            for step, contenders in record["steps"].items()
            for name, row in contenders.items()
        ],
    )


def float32(record: Record) -> Iterator[Table]:
    def errors(row: Record) -> list[str]:
        return [cell(row[name][i], ".1e") for i in (0, 1) for name in ("cublas", "fuselt")]

    yield Table(
        "Times, us",
        ["call", "fuselt", "CuPy", "PyTorch", "speed"],
        [
            [
                row["call"],
                *(cell(row[n]) for n in ("us", "cupy_us", "torch_us")),
                cell(row["speed"], ".2f"),
            ]
            for row in record.get("speeds", ())
        ],
    )
    yield Table(
        "The error by norm, and its worst share of the sum of |x||w|",
        ["data", "cuBLAS norm", "fuselt norm", "cuBLAS worst", "fuselt worst", "speed"],
        [
            [row["call"], *errors(row), cell(row["speed"], ".2f")]
            for row in record.get("errors", ())
        ],
    )


def search(record: Record) -> Iterator[Table]:
    names = ("fuselt", "fuselt on cublaslt", "torch", "flashlib")

    def line(label: str, row: Record) -> list[str]:
        us = row["us"]
        times = [cell(us.get(n)) + "*" * (n in row["not_in_graph"]) for n in names]
        speeds = [us[n] / us["fuselt"] if {n, "fuselt"} <= us.keys() else None for n in names[2:]]
        return [label, row.get("backend", "-"), *times, *(cell(each, ".2f") for each in speeds)]

    cases = record.get("cases", {})
    for table, title in (("bars", "Work with a bar"), ("shapes", "Other shapes")):
        yield Table(
            f"{title}: kernel time, us (x: the peer's over fuselt's; *: not in a graph)",
            ["work", "backend", *names, "x torch", "x flashlib"],
            [line(label, row) for label, row in cases.items() if row["table"] == table],
        )
    yield Table(
        "The share of the true neighbours that each finds, far from the origin",
        ["work", *names],
        [
            [label, *(cell(row.get(n), ".2%") for n in names)]
            for label, row in record.get("recall", {}).items()
        ],
    )


def networks(record: Record) -> Iterator[Table]:
    others = ("torch", "fuselt by layer", "compile")
    names, over = ("fuselt", *others), [f"x {name.removeprefix('fuselt ')}" for name in others]

    def speeds(row: Record) -> list[str]:
        return [cell(row[name], ".2f") for name in others]

    def line(label: str, row: Record) -> list[str]:
        times = [cell(row["us"].get(name)) for name in names]
        label += " *" * bool(row["not_in_graph"])
        return [label, row.get("backend", "-"), *times, *speeds(row["speeds"])]

    cases = record.get("cases", {})
    for table, title in (("bars", "Work with a bar"), ("shapes", "Other shapes")):
        yield Table(
            f"{title}: time, us (x: the other's over fuselt's; *: not all in graphs)",
            ["work", "backend", *names, *over],
            [line(label, row) for label, row in cases.items() if row["table"] == table],
        )
    yield Table(
        "The others' times over fuselt's, geometric mean",
        ["group", *over],
        [[group, *speeds(row)] for group, row in record.get("means", {}).items()],
    )


TABLES: dict[str, Callable[[Record], Iterator[Table]]] = {
    "broad": broad,
    "float32": float32,
    "formulas": formulas,
    "networks": networks,
    "pytorch": pytorch,
    "quantized": quantized,
    "search": search,
    "sizes": sizes,
    "host": host,
    "shapes": shapes,
    "training": training,
    "precision": precision,
}
