"""The stage op against the float64 reference."""

import math
import random

import pytest
import torch

from fastdil.spec import Stage
from tests.support import (
    FORMS,
    StageCase,
    assert_agree,
    assert_identical,
    assert_within_twice_eagers_error,
    stack,
    whole_stage,
)


def random_case(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    form, depth, causal = FORMS[seed % 3], pick([1, 2, 3]), pick([False, False, True])
    project_in = pick([True, True, False])
    spec = Stage(
        form,
        dilations=[pick([1, 2, 3, 4, 16, 50, 64, 16384]) for _ in range(depth * (1 + (form != "residual")))],
        dropout=[0.0] * depth,
        kernel_size=pick([1, 2, 3, 3, 4] if causal else [1, 3, 3, 3, 5]),
        causal=causal,
        replicate=pick([False, False, True]),
        softmax=project_in and pick([False, True]),
        project_in=project_in,
        project_out=pick([True, False]),
        return_features=pick([True, False]),
    )
    batch, frames = pick([(1, 1), (3, 1), (1, 2), (5, 7), (2, 33), (1, 64), (1, 129), (2, 75), (1, 151)])
    return StageCase.draw(
        spec,
        batch,
        frames,
        width=pick([1, 3, 16, 17, 32, 48, 64, 64, 65]),
        inputs=pick([2, 7, 19, 64, 70]),
        classes=pick([1, 2, 11, 19, 48, 67]),
        padding=pick([None, "lengths", "lengths", "bool mask", "float mask"]),
        layout=pick(["contiguous", "transposed", "sliced", "strided"]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_random_stages_match_the_reference(target, seed):
    # Triton compiles or interprets each case for seconds, so it takes the first of every eight.
    for offset in range(1 if target.backend == "triton" else 8):
        case = random_case(seed + 24 * offset)
        assert_agree(case.fused(target.device), case.plain())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("padding", [None, "lengths", "float mask"])
def test_long_deep_stages_match_the_reference(target, form, padding):
    dilations = [1, 2, 4, 8, 32, 100, 256, 512, 3, 3] + [64, 1] * (form == "official") * 4
    frames = 70 if target.interpreted else 1134
    case = StageCase.draw(whole_stage(form, dilations), 2, frames, 4, padding=padding)
    assert_agree(case.fused(target.device), case.plain())


@pytest.mark.parametrize(
    ("form", "width"), [("residual", 128), ("residual", 512), ("official", 200), ("paper", 129)]
)
def test_wide_stages_match_the_reference(target, form, width):
    case = StageCase.draw(whole_stage(form, [1, 2] if form != "residual" else [2]), 2, 9, width)
    assert_agree(case.fused(target.device), case.plain())


@pytest.mark.parametrize(
    ("inputs", "classes", "softmax"), [(2048, 19, False), (600, 600, True), (1, 1, False)]
)
def test_projections_of_any_size_match_the_reference(target, inputs, classes, softmax):
    case = StageCase.draw(
        whole_stage("residual", [1], softmax=softmax), 2, 21, 64, inputs, classes, "lengths"
    )
    assert_agree(case.fused(target.device), case.plain())


@pytest.mark.parametrize("form", FORMS)
def test_a_forward_pass_that_saves_nothing_matches_the_reference(target, form):
    spec = whole_stage(form, [1, 2, 4, 8, 16, 32], return_features=True)
    case = StageCase.draw(spec, 2, 40, 16, padding="lengths")
    assert_agree(*(run(target.device, wanted=lambda name: False) for run in (case.fused, case.plain)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["x", "parameter 0", "parameter 3", "parameter 8", "parameter 11"])
def test_one_gradient_alone_is_right(target, form, name):
    case = StageCase.draw(whole_stage(form, [1, 2, 4, 8]), 1, 20, 16)
    assert_agree(case.fused(target.device, wanted=name.__eq__), case.plain(wanted=name.__eq__))


@pytest.mark.parametrize("used", ["logits", "features"])
def test_either_output_may_go_unused(target, used):
    case = StageCase.draw(
        whole_stage("residual", [1, 2], return_features=True), 2, 20, 16, padding="float mask"
    )
    assert_agree(case.fused(target.device, used=[used]), case.plain(used=[used]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_within_twice_eagers_error(target, form, dtype):
    case = StageCase.steady(whole_stage(form, [1, 2, 4, 8], softmax=True), 2, 60, 64, 19, 19, "lengths")
    case = case.rounded_to(dtype)
    fused = case.fused(target.device, dtype)
    assert {result.dtype for result in fused.values()} == {dtype}
    assert_within_twice_eagers_error(fused, case.plain(target.device, dtype), case.plain())


@pytest.mark.parametrize("form", FORMS)
def test_the_same_seed_gives_identical_bits(target, form):
    case = StageCase.draw(whole_stage(form, [1, 4]), 2, 70 if target.interpreted else 700, 16)
    case.spec = whole_stage(form, [1, 4], dropout=0.3)
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(case.fused(target.device))
    assert_identical(*runs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["x", 0, 2, 3, 4, -1])
def test_a_nan_is_never_hidden(target, form, place):
    case = StageCase.draw(whole_stage(form, [1, 2]), 1, 30, 16)
    poisoned = case.x if place == "x" else case.parameters[place]
    poisoned.view(-1)[poisoned.numel() // 2 + 1] = math.nan
    fused, plain = (run(target.device, wanted=lambda name: False) for run in (case.fused, case.plain))
    # A weight that meets only zero padding is not read, so the ends are left out.
    assert plain["logits"].isnan().any()
    assert fused["logits"].isnan()[plain["logits"].isnan()][2:-2].all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("later", [1e6, math.nan])
def test_causal_outputs_ignore_later_frames(target, form, later):
    case = StageCase.draw(stack(form, [1, 2, 4, 8], causal=True), 1, 100, 16)
    before = case.fused(target.device, wanted=lambda name: False)["features"]
    case.x[..., 61:] = later
    after = case.fused(target.device, wanted=lambda name: False)["features"]
    assert torch.equal(before[..., :61], after[..., :61])
