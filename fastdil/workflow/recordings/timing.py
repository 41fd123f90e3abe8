"""Columns of times, and how a recording's own frames or rows lie on its clock."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from fastdil.workflow.data.record import Clock
from fastdil.workflow.recordings.delimited import Table, words_of

FRAMES = "frames"
DAY = 86400.0
SECONDS_IN = {"days": DAY, "h": 3600.0, "min": 60.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}

_UNIT_WORDS = {
    "days": "days",
    "h": "h hh hr hrs hour hours",
    "min": "min mins minute minutes",
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ns": "ns nsec nanos nanosecond nanoseconds",
    FRAMES: "frame frames",
}
UNITS = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}

_CLOCK_TIME = r"^(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d*)?)$"
_DATE = re.compile(r"\d{1,4}([-./])\d\d?\1\d{2,4}(?!\d)")
_ISO_DATE = re.compile(r"\d{4}[-./]")
_ZONE = re.compile(r":\d\d[\d.,]* ?(Z|UTC|GMT|[-+][\d:]+)$")


class Origin(NamedTuple):
    """The moment at which a column of dates counts 0 seconds."""

    date: pd.Timestamp
    has_zone: bool


class Times(NamedTuple):
    values: np.ndarray  # seconds, or frame numbers
    origin: Origin | None = None


class Timeline(NamedTuple):
    """Where the rate is unknown, a frame of the source stands in for a second."""

    frames: int  # of the features
    clock: Clock
    has_rate: bool
    edges: np.ndarray  # (N+1,) when each of the source's N frames or rows begins, and when the last ends
    numbers: np.ndarray | None = None  # (N,) their frame numbers, if a column gives those
    origin: Origin | None = None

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


def first_cell(table: Table, column: int) -> str:
    return str(table.cells[column].iloc[0]).strip() if len(table.cells) else ""


def parse_times(table: Table, column: int, unit: str, origin: Origin | None = None) -> Times:
    """Numbers in `unit`, [h:]mm:ss or dates, as seconds. Frames stay frames.

    Dates count from `origin`, or else from the first of them.
    """
    if origin or (unit != FRAMES and _DATE.match(first_cell(table, column))):
        return parse_dates(table, column, origin)
    values, is_text = table.parse_numbers(column)
    values *= SECONDS_IN.get(unit, 1.0)
    if is_text.any() and unit != FRAMES:
        parts = table.text(column)[is_text].str.replace(",", ".").str.extract(_CLOCK_TIME)
        hours, minutes, seconds = parts.astype("Float64").to_numpy(np.float64, na_value=np.nan).T
        values[is_text] = 3600 * np.nan_to_num(hours) + 60 * minutes + seconds
        if unit == "h":  # two parts are then hours and minutes
            values[is_text] *= np.where(np.isnan(hours), 60, 1)
    if (wrong := ~np.isfinite(values)).any():
        expected = "a frame number" if unit == FRAMES else "a time, such as 75.5 or 0:01:15.5"
        raise table.refusal(column, wrong, f"is not {expected}")
    return Times(values)


def parse_dates(table: Table, column: int, origin: Origin | None = None) -> Times:
    text = table.text(column).str.replace(",", ".").str.replace(r" ?(UTC|GMT)$", "Z", regex=True)
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    if (wrong := dates.isna().to_numpy()).any():
        cell = text.iloc[wrong.argmax()]
        is_year_last = _DATE.match(cell) and not _ISO_DATE.match(cell)
        cause = "could have its day or its month first" if is_year_last else "is not a date and time"
        raise table.refusal(column, wrong, f"{cause}; write dates like 2024-05-31 14:30:00.25")
    origin = origin or Origin(dates.iloc[0], bool(_ZONE.search(text.iloc[0])))
    return Times((dates - origin.date).dt.total_seconds().to_numpy(), origin)
