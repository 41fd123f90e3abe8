"""A huge or non-finite value reaches the frames that it reaches in PyTorch, and no others."""

import math
from dataclasses import replace

import pytest
import torch

import fastdil
from fastdil import functional, reference
from fastdil.spec import WINDOW_FORMS, Window
from tests.csrc.support import WINOGRAD, large_case
from tests.support import FORMS, WindowCase, assert_agree, stack, whole_stage

EXTREMES = [-1e9, 1e4, math.inf, math.nan]


def assert_only_these_move(actual, usual, reached):
    """`reached` is (T,): the frames that the extreme value reaches in PyTorch."""
    assert 0 < reached.sum() < len(reached) / 2
    assert_agree({"others": actual[..., ~reached]}, {"others": usual[..., ~reached]})
    assert (actual != usual).any(1)[0, reached].all()


@pytest.mark.parametrize("value", [-1e9, -1e4])
def test_huge_padding_under_a_mask_moves_no_frame_beyond_its_reach(each_set, value):
    layer, x = fastdil.DilatedResidualLayer(16, 64, 64).eval(), torch.randn(1, 64, 1500)
    mask = (torch.arange(1500) < 1000)[None]
    usual, padded = layer(x * mask, mask), layer(torch.where(mask, x, value), mask)
    assert (padded - usual)[..., :984].abs().max() < 1e-5


@pytest.mark.parametrize("value", EXTREMES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("frames", "width", "options"),
    [
        (600, 20, {}),
        (600, 16, {"kernel_size": 5}),
        (70, 200, {}),
        (600, 16, {"kernel_size": 5, "causal": True}),
    ],
)
def test_one_extreme_input_reaches_its_own_frames(each_set, form, value, frames, width, options):
    case = large_case(whole_stage(form, [1, 2], **options), 1, frames, width)
    spoilt = replace(case, x=case.x.index_fill(2, torch.tensor(frames // 2 + 1), value))
    usual, exact, fused = (
        run("cpu", wanted=lambda name: False)["logits"] for run in (case.plain, spoilt.plain, spoilt.fused)
    )
    assert_only_these_move(fused, usual, (exact != usual).any(1)[0])


@pytest.mark.parametrize("value", [1e9, math.inf, math.nan])
@pytest.mark.parametrize("form", FORMS)
def test_one_extreme_gradient_reaches_its_own_frames(each_set, form, value):
    case = large_case(stack(form, [1, 2]), 1, 600, 16)
    x, incoming = case.x.requires_grad_(), torch.randn(1, 16, 600)
    spoilt = incoming.index_fill(2, torch.tensor(301), value)
    plain = reference.stage(case.spec, x.double(), [p.double() for p in case.parameters]).features
    usual, exact = (
        torch.autograd.grad(plain, x, g.double(), retain_graph=True)[0] for g in (incoming, spoilt)
    )
    (fused,) = torch.autograd.grad(functional.stage(x, case.spec, case.parameters).features, x, spoilt)
    assert_only_these_move(fused, usual, (exact != usual).any(1)[0])


def test_the_backward_pass_of_an_extreme_input_is_direct_too(each_set, paths):
    case = large_case(whole_stage("residual", [1, 2]), 1, 600, 16)
    case.x[..., 500:] = -1e9
    case.fused("cpu")
    assert not paths() & WINOGRAD


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_ordinary_input_of_any_scale_keeps_winograd(each_set, paths, scale):
    case = large_case(stack("residual", [1]), 1, 600, 16)
    case.x *= scale
    case.fused("cpu")
    assert paths() - {"sparse"} == {"f6_3"}


def test_zero_padding_keeps_winograd(each_set, paths):
    case = large_case(stack("residual", [1]), 1, 600, 16)
    case.x[..., 400:] = 0
    case.fused("cpu")
    assert paths() - {"sparse"} == {"f6_3"}


@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("form", WINDOW_FORMS[:3])
def test_a_nan_stays_in_the_windows_that_hold_it(each_set, form, name):
    case = WindowCase.random(Window(4, form), 1, 100, 8, 8)
    case.inputs[name][0, 3, 41] = math.nan
    for kind, result in case.fused("cpu").items():
        frames = result.isnan().any(1)[0].nonzero()
        assert ((frames - 41).abs() <= 8).all()
        assert len(frames) or (kind, name) == ("value", "value")
