import csv

import av
import pytest
from pympi import Elan

from fastdil.workflow.data.record import Clock
from fastdil.workflow.results.formats import timed_text
from tests.workflow.recordings.support import Lab, write

AWKWARD = ["=1+1", "<b>&amp;</b>", "{\\an8}a-->b", 'é,"x"', "-down", "a;=1+1", 'a;"@b', "'=1"]


def write_timed(path, *arguments):
    write(path, timed_text(path, *arguments))


def segments(labels, frames=2):
    return [
        {"start": frames * i, "end": frames * (i + 1), "label": label, "confidence": 0.5}
        for i, label in enumerate(labels)
    ]


def test_times_are_seconds_on_the_recordings_clock(tmp_path):
    for suffix in ("csv", "srt", "eaf"):
        found = segments(["sit down", "walk"], 10)
        write_timed(tmp_path / f"a.{suffix}", found, Clock(3599, 15), tmp_path / "raw" / "a.mp4")
    assert (tmp_path / "a.csv").read_text() == (
        "start,end,label,confidence\n3599.0,3599.666667,sit down,0.5\n3599.666667,3600.333333,walk,0.5\n"
    )
    assert (tmp_path / "a.srt").read_text() == (
        "1\n00:59:59,000 --> 00:59:59,667\nsit down\n\n2\n00:59:59,667 --> 01:00:00,333\nwalk\n\n"
    )
    document = Elan.Eaf(str(tmp_path / "a.eaf"))
    expected = [(3599000, 3599667, "sit down"), (3599667, 3600333, "walk")]
    assert document.get_annotation_data_for_tier("fastdil") == expected
    assert document.media_descriptors[0]["RELATIVE_MEDIA_URL"] == "./raw/a.mp4"


def test_a_player_shows_names_as_text(tmp_path):
    write_timed(tmp_path / "a.srt", segments(AWKWARD), Clock(0, 1))
    with av.open(str(tmp_path / "a.srt")) as container:
        styled = [cue.ass.decode() for packet in container.demux() if packet.size for cue in packet.decode()]
    assert [line.split(",", 8)[8].replace("\u2060", "") for line in styled] == AWKWARD
    assert not any("{\\" in line for line in styled)


def test_a_spreadsheet_sees_no_formula(tmp_path):
    write_timed(tmp_path / "a.csv", segments([*AWKWARD, "-1"]), Clock(0, 1))
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    assert labels == ["'=1+1", *AWKWARD[1:4], "'-down", "a;'=1+1", "a;'\"@b", "''=1", "-1"]
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        assert not [cell for row in csv.reader(file, delimiter=";") for cell in row if cell[:1] in "=+-@"]


@pytest.mark.parametrize("suffix", ["csv", "eaf"])
def test_results_can_serve_as_labels(tmp_path, suffix):
    lab = Lab(tmp_path)
    lab.labels = lab.path / "results"
    for name in "ab":
        write_timed(lab.labels / f"{name}.{suffix}", segments(AWKWARD), Clock(0, 16))
    lab.prepare(fps=16)
    assert lab.runs() == [(name, 2) for name in AWKWARD]
