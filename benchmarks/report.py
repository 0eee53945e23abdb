"""Turn the benchmarks' JSON into Markdown tables and charts. Needs no GPU."""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path

from benchmarks.tables import TABLES, Record, Table, verdicts


def render_table(table: Table, *, markdown: bool) -> str:
    """Aligned columns, leaving out any with nothing in it, such as that of an absent peer."""
    columns = [c for c in zip(table.header, *table.rows, strict=True) if set(c[1:]) != {"-"}]
    padded, rule = [], []
    for column in columns:
        width = max(3, *map(len, column))
        numeric = all(text[:1].isdigit() or text[:1] == "-" for text in column[1:])
        padded.append([text.rjust(width) if numeric else text.ljust(width) for text in column])
        rule.append("-" * (width - 1) + (":" if numeric else "-"))
    header, *body = zip(*padded, strict=True)
    if markdown:
        lines = [f"| {' | '.join(line)} |" for line in (header, rule, *body)]
        return "\n".join([f"### {table.title}".replace("*", r"\*"), "", *lines])
    return "\n".join([table.title, *(" ".join(line).rstrip() for line in (header, *body))])


def render_failures(record: Record) -> list[str]:
    """One line for each distinct reason."""
    places: dict[str, list[str]] = {}
    for failure in record["failures"]:
        places.setdefault(failure["why"], []).append(failure["where"])
    return [
        f"- FAILED {where[0]}{f' and {len(where) - 1} more' if where[1:] else ''}: {why}"
        for why, where in places.items()
    ]


def render(record: Record, *, markdown: bool) -> str:
    """Return the whole record as text, ending with the bars."""
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    parts = [f"{record['card']}; {versions}; {record['seconds']} s"]
    tables = TABLES[record["benchmark"]](record)
    parts += [render_table(table, markdown=markdown) for table in tables if table.rows]
    parts.append("\n".join(render_failures(record)))
    parts += [render_table(table, markdown=markdown) for table in verdicts(record) if table.rows]
    return "\n\n".join(filter(None, parts))


def draw(record: Record, path: Path) -> None:
    """Save the record's chart, if its benchmark has one."""
    if record["benchmark"] not in ("shapes", "precision"):
        return  # before the import, which takes a second
    from benchmarks.charts import CHARTS

    if figure := CHARTS[record["benchmark"]](record):
        figure.savefig(path, dpi=130)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("results", nargs="+", type=Path, help="JSON files, or folders of them")
    cli.add_argument("--out", type=Path, default=Path(), help="the folder for NAME.md, NAME.png")
    arguments = cli.parse_args()
    paths = [
        p for r in arguments.results for p in (sorted(r.glob("*.json")) if r.is_dir() else [r])
    ]
    if not paths:
        cli.error("no JSON files found")
    arguments.out.mkdir(parents=True, exist_ok=True)
    records = {}
    for path in paths:
        try:
            record = records[path.stem] = json.loads(path.read_text())
            text = render(record, markdown=True)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cli.error(f"{path} is not a benchmark's results: {error!r}")
        target = arguments.out / f"{path.stem}.md"
        target.write_text(text + "\n")
        print(target)
        if find_spec("matplotlib"):
            draw(record, target.with_suffix(".png"))
    if not find_spec("matplotlib"):
        print("No charts: they need matplotlib.")
    elif {"float32", "broad"} <= records.keys():
        from benchmarks.charts import overview

        overview(records["float32"], records["broad"]).savefig(arguments.out / "speed.png", dpi=130)


if __name__ == "__main__":
    main()
