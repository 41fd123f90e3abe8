"""What each segment should become, and the loss against that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fastdil.intervals import Overlaps, Runs, overlaps
from fastdil.refiner.segments import Segments, accumulator, to_device

IGNORED = -100  # as a true label, marks frames with no class
SMOOTH_L1_BETA = 0.01  # offsets are fractions of a segment, so at 1 the loss would be quadratic throughout
_IOU_STEPS = 2**20  # whole-number costs keep the solver's comparisons exact


class Targets(NamedTuple):
    classes: Tensor  # (N,)
    offsets: Tensor  # (N,2) centre shift over length, and log of the length ratio


def hungarian(pairs: Overlaps, predicted: int, true: int) -> tuple[np.ndarray, np.ndarray]:
    """The one-to-one matching of the highest total IoU. Pairs of IoU 0 are not even listed."""
    from scipy.sparse import csgraph, csr_matrix  # slow to load, and only training needs it

    # Each true segment has a spare column of IoU 0, so that a full matching exists.
    spare = np.arange(true)
    costs = np.concatenate([_IOU_STEPS + 1 - np.ceil(pairs.iou * _IOU_STEPS), np.full(true, _IOU_STEPS + 1)])
    cells = np.concatenate([pairs.second, spare]), np.concatenate([pairs.first, predicted + spare])
    rows, columns = csgraph.min_weight_full_bipartite_matching(csr_matrix((costs, cells)))
    return columns[columns < predicted], rows[columns < predicted]


def video_targets(predicted: Runs, truth: Runs) -> tuple[np.ndarray, np.ndarray]:
    """An unmatched segment should take the class that it overlaps most, and stay where it is.

    Its mask votes like any other, so with untrained offsets it would spill over its neighbours.
    """
    pairs = overlaps(predicted, truth)
    partner = pairs.best_of_each(pairs.shared).second
    ours, theirs = hungarian(pairs, len(predicted.starts), len(truth.starts))
    partner[ours] = theirs
    starts, ends, classes = (field[partner] for field in truth)
    sizes = predicted.ends - predicted.starts
    shift = (starts + ends - predicted.starts - predicted.ends) / (2 * sizes)
    offsets = np.stack([shift, np.log((ends - starts) / sizes)], 1)
    offsets[~np.isin(np.arange(len(sizes)), ours)] = 0
    return classes.astype(np.int64), offsets.astype(np.float32)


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
