"""The benchmarks' JSON records as charts. Needs matplotlib."""

import statistics
from collections.abc import Callable

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.tables import Record, by_group

COLOURS = {"installed": "#0072b2", "tuned": "#56b4e9", "peer": "#d55e00"}


def shapes(record: Record) -> Figure | None:
    """One panel for each group, with its own scale, so that the odd shapes hide nothing."""
    groups = {
        group: timed
        for group, rows in by_group(record).items()
        if (timed := [row for row in rows if row["speedup"]["fuselt"]])
    }
    if not groups:
        return None
    heights = [len(rows) + 0.6 for rows in groups.values()]
    figure = Figure(
        figsize=(8, 1.2 + 0.24 * sum(heights) + 0.5 * len(groups)), layout="constrained"
    )
    panels = figure.subplots(len(groups), height_ratios=heights, squeeze=False)[:, 0]
    series = [(-0.2, "fuselt", "installed"), (0.2, "fuselt tuned", "tuned")]
    if not any(row["speedup"]["fuselt tuned"] for row in record["shapes"]):
        series = [(0, "fuselt", "installed")]
    for axes, (group, rows) in zip(panels, groups.items(), strict=True):
        for shift, name, label in series:
            values = [row["speedup"][name] or 0 for row in rows]
            places = [index + shift for index in range(len(rows))]
            bars = axes.barh(places, values, 0.4, color=COLOURS[label], label=f"fuselt, {label}")
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=6.5)
        axes.axvline(1, color=COLOURS["peer"], linewidth=1, label="PyTorch", zorder=0)
        axes.set_yticks(range(len(rows)), [f"{r['name']}  {r['size']}" for r in rows], fontsize=8)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.margins(x=0.08)
        axes.set_title(group, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("speed relative to PyTorch's fastest eager spelling")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Kernel time of one layer on {record['card']}")
    return figure


def overview(layers: Record, calls: Record) -> Figure:
    """Draw the layers of `float32`, over every call of `broad` by its kind."""
    rows = [row for row in layers["speeds"] if row["cupy_us"]]
    kinds: dict[str, list[float]] = {}
    for row in calls["calls"]:
        kinds.setdefault(row["kind"], []).append(row["speed"])
    kinds = dict(sorted(kinds.items(), key=lambda item: -statistics.median(item[1])))
    figure = Figure(figsize=(8, 7.4), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=[len(rows), len(kinds)])

    series = [(-0.2, "CuPy", "cupy_us", "installed"), (0.2, "PyTorch", "torch_us", "tuned")]
    for shift, peer, key, colour in series:
        speeds = [row[key] / row["us"] for row in rows]
        places = [place + shift for place in range(len(rows))]
        bars = top.barh(places, speeds, 0.4, color=COLOURS[colour], label=peer)
        top.bar_label(bars, fmt="%.2f", padding=2, fontsize=6.5)
    top.set_yticks(range(len(rows)), [row["size"] for row in rows])
    top.legend(title="against", fontsize=8, title_fontsize=8, frameon=False)
    top.set_title("float32 layers with a bias and ReLU, by default", loc="left", fontsize=10)
    top.set_xlabel("times as fast")
    top.margins(x=0.2)

    for place, speeds in enumerate(kinds.values()):
        heights = [place + 0.6 * (index * 0.618 % 1 - 0.5) for index in range(len(speeds))]
        colours = [COLOURS["peer" if speed < 1 else "installed"] for speed in speeds]
        bottom.scatter(speeds, heights, 7, colours, alpha=0.6, linewidths=0)
        bottom.vlines(statistics.median(speeds), place - 0.4, place + 0.4, "black")
    bottom.set_yticks(range(len(kinds)), list(kinds))
    bottom.set_xscale("log", base=2)
    bottom.xaxis.set_major_formatter(ScalarFormatter())
    title = f"{len(calls['calls']):,} generated calls, with medians; left of the line, a peer wins"
    bottom.set_title(title, loc="left", fontsize=10)
    bottom.set_xlabel("times as fast as the better of PyTorch and CuPy")

    for axes in (top, bottom):
        axes.axvline(1, color=COLOURS["peer"], linewidth=1)
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Kernel time on {layers['card']}")
    return figure


def precision(record: Record) -> Figure | None:
    """Speed beside error for every mode, on the last layer measured."""
    size, modes = next(reversed(record["modes"].items()), ("", {}))
    modes = {name: row for name, row in modes.items() if row["us"]}
    if "ieee" not in modes:
        return None
    figure = Figure(figsize=(9, 1.4 + 0.28 * len(modes)), layout="constrained")
    speed, error = figure.subplots(1, 2, sharey=True)
    speedups = [modes["ieee"]["us"] / row["us"] for row in modes.values()]
    bars = speed.barh(list(modes), speedups, color=COLOURS["installed"])
    speed.bar_label(bars, fmt="%.1fx", padding=2, fontsize=8)
    speed.set_xlabel("speed relative to IEEE float32")
    speed.invert_yaxis()
    errors = [row["error"] for row in modes.values()]
    bars = error.barh(list(modes), errors, color=COLOURS["peer"], log=True)
    error.bar_label(bars, fmt="%.1e", padding=2, fontsize=8)
    error.set_xlabel("relative error norm against float64")
    error.xaxis.set_minor_formatter(NullFormatter())
    for axes in (speed, error):
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"A {size} layer with bias on {record['card']}")
    return figure


CHARTS: dict[str, Callable[[Record], Figure | None]] = {"shapes": shapes, "precision": precision}
