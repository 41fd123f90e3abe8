"""Features from a table of sensor readings or tracked points."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdil.workflow.data.record import Poses, Preparation
from fastdil.workflow.recordings.clocks import ClockColumns, counts_rows, find_clock_columns
from fastdil.workflow.recordings.delimited import Table, read_table, words_of
from fastdil.workflow.recordings.headers import find_table_header, is_label_name
from fastdil.workflow.recordings.pace import SAME_RATE
from fastdil.workflow.recordings.points import find_animals, find_points, is_tracked
from fastdil.workflow.recordings.pose_files import read_pose_file
from fastdil.workflow.recordings.poses import pose_features
from fastdil.workflow.recordings.sampling import RowTimes, lay_out, resampled, time_rows
from fastdil.workflow.recordings.sources import POSE_SUFFIXES, matches, name_key
from fastdil.workflow.recordings.timing import Timeline, first_cell, unit_in
from fastdil.workflow.reporting import InputError, listed, log

# Such as '12 kg', which is no remark. A date such as 31.05.2024 is not.
_NEARLY_A_NUMBER = r"(?!\d+\.\d\d?\.\d+$)[-+($]?\d[\d.,' ]*[^\d\s]{0,4}"


class Findings(NamedTuple):
    """What the reader understood of one table."""

    path: Path
    clock: str  # in words
    rate: float | None  # of its rows
    names: list[str]  # of all its columns
    left_out: list[str]
    switches: set[str]  # the feature columns that hold only 0 and 1, as `name_key` spells them
    values: int
    filled: int  # of those, by interpolating
    paused_seconds: float


@dataclass
class TableReader:
    """Reads tables alike. If the preparation names no columns yet, the first table completes it."""

    preparation: Preparation
    strict: bool = False  # refuse further columns, and a rate that is another unless --fps asked for one
    keep_columns: Sequence[str] = ()  # features, although they look like labels or like a counter
    poses: Poses | None = None  # as asked for; None leaves it to the first table
    findings: list[Findings] = field(default_factory=list)
    _rate_is_given: bool = False

    def read(self, path: Path) -> tuple[np.ndarray, Timeline]:
        """(D,T) float32."""
        table = self._open(path)
        wanted, ignored = set(map(name_key, self.preparation.columns)), self.preparation.ignored_columns
        known = [c for c, name in enumerate(table.names) if name_key(name) in wanted]
        others = [c for c, name in enumerate(table.names) if c not in known and not matches(name, ignored)]
        clock = find_clock_columns(
            table, others if table.has_header else sorted(known + others), self.preparation
        )
        is_blank = table.cells.isna().all(axis=1).to_numpy()
        # Where nothing else tells the time, an empty row must keep its place.
        is_dropped = is_blank if clock.every else np.logical_and.accumulate(is_blank[::-1])[::-1]
        table.cells = table.cells[~is_dropped]
        candidates = sorted({*known, *others} - clock.every)
        if not self.preparation.columns:
            self._recognise_points(table, candidates)
        values = self._read_features(table, candidates)
        if not self.preparation.columns:
            self._rate_is_given = self.preparation.fps is not None
            self.preparation = replace(self.preparation, columns=list(values), timed=clock.time is not None)
        columns = self._in_order(table, values)
        rows, fps = self._find_rates(table, clock)
        is_known = ~np.isnan(columns)
        if self.preparation.animals:  # that nothing was detected is itself a finding
            timeline = lay_out(table, rows, fps, np.ones(len(rows.times), bool))
            features = pose_features(path, columns, timeline, rows.rate, self.preparation)
        else:
            timeline = lay_out(table, rows, fps, is_known.any(0))
            features = resampled(columns, timeline)
        used = {*values, *(table.names[c] for c in (clock.time, clock.frame) if c is not None)}
        is_switch = ((columns == 0) | (columns == 1) | ~is_known).all(1)
        self.findings.append(
            Findings(
                path,
                _described(table, clock, self.preparation),
                rows.rate if rows.has_rate else None,
                table.names,
                [name for name in table.names if name and name not in used],
                {
                    name_key(name)
                    for name, flag in zip(self.preparation.columns, is_switch, strict=True)
                    if flag
                },
                columns.size + rows.skipped * len(columns),
                int((~is_known).sum()) + rows.skipped * len(columns),
                sum(end - start for start, end in timeline.clock.pauses) / fps,
            )
        )
        return with_differences(features) if self.preparation.differences else features, timeline

    def report(self) -> None:
        """What a user of a trained run should know about the tables."""
        for one in self.findings:
            if one.filled:
                log.warning(
                    f"{one.path}: filled {one.filled / one.values:.1%} of its values by interpolating"
                )
            if one.paused_seconds:
                log.warning(
                    f"{one.path}: has no values for {one.paused_seconds:g} s, so no label there holds"
                )

    @property
    def _model(self) -> object:
        """What a table must be like."""
        return self.findings[0].path if self.findings and self.strict else "the training data"

    def _open(self, path: Path) -> Table:
        if path.suffix.lower() in POSE_SUFFIXES:
            return read_pose_file(path)
        table = read_table(path, find_table_header, self.preparation.decimal, as_text=False)
        if table.lines_above and not table.has_header:
            log.warning("no line above the numbers has a name for each column, so columns go by number")
        return table

    def _recognise_points(self, table: Table, columns: list[int]) -> None:
        animals, is_asked = find_animals(table, columns), self.poses not in (None, "raw")
        if is_asked and sum(map(len, animals)) < 2:
            raise InputError(
                f"{table.path}: --poses needs two or more points, with columns such as nose_x and nose_y"
            )
        if not is_asked and not (self.preparation.revision > 1 and is_tracked(table)):
            animals = []
        poses = self.poses or ("relative" if sum(map(len, animals)) > 1 else "raw")
        identities = self.preparation.identities and len(animals) > 1 and poses != "raw"
        self.preparation = replace(self.preparation, animals=animals, poses=poses, identities=identities)

    def _read_features(self, table: Table, columns: list[int]) -> dict[str, np.ndarray]:
        wanted, taken = set(map(name_key, self.preparation.columns)), set[str]()
        left_out = {name_key(name) for one in self.findings[:1] for name in one.left_out}
        points = find_points(table.names).values() if self.preparation.animals else []
        tracked = {c for point in points for c in point.columns}
        features: dict[str, np.ndarray] = {}
        for column in columns:
            name, is_wanted = table.names[column], name_key(table.names[column]) in wanted
            if (
                wanted
                and not is_wanted
                and table.has_header
                and (not self.strict or name_key(name) in left_out)
            ):
                continue
            values, is_text = table.parse_numbers(column)
            with np.errstate(over="ignore"):
                values[~np.isfinite(values.astype(np.float32))] = np.nan
            count = np.count_nonzero(~np.isnan(values))
            if not count and not is_text.any() and not (name and table.has_header) and not is_wanted:
                continue  # after the last separator
            is_words = (
                is_text.sum() > count and table.text(column).str.fullmatch(_NEARLY_A_NUMBER).mean() < 0.5
            )
            is_axis = words_of(name)[-1:] in (["x"], ["y"], ["z"])
            is_counter = len(columns) > 1 and not is_axis and counts_rows(values)
            is_no_feature = is_words or is_counter or is_label_name(name)
            if is_no_feature and not is_wanted and not matches(name, self.keep_columns):
                continue
            if is_text.any():
                raise table.refusal(column, is_text, "is not a number; mend it, or pass --ignore-column")
            if not count and column not in tracked:
                remedy = "; leave it out of every table with --ignore-column" * self.strict
                raise InputError(f"{table.path}: column {name!r} holds no value at all{remedy}")
            if not name or name_key(name) in taken:
                cause = f"repeats the name {name!r}" if name else "has values but no name"
                raise InputError(f"{table.path}: column {column + 1} {cause}; give each its own name")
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
            cause = f"lacks {listed(missing)}, which {self._model} has" if missing else ""
            cause = cause or f"has {listed(sorted(surplus))}, which {self._model} lacks"
            hint = "" if table.has_header else " (it has no header, so its columns go by number)"
            remedy = "; leave a column out of every table with --ignore-column" * self.strict
            raise InputError(f"{table.path}: its columns differ: it {cause}{hint}{remedy}")
        return np.stack([values[ours[name_key(name)]] for name in theirs])

    def _find_rates(self, table: Table, clock: ClockColumns) -> tuple[RowTimes, float]:
        """When the rows were recorded, and the rate of the frames."""
        preparation, is_timed = self.preparation, clock.time is not None
        if preparation.timed and not is_timed:
            raise InputError(f"{table.path}: has no time column, unlike {self._model}")
        if preparation.timed and preparation.row_fps:
            raise InputError(f"{table.path}: has a time column, so --row-fps does not apply")
        rows = time_rows(table, clock, preparation, is_trained=not self.strict)
        if preparation.fps is None and (preparation.timed or preparation.row_fps):
            self.preparation = preparation = replace(preparation, fps=rows.rate)
        fps = preparation.fps or rows.rate
        if is_timed and abs(rows.rate / fps - 1) > SAME_RATE and not self._rate_is_given:
            difference = f"{table.path}: has {rows.rate:g} rows a second"
            if self.strict:
                raise InputError(f"{difference}, but {self._model} has {fps:g}; resample all with --fps")
            log.warning(f"{difference}, and is resampled to the {fps:g} of the training data")
        return rows, fps


def _described(table: Table, clock: ClockColumns, preparation: Preparation) -> str:
    column = clock.frame if clock.time is None else clock.time
    if column is None:
        return "none"
    name = (
        f"column {table.names[column]!r}"
        if table.has_header and table.names[column]
        else f"column {column + 1}"
    )
    if clock.time is None:
        return f"frame numbers in {name}"
    unit = unit_in(table.names[column]) or preparation.time_unit or "s"
    return name if ":" in first_cell(table, column) else f"{name} in {unit}"


def with_differences(features: np.ndarray) -> np.ndarray:
    """Appends each feature's change since the frame before, which is 0 for the first."""
    return np.concatenate([features, np.diff(features, prepend=features[:, :1])])
