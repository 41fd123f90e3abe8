"""Columns of times, and how a recording's own frames or rows lie on its clock."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fastdil.workflow.data.record import Clock
from fastdil.workflow.recordings.delimited import Table, words_of
from fastdil.workflow.reporting import InputError

FRAMES = "frames"
SECONDS_IN = {"h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_UNIT_WORDS = {
    "min": "min mins minute minutes",
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ns": "ns nsec nanos nanosecond nanoseconds",
    FRAMES: "frame frames",
}
UNITS = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}

_CLOCK_TIME = r"^(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d*)?)$"
_LONGEST_PLAIN_STEP = 2.0  # seconds; rows that are farther apart more likely count milliseconds
_LATEST_PLAIN_TIME = 1e11  # Unix time in seconds stays below this


class Timeline(NamedTuple):
    """Where the rate is unknown, a frame of the source stands in for a second."""

    frames: int  # of the features
    clock: Clock
    has_rate: bool
    edges: np.ndarray  # (N+1,) when each of the source's N frames or rows begins, and when the last ends
    numbers: np.ndarray | None = None  # (N,) their frame numbers, if a column gives those

    @classmethod
    def of_rows(cls, rows: int, fps: float | None) -> "Timeline":
        clock = Clock(0.0, fps or 1.0)
        return cls(rows, clock, fps is not None, clock.seconds(np.arange(rows + 1)))

    @property
    def end(self) -> float:
        return float(self.edges[-1])

    def times_of(self, frames: np.ndarray) -> np.ndarray:
        """When frames of the source begin. Outside the recording they go on at its mean rate."""
        known = np.arange(len(self.edges))
        if self.numbers is not None:
            known = np.append(self.numbers, self.numbers[-1] + 1)
        outside = frames - np.clip(frames, known[0], known[-1])
        return np.interp(frames, known, self.edges) + outside * np.ptp(self.edges) / np.ptp(known)


def unit_in(name: str) -> str | None:
    words = words_of(name)
    if "ss" in words:  # as in 'hh:mm:ss.ms'
        return None
    return next((UNITS[word] for word in reversed(words) if word in UNITS), None)


def parse_times(table: Table, column: int, unit: str) -> np.ndarray:
    """Numbers in `unit`, or [h:]mm:ss, as seconds. Frames stay frames."""
    values, is_text = table.parse_numbers(column)
    values *= SECONDS_IN.get(unit, 1.0)
    if is_text.any() and unit != FRAMES:
        parts = table.text(column)[is_text].str.replace(",", ".").str.extract(_CLOCK_TIME)
        hours, minutes, seconds = parts.astype("Float64").to_numpy(np.float64, na_value=np.nan).T
        values[is_text] = 3600 * np.nan_to_num(hours) + 60 * minutes + seconds
    if (wrong := ~np.isfinite(values)).any():
        expected = "a frame number" if unit == FRAMES else "a time, such as 75.5 or 0:01:15.5"
        raise table.refusal(column, wrong, f"is not {expected}")
    return values


def row_times(table: Table, column: int, unit: str | None) -> np.ndarray:
    """A column that times each row, in seconds or frames. Dates count from the first row."""
    unit = unit_in(table.names[column]) or unit
    first = str(table.cells[column].iloc[0]).strip()
    if len(first) > 10 and first[4] == first[7] == "-":
        text = table.text(column).str.replace(",", ".")
        dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if (wrong := dates.isna().to_numpy()).any():
            raise table.refusal(column, wrong, "is not a date and time, such as 2024-05-31 14:30:00.25")
        times, unit = (dates - dates.iloc[0]).dt.total_seconds().to_numpy(), "s"
    else:
        times, unit = parse_times(table, column, unit or "s"), "s" if ":" in first else unit
    steps = np.diff(times, prepend=times[0])
    if (steps < 0).any():
        raise table.refusal(column, steps < 0, "comes before the row above it; sort the rows by time")
    if len(times) < 2 or np.median(steps[1:]) == 0:
        raise InputError(
            f"{table.path}: column {table.names[column]!r} does not advance from row to row; keep one row "
            f"for each time, or leave the column out with --ignore-column and give the rows' rate with --fps"
        )
    if unit is None and (np.median(steps[1:]) > _LONGEST_PLAIN_STEP or times[0] > _LATEST_PLAIN_TIME):
        raise InputError(
            f"{table.path}: column {table.names[column]!r} goes from {times[0]:.15g} to {times[1]:.15g}, "
            "in an unknown unit; name it with --time-unit s, ms, us or ns"
        )
    return times


class Pace(NamedTuple):
    rate: float  # rows in a unit of time
    missing_rows: int


def pace_of(times: np.ndarray) -> Pace:
    """The roundest rate that explains the times, which may be rounded and may skip rows."""
    steps = np.diff(times)
    is_gap = steps > 1.5 * np.median(steps)
    missing = int(np.maximum(np.round(steps[is_gap] / steps[~is_gap].mean()) - 1, 0).sum())
    count, span = len(steps) + missing, float(times[-1] - times[0])
    candidates = [float(f"{count / span:.{digits}g}") for digits in range(1, 16)]
    return Pace(
        next(rate for rate in candidates if abs(rate * span - count) < min(0.25, count / 200)), missing
    )


def rises_evenly(values: np.ndarray) -> bool:
    steps = np.diff(values)
    if len(steps) < 2 or not (steps > 0).all():
        return False
    return bool(np.mean(np.abs(steps / np.median(steps) - 1) < 0.4) > 0.9)
