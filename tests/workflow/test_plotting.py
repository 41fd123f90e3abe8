from itertools import combinations

import numpy as np
import pytest
from matplotlib.image import imread

from fastdil.workflow.plotting import class_colours, plot
from fastdil.workflow.training import train
from tests.workflow.support import TEST, TINY, copy_folder, edit_text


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
