"""Draws a report: one row for each case, one mark for each contestant."""

from collections.abc import Callable, Iterator
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from bench.machine import in_one_line
from bench.results import Entry, Report, Result

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
MARKS = {
    "fastdil": ("#D55E00", "o"),
    "TrainStep": ("#A02000", "*"),
    "freeze": ("#A02000", "*"),
    "swapped": ("#E69F00", "D"),
    "swapped-plain-loss": ("#E69F00", "d"),
    "eager": ("#555555", "s"),
    "deterministic": ("#999999", "P"),
    "compile": ("#0072B2", "^"),
    "onnxruntime": ("#009E73", "v"),
    "openvino": ("#CC79A7", "X"),
}
OTHER_MARK = ("#56B4E9", "h")
MOST_SHARE = 2.0  # a few frames need next to no memory in eager, and would squash every other row

Row = tuple[Result, bool]  # a case, and whether these are its graphed contestants
Value = Callable[[Result, Entry], float | None]
PANELS: dict[str, Value] = {
    "Peak memory\nas a share of eager's": lambda _, e: e.peak_share and min(e.peak_share, MOST_SHARE),
    "Saved for backward\nas a share of eager's": lambda _, e: (
        e.saved_share and min(e.saved_share, MOST_SHARE)
    ),
    "Output error": lambda _, e: e.output_error or None,
}


def draw_chart(report: Report, path: Path) -> None:
    rows = [
        (result, graphed)
        for result in report.results
        for graphed in (False, True)
        if result.best_peer(graphed)
    ]
    figure = Figure(figsize=(13, 2 + 0.26 * len(rows)), layout="constrained")
    panels = {title: value for title, value in PANELS.items() if any(_marks(rows, value))}
    speed, *others = figure.subplots(
        1, 1 + len(panels), sharey=True, squeeze=False, width_ratios=[3] + [1.2] * len(panels)
    )[0]
    _panel(speed, rows, "Speed-up over the fastest peer", _speedup)
    _finish_speed_panel(speed, rows)
    for axes, (title, value) in zip(others, panels.items(), strict=True):
        _panel(axes, rows, title, value)
        if "error" in title:
            axes.set_xlim(1e-9, max(1e-5, 3 * axes.dataLim.x1))
            axes.set_xscale("log")
        else:
            axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 5, 10]))
            axes.set_xlim(-0.06, max(1.1, axes.get_xlim()[1]))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{'≥' * int(x >= MOST_SHARE)}{x:.0%}"))

    labels = [result.label.replace("/", "  ") + ("  graphed" if graphed else "") for result, graphed in rows]
    speed.set_yticks(range(len(rows)), labels, fontsize=9, parse_math=False)
    speed.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    marks, names = speed.get_legend_handles_labels()
    legend = dict(zip(names, marks, strict=True))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=9, frameon=False)
    figure.supxlabel(fill(in_one_line(report.machine), 170), fontsize=8, color="#555555", parse_math=False)
    figure.savefig(path, dpi=120)


def _speedup(result: Result, entry: Entry) -> float | None:
    return result.speedup(entry, entry.graphed)


def _marks(rows: list[Row], value: Value) -> Iterator[tuple[float, int, str]]:
    """Each one's place and contestant."""
    for y, (result, graphed) in enumerate(rows):
        for entry in result.entries:
            if entry.graphed == graphed and entry.ranked and (x := value(result, entry)) is not None:
                yield x, y, entry.contestant.removesuffix("+graph")


def _panel(axes: Axes, rows: list[Row], title: str, value: Value) -> None:
    for y in range(1, len(rows), 2):
        axes.axhspan(y - 0.5, y + 0.5, color="#F3F3F3", zorder=0)
    for x, y, kind in _marks(rows, value):
        color, marker = MARKS.get(kind, OTHER_MARK)
        style: dict[str, Any] = {"color": color, "marker": marker, "linestyle": "none", "markersize": 6}
        axes.plot(x, y, label=kind, zorder=4 if kind == "fastdil" else 3, **style)
    axes.set_title(title, fontsize=10)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _finish_speed_panel(axes: Axes, rows: list[Row]) -> None:
    """Writes fastdil's speed-up to the right of each row's marks."""
    everything = [1.0]
    for y, (result, graphed) in enumerate(rows):
        speedups = [x for e in result.entries if e.graphed == graphed and (x := _speedup(result, e))]
        everything += speedups
        shown = [entry for entry in result.entries if entry.graphed == graphed]
        own = _speedup(result, next((entry for entry in shown if entry.contestant == "freeze"), shown[0]))
        text = f"{own:.1f}x" if own else "failed"
        axes.annotate(
            text,
            (max(speedups), y),
            (7, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
            color=MARKS["fastdil"][0],
        )
    axes.axvline(1, color="#999999", linewidth=0.8, zorder=1)
    axes.set_xlim(min(everything) / 1.2, max(everything) * 1.6)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
