"""Finds the columns that time a table's rows, and reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdil.workflow.data.record import Preparation
from fastdil.workflow.recordings.delimited import Table, is_value, words_of
from fastdil.workflow.recordings.pace import SAME_RATE, rises_evenly
from fastdil.workflow.recordings.sources import name_key
from fastdil.workflow.recordings.timing import (
    DAY,
    FRAMES,
    UNITS,
    Times,
    first_cell,
    parse_dates,
    parse_times,
    unit_in,
)
from fastdil.workflow.reporting import InputError, listed, log

_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "datetime", "elapsed", "t", "ts"}
_ROW_WORDS = {"frame", "frames", "index", "idx", "sample", "row", "coords"}
_FILLERS = set(words_of("stamp in number no nr num id date unix epoch utc hh h mm ss"))
_SURE_WORDS = {"time", "timestamp", "datetime", "frame", "seconds"}  # other names count only if they rise

_LONGEST_PLAIN_STEP = 2.0  # seconds; rows that are farther apart may as well count milliseconds
_LATEST_PLAIN_TIME = 1e11  # Unix time in seconds stays below this
_SERIAL_DAYS = (30_000, 60_000)  # a spreadsheet's numbers for the years from 1982 to 2064


class ClockColumns(NamedTuple):
    time: int | None
    frame: int | None
    every: set[int]  # that tell a time or count rows, and so are no features


def clock_unit(name: str) -> str | None:
    """FRAMES or "time", if the name is that of a column which counts rows or tells their time."""
    words = set(words_of(name))
    if words & _ROW_WORDS and words <= _ROW_WORDS | _FILLERS:
        return FRAMES
    is_time = words & _TIME_WORDS or words & {"seconds", "sec", "secs", "ms", "millis", "milliseconds"}
    return "time" if is_time and words <= _TIME_WORDS | _FILLERS | UNITS.keys() else None


def find_clock_columns(table: Table, columns: Sequence[int], preparation: Preparation) -> ClockColumns:
    names, named = table.names, preparation.time_column
    found = {c: unit for c in columns if (unit := _unit_of_column(table, c))}
    if named == "":
        return ClockColumns(None, None, set())
    if named:
        chosen = next((c for c in columns if name_key(names[c]) == name_key(named)), None)
        if chosen is None:
            raise InputError(f"{table.path}: has no time column {named!r}, only {listed(names)}")
        every = {c for c in found if names[c] != "T"} | {chosen}
        is_frame = clock_unit(named) == FRAMES
        return ClockColumns(None, chosen, every) if is_frame else ClockColumns(chosen, None, every)
    if not found and 0 in columns[:-1] and rises_evenly(first := table.parse_numbers(0)[0]):
        if not table.has_header:
            found[0] = FRAMES if np.median(np.diff(first)) == 1 and first[0] in (0, 1) else "time"
        elif not counts_rows(first) and not preparation.columns:
            log.warning(f"column {names[0]!r} rises evenly; if it is the clock, pass it as --time-column")
    # A name with a unit goes first, and 't' last, since it may be a temperature.
    ranked = sorted(found, key=lambda c: (name_key(names[c]) == "t", unit_in(names[c]) is None))
    time, frame = (next((c for c in ranked if found[c] == unit), None) for unit in ("time", FRAMES))
    if time is not None and name_key(names[time]) == "t" and not preparation.timed:
        values, is_text = table.parse_numbers(time)
        if not is_text.any() and not rises_evenly(values[~np.isnan(values)]):
            raise InputError(
                f"{table.path}: column {names[time]!r} rises unevenly, so it could be the clock or a "
                f"measurement; pass --time-column {names[time]}, or --time-column '' if there is no clock"
            )
    if time is not None and frame is not None and unit_in(names[frame]) is None:
        frame = None  # beside a time, an index is whatever was left of a larger table's
    return ClockColumns(time, frame, {c for c in found if c == time or names[c] != "T"})


def counts_rows(values: np.ndarray) -> bool:
    """Whole numbers that rise by one, but for a few skips. No sensor does that for long."""
    steps = np.diff(values)
    return bool(len(steps) >= 9 and values[0] % 1 == 0 and (steps >= 1).all() and np.mean(steps == 1) > 0.9)


def read_clock(table: Table, column: int, unit: str | None) -> Times:
    """Times of day count from the first midnight, and on through the days of a column `date`."""
    times = parse_times(table, column, unit_in(table.names[column]) or unit or "s")
    date = next((c for c, name in enumerate(table.names) if name_key(name) == "date"), None)
    if date is None or times.origin or ":" not in first_cell(table, column):
        return times
    try:
        days = parse_dates(table, date)
    except InputError:
        if table.text(date).nunique() > 1:
            raise
        return times  # of a single day, however that is written
    is_midnight = days.origin and days.origin.date == days.origin.date.normalize()
    return Times(times.values + days.values, days.origin) if is_midnight else times


def check_advances(table: Table, column: int, times: np.ndarray) -> None:
    steps = np.diff(times, prepend=times[0])
    if (falls := steps < 0).any():
        passes_midnight = ":" in first_cell(table, column) and -DAY <= steps[falls][0] < -DAY / 2
        remedy = (
            "if midnight lies between them, add a column 'date' with dates like 2024-05-31"
            if passes_midnight
            else "sort the rows by time, or split the file if its clock starts again"
        )
        raise table.refusal(column, falls, f"comes before the row above it; {remedy}")
    # A rounded clock repeats a time now and then. With a row for each of two sensors, every other step is 0.
    if len(times) < 2 or np.mean(steps[1:] == 0) > 0.4:
        raise InputError(
            f"{table.path}: column {table.names[column]!r} does not advance from row to row; keep one row "
            f"for each time, or leave the column out with --ignore-column and give the rows' rate with --fps"
        )


def check_unit(table: Table, column: int, times: np.ndarray, trained_fps: float | None = None) -> None:
    """Numbers without a unit are seconds, unless they look like a count of something smaller."""
    name = table.names[column]
    if unit_in(name) or ":" in first_cell(table, column):
        return
    step = np.median(np.diff(times))
    if _SERIAL_DAYS[0] < times[0] < _SERIAL_DAYS[1] and step < 0.9e-3:
        raise InputError(
            f"{table.path}: column {name!r} starts at {times[0]:.15g}, which could be a "
            "spreadsheet's count of days; save it as dates, or prepare the data with --time-unit s"
        )
    is_as_trained = trained_fps is not None and trained_fps * step <= 1 + SAME_RATE
    is_whole = not (times % 1).any() and not is_as_trained
    names_another_unit = name.endswith((")", "]")) and not clock_unit(name) and not is_as_trained
    if is_whole or names_another_unit or step > _LONGEST_PLAIN_STEP or times[0] > _LATEST_PLAIN_TIME:
        raise InputError(
            f"{table.path}: column {name!r} goes from {times[0]:.15g} to {times[1]:.15g}, "
            "in an unknown unit; add the unit to its name, as in 'time (ms)', "
            "or prepare the data with --time-unit s, ms, us or ns"
        )


def _unit_of_column(table: Table, column: int) -> str | None:
    name = table.names[column]
    unit = FRAMES if column == 0 and not name else clock_unit(name)
    if unit is None or _SURE_WORDS & set(words_of(name)):
        return unit
    values, is_text = table.parse_numbers(column)
    if is_text.any():
        return unit if unit != FRAMES and is_value(first_cell(table, column)) else None
    values = values[~np.isnan(values)]
    return unit if len(values) > 1 and (np.diff(values) >= 0).all() and values[-1] > values[0] else None
