"""Turns a table's rows into frames at an even rate."""

from typing import NamedTuple

import numpy as np

from fastdil.workflow.data.record import Clock, Preparation
from fastdil.workflow.recordings.clocks import ClockColumns, check_advances, check_unit, read_clock
from fastdil.workflow.recordings.delimited import Table
from fastdil.workflow.recordings.pace import longest_gap, pace_of
from fastdil.workflow.recordings.timing import FRAMES, Origin, Timeline
from fastdil.workflow.reporting import InputError

_MOST_FRAMES_PER_ROW = 100
_MOST_PAUSED_FRAMES = 100_000  # or as many as were recorded, if that is more


class RowTimes(NamedTuple):
    """When a table's N rows were recorded. Where nothing tells their rate, each stands for a second."""

    times: np.ndarray  # (N,)
    rate: float
    has_rate: bool
    skipped: int = 0  # rows that the clock leaves out
    numbers: np.ndarray | None = None  # (N,) from a column of frame numbers
    origin: Origin | None = None


def time_rows(table: Table, clock: ClockColumns, preparation: Preparation, *, is_trained: bool) -> RowTimes:
    stated, numbers = preparation.row_fps or preparation.fps, None
    if clock.frame is not None:
        numbers = read_clock(table, clock.frame, FRAMES).values
        check_advances(table, clock.frame, numbers)
    if clock.time is None:
        rate = stated or 1.0
        if numbers is None:
            return RowTimes(np.arange(len(table.cells)) / rate, rate, stated is not None)
        times, origin = (numbers - (numbers[0] == 1)) / rate, None  # frames may count from 1
    else:
        times, origin = read_clock(table, clock.time, preparation.time_unit)
        check_advances(table, clock.time, times)
        if not preparation.time_unit and not origin:
            check_unit(table, clock.time, times, preparation.fps if is_trained else None)
    if preparation.time_from_start:
        origin = origin and origin._replace(date=origin.date + np.timedelta64(round(times[0] * 1e6), "us"))
        times = times - times[0]
    rate, skipped, evened = pace_of(times)
    is_evened = clock.time is not None and preparation.revision > 1
    has_rate = clock.time is not None or stated is not None
    return RowTimes(evened if is_evened else times, rate, has_rate, skipped, numbers, origin)


def lay_out(table: Table, rows: RowTimes, fps: float, has_values: np.ndarray) -> Timeline:
    """The frames that the rows become. A long stretch without a row that `has_values` is a pause."""
    clock, edges = Clock(float(rows.times[0]), fps), np.append(rows.times, rows.times[-1] + 1 / rows.rate)
    frames = max(round((edges[-1] - edges[0]) * fps), 1)
    starts = np.append(edges[0], rows.times[has_values] + 1 / rows.rate)
    ends = np.append(rows.times[has_values], edges[-1])
    is_pause = ends - starts > longest_gap(1 / rows.rate)
    pauses = clock.nearest_frames(np.stack([starts[is_pause], ends[is_pause]], 1)).clip(0, frames)
    paused = int(np.diff(pauses).sum())
    if frames - paused > _MOST_FRAMES_PER_ROW * len(rows.times):
        raise InputError(
            f"{table.path}: its {len(rows.times)} rows would become {frames} frames; "
            "check --fps and --time-unit"
        )
    if paused > max(_MOST_PAUSED_FRAMES, frames - paused):
        longest = (ends - starts).argmax()
        row = min(np.searchsorted(edges, ends[longest]), len(rows.times) - 1)
        raise InputError(
            f"{table.where(int(table.cells.index[row]))}: follows a pause of "
            f"{ends[longest] - starts[longest]:.0f} s, and the pauses would become {paused} empty frames; "
            "split the file there, or lower --fps"
        )
    clock = clock._replace(pauses=tuple((int(start), int(end)) for start, end in pauses if start < end))
    return Timeline(frames, clock, rows.has_rate, edges, rows.numbers, rows.origin)


def resampled(columns: np.ndarray, timeline: Timeline) -> np.ndarray:
    """(D,N) to (D,T). A frame is the mean of the rows whose middles lie in it, or else is interpolated."""
    starts, clock = timeline.edges[:-1], timeline.clock
    middles = starts + (timeline.end - starts[-1]) / 2
    frame_of_row = np.round((middles - clock.start) * clock.fps, 6).clip(max=timeline.frames - 1).astype(int)
    features = np.empty((len(columns), timeline.frames), np.float32)
    for feature, values in zip(features, columns, strict=True):
        known = ~np.isnan(values)
        counts = np.bincount(frame_of_row[known])
        filled = np.flatnonzero(counts)
        means = np.bincount(frame_of_row[known], values[known])[filled] / counts[filled]
        feature[:] = np.interp(np.arange(timeline.frames), filled, means)
    return features
