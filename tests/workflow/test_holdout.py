"""What validates, tests or is held out of a fold has not been trained on."""

import json

import pytest

from fastdil import load_run
from fastdil.workflow import folds
from fastdil.workflow.data.record import Preparation, Record, write_record
from fastdil.workflow.refinement import refine
from fastdil.workflow.training import cross_validate, train
from tests.workflow.support import TINY, TINY_FLAGS, TINY_REFINER, checkpoint, edit_text, write_lines

MICE = {"a": "1", "b.v1.2": "2", "c": "3", "d": "1", "e": "2", "x": "4", "y.take.2": "4"}


def group(data, groups):
    write_record(data, Record(Preparation("array"), {}, {}, {}, {}, groups=groups))


@pytest.fixture
def fold_runs(monkeypatch):
    """The epochs and the videos of each fold."""
    seen, build = [], folds.backbone_trainer

    def noted(run, videos, *rest):
        seen.append((run.settings.epochs, {video.name for video in videos}))
        return build(run, videos, *rest)

    monkeypatch.setattr(folds, "backbone_trainer", noted)
    return seen


@pytest.mark.parametrize(
    ("share", "expected"), [(0.2, {"c"}), (0.6, {"b.v1.2", "c", "e"}), (0.99, {"b.v1.2", "c", "e"})]
)
def test_a_share_for_validation_is_of_whole_groups(data, out, share, expected):
    group(data, MICE)
    train(data, out, validation=share, **TINY)
    assert set(load_run(out).run.validation_videos) == expected


def test_validation_that_cannot_keep_the_groups_apart_is_reported(command, data, out):
    group(data, dict.fromkeys(MICE, "1"))
    command("train", data, "--out", out, "--validation", 0.2).assert_refused("only one video or group")
    write_lines(data / "splits/val.split1.bundle", ["e.txt"])
    (note,) = command("train", data, "--out", out, "--validation", "val", *TINY_FLAGS).notes
    assert "'1' also train" in note


def test_the_refiners_folds_hold_out_whole_groups_also_when_resumed(fold_runs, data, out, clean_run):
    group(data, MICE)
    refine(clean_run, data, out, **TINY_REFINER | {"folds": 4, "epochs": 1})
    assert [{*"123"} - {MICE[name] for name in videos} for _, videos in fold_runs] == [{"1"}, {"2"}, {"3"}]
    (data / "prepared.json").unlink()
    (out / "folds/fold_1_epoch_2.model").unlink()
    refine(clean_run, data, out, resume=True, epochs=2, device="cpu")
    assert fold_runs[3:] == fold_runs[:1]


def test_each_splits_folds_train_as_long_as_its_own_backbone(command, fold_runs, data, out, tmp_path):
    runs, erratic = tmp_path / "runs", {"epochs": 40, "learning_rate": 0.1, "validation": 0.4, "patience": 2}
    cross_validate(data, runs, **TINY | erratic)
    first, second = (len(checkpoint(runs / f"split_{split}")["history"]) for split in (1, 2))
    assert first != second
    command("refine", runs, data, "--out", out).assert_refused("several splits", "--split all")
    refine(runs, data, out, split="all", **TINY_REFINER | {"epochs": 1})
    assert [epochs for epochs, _ in fold_runs] == [first, first, second, second]


@pytest.mark.parametrize("recorded", [True, False], ids=["format 3", "format 2"])
def test_a_test_video_cannot_be_learnt_by_way_of_another_run(command, data, out, tmp_path, recorded):
    first, between = tmp_path / "first", tmp_path / "between"
    train(data, first, **TINY)
    write_lines(data / "splits/train.split3.bundle", ["d.txt", "e.txt"])
    train(data, between, split=3, init=first, epochs=1, device="cpu")
    if recorded:
        first.rename(tmp_path / "moved")
    else:
        edit_text([between / "run.json"], lambda text: json.dumps(json.loads(text) | {"ancestors": []}))
    command("train", data, "--out", out, "--init", between, "--split", 2).assert_refused(
        first, "on a, a test"
    )
    outcome = command("train", data, "--out", out, "--init", between, "--validation", 0.2, "--epochs", 1)
    assert any("the validation video e" in note for note in outcome.notes)
