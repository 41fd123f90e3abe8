"""A split's features and labels, checked against each other before any training."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fastdil.workflow.data.alignment import (
    ALREADY_SAMPLED,
    Sampling,
    find_already_sampled,
    length_mismatch,
    nearly_equal,
    report_cuts,
)
from fastdil.workflow.data.features import FeatureFile, map_array, orient
from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.data.labels import Labels
from fastdil.workflow.reporting import log


class Video(NamedTuple):
    name: str
    features: FeatureFile
    labels: Labels

    def fingerprint(self) -> str:
        return f"{zlib.crc32(self.labels.astype('<i4').tobytes(), self.features.fingerprint()):08x}"


class Split(NamedTuple):
    train: list[Video]  # cut to equal lengths, with one label for each frame that the model sees
    test: list[Video]  # as stored
    feature_dim: int
    already_sampled: str | None  # see Sampling.at_rate

    @property
    def transposed(self) -> bool | None:
        """Whether the files are (T,D), or None if only some are."""
        layouts = {video.features.transposed for video in self.train + self.test}
        return layouts.pop() if len(layouts) == 1 else None


def load_split(data: DataFolder, split: int, sample_rate: int, feature_dim: int | None = None) -> Split:
    train, test = data.videos("train", split), data.videos("test", split)
    if shared := sorted(set(train) & set(test)):
        bundle = data.bundle_path("test", split)
        log.warning(f"{bundle}: {len(shared)} test videos, such as {shared[0]}, are also training videos")
    names = train + test
    labels = [data.labels(name) for name in names]
    counts = [len(one) for one in labels]
    paths = [data.features_path(name) for name in names]
    shapes = [map_array(path).shape for path in paths]
    samplings = [Sampling.at_rate(sample_rate, files) for files in ALREADY_SAMPLED]
    feature_dim = feature_dim or _common_dimension(shapes, counts, samplings)
    files = orient(paths, shapes, feature_dim)

    lengths = [(file.frames, count) for file, count in zip(files, counts, strict=True)]
    already_sampled = find_already_sampled(sample_rate, lengths)
    sampling = Sampling.at_rate(sample_rate, already_sampled)
    surplus = []
    for name, path, (frames, count) in zip(names, paths, lengths, strict=True):
        ours, theirs = sampling.comparable(frames, count)
        if not nearly_equal(ours, theirs):
            remedy = "if that holds for every video, pass --sample-rate {}"
            raise length_mismatch(path, frames, data.labels_path(name), count, remedy)
        surplus.append((name, ours - theirs))
    report_cuts("features", surplus)
    if already_sampled:
        log.warning(f"the {already_sampled} of {data.path} already hold only one frame in {sample_rate}")

    videos = [Video(*fields) for fields in zip(names, files, labels, strict=True)]
    aligned = [_aligned(video, sampling) for video in videos[: len(train)]]
    return Split(aligned, videos[len(train) :], feature_dim, already_sampled)


def _common_dimension(
    shapes: Sequence[tuple[int, ...]], counts: Sequence[int], samplings: Sequence[Sampling]
) -> int:
    """The size that best leaves each file's other axis to match its labels."""
    fits: Counter[int] = Counter()
    for (rows, columns), count in zip(shapes, counts, strict=True):
        for dim, frames in {(rows, columns), (columns, rows)}:
            fits[dim] += 1 + max(sampling.agreement(frames, count) for sampling in samplings)
    standard = Counter(rows for rows, _ in shapes)
    return max(fits, key=lambda dim: (fits[dim], standard[dim]))


def _aligned(video: Video, sampling: Sampling) -> Video:
    labels = video.labels[:: sampling.label_step]
    labels = labels[: len(range(0, video.features.frames, sampling.feature_step))]
    frames = min(video.features.frames, len(labels) * sampling.feature_step)
    return Video(video.name, video.features._replace(frames=frames), labels)
