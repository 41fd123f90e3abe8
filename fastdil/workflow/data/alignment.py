"""Brings two per-frame sequences of one video to the same length."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastdil.workflow.reporting import InputError, log

MOST_SURPLUS_FRAMES = 20  # what a 21-frame I3D window can lose at the ends
ALREADY_SAMPLED = (None, "features", "labels")


class Sampling(NamedTuple):
    """The model sees every `feature_step`th feature, and each output spans `label_step` labels."""

    feature_step: int = 1
    label_step: int = 1

    @classmethod
    def at_rate(cls, rate: int, already_sampled: str | None = None) -> "Sampling":
        """`already_sampled` is "features" or "labels" if those files hold only every `rate`th frame."""
        return cls(*(1 if already_sampled == files else rate for files in ("features", "labels")))

    def comparable(self, features: int, labels: int) -> tuple[int, int]:
        """Both counts at the higher frame rate, where one in N stands for its frames give or take N-1."""
        if self.feature_step == self.label_step:
            return features, labels
        return _spanned(features, self.label_step, labels), _spanned(labels, self.feature_step, features)

    def agreement(self, features: int, labels: int) -> int:
        """2 for lengths that agree, 1 for those that nearly do, else 0."""
        ours, theirs = self.comparable(features, labels)
        return (ours == theirs) + nearly_equal(ours, theirs)

    def predicted_frames(self, features: int, labels: int | None = None) -> int:
        """How long a prediction is. It ends with the labels, if their count is known."""
        frames = -(-features * self.label_step // self.feature_step)
        if labels is None or not self.agreement(features, labels):
            return frames
        if self.feature_step < self.label_step:
            frames = _spanned(features, self.label_step, labels)
        return min(frames, labels)


def _spanned(count: int, step: int, other: int) -> int:
    """Of the lengths that `count` samples, one in `step` frames, may stand for: the nearest to `other`."""
    return min(max(other, count * step - (step - 1)), count * step + (step - 1))


def find_already_sampled(
    rate: int, lengths: Sequence[tuple[int, int]], usual: str | None = None
) -> str | None:
    """What best explains the videos' counts of features and labels, for `Sampling.at_rate`."""
    return max(
        (usual, *ALREADY_SAMPLED),
        key=lambda files: sum(Sampling.at_rate(rate, files).agreement(*pair) for pair in lengths),
    )


def official_sample_rate(*paths: Path) -> int:
    """The official code takes every second frame of 50Salads, and every frame of anything else."""
    names = (one.name for path in paths for one in (path, path.resolve()))
    return 2 if any(re.search(r"(?i)50[\W_]*salad", name) for name in names) else 1


def nearly_equal(a: int, b: int) -> bool:
    return abs(a - b) <= min(MOST_SURPLUS_FRAMES, max(min(a, b) // 2, 1))


def length_mismatch(path: Path, frames: int, labels_path: Path, labels: int, remedy: str) -> InputError:
    """`remedy` is advice for lengths that differ by a whole factor, with `{}` in its place."""
    message = f"{path} has {frames} frames, but {labels_path} has {labels}: the lengths differ too much"
    ratio = max(frames, labels) / min(frames, labels)
    if round(ratio) > 1 and abs(ratio - round(ratio)) < 0.15:
        factor = round(ratio)
        message += f". That is about {factor}x, so check the sample rate: {remedy.format(factor)}"
    return InputError(message)


def report_cuts(what: str, surplus: Sequence[tuple[str, int]]) -> None:
    """One notice for all the videos, given each one's name and difference in length."""
    cut = [(abs(frames), name) for name, frames in surplus if frames]
    if cut:
        frames, name = max(cut)
        log.warning(
            f"{what} and labels differ in length in {len(cut)} of {len(surplus)} videos, "
            f"by at most {frames} frames ({name}); each is cut to the shorter"
        )
