"""Prints a report."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from bench.machine import in_one_line
from bench.results import Entry, Report, Result


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def figures_of(result: Result) -> list[str]:
    return [f"{name}: {three_digits(value)}" for name, value in result.figures.items()]


def milliseconds(entry: Entry) -> str:
    ms = entry.median_ms
    if ms is None:
        return "failed"
    return ("wrong: " if entry.failure else "") + three_digits(ms)


def text(value: float | None, template: str, scale: float = 1) -> str:
    return "" if value is None else template.format(value * scale)


def share(value: float | None) -> str:
    return text(value, "{:.0%}" if (value or 0) < 2.5 else "{:.0f}x")


class Column(NamedTuple):
    heading: str
    cell: Callable[[Result, Entry], str]
    meaning: str = ""
    for_peers: bool = True


COLUMNS = (
    Column("time,\nms", lambda _, e: milliseconds(e), "the median for one step"),
    Column("spread", lambda _, e: text(e.spread, "±{:.0%}"), "half the interquartile range of the times"),
    Column(
        "speed-up",
        lambda r, e: text(r.speedup(e), "{:.2f}x"),
        "over the fastest peer. Peers, such as eager PyTorch, are the rows without one",
        for_peers=False,
    ),
    Column(
        "over graphed\npeers",
        lambda r, e: text(r.speedup(e, graphed=True) if e.graphed else None, "{:.2f}x"),
        "the speed-up over the fastest peer that replays CUDA graphs too",
        for_peers=False,
    ),
    Column("peak,\nMB", lambda _, e: text(e.peak_bytes, "{:,.1f}", 1e-6), "a step's memory above its inputs"),
    Column("peak /\neager's", lambda _, e: share(e.peak_share), for_peers=False),
    Column("saved,\nMB", lambda _, e: text(e.saved_bytes, "{:,.1f}", 1e-6), "what is kept for backward"),
    Column("saved /\neager's", lambda _, e: share(e.saved_share), for_peers=False),
    Column(
        "output\nerror", lambda _, e: text(e.output_error, "{:.0e}"), "relative to plain PyTorch's values"
    ),
    Column("gradient\nerror", lambda _, e: text(e.gradient_error, "{:.0e}")),
)


def print_report(report: Report) -> None:
    # Labels and failures hold file names and brackets, which must not be read as markup.
    console = Console(markup=False, emoji=False, highlight=False, width=170)
    rows = [(result, entry) for result in report.results for entry in result.entries]
    cells = {c: [c.cell(r, e) if c.for_peers or not e.peer else "" for r, e in rows] for c in COLUMNS}
    columns = [column for column in COLUMNS if any(cells[column])]
    table = Table("case/mode/frames", "contestant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.collapse_padding = True
    for column in columns:
        table.add_column(column.heading, justify="right")
    for place, (result, entry) in enumerate(rows):
        label = result.label if entry is result.entries[0] else ""
        figures = (cells[column][place] for column in columns)
        table.add_row(label, entry.contestant, *figures, style=None if entry.peer else "bold")
    if rows:
        console.print(table)

    notes = [f"{r.label}: {e.contestant} failed: {e.failure}" for r, e in rows if e.failure]
    notes += [summary(result) for result in report.results if result.failure]
    notes += ["\n  ".join([result.label, *figures_of(result)]) for result in report.results if result.figures]
    notes += ["", *(f"{' '.join(c.heading.split())}: {c.meaning}" for c in columns if c.meaning)]
    notes.append(f"Measured with {in_one_line(report.machine)}")
    exceptions = defaultdict(list)
    for result in report.results:
        exceptions[in_one_line(result.measured_with)].append(result.label)
    notes += [f"But with {facts}: {', '.join(labels)}" for facts, labels in exceptions.items() if facts]
    for line in notes:
        console.print(line, soft_wrap=True)


def summary(result: Result) -> str:
    """One line, for a case that has just ended."""
    if result.failure:
        return f"{result.label}: failed: {result.failure}"
    parts = figures_of(result)
    parts += [f"{entry.contestant} {milliseconds(entry)}{' ms' * entry.ranked}" for entry in result.entries]
    return f"{result.label}: {'; '.join(parts)}"
