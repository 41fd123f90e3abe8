"""Gives recordings their features by a preparation. Each library loads when a file first needs it."""

from collections.abc import Iterator
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastdil.workflow.data.record import DEFAULT_VIDEO_FPS, Clock, Preparation
from fastdil.workflow.recordings.sources import DESCRIPTIONS, kind_of
from fastdil.workflow.reporting import InputError, with_progress

if TYPE_CHECKING:
    from fastdil.workflow.recordings.image_model import ImageModel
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

    def read(self, path: Path) -> Recording:
        kind = kind_of(path)
        if kind != self.preparation.kind or kind == "array":
            found = DESCRIPTIONS[kind] if kind else "no recording"
            raise InputError(
                f"{path}: is {found}, but each training recording was {DESCRIPTIONS[self.preparation.kind]}"
            )
        if kind == "video":
            timeline = self.video_timeline(path)
            frames = self.video_features(path, timeline)
            features = np.fromiter(frames, np.dtype((np.float32, (self.image_model.dim,)))).T
        else:
            from fastdil.workflow.recordings.tables import TableReader

            tables = TableReader(self.preparation)
            features, timeline = tables.read(path)
            tables.report()
        return Recording(features, timeline.clock if timeline.has_rate else None)

    def video_timeline(self, path: Path) -> "Timeline":
        if missing := [name for name in ("av", "transformers") if not find_spec(name)]:
            raise InputError(f"{path}: videos need {' and '.join(missing)}: pip install 'fastdil[video]'")
        from fastdil.workflow.recordings.videos import read_timeline

        return read_timeline(path, self.preparation.fps or DEFAULT_VIDEO_FPS)

    def video_features(self, path: Path, timeline: "Timeline") -> Iterator[np.ndarray]:
        """Each frame's, with a progress bar."""
        frames = self.image_model.extract(path, timeline)
        for _, features in zip(with_progress(range(timeline.frames), "frames"), frames, strict=True):
            yield features

    @cached_property
    def image_model(self) -> "ImageModel":
        from fastdil.workflow.recordings.image_model import ImageModel

        model = ImageModel(str(self.preparation.image_model), self.device)
        if (signature := self.preparation.image_model_signature) and not model.is_same(signature):
            raise InputError(
                f"{model.name}: has changed since it made the training data, so its features differ"
            )
        return model
