"""Features from a table of sensor readings or tracked points."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fastdil.workflow.data.record import Clock, Preparation
from fastdil.workflow.recordings.delimited import MISSING, Header, Row, Table, is_value, read_table, words_of
from fastdil.workflow.recordings.sources import name_key
from fastdil.workflow.recordings.timing import (
    FRAMES,
    UNITS,
    Timeline,
    pace_of,
    rises_evenly,
    row_times,
    unit_in,
)
from fastdil.workflow.reporting import InputError, listed, log

# A column of one of these names holds labels. Among the features, it would give the answers away.
LABEL_NAMES = ("label", "behavior", "behaviour", "activity", "action", "class", "annotation", "phase")

_TIME_WORDS = {"time", "times", "timestamp", "timestamps", "datetime", "elapsed", "t", "ts"}
_ROW_WORDS = {"frame", "frames", "index", "idx", "sample", "row", "coords"}
_FILLERS = set(words_of("stamp in number no nr num id date unix epoch utc hh h mm ss"))
_SURE_WORDS = {"time", "timestamp", "datetime", "frame", "seconds"}  # 't' could be a temperature
_NEARLY_A_NUMBER = r"[-+($]?\d[\d.,' ]*[^\d\s]{0,4}"  # such as '12 kg', which is no remark
_SAME_RATE = 0.02  # two devices' clocks differ by less than this share
_MOST_FRAMES_PER_ROW = 100


def is_label_name(name: str) -> bool:
    words = words_of(name)
    return any(
        words in ([one], [f"{one}s"], [one, "name"], [one, "id"], [one, "label"]) for one in LABEL_NAMES
    )


def clock_unit(name: str) -> str | None:
    """FRAMES or "time", if the name is that of a column which counts rows or tells their time."""
    words = set(words_of(name))
    if words & _ROW_WORDS and words <= _ROW_WORDS | _FILLERS:
        return FRAMES
    is_time = words & _TIME_WORDS or words & {"seconds", "sec", "secs", "ms", "millis", "milliseconds"}
    return "time" if is_time and words <= _TIME_WORDS | _FILLERS | UNITS.keys() else None


@dataclass
class TableReader:
    """Reads tables alike. If the preparation names no columns yet, the first table completes it."""

    preparation: Preparation
    strict: bool = False  # refuse further columns, and a rate that is another unless --fps asked for one
    first: Path | None = None
    _rate_is_given: bool = False
    _gaps: Counter[Path] = field(default_factory=Counter)
    _left_out: dict[str, None] = field(default_factory=dict)

    def read(self, path: Path) -> tuple[np.ndarray, Timeline]:
        """(D,T) float32."""
        table = read_table(path, _find_header, as_text=False)
        if table.lines_above and not table.has_header:
            log.warning("no line above the numbers has a name for each column, so columns go by number")
        ignored = set(map(name_key, self.preparation.ignored_columns))
        columns = [c for c, name in enumerate(table.names) if name_key(name) not in ignored]
        time, frame, clocks = self._find_clock_columns(table, columns)
        is_blank = table.cells.isna().all(axis=1).to_numpy()
        # Where nothing else tells the time, an empty row must keep its place.
        table.cells = table.cells[~is_blank if clocks else ~np.logical_and.accumulate(is_blank[::-1])[::-1]]
        values = self._read_features(table, [c for c in columns if c not in clocks])
        if not self.preparation.columns:
            self.first, self._rate_is_given = path, self.preparation.fps is not None
            self.preparation = replace(self.preparation, columns=list(values), timed=time is not None)
        rows = self._in_order(table, values)
        timeline, missing_rows = self._find_timeline(table, time, frame)
        self._gaps[path] = int(np.isnan(rows).sum()) + missing_rows * len(rows)
        features = _resampled(rows, timeline)
        return with_differences(features) if self.preparation.differences else features, timeline

    def report(self) -> None:
        """One notice of each kind, for all the tables read since the last."""
        if self._left_out:
            log.warning(f"left out of the features: {listed(list(self._left_out))}")
        if gaps := +self._gaps:
            (path, most), total = gaps.most_common(1)[0], gaps.total()
            spread = f"{len(gaps)} tables, at most {most} in {path}" if len(gaps) > 1 else path
            log.warning(f"filled {total} missing values by interpolating over the gaps, in {spread}")
        self._gaps.clear()
        self._left_out.clear()

    def _find_clock_columns(
        self, table: Table, columns: list[int]
    ) -> tuple[int | None, int | None, set[int]]:
        """The column of times, that of frame numbers, and all that are either."""
        found = {c: unit for c in columns if (unit := _unit_of_column(table, c))}
        if (named := self.preparation.time_column) == "":
            return None, None, set()
        if named:
            chosen = [c for c in columns if name_key(table.names[c]) == name_key(named)]
            if not chosen:
                raise InputError(f"{table.path}: has no time column {named!r}, only {listed(table.names)}")
            is_frame = clock_unit(named) == FRAMES
            return (None, chosen[0], {*found, *chosen}) if is_frame else (chosen[0], None, {*found, *chosen})
        if not found and 0 in columns[:-1] and rises_evenly(first := table.parse_numbers(0)[0]):
            if table.has_header:
                name = table.names[0]
                log.warning(f"column {name!r} rises evenly; if it is the clock, pass --time-column {name!r}")
            else:
                log.warning(
                    "the first column rises evenly, so it is the clock; if not, pass --time-column ''"
                )
                found[0] = FRAMES if np.median(np.diff(first)) == 1 and first[0] in (0, 1) else "time"
        times = sorted(
            (c for c in found if found[c] != FRAMES), key=lambda c: unit_in(table.names[c]) is None
        )
        frames = sorted(
            (c for c in found if found[c] == FRAMES), key=lambda c: unit_in(table.names[c]) is None
        )
        if times and frames and unit_in(table.names[frames[0]]) is None:
            frames = []  # beside a time, an index is whatever was left of a larger table's
        return next(iter(times), None), next(iter(frames), None), set(found)

    def _read_features(self, table: Table, columns: list[int]) -> dict[str, np.ndarray]:
        wanted, taken = set(map(name_key, self.preparation.columns)), set[str]()
        features: dict[str, np.ndarray] = {}
        for column in columns:
            name = table.names[column]
            values, is_text = table.parse_numbers(column)
            with np.errstate(over="ignore"):
                values[~np.isfinite(values.astype(np.float32))] = np.nan
            count = np.count_nonzero(~np.isnan(values))
            if not count and not is_text.any() and not (name and table.has_header) and name not in wanted:
                continue  # after the last separator
            is_words = (
                is_text.sum() > count and table.text(column).str.fullmatch(_NEARLY_A_NUMBER).mean() < 0.5
            )
            is_surplus = bool(wanted) and table.has_header and not self.strict
            if name_key(name) not in wanted and (is_surplus or is_words or is_label_name(name)):
                self._left_out[name or f"column {column + 1}"] = None
            elif is_text.any():
                raise table.refusal(column, is_text, "is not a number; mend it, or pass --ignore-column")
            elif not count:
                remedy = "; leave it out of every table with --ignore-column" * self.strict
                raise InputError(f"{table.path}: column {name!r} holds no value at all{remedy}")
            elif not name or name_key(name) in taken:
                cause = f"repeats the name {name!r}" if name else "has values but no name"
                raise InputError(f"{table.path}: column {column + 1} {cause}; give each its own name")
            else:
                features[name] = values
                taken.add(name_key(name))
        if not features and not wanted:
            raise InputError(f"{table.path}: has no column of numbers to serve as features")
        return features

    def _in_order(self, table: Table, values: dict[str, np.ndarray]) -> np.ndarray:
        ours, theirs = {name_key(name): name for name in values}, self.preparation.columns
        missing = [name for name in theirs if name_key(name) not in ours]
        surplus = [ours[key] for key in ours.keys() - set(map(name_key, theirs))]
        if missing or surplus:
            other = self.first or "the training data"
            cause = f"lacks {listed(missing)}, which {other} has" if missing else ""
            cause = cause or f"has {listed(sorted(surplus))}, which {other} lacks"
            hint = "" if table.has_header else " (it has no header, so its columns go by number)"
            remedy = "; leave a column out of every table with --ignore-column" * self.strict
            raise InputError(f"{table.path}: its columns differ: it {cause}{hint}{remedy}")
        return np.stack([values[ours[name_key(name)]] for name in theirs])

    def _find_timeline(self, table: Table, time: int | None, frame: int | None) -> tuple[Timeline, int]:
        """Also the number of rows that the clock skips."""
        preparation, rows = self.preparation, len(table.cells)
        if time is None and preparation.timed:
            raise InputError(f"{table.path}: has no time column, unlike {self.first or 'the training data'}")
        numbers = None if frame is None else row_times(table, frame, FRAMES)
        if time is not None:
            times = row_times(table, time, preparation.time_unit)
        elif numbers is not None:
            times = (numbers - (numbers[0] == 1)) / (preparation.fps or 1)  # they may count from 1
        else:
            return Timeline.of_rows(rows, preparation.fps), 0
        times = times - times[0] * preparation.time_from_start
        rate, missing_rows = pace_of(times)
        if preparation.fps is None and preparation.timed:
            self.preparation = preparation = replace(preparation, fps=rate)
        fps = preparation.fps or rate
        if time is not None and abs(rate / fps - 1) > _SAME_RATE and not self._rate_is_given:
            difference = f"{table.path}: has {rate:g} rows a second"
            if self.strict:
                raise InputError(f"{difference}, but {self.first} has {fps:g}; resample all with --fps")
            log.warning(f"{difference}, and is resampled to the {fps:g} of the training data")
        edges = np.append(times, times[-1] + 1 / rate)
        frames = (edges[-1] - edges[0]) * fps
        if frames > _MOST_FRAMES_PER_ROW * rows:
            jump = int(np.diff(times).argmax()) + 1
            raise InputError(
                f"{table.path}: its {rows} rows would become {frames:.0f} frames; check --fps, "
                f"--time-unit and the clock's largest jump, at {table.where(int(table.cells.index[jump]))}"
            )
        has_rate = time is not None or preparation.fps is not None
        return Timeline(
            max(round(frames), 1), Clock(float(times[0]), fps), has_rate, edges, numbers
        ), missing_rows


def with_differences(features: np.ndarray) -> np.ndarray:
    """Appends each feature's change since the frame before, which is 0 for the first."""
    return np.concatenate([features, np.diff(features, prepend=features[:, :1])])


def _resampled(rows: np.ndarray, timeline: Timeline) -> np.ndarray:
    """A frame is the mean of the rows whose middles lie in it. Frames with none are interpolated."""
    starts, clock = timeline.edges[:-1], timeline.clock
    middles = starts + (timeline.end - starts[-1]) / 2
    frame_of_row = np.minimum(np.round((middles - clock.start) * clock.fps, 6), timeline.frames - 1).astype(
        int
    )
    features = np.empty((len(rows), timeline.frames), np.float32)
    for feature, values in zip(features, rows, strict=True):
        known = ~np.isnan(values)
        counts = np.bincount(frame_of_row[known])
        filled = np.flatnonzero(counts)
        means = np.bincount(frame_of_row[known], values[known])[filled] / counts[filled]
        feature[:] = np.interp(np.arange(timeline.frames), filled, means)
    return features


def _unit_of_column(table: Table, column: int) -> str | None:
    name = table.names[column]
    unit = FRAMES if column == 0 and not name else clock_unit(name)
    if unit is None or _SURE_WORDS & set(words_of(name)):
        return unit
    values, is_text = table.parse_numbers(column)
    if is_text.any():
        return unit if unit != FRAMES and is_value(str(table.cells[column].iloc[0])) else None
    values = values[~np.isnan(values)]
    return unit if len(values) > 1 and (np.diff(values) >= 0).all() and values[-1] > values[0] else None


def _find_header(rows: Sequence[Row], width: int) -> Header:
    later = [row for row in rows[len(rows) // 2 :] if len(row) == width]
    numeric = [c for c in range(width) if 2 * sum(is_value(row[c]) for row in later) >= len(later)]

    def share_of_values(row: Row) -> float:
        cells = [row[c] for c in numeric if c < len(row) and row[c].lower() not in MISSING]
        return sum(map(is_value, cells)) / len(cells) if cells and 2 * len(row) > width else 0

    first = next((index for index, row in enumerate(rows) if share_of_values(row) == 1), len(rows))
    # A row with a bad cell is still data, but a header may name columns by numbers.
    while (
        first
        and len(row := rows[first - 1]) == width
        and share_of_values(row) >= 0.5
        and not clock_unit(row[0])
    ):
        first -= 1
    if first + 1 < len(rows) and _numbers_its_columns(rows[first], rows[first + 1]):
        return Header(rows[first], first + 1)
    names: Row = []
    for row in reversed(rows[:first]):
        row = _as_names(row, width, has_row_names=width - 1 in numeric)
        if 2 * sum(map(bool, row)) < len(numeric) + (len(numeric) > 1):
            break  # a title
        names = [" ".join(filter(None, pair)) for pair in zip(row, names or [""] * len(row), strict=False)]
        # Units, or DeepLabCut's x and y, need the row above them too.
        given = list(filter(None, names))
        if len(set(given)) == len(given) and names[0].strip("[]()") not in (*UNITS, "coords"):
            break
    if names and names[0].endswith("coords"):
        names[0] = ""
    return Header(names or None, first)


def _as_names(row: Row, width: int, *, has_row_names: bool) -> Row:
    """Without NumPy's comment mark, and with a place for the row names that R's header leaves out."""
    row = [row[0].removeprefix("#").strip(), *row[1:]]
    if len(row) == width - 1 > 1:
        return ["", *row] if has_row_names else [*row, ""]
    return row if len(row) >= width else []


def _numbers_its_columns(row: Row, below: Row) -> bool:
    """As pandas names columns that have no names."""
    names = row[1:] if not row[0] else row
    counts_up = len(names) > 1 and names == [str(number) for number in range(len(names))]
    return counts_up and (len(names) > 3 or any("." in cell for cell in below))
