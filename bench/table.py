"""Prints a report."""

from rich import box
from rich.console import Console
from rich.table import Table

from bench.machine import in_one_line
from bench.results import Entry, Report, Result

FIGURES = ("ms", "±", "speed-up", "aim", "peak MB", "saved MB", "error", "gradient")


def print_report(report: Report) -> None:
    # Labels and failures hold file names and brackets, which must not be read as markup.
    console = Console(markup=False, emoji=False, highlight=False, width=160)
    table = Table(
        "case", "contestant", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for heading in FIGURES:
        table.add_column(heading, justify="right")
    notes = []
    for result in report.results:
        for place, entry in enumerate(result.entries):
            cells = ("" if place else result.label, entry.contestant, *_cells(result, entry))
            table.add_row(*cells, style=None if entry.peer else "bold")
            if entry.failure:
                notes.append(f"{result.label}: {entry.contestant} failed: {entry.failure}")
        if result.failure or result.figures:
            notes.append(summary(result))
    if table.rows:
        console.print(table)
        notes.append(
            "Times are medians for one step. Speed-ups are over the fastest peer; errors are against float64."
        )
    for line in (*notes, in_one_line(report.machine)):
        console.print(line, soft_wrap=True)


def summary(result: Result) -> str:
    """One line, for a case that has just ended."""
    if result.failure:
        return f"{result.label}: failed: {result.failure}"
    parts = [f"{name} {value:,.2f}" for name, value in result.figures.items()]
    parts += [f"{entry.contestant} {_time(entry)}" for entry in result.entries]
    return f"{result.label}: {', '.join(parts)}"


def _cells(result: Result, entry: Entry) -> list[str]:
    speedup = None if entry.peer else result.speedup(entry)
    aim = ""
    if speedup and result.target and entry.contestant.startswith("fastdil"):
        verdict = "missed" if speedup < result.target else "open" if result.absent_peers else "met"
        aim = f"{result.target:g}x {verdict}"
    return [
        _time(entry),
        _text(entry.spread, "{:.0%}"),
        _text(speedup, "{:.2f}x"),
        aim,
        _memory(result, entry, "peak_bytes"),
        _memory(result, entry, "saved_bytes"),
        _text(entry.output_error, "{:.0e}"),
        _text(entry.gradient_error, "{:.0e}"),
    ]


def _time(entry: Entry) -> str:
    ms = entry.median_ms
    if ms is None:
        return "failed"
    return ("wrong: " if entry.failure else "") + (f"{ms:,.0f}" if ms >= 100 else f"{ms:#.3g}")


def _memory(result: Result, entry: Entry, figure: str) -> str:
    size = getattr(entry, figure)
    if size is None:
        return ""
    share = None if entry.peer else result.share_of_eager(entry, figure)
    return _text(share, "({:.0%}) " if (share or 0) < 10 else "({:.0f}x) ") + f"{size / 1e6:,.1f}"


def _text(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)
