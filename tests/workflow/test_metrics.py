from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdil import score
from fastdil.workflow.metrics import class_scores, confusion, scores_of, tally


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


PERFECT = dict.fromkeys(["F1@10", "F1@25", "F1@50", "Edit", "Acc"], 100)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list, lambda y: list(torch.tensor(y))])
def test_labels_of_any_kind_score_alike(kind):
    y = kind([0, 0, 1, 1, 2, 2, 1, 1])
    assert score(y, y) == scores_of([tally(y, y)]) == PERFECT
    for background in ([2], {2}, 2, torch.tensor([2])):
        assert score(kind([0, 0, 1, 1, 2, 2, 1, 2]), y, background=background)["Edit"] == 100


def test_padded_batches_score_like_lists_of_videos():
    predicted, truth = [[0, 1, 1] * 20, [2, 2, 1]], [[0, 0, 1] * 20, [2, 1, 1]]
    expected = scores_of([tally(*pair) for pair in zip(predicted, truth, strict=True)])
    batch = torch.tensor([predicted[0], predicted[1] + [1] * 57])
    targets = torch.tensor([truth[0], truth[1] + [-100] * 57])
    for pair in ((predicted, truth), (batch, targets), (batch, truth), (predicted, targets)):
        assert score(*pair) == expected


def test_frames_and_videos_with_no_label_count_for_nothing():
    assert score([[0, 2, 1, 0, 1], [1, 2]], [[0, -100, 1, -100, 1], [-100, -100]]) == PERFECT


@pytest.mark.parametrize(
    ("predicted", "truth", "phrase"),
    [
        ([0] * 30, [0] * 90, "30 predictions, but 90"),
        ([0] * 90, [0] * 30, "90 predictions, but 30"),
        ([[0], [0]], [[0]], "2 videos"),
        (torch.rand(1, 3, 5), torch.zeros(1, 5), "argmax"),
        ([0.5, 0.2], [0, 1], "argmax"),
        ([0], [-100], "no frame has a label"),
        ([], [], "no frame has a label"),
    ],
)
def test_what_cannot_be_scored_is_refused(predicted, truth, phrase):
    with pytest.raises(ValueError, match=phrase):
        score(predicted, truth)


def test_each_class_gets_its_own_scores():
    tallies = [tally([0, 0, 0, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 2, 2], [0])]
    assert confusion(tallies, 4).tolist() == [[2, 0, 0, 0], [2, 2, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]]
    assert {name: list(row.values()) for name, row in class_scores(tallies, "abcd").items()} == {
        "a": pytest.approx([100 / 3, 100, 50, 200 / 3, 200 / 3, 200 / 3]),
        "b": pytest.approx([100, 50, 200 / 3, 100, 100, 100]),
        "c": [None, 0, 0, 0, 0, 0],
        "d": [None] * 6,
    }


def test_class_names_score_like_their_indices():
    predicted, truth, names = [0, 0, 1, 0, 2, 2], [0, 1, 1, 1, 2, 2], np.array(["none", "cut", "mix"])
    found = score(names[predicted].tolist(), names[truth], background=["none"])
    assert found == score(predicted, truth, background=[0]) != score(predicted, truth)


@pytest.mark.parametrize("blank", [-100, "<unlabelled>"])
@pytest.mark.parametrize("form", [list, lambda names: np.array(names, object)], ids=["list", "objects"])
def test_frames_with_no_label_count_for_nothing_among_names(blank, form):
    predicted, truth = [["cut", "mix", "cut", "mix"], ["mix"]], [["cut", blank, "cut", "mix"], [blank]]
    assert score([*map(form, predicted)], [*map(form, truth)]) == PERFECT
