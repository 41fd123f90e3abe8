"""When a table's rows were recorded."""

import numpy as np
import pytest

from fastdil.workflow.data.record import Clock, read_clocks
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import INTERVALS, RUNS_OF_A, write


def table(header, times):
    return f"{header},x\n" + "".join(f"{time},{i % 7}\n" for i, time in enumerate(times))


def record(lab, header, times):
    for name in "ab":
        write(lab.recordings / f"{name}.csv", table(header, times))


def test_whole_numbers_need_a_unit(lab):
    record(lab, "timestamp", range(1000))
    with pytest.raises(InputError, match=r"goes from 0 to 1, in an unknown unit.*--time-unit"):
        lab.prepare()
    preparation = lab.prepare(time_unit="ms").preparation
    assert (preparation.fps, lab.runs()[:2]) == (1000, [("background", 200), ("sit_down", 300)])


def test_a_unit_that_is_not_known_is_not_taken_for_seconds(lab):
    record(lab, "Time (weeks)", np.arange(10) / 10)
    with pytest.raises(InputError, match="unknown unit"):
        lab.prepare(time_column="Time (weeks)")


def test_a_run_takes_whole_seconds_only_at_the_rate_that_it_knows(lab):
    reader = RecordingReader(lab.prepare().preparation)
    with pytest.raises(InputError, match="unknown unit"):
        reader.read(write(lab.path / "new.csv", "time,x,y\n0,1,1\n1,2,2\n2,1,1\n"))


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("Time (h)", [0, 0.25, 0.5]),
        ("time_hours", [0, 0.25, 0.5]),
        ("Time (days)", [0, 1 / 96, 1 / 48]),
        ("time (hh:mm)", ["0:00", "0:15", "0:30"]),
    ],
)
def test_hours_are_hours(lab, header, times):
    record(lab, header, times)
    lab.prepare("file,start,end,label\na,900,1800,walk\nb,0,900,walk\n")
    assert lab.runs() == [("background", 1), ("walk", 1), ("background", 1)]


def test_a_rising_temperature_is_a_feature_beside_the_time(lab):
    record(lab, "T,time", [f"{20 + i / 4},{i / 10}" for i in range(10)])
    assert lab.prepare().preparation.columns == ["T", "x"]
    assert lab.runs() == RUNS_OF_A


def test_a_lone_t_that_rises_unevenly_is_refused(lab):
    record(lab, "T", [20.5, 20.5, 20.6, 21.4, 21.4, 21.5, 22, 22, 23.1, 23.2])
    with pytest.raises(InputError, match="could be the clock or a measurement"):
        lab.prepare(fps=10)
    assert lab.prepare(fps=10, time_column="").preparation.columns == ["T", "x"]


STAMPS = {
    "jitter": np.sort(np.arange(3000) / 50 + np.random.default_rng(0).normal(0, 0.005, 3000)),
    "slight jitter": np.arange(3000) / 50 + np.random.default_rng(0).normal(0, 0.002, 3000),
    "late": np.sort(np.arange(3000) / 50 + np.random.default_rng(1).exponential(0.01, 3000)),
    **{f"bursts of {n}": np.arange(3000) // n * n / 50 + np.arange(3000) % n / 1000 for n in (2, 5, 25)},
}


@pytest.mark.parametrize("times", STAMPS.values(), ids=STAMPS)
def test_uneven_stamps_give_the_true_rate_and_every_row(lab, times):
    record(lab, "time", (times - times[0]).round(4))
    assert lab.prepare().preparation.fps == 50
    assert lab.features()[0].tolist() == [i % 7 for i in range(3000)]


def test_a_clock_that_is_coarser_than_its_rows_gives_their_rate(lab):
    record(lab, "time", (np.arange(1200) / 120).round(2))
    assert lab.prepare().preparation.fps == pytest.approx(120, abs=0.2)


def test_a_row_for_each_of_two_sensors_is_refused(lab):
    record(lab, "time", [0, *np.repeat(np.arange(1, 10) / 10, 2), 1])
    with pytest.raises(InputError, match="keep one row for each time"):
        lab.prepare()


@pytest.mark.parametrize("has_empty_rows", [False, True])
def test_a_pause_is_unlabelled(lab, has_empty_rows):
    gap = "".join(f"{i / 10},\n" for i in range(10, 3010)) * has_empty_rows
    before, after = (table("time", np.arange(start, start + 10) / 10) for start in (0, 3010))
    for name in "ab":
        write(lab.recordings / f"{name}.csv", before + gap + after.split("\n", 1)[1])
    preparation = lab.prepare(INTERVALS.replace("b,0,1", "b,0,302")).preparation
    assert lab.runs() == [*RUNS_OF_A, ("<unlabelled>", 3000), ("background", 10)]
    assert lab.runs("b") == [("walk", 10), ("<unlabelled>", 3000), ("walk", 10)]
    clock = RecordingReader(preparation).read(lab.recordings / "a.csv").clock
    assert clock == read_clocks(lab.out)["a"] == Clock(0, 10, ((10, 3010),))


def test_a_days_pause_is_refused(lab):
    record(lab, "time", [i / 10 + 86400 * (i >= 5000) for i in range(10_000)])
    with pytest.raises(InputError, match=r"line 5002: follows a pause of 86400 s.*split the file there"):
        lab.prepare()


def test_rows_without_a_clock_can_be_resampled(lab, caplog):
    record(lab, "frame", range(30))
    lab.prepare(fps=15)
    assert "labels end within its first 50%; check that 15 rows are a second" in caplog.text
    lab.out = lab.path / "resampled"
    preparation = lab.prepare(fps=10, row_fps=30).preparation
    assert lab.runs() == RUNS_OF_A
    np.testing.assert_allclose(lab.features()[0], (np.arange(30) % 7).reshape(10, 3).mean(1), rtol=1e-6)
    features, clock = RecordingReader(preparation).read(lab.recordings / "a.csv")
    assert (features.tolist(), clock) == (lab.features().tolist(), Clock(0, 10))


def test_a_time_column_is_not_overruled(lab):
    with pytest.raises(InputError, match="has a time column, so --row-fps does not apply"):
        lab.prepare(row_fps=30)


MIDNIGHT = [f"2024-02-29 23:59:59.{i}" for i in range(6, 10)] + [f"2024-03-01 00:00:00.{i}" for i in range(6)]


def dated_labels(zone=""):
    rows = [("a", 2, 5, "sit down"), ("a", 5, 8, "walk"), ("b", 0, 9, "walk")]
    lines = (f"{name},{MIDNIGHT[i]}{zone},{MIDNIGHT[j]}{zone},{label}\n" for name, i, j, label in rows)
    return "file,start,end,label\n" + "".join(lines)


@pytest.mark.parametrize("time_from_start", [False, True])
@pytest.mark.parametrize(
    ("header", "times", "zone"),
    [
        ("time", MIDNIGHT, ""),
        ("time", [time.replace(" ", "T") + "+00:00" for time in MIDNIGHT], "Z"),
        ("time", [f"{time} UTC" for time in MIDNIGHT], "Z"),
        ("date,time", [time.replace(" ", ",") for time in MIDNIGHT], ""),
    ],
    ids=["dates", "T and a zone", "UTC", "a column of days"],
)
def test_labels_may_be_dates_like_the_clock(lab, header, times, zone, time_from_start):
    record(lab, header, times)
    assert lab.prepare(dated_labels(zone), time_from_start=time_from_start).preparation.fps == 10
    assert lab.runs() == RUNS_OF_A


@pytest.mark.parametrize(
    ("times", "labels", "message"),
    [
        (MIDNIGHT, dated_labels("+02:00"), "only one has a time zone"),
        (45355.5 + np.arange(10) / 86400, INTERVALS, "a spreadsheet's count of days"),
        (
            [f"4 Mar 2024 10:00:0{i}" for i in range(10)],
            INTERVALS,
            "line 2: '4 Mar 2024 10:00:00' in column 'time'",
        ),
        (np.arange(10) / 10, dated_labels(), "has dates, but the clock of a has none"),
        ([time[11:] for time in MIDNIGHT], INTERVALS, "line 6: .* if midnight lies between them"),
        ([f"01/02/2024 10:00:00.{i}" for i in range(10)], INTERVALS, "line 2: .* its day or its month first"),
        (MIDNIGHT, "file,start,end,label\na,1.2.2024 9:00,1.2.2024 9:01,sit\n", "its day or its month first"),
    ],
)
def test_doubtful_dates_are_refused_with_the_cause(lab, times, labels, message):
    record(lab, "time", times)
    with pytest.raises(InputError, match=message):
        lab.prepare(labels)


def test_a_column_of_dates_with_full_stops_is_no_feature(lab):
    record(lab, "date,time", [f"31.05.2024,0:00:00.{i}" for i in range(10)])
    lab.prepare()
    assert lab.runs() == RUNS_OF_A
    record(lab, "date,time", [f"{time[8:10]}.{time[5:7]}.{time[:4]},{time[11:]}" for time in MIDNIGHT])
    with pytest.raises(InputError, match="its day or its month first"):
        lab.prepare()
