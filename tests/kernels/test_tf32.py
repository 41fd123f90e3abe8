"""TF32 without a GPU, against convolutions whose operands are rounded as cuDNN rounds them."""

import math

import pytest
import torch

from bench.accuracy import ProductsInTF32
from fastdil import functional
from tests.kernels.precisions import tf32, tf32_in_turn
from tests.support import FORMS, StageCase, assert_agree, relative_error, stack

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py compares with cuDNN itself")


def test_operands_are_rounded_to_nearest_and_the_residual_is_not(triton_target):
    case = StageCase.steady(stack("residual", [2]), 1, 70, 16)
    with tf32():
        fused = case.fused("cpu", wanted=lambda name: False)
    with ProductsInTF32():
        assert_agree(fused, case.plain(dtype=torch.float32, wanted=lambda name: False))
    assert relative_error(fused["features"], case.plain()["features"]) > 2e-5


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("forward", "backward"), [(True, True), (True, False), (False, True)])
def test_gradients_keep_tf32_accuracy_even_if_the_setting_changes(triton_target, form, forward, backward):
    spec = stack(form, [1, 2, 4, 8][: 2 if form == "residual" else 4], project_out=True, replicate=True)
    case = StageCase.steady(spec, 1, 40, 16, padding="bool mask")
    with tf32_in_turn(forward, backward):
        assert_agree(case.fused("cpu"), case.plain(), 2**-9)


def test_the_nan_that_a_gpu_makes_survives_rounding(triton_target):
    case = StageCase.steady(stack("residual", [1]), 1, 9, 16)
    case.x.view(torch.int32)[0, 3, 4] = 0x7FFFFFFF
    assert math.isnan(case.x[0, 3, 4])
    with tf32():
        assert functional.stage(case.x, case.spec, case.parameters).features[..., 3:6].isnan().all()
