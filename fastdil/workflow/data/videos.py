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
from fastdil.workflow.data.folder import NO_SPLIT, DataFolder
from fastdil.workflow.data.labels import NO_LABEL, Labels, canonical
from fastdil.workflow.reporting import InputError, log, with_progress


class Video(NamedTuple):
    name: str
    features: FeatureFile
    labels: Labels

    def fingerprint(self) -> str:
        return f"{zlib.crc32(self.labels.astype('<i4').tobytes(), self.features.fingerprint()):08x}"


class Split(NamedTuple):
    train: list[Video]  # cut to equal lengths, with one label for each frame that the model sees
    validation: list[Video]  # as stored
    test: list[Video]  # as stored
    feature_dim: int
    already_sampled: str | None  # see Sampling.at_rate

    @property
    def transposed(self) -> bool | None:
        """Whether the files are (T,D), or None if only some are."""
        layouts = {video.features.transposed for video in self.train + self.validation + self.test}
        return layouts.pop() if len(layouts) == 1 else None


def training_videos(data: DataFolder, split: int, validation: Sequence[str]) -> list[str]:
    held_out = set(map(canonical, validation))
    if not (videos := [name for name in data.videos("train", split) if canonical(name) not in held_out]):
        raise InputError("--validation leaves no video to train on")
    return videos


def _test_videos(data: DataFolder, split: int, **seen: Sequence[str]) -> list[str]:
    bundle = data.bundle_path("test", split)
    if not bundle.exists():
        missing = "" if split == NO_SPLIT else f"{bundle}: no such file, so "
        log.warning(f"{missing}there are no test videos, and the run gets no test scores")
        return []
    test = data.videos("test", split)
    for role, names in seen.items():
        if shared := sorted(set(map(canonical, names)) & set(map(canonical, test))):
            raise InputError(
                f"{bundle}: {len(shared)} test videos, such as {shared[0]}, are also {role} videos; "
                "list each in one bundle only, or train on every video with --split none"
            )
    return test


def load_split(
    data: DataFolder,
    split: int,
    sample_rate: int,
    feature_dim: int | None = None,
    validation: Sequence[str] = (),
) -> Split:
    train = training_videos(data, split, validation)
    names = [*train, *validation, *_test_videos(data, split, training=train, validation=validation)]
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
    scored = videos[len(train) :]
    parts = {
        "training": [aligned(video, sampling) for video in videos[: len(train)]],
        "validation": scored[: len(validation)],
        "test": scored[len(validation) :],
    }
    for role, part in parts.items():
        if part and all((video.labels == NO_LABEL).all() for video in part):
            raise InputError(f"{data.path}: no frame of the {role} videos has a label")
    # The first epoch finds such a fault in a training video, but only the last would reach these.
    for video in with_progress(scored, "checking"):
        video.features.check_finite(sampling.feature_step)
    return Split(parts["training"], parts["validation"], parts["test"], feature_dim, already_sampled)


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


def aligned(video: Video, sampling: Sampling) -> Video:
    labels = video.labels[:: sampling.label_step]
    labels = labels[: len(range(0, video.features.frames, sampling.feature_step))]
    frames = min(video.features.frames, len(labels) * sampling.feature_step)
    return Video(video.name, video.features._replace(frames=frames), labels)
