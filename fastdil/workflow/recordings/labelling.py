"""Gives each frame of a recording its class, and stops at whatever in the labels needs a decision."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fastdil.intervals import runs_of
from fastdil.workflow.data.labels import UNLABELLED, canonical
from fastdil.workflow.recordings.annotations import Annotation
from fastdil.workflow.recordings.options import Options
from fastdil.workflow.recordings.sources import as_text, name_key
from fastdil.workflow.recordings.tables import clock_unit
from fastdil.workflow.recordings.timing import FRAMES, Timeline, pace_of, rises_evenly, row_times
from fastdil.workflow.reporting import InputError, listed, log, quoted

BACKGROUND = "background"

_SLACK_SECONDS = 0.1  # by which an interval may overrun its recording, as annotation tools round
_SLACK_VIDEO_FRAMES = 2  # by which two programs' counts of a video's frames may differ
_PLAYLIST_SLACK_SECONDS = 1.0


def select(annotations: Mapping[str, Annotation], options: Options) -> dict[str, Annotation]:
    """Keeps the chosen subjects and tiers, and the recordings that then have a label."""
    for role, chosen in (("subject", options.subjects), ("tier", options.tiers)):
        present = {
            name: None for one in annotations.values() if role in one.rows for name in one.rows[role].unique()
        }
        if unknown := [name for name in chosen if name not in present]:
            found = f"only {listed(list(present))}" if present else f"as they name no {role}s"
            raise InputError(f"--{role}: the labels have no {role} {unknown[0]!r}, {found}")
        for recording, one in annotations.items():
            if role in one.rows and chosen:
                one.rows = one.rows[one.rows[role].isin(chosen)]
            elif (
                role in one.rows
                and len(names := [n for n in one.rows[role].unique() if n or "start" in one.rows]) > 1
            ):
                raise InputError(
                    f"{one.path}: {recording} has several {role}s: {listed(names)}; "
                    f"choose one with --{role}, or repeat that to merge them"
                )
    return {recording: one for recording, one in annotations.items() if (one.rows.label != "").any()}


def unchain(annotations: Mapping[str, Annotation], timelines: Mapping[str, Timeline]) -> None:
    """Moves BORIS's times, which run on through an observation's media files, to each file's own clock."""
    for recording, one in annotations.items():
        if not one.playlist:
            continue
        lengths = [
            timelines[name].end - timelines[name].clock.start for name in one.playlist if name in timelines
        ]
        total = one.playlist_seconds or sum(lengths)
        if len(one.playlist) == 1 and total <= lengths[0] + _PLAYLIST_SLACK_SECONDS:
            continue
        if len(lengths) < len(one.playlist) or abs(sum(lengths) - total) > _PLAYLIST_SLACK_SECONDS:
            stated = f" and last {total:g} s" if one.playlist_seconds else ""
            raise InputError(
                f"{one.path}: BORIS's times run on through an observation's media files, which include "
                f"{listed(one.playlist)}{stated}, but the recordings of those names last {sum(lengths):g} s; "
                "pass them all, or join them into one recording that is named after the observation"
            )
        one.rows = one.rows.copy()
        one.rows[["start", "end"]] -= sum(lengths[: one.playlist.index(recording)])


@dataclass
class Labeller:
    """Labels one recording after another, and collects their classes."""

    options: Options
    is_video: bool = False
    spellings: dict[str, str] = field(default_factory=dict)  # by class name
    _used: set[str] = field(default_factory=set)
    _notices: Counter[str] = field(default_factory=Counter)

    @property
    def classes(self) -> list[str]:
        return sorted(self._used - {UNLABELLED}, key=lambda name: (name != BACKGROUND, name))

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
        self._used.update(runs_of(labels).labels)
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
            return self._intervals_of_rows(recording, annotation, timeline)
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

    def _intervals_of_rows(self, recording: str, annotation: Annotation, timeline: Timeline) -> pd.DataFrame:
        """A row may label a row or picture of the source, a frame of the features, or a time of its own."""
        labels, table = annotation.rows.label, annotation.own_table()
        written = int(np.flatnonzero(labels != "")[-1]) + 1  # blank lines may follow
        own = len(timeline.edges) - 1
        slack = _SLACK_VIDEO_FRAMES * self.is_video
        clocks = {unit: c for c, name in reversed(list(enumerate(table.names))) if (unit := clock_unit(name))}
        if clocks:
            is_filled = (table.text(next(iter(clocks.values()))) != "").to_numpy(bool) | (
                labels != ""
            ).to_numpy(bool)
            labels, table.cells = labels[is_filled], table.cells[is_filled]
        if own in (written, len(labels)):
            edges = timeline.edges
        elif clocks and (timeline.has_rate or FRAMES in clocks):
            unit = "time" if "time" in clocks and timeline.has_rate else FRAMES
            times = row_times(table, clocks[unit], FRAMES if unit == FRAMES else self.options.time_unit)
            if not rises_evenly(times):
                raise InputError(
                    f"{annotation.path}: has neither a label for each frame nor the columns start and end; "
                    "from BORIS, export aggregated events"
                )
            edges = np.append(times, times[-1] + 1 / pace_of(times).rate)
            edges = timeline.times_of(edges) if unit == FRAMES else edges
        elif timeline.frames in (written, len(labels)):
            edges = timeline.clock.seconds(np.arange(timeline.frames + 1))
        elif written - slack <= own <= len(labels) + slack:
            edges = timeline.edges
        else:
            sampled = f" ({timeline.frames} at {timeline.clock.fps:g} fps)" * (own != timeline.frames)
            raise InputError(
                f"{annotation.path}: has {written} labels, but {recording} has {own} frames{sampled}; give "
                "one label for each, or intervals in the columns start, end and label"
            )
        starts, ends, names = runs_of(labels.to_numpy(object)[: len(edges) - 1])
        rows = pd.DataFrame(
            {"start": edges[starts], "end": edges[ends], "label": names}, labels.index[starts]
        )
        return rows[rows.label != ""]

    def _settled(
        self, recording: str, annotation: Annotation, rows: pd.DataFrame, timeline: Timeline
    ) -> pd.DataFrame:
        """In the order in which they are painted, the last on top."""
        options, frame = self.options, 1 / timeline.clock.fps

        def described(index: Any) -> str:
            own = annotation.rows if "start" in annotation.rows else rows
            start, end, unit = own.start[index], own.end[index], "" if annotation.in_frames else " s"
            span = f"at {start:.10g}" if start == end else f"from {start:.10g} to {end:.10g}"
            return f"{quoted(own.label[index])} {span}{unit}"

        def refuse(wrong: pd.Series, cause: str) -> None:
            if wrong.any():
                index, more = wrong.idxmax(), f" (and {wrong.sum() - 1} more)" * bool(wrong.sum() > 1)
                raise InputError(f"{annotation.where(index)}: {described(index)}{more} {cause}")

        refuse(
            rows.start.isna() | rows.end.isna(), "is not aligned in time; align it, or choose another --tier"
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
        if options.overlaps is None and (pair := _first_overlap(spans, frame)):
            raise InputError(
                f"{annotation.where(pair[1])}: {described(pair[1])} overlaps {described(pair[0])}; "
                "--overlaps later lets the later start win, and --overlaps join makes a class of both"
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


def _first_overlap(rows: pd.DataFrame, least: float) -> tuple[Any, Any] | None:
    """Of intervals in order of their starts, two of different labels that share `least` seconds or more."""
    longest: Any = None
    for row in rows.itertuples():
        if longest and row.label != longest.label and min(row.end, longest.end) - row.start > 0.999 * least:
            return longest.Index, row.Index
        longest = longest if longest and longest.end >= row.end else row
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
