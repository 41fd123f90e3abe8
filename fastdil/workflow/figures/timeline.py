"""Colour-bar timelines: the truth against one or more predictions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastdil.intervals import runs_of
from fastdil.workflow.data.labels import NO_LABEL, Labels
from fastdil.workflow.data.record import Clock
from fastdil.workflow.figures.style import FONT_POINTS, Colour, class_colours, ink_on, shortened, text_width

_BAR_WIDTH, _BAR_HEIGHT, _ABOVE_BARS, _BELOW_BARS = 11.0, 0.3, 0.3, 0.5  # inches
_HALF_BAR = 0.43  # of a row
_CURVE_POINTS = 2000  # more than the picture has pixels across


class Bar(NamedTuple):
    caption: str
    labels: Labels


class Curve(NamedTuple):
    caption: str
    values: np.ndarray  # (T,) from 0 to 1


class Panel(NamedTuple):
    title: str
    rows: list[Bar | Curve]
    clock: Clock | None  # None for an axis in frames
    frames: range  # those in view


def draw_timelines(panels: Sequence[Panel], classes: Sequence[str], background: Collection[int]) -> Figure:
    colours, names = class_colours(len(classes), background), [shortened(name) for name in classes]
    # Colours alone cannot tell dozens of classes apart, so a segment shows its name or its number.
    captions = [[] if k in background else [names[k], str(k)] for k in range(len(classes))]
    height = sum(_ABOVE_BARS + _BAR_HEIGHT * len(panel.rows) + _BELOW_BARS for panel in panels)
    figure, top, shown = Figure(figsize=(_BAR_WIDTH, height)), height, set[int]()
    for title, rows, own_clock, frames in panels:
        bars, clock = _BAR_HEIGHT * len(rows), own_clock or Clock(0, 1)
        axes = figure.add_axes((0, (top - _ABOVE_BARS - bars) / height, 1, bars / height))
        top -= _ABOVE_BARS + bars + _BELOW_BARS
        axes.set(xlim=(clock.seconds(frames.start), clock.seconds(frames.stop)), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel("seconds" if own_clock else "frames", loc="right", labelpad=1)
        axes.set_title(shortened(title, 120), loc="left", fontweight="bold", fontsize=FONT_POINTS + 1, pad=3)
        axes.set_yticks(range(len(rows)), [shortened(row.caption) for row in rows])
        axes.tick_params("y", length=0)
        axes.spines[["left", "top", "right"]].set_visible(False)
        view = Clock(clock.seconds(frames.start), clock.fps)
        for index, row in enumerate(rows):
            if not len(part := row[1][frames.start : frames.stop]):  # a prediction may end a little early
                continue
            if isinstance(row, Curve):
                _draw_curve(axes, index, part, view)
            else:
                _draw_bar(axes, index, part, view, colours, captions)
                shown.update(np.unique(part).tolist())

    entries = {k: f"{k} {names[k]}" for k in sorted(shown - {NO_LABEL})}
    columns = int(_BAR_WIDTH / (max(map(text_width, entries.values()), default=0) + 0.6))
    figure.legend(
        [Patch(facecolor=colours[k], edgecolor="0.5", linewidth=0.3) for k in entries],
        list(entries.values()),
        loc="upper left",
        bbox_to_anchor=(0, 0),
        ncols=max(columns, 1),
        frameon=False,
        borderaxespad=0,
    )
    return figure


def _draw_bar(
    axes: Axes,
    row: int,
    labels: Labels,
    clock: Clock,
    colours: Sequence[Colour],
    captions: Sequence[list[str]],
) -> None:
    """Frames that have no label stay blank."""
    runs = runs_of(labels)
    starts, ends, classes = (field[runs.labels != NO_LABEL] for field in runs)
    spans = np.stack([clock.seconds(starts), (ends - starts) / clock.fps], 1)
    heights = row - _HALF_BAR, 2 * _HALF_BAR
    axes.broken_barh(spans.tolist(), heights, facecolors=np.array(colours)[classes], linewidth=0)
    inches = spans[:, 1] * _BAR_WIDTH / np.ptp(axes.get_xlim()) - 0.03
    for index in np.flatnonzero(inches >= text_width("0")):
        fitting = [text for text in captions[classes[index]] if text_width(text) <= inches[index]]
        if fitting:
            centre = spans[index, 0] + spans[index, 1] / 2
            axes.text(
                centre, row, fitting[0], ha="center", va="center", color=ink_on(colours[classes[index]])
            )


def _draw_curve(axes: Axes, row: int, values: np.ndarray, clock: Clock) -> None:
    """A full row stands for 1. Where frames share a point, the lowest shows, so that no doubt is hidden."""
    starts = np.arange(0, len(values), -(-len(values) // _CURVE_POINTS))
    tops = row + _HALF_BAR * (1 - 2 * np.minimum.reduceat(values, starts).astype(np.float64))
    edges = clock.seconds(np.append(starts, len(values)))
    axes.stairs(tops, edges, baseline=row + _HALF_BAR, fill=True, color="0.55", linewidth=0)
    axes.axhline(row - _HALF_BAR, color="0.8", linewidth=0.4)
