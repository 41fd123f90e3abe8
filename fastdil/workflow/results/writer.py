"""Writes `predict`'s folder, where it replaces nothing but its own earlier results."""

import csv
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import numpy as np

from fastdil.intervals import runs_of
from fastdil.workflow.data.labels import NO_LABEL, PREDICTION_HEADER, Labels, write_prediction
from fastdil.workflow.data.record import Clock
from fastdil.workflow.files import checksum, read_lines, starts_with, write_array, write_json, write_text
from fastdil.workflow.recordings.sources import as_text
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.results.budgets import BUDGETS, COLUMNS, budget_rows
from fastdil.workflow.results.formats import CSV_HEADER, Format, timed_text
from fastdil.workflow.spreadsheets import csv_text, for_spreadsheet

PROBABILITIES = ".probabilities.npy"
_CHECKSUMS = ".checksums"  # a folder, with a file for each result that users may correct by hand
_SEGMENTS_HEADER = '[\n {\n  "start": 0,'  # how `write_json` begins any `describe_segments`


@dataclass
class ResultWriter:
    out: Path
    classes: Sequence[str]
    spellings: Mapping[str, str]  # the user's own, where they differ from the class names
    segments: bool
    probabilities: bool
    formats: Sequence[str]
    _budgets: dict[str, list[list[str]]] = field(default_factory=dict)  # by their first cell

    @contextmanager
    def writing(self, videos: Collection[str]) -> Iterator[None]:
        """Checks every name before any `write`. The time budgets follow at the end, even after an error."""
        for video in videos:
            self._check(video)
        self._check_replaceable(BUDGETS, self._is_as_written(BUDGETS))
        try:
            yield
        finally:
            if self._budgets:
                self._write_budgets()

    def write(
        self,
        video: str,
        labels: Labels,
        probabilities: np.ndarray,
        clock: Clock | None,
        media: Path | None = None,
    ) -> None:
        # These two would describe the earlier labels.
        if starts_with(self.out / f"{video}.json", _SEGMENTS_HEADER):
            (self.out / f"{video}.json").unlink()
        if starts_with(self.out / video, PREDICTION_HEADER):
            (self.out / f"{video}{PROBABILITIES}").unlink(missing_ok=True)
        write_prediction(self.out / video, labels, self.classes)
        if self.probabilities:
            write_array(self.out / f"{video}{PROBABILITIES}", probabilities)
        if self.segments:
            write_json(self.out / f"{video}.json", describe_segments(labels, probabilities, self.classes))
        rows = self._budgets[for_spreadsheet(as_text(video))] = []
        if clock is None:
            return
        names, recorded = [as_text(self.spellings.get(name, name)) for name in self.classes], labels.copy()
        for start, end in clock.pauses:
            recorded[start:end] = NO_LABEL
        rows += budget_rows(as_text(video), recorded, names, clock)
        for name in (f"{video}.{suffix}" for suffix in self.formats):
            segments = describe_segments(recorded, probabilities, names)
            self._write_correctable(name, timed_text(self.out / name, segments, clock, media))

    def _check(self, video: str) -> None:
        is_prediction = starts_with(self.out / video, PREDICTION_HEADER)
        self._check_replaceable(video, is_prediction)
        if self.probabilities:
            self._check_replaceable(f"{video}{PROBABILITIES}", is_prediction)
        if self.segments:
            name = f"{video}.json"
            self._check_replaceable(name, starts_with(self.out / name, _SEGMENTS_HEADER))
        if BUDGETS in (name.lower() for name in (video, *(f"{video}.{suffix}" for suffix in self.formats))):
            raise InputError(f"the results of {video} would take the place of {BUDGETS}; rename it")
        for suffix in get_args(Format):
            is_ours = self._is_as_written(f"{video}.{suffix}")
            if suffix in self.formats:
                self._check_replaceable(f"{video}.{suffix}", is_ours)
            elif is_ours:
                log.warning(
                    f"{self.out}: its .{suffix} files stay as predicted before; --format {suffix} renews them"
                )

    def _check_replaceable(self, name: str, is_ours: bool) -> None:
        if not is_ours and (self.out / name).exists():
            raise InputError(
                f"{self.out / name}: exists and is not a prediction, or was edited; "
                "move it, or choose another --out"
            )

    def _write_budgets(self) -> None:
        """The recordings of earlier calls keep their rows for as long as their predictions are there."""
        if not all(self._budgets.values()):
            log.info(f"{BUDGETS} needs seconds, so pass --fps, the number of labels in a second")
        rows = [row for own in self._budgets.values() for row in own]
        if exists := (self.out / BUDGETS).exists():
            others = {for_spreadsheet(as_text(file.name)) for file in self.out.iterdir()} - set(self._budgets)
            lines = (self.out / BUDGETS).read_text(encoding="utf-8").split("\n")[1:-1]
            rows += [row for row in csv.reader(lines) if row[0] in others]
        if rows or exists:
            self._write_correctable(BUDGETS, csv_text([COLUMNS, *sorted(rows, key=lambda row: row[0])]))

    def _write_correctable(self, name: str, text: str) -> None:
        """The old and the new checksum go first, so that a kill at any moment leaves a file that is known."""
        earlier = [checksum(self.out / name)] if self._is_as_written(name) else []
        self._check_replaceable(name, bool(earlier))
        write_text(self.out / _CHECKSUMS / name, "\n".join([checksum(text.encode()), *earlier]))
        write_text(self.out / name, text)

    def _is_as_written(self, name: str) -> bool:
        path, known = self.out / name, self.out / _CHECKSUMS / name
        return path.is_file() and known.is_file() and checksum(path) in read_lines(known)


def is_result(path: Path) -> bool:
    """Whether a file that might pass for a recording is one that `predict` wrote."""
    headers = (CSV_HEADER, csv_text([COLUMNS]))
    return path.name.endswith(PROBABILITIES) or any(starts_with(path, header) for header in headers)


def describe_segments(
    labels: Labels, probabilities: np.ndarray, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Half-open runs of frames, each with the mean probability of its label."""
    starts, ends, indices = runs_of(labels)
    confidence = probabilities[labels.clip(0), np.arange(len(labels))].astype(np.float64)
    means = np.add.reduceat(confidence, starts) / (ends - starts)
    return [
        {"start": int(start), "end": int(end), "label": classes[index], "confidence": round(float(mean), 4)}
        for start, end, index, mean in zip(starts, ends, indices, means, strict=True)
        if index != NO_LABEL
    ]
