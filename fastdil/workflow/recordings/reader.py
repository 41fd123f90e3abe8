"""Gives recordings their features by a preparation. Each library loads when a file first needs it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastdil.workflow.data.record import DEFAULT_VIDEO_FPS, Clock, Preparation
from fastdil.workflow.recordings.sources import DESCRIPTIONS, kind_of, matches
from fastdil.workflow.reporting import InputError

if TYPE_CHECKING:
    from fastdil.workflow.recordings.extraction import Extractor
    from fastdil.workflow.recordings.timing import Timeline


class Recording(NamedTuple):
    features: np.ndarray  # (D,T) float32, as a feature file would hold them
    clock: Clock | None


class RecordingReader:
    """For videos and tables. It keeps the image model from one video to the next."""

    def __init__(self, preparation: Preparation, device: str = "auto") -> None:
        self.preparation, self.device = preparation, device

    def check(self, path: Path) -> None:
        """Refuses a recording that does not fit, without the image model's cost."""
        if kind_of(path) == self.preparation.kind == "video":
            self.video_timeline(path)
        else:
            self.read(path)

    def holds_labels(self, path: Path) -> bool:
        """Whether a table's header is that of labels, and names none of the features."""
        from fastdil.workflow.recordings import delimited, headers

        def labels_header(rows: Sequence[delimited.Row], width: int) -> delimited.Header:
            header = headers.find_labels_header(rows, width, ())
            names = header.names or []
            has_intervals = headers.first_of(names, headers.STARTS) is not None
            is_labels = has_intervals or (width <= 3 and any(map(headers.is_label_name, names)))
            if not is_labels or any(matches(name, self.preparation.columns) for name in names):
                raise InputError(f"{path}: holds no labels")  # which spares reading its rows
            return header

        try:
            return bool(delimited.read_table(path, labels_header, self.preparation.decimal, as_text=True))
        except InputError:
            return False

    def read(self, path: Path) -> Recording:
        kind = kind_of(path)
        if kind != self.preparation.kind or kind == "array":
            found = DESCRIPTIONS[kind] if kind else "no recording"
            raise InputError(
                f"{path}: is {found}, but each training recording was {DESCRIPTIONS[self.preparation.kind]}"
            )
        if kind == "video":
            timeline = self.video_timeline(path)
            frames = self.extractor.extract(path, timeline)
            features = np.fromiter(frames, np.dtype((np.float32, (self.extractor.dim,)))).T
        else:
            from fastdil.workflow.recordings.tables import TableReader

            tables = TableReader(self.preparation)
            features, timeline = tables.read(path)
            tables.report()
        return Recording(features, timeline.clock if timeline.has_rate else None)

    def video_timeline(self, path: Path) -> "Timeline":
        """A crop suits only videos of one size, which is that of the first unless the preparation has one."""
        if missing := [name for name in ("av", "transformers") if not find_spec(name)]:
            raise InputError(f"{path}: videos need {' and '.join(missing)}: pip install 'fastdil[video]'")
        from fastdil.workflow.recordings.video_files import check_crop, read_timeline

        if crop := self.preparation.crop:
            size = check_crop(path, crop, self.preparation.picture_size)
            self.preparation = replace(self.preparation, picture_size=size)
        return read_timeline(path, self.preparation.fps or DEFAULT_VIDEO_FPS)

    @cached_property
    def extractor(self) -> "Extractor":
        from fastdil.workflow.recordings.extraction import Extractor

        return Extractor(self.preparation, self.device)
