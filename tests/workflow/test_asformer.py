"""`--model asformer`."""

import pytest
import torch

from fastdil.asformer import MyTransformer
from fastdil.workflow.models import settings_for
from fastdil.workflow.prediction import predict
from fastdil.workflow.refinement import refine
from fastdil.workflow.training import train
from tests.workflow.support import (
    TINY_REFINER,
    assert_labels_of,
    assert_same_weights,
    checkpoint,
    contents,
    saved,
)

SMALL = {"model": "asformer", "stages": 2, "layers": 2, "width": 4, "device": "cpu"}


@pytest.mark.parametrize("form", ["official", "paper"])
def test_an_asformer_checkpoint_gives_its_architecture(data, out, tmp_path, form):
    official = tmp_path / "epoch-120.model"
    saved(model := MyTransformer(2, 3, 4, 1, 8, 6, 4, 0.3, window_form=form), official)
    if form == "paper":
        torch.save(model.state_dict(), official)
    predict(official, data, out, device="cpu")
    assert_labels_of(model, data, out)


def test_asformer_halves_its_rate_on_a_plateau_also_when_resumed(data, out, tmp_path):
    # The loss stays where it is, so the rate halves after the fifth epoch and the ninth.
    options = SMALL | {"batch_size": 5, "learning_rate": 1e-7, "dropout": 0.0, "channel_masking": 0.0}
    train(data, tmp_path / "unbroken", epochs=9, **options)
    train(data, out, epochs=7, **options)
    train(data, out, resume=True, epochs=9, device="cpu")
    assert_same_weights(out, tmp_path / "unbroken")
    (group,) = checkpoint(out)["optimizer"]["param_groups"]
    assert (group["lr"], group["weight_decay"]) == (2.5e-8, 1e-5)
    assert settings_for("asformer").epochs == 120


def test_it_resumes_exactly_with_dropout_and_can_be_refined(data, out, tmp_path):
    train(data, tmp_path / "unbroken", epochs=2, standardize=True, **SMALL)
    train(data, out, epochs=1, standardize=True, **SMALL)
    train(data, out, resume=True, epochs=2, device="cpu")
    assert_same_weights(out, tmp_path / "unbroken")
    refine(out, data, tmp_path / "refined", **TINY_REFINER)
    predict(tmp_path / "refined", data, tmp_path / "again", device="cpu")
    assert contents(tmp_path / "again") == contents(tmp_path / "refined/predictions")
