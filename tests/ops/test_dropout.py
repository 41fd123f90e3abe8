"""Dropout's distribution, and that backward uses the masks that forward drew."""

import math

import pytest
import torch

from fastdil.spec import parameter_table
from tests.support import FORMS, StageCase, assert_agree, assert_agree_under_dropout, drawn_masks, stack


def blank_case(spec, batch, frames, width):
    shapes = parameter_table(spec, width, width, width).shapes
    return StageCase(spec, torch.zeros(batch, width, frames), [torch.zeros(shape) for shape in shapes])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("width", "padding"), [(16, "lengths"), (70, "float mask")])
def test_backward_uses_the_masks_of_forward(target, form, width, padding):
    depth = 4 if form == "residual" else 2
    case = StageCase.draw(stack(form, [1, 2, 4, 8]), 2, 37, width, padding=padding)
    case.spec = case.spec._replace(dropout=[0.5, 0.2, 0.0, 0.7][:depth])
    assert_agree_under_dropout(case, target.device)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.75])
def test_units_are_kept_independently_at_the_right_rate(target, rate):
    case = blank_case(stack("residual", [1, 2], rate), 2, 256 if target.interpreted else 4096, 64)
    kept = torch.stack([drawn_masks(case, target.device, seed) for seed in (1, 2)])  # (seed,L,B,C,T)
    scores = (kept.double() - (1 - rate)) / math.sqrt(rate * (1 - rate))

    def assert_centred(values, dims=None):
        sums = values.sum(dims)
        assert sums.abs().max() < 5 * math.sqrt(values.numel() / sums.numel())

    assert_centred(scores)
    assert_centred(scores, (0, 1, 2, 4))  # each channel
    assert_centred(scores, (0, 1, 2, 3))  # each frame
    for dim, size in enumerate(scores.shape):
        for lag in (lag for lag in (1, 2, 4, 8, 16, 32, 64) if lag < size):
            assert_centred(scores.narrow(dim, lag, size - lag) * scores.narrow(dim, 0, size - lag))


def test_each_call_draws_fresh_masks(target):
    case = StageCase.draw(stack("residual", [1], 0.5), 1, 20, 16)
    first, second = (case.fused(target.device)["features"] for _ in range(2))
    assert not torch.equal(first, second)


def test_a_rate_of_one_drops_every_update(target):
    case = StageCase.draw(stack("residual", [1, 2], 1.0), 1, 20, 16)
    assert_agree(case.fused(target.device), case.plain())
