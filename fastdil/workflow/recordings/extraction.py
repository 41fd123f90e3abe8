"""A video's features: what an image model sees in its pictures, and how they move."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastdil.workflow.data.record import Preparation
from fastdil.workflow.recordings import motion
from fastdil.workflow.recordings.image_model import ImageModel
from fastdil.workflow.recordings.timing import Timeline
from fastdil.workflow.recordings.video_files import read_pictures
from fastdil.workflow.reporting import InputError, with_progress

_SAMPLED_PIXELS = np.s_[::4, ::4]  # enough to tell how much a picture has changed


class _Stretch(NamedTuple):
    """The frames after one picture that the image model sees, up to and including the next."""

    picture: np.ndarray | None  # the last frame's; None if the model has just seen it
    progress: np.ndarray  # (n,) how much of the stretch's change has happened by each frame, up to 1
    motions: np.ndarray  # (n,motion.DIM) or (n,0)


class Extractor:
    """The image model costs far more than all else, so it sees only some frames.

    A frame between two of those gets a blend of their features, by how much of the change between them has
    happened by then. A cut thus stays at its own frame.
    """

    def __init__(self, preparation: Preparation, device: str = "auto") -> None:
        self.preparation, self.model = preparation, ImageModel(str(preparation.image_model), device)
        if (signature := preparation.image_model_signature) and not self.model.is_same(signature):
            raise InputError(
                f"{self.model.name}: has changed since it made the training data, so its features differ"
            )
        self.dim, self.signature = self.model.dim + motion.DIM * preparation.motion, self.model.signature

    def extract(self, path: Path, timeline: Timeline) -> Iterator[np.ndarray]:
        """Each frame's (D,) features, with a report of progress."""
        progress = with_progress(range(timeline.frames), f"frames of {path.name}", logged=True)
        for _, features in zip(progress, self._features(path, timeline), strict=True):
            yield features

    def _features(self, path: Path, timeline: Timeline) -> Iterator[np.ndarray]:
        """Another thread decodes the next batch meanwhile."""
        before = np.zeros(self.model.dim, np.float32)
        with closing(self._stretches(path, timeline)) as stretches, ThreadPoolExecutor(1) as decoder:
            coming = decoder.submit(list, islice(stretches, self.model.batch_size))
            while batch := coming.result():
                coming = decoder.submit(list, islice(stretches, self.model.batch_size))
                pictures = [one.picture for one in batch if one.picture is not None]
                seen = iter(self.model.embed(torch.from_numpy(np.stack(pictures))) if pictures else ())
                for picture, progress, motions in batch:
                    after, share = before if picture is None else next(seen), progress[:, None]
                    yield from np.hstack([(1 - share) * before + share * after, motions], dtype=np.float32)
                    before = after

    def _stretches(self, path: Path, timeline: Timeline) -> Generator[_Stretch]:
        fps, describe = timeline.clock.fps, motion.Motion()
        step = max(round(min(fps / (self.preparation.image_fps or fps), timeline.frames)), 1)
        seen, before, changes = None, np.zeros(1, np.float32), []
        motions: list[np.ndarray] = []
        with closing(read_pictures(path, timeline, self.model.size, self.preparation.crop)) as pictures:
            for frame, picture in enumerate(one for one, repeats in pictures for _ in range(repeats)):
                sample = picture[_SAMPLED_PIXELS].astype(np.float32)
                changes.append(float(np.square(sample - before).mean()) + 1e-9)
                motions.append(describe(picture) if self.preparation.motion else np.empty(0))
                before = sample
                if frame % step == 0 or frame == timeline.frames - 1:
                    progress = np.cumsum(changes)
                    yield _Stretch(
                        None if picture is seen else picture, progress / progress[-1], np.array(motions)
                    )
                    seen, changes, motions = picture, [], []
