from datetime import time, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fastdil.workflow.data.record import Clock, Preparation
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.tables import TableReader
from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import RUNS_OF_A, sensor_table, write

CLEAN = "time,x,y\n0.0,1.5,-2\n0.5,2.25,4\n1.0,0.5,8\n1.5,7,16\n"
VALUES = [[1.5, 2.25, 0.5, 7], [-2, 4, 8, 16]]
BODY = CLEAN.split("\n", 1)[1]


def timed(header, *times):
    rows = zip(times, *VALUES, strict=True)
    return f"{header},x,y\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        reader = TableReader(Preparation("table", **options), strict=True)
        features, timeline = reader.read(write(tmp_path / "a.csv", text))
        reader.report()
        return features, timeline, reader.preparation

    return read


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "aligned by spaces": "  " + CLEAN.replace(",", "    ").replace("\n", " \n  "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": CLEAN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": '"'
    + CLEAN.replace(",", '"|"').replace(".", ",").replace("|", ",").replace("\n", '"\n"')[:-1],
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title": "Session 3, left wrist\nRate,2\n\n" + CLEAN,
    "padded title": "Session 3,,\n,,\n" + CLEAN,
    "comments": "# logger 2.1\n# " + CLEAN,
    "units": "time,x,y\ns,g,g\n" + BODY,
    "closing separators": CLEAN.replace("\n", ",\n"),
    "closing separators below the header": "time,x,y\n" + BODY.replace("\n", ",\n"),
    "empty rows": CLEAN.replace("1.0,", ",,\n\n1.0,") + ",,\n\n",
    "index": ",time,x,y\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split())),
    "row names from R": "time,x,y\n" + "".join(f'"{i + 1}",{row}\n' for i, row in enumerate(BODY.split())),
    "notes and labels": "time,x,y,note,Label\n" + BODY.replace("\n", ",fine,3\n"),
    "no header": BODY,
    "numbers for names": "time,400,500\n" + BODY,
    "title and no header": "Session 3\n" + BODY,
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "milliseconds": timed("Time [ms]", 0, 500, 1000, 1500),
    "clock times": timed("timeStamp", "0:00:00", "0:00:00.5", "0:00:01", "0:00:01.5"),
    "dates": timed(
        "time", *(f"2024-02-29 {t}" for t in ("23:59:58", "23:59:58.5", "23:59:59", "23:59:59.5"))
    ),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_reads_the_same_however_it_is_saved(read, text):
    features, timeline, _ = read(text)
    assert (features.tolist(), features.dtype, timeline.clock) == (VALUES, np.float32, Clock(0, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("time,x,y\n", "no rows of data"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (
            "Title\n\n" + CLEAN.replace("1.0,0.5", "\n1.0,oops"),
            "line 7: 'oops' in column 'x' is not a number",
        ),
        (CLEAN.replace("0.0,", "#DIV/0!,"), "line 2: '#DIV/0!' in column 'time'"),
        (CLEAN.replace("1.5,-2", "error,-2"), "line 2: 'error' in column 'x'"),
        ("x,y\n1,5 kg\n2,6 kg\n", "line 2: '5 kg' in column 'y' is not a number"),
        (CLEAN + "2,1,1,1\n", "line 6: has more than 3 columns"),
        (CLEAN + "2,1,1,1,1\n", "line 6: has more than 3 columns"),
        (CLEAN + "Total,1,1\n", "line 6: 'Total' in column 'time' is not a time"),
        (CLEAN + "0,1,1\n", "line 6: .* comes before the row above"),
        (CLEAN + "9e9,1,1\n", "line 6: follows a pause of 8999999998 s"),
        (timed("time", 0, 0, 0, 1), "does not advance"),
        (timed("time", 0, 20, 40, 60), "--time-unit"),
        ("time,x,x\n" + BODY, "repeats the name 'x'"),
        ("time,x,y\n0,1,\n1,2,\n", "'y' holds no value at all.*--ignore-column"),
        ("x\ty\n1,234\t5\n987\t6\n", "decimals or thousands"),
        ("x\n1,5\n2,25\n", "two columns or one with a decimal comma"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("row", ['1.5;"1,013.25"', "1,5;1.013,25", "1,5;1\u202f013,25"])
def test_thousands_are_read_where_a_decimal_mark_tells_them_apart(read, row):
    assert read(f"x;y\n{row}\n{row}\n")[0][:, 0].tolist() == [1.5, 1013.25]


def test_gaps_are_interpolated(read):
    features, _, _ = read("time (s),x,y\n0,,0\n1,2,NaN\n2,4,2\n5,10,inf\n6,12,6\n")
    assert features.tolist() == [[2, 2, 4, 6, 8, 10, 12], [0, 1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize("text", ["x,y\n,\n1,1\n,\n5,5\n,\n", "x\n\n1\n\n5\n\n"])
def test_an_empty_row_keeps_its_place_where_there_is_no_clock(read, text):
    assert read(text)[0][0].tolist() == [1, 1, 3, 5]


def test_the_clock_keeps_its_own_start_and_unit(read):
    text = timed("stamp", 7000, 7020, 7040, 7060)
    options = {"time_column": "Stamp", "time_unit": "ms"}
    assert read(text, **options)[1].clock == Clock(7, 50)
    assert read(text, **options, time_from_start=True)[1].clock == Clock(0, 50)


@pytest.mark.parametrize(("fps", "digits"), [(30, 2), (29.97, 3), (59.94, 3), (128, 3)])
def test_rounded_times_give_the_true_rate_and_every_row(read, fps, digits):
    features, timeline, _ = read("t,x\n" + "".join(f"{i / fps:.{digits}f},{i}\n" for i in range(3000)))
    assert timeline.clock.fps == fps
    assert features[0].tolist() == list(range(3000))


def test_a_lower_rate_averages_the_rows(read):
    assert read(CLEAN, fps=1)[0].tolist() == [[1.875, 3.75], [1, 12]]


def test_a_frame_column_shows_missing_frames(read):
    features, timeline, _ = read("Frame,x\n100,0\n101,1\n102,2\n104,4\n", fps=25)
    assert (features.tolist(), timeline.clock) == ([[0, 1, 2, 3, 4]], Clock(4, 25))


def test_a_temperature_is_not_taken_for_the_time(read):
    assert read("T,reaction time\n20,1\n19,2\n21,3\n")[2].columns == ["T", "reaction time"]


def test_differences_follow_the_values(read):
    assert read(CLEAN, differences=True)[0].tolist() == [*VALUES, [0, 0.75, -1.75, 6.5], [0, 6, 4, 8]]


def test_deeplabcut_columns_are_named_without_the_scorer(read):
    features, _, preparation = read(
        "scorer,net,net,net,net\nindividuals,m1,m1,m2,m2\nbodyparts,nose,nose,nose,nose\ncoords,x,y,x,y\n"
        "0,1.5,2,3,4\n1,5,6,7,8\n"
    )
    assert preparation.columns == ["m1 nose x", "m1 nose y", "m2 nose x", "m2 nose y"]
    assert features.T.tolist() == [[1.5, 2, 3, 4], [5, 6, 7, 8]]


def test_real_files_are_read_as_numpy_reads_them(shared, read):
    path = shared / "data/lab/accelerometer.txt"
    features, timeline, _ = read(path.read_bytes(), fps=50)
    np.testing.assert_allclose(features, np.loadtxt(path).T, rtol=1e-6)
    assert timeline.clock == Clock(0, 50)

    path = shared / "data/lab/deeplabcut_pose.csv"
    features, _, preparation = read(path.read_bytes())
    expected = np.genfromtxt(path, delimiter=",", skip_header=3)[:, 1:].T
    assert preparation.columns[:3] == ["Hand x", "Hand y", "Finger1 x"]
    assert np.isnan(expected).any()
    assert np.isfinite(features).all()
    np.testing.assert_allclose(features, np.where(np.isnan(expected), features, expected), rtol=1e-6)


def test_columns_are_matched_by_name_across_files(lab):
    write(lab.recordings / "b.csv", "Y;time;X\n" + "".join(f"{-i / 2};{i / 10};{i % 3}\n" for i in range(10)))
    lab.prepare()
    assert lab.features("b").tolist() == lab.features("a").tolist()


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (sensor_table().replace("y", "z"), "lacks 'y'.*--ignore-column", {"ignore_columns": ["y", "z"]}),
        (sensor_table(20, 20), "20 rows a second.*--fps", {"fps": 10}),
    ],
)
def test_tables_that_differ_are_refused_with_the_remedy(lab, text, message, remedy):
    write(lab.recordings / "b.csv", text)
    with pytest.raises(InputError, match=message):
        lab.prepare()
    lab.prepare(**remedy)
    assert lab.features("a").shape == lab.features("b").shape


def test_a_new_table_is_treated_like_the_training_data(lab, tmp_path):
    reader = RecordingReader(lab.prepare(differences=True).preparation)
    twice_the_rate = "".join(f"{-(i // 2) / 2},{3 + i / 20},9,{i // 2 % 3}\n" for i in range(20))
    features, clock = reader.read(write(tmp_path / "new.csv", "y,time,battery,x\n" + twice_the_rate))
    assert (features.tolist(), clock) == (lab.features().tolist(), Clock(3, 10))
    for name, text, message in [
        ("new.csv", "time,x\n0,1\n1,2\n", "lacks 'y', which the training data has"),
        ("new.csv", "x,y\n5,1\n1,2\n", "has no time column"),
        ("new.mp4", "", "is a video, but each training recording was a table"),
    ]:
        with pytest.raises(InputError, match=message):
            reader.check(write(tmp_path / name, text))


@pytest.mark.parametrize("rows_before", [1, 600], ids=["in the first rows", "far below"])
def test_a_point_groups_thousands_beside_decimal_commas(read, rows_before):
    features, _, _ = read("x;y\n" + "0,5;990\n" * rows_before + "1,5;1.000\n2,5;1.010\n3,5;1.000.000\n")
    assert features[1, -4:].tolist() == [990, 1000, 1010, 1_000_000]


@pytest.mark.parametrize(("decimal", "expected"), [("comma", 1010), ("point", 1.01)])
def test_a_mark_that_nothing_explains_needs_an_option(read, decimal, expected):
    text = "x;y\n5;990\n3;1.000\n4;1.010\n"
    with pytest.raises(InputError, match=r"line 3: '1.000' .* decimals or thousands.*--decimal"):
        read(text)
    assert read(text, decimal=decimal)[0][1, -1] == np.float32(expected)


def test_a_comma_groups_thousands_beside_decimal_points(read):
    assert read("x;y\n0.5;990\n1.5;1,010\n")[0].tolist() == [[0.5, 1.5], [990, 1010]]


def test_workbooks_hold_recordings_and_labels(lab):
    for path in [*lab.recordings.iterdir(), lab.labels]:
        pd.read_csv(path).to_excel(path.with_suffix(".xlsx"), index=False, startrow=2, startcol=1)
    lab.prepare()  # of two copies, the text
    expected, lab.labels, lab.out = lab.features(), lab.path / "labels.xlsx", lab.path / "other"
    for name in "ab":
        (lab.recordings / f"{name}.csv").unlink()
    lab.prepare()
    assert (lab.runs(), lab.features().tolist()) == (RUNS_OF_A, expected.tolist())


def test_a_workbooks_times_and_faults_are_its_own(lab):
    book, lab.labels = openpyxl.Workbook(), lab.path / "labels.xlsx"
    book.active.append(["file", "start", "end", "label"])
    book.active.append(["a", time(microsecond=200_000), timedelta(seconds=0.5), "sit down"])
    for row in [["a", 0.5, 0.8, "walk"], [], ["b", 0, 1, "walk"]]:
        book.active.append(row)
    book.save(lab.labels)
    lab.prepare()
    assert lab.runs() == RUNS_OF_A
    book.active["B5"] = "soon"
    book.save(lab.labels)
    with pytest.raises(InputError, match="line 5: 'soon'"):
        lab.prepare()
    book.create_sheet("Notes").append(["hello"])
    book.save(lab.labels)
    with pytest.raises(InputError, match="has the sheets 'Sheet', 'Notes'; hide all but"):
        lab.prepare()
    with pytest.raises(InputError, match=r"not an \.xlsx workbook"):
        lab.prepare("text")


def behaviour_tables(lab):
    """Each holds its own labels, beside a counter and one measurement."""
    rows = [f"{i},{i % 4 / 2},{int(2 <= i < 5)},{int(5 <= i < 8)},{i % 2}\n" for i in range(10)]
    for name in "ab":
        write(lab.recordings / f"{name}.csv", "Frame count,speed,sit down,walk,lever\n" + "".join(rows))
    lab.labels = lab.recordings


def test_no_behaviour_and_no_counter_stays_among_the_features(lab):
    behaviour_tables(lab)
    with pytest.raises(InputError, match=r"'sit down', 'lever' hold only 0 and 1.*--keep-column"):
        lab.prepare(label_column="walk")
    record = lab.prepare(label_column=["sit*", "walk"], keep_columns=["lever"])
    assert (record.preparation.columns, lab.runs()) == (["speed", "lever"], RUNS_OF_A)


def test_a_column_named_after_a_class_is_no_feature_unasked(lab):
    intervals = lab.labels
    behaviour_tables(lab)
    lab.labels = intervals
    with pytest.raises(InputError, match="'sit down', 'walk' hold only 0 and 1"):
        lab.prepare(fps=10)


def test_labels_that_were_found_by_a_vague_name_are_no_feature(lab):
    for name in "ab":
        write(lab.recordings / f"{name}.csv", "x,y,state\n5,1,2\n3,4,2\n4,2,3\n")
    lab.labels = lab.recordings
    assert lab.prepare().preparation.columns == ["x", "y"]


def test_columns_are_left_out_by_patterns_that_must_match(lab):
    for name in "ab":
        write(lab.recordings / f"{name}.csv", "time,a [g],b [g],b?,c\n" + "0,1,2,3,4\n0.5,2,3,4,5\n")
    with pytest.raises(InputError, match="--ignore-column 'targt' matches none of the columns"):
        lab.prepare(ignore_columns=["targt"])
    assert lab.prepare(ignore_columns=["*[G]"]).preparation.columns == ["b?", "c"]
