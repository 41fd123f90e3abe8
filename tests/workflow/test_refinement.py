import json
import shutil

import numpy as np
import pytest
import torch

from fastdil.intervals import runs_of
from fastdil.workflow import folds, refinement
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.prediction import predict
from fastdil.workflow.refinement import refine
from fastdil.workflow.segmenter import centred_backbone, load_backbone, load_run
from fastdil.workflow.training import cross_validate, train
from tests.processes import torchrun
from tests.workflow.support import (
    CLASSES,
    STORED,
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


def test_each_video_is_shown_by_backbones_that_never_saw_it(monkeypatch, data, out, clean_run):
    trained, shown, build, view = [], [], folds.backbone_trainer, refinement.RefinerTask._view

    def recording_trainer(run, videos, *rest):
        trained.append({video.name for video in videos})
        return build(run, videos, *rest)

    def recording_view(task, sample, x):
        shown.append((task.videos[sample].name, task.snapshots[sample][-1](x)[0], x))
        return view(task, sample, x)

    monkeypatch.setattr(folds, "backbone_trainer", recording_trainer)
    monkeypatch.setattr(refinement.RefinerTask, "_view", recording_view)
    refine(clean_run, data, out, **TINY_REFINER)
    assert {name for name, _, _ in shown} == set(TRAIN)
    model = load_run(clean_run).backbone
    for name, logits, x in shown:
        (number,) = (number for number, seen in enumerate(trained, 1) if name not in seen)
        model.load_state_dict(torch.load(out / "folds" / f"fold_{number}_epoch_2.model"))
        torch.testing.assert_close(logits, model(x)[-1, 0])


def test_a_linear_map_is_recovered_even_from_channels_that_repeat():
    weight, bias = torch.randn(3, 5), torch.randn(3, 1)
    videos = [torch.randn(4, frames)[[0, 1, 2, 3, 3]] for frames in (40, 7, 30)]
    linear = folds.fit_linear((x, weight @ x + bias) for x in videos[:2])
    found = torch.nn.functional.conv1d(videos[2], *linear)
    torch.testing.assert_close(found, weight @ videos[2] + bias, rtol=0, atol=1e-4)


def test_the_frame_head_starts_as_the_backbone_and_the_order_counts_each_video_once(data, out, clean_run):
    refine(clean_run, data, out, class_head=True, **TINY_REFINER)
    segmenter = load_run(out)
    logits, features = segmenter.backbone(
        torch.from_numpy(np.load(data / "features" / "x.npy"))[None], return_features=True
    )
    torch.testing.assert_close(
        segmenter.refiner.frame_head.classifier(features), logits[-1], rtol=0, atol=0.02
    )
    assert segmenter.refiner.order.counts.sum() == 4 * len(TRAIN)


@pytest.mark.parametrize(("frames", "ratio"), [(100, 5 / 25), (10, 39 / 25)])
def test_classes_are_corrected_only_if_the_folds_find_too_many_segments(
    monkeypatch, data, out, clean_run, frames, ratio
):
    def regular(fold, x):
        labels = torch.arange(x.shape[2]) // frames % 2
        return torch.nn.functional.one_hot(labels, 4).T.float(), torch.randn(8, x.shape[2])

    monkeypatch.setattr(folds.FoldBackbone, "__call__", regular)
    refine(clean_run, data, out, **TINY_REFINER)
    monkeypatch.undo()
    refine(clean_run, data, out, resume=True, epochs=3, device="cpu")
    segmenter = load_run(out)
    assert segmenter.run.segment_ratio == ratio
    assert (segmenter.refiner.class_head is not None) == (ratio > 1)


def test_shifted_boundaries_stay_within_a_fifth_of_the_shorter_neighbour():
    draft = runs_of(np.repeat([0, 1, 2, 0], [100, 10, 4, 50]))
    moves = np.stack([refinement.shifted(draft).starts - draft.starts for _ in range(100)])
    assert [sorted(set(column)) for column in moves.T] == [[0], [-2, -1, 0, 1, 2], [0], [0]]


def test_a_model_file_is_refined_as_its_run_would_be(command, data, out, tmp_path):
    train(data, tmp_path / "run", causal=True, sample_rate=2, **TINY)
    refine(tmp_path / "run", data, tmp_path / "expected", **TINY_REFINER)
    path = tmp_path / "epoch-2.model"
    torch.save(dict(checkpoint(tmp_path / "run")["model"]), path)
    flags = "--causal", "--sample-rate", 2, "--fold-epochs", 2, *FLAGS
    command("refine", path, data, "--out", out, *flags, "--epochs", 1)
    command("refine", path, data, "--out", out, "--resume", *FLAGS)
    assert_same_weights(out, tmp_path / "expected")
    assert contents(out / "predictions") == contents(tmp_path / "expected" / "predictions")

    other = tmp_path / "other"
    command("refine", path, data, "--out", other, *flags, "--split", "all").assert_refused("test videos")
    command("refine", tmp_path / "run", data, "--out", other, "--sample-rate", 3).assert_refused("its own")
    edit_features(data.glob("features/*"), lambda x: x[:4])
    command("refine", path, data, "--out", other, *flags).assert_refused("is for 6 features")
    assert not other.exists()


@pytest.mark.parametrize("part", ["class_head", "offset_head", "frame_head"])
def test_a_head_and_both_attentions_can_be_left_out(command, data, out, clean_run, part):
    off = [f"--no-{name}" for name in (part.replace("_", "-"), "frame-attention", "segment-attention")]
    command("refine", clean_run, data, "--out", out, *off, *FLAGS, "--epochs", 1, "--fold-epochs", 1)
    refiner = load_run(out).refiner
    assert getattr(refiner, part) is refiner.decoder[0].to_frames is refiner.decoder[1].to_segments is None


def test_what_cannot_work_is_refused_before_any_fold(monkeypatch, command, data, out, clean_run):
    monkeypatch.setattr(folds, "backbone_trainer", lambda *_: pytest.fail("a fold began"))
    for flag in ("--width", "--frame-width", "--folds"):
        command("refine", clean_run, data, "--out", out, flag, 10**6).assert_refused(
            f"{flag} must be at most"
        )
    command("refine", clean_run, data, "--out", out, "--no-class-head", "--no-offset-head").assert_refused(
        "head"
    )

    monkeypatch.setattr(refinement, "MAX_SEGMENTS", 90)  # only a test video is longer
    monkeypatch.setattr(refinement, "_draft", lambda logits: runs_of(np.arange(logits.shape[1])))
    command("refine", clean_run, data, "--out", out).assert_refused(
        "y.take.2.npy: the backbone finds 95 segments"
    )
    assert not list(out.glob("[!.]*"))


def test_a_fine_tuned_run_whose_start_has_gone_is_refused_at_once(command, data, out, clean_run, tmp_path):
    start = copy_folder(clean_run, tmp_path / "start")
    train(data, tmp_path / "tuned", init=start, epochs=1, device="cpu")
    shutil.rmtree(start)
    command("refine", tmp_path / "tuned", data, "--out", out).assert_refused("was fine-tuned from", start)
    assert not out.exists()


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


def test_a_refined_run_of_0_2_mixes_in_the_backbone_only_when_told(data, tmp_path, refined_run):
    stored = copy_folder(STORED / "format-2", tmp_path / "stored")
    run, x = stored / "refined", np.load(data / "features/x.npy")
    assert [load_run(one).refiner.backbone_share for one in (run, refined_run)] == [0, 0.5]
    before = load_run(run).predict(x).probabilities
    refine(stored / "backbone", data, run, resume=True, backbone_share=0.5, device="cpu")
    assert_same_weights(run, STORED / "format-2/refined")
    assert not np.array_equal(load_run(run).predict(x).probabilities, before)


def test_a_finished_run_is_scored_again_without_its_folds(data, out, clean_run, refined_run):
    shutil.rmtree(copy_folder(refined_run, out) / "folds")
    refine(clean_run, data, out, resume=True, device="cpu")
    assert not (out / "folds").exists()
    assert contents(out / "predictions") == contents(refined_run / "predictions")


def test_every_split_of_a_cross_validation_is_refined(command, data, out, tmp_path):
    cross_validate(data, tmp_path / "backbones", sample_rate=2, **TINY)
    outcome = command(
        "refine", tmp_path / "backbones", data, "--out", out, "--split", "all", "--batch-size", 2, *FLAGS
    )
    for prefix, folder in (("", out), ("backbone, ", tmp_path / "backbones")):
        stored = json.loads((folder / "scores.json").read_bytes())
        assert list(stored) == ["split_1", "split_2", "mean", "deviation"]
        assert stored["mean"] == pytest.approx(evaluate(data, folder, split="all"))
        for name, scores in stored.items():
            row = [*f"{prefix}{name}".split(), *(f"{value:.2f}" for value in scores.values())]
            assert row in [line.split() for line in outcome.out.splitlines()]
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


def test_a_large_mean_costs_a_refined_run_with_patience_no_accuracy(data, out, tmp_path):
    found = {}
    edit_features(data.glob("features/*"), lambda x: np.round(x * 8) / 2**16)  # exact beside 48
    for offset in (0, 48):
        edit_features(data.glob("features/*"), lambda x, offset=offset: x + np.float32(offset))
        run, options = tmp_path / f"run{offset}", {**TINY, "validation": 0.2, "patience": 5}
        train(data, run, standardize=True, **options)
        train(data, run, resume=True, **options)
        refine(run, data, out / run.name, **TINY_REFINER)
        x = torch.from_numpy(np.load(data / "features/x.npy"))
        mean = checkpoint(run)["task"]["standardizer.mean"]
        for path in (out / run.name / "backbone.pt", out / run.name / "folds/fold_1_epoch_2.model"):
            backbone = load_backbone(load_run(run).run, torch.load(path), path)
            torch.testing.assert_close(
                centred_backbone(load_run(run).run, backbone)[1], mean, atol=1e-4, rtol=0
            )
        found[offset] = [load_run(one).predict(x).probabilities for one in (run, out / run.name)]
        found[offset].append(checkpoint(out / run.name)["history"][-1]["loss"])
    torch.testing.assert_close(found[48], found[0], rtol=0, atol=5e-3)
