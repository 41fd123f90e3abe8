"""Runs of equal labels, and how two sets of them overlap. The metrics and the refiner share this."""

from typing import NamedTuple

import numpy as np


class Runs(NamedTuple):
    """Half-open intervals that cover a sequence in order."""

    starts: np.ndarray
    ends: np.ndarray
    labels: np.ndarray


class Overlaps(NamedTuple):
    """Pairs of runs, in time order, with the frames in their intersection and their union."""

    first: np.ndarray
    second: np.ndarray
    shared: np.ndarray
    union: np.ndarray

    @property
    def iou(self) -> np.ndarray:
        return self.shared / self.union

    def select(self, which: np.ndarray) -> "Overlaps":
        return Overlaps(*(field[which] for field in self))

    def best_of_each(self, score: np.ndarray) -> "Overlaps":
        """For each `first` run, its pair of highest score; the earliest on a tie."""
        order = np.argsort(-score, kind="stable")
        return self.select(order[np.unique(self.first[order], return_index=True)[1]])


def runs_of(labels: np.ndarray) -> Runs:
    bounds = np.concatenate([[0], np.flatnonzero(labels[1:] != labels[:-1]) + 1, [len(labels)]])
    bounds = bounds if len(labels) else bounds[:1]
    return Runs(bounds[:-1], bounds[1:], labels[bounds[:-1]])


def overlaps(a: Runs, b: Runs) -> Overlaps:
    """Every pair that shares a frame. There are few: each begins where one of its two runs does."""
    starts = np.union1d(a.starts, b.starts)
    i, j = (np.searchsorted(runs.starts, starts, "right") - 1 for runs in (a, b))
    union = np.maximum(a.ends[i], b.ends[j]) - np.minimum(a.starts[i], b.starts[j])
    return Overlaps(i, j, np.minimum(a.ends[i], b.ends[j]) - starts, union)
