"""Turns one label a row into intervals on the recording's clock."""

import numpy as np
import pandas as pd

from fastdil.intervals import runs_of
from fastdil.workflow.recordings.annotation import Annotation
from fastdil.workflow.recordings.clocks import check_unit, clock_unit, read_clock
from fastdil.workflow.recordings.delimited import Table, is_value
from fastdil.workflow.recordings.pace import SAME_RATE, pace_of, rises_evenly
from fastdil.workflow.recordings.timing import FRAMES, Origin, Timeline
from fastdil.workflow.reporting import InputError

_SLACK_VIDEO_FRAMES = 2  # by which two programs' counts of a video's frames may differ
_LEAST_NUMBERED_ROWS = 10  # fewer may hold evenly spaced values by chance


def intervals_of_rows(
    recording: str, annotation: Annotation, timeline: Timeline, time_unit: str | None, *, is_video: bool
) -> pd.DataFrame:
    """A row may label a row or picture of the source, a frame of the features, or a time of its own."""
    table, is_written, spans = annotation.own_table(), annotation.rows.label != "", None
    if (column := _clock_column(table, annotation, timeline)) is not None:
        table.cells = table.cells[(table.text(column) != "") | is_written]
        if not annotation.is_own:
            spans = _sort_by_clock(table, column, timeline, time_unit)
    index = table.cells.index
    if spans is None:
        if column is None and not annotation.is_own:
            _check_in_order(table, annotation)
        written = int(np.flatnonzero(is_written[index])[-1]) + 1  # blank lines may follow
        edges = _edges_by_count(timeline, written, len(index), _SLACK_VIDEO_FRAMES * is_video)
        if edges is None:
            own = len(timeline.edges) - 1
            sampled = f" ({timeline.frames} at {timeline.clock.fps:g} fps)" * (own != timeline.frames)
            raise InputError(
                f"{annotation.path}: has {written} labels, but {recording} has {own} frames{sampled}; give "
                "one label for each, or intervals in the columns start, end and label"
            )
        index = index[: len(edges) - 1]
        spans = edges[: len(index)], edges[1 : len(index) + 1]
    if annotation.marks is None:
        layers = [annotation.rows.label[index].to_numpy(object)]
    else:
        layers = [np.where(marks[index], name, "") for name, marks in annotation.marks.items()]
    return pd.concat([_joined_rows(labels, index, *spans) for labels in layers])


def seconds_between(annotation: Annotation | Table, ours: Origin, theirs: Origin) -> float:
    """Where the labels' origin, `ours`, lies on the clock of a recording."""
    if ours.has_zone != theirs.has_zone:
        raise InputError(
            f"{annotation.path}: of these dates and the recording's, only one has a time zone; "
            "give both a zone, such as Z or +02:00, or neither"
        )
    return float((ours.date - theirs.date).total_seconds())


def _clock_column(table: Table, annotation: Annotation, timeline: Timeline) -> int | None:
    """The column that tells each row's place. pandas and R leave that of their row numbers unnamed."""
    columns = [c for c in table.cells if c not in annotation.label_columns and any(table.text(c))]
    named = [c for c in reversed(columns) if clock_unit(table.names[c])]
    # A column `sample` may name the recording, and a column `frame` each picture's file.
    units = {clock_unit(table.names[c]): c for c in named if _has_several_values(table.text(c))}
    preferred = ("time", FRAMES) if timeline.has_rate else (FRAMES, "time")
    is_indexed = 0 in columns and not table.names[0] and not table.parse_numbers(0)[1].any()
    return next((units[unit] for unit in preferred if unit in units), 0 if is_indexed else None)


def _has_several_values(text: pd.Series) -> bool:
    return text.nunique() > 1 and any(is_value(cell) for cell in text.tolist())


def _check_in_order(table: Table, annotation: Annotation) -> None:
    """Rows that go by their count must not have been sorted, which a column that numbers them shows."""
    for column in annotation.spare_columns if len(table.cells) >= _LEAST_NUMBERED_ROWS else ():
        values, is_text = table.parse_numbers(column)
        if is_text.all():  # such as img_0042.png
            digits = table.text(column).str.replace(r"\D", "", regex=True)
            values = pd.to_numeric(digits, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        if (falls := np.diff(values, prepend=values[0]) < 0).any() and rises_evenly(np.sort(values)):
            remedy = "sort the rows by that column, or delete it if they are in the order of time"
            raise table.refusal(column, falls, f"comes before the row above it; {remedy}")


def _sort_by_clock(
    table: Table, column: int, timeline: Timeline, time_unit: str | None
) -> tuple[np.ndarray, np.ndarray] | None:
    """Sorts the table. Returns when each row starts and ends, or None if the rows go by their count."""
    in_frames = clock_unit(table.names[column]) != "time"
    times, origin = read_clock(table, column, FRAMES if in_frames else time_unit)
    order = np.argsort(times, kind="stable")
    table.cells, times = table.cells.iloc[order], times[order]
    theirs = timeline.edges[:-1]
    if in_frames:
        theirs = np.arange(len(theirs)) if timeline.numbers is None else timeline.numbers
    # As many rows over as long a time can only be the source's own, wherever their count begins.
    if len(times) == len(theirs) and abs(np.ptp(times) - np.ptp(theirs)) <= SAME_RATE * np.ptp(theirs):
        return None
    if not table.names[column] or not (in_frames or timeline.has_rate):
        return None
    if not np.diff(times).all():
        raise InputError(
            f"{table.path}: column {table.names[column]!r} does not advance from row to row; pick one "
            "rater's rows with --where COLUMN=VALUE, or delete the column if the rows follow the recording's"
        )
    if not rises_evenly(times):
        raise InputError(
            f"{table.path}: has neither labels at even times nor the columns start and end; "
            "from BORIS, export aggregated events"
        )
    if not (in_frames or origin or time_unit):
        check_unit(table, column, times)
    if origin and timeline.origin:
        times = times + seconds_between(table, origin, timeline.origin)
    # A row lasts until the next, unless rows are missing between them.
    step = 1 / pace_of(times).rate
    ends = np.append(np.where(np.diff(times) > 1.5 * step, times[:-1] + step, times[1:]), times[-1] + step)
    return (timeline.times_of(times), timeline.times_of(ends)) if in_frames else (times, ends)


def _edges_by_count(timeline: Timeline, least: int, most: int, slack: int) -> np.ndarray | None:
    own = len(timeline.edges) - 1
    if own not in (least, most) and timeline.frames in (least, most):
        return timeline.clock.seconds(np.arange(timeline.frames + 1))
    return timeline.edges if least - slack <= own <= most + slack else None


def _joined_rows(labels: np.ndarray, index: pd.Index, starts: np.ndarray, ends: np.ndarray) -> pd.DataFrame:
    """An interval for each run of rows that touch and have one label. Its index is that of its first row."""
    is_new = (labels[1:] != labels[:-1]) | (starts[1:] != ends[:-1])
    first, last, _ = runs_of(np.append(0, is_new.cumsum()))
    rows = pd.DataFrame({"start": starts[first], "end": ends[last - 1], "label": labels[first]}, index[first])
    return rows[rows.label != ""]
