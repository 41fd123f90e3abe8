"""`prepare`, `train` and `predict`, as the guide shows them."""

import csv
from itertools import pairwise

import numpy as np
from matplotlib import cbook, image

from tests.workflow.recordings.support import Lab, write, write_hapt_as_tables, write_video

SMALL_MODEL = ["--layers", 3, "--later-layers", 2, "--stages", 2, "--width", 16, "--learning-rate", 0.005]


def segments_in(path):
    with path.open(encoding="utf-8") as file:
        return [(float(row["start"]), float(row["end"]), row["label"]) for row in csv.DictReader(file)]


def test_raw_tables_become_segments_on_the_new_recordings_clock(command, tmp_path):
    random, intervals = np.random.default_rng(0), ["recording,start,end,label"]

    def record(path, start, first, last):
        moving = (first <= np.arange(60) / 10) & (np.arange(60) / 10 < last)
        pixels, noise = 900 + 4 * moving + random.normal(0, 0.3, 60), random.normal(5000, 800, 60)
        rows = [
            f"{start + 100 * i},{x:.2f},{y:.0f}" for i, (x, y) in enumerate(zip(pixels, noise, strict=True))
        ]
        return write(path, "\n".join(["time (ms),x,noise", *rows]))

    for name, first, last in [("a", 1, 3), ("b", 2.5, 5), ("c", 0.5, 2), ("d", 3, 4.5)]:
        record(tmp_path / "recordings" / f"{name}.csv", 0, first, last)
        intervals.append(f"{name},{first},{last},stand up")
    labels, data, run = (
        write(tmp_path / "labels.csv", "\n".join(intervals)),
        tmp_path / "data",
        tmp_path / "run",
    )
    command("train", tmp_path / "recordings", "--out", run).assert_refused("fastdil prepare")
    assert command("prepare", tmp_path / "recordings", "--labels", labels, "--out", data).status == 0
    assert command("train", data, "--out", run, "--epochs", 25, *SMALL_MODEL).status == 0
    new = record(tmp_path / "new.csv", 60_000, 1.7, 4.2)
    command("predict", run, new, "--out", tmp_path, "--format", "csv").assert_refused("choose another --out")
    assert command("predict", run, new, "--out", tmp_path / "results", "--format", "csv").status == 0
    starts, ends, names = zip(*segments_in(tmp_path / "results/new.csv"), strict=True)
    assert (starts[0], ends[-1], names) == (60, 66, ("background", "stand up", "background"))
    np.testing.assert_allclose(starts[1:], [61.7, 64.2], atol=0.11)  # a learned cut may be one row off


def test_hapt_as_a_lab_keeps_it_gives_the_original_labels(shared, tmp_path):
    lab, hapt = Lab(tmp_path), shared / "data/hapt"
    lab.empty()
    names = write_hapt_as_tables(hapt, lab.recordings, lab.labels, every=12)
    lab.prepare()
    for name in names:
        ours, theirs = (
            (folder / "groundTruth" / f"{name}.txt").read_text().split() for folder in (lab.out, hapt)
        )
        assert ours == theirs


def test_the_pretrained_model_finds_the_cuts_in_a_spliced_video(command, tmp_path):
    """Each clip is a pan across one part of a photograph. The model is downloaded on first use."""
    photograph = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    corners, random = {"face": (130, 170), "flag": (10, 0), "medals": (400, 290)}, np.random.default_rng(0)

    def splice(path, order, cuts):
        spans = [(start, end, name) for name, (start, end) in zip(order, pairwise(cuts), strict=True)]
        pictures = []
        for start, end, name in spans:
            way = np.linspace(*random.integers(0, 30, (2, 2)), round(10 * (end - start))).astype(int)
            pictures += [photograph[y : y + 160, x : x + 160] for y, x in way + corners[name]]
        write_video(path, pictures)
        return spans

    intervals = ["video,start,end,label"]
    for name, order, cuts in [
        ("a", ["face", "flag", "medals"], [0, 1.5, 3, 4]),
        ("b", ["medals", "face", "flag"], [0, 1, 2.5, 4]),
        ("c", ["flag", "medals", "face"], [0, 1.5, 2.5, 4]),
    ]:
        spans = splice(tmp_path / "videos" / f"{name}.mp4", order, cuts)
        intervals += [f"{name}.mp4,{start},{end},{label}" for start, end, label in spans]
    labels, data, run = (
        write(tmp_path / "labels.csv", "\n".join(intervals)),
        tmp_path / "data",
        tmp_path / "run",
    )
    truth = splice(tmp_path / "new.mp4", ["medals", "flag", "face"], [0, 1.9, 3.1, 5])
    for arguments in [
        ["prepare", tmp_path / "videos", "--labels", labels, "--out", data, "--fps", 2, "--folds", 1],
        ["train", data, "--out", run, "--epochs", 25, *SMALL_MODEL],
        ["predict", run, tmp_path / "new.mp4", "--out", tmp_path / "results", "--format", "csv"],
    ]:
        assert (outcome := command(*arguments)).status == 0, outcome.err
    found = segments_in(tmp_path / "results/new.csv")
    assert [label for *_, label in found] == [label for *_, label in truth]
    np.testing.assert_allclose([one[:2] for one in found], [one[:2] for one in truth], atol=0.5)
