import csv

import numpy as np
import pytest

from fastdil.workflow.data.record import Clock
from fastdil.workflow.prediction import predict
from fastdil.workflow.results.writer import ResultWriter
from tests.workflow.support import TEST, interrupt_write

HEADER = "recording,label,seconds,share,bouts,mean_bout,first_onset"


def write(out, video, labels, clock, formats=()):
    writer = ResultWriter(out, ["rest", "sit_up", "=run"], {"sit_up": "sit up"}, False, False, formats)
    with writer.writing([video]):
        writer.write(video, np.array(labels), np.ones((3, len(labels))), clock)
    return (out / "time_budgets.csv").read_text().splitlines()


def test_time_budgets_have_a_row_for_each_recording_and_class(out):
    assert write(out, "b", [0, 0, 1, 1, 1, 0, 1, 1], Clock(60, 2)) == [
        HEADER,
        "b,rest,1.5,0.375,2,0.75,60.0",
        "b,sit up,2.5,0.625,2,1.25,61.0",
        "b,'=run,0.0,0.0,0,,",
    ]


def test_the_table_describes_the_predictions_that_the_folder_holds(out):
    write(out, "b", [0], Clock(0, 1))
    write(out, "a", [0], Clock(0, 1))
    lines = write(out, "b", [0, 0], Clock(0, 1))
    assert lines[1::3] == ["a,rest,1.0,1.0,1,1.0,0.0", "b,rest,2.0,1.0,1,2.0,0.0"]
    (out / "a").unlink()
    assert write(out, "b", [1], None) == [HEADER]


def test_a_pause_in_the_clock_has_no_segment_and_no_time(out):
    lines = write(out, "a", [1, 1, 1, 0, 1, 1], Clock(0, 1, ((2, 5),)), ["csv"])
    assert lines[1:3] == ["a,rest,0.0,0.0,0,,", "a,sit up,3.0,1.0,2,1.5,0.0"]
    assert (out / "a.csv").read_text().splitlines()[1:] == ["0.0,2.0,sit up,1.0", "5.0,6.0,sit up,1.0"]


def test_predict_writes_the_table_and_keeps_an_edited_one(command, clean_run, data, out):
    arguments = ["predict", clean_run, data, "--out", out, "--fps", 10]
    command(*arguments)
    rows = list(csv.DictReader((out / "time_budgets.csv").read_text(encoding="utf-8").splitlines()))
    seconds = [sum(float(row["seconds"]) for row in rows if row["recording"] == name) for name in TEST]
    assert seconds == pytest.approx([7, 9.5])
    (out / "time_budgets.csv").write_text("mine")
    command(*arguments).assert_refused("time_budgets.csv", "edited")
    new = (data / "features/x.npy").rename(data / "time_budgets.npy")
    command("predict", clean_run, new, "--out", out, "--fps", 1, "--format", "csv").assert_refused("rename")


@pytest.mark.parametrize("number", range(1, 6))
def test_no_kill_makes_a_result_look_edited(clean_run, data, out, monkeypatch, number):
    arguments = clean_run, data / "features/x.npy", out
    predict(*arguments, format="csv", fps=1)
    with monkeypatch.context() as patch:
        interrupt_write(patch, number)
        with pytest.raises(KeyboardInterrupt):
            predict(*arguments, format="csv", fps=2)
    predict(*arguments, format="csv", fps=10)
    assert (out / "x.csv").read_text(encoding="utf-8").splitlines()[-1].split(",")[1] == "7.0"
