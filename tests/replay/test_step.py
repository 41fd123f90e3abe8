"""TrainStep's ordinary steps."""

from functools import partial

import pytest
import torch

import fastdil
from fastdil import asrf
from tests.replay.support import CLASSES, FEATURES, small_model, twins, video
from tests.support import assert_identical


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.Adam,
        partial(torch.optim.AdamW, amsgrad=True),
        partial(torch.optim.Adam, fused=True),
        partial(torch.optim.SGD, momentum=0.9),
    ],
)
def test_steps_give_the_plain_loops_bits(optimizer):
    steps, results = twins(small_model(), optimizer=optimizer, max_grad_norm=0.5), []
    for step in steps:
        torch.manual_seed(1)
        scheduler = torch.optim.lr_scheduler.StepLR(step.optimizer, 3, 0.5)
        for frames in range(10, 30):
            results.append(step(*video(frames, 2), **({"lengths": [frames, 4]} if frames % 2 else {})))
            scheduler.step()
    torch.testing.assert_close(results[:20], results[20:], rtol=0, atol=0)
    assert not any(tensor.requires_grad for tensor in results[0])
    assert_identical(*(step.model.state_dict() for step in steps))
    assert steps[0].optimizer.state_dict()["param_groups"] == steps[1].optimizer.state_dict()["param_groups"]


def test_a_criterion_may_take_the_features_and_an_output_may_be_lists():
    steps = twins(asrf.ActionSegmentRefinementFramework(FEATURES, 8, CLASSES, 2, 2), asrf.ASRFLoss())
    results = [(torch.manual_seed(1), step(*video(20)))[1] for step in steps]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not any(stage.requires_grad for branch in results[0][1] for stage in branch)


def test_autocast_around_a_whole_loop_sees_each_update():
    step, plain = twins(torch.nn.Conv1d(FEATURES, CLASSES, 1))
    with torch.autocast("cpu"):
        for _ in range(3):
            step(*video(9))
    for _ in range(3):
        with torch.autocast("cpu"):
            plain(*video(9))
    assert_identical(step.model.state_dict(), plain.model.state_dict())


def test_an_optimisers_own_zero_grad_is_called():
    class Accumulating(torch.optim.SGD):
        def zero_grad(self):
            pass

    steps = twins(small_model().eval(), optimizer=Accumulating)
    for step in steps * 2:
        step(*video(9))
    assert_identical(*(step.model.state_dict() for step in steps))


def test_wrong_arguments_are_named():
    model, criterion = small_model(), fastdil.SegmentationLoss()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(TypeError, match="got MS_TCN2, Adam, SegmentationLoss"):
        fastdil.TrainStep(model, optimizer, criterion)
    with pytest.raises(ValueError, match="max_grad_norm must be above 0"):
        fastdil.TrainStep(model, criterion, optimizer, max_grad_norm=0)
    with pytest.raises(TypeError, match="graphs must be None, True or False, got 'off'"):
        fastdil.TrainStep(model, criterion, optimizer, graphs="off")
