"""What `predict`, `plot` and `export` make of a folder that holds a run for each split."""

import numpy as np
import pytest

from fastdil import load_run
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.plotting import plot
from fastdil.workflow.prediction import predict
from fastdil.workflow.training import cross_validate, train
from tests.workflow.support import CLASSES, TINY, contents, copy_folder, predicted_names, write_data


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    cross_validate(write_data(folder / "data"), folder / "folds", validation=0.2, learning_rate=0.02, **TINY)
    return folder / "folds"


def test_each_recording_is_labelled_by_the_split_that_held_it_out(command, folds, data, out):
    (note,) = command("predict", folds, data, "--out", out).notes
    assert "4 recordings are labelled by the split that held them out" in note
    assert contents(out) == contents(folds / "split_1/predictions") | contents(folds / "split_2/predictions")
    assert evaluate(data, out, split="all") == evaluate(data, folds)
    assert predict(folds, data, out / "one", split=2) == [out / "one/a", out / "one/c"]


def test_a_new_recording_gets_the_mean_of_all_splits(folds, data, out):
    new = (data / "features/x.npy").rename(data / "new.npy")
    predict(folds, new, out, probabilities=True)
    first, second = (load_run(folds / f"split_{n}").predict(new).probabilities for n in (1, 2))
    assert abs(first - second).max() > 0.01
    np.testing.assert_allclose(np.load(out / "new.probabilities.npy"), (first + second) / 2, atol=1e-6)
    assert predicted_names(out / "new") == [CLASSES[label] for label in (first + second).argmax(0)]


def test_splits_that_take_other_input_are_not_averaged(command, folds, data, out, tmp_path):
    copy_folder(folds / "split_1", tmp_path / "mixed/split_1")
    train(data, tmp_path / "mixed/split_2", split=2, sample_rate=2, **TINY)
    command("predict", tmp_path / "mixed", data, "--out", out).assert_refused("sampling", "--split")


def test_export_asks_which_split(command, folds, out):
    command("export", folds, "--out", out / "model.onnx").assert_refused("2 splits", "--split")


@pytest.mark.parametrize("name", ["predict", "eval", "plot", "export"])
def test_a_repeated_split_does_not_mean_the_last(command, folds, data, out, name):
    arguments = {
        "predict": [folds, data, "--out", out],
        "eval": [data, folds],
        "plot": [data, folds, "--out", out / "a.svg"],
        "export": [folds, "--out", out / "model.onnx"],
    }
    command(name, *arguments[name], "--split", 1, "--split", 2).assert_refused("only one --split")


def test_plots_show_the_test_videos_of_every_split(folds, data, clean_run, tmp_path):
    def titles(*predictions, **options):
        return [
            axes.get_title("left") for axes in plot(data, predictions, tmp_path / "a.svg", **options).axes
        ]

    assert titles(folds, data / "groundTruth") == ["a", "c", "x", "y.take.2"]
    assert titles(folds, videos=["x", "a"]) == ["x", "a"]
    assert titles(folds, split=2) == ["a", "c"]
    assert titles(folds, clean_run) == ["x", "y.take.2"]
    (axes,) = plot(data, [folds], tmp_path / "a.svg", confusion=True).axes
    assert sum(int(label.get_text()) for label in axes.child_axes[0].get_yticklabels()) == 60 + 90 + 70 + 95


def test_learning_curves_are_the_logs_of_all_runs(command, folds, data, clean_run, tmp_path):
    figure = plot(data, [folds, clean_run], tmp_path / "a.svg", learning_curve=True)
    lines = {axes.get_title("left"): axes.get_lines() for axes in figure.axes}
    assert [len(lines[title]) for title in ("training loss", "validation F1@50")] == [3, 2]
    log = np.loadtxt(folds / "split_2/log.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(lines["training loss"][1].get_xydata(), log[:, :2])
    refusal = command("plot", data, data / "groundTruth", "--out", tmp_path / "b.svg", "--learning-curve")
    refusal.assert_refused("holds no run")
