import csv
import json
import shutil

import numpy as np
import pytest
import torch

from fastdil import MS_TCN2, MultiStageModel, SegmentationLoss
from fastdil.workflow import training
from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.fitting.trainer import reseed
from fastdil.workflow.models import recipe_for, settings_for
from fastdil.workflow.segmenter import load_run
from fastdil.workflow.training import train
from tests.workflow.support import (
    FRAMES,
    TEST,
    TINY,
    TINY_FLAGS,
    TRAIN,
    assert_same_weights,
    checkpoint,
    contents,
    edit_features,
    poison,
    predicted_names,
)


@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("asformer", 1_134_476),
        ("ms-tcn", 800_396),
        ("ms-tcn++", 997_836),
        ("ms-tcn++sh", 662_566),
        ("ss-tcn", 297_491),
    ],
)
def test_default_models_have_the_papers_sizes(model, count):
    backbone = recipe_for(settings_for(model)).build(2048, 19)
    assert sum(parameter.numel() for parameter in backbone.parameters()) == count


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model ms-tcn --stages 3 --layers 2", lambda: MultiStageModel(3, 2, 8, 6, 4)),
        (
            "--model ms-tcn --layers 3 --later-layers 1 --dual-layers",
            lambda: MultiStageModel(4, 3, 8, 6, 4, num_layers_later=1, dual_layers=True),
        ),
        (
            "--model ss-tcn --layers 5 --max-dilation 2",
            lambda: MultiStageModel(1, 5, 8, 6, 4, max_dilation=2),
        ),
        (
            "--model ms-tcn++sh --layers 2 --later-layers 1 --dual-form paper --pass-features",
            lambda: MS_TCN2(2, 1, 3, 8, 6, 4, share_refinement=True, dual_form="paper", pass_features=True),
        ),
        (
            "--stages 1 --layers 2 --causal --kernel-size 2",
            lambda: MS_TCN2(2, 1, 0, 8, 6, 4, causal=True, kernel_size=2),
        ),
    ],
)
def test_ablations_build_the_model_they_name(command, data, out, flags, expected):
    assert command("train", data, "--out", out, "--width", 8, "--epochs", 1, *flags.split()).status == 0
    model, x = expected().eval(), torch.randn(1, 6, 40)
    model.load_state_dict(checkpoint(out)["model"])
    torch.testing.assert_close(load_run(out).backbone(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({}, SegmentationLoss()),
        ({"loss": "ce"}, SegmentationLoss(0)),
        ({"loss": "kl", "smoothing": 5.0}, SegmentationLoss(5.0, smoothing_term="kl")),
        ({"tau": 0.2, "smoothing": 5.0, "sample_rate": 3}, SegmentationLoss(5.0, 0.2)),
    ],
)
def test_a_batch_is_one_adam_step_on_the_chosen_loss(data, out, options, loss):
    options = {**TINY, "epochs": 1, "batch_size": 5, "dropout": 0.0, **options}
    train(data, out, **options)
    reseed(0)
    model, step = MS_TCN2(3, 2, 1, 8, 6, 4, dropout=0.0), options.get("sample_rate", 1)
    x, target = torch.full((5, 6, 90), torch.nan), torch.zeros(5, 90, dtype=torch.long)
    for row, name in enumerate(TRAIN):
        x[row, :, : FRAMES[name]] = torch.from_numpy(np.load(data / "features" / f"{name}.npy"))
        target[row, : FRAMES[name]] = torch.from_numpy(DataFolder(data).labels(name))
    lengths = [len(range(0, FRAMES[name], step)) for name in TRAIN]
    value = loss(model(x[..., ::step], lengths=lengths), target[:, ::step], lengths=lengths)
    value.backward()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    assert checkpoint(out)["history"][0]["loss"] == pytest.approx(value.item(), rel=1e-5)
    saved = checkpoint(out)["optimizer"]
    torch.testing.assert_close(saved["state"], optimizer.state_dict()["state"], rtol=1e-4, atol=1e-7)
    assert saved["param_groups"][0]["lr"] == 5e-4
    assert len(predicted_names(out / "predictions" / "x")) == FRAMES["x"]


def test_it_learns_and_reports_the_last_epoch(data, out):
    before = torch.get_rng_state()
    scores = train(data, out, **{**TINY, "epochs": 20}, learning_rate=0.01)
    assert scores["Acc"] > 85
    assert scores == evaluate(data, out) == json.loads((out / "scores.json").read_text())
    rows = list(csv.DictReader((out / "log.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == list(range(1, 21))
    assert float(rows[-1]["loss"]) < float(rows[0]["loss"]) / 2
    assert torch.equal(torch.get_rng_state(), before)


def test_the_seed_decides_the_weights_and_the_test_videos_do_not(data, out, clean_run, tmp_path):
    edit_features([data / "features" / f"{name}.npy" for name in TEST], np.negative)
    train(data, out, **TINY)
    assert_same_weights(out, clean_run)
    train(data, tmp_path / "other", seed=1, **TINY)
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path / "other", clean_run)


def test_all_splits_are_trained_and_averaged(command, data, out, clean_run):
    outcome = command("train", data, "--out", out, "--split", "all", *TINY_FLAGS)
    mean = (evaluate(data, out, split=1)["Acc"] + evaluate(data, out, split=2)["Acc"]) / 2
    assert outcome.out.split()[-12:-6:5] == ["mean", f"{mean:.2f}"]
    assert_same_weights(out / "split_1", clean_run)


def test_each_split_that_is_named_is_trained(command, data, out, clean_run):
    for part in ("train", "test"):
        shutil.copy(data / f"splits/{part}.split2.bundle", data / f"splits/{part}.split3.bundle")
    table = command("train", data, "--out", out, "--split", 3, "--split", 1, *TINY_FLAGS).out
    assert [line.split()[0] for line in table.splitlines()[2:]] == ["split_1", "split_3", "mean", "deviation"]
    assert_same_weights(out / "split_1", clean_run)
    train(data, out, split=[1, 2], resume=True, device="cpu")
    assert list(json.loads((out / "scores.json").read_bytes())) == [
        "split_1",
        "split_2",
        "split_3",
        "mean",
        "deviation",
    ]


def test_a_fault_in_a_later_split_stops_the_first(command, data, out):
    (data / "splits" / "train.split2.bundle").unlink()
    command("train", data, "--out", out, "--split", "all", *TINY_FLAGS).assert_refused("train.split2.bundle")
    assert not out.exists()


@pytest.mark.parametrize("name", ["50salads", "50_Salads"])
def test_50salads_is_sampled_as_in_the_official_code(command, data, out, name):
    (note,) = command("train", data.rename(data.with_name(name)), "--out", out, *TINY_FLAGS).notes
    assert "--sample-rate 2" in note
    assert load_run(out).run.settings.sample_rate == 2


@pytest.mark.parametrize("value", [np.nan, np.inf, np.float64(1e300)])
def test_non_finite_features_are_named_and_leave_the_last_checkpoint(command, data, out, clean_run, value):
    train(data, out, **TINY)
    poison(data / "features" / "c.npy", value)
    command("train", data, "--out", out, "--resume", "--epochs", 4).assert_refused("c.npy", "frame 8")
    assert_same_weights(out, clean_run)


def test_a_non_finite_loss_names_its_video(command, data, out):
    edit_features([data / "features" / "d.npy"], lambda x: np.sign(x) * np.float32(3e38))
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused(
        "non-finite loss on d in epoch 1", "new --out"
    )
    assert not (out / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--epochs 0",
        "--dropout 1",
        "--learning-rate nan",
        "--kernel-size 4",
        "--layers 48",
        "--stages 1000000",
        "--sample-rate 100000000000000000000",
        "--width 100000000000000",
        "--stages 999 --later-layers 20",
        "--patience 3",
        "--causal --model asformer",
        "--window-form paper",
        "--validation 1.5",
        "--validation nowhere",
        "--init nowhere",
        "--seed 1 --seed 1",
        "--jobs 0",
        "--split 1 --split 1",
        "--split all --split 1",
        "--split 1 --split none",
        "--stages 2 --model ss-tcn",
        "--key-ratio 100 --model asformer --boundaries",
        "--device quantum",
    ],
)
def test_impossible_settings_are_refused(command, data, out, flags):
    command("train", data, "--out", out, *flags.split()).assert_refused(flags.split()[0])
    assert not out.exists()


def test_running_out_of_memory_gets_a_message(command, monkeypatch, data, out):
    monkeypatch.setattr(training, "backbone_trainer", lambda *arguments: torch.empty(10**17))
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused("out of memory", "--width")
    assert not contents(out)


def test_features_that_are_saved_again_stop_the_run_with_a_message(
    command, monkeypatch, data, out, clean_run
):
    learn, saved = training.BackboneTask._batch, {path: np.load(path) for path in data.glob("features/*")}

    def while_saving(*arguments):
        for path in saved:
            path.write_bytes(b"")  # as `np.save` begins; reading a mapping of it would kill the process
        return learn(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(training.BackboneTask, "_batch", while_saving)
        command("train", data, "--out", out, *TINY_FLAGS).assert_refused(".npy", "changed while in use")
    for path, features in saved.items():
        np.save(path, features)
    train(data, out, resume=True, device="cpu")
    assert_same_weights(out, clean_run)
