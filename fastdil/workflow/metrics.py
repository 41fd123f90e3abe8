"""Frame accuracy, the segmental edit score and segmental F1, as the MS-TCN repository defines them."""

from collections.abc import Collection, Sequence, Set
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from fastdil.intervals import overlaps, runs_of
from fastdil.workflow.data.alignment import nearly_equal
from fastdil.workflow.data.labels import NO_LABEL, UNLABELLED, Labels
from fastdil.workflow.reporting import InputError

OVERLAPS = (10, 25, 50)
MACRO_F1 = "Macro-F1"

Scores = dict[str, float]


class Tally(NamedTuple):
    """What one video adds to the scores."""

    duration: int  # in frames, labelled or not
    frames: int  # that have a label
    correct: int
    edit: float
    segments: int  # true and predicted together
    hits: tuple[int, ...]  # for each of OVERLAPS
    # For the scores of each class, which count the background too:
    meetings: np.ndarray  # (3,N) the true class, the predicted class and the frames of each overlap
    segment_classes: np.ndarray
    hit_classes: tuple[np.ndarray, ...]


def score(predictions: Any, targets: Any, *, background: Any = ()) -> Scores:
    """F1@10, F1@25, F1@50, Edit and Acc, in percent.

    Each argument is one video's labels, or a list or padded batch of videos, as tensors, arrays or lists.
    Labels are class indices or names. A target of -100 is no label.
    Edit and F1 leave out the classes in `background`.
    """
    ours, theirs = _videos(predictions), _videos(targets)
    if {video.dtype.kind for video in ours + theirs if _has_labels(video)} == {"U"}:
        ours, theirs, background = _as_indices(ours, theirs, background)
    ours, theirs = ([_labels(video) for video in side] for side in (ours, theirs))
    if len(ours) != len(theirs):
        raise InputError(f"got predictions for {len(ours)} videos, but targets for {len(theirs)}")
    in_one_batch = len(ours) > 1 and len({len(one) for one in ours}) == 1
    longest = max(map(len, theirs))
    for index, (predicted, truth) in enumerate(zip(ours, theirs, strict=True)):
        # Targets may be padded past their last label, and a batch of predictions to the longest video.
        fewest = np.flatnonzero(truth != NO_LABEL).max(initial=-1) + 1
        most = longest if in_one_batch else len(truth)
        if not nearly_equal(len(predicted), min(max(len(predicted), fewest), most)):
            raise InputError(f"video {index} has {len(predicted)} predictions, but {len(truth)} targets")
    return scores_of([tally(*pair, background) for pair in zip(ours, theirs, strict=True)])


def _has_labels(video: np.ndarray) -> bool:
    return video.dtype.kind == "U" or bool((video != NO_LABEL).any())


def _as_indices(
    predictions: list[np.ndarray], targets: list[np.ndarray], background: Any
) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """For labels that are names. In an array of those, NumPy has made text of -100 too."""
    predictions, targets = ([video.astype(str) for video in side] for side in (predictions, targets))
    names = np.unique(np.concatenate(predictions + targets))
    indices = np.where(np.isin(names, [str(NO_LABEL), UNLABELLED]), NO_LABEL, np.arange(len(names)))
    ours, theirs = ([indices[names.searchsorted(video)] for video in side] for side in (predictions, targets))
    return ours, theirs, np.flatnonzero(np.isin(names, _flat(background)))


def _videos(value: Any) -> list[np.ndarray]:
    if not isinstance(value, list | tuple):
        value = np.atleast_1d(_array(value))
    is_batch = len(value) > 0 and _array(value[0]).ndim > 0
    videos = [_array(video) for video in (value if is_batch else [value])]
    # A pandas column of names holds objects.
    return [np.array(video.tolist()) if video.dtype == object else video for video in videos]


def _array(value: Any) -> np.ndarray:
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        return np.array([_array(one) for one in value])
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _flat(classes: Any) -> np.ndarray:
    return _array(list(classes) if isinstance(classes, Set) else classes).ravel()


def _labels(value: Any) -> Labels:
    labels = _array(value)
    if labels.ndim != 1:
        raise InputError(
            f"a video's labels must have the shape (T,), got {labels.shape}; take the argmax of logits"
        )
    if labels.dtype.kind not in "iub" and (labels.dtype.kind != "f" or (labels % 1 != 0).any()):
        raise InputError(f"labels must be class indices, got {labels.dtype}; take the argmax of logits")
    return labels.astype(np.int64, copy=False)


def tally(predicted: Any, truth: Any, background: Any = ()) -> Tally:
    """Compares two sequences of class indices, cut to the shorter and without the unlabelled frames."""
    from rapidfuzz.distance import Levenshtein  # training with no test videos does without it

    predicted, truth = _labels(predicted), _labels(truth)
    ignored = _labels(_flat(background))
    duration = min(len(predicted), len(truth))
    labelled = np.flatnonzero(truth[:duration] != NO_LABEL)
    ours, theirs = runs_of(predicted[labelled]), runs_of(truth[labelled])
    actions = [runs.labels[~np.isin(runs.labels, ignored)].tolist() for runs in (ours, theirs)]
    edit = 100 * Levenshtein.normalized_similarity(actions[0], actions[1])

    pairs = overlaps(ours, theirs)
    meetings = np.stack([theirs.labels[pairs.second], ours.labels[pairs.first], pairs.shared])
    pairs = pairs.select(meetings[0] == meetings[1])
    best = pairs.best_of_each(pairs.iou)
    # A true segment is claimed once, however many predictions pick it.
    claimed = [np.unique(best.second[100 * best.shared >= k * best.union]) for k in OVERLAPS]
    hit_classes = tuple(theirs.labels[segments] for segments in claimed)
    hits = tuple(int((~np.isin(classes, ignored)).sum()) for classes in hit_classes)
    totals = duration, len(labelled), int(pairs.shared.sum()), edit, sum(map(len, actions)), hits
    return Tally(*totals, meetings, np.concatenate([ours.labels, theirs.labels]), hit_classes)


def scores_of(tallies: Sequence[Tally]) -> Scores:
    """With no segment to find and none predicted, F1 is 100."""
    if not (tallies := [one for one in tallies if one.frames]):
        raise InputError("no frame has a label, so there is nothing to score")
    segments = sum(one.segments for one in tallies)
    scores = {
        f"F1@{k}": 200 * sum(one.hits[index] for one in tallies) / segments if segments else 100.0
        for index, k in enumerate(OVERLAPS)
    }
    scores["Edit"] = fmean(one.edit for one in tallies)
    scores["Acc"] = 100 * sum(one.correct for one in tallies) / sum(one.frames for one in tallies)
    return scores


def with_macro_f1(tallies: Sequence[Tally]) -> Scores:
    """Adds the mean F1 of frames over the classes that occur or are predicted, however rare they are."""
    scores, count = scores_of(tallies), 1 + max(one.segment_classes.max(initial=0) for one in tallies)
    each = (row["Frame F1"] for row in class_scores(tallies, list(map(str, range(count)))).values())
    return scores | {MACRO_F1: fmean(value for value in each if value is not None)}


def confusion(tallies: Sequence[Tally], num_classes: int) -> np.ndarray:
    """(K,K) counts of frames, with a row for each true class and a column for each predicted one."""
    true, predicted, frames = np.concatenate([one.meetings for one in tallies], 1)
    counts = np.zeros((num_classes, num_classes), np.int64)
    np.add.at(counts, (true, predicted), frames)
    return counts


def class_scores(tallies: Sequence[Tally], classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
    """Each class's precision, recall and F1 of frames, and F1 of segments. None with nothing to count."""

    def per_class(arrays: list[np.ndarray]) -> np.ndarray:
        return np.bincount(np.concatenate(arrays), minlength=len(classes))

    frames, segments = confusion(tallies, len(classes)), per_class([one.segment_classes for one in tallies])
    ratios = {"Precision": (frames.diagonal(), frames.sum(0)), "Recall": (frames.diagonal(), frames.sum(1))}
    ratios["Frame F1"] = 2 * frames.diagonal(), frames.sum(0) + frames.sum(1)
    for index, k in enumerate(OVERLAPS):
        ratios[f"F1@{k}"] = 2 * per_class([one.hit_classes[index] for one in tallies]), segments
    return {
        name: {
            key: float(100 * part[c] / whole[c]) if whole[c] else None
            for key, (part, whole) in ratios.items()
        }
        for c, name in enumerate(classes)
    }


def mean_scores(scores: Collection[Scores]) -> Scores:
    return {key: fmean(one[key] for one in scores) for key in next(iter(scores))}


def deviations(scores: Collection[Scores]) -> Scores:
    """The sample standard deviation of each score, over two runs or more."""
    return {key: stdev(one[key] for one in scores) for key in next(iter(scores))}
