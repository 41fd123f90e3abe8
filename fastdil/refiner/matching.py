"""What each segment should become, and the loss against that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fastdil.intervals import Overlaps, Runs, overlaps, runs_of
from fastdil.refiner.segments import Segments, accumulator, to_device

IGNORED = -100  # as a true label, marks frames with no class
SMOOTH_L1_BETA = 0.01  # offsets are fractions of a segment, so at 1 the loss would be quadratic throughout
_IOU_STEPS = 2**20  # whole-number costs keep the solver's comparisons exact


class Targets(NamedTuple):
    classes: Tensor  # (N,)
    offsets: Tensor  # (N,2) centre shift over length, and log of the length ratio
    matched: Tensor  # (N,)


def hungarian(pairs: Overlaps, predicted: int, true: int) -> tuple[np.ndarray, np.ndarray]:
    """The one-to-one matching of the highest total IoU. Pairs of IoU 0 are not even listed."""
    from scipy.sparse import csgraph, csr_matrix  # slow to load, and only training needs it

    # Each true segment has a spare column of IoU 0, so that a full matching exists.
    spare = np.arange(true)
    costs = np.concatenate([_IOU_STEPS + 1 - np.ceil(pairs.iou * _IOU_STEPS), np.full(true, _IOU_STEPS + 1)])
    cells = np.concatenate([pairs.second, spare]), np.concatenate([pairs.first, predicted + spare])
    rows, columns = csgraph.min_weight_full_bipartite_matching(csr_matrix((costs, cells)))
    return columns[columns < predicted], rows[columns < predicted]


def video_targets(predicted: Runs, truth: Runs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An unmatched segment should take the class that it overlaps most, and stay where it is.

    Its mask votes like any other, so with untrained offsets it would spill over its neighbours.
    Unlabelled frames count for nothing, and a segment that has no others has no target.
    """
    classes = np.full(len(predicted.starts), IGNORED, np.int64)
    offsets = np.zeros((len(classes), 2), np.float32)
    matched = np.zeros(len(classes), bool)
    squeezed = _without_unlabelled(predicted, truth)
    (seen,) = np.nonzero(squeezed.ends > squeezed.starts)
    if len(seen) == 0:
        return classes, offsets, matched
    actions = _actions(truth)
    pairs = overlaps(Runs(*(field[seen] for field in squeezed)), _without_unlabelled(actions, truth))
    partner = pairs.best_of_each(pairs.shared).second
    ours, theirs = hungarian(pairs, len(seen), len(actions.starts))
    partner[ours] = theirs
    classes[seen], matched[seen[ours]] = actions.labels[partner], True

    # Next to unlabelled frames, a bound is right anywhere among them.
    first, last = predicted.starts[seen[ours]], predicted.ends[seen[ours]]
    starts = first.clip(np.append(0, actions.ends)[theirs], actions.starts[theirs])
    ends = last.clip(actions.ends[theirs], np.append(actions.starts, truth.ends[-1])[theirs + 1])
    shift = (starts + ends - first - last) / (2 * (last - first))
    offsets[seen[ours]] = np.stack([shift, np.log((ends - starts) / (last - first))], 1)
    return classes, offsets, matched


def _actions(truth: Runs) -> Runs:
    """The labelled runs, joined where only unlabelled frames part two of one class."""
    starts, ends, labels = (field[truth.labels != IGNORED] for field in truth)
    groups = runs_of(labels)
    return Runs(starts[groups.starts], ends[groups.ends - 1], groups.labels)


def _without_unlabelled(runs: Runs, truth: Runs) -> Runs:
    """On a time axis that counts only labelled frames."""
    counted = np.append(0, np.cumsum((truth.ends - truth.starts) * (truth.labels != IGNORED)))
    starts, ends = np.interp([runs.starts, runs.ends], np.append(0, truth.ends), counted).astype(np.int64)
    return Runs(starts, ends, runs.labels)


def match(segments: Segments, truth: Sequence[Runs]) -> Targets:
    videos = [video_targets(*pair) for pair in zip(segments.runs, truth, strict=True)]
    device = segments.starts.device
    return Targets(*(to_device(np.concatenate(field), device) for field in zip(*videos, strict=True)))


def segment_loss(logits: Tensor, offsets: Tensor, targets: Targets) -> Tensor:
    """Cross-entropy plus the smooth L1 loss of both offsets, as a mean over the segments."""
    logits, offsets = logits.to(accumulator(logits)), offsets.to(accumulator(offsets))
    classes = F.cross_entropy(logits, targets.classes, ignore_index=IGNORED, reduction="none")
    bounds = F.smooth_l1_loss(offsets, targets.offsets.to(offsets), reduction="none", beta=SMOOTH_L1_BETA)
    labelled = targets.classes != IGNORED
    return ((classes + bounds.sum(1)) * labelled).sum() / labelled.sum().clamp(min=1)
