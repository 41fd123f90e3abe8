from itertools import combinations

import numpy as np
import pytest
from matplotlib.image import imread

from fastdil.workflow.figures.style import class_colours
from fastdil.workflow.plotting import plot
from fastdil.workflow.prediction import predict
from fastdil.workflow.training import train
from tests.workflow.recordings.support import Lab, sensor_table, write
from tests.workflow.support import CLASSES, TEST, TINY, copy_folder, edit_text


def test_bars_show_each_segment_in_its_legend_colour(data, clean_run, tmp_path):
    figure = plot(data, [clean_run, data / "groundTruth"], tmp_path / "plot.png", fps=10)
    assert [axes.get_title("left") for axes in figure.axes] == TEST
    axes, (legend,) = figure.axes[0], figure.legends
    assert [label.get_text() for label in axes.get_yticklabels()] == ["ground truth", "run", "groundTruth"]
    assert axes.get_xlim() == pytest.approx((0, 7))
    names = [text.get_text().split()[1] for text in legend.get_texts()]
    colours = dict(zip(names, (patch.get_facecolor() for patch in legend.get_patches()), strict=True))
    truth = (data / "groundTruth" / "x.txt").read_text(encoding="utf-8").split()[::14]
    bar = axes.collections[0]
    np.testing.assert_allclose(bar.get_facecolors(), [colours[name] for name in truth])
    np.testing.assert_allclose([path.vertices[:, 0].min() for path in bar.get_paths()], np.arange(5) * 1.4)
    pixels = imread(tmp_path / "plot.png")
    assert all((abs(pixels - colour).max(2) < 0.01).mean() > 0.01 for colour in colours.values())


def test_48_classes_have_colours_far_apart():
    assert min(np.linalg.norm(np.subtract(a, b)) for a, b in combinations(class_colours(48, [0]), 2)) > 0.1


def test_names_are_drawn_as_text(command, data, tmp_path):
    edit_text(
        [data / "mapping.txt", *data.glob("groundTruth/*")], lambda text: text.replace("cut", r"$\bad{$")
    )
    predictions = copy_folder(data / "groundTruth", tmp_path / r"_$\worse$")
    assert command("plot", data, predictions, "--out", tmp_path / "plot.svg", "--video", "a").status == 0
    picture = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert r"1 $\bad{$" in picture
    assert r"_$\worse$" in picture


@pytest.mark.parametrize(
    ("name", "flags", "phrase"),
    [("plot", [], ".png"), ("plot.png", ["--video", "z"], "z.txt"), ("plot.png", ["--fps", 0], "--fps")],
)
def test_bad_requests_write_nothing(command, data, clean_run, out, name, flags, phrase):
    command("plot", data, clean_run, "--out", out / name, *flags).assert_refused(phrase)
    assert not out.exists()


def test_a_run_is_shown_on_its_own_split(command, data, out, tmp_path):
    train(data, out, split=2, **TINY)
    for videos in (None, ["a.txt", "c"]):
        figure = plot(data, [data / "groundTruth", out], tmp_path / "plot.svg", videos=videos)
        assert [axes.get_title("left") for axes in figure.axes] == ["a", "c"]
    assert "split_2" in command("eval", data, out).out
    command("eval", data, out, "--split", 1).assert_refused(out, "of split 2")


def test_a_format_whose_program_is_missing_gets_a_message(command, monkeypatch, data, clean_run, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    command("plot", data, clean_run, "--out", tmp_path / "plot.pgf").assert_refused("plot.pgf", "not found")
    assert list(tmp_path.iterdir()) == [data]


def spans_of(bar):
    return np.array([[path.vertices[:, 0].min(), path.vertices[:, 0].max()] for path in bar.get_paths()])


def test_a_time_range_cuts_the_bars_and_the_legend(command, data, tmp_path):
    figure = plot(data, [data / "groundTruth"], tmp_path / "plot.svg", videos=["x"], fps=10, start=1, end=2)
    assert figure.axes[0].get_xlim() == pytest.approx((1, 2))
    np.testing.assert_allclose(spans_of(figure.axes[0].collections[0]), [[1, 1.4], [1.4, 2]])
    assert len(figure.legends[0].get_texts()) == 2
    refusal = command("plot", data, data / "groundTruth", "--out", tmp_path / "no.svg", "--start", 500)
    refusal.assert_refused("x runs from 0 to 70 frames")


@pytest.mark.parametrize("option", [{"probabilities": True}, {"segments": True}, {"format": "csv", "fps": 5}])
def test_confidence_is_drawn_from_whatever_predict_wrote(data, clean_run, out, tmp_path, option):
    predict(clean_run, data, tmp_path / "exact", probabilities=True)
    expected = np.load(tmp_path / "exact/x.probabilities.npy").max(0)
    predict(clean_run, data, out, **option)
    (curve,) = plot(data, [out], tmp_path / "plot.svg", videos=["x"], confidence=True).axes[0].patches
    tops, _, baseline = curve.get_data()
    drawn = (baseline - tops) / 0.86
    assert drawn.mean() == pytest.approx(expected.mean(), abs=1e-4)
    assert "probabilities" not in option or drawn == pytest.approx(expected, abs=1e-6)


def test_confidence_that_was_not_written_is_asked_for(command, data, clean_run, out):
    command("plot", data, clean_run, "--out", out / "p.svg", "--confidence").assert_refused("--probabilities")


def test_prepared_and_new_recordings_are_drawn_on_their_own_clocks(tmp_path):
    lab = Lab(tmp_path / "lab")
    lab.prepare(unlabelled="ignore")
    train(lab.out, tmp_path / "run", **TINY)
    for source in (lab.recordings / "a.csv", write(tmp_path / "new.csv", sensor_table(30, start=100))):
        predict(tmp_path / "run", source, tmp_path / source.stem, format="csv")
    (axes,) = plot(lab.out, [tmp_path / "a"], tmp_path / "plot.svg", videos=["a.csv"]).axes
    np.testing.assert_allclose(spans_of(axes.collections[0]), [[0.2, 0.5], [0.5, 0.8]])
    (axes,) = plot(lab.out, [tmp_path / "new"], tmp_path / "plot.svg").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["new"]
    assert axes.get_xlim() == pytest.approx((100, 103))


def test_the_confusion_plot_shows_a_class_that_is_never_found(data, tmp_path):
    wrong = copy_folder(data / "groundTruth", tmp_path / "wrong")
    edit_text(wrong.iterdir(), lambda text: text.replace("cut", "pour"))
    right, confused = plot(data, [data / "groundTruth", wrong], tmp_path / "plot.png", confusion=True).axes
    np.testing.assert_allclose(right.images[0].get_array(), 100 * np.eye(4))
    np.testing.assert_allclose(confused.images[0].get_array(), 100 * np.eye(4)[[0, 3, 2, 3]])
    assert [label.get_text() for label in confused.get_yticklabels()] == CLASSES
    assert {text.get_position(): text.get_text() for text in confused.texts}[1, 1] == "0"
