import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.cases.refiner import dense_moves
from fastdil.refiner.boundaries import best_moves, offsets_of
from fastdil.refiner.voting import refined_bounds
from tests.refiner.support import CLASSES, labels_of, packed, segment_sizes


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(segment_sizes, min_size=1, max_size=3), st.integers(0, 99))
def test_moves_equal_the_dense_ones_and_the_masks_still_meet(videos, seed):
    torch.manual_seed(seed)
    segments = packed(*videos)
    classes = torch.randint(CLASSES, (len(segments),))
    probabilities = torch.randint(3, (len(videos), CLASSES, segments.frames)) / 4  # with many ties
    moves = best_moves(segments, classes, probabilities)
    starts, ends = refined_bounds(segments, offsets_of(segments, moves, torch.rand(len(moves), 2).double()))
    assert (ends > starts).all()
    for index, sizes in enumerate(videos):
        own = segments.video == index
        dense = dense_moves(segments.starts[own], segments.ends[own], classes[own], probabilities[index])
        assert moves[own].tolist() == [0, *dense.tolist()]
        assert [0, *ends[own].tolist()] == [*starts[own].tolist(), sum(sizes)]


def test_boundaries_land_on_the_frame_whatever_the_lengths():
    truth = F.one_hot(torch.from_numpy(labels_of([3000, 3, 3000, 900])), CLASSES).T[None].float()
    segments = packed([2995, 9, 2400, 1499])
    moves = best_moves(segments, segments.labels, truth)
    assert moves.tolist() == [0, 4, -1, 599]  # the first stops at the middle of the short segment
    starts, _ = refined_bounds(segments, offsets_of(segments, moves, torch.full((4, 2), 1.5)))
    assert starts.tolist() == [0, 2999, 3003, 6003]
    assert not offsets_of(segments, moves, torch.zeros(4, 2)).any()
