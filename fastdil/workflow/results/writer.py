"""The files that `predict` writes for one recording."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np

from fastdil.intervals import runs_of
from fastdil.workflow.data.labels import PREDICTION_HEADER, Labels, write_prediction
from fastdil.workflow.data.record import Clock
from fastdil.workflow.files import checksum, starts_with, write_array, write_json, write_text
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.results.formats import Format, write_timed

PROBABILITIES = ".probabilities.npy"
_CHECKSUMS = ".checksums"  # a folder, with one for each file of --format, which users correct by hand
_SEGMENTS_HEADER = '[\n {\n  "start": 0,'  # how `write_json` begins any `describe_segments`


class ResultWriter(NamedTuple):
    out: Path
    classes: Sequence[str]
    spellings: Mapping[str, str]  # the user's own, where they differ from the class names
    segments: bool
    probabilities: bool
    formats: Sequence[str]

    def check(self, video: str) -> None:
        """Only earlier results may be replaced."""
        ours = {video: starts_with(self.out / video, PREDICTION_HEADER)}
        if self.segments:
            ours[f"{video}.json"] = starts_with(self.out / f"{video}.json", _SEGMENTS_HEADER)
        if self.probabilities:
            ours[f"{video}{PROBABILITIES}"] = ours[video]
        for name in (f"{video}.{suffix}" for suffix in self.formats):
            ours[name] = self._is_as_written(name)
        for name, replaceable in ours.items():
            if not replaceable and (self.out / name).exists():
                raise InputError(
                    f"{self.out / name}: exists and is not a prediction, or was edited; "
                    "move it, or choose another --out"
                )
        for suffix in sorted(set(get_args(Format)) - set(self.formats)):
            if self._is_as_written(f"{video}.{suffix}"):
                log.warning(
                    f"{self.out}: its .{suffix} files stay as predicted before; --format {suffix} renews them"
                )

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
        segments = (
            describe_segments(labels, probabilities, self.classes) if self.segments or self.formats else []
        )
        if self.segments:
            write_json(self.out / f"{video}.json", segments)
        for suffix in self.formats:
            assert clock is not None
            path = self.out / f"{video}.{suffix}"
            write_timed(path, segments, clock, self.spellings, media)
            write_text(self.out / _CHECKSUMS / path.name, checksum(path))

    def _is_as_written(self, name: str) -> bool:
        path = self.out / name
        return path.is_file() and starts_with(self.out / _CHECKSUMS / name, checksum(path))


def describe_segments(
    labels: Labels, probabilities: np.ndarray, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Half-open runs of frames, each with the mean probability of its label."""
    starts, ends, indices = runs_of(labels)
    confidence = probabilities[labels, np.arange(len(labels))].astype(np.float64)
    means = np.add.reduceat(confidence, starts) / (ends - starts)
    return [
        {"start": int(start), "end": int(end), "label": classes[index], "confidence": round(float(mean), 4)}
        for start, end, index, mean in zip(starts, ends, indices, means, strict=True)
    ]
