import csv
import json
import subprocess
import sys

import pytest

from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.training import train
from tests.workflow.support import FRAMES, TINY, copy_folder, edit_text, write_lines

KEYS = ["F1@10", "F1@25", "F1@50", "Edit", "Acc"]


@pytest.fixture
def predictions(data, tmp_path):
    """The truth, but for `x`, whose first 14 frames of background are called `cut`."""
    for name in FRAMES:
        names = (data / "groundTruth" / f"{name}.txt").read_text(encoding="utf-8").split()
        names[:14] = ["cut"] * 14 if name == "x" else names[:14]
        write_lines(tmp_path / "predictions" / name, ["### Frame level recognition: ###", " ".join(names)])
    return tmp_path / "predictions"


def table_of(outcome):
    return {row["name"]: row for row in csv.DictReader(outcome.out.splitlines())}


def test_json_is_one_object_with_the_five_scores(command, data, predictions):
    scores = json.loads(command("eval", data, predictions, "--json").out)
    assert list(scores) == KEYS
    assert scores["Acc"] == pytest.approx(100 * (165 - 14) / 165)


def test_eval_loads_neither_torch_nor_matplotlib(data, predictions):
    arguments = [sys.executable, "-X", "importtime", "-m", "fastdil", "eval", data, predictions]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "rapidfuzz" in loaded
    assert not loaded & {"torch", "matplotlib", "scipy"}
    assert "91.52" in result.stdout


def test_each_video_and_each_group_of_durations_gets_its_scores(command, data, predictions):
    options = ["--json", "--per-video", "--by-duration", "--fps", 1]
    scores = json.loads(command("eval", data, predictions, *options).out)
    assert scores["videos"]["x"]["Acc"] == pytest.approx(80)
    assert scores["durations"] == {"60 to 90 s": scores["videos"]["x"], ">= 90 s": dict.fromkeys(KEYS, 100)}


def test_background_classes_can_be_named(command, data, predictions):
    assert evaluate(data, predictions, background=["background", "cut"])["F1@50"] == 100
    assert evaluate(data, predictions, background=[""]) != evaluate(data, predictions)
    command("eval", data, predictions, "--background", "SIL").assert_refused("mapping.txt", "'SIL'")


def test_all_splits_are_averaged(command, data, predictions, out):
    for split in (1, 2):
        copy_folder(predictions, out / f"split_{split}")
    scores = json.loads(command("eval", data, out, "--split", "all", "--json").out)
    assert scores["Acc"] == pytest.approx((evaluate(data, predictions)["Acc"] + 100) / 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", " \r\n") + "\r\n",
        lambda text: text.rstrip(),
        lambda text: text.split("\n")[1].replace(" ", "\n"),
    ],
    ids=["windows", "no final newline", "one name per line"],
)
def test_predictions_score_the_same_however_they_are_saved(data, predictions, change):
    clean = evaluate(data, predictions)
    edit_text(predictions.iterdir(), change)
    (predictions / "x").rename(predictions / "x.txt")
    assert evaluate(data, predictions) == clean


def test_a_few_surplus_frames_are_cut_with_one_notice(command, data, predictions):
    clean = evaluate(data, predictions)
    edit_text(predictions.iterdir(), lambda text: text.rstrip() + " pour" * 8)
    outcome = command("eval", data, predictions, "--json")
    assert json.loads(outcome.out) == clean
    assert len(outcome.notes) == 1


@pytest.mark.parametrize(
    ("names", "phrases"),
    [
        ("cut " * 35, ["35 frames", "has 70", "--sample-rate 2"]),
        ("cut " * 69 + "[red]\x1b[2J", ["frame 70", r"'[red]\x1b[2J'"]),
        ("", ["no labels"]),
    ],
)
def test_bad_predictions_are_refused(command, data, predictions, names, phrases):
    write_lines(predictions / "x", ["### Frame level recognition: ###", names])
    command("eval", data, predictions).assert_refused(predictions / "x", *phrases)


def test_a_missing_prediction_is_never_skipped(command, data, predictions):
    (predictions / "x").unlink()
    command("eval", data, predictions).assert_refused(predictions / "x", "No such file")


@pytest.mark.parametrize(("name", "split"), [*(("gtea", n) for n in (1, 2, 3, 4)), ("50salads", 1)])
def test_scores_are_those_of_the_official_evaluation(shared, name, split):
    folder = f"{name}/results/split_{split}"
    expected = json.loads((shared / "golden" / "scores.json").read_text())[folder]
    scores = evaluate(shared / "data" / name, shared / "data" / folder, split=split)
    assert scores == pytest.approx(expected, abs=1e-3)


def test_classes_are_scored_one_by_one(command, data, predictions):
    classes = json.loads(command("eval", data, predictions, "--json", "--per-class").out)["classes"]
    assert classes["background"]["Recall"] == pytest.approx(100 * (66 - 14) / 66)
    assert classes["cut"]["Precision"] == pytest.approx(100 * 33 / (33 + 14))
    assert "70.21" in command("eval", data, predictions, "--per-class").out


def test_folders_are_compared_in_one_table_whose_names_stay_text(command, data, predictions, out):
    for seed, source in enumerate([predictions, data / "groundTruth"]):
        copy_folder(source, out / f"seed_{seed}")
    arguments = ["eval", data, predictions, out, "--name", "=1+1", "--name", "a|*b*", "--format"]
    single, seeds = csv.DictReader(command(*arguments, "csv").out.splitlines())
    assert (single["name"], single["Acc"], single["Acc deviation"]) == ("'=1+1", "91.5152", "")
    assert float(seeds["Acc deviation"]) == pytest.approx(100 * 14 / 165 / 2**0.5, abs=1e-4)
    last = command(*arguments, "markdown").out.splitlines()[-1]
    assert last.startswith(r"| a\|\*b\* |")
    assert "| 95.76 ± 6.00 |" in last
    assert list(json.loads(command("eval", data, predictions, out, "--json").out)) == [
        str(predictions),
        str(out),
    ]


def test_runs_that_score_other_videos_are_not_compared(command, data, out, clean_run):
    train(data, out, split=2, **TINY)
    command("eval", data, clean_run, out).assert_refused(clean_run, out, "--split")


def test_a_cross_validation_stands_for_all_its_splits(command, data, predictions, out):
    copy_folder(predictions, out / "split_1")
    assert "lacks split 2" in command("eval", data, out).notes[0]
    copy_folder(predictions, out / "split_2")
    first = evaluate(data, out, split=1)["Acc"]
    assert evaluate(data, out)["Acc"] == pytest.approx((first + 100) / 2)
    assert list(json.loads(command("eval", data, out, "--json").out)) == KEYS
    rows = table_of(command("eval", data, out, "--format", "csv"))
    assert list(rows) == ["split_1", "split_2", "mean", "deviation"]
    assert float(rows["deviation"]["Acc"]) == pytest.approx((100 - first) / 2**0.5, abs=1e-4)
    named = table_of(command("eval", data, out, "--name", "ours", "--format", "csv"))
    assert named["ours"]["Acc deviation"] == rows["deviation"]["Acc"]

    for seed in (0, 1):
        copy_folder(out, predictions / f"seed_{seed}")
    seeds = table_of(command("eval", data, predictions, "--format", "csv"))
    assert float(seeds["deviation"]["Acc"]) == 0
    assert seeds["deviation over splits"]["Acc"] == rows["deviation"]["Acc"]


def test_macro_f1_and_the_classes_of_several_folders(command, data, predictions):
    arguments = ["eval", data, predictions, data / "groundTruth", "--name", "a", "--name", "b", "--per-class"]
    rows = table_of(command(*arguments, "--format", "csv"))
    background, cut = 200 * 52 / (52 + 66), 200 * 33 / (33 + 47)
    assert list(rows)[:4] == ["background: a", "background: b", "cut: a", "cut: b"]
    assert [float(rows[name]["Frame F1"]) for name in ("cut: a", "cut: b")] == [cut, 100]
    assert float(rows["a"]["Macro-F1"]) == pytest.approx((background + cut + 200) / 4, abs=1e-4)
    found = json.loads(command(*arguments, "--json").out)
    assert (found["a"]["classes"]["cut"]["Frame F1"], found["b"]["Macro-F1"]) == (cut, 100)
