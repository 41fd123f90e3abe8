"""Frame accuracy, the segmental edit score and segmental F1, as the MS-TCN repository defines them."""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from fastdil.intervals import overlaps, runs_of
from fastdil.workflow.data.labels import Labels

OVERLAPS = (10, 25, 50)

Scores = dict[str, float]


class Tally(NamedTuple):
    """What one video adds to the scores."""

    frames: int
    correct: int
    edit: float
    segments: int  # true and predicted together
    hits: tuple[int, ...]  # for each of OVERLAPS


def tally(predicted: Labels, truth: Labels, background: Collection[int] = ()) -> Tally:
    """Compares two sequences of class indices, cut to the shorter."""
    frames = min(len(predicted), len(truth))
    predicted, truth = predicted[:frames], truth[:frames]
    ours, theirs = runs_of(predicted), runs_of(truth)
    actions = [runs.labels[~np.isin(runs.labels, list(background))].tolist() for runs in (ours, theirs)]
    edit = 100 * Levenshtein.normalized_similarity(actions[0], actions[1])

    pairs = overlaps(ours, theirs)
    classes = theirs.labels[pairs.second]
    pairs = pairs.select((ours.labels[pairs.first] == classes) & ~np.isin(classes, list(background)))
    best = pairs.best_of_each(pairs.iou)
    # A true segment is claimed once, however many predictions pick it.
    hits = tuple(len(np.unique(best.second[100 * best.shared >= k * best.union])) for k in OVERLAPS)
    return Tally(frames, int((predicted == truth).sum()), edit, sum(map(len, actions)), hits)


def scores_of(tallies: Sequence[Tally]) -> Scores:
    """With no segment to find and none predicted, F1 is 100."""
    segments = sum(one.segments for one in tallies)
    scores = {
        f"F1@{k}": 200 * sum(one.hits[index] for one in tallies) / segments if segments else 100.0
        for index, k in enumerate(OVERLAPS)
    }
    scores["Edit"] = fmean(one.edit for one in tallies)
    scores["Acc"] = 100 * sum(one.correct for one in tallies) / sum(one.frames for one in tallies)
    return scores


def mean_scores(scores: Collection[Scores]) -> Scores:
    return {key: fmean(one[key] for one in scores) for key in next(iter(scores))}
