"""Validation, several seeds, class weights, standardisation and fine-tuning."""

import csv
import statistics
from typing import get_args

import numpy as np
import pytest
import torch

from fastdil import MS_TCN2, MultiStageModel, SingleStageModel, load_run, score
from fastdil.workflow.data.folder import NO_SPLIT, DataFolder
from fastdil.workflow.data.record import Poses, Preparation, Record, write_record
from fastdil.workflow.data.videos import Video
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.models import recipe_for
from fastdil.workflow.models.mstcn import POSE_DEFAULTS
from fastdil.workflow.prediction import predict
from fastdil.workflow.runs.settings import Settings
from fastdil.workflow.training import pose_sample_rate, train
from tests.workflow.support import (
    FRAMES,
    TEST,
    TINY,
    TINY_FLAGS,
    as_flags,
    assert_same_weights,
    checkpoint,
    edit_features,
    edit_text,
    interrupt_write,
    write_lines,
)

# At this rate the validation scores rise and fall.
ERRATIC = {**TINY, "epochs": 40, "learning_rate": 0.1, "validation": 0.4, "patience": 2, "standardize": True}
STILL = {"epochs": 1, "learning_rate": 1e-12, "device": "cpu"}


def features_of(data, video):
    return np.load(data / "features" / f"{video}.npy")


def scores_on(run, data, videos):
    segmenter = load_run(run)
    predictions = [segmenter.predict(features_of(data, video)).labels for video in videos]
    return score(predictions, [DataFolder(data).labels(video) for video in videos], background=[0])


def logged_validation(run):
    rows = csv.DictReader((run / "log.csv").read_text().splitlines())
    return [{k.removeprefix("validation_"): float(v) for k, v in row.items() if "_" in k} for row in rows]


@pytest.mark.parametrize("choice", [0.4, "val", "val.split1.bundle"])
def test_validation_videos_are_scored_each_epoch_and_never_trained_on(data, out, tmp_path, choice):
    write_lines(data / "splits/val.split1.bundle", ["d.txt", "e.txt"])
    train(data, out, validation=choice, **TINY)
    assert len(logged_validation(out)) == 2
    assert logged_validation(out)[-1] == pytest.approx(scores_on(out, data, "de"), abs=1e-3)
    write_lines(data / "splits/train.split1.bundle", ["a", "b.v1.2", "c"])
    train(data, tmp_path / "without", **TINY)
    assert_same_weights(out, tmp_path / "without")


def test_test_videos_cannot_validate(command, data, out):
    command("train", data, "--out", out, "--validation", "test").assert_refused("also validation videos")


def test_patience_keeps_the_best_epoch_stops_early_and_resumes_exactly(
    monkeypatch, caplog, data, out, tmp_path
):
    scores = train(data, out, **ERRATIC)
    log = logged_validation(out)
    best = max(range(len(log)), key=lambda epoch: sum(log[epoch].values()))
    assert best + 3 == len(log) < 40
    assert scores_on(out, data, "de") == pytest.approx(log[best], abs=1e-3)
    assert scores == scores_on(out, data, TEST)
    assert "have finished" not in caplog.text

    interrupt_write(monkeypatch, 2 * len(log))  # the last checkpoint, one epoch after the best one's next
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "broken", **ERRATIC)
    for _ in range(2):
        assert train(data, tmp_path / "broken", resume=True, **ERRATIC) == scores
    assert logged_validation(tmp_path / "broken") == log
    assert_same_weights(tmp_path / "broken", out)


@pytest.mark.parametrize(
    ("removed", "flags", "videos"), [("*", [], 7), ("test*", [], 5), ("-", ["--split", "none"], 7)]
)
def test_a_run_needs_no_test_videos(command, data, out, tmp_path, removed, flags, videos):
    for path in list(data.glob(f"splits/{removed}")):
        path.unlink()
    outcome = command("train", data, "--out", out, *flags, *TINY_FLAGS)
    assert (outcome.status, outcome.out) == (0, "")
    assert len(load_run(out).run.train_videos) == videos
    assert train(data, out, resume=True, epochs=3, device="cpu") == {}
    assert len(predict(out, data, tmp_path / "labels", device="cpu")) == len(FRAMES)
    command("eval", data, out).assert_refused("no test videos")


@pytest.mark.parametrize("split", [[], ["--split", "all"]], ids=["one split", "all"])
def test_seeds_give_a_mean_and_deviation_and_survive_a_kill(
    command, monkeypatch, data, out, clean_run, tmp_path, split
):
    flags = [*split, "--seed", 0, "--seed", 1, "--seed", 2, *TINY_FLAGS]
    table = command("train", data, "--out", out, *flags).out
    assert_same_weights(out / "seed_0" / ("split_1" if split else ""), clean_run)
    each = [evaluate(data, out / f"seed_{seed}", split="all" if split else None)["Acc"] for seed in range(3)]
    assert len(set(each)) > 1
    assert table.split()[-7::6] == [f"{statistics.mean(each):.2f}", f"{statistics.stdev(each):.2f}"]
    assert f"{statistics.stdev(each):.2f}" in command("eval", data, out).out

    broken = tmp_path / "broken"
    interrupt_write(monkeypatch, 4)
    assert command("train", data, "--out", broken, *flags).status != 0
    command("eval", data, broken, *split).assert_refused("seed_0", "--resume")
    command("train", data, "--out", broken, *flags).assert_refused("--resume")
    assert command("train", data, "--out", broken, "--resume", *split, "--device", "cpu").out == table
    assert (broken / "scores.json").read_bytes() == (out / "scores.json").read_bytes()

    command("predict", out, data, "--out", tmp_path / "labels").assert_refused(out / "seed_0")
    train(data, out / "seed_1" / ("split_2" if split else ""), resume=True, epochs=3, device="cpu")
    assert not (out / "scores.json").exists()


def test_averaged_weights_are_kept_and_validated_and_resume_exactly(data, out, tmp_path):
    options = {**TINY, "batch_size": 5, "learning_rate": 0.05, "validation": 0.2, "average_weights": True}
    for epoch in range(1, 7):  # a step each
        train(data, out, resume=True, **options | {"epochs": epoch})
        last = checkpoint(out)["training_model"]
        if epoch <= 4:
            expected = last
        expected = {key: value.lerp(last[key], min(1, 4 / epoch)) for key, value in expected.items()}
    torch.testing.assert_close(checkpoint(out)["model"], expected)
    assert not any(map(torch.equal, expected.values(), last.values()))
    assert logged_validation(out)[-1] == pytest.approx(scores_on(out, data, "e"), abs=1e-3)
    train(data, tmp_path / "unbroken", **options | {"epochs": 6})
    assert_same_weights(out, tmp_path / "unbroken")


def test_poses_have_defaults_of_their_own_which_options_overrule(command, data, out):
    write_record(
        data,
        Record(
            Preparation("table", poses=next(one for one in get_args(Poses) if one != "raw")), {}, {}, {}, {}
        ),
    )
    (note,) = command("train", data, "--out", out, "--width", 4, "--epochs", 1, "--device", "cpu").notes
    assert ("--layers" in note, "--width" in note) == (True, False)
    assert vars(load_run(out).run.settings).items() >= (POSE_DEFAULTS | {"width": 4}).items()


@pytest.mark.parametrize(("fps", "brief", "rate"), [(10, 100, 3), (30, 50, 5), (30, 9, 1), (None, 100, 1)])
def test_poses_are_thinned_as_far_as_their_briefest_class_allows(tmp_path, fps, brief, rate):
    data = tmp_path / "data"
    (data / "groundTruth").mkdir(parents=True)
    (data / "mapping.txt").write_text("0 rest\n1 bite\n")
    (data / "groundTruth/a.txt").write_text("rest\n" * 200 + "<unlabelled>\n" + "bite\n" * brief)
    assert max(pose_sample_rate(DataFolder(data), NO_SPLIT, fps), 1) == rate


def test_noise_changes_training_and_resumes_exactly(data, out, tmp_path, clean_run):
    train(data, tmp_path / "unbroken", **TINY, noise=0.5)
    train(data, out, **TINY | {"epochs": 1}, noise=0.5)
    train(data, out, resume=True, epochs=TINY["epochs"], device="cpu")
    assert_same_weights(out, tmp_path / "unbroken")
    with pytest.raises(AssertionError):
        assert_same_weights(out, clean_run)


def test_class_weights_reach_the_loss(data, out, clean_run):
    videos = [Video("a", None, np.array([0] * 8 + [1] * 2 + [2, -100]))]
    criterion = recipe_for(Settings(class_weights=True)).criterion(videos, 4)
    assert criterion.weight.tolist() == [0.25, 1, 2, 1]
    train(data, out, class_weights=True, **TINY)
    assert checkpoint(out)["history"][0]["loss"] != checkpoint(clean_run)["history"][0]["loss"]


def test_unlabelled_frames_are_left_out_of_the_loss_and_the_scores(data, out):
    edit_text(data.glob("groundTruth/*"), lambda text: text.replace("background", "<unlabelled>"))
    edit_text([data / "groundTruth/a.txt"], lambda text: "<unlabelled>\n" * 60)
    scores = train(data, out, **{**TINY, "epochs": 15}, learning_rate=0.01)
    assert scores == evaluate(data, out) == scores_on(out, data, TEST)
    assert scores["Acc"] > 85
    assert checkpoint(out)["history"][-1]["accuracy"] > 75  # two fifths of the frames have no label


def test_standardised_runs_do_not_depend_on_units_and_take_raw_features(data, out, tmp_path):
    edit_features(data.glob("features/*"), lambda x: np.vstack([x[:5], np.ones_like(x[:1])]))
    train(data, tmp_path / "usual", standardize=True, **TINY)
    expected = load_run(tmp_path / "usual").backbone(torch.from_numpy(features_of(data, "x"))[None])
    scale, shift = np.array([[1e3, 1e-3, 1, 50, 2, 7], [5e3, 0, -20, 640, 0, 3]])[:, :, None]
    edit_features(data.glob("features/*"), lambda x: (x * scale + shift).astype(np.float32))
    train(data, out, standardize=True, **{**TINY, "epochs": 1})
    train(data, out, resume=True, epochs=2, device="cpu")
    x = torch.from_numpy(features_of(data, "x"))[None]
    x[:, 5] = 500  # it never varied in training
    torch.testing.assert_close(load_run(out).backbone(x), expected, rtol=0, atol=1e-4)
    train(data, tmp_path / "unbroken", standardize=True, **TINY)
    assert_same_weights(out, tmp_path / "unbroken")


@pytest.mark.parametrize("standardize", [False, True])
def test_fine_tuning_starts_as_the_trained_model(data, out, clean_run, standardize):
    train(data, out, init=clean_run, standardize=standardize, **STILL)
    torch.testing.assert_close(checkpoint(out)["model"], checkpoint(clean_run)["model"], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "fresh"),
    [
        (lambda data: edit_features(data.glob("features/*"), lambda x: x[:4]), ["PG.conv_1x1_in"]),
        (
            lambda data: edit_text(data.rglob("*.txt"), lambda text: text.replace("cut", "chop")),
            ["PG.conv_out", "Rs.0.conv_1x1", "Rs.0.conv_out"],
        ),
    ],
    ids=["features", "classes"],
)
def test_parts_that_do_not_fit_start_afresh_and_are_named(command, data, out, clean_run, change, fresh):
    change(data)
    (note,) = command("train", data, "--out", out, "--init", clean_run, "--seed", 1, *as_flags(STILL)).notes
    assert note.endswith("afresh: " + ", ".join(map(repr, fresh)))
    new, old = checkpoint(out)["model"], checkpoint(clean_run)["model"]
    changed = [key for key in new if new[key].shape != old[key].shape or not new[key].allclose(old[key])]
    assert changed == [f"{part}.{kind}" for part in fresh for kind in ("weight", "bias")]


def test_an_official_file_with_other_classes_can_be_fine_tuned(data, out, tmp_path):
    model = MultiStageModel(2, 2, 8, 6, 9)
    torch.save(model.state_dict(), tmp_path / "a.model")
    train(data, out, init=tmp_path / "a.model", **STILL)
    (tmp_path / "a.model").unlink()
    train(data, out, resume=True, epochs=2, device="cpu")
    torch.testing.assert_close(
        load_run(out).backbone.stages[0].layers.state_dict(), model.stages[0].layers.state_dict()
    )


def test_fine_tuning_does_not_test_on_what_the_first_run_learnt(command, data, out, clean_run):
    command("train", data, "--out", out, "--init", clean_run, "--split", 2).assert_refused("trained on a,")
    command("train", data, "--out", out, "--init", clean_run, "--model", "ms-tcn").assert_refused(
        "none of its"
    )
    assert not out.exists()


def test_boundaries_can_be_added_to_a_trained_model_and_dropped_again(data, out, clean_run, tmp_path):
    train(data, out, init=clean_run, boundaries=True, standardize=True, **STILL)
    train(data, tmp_path / "plain", init=out, boundaries=False, **STILL)
    assert load_run(tmp_path / "plain").run.settings.standardize
    weights = [checkpoint(run)["model"] for run in (tmp_path / "plain", clean_run)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize("records_its_options", [False, True])
def test_options_overrule_the_file_that_is_fine_tuned(command, data, out, tmp_path, records_its_options):
    weights = MS_TCN2(3, 2, 1, 8, 6, 4).state_dict()
    torch.save(weights if records_its_options else dict(weights), tmp_path / "a.model")
    outcome = command("train", data, "--out", out, "--init", tmp_path / "a.model", "--causal", "--epochs", 1)
    assert load_run(out).run.settings.causal
    assert "--causal" not in outcome.err


def test_stages_that_are_added_to_a_lone_one_are_as_deep(data, out, tmp_path):
    torch.save(SingleStageModel(3, 8, 6, 4).state_dict(), tmp_path / "a.model")
    train(data, out, init=tmp_path / "a.model", stages=4, **STILL)
    assert [len(stage.layers) for stage in load_run(out).backbone.stages] == [3, 3, 3]


def test_a_shared_stage_starts_from_the_first_of_the_unshared(data, out, tmp_path):
    model = MS_TCN2(3, 2, 2, 8, 6, 4, causal=True)
    torch.save(model.state_dict(), tmp_path / "a.model")
    train(data, out, init=tmp_path / "a.model", model="ms-tcn++sh", **STILL)
    shared = load_run(out)
    assert shared.run.settings.causal
    torch.testing.assert_close(shared.backbone.Rs[1].state_dict(), model.Rs[0].state_dict())
