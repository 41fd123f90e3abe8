from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdil.workflow.metrics import scores_of, tally


def segments(labels, background):
    found, start = [], 0
    for label, run in groupby(labels):
        end = start + len(list(run))
        found += [(label, start, end)] * (label not in background)
        start = end
    return found


def levenshtein(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (x != y)))
    return row[-1]


def hits_by_definition(predicted, truth, overlap):
    claimed = set()
    for label, start, end in predicted:
        ious = [
            (min(end, e) - max(start, s)) / (max(end, e) - min(start, s)) * (k == label) for k, s, e in truth
        ]
        if ious and max(ious) >= overlap:
            claimed.add(ious.index(max(ious)))
    return len(claimed)


sequences = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), min_size=1, max_size=14).map(
    lambda runs: np.repeat(*zip(*runs, strict=True))
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(sequences, sequences, st.sampled_from([(), (0,), (0, 2)]))
def test_counts_follow_the_definitions(predicted, truth, background):
    frames = min(len(predicted), len(truth))
    ours, theirs = segments(predicted[:frames], background), segments(truth[:frames], background)
    result = tally(predicted, truth, background)
    assert result.hits == tuple(hits_by_definition(ours, theirs, k) for k in (0.1, 0.25, 0.5))
    assert result.segments == len(ours) + len(theirs)
    distance = levenshtein([one[0] for one in ours], [one[0] for one in theirs])
    assert result.edit == pytest.approx(100 * (1 - distance / max(len(ours), len(theirs), 1)))
    assert result.correct == sum(a == b for a, b in zip(predicted, truth, strict=False))


def test_counts_are_pooled_but_edit_is_a_mean():
    perfect = tally(np.array([1, 2, 3, 1, 2, 3]), np.array([1, 2, 3, 1, 2, 3]))
    wrong = tally(np.array([1, 1]), np.array([2, 2]))
    assert scores_of([perfect, wrong]) == pytest.approx(
        {"F1@10": 600 / 7, "F1@25": 600 / 7, "F1@50": 600 / 7, "Edit": 50, "Acc": 75}
    )


def test_the_last_segment_ends_at_the_last_frame_and_a_threshold_is_inclusive():
    assert tally(np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1]), [0]).hits == (1, 1, 1)


@pytest.mark.parametrize(("predicted", "segmental", "accuracy"), [([0, 0], 100, 100), ([0, 1], 0, 50)])
def test_a_video_of_background_has_defined_scores(predicted, segmental, accuracy):
    scores = scores_of([tally(np.array(predicted), np.array([0, 0]), [0])])
    assert list(scores.values()) == [segmental] * 4 + [accuracy]
