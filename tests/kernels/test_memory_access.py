"""Programs of one launch run in any order, so none may touch what another writes."""

from unittest import mock

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import fastdil
from tests.kernels.support import check_launch, checked_launches, interpreter
from tests.support import FORMS, StageCase, assert_agree, fill_padding, stack, whole_stage

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="traces Triton's interpreter")


@pytest.mark.parametrize(("form", "width"), [*((form, 16) for form in FORMS), ("residual", 65)])
def test_stage_programs_keep_to_their_own_memory(triton_target, form, width):
    dilations = [1, 30, 2, 64, 4, 3] if width == 16 else [30]
    spec = whole_stage(form, dilations, 0.5, softmax=True, replicate=form != "official", return_features=True)
    case = StageCase.draw(spec, 2, 45, width, inputs=70, padding="lengths")
    with checked_launches() as checked:
        case.fused("cpu")
        case.fused("cpu", wanted=lambda name: False)
    assert {"layer_fwd_kernel", "layer_bwd_kernel", "layer_weight_grad_kernel"} <= checked


def test_a_lone_layers_merged_programs_keep_to_their_own_memory(triton_target):
    case = StageCase.draw(stack("official", [1, 30]), 2, 45, 16, padding="lengths")
    with checked_launches() as checked:
        assert_agree(case.fused("cpu"), case.plain())
    assert {"pack_and_enter_kernel", "leave_and_add_kernel"} <= checked


def test_loss_programs_keep_to_their_own_memory(triton_target):
    logits = torch.randn(2, 2, 70, 45, requires_grad=True)
    with checked_launches() as checked:
        loss = fastdil.SegmentationLoss(weight=torch.rand(70))(
            logits, torch.randint(70, (2, 45)), lengths=[45, 9]
        )
        (loss + fastdil.TruncatedMSELoss(detach_previous=False)(logits)).backward()
    assert checked == {"loss_fwd_kernel", "loss_total_kernel", "loss_bwd_kernel"}


def test_the_check_sees_a_race():
    buffer = torch.empty(2)
    first, second = (np.array([buffer.data_ptr() + 4 * i], np.uint64) for i in range(2))
    with pytest.raises(AssertionError, match="reads what another writes"):
        check_launch([buffer], reads={0: [second]}, writes={0: [first], 1: [second]})


@pytest.mark.parametrize("lengths", [[40], [200, 3, 1, 70]])
def test_weight_gradients_do_no_work_for_padded_tiles(triton_target, lengths):
    case = StageCase.steady(whole_stage("residual", [1]), len(lengths), 200, 4, inputs=3, classes=2)
    case.lengths = torch.tensor(lengths)
    case.x = fill_padding(case.x, case.lengths)
    builder, executor, kernels, operands = interpreter.InterpreterBuilder, interpreter.GridExecutor, [], []

    def named_run(self, *args, run=executor.__call__):
        kernels.append(self.fn.__name__)
        run(self, *args)

    def watched_dot(self, left, *rest, dot=builder.create_dot):
        if "weight_grad" in kernels[-1]:
            operands.append(left.data.any())
        return dot(self, left, *rest)

    with (
        mock.patch.object(executor, "__call__", named_run),
        mock.patch.object(builder, "create_dot", watched_dot),
    ):
        assert_agree(case.fused("cpu"), case.plain())
    assert operands
    assert all(operands), "a product was taken of padding alone"
