import json

import numpy as np
import pytest
import torch

import fastdil
from fastdil.asrf import ActionSegmentRefinementFramework, vote
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.prediction import predict
from fastdil.workflow.refinement import refine
from fastdil.workflow.training import train
from tests.workflow.support import CLASSES, FEATURE_DIM, TINY_REFINER, checkpoint, predicted_names, saved

SMALL = {"layers": 3, "stages": 2, "boundary_stages": 2, "width": 8, "device": "cpu"}


def features(data):
    return torch.from_numpy(np.load(data / "features" / "y.take.2.npy"))[None]


@pytest.mark.parametrize(
    "options",
    [
        {"model": "asrf", "batch_size": 2},
        {"model": "ms-tcn++", "boundaries": True, "standardize": True, "batch_size": 2},
        {"model": "asformer", "boundaries": True},
    ],
    ids=lambda options: options["model"],
)
def test_a_run_learns_boundaries_and_votes_between_them(data, out, tmp_path, options):
    train(data, out, epochs=1, **SMALL, **options)
    young = checkpoint(out)["model"]
    train(data, out, resume=True, epochs=2, device="cpu")
    assert not [
        key
        for key, value in checkpoint(out)["model"].items()
        if "brb" in key and torch.equal(value, young[key])
    ]

    refine(out, data, tmp_path / "refined", **TINY_REFINER | {"epochs": 1, "fold_epochs": 1})
    for run in (out, tmp_path / "refined"):
        segmenter = fastdil.load_run(run)
        for parameter in segmenter.backbone.parameters():  # so that the labels flicker
            torch.nn.init.normal_(parameter, std=0.4 * (parameter.dim() > 1))
        (logits, boundaries), hidden = segmenter.backbone(features(data), return_features=True)
        if segmenter.refiner:
            logits = segmenter.refiner.shares(hidden, logits)[1].log()
        labels = segmenter.to("cpu").predict(features(data)[0]).labels
        assert torch.equal(labels, vote(logits, boundaries)[0])
        assert segmenter.refiner or not torch.equal(labels, logits[0].argmax(0))


def test_an_official_checkpoint_predicts_with_its_own_numbers_of_stages(data, out, tmp_path):
    model = ActionSegmentRefinementFramework(FEATURE_DIM, 8, len(CLASSES), 2, 3, n_stages_brb=3).eval()
    predict(saved(model, tmp_path / "final_model.prm"), data, out, device="cpu")
    assert predicted_names(out / "y.take.2") == [CLASSES[label] for label in vote(*model(features(data)))[0]]


def test_the_official_checkpoint_gives_its_scores(shared, out):
    predict(shared / "golden" / "asrf_hapt.model", shared / "data" / "hapt", out, device="cpu")
    expected = json.loads((shared / "golden" / "scores.json").read_bytes())["asrf_hapt.model"]
    assert evaluate(shared / "data" / "hapt", out) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model asrf --boundaries", "does not apply"),
        ("--model asrf --loss kl", "ce or tmse"),
        ("--boundaries --causal", "later frames"),
        ("--boundary-stages 2", "with --boundaries"),
    ],
)
def test_options_that_would_do_nothing_or_mislead_are_refused(command, data, out, flags, message):
    command("train", data, "--out", out, *flags.split()).assert_refused(message)
