"""The linear attention and the voting, against the dense formulation that the benchmark times."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.cases.refiner import dense_proposals, dense_votes
from fastdil.refiner.attention import NeighbourAttention
from fastdil.refiner.voting import refined_bounds, shares, vote
from tests.refiner.support import CLASSES, packed, segment_sizes, small_refiner, video
from tests.support import relative_error


def values_and_gradients(propose, refiner, features, logits):
    features = features.clone().requires_grad_()
    segments, *heads = propose(refiner, features, logits)
    heads = torch.cat([x.flatten() for x in (*heads, segments.frame_logits) if x is not None])
    weights = torch.arange(heads.numel()).cos().view_as(heads).to(heads)
    first, *rest = torch.autograd.grad(heads, [features, *refiner.parameters()], weights)
    return heads, first, torch.cat([gradient.flatten() for gradient in rest])


def linear_proposals(refiner, features, logits):
    return refiner(features, logits)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(segment_sizes, st.booleans())
def test_values_and_gradients_equal_the_dense_ones(sizes, frame_head):
    torch.manual_seed(0)
    arguments = small_refiner(frame_head=frame_head).double(), *video(sizes, torch.float64)
    ours, dense = (values_and_gradients(way, *arguments) for way in (linear_proposals, dense_proposals))
    torch.testing.assert_close(ours, dense, rtol=1e-9, atol=1e-11)


def test_the_fused_refiner_is_accurate_in_float32(native):
    refiner, inputs = small_refiner(), video([90, 1, 3, 200, 17, 1, 64])
    dense = values_and_gradients(
        dense_proposals, copy.deepcopy(refiner).double(), *(x.double() for x in inputs)
    )
    ours = values_and_gradients(linear_proposals, *(x.to(native.device) for x in (refiner, *inputs)))
    assert max(map(relative_error, ours, dense)) < 1e-5


@pytest.mark.parametrize("scale", [1, 1e4])
def test_a_segment_reads_only_itself_and_its_neighbours(scale):
    attention, frames = NeighbourAttention(8, 4, 2), torch.randn(2, 4, 15, requires_grad=True)
    x = attention(torch.randn(7, 8) * scale, frames, torch.randn(15, 4), packed([2, 3, 1, 4, 5], [4, 2]))
    assert x.isfinite().all()
    for row, (video_index, start, end) in {0: (0, 0, 5), 2: (0, 2, 10), 4: (0, 6, 15), 5: (1, 0, 6)}.items():
        read = torch.autograd.grad(x[row].sum(), frames, retain_graph=True)[0].any(1)
        assert read[video_index, start:end].sum() == read.sum() > 0
        assert scale > 1 or read.sum() == end - start


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(segment_sizes, min_size=1, max_size=3), st.sampled_from([0, 0.1, 1, 30]), st.integers(0, 99))
def test_votes_equal_the_dense_ones(videos, spread, seed):
    torch.manual_seed(seed)
    segments = packed(*videos)
    probabilities = torch.randn(len(segments), CLASSES, dtype=torch.float64).softmax(1)
    offsets = (spread * torch.randn(len(segments), 2, dtype=torch.float64)).clamp(max=25)
    labels, confidence = vote(segments, probabilities, *refined_bounds(segments, offsets))
    same_labels, parts = shares(segments, probabilities, *refined_bounds(segments, offsets))
    assert torch.equal(same_labels, labels)
    for index, sizes in enumerate(videos):
        own, frames = segments.video == index, sum(sizes)
        dense = dense_votes(segments.starts[own], segments.ends[own], probabilities[own], offsets[own])
        assert torch.equal(labels[index, :frames], dense.argmax(1))
        torch.testing.assert_close(confidence[index, :frames], (dense.amax(1) / dense.sum(1)).float())
        torch.testing.assert_close(parts[index, :, :frames].T, (dense / dense.sum(1, keepdim=True)).float())
        assert not labels[index, frames:].any()


def test_masks_add_up_and_an_uncovered_frame_keeps_its_segments_class():
    probabilities = torch.tensor([[0.0, 0.9, 0.1], [0.0, 0.4, 0.6], [0.3, 0.0, 0.7]])
    starts, ends = torch.tensor([0, 1, 2]), torch.tensor([3, 3, 3])
    labels, confidence = vote(packed([2, 2, 2]), probabilities, starts, ends)
    assert labels.tolist() == [[1, 1, 2, 2, 2, 2]]
    torch.testing.assert_close(confidence[0], torch.tensor([0.9, 0.65, 1.4 / 3, 0.6, 0.7, 0.7]))
