import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy.optimize import linear_sum_assignment

from fastdil.intervals import overlaps, runs_of
from fastdil.refiner.matching import SMOOTH_L1_BETA, hungarian, match, video_targets
from fastdil.refiner.model import Proposals
from fastdil.refiner.voting import refined_bounds
from tests.refiner.support import CLASSES, labels_of, packed, segment_sizes, small_refiner


@settings(derandomize=True, deadline=None, max_examples=150)
@given(segment_sizes, segment_sizes)
def test_the_matching_has_the_highest_total_iou_and_its_offsets_lead_to_the_truth(ours, theirs):
    longer, shorter = sorted([ours, theirs], key=sum, reverse=True)
    shorter[-1] += sum(longer) - sum(shorter)
    predicted, truth = runs_of(labels_of(ours)), runs_of(labels_of(theirs))
    shared = np.minimum.outer(predicted.ends, truth.ends) - np.maximum.outer(predicted.starts, truth.starts)
    iou = shared.clip(0) / (np.add.outer(ours, theirs) - shared.clip(0))
    rows, columns = hungarian(overlaps(predicted, truth), len(ours), len(theirs))
    assert len(set(rows)) == len(set(columns)) == len(rows)
    assert iou[rows, columns].min() > 0
    assert iou[rows, columns].sum() == pytest.approx(iou[linear_sum_assignment(-iou)].sum(), abs=1e-5)

    targets = match(packed(ours), [truth])
    starts, ends = refined_bounds(packed(ours), targets.offsets)
    assert set(targets.matched.nonzero()[:, 0].tolist()) == set(rows)
    assert not targets.offsets[~targets.matched].any()
    for found, expected in zip((starts, ends, targets.classes), truth, strict=True):
        assert found[rows].tolist() == expected[columns].tolist()


def test_an_unmatched_segment_should_take_the_class_that_it_overlaps_most_and_stay():
    predicted, truth = runs_of(np.repeat([1, 3, 2], [9, 4, 7])), runs_of(np.repeat([1, 2], [10, 10]))
    classes, offsets, _ = video_targets(predicted, truth)
    assert classes.tolist() == [1, 2, 2]
    assert offsets[1].tolist() == [0, 0]
    np.testing.assert_allclose(offsets[2], [-1.5 / 7, math.log(10 / 7)], rtol=1e-6)


def test_the_loss_is_cross_entropy_plus_smooth_l1_and_skips_unlabelled_frames():
    proposals = Proposals(packed([4, 2, 6, 3]), torch.zeros(4, CLASSES), torch.zeros(4, 2))
    target = torch.tensor([[0] * 6 + [2] * 6 + [-100] * 3])
    first = 1 / 4 + math.log(6 / 4) - SMOOTH_L1_BETA  # the second is unmatched, and the third exact
    assert small_refiner().loss(proposals, target).item() == pytest.approx(math.log(CLASSES) + first / 3)
    assert small_refiner().loss(proposals, torch.full_like(target, -100)).item() == 0
    with pytest.raises(ValueError, match="classes from 0 to 3"):
        small_refiner().loss(proposals, target + 2)
    with pytest.raises(ValueError, match=r"target must have shape \(1,15\)"):
        small_refiner().loss(proposals, target[:, :9])


@pytest.mark.parametrize(
    ("sizes", "labels", "counts", "classes", "offsets"),
    [
        ([100], [-100, 2], [60, 40], [2], [[0, 0]]),
        ([100], [1, -100, 1], [50, 2, 48], [1], [[0, 0]]),
        ([30, 50, 20], [-100, 2], [60, 40], [-100, 2, 2], [[0, 0], [10 / 50, math.log(70 / 50)], [0, 0]]),
    ],
)
def test_unlabelled_frames_are_no_segment(sizes, labels, counts, classes, offsets):
    found = video_targets(runs_of(labels_of(sizes)), runs_of(np.repeat(labels, counts)))
    assert found[0].tolist() == classes
    np.testing.assert_allclose(found[1], offsets, rtol=1e-6)
