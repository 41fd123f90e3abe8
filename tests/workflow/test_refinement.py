import json
import shutil

import numpy as np
import pytest
import torch

from fastdil.workflow import refinement
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.prediction import predict
from fastdil.workflow.refinement import refine
from fastdil.workflow.segmenter import load_run
from fastdil.workflow.training import cross_validate, train
from tests.processes import torchrun
from tests.workflow.support import (
    CLASSES,
    TEST,
    TINY,
    TINY_REFINER,
    TRAIN,
    as_flags,
    assert_same_weights,
    checkpoint,
    contents,
    copy_folder,
    edit_features,
    edit_text,
    interrupt_write,
    predicted_names,
    write_data,
)

FLAGS = as_flags(TINY_REFINER)


@pytest.fixture(scope="module")
def refined_run(clean_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refined")
    refine(clean_run, write_data(folder / "data"), folder / "run", **TINY_REFINER)
    return folder / "run"


def test_a_refined_run_predicts_by_itself(command, data, out, clean_run, tmp_path):
    backbone = copy_folder(clean_run, tmp_path / "backbone")
    outcome = command("refine", backbone, data, "--out", tmp_path / "refined", *FLAGS)
    assert contents(backbone) == contents(clean_run)
    shutil.rmtree(backbone)
    predict(tmp_path / "refined", data, out, segments=True, device="cpu")
    assert f"{evaluate(data, out)['Acc']:.2f}" in outcome.out

    x = torch.from_numpy(np.load(data / "features" / "x.npy"))[None]
    logits, features = load_run(clean_run).backbone(x, return_features=True)
    labels = load_run(tmp_path / "refined").refiner.predict(features, logits)[0]
    assert predicted_names(out / "x") == [CLASSES[label] for label in labels]
    assert all(0.25 <= one["confidence"] <= 1 for one in json.loads((out / "x.json").read_bytes()))


def test_drafts_come_from_backbones_that_never_saw_the_video(monkeypatch, data, out, clean_run):
    trained, build = [], refinement.backbone_trainer

    def recording(run, videos, *rest):
        trained.append({video.name for video in videos})
        return build(run, videos, *rest)

    monkeypatch.setattr(refinement, "backbone_trainer", recording)
    refine(clean_run, data, out, **TINY_REFINER)
    drafted = [set(torch.load(out / "folds" / f"fold_{n}_epoch_2.pt", weights_only=True)) for n in (1, 2)]
    assert sorted(name for fold in drafted for name in fold) == TRAIN
    assert trained == [set(TRAIN) - fold for fold in drafted]


def test_the_test_videos_decide_nothing_and_the_backbone_stays_frozen(data, out, clean_run, refined_run):
    edit_features([data / "features" / f"{name}.npy" for name in TEST], np.negative)
    refine(clean_run, data, out, **TINY_REFINER)
    assert_same_weights(out, refined_run)
    torch.testing.assert_close(
        load_run(out).backbone.state_dict(), checkpoint(clean_run)["model"], rtol=0, atol=0
    )


@pytest.mark.parametrize("write", [1, 2, 4, 5, 6, 8, 9, 14, 17, 19])
def test_resuming_ends_like_an_unbroken_run(monkeypatch, data, out, clean_run, refined_run, write):
    interrupt_write(monkeypatch, write)
    with pytest.raises(KeyboardInterrupt):
        refine(clean_run, data, out, **TINY_REFINER)
    refine(clean_run, data, out, resume=True, **TINY_REFINER)
    assert_same_weights(out, refined_run)


def test_every_split_of_a_cross_validation_is_refined(command, data, out, tmp_path):
    cross_validate(data, tmp_path / "backbones", sample_rate=2, **TINY)
    outcome = command(
        "refine", tmp_path / "backbones", data, "--out", out, "--split", "all", "--batch-size", 2, *FLAGS
    )
    assert outcome.out == command("eval", data, out, "--split", "all").out
    assert (out / "scores.json").exists()
    refine(tmp_path / "backbones", data, out / "split_1", resume=True, epochs=3, device="cpu")
    assert not (out / "scores.json").exists(), "the mean is older than the extended split"


def test_a_run_keeps_its_background_and_split(data, out, tmp_path):
    run, named = tmp_path / "run", {"background": ["cut"], "split": 2}
    scores = train(data, run, **named, **TINY)
    plain = copy_folder(run / "predictions", tmp_path / "plain")
    assert scores == evaluate(data, plain, **named) != evaluate(data, plain, split=2)
    assert scores == evaluate(data, run) == train(data, run, resume=True, device="cpu")
    assert refine(run, data, out, **TINY_REFINER) == evaluate(data, out, **named) == evaluate(data, out)
    assert load_run(out).run.background == ["cut"]


def test_two_processes_refine_into_one_run(data, out, clean_run):
    result = torchrun("refine", clean_run, data, "--out", out, *FLAGS)
    assert result.returncode == 0, result.stderr
    assert f"{evaluate(data, out)['Acc']:.2f}" in result.stdout
    assert checkpoint(out)["random"]["processes"] == 2


def test_runs_that_do_not_belong_together_are_refused(command, data, out, clean_run, refined_run, tmp_path):
    command("refine", clean_run, data, "--out", out, "--split", 2).assert_refused("split 1")
    command("refine", refined_run, data, "--out", out).assert_refused("already refined")
    command("refine", clean_run, data, "--out", clean_run, "--resume").assert_refused("not a refined run")
    command("train", data, "--out", refined_run, "--resume").assert_refused("fastdil refine")

    edit_features(data.glob("features/*"), np.negative)
    other = tmp_path / "other"
    train(data, other, **TINY)
    command("refine", other, data, "--out", refined_run, "--resume").assert_refused("not a refined run")
    edit_text([other / "run.json"], lambda text: text.replace('"epochs": 2', '"epochs": 3'))
    command("refine", other, data, "--out", out).assert_refused("has not finished")
    assert not out.exists()
