"""The run folder: resuming, never overwriting, and opening old ones."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from itertools import product

import numpy as np
import pytest

from fastdil.workflow import runs
from fastdil.workflow.fitting import plans
from fastdil.workflow.training import cross_validate, train
from tests.workflow.support import (
    STORED,
    TINY,
    TINY_FLAGS,
    assert_same_weights,
    checkpoint,
    contents,
    copy_folder,
    edit_features,
    edit_text,
    interrupt_write,
    poison,
    write_lines,
)


def zero_a_tensor(content):
    archive = zipfile.ZipFile(io.BytesIO(content))
    values = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    return content.replace(values[:256], bytes(256), 1)


@pytest.mark.parametrize("write", range(1, 9))
def test_resuming_after_any_write_ends_like_an_unbroken_run(monkeypatch, data, out, clean_run, write):
    interrupt_write(monkeypatch, write)
    with pytest.raises(KeyboardInterrupt):
        train(data, out, **TINY)
    train(data, out, resume=True, **TINY)
    assert_same_weights(out, clean_run)
    assert contents(out).keys() == contents(clean_run).keys()
    assert contents(out / "predictions") == contents(clean_run / "predictions")
    assert len((out / "log.csv").read_text().splitlines()) == 3


def test_resuming_after_a_kill_ends_like_an_unbroken_run(command, data, out, tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "fastdil",
        "train",
        data,
        "--out",
        out,
        *TINY_FLAGS,
        "--epochs",
        "99999",
    ]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out / "checkpoint.pt").exists():
            time.sleep(0.01)
        second = command("train", data, "--out", out, "--resume")
        process.kill()
    second.assert_refused(out, "another process")
    epochs = len(checkpoint(out)["history"]) + 2
    assert command("train", data, "--out", out, "--resume", "--epochs", epochs, "--device", "cpu").status == 0
    train(data, tmp_path / "unbroken", **{**TINY, "epochs": epochs})
    assert_same_weights(out, tmp_path / "unbroken")


def test_a_resumed_cross_validation_keeps_its_settings(monkeypatch, data, out, tmp_path):
    expected = cross_validate(data, tmp_path / "unbroken", **TINY)
    interrupt_write(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        cross_validate(data, out, **TINY)
    assert cross_validate(data, out, resume=True, device="cpu") == expected
    assert_same_weights(out / "split_2", tmp_path / "unbroken" / "split_2")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("", "--resume"),
        ("--split all --resume", "single split"),
        ("--resume --width 16", "--width 8"),
        ("--resume --split 2", "split 1"),
        ("--resume --epochs 1", "epoch 2"),
    ],
)
def test_a_run_is_never_overwritten(command, data, out, clean_run, flags, phrase):
    copy_folder(clean_run, out)
    command("train", data, "--out", out, *flags.split()).assert_refused(out, phrase)
    assert contents(out) == contents(clean_run)


@pytest.mark.parametrize("flags", ["", "--resume", "--split all"])
def test_a_folder_of_other_files_is_left_alone(command, data, out, flags):
    write_lines(out / "log.csv", ["mine"])
    command("train", data, "--out", out, *flags.split()).assert_refused(out, "neither empty nor a run")
    assert contents(out) == {"log.csv": b"mine\n"}


@pytest.mark.parametrize(
    ("name", "old", "new", "phrase"),
    [
        ("mapping.txt", "cut", "chop", "class 1 is 'chop'"),
        ("splits/train.split1.bundle", "a.txt", "", "other videos"),
    ],
)
def test_resuming_on_other_data_is_refused(command, data, out, clean_run, name, old, new, phrase):
    copy_folder(clean_run, out)
    edit_text([data / name], lambda text: text.replace(old, new))
    command("train", data, "--out", out, "--resume").assert_refused(data / name, phrase)


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("run.json", lambda text: json.dumps({**json.loads(text), "format": 4}).encode(), "upgrade"),
        ("run.json", lambda text: text[:50], "damaged"),
        ("checkpoint.pt", lambda content: content[:-100], "truncated"),
        ("checkpoint.pt", zero_a_tensor, "checksums"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(command, data, out, clean_run, tmp_path, name, change, phrase):
    path = copy_folder(clean_run, tmp_path / "run") / name
    path.write_bytes(change(path.read_bytes()))
    command("predict", path.parent, data, "--out", out).assert_refused(path, phrase)


@pytest.mark.parametrize(("version", "name"), [*product((1, 2, 3), ("backbone", "refined")), (2, "asformer")])
def test_stored_runs_still_predict_and_resume(command, data, out, tmp_path, version, name):
    # These were trained on `write_data`. They stand for users' runs, so they are never regenerated.
    stored = copy_folder(STORED / f"format-{version}", tmp_path / "stored")
    command("predict", stored / name, data, "--out", out, "--segments", "--device", "cpu")
    found, expected = (json.loads(path.read_bytes()) for path in (out / "x.json", stored / f"{name}-x.json"))
    assert found == [pytest.approx(segment, abs=2e-4) for segment in expected]

    epochs = len(checkpoint(stored / name)["history"]) + 1
    start = ["train"] if name != "refined" else ["refine", stored / "backbone"]
    assert command(*start, data, "--out", stored / name, "--resume", "--epochs", epochs).status == 0
    assert len(checkpoint(stored / name)["history"]) == epochs
    assert json.loads((stored / name / "run.json").read_bytes())["format"] == runs.FORMAT


def test_an_interrupted_extension_leaves_nothing_to_score(command, monkeypatch, data, out, clean_run):
    copy_folder(clean_run, out)
    interrupt_write(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        train(data, out, resume=True, epochs=9)
    assert not (out / "predictions").exists()
    for path in (out, out / "predictions"):
        command("eval", data, path).assert_refused(out, "has not finished")
    command("plot", data, out, "--out", out / "plot.png").assert_refused(out, "has not finished")


def test_a_run_that_appears_meanwhile_is_not_adopted(monkeypatch, data, out, clean_run):
    score = plans.score_run

    def overtaken(*arguments):
        shutil.copytree(clean_run, out / "split_2", dirs_exist_ok=True)
        return score(*arguments)

    monkeypatch.setattr(plans, "score_run", overtaken)
    with pytest.raises(ValueError, match="split_2: another run"):
        cross_validate(data, out, **TINY)
    assert contents(out / "split_2") == contents(clean_run)


def test_a_refused_cross_validation_loses_nothing(command, data, out):
    cross_validate(data, out, **TINY)
    before = contents(out), contents(out / "split_1")
    command("train", data, "--out", out, "--resume").assert_refused("--split all")
    command("train", data, "--out", out / "split_1", "--resume", "--width", 16).assert_refused("--width 8")
    assert (contents(out), contents(out / "split_1")) == before
    train(data, out / "split_2", resume=True, epochs=3)
    command("train", data, "--out", out, "--resume", "--split", "all").assert_refused("split_2", "epoch 3")
    assert contents(out / "split_1") == before[1]


@pytest.mark.parametrize("way", ["from outside", "from inside", "through a link"])
def test_extending_one_split_removes_the_mean_until_all_are_resumed(monkeypatch, data, out, way):
    cross_validate(data, out, **TINY)
    split = out / "split_2"
    if way == "from inside":
        monkeypatch.chdir(split)
        split = "."
    elif way == "through a link":
        split.symlink_to(split.rename(out.with_name("elsewhere")))
    scores = train(data, split, resume=True, epochs=3, device="cpu")
    assert not (out / "scores.json").exists()
    cross_validate(data, out, resume=True, epochs=3, device="cpu")
    assert json.loads((out / "scores.json").read_bytes())["split_2"] == scores


@pytest.mark.parametrize("text", ["my notes", '{"mean": 1}', '{"split_1": 1}', '["split_1", "mean"]'])
def test_other_scores_beside_a_run_are_left_alone(data, out, text):
    write_lines(out / "scores.json", [text])
    train(data, out / "split_1", **TINY)
    assert (out / "scores.json").read_text().strip() == text


def test_other_contents_under_the_same_names_are_refused(command, data, out, clean_run, tmp_path):
    copy_folder(clean_run, out)
    edit_features(data.glob("features/*"), lambda x: x.T.astype(np.float64))  # the same values
    edit_features([data / "features" / "d.npy"], np.negative)
    command("train", data, "--out", out, "--resume", "--epochs", 3).assert_refused("d.npy", "differs")
    edit_text([data / "groundTruth" / "c.txt"], lambda text: text.replace("cut", "pour"))
    command("refine", out, data, "--out", tmp_path / "refined").assert_refused("c.txt", "differs")
    assert contents(out) == contents(clean_run)


@pytest.mark.parametrize("name", ["features/b.v1.2.npy", "features/e.npy", "groundTruth/e.txt"])
def test_one_changed_value_of_a_training_or_validation_video_is_refused(command, data, out, name):
    train(data, out, validation=0.2, **TINY)
    if name.endswith(".npy"):
        poison(data / name, 0.0, frame=3)  # between the frames that a fingerprint reads
    else:
        edit_text([data / name], lambda text: text.replace("cut", "pour", 1))
    command("train", data, "--out", out, "--resume", "--epochs", 3).assert_refused(data / name, "differs")


def test_a_file_may_be_repaired_before_the_first_checkpoint(command, data, out, clean_run):
    path = data / "features" / "c.npy"
    sound = path.read_bytes()
    poison(path, frame=0)
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused(path)
    path.write_bytes(sound)
    train(data, out, resume=True, device="cpu")
    assert_same_weights(out, clean_run)


def test_resuming_leaves_the_users_own_files_among_the_predictions(data, out, clean_run):
    own = {"notes.txt": b"mine", "x.backup": (clean_run / "predictions/x").read_bytes()}
    copy_folder(clean_run, out)
    for name, content in own.items():
        (out / "predictions" / name).write_bytes(content)
    write_lines(data / "splits/test.split1.bundle", ["x.txt"])
    train(data, out, resume=True, epochs=3, device="cpu")
    assert contents(out / "predictions") == own | {"x": (out / "predictions/x").read_bytes()}


def test_a_full_disk_is_one_message_and_keeps_the_last_checkpoint(command, monkeypatch, data, out, clean_run):
    class Full(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > 5000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(content)

    copy_folder(clean_run, out)
    usual = type(out).open
    monkeypatch.setattr(
        type(out),
        "open",
        lambda path, mode="r", *a, **k: Full(path, "x") if mode == "xb" else usual(path, mode, *a, **k),
    )
    command("train", data, "--out", out, "--resume", "--epochs", 3).assert_refused(
        "checkpoint.pt", "No space"
    )
    assert_same_weights(out, clean_run)
