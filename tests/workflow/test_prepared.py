"""Training on a folder that `prepare` made, and labelling new recordings."""

import json

import numpy as np
import pytest

from fastdil import load_run
from fastdil.workflow.training import train
from tests.workflow.recordings.support import INTERVALS, Lab, sensor_table, write
from tests.workflow.support import STORED, TINY, TINY_FLAGS, contents, copy_folder, predicted_names


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """With a run in `run/`. Read only."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.prepare(folds=1, differences=True)
    train(lab.out, lab.path / "run", **{**TINY, "epochs": 30}, learning_rate=0.02, sample_rate=2)
    return lab


def test_prepared_data_is_standardised_unless_that_is_turned_off(command, lab, out):
    assert load_run(lab.path / "run").run.settings.standardize
    command("train", lab.out, "--out", out, "--no-standardize", *TINY_FLAGS)
    assert not load_run(out).run.settings.standardize


def test_a_new_recording_is_treated_like_the_training_data_on_its_own_clock(command, lab, out, tmp_path):
    run, table = lab.path / "run", write(out / "new.tsv", sensor_table(start=60).replace(",", "\t"))
    command("predict", run, lab.out, "--out", tmp_path / "known", "--probabilities")
    for _ in range(2):  # its own table of results is no recording
        assert command("predict", run, out, "--out", out, "--format", "csv", "--probabilities").status == 0
    assert contents(out).keys() == {"new.tsv", "new", "new.csv", "new.probabilities.npy", "time_budgets.csv"}
    assert predicted_names(out / "new") == predicted_names(tmp_path / "known/a")
    expected = np.load(tmp_path / "known/a.probabilities.npy")
    for found in (np.load(out / "new.probabilities.npy"), load_run(run).predict(table).probabilities):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    rows = [line.split(",") for line in (out / "new.csv").read_text().splitlines()[1:]]
    assert (float(rows[0][0]), float(rows[-1][1])) == (60, 61)


def test_what_does_not_fit_the_run_is_refused_before_anything_is_written(command, lab, out, tmp_path):
    run, good = lab.path / "run", write(tmp_path / "good.csv", sensor_table())
    other = write(tmp_path / "other.csv", sensor_table().replace("x,y", "x,z"))
    command("predict", run, good, other, "--out", out).assert_refused(other, "y")
    command("predict", run, good, "--out", tmp_path, "--format", "csv").assert_refused(
        good, "not a prediction"
    )
    faster = Lab(tmp_path / "faster")
    faster.prepare(folds=1, differences=True, fps=20)
    command("predict", run, faster.out, "--out", out).assert_refused("prepared with fps 20")
    command("train", faster.out, "--out", run, "--resume").assert_refused("prepared with fps 20")
    assert not out.exists()


def test_recordings_where_a_data_folder_belongs_point_to_prepare(command, lab, out, clean_run):
    for path in (lab.recordings, lab.recordings / "a.csv"):
        command("train", path, "--out", out).assert_refused(path, "fastdil prepare")
        command("predict", clean_run, path, "--out", out).assert_refused("a.csv", "fastdil prepare")


def test_a_stored_run_still_labels_a_recording(command, lab, out):
    stored = STORED / "format-2"
    command("predict", stored / "prepared", lab.recordings / "a.csv", "--out", out, "--segments")
    found, expected = (json.loads(path.read_bytes()) for path in (out / "a.json", stored / "prepared-a.json"))
    assert found == [pytest.approx(segment, abs=2e-4) for segment in expected]


def test_durations_are_at_the_prepared_rate(command, lab, out):
    for name in "ab":  # each lasts 1 s, but would last 0.67 at 15 fps
        write(out / name, (lab.out / f"groundTruth/{name}.txt").read_text())
    data = copy_folder(lab.out, out / "data")
    write(data / "splits/test.split1.bundle", "a\nb\n")
    outcome = command("eval", data, out, "--duration-limit", 0.9)
    assert (">= 0.9 s" in outcome.out, outcome.notes) == (True, [])


def test_predict_advises_no_option_that_only_prepare_has(command, lab, out, tmp_path):
    table = write(tmp_path / "new.csv", sensor_table().replace(",1,", ",one,", 1))
    outcome = command("predict", lab.path / "run", table, "--out", out)
    outcome.assert_refused(table, "is not a number", "like the run's training recordings")
    assert " --" not in outcome.err


@pytest.mark.parametrize("labels", [INTERVALS, "time,behaviour\n0,walk\n0.1,sit\n"])
def test_labels_among_the_recordings_are_left_out(command, lab, out, tmp_path, labels):
    write(tmp_path / "new/labels.csv", labels)
    write(tmp_path / "new/c.csv", sensor_table().replace("\n", ",walk\n").replace("walk", "label", 1))
    outcome = command("predict", lab.path / "run", tmp_path / "new", "--out", out)
    assert (contents(out).keys(), "labels.csv" in outcome.notes[0]) == ({"c", "time_budgets.csv"}, True)
