"""The modules against outputs of the official code."""

import numpy as np
import pytest
import torch

import fastdil
from tests.support import FLOAT32_BOUND, assert_agree, relative_error


@pytest.mark.parametrize(
    ("name", "build", "masked"),
    [
        ("mstcn", lambda: fastdil.MultiStageModel(3, 8, 16, 12, 5), True),
        ("mstcn2", lambda: fastdil.MS_TCN2(8, 6, 2, 16, 12, 5), False),
    ],
    ids=["mstcn", "mstcn2"],
)
def test_logits_loss_and_every_gradient_match(target, shared, name, build, masked):
    with np.load(shared / "golden" / f"{name}.npz") as arrays:
        golden = {key: torch.from_numpy(array).to(target.device) for key, array in arrays.items()}
    state = {key.removeprefix("param/"): golden.pop(key) for key in list(golden) if key.startswith("param/")}
    x, labels, mask = golden.pop("x").requires_grad_(), golden.pop("target"), golden.pop("mask")
    model = build().to(target.device).eval()
    model.load_state_dict(state)
    assert list(model.state_dict()) == list(state)

    logits = model(x, mask) if masked else model(x)
    loss = fastdil.SegmentationLoss()(logits, labels, mask)
    loss.backward()
    grads = {f"grad/{key}": parameter.grad for key, parameter in model.named_parameters()}
    assert_agree({"logits": logits, "loss": loss, "x_grad": x.grad, **grads}, golden)


def test_a_third_partys_checkpoint_gives_its_logits(target, shared):
    model = fastdil.MultiStageModel(4, 10, 64, 2048, 11).eval()
    model.load_state_dict(torch.load(shared / "golden/mstcn_gtea.model", map_location="cpu"), strict=True)
    x = torch.from_numpy(np.random.RandomState(0).rand(1, 2048, 600).astype("float32"))
    with torch.no_grad():
        logits = model.to(target.device)(x.to(target.device))
    expected = torch.from_numpy(np.load(shared / "golden/mstcn_gtea_logits.npy"))
    assert relative_error(logits, expected) < FLOAT32_BOUND


def test_a_trained_checkpoint_matches_float64_on_real_data(native, shared):
    model = fastdil.MS_TCN2(11, 10, 3, 64, 24, 13).eval()
    model.load_state_dict(torch.load(shared / "golden/mstcn2_hapt.model", map_location="cpu"), strict=True)
    x = torch.from_numpy(np.load(min((shared / "data/hapt/features").iterdir())))[None].float()
    with torch.no_grad():
        logits = model.to(native.device)(x.to(native.device))
        with fastdil.use_backend("reference"):
            expected = model.to("cpu", torch.float64)(x.double())
    assert relative_error(logits, expected) < FLOAT32_BOUND
