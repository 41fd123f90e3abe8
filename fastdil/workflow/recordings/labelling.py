"""Gives each frame of a recording its class, and stops at whatever in the labels needs a decision."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from shlex import quote
from typing import Any

import numpy as np
import pandas as pd

from fastdil.intervals import runs_of
from fastdil.workflow.data.labels import UNLABELLED, canonical
from fastdil.workflow.recordings.annotation import Annotation
from fastdil.workflow.recordings.options import Options
from fastdil.workflow.recordings.row_labels import intervals_of_rows, seconds_between
from fastdil.workflow.recordings.sources import as_text, name_key
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.reporting import InputError, listed, log, quoted

BACKGROUND = "background"

_SLACK_SECONDS = 0.1  # by which an interval may overrun its recording, as annotation tools round


@dataclass
class Labeller:
    """Labels one recording after another, and collects their classes."""

    options: Options
    is_video: bool = False
    spellings: dict[str, str] = field(default_factory=dict)  # by class name
    frames: Counter[str] = field(default_factory=Counter)  # by class name
    reach: float = 0.0  # the largest share of a recording that lies before the end of its last label
    _notices: Counter[str] = field(default_factory=Counter)

    @property
    def classes(self) -> list[str]:
        return sorted(self.frames.keys() - {UNLABELLED}, key=lambda name: (name != BACKGROUND, name))

    def label(self, recording: str, annotation: Annotation | None, timeline: Timeline) -> np.ndarray:
        """(T,) class names."""
        blank = BACKGROUND if self.options.unlabelled == "background" else UNLABELLED
        labels = np.full(timeline.frames, blank, object)
        if annotation is not None:
            intervals = self._settled(
                recording, annotation, self._intervals(recording, annotation, timeline), timeline
            )
            first, last = (_frames(intervals[edge], timeline) for edge in ("start", "end"))
            self._notices["{} intervals are shorter than a frame and vanish; a higher --fps keeps them"] += (
                int((first == last).sum())
            )
            pieces = list(zip(first.tolist(), last.tolist(), intervals.label, strict=True))
            for start, end, name in _joined(pieces) if self.options.overlaps == "join" else pieces:
                labels[start:end] = self._class_name(name)
            self.reach = max(self.reach, last.max(initial=0) / timeline.frames)
        for start, end in timeline.clock.pauses:
            labels[start:end] = UNLABELLED
        for start, end, name in zip(*runs_of(labels), strict=True):
            self.frames[name] += int(end - start)
        return labels

    def fits(self, annotation: Annotation, timeline: Timeline) -> bool:
        """Whether the labels stay within a recording of this length."""
        try:
            return not _is_outside(self._intervals("", annotation, timeline), timeline).any()
        except InputError:
            return False

    def report(self) -> None:
        for notice, count in (+self._notices).items():
            log.warning(notice.format(count))
        alike = Counter(map(name_key, self.classes))
        if twins := [name for name in self.classes if alike[name_key(name)] > 1]:
            log.warning(f"these classes differ only in case, and stay apart: {listed(twins)}")

    def _class_name(self, label: str) -> str:
        """The standard files part names by spaces, so underscores stand in for those."""
        spelling = as_text(" ".join(canonical(label).split()))
        name = spelling.replace(" ", "_")
        if (other := self.spellings.setdefault(name, spelling)) != spelling:
            log.warning(f"{listed(sorted([other, spelling]))} count as one class, {name}")
        return name

    def _intervals(self, recording: str, annotation: Annotation, timeline: Timeline) -> pd.DataFrame:
        """In seconds on the recording's clock."""
        rows = annotation.rows
        if "start" not in rows:
            return intervals_of_rows(
                recording, annotation, timeline, self.options.time_unit, is_video=self.is_video
            )
        if annotation.origin:
            if not timeline.origin:
                raise InputError(
                    f"{annotation.path}: has dates, but the clock of {recording} has none; "
                    "give the start and the end in seconds on that clock"
                )
            shift = seconds_between(annotation, annotation.origin, timeline.origin)
            return rows.assign(start=rows.start + shift, end=rows.end + shift)
        if annotation.in_frames:
            return rows.assign(
                **{edge: timeline.times_of(rows[edge].to_numpy()) for edge in ("start", "end")}
            )
        if not timeline.has_rate:
            raise InputError(
                f"{annotation.path}: has times in seconds, but nothing tells the rate of {recording}'s rows; "
                "give it with --fps, or pass --label-unit frames if the labels count rows"
            )
        return rows

    def _settled(
        self, recording: str, annotation: Annotation, rows: pd.DataFrame, timeline: Timeline
    ) -> pd.DataFrame:
        """In the order in which they are painted, the last on top."""
        options, frame = self.options, 1 / timeline.clock.fps
        own = (annotation.rows if annotation.in_frames else rows).reset_index(drop=True)
        rows = rows.reset_index(names="row")  # several intervals may begin in one row of the file

        def described(index: Any) -> str:
            start, end, unit = own.start[index], own.end[index], "" if annotation.in_frames else " s"
            span = f"at {start:.10g}" if start == end else f"from {start:.10g} to {end:.10g}"
            return f"{quoted(own.label[index])} {span}{unit}"

        def refuse(wrong: pd.Series, cause: str) -> None:
            if wrong.any():
                index, more = wrong.idxmax(), f" (and {wrong.sum() - 1} more)" * bool(wrong.sum() > 1)
                raise InputError(f"{annotation.where(rows.row[index])}: {described(index)}{more} {cause}")

        if (is_untimed := rows.start.isna() | rows.end.isna()).any():
            row = rows.loc[is_untimed.idxmax()]
            raise InputError(
                f"{annotation.where(row.row)}: {quoted(row.label)} has no times of its own; "
                "align the tier in ELAN, or choose another --tier"
            )
        refuse(rows.end < rows.start, "ends before it starts")
        is_point = rows.start == rows.end
        if options.points is None:
            refuse(
                is_point,
                "is a point event; --points drop leaves those out, and --points keep gives each a frame",
            )
        elif options.points == "drop":
            rows, is_point = rows[~is_point], is_point[~is_point]
        extent = f"{recording}, which runs from {timeline.clock.start:.10g} to {timeline.end:.10g} s"
        if annotation.in_frames:
            first = 0 if timeline.numbers is None else timeline.numbers[0]
            extent = f"{recording}, which has {len(timeline.edges) - 1} frames from number {first:g}"
        hint = "; if the labels count from the first row, pass --time-from-start" * (
            timeline.clock.start != 0
        )
        is_outside = _is_outside(rows, timeline)
        if not options.cut_outside:
            cause = f"goes past the start or end of {extent}; check --label-unit, or pass --cut-outside"
            refuse(is_outside, cause + hint)
        is_lost = is_outside & ((rows.end <= timeline.clock.start) | (rows.start >= timeline.end))
        refuse(
            is_lost & is_lost.all(), f"lies outside {extent}, like all its labels; check --label-unit{hint}"
        )
        self._notices["cut {} intervals to their recordings"] += int(is_outside.sum())

        spans = rows[~is_point & ~is_lost].sort_values(["start", "end"], ascending=[True, False])
        if options.overlaps is None and (pair := _first_overlap(spans, frame, alike=True)):
            choice = _choice_of_rows(annotation, spans, frame)
            if pair := _first_overlap(spans, frame) or (pair if choice else None):
                remedy = choice or (
                    "--overlaps later lets the later start win, --overlaps join makes a class of both, "
                    "and --where COLUMN=VALUE picks the rows of one rater"
                )
                first, second = map(described, pair)
                raise InputError(
                    f"{annotation.where(rows.row[pair[1]])}: {second} overlaps {first}; {remedy}"
                )
        points = rows[is_point & ~is_lost]
        at = np.clip(_frames(points.start + frame / 2 + 1e-5 * frame, timeline) - 1, 0, timeline.frames - 1)
        return pd.concat(
            [spans, points.assign(start=timeline.clock.seconds(at), end=timeline.clock.seconds(at + 1))]
        )


def _frames(seconds: pd.Series, timeline: Timeline) -> np.ndarray:
    frames = timeline.clock.nearest_frames(seconds.to_numpy(np.float64))
    # A last frame that the recording only partly fills belongs to the interval that reaches its end.
    return np.where(seconds >= timeline.end, timeline.frames, frames.clip(0, timeline.frames)).astype(int)


def _is_outside(rows: pd.DataFrame, timeline: Timeline) -> pd.Series:
    slack = 1.001 * max(1 / timeline.clock.fps, _SLACK_SECONDS)
    # Sensors often write their first row a moment after their clock's zero.
    first = 0 if 0 < timeline.clock.start < 1 else timeline.clock.start
    return (rows.start < first - slack) | (rows.end > timeline.end + slack)


def _first_overlap(rows: pd.DataFrame, least: float, *, alike: bool = False) -> tuple[Any, Any] | None:
    """Two intervals, of those sorted by start, that share `least` seconds and differ unless `alike`."""
    longest: Any = None
    for row in rows.itertuples():
        differs = longest and (alike or row.label != longest.label)
        if differs and min(row.end, longest.end) - row.start > 0.999 * least:
            return longest.Index, row.Index
        longest = longest if longest and longest.end >= row.end else row
    return None


def _choice_of_rows(annotation: Annotation, spans: pd.DataFrame, least: float) -> str | None:
    """Advice, if a column parts overlapping intervals into sets that do not overlap, as raters' names do."""
    table = annotation.table
    if table is None or "start" not in annotation.rows:
        return None
    for column in sorted(annotation.spare_columns, key=lambda c: table.text(c).nunique()):
        text, name = table.text(column), table.names[column]
        parts = dict(iter(spans.groupby(text[spans.row].to_numpy(object))))
        is_name = "" not in parts and 2 * text.nunique() <= len(text)  # rather than a score or a remark
        if is_name and not any(_first_overlap(part, least, alike=True) for part in parts.values()):
            return (
                f"column {quoted(name)} tells them apart, with {listed(list(parts))}: choose one with "
                f"--where {quote(f'{name}={min(parts)}')}, or pass --overlaps join if they all hold at once"
            )
    return None


def _joined(pieces: Sequence[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """Stretches that do not overlap, each named after all the labels that cover it."""
    events = sorted(event for start, end, name in pieces for event in ((start, 1, name), (end, -1, name)))
    active: Counter[str] = Counter()
    stretches = []
    for (frame, change, name), (following, _, _) in pairwise(events):
        active[name] += change
        if following > frame and (names := sorted(+active)):
            stretches.append((frame, following, "+".join(names)))
    return stretches
