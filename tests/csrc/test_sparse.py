"""The products that skip zeros, where the zeros differ from frame to frame."""

import math

import pytest
import torch

from tests.support import FORMS, StageCase, assert_agree_under_dropout, stack


def lattice_case(spec, batch, frames, width, padding=None):
    """One layer whose ReLU switches freely, yet never sees less than 1/256: rounding cannot flip it."""
    case = StageCase.random(spec, batch, frames, width, padding=padding)
    case.x = case.x.round()
    case.parameters = [(8 * parameter).round() / 8 for parameter in case.parameters]
    for bias in case.parameters[1:-2:2]:
        bias += 1 / 16
    case.parameters[-1] += 1 / 256
    return case


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dropout", [0.5, 0.9])
@pytest.mark.parametrize(
    ("batch", "frames", "width", "padding", "dilations", "options"),
    [
        (1, 700, 64, None, [512, 1], {}),
        (2, 333, 75, "float mask", [3, 3], {}),
        (40, 21, 40, "lengths", [16, 32], {"kernel_size": 5}),
        (3, 150, 13, "bool mask", [2, 70], {"kernel_size": 2, "causal": True}),
        (1, 450, 140, None, [100, 4], {}),
        (2, 35, 140, "lengths", [2, 1], {}),
        (1, 20, 140, None, [2, 1], {}),
    ],
)
def test_only_zeros_are_skipped(
    each_set, threads, paths, form, dropout, batch, frames, width, padding, dilations, options
):
    threads(3)
    spec = stack(form, dilations[:1] if form == "residual" else dilations, dropout, **options)
    assert_agree_under_dropout(lattice_case(spec, batch, frames, width, padding), "cpu")
    taken = paths()
    # Whether skipping pays depends on the width of a vector too, so these are the cases where it always does.
    assert "sparse" in taken or width < 64 or (dropout == 0.5 and each_set.instruction_set == "avx512")
    assert "sparse_backward" in taken or form != "official" or frames < 300 or dropout == 0.5


@pytest.mark.parametrize("frames", [20, 300])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_channel_that_is_always_off_does_not_hide_its_weight(each_set, frames, value):
    case = lattice_case(stack("residual", [1]), 1, frames, 64)
    case.parameters[1][7] = -1e3
    case.parameters[2][61, 7] = value
    fused, plain = (run("cpu", wanted=lambda name: False)["features"] for run in (case.fused, case.plain))
    assert plain[0, 61].isnan().all()
    assert torch.equal(fused.isnan(), plain.isnan())
