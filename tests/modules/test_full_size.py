"""The paper's models at the size of a real video."""

import copy

import pytest
import torch

import fastdil
from tests.support import FULL_SIZE_GRADIENT_BOUND, assert_agree


@pytest.mark.parametrize(
    "build",
    [lambda: fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19), lambda: fastdil.MultiStageModel(4, 10, 64, 2048, 19)],
    ids=["ms-tcn++", "ms-tcn"],
)
def test_outputs_and_gradients_match_float64(native, build):
    model, x = build().to(native.device).eval(), torch.randn(1, 2048, 6000, device=native.device)
    labels = torch.arange(6000, device=native.device)[None] // 316

    def results(model, x):
        logits = model(x)
        loss = fastdil.SegmentationLoss()(logits, labels)
        loss.backward()
        return {"logits": logits, "loss": loss}, {name: p.grad for name, p in model.named_parameters()}

    with fastdil.use_backend("reference"):
        exact_outputs, exact_grads = results(copy.deepcopy(model).double(), x.double())
    outputs, grads = results(model, x)
    assert_agree(outputs, exact_outputs)
    assert_agree(grads, exact_grads, FULL_SIZE_GRADIENT_BOUND)
