import numpy as np
import pytest
from pympi import Elan

from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import INTERVALS, RUNS_OF_A, sensor_table, write

BODY = INTERVALS.split("\n", 1)[1]
EACH_ROW = ["", "", *["sit down"] * 3, *["walk"] * 3, "", ""]


def spans(header, *times):
    return f"{header}\n" + "a,{},{},sit down\na,{},{},walk\nb,{},{},walk\n".format(*times)


ONE_TABLE = {
    "clean": INTERVALS,
    "spreadsheet": "\ufeffStudy 4;;;\r\n;;;\r\n" + INTERVALS.replace(",", ";").replace(".", ",") + ";;;\r\n",
    "tabs and spaces": INTERVALS.replace(",", " \t "),
    "no header": BODY,
    "another language": "Aufnahme,von,bis,Verhalten\n" + BODY,
    "other names": "Clip,Onset (s),Offset (s),Behaviour\n" + BODY,
    "paths": INTERVALS.replace("\na,", "\nC:\\study\\A.MP4,", 1).replace("\nb,", "\nraw/b.csv,"),
    "more columns": "n,label,end,start,video,note\n1,walk,.8,.5,a,x\n2,walk,1,0,b,\n3,sit down,.5,.2,a,\n",
    "clock times": spans(
        "file,start,stop,action", "0:00:00.2", "00:00.5", '"0:00:00,5"', 0.8, "0:00", "0:01"
    ),
    "durations": spans("file,start_time,duration,label", 0.2, 0.3, 0.5, 0.3, 0, 1),
    "milliseconds": spans("file,start_ms,end_ms,label", 200, 500, 500, 800, 0, 1000),
    "frames": spans("file,start_frame,end_frame,label", 2, 5, 5, 8, 0, 10),
    "frames with their ends": spans("file,startFrame,endFrame,label", 2, 4, 5, 7, 0, 9),
    "times between frames": spans("file,start,end,label", 0.16, 0.54, 0.46, 0.84, 0, 1.04),
    "a label a row": "file,label\n" + "".join(f"a,{name}\n" for name in EACH_ROW) + "b,walk\n" * 10,
}


@pytest.mark.parametrize("text", ONE_TABLE.values(), ids=ONE_TABLE)
def test_one_table_of_labels_reads_the_same_in_any_form(lab, text):
    record = lab.prepare(text)
    assert (lab.runs("a"), lab.runs("b")) == (RUNS_OF_A, [("walk", 10)])
    assert (lab.out / "mapping.txt").read_text() == "0 background\n1 sit_down\n2 walk\n"
    assert record.preparation.names == {"sit_down": "sit down"}


OWN_FILE = {
    "audacity": "0.2\t0.5\tsit down\n0.5\t0.8\twalk\n",
    "our own output": "start,end,label,confidence\n0.2,0.5,sit down,0.9\n0.5,0.8,walk,0.8\n",
    "a label a line": "\n".join(EACH_ROW) + "\n",
    "under a header": "\n".join(["Label", *EACH_ROW, "", ""]),
    "at another rate": "time,label\n" + "".join(f"{i / 20},{EACH_ROW[i // 2]}\n" for i in range(20)),
}


@pytest.mark.parametrize("text", OWN_FILE.values(), ids=OWN_FILE)
def test_a_folder_holds_a_file_of_labels_for_each_recording(lab, text):
    lab.labels = write(lab.path / "labels/a.txt", text).parent
    write(lab.labels / "b.csv", "NA\n" * 10)
    lab.prepare()
    assert (lab.runs("a"), lab.runs("b")) == (RUNS_OF_A, [("NA", 10)])


def test_a_table_may_hold_its_own_labels_which_are_no_feature(lab):
    for name in "ab":
        write(lab.recordings / f"{name}.csv", "x,code\n" + "5,1\n3,1\n4,2\n")
    lab.labels = lab.recordings
    lab.prepare(label_column="code")
    assert (lab.runs(), lab.features().tolist()) == ([("1", 2), ("2", 1)], [[5, 3, 4]])


def test_frames_are_those_of_the_source_whatever_the_features_rate(lab):
    write(lab.recordings / "a.csv", sensor_table(50, 50))
    lab.prepare(spans("file,start,end,label", 10, 25, 25, 40, 0, 10), label_unit="frames", fps=10)
    assert lab.runs() == RUNS_OF_A


def test_labels_are_on_the_recordings_own_clock(lab):
    write(lab.recordings / "a.csv", sensor_table(start=100))
    with pytest.raises(InputError, match=r"from 100 to 101 s.*--time-from-start"):
        lab.prepare()
    with pytest.raises(InputError, match="like all its labels"):
        lab.prepare(cut_outside=True)
    lab.prepare(INTERVALS.replace("0.", "100."))
    assert lab.runs() == RUNS_OF_A


def test_time_without_a_label_can_be_left_out(lab):
    lab.prepare(unlabelled="ignore")
    assert lab.runs() == [("<unlabelled>", 2), *RUNS_OF_A[1:3], ("<unlabelled>", 2)]
    assert (lab.out / "mapping.txt").read_text() == "0 sit_down\n1 walk\n"


@pytest.mark.parametrize(
    ("row", "message", "option", "runs"),
    [
        (
            "b,0.3,0.6,eat",
            r"line 5: 'eat' from 0.3 to 0.6 s overlaps 'walk'.*--overlaps",
            {"overlaps": "later"},
            [("walk", 3), ("eat", 3), ("walk", 4)],
        ),
        (
            "b,0.3,0.6,eat",
            "--overlaps join",
            {"overlaps": "join"},
            [("walk", 3), ("eat+walk", 3), ("walk", 4)],
        ),
        (
            "b,0.3,0.3,peck",
            "line 5: 'peck' at 0.3 s is a point event.*--points",
            {"points": "drop"},
            [("walk", 10)],
        ),
        ("b,0.39,0.39,peck", "--points keep", {"points": "keep"}, [("walk", 3), ("peck", 1), ("walk", 6)]),
        (
            "b,0.9,3,walk",
            "line 5: .* past the start or end of b.*--cut-outside",
            {"cut_outside": True},
            [("walk", 10)],
        ),
    ],
)
def test_what_needs_a_decision_names_the_option_that_settles_it(lab, row, message, option, runs):
    with pytest.raises(InputError, match=message):
        lab.prepare(INTERVALS + row)
    lab.prepare(**option)
    assert lab.runs("b") == runs


def test_a_recording_without_labels_is_dropped_or_kept(lab):
    write(lab.recordings / "c.csv", sensor_table())
    with pytest.raises(InputError, match=r"no labels for 'c'.*--without-labels"):
        lab.prepare()
    assert list(lab.prepare(without_labels="drop").sources) == ["a", "b"]
    lab.prepare(without_labels="keep")
    assert lab.runs("c") == [("background", 10)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INTERVALS + "b,0.6,0.3,eat", "line 5: .* ends before it starts"),
        (INTERVALS + "b,soon,0.3,eat", "line 5: 'soon' in column 'start' is not a time"),
        (INTERVALS + "b,0.1,0.3,", "line 5: .* is no label"),
        (INTERVALS + ",0.1,0.3,eat", "line 5: .* names no recording"),
        ("start,end,label\n0,1,walk\n", "no column names the recordings"),
        ("file,start,end,label\nq,0,1,walk\n", "labels none of the recordings.*'q'"),
        ("file,start,label\na,0,walk\n", "need the columns start and end"),
        ("file,start,end,left,right\na,0,1,up,down\n", "--label-column"),
        ("file,label\n" + "a,walk\n" * 9 + "b,walk\n" * 10, "9 labels, but a has 10 frames"),
        ("file,time,behavior\na,0,x\na,0.1,x\na,0.7,y\na,0.8,y\nb,0,x\nb,1,x\n", "export aggregated events"),
    ],
)
def test_bad_labels_are_refused_and_leave_nothing_behind(lab, text, message):
    write(lab.labels, text)
    before = lab.snapshot()
    with pytest.raises(InputError, match=message):
        lab.prepare()
    assert lab.snapshot() == before


def test_seconds_need_a_rate(lab):
    for name in "ab":
        write(lab.recordings / f"{name}.csv", "x y\n" + "1.5 2\n" * 10)
    with pytest.raises(InputError, match="give it with --fps"):
        lab.prepare()
    lab.prepare(fps=10)
    assert lab.runs() == RUNS_OF_A


def test_one_of_several_elan_tiers_is_chosen(lab):
    document = Elan.Eaf()
    for tier, start, end, label in [
        ("body", 200, 500, "sit down"),
        ("body", 500, 800, "walk"),
        ("gaze", 0, 900, "up"),
    ]:
        if tier not in document.tiers:
            document.add_tier(tier)
        document.add_annotation(tier, start, end, label)
    lab.labels = lab.recordings
    for name in "ab":
        document.to_file(lab.labels / f"{name}.eaf")
    with pytest.raises(InputError, match=r"several tiers: 'body', 'gaze'.*--tier"):
        lab.prepare()
    with pytest.raises(InputError, match="no tier 'hand', only 'body', 'gaze'"):
        lab.prepare(tiers=["hand"])
    lab.prepare(tiers=["body"])
    assert lab.runs() == RUNS_OF_A
    write(lab.labels / "b.eaf", "<ANNOTATION_DOCUMENT>")
    with pytest.raises(InputError, match=r"b\.eaf: damaged"):
        lab.prepare(tiers=["body"])


BORIS = (
    "Observation id,Media duration (s),Subject,Behavior,Behavior type,Start (s),Stop (s),Media file name\n"
    "day 1,1.0;1.0,Ada,sit down,STATE,1.2,1.5,/videos/a.mp4\n"
    "day 1,1.0;1.0,Ada,walk,STATE,1.5,1.8,/videos/a.mp4\n"
    "day 1,1.0;1.0,Bo,eat,STATE,1.1,1.9,/videos/a.mp4\n"
    "day 1,1.0;1.0,Ada,walk,STATE,0,1,/videos/b.mp4\n"
)


def test_boris_times_run_on_through_an_observations_media(lab):
    with pytest.raises(InputError, match=r"several subjects: 'Ada', 'Bo'.*--subject"):
        lab.prepare(BORIS)
    lab.prepare(subjects=["Ada"])
    assert (lab.runs("a"), lab.runs("b")) == (RUNS_OF_A, [("walk", 10)])


def test_a_real_boris_export_labels_its_media_or_its_observation(shared, lab):
    lab.empty()
    lab.labels = shared / "data/lab/boris_events.tsv"
    options = {"fps": 25, "subjects": ["subject1"], "without_labels": "drop"}
    np.save(lab.recordings / "video_test_25fps_360s.npy", np.zeros((2, 8999)))
    with pytest.raises(InputError, match=r"run on through.*539\.92 s"):
        lab.prepare(**options)
    np.save(lab.recordings / "video_test_25fps_180s.npy", np.zeros((2, 4499)))
    lab.prepare(**options)
    # Its first interval is from 266.165 to 276.69 s, in the second file.
    assert lab.runs("video_test_25fps_360s")[:2] == [("background", 6654 - 4499), ("s", 263)]
    lab.empty()
    lab.out = lab.path / "joined"
    np.save(lab.recordings / "observation #2.npy", np.zeros((2, 13498)))
    lab.prepare(**options)
    assert lab.runs("observation #2")[:2] == [("background", 6654), ("s", 263)]


@pytest.mark.parametrize(
    ("column", "places"),
    [
        ("frame", range(10)),
        ("frame", range(1, 11)),
        ("time", np.arange(10) / 10),
        ("t", np.arange(10) / 10),
        ("", range(10)),
    ],
)
def test_one_label_a_row_goes_by_its_own_clock(lab, column, places):
    rows = sorted(zip(places, EACH_ROW, strict=True), key=lambda row: row[1], reverse=True)
    lab.labels = lab.path / "labels"
    for name in "ab":
        write(lab.labels / f"{name}.csv", f"{column},label\n" + "".join(f"{at},{one}\n" for at, one in rows))
    lab.prepare()
    assert lab.runs() == RUNS_OF_A


@pytest.mark.parametrize(
    ("column", "place"), [("video frame", "{}"), ("Trial time", "0.{}"), ("frame", "img_00{}.png")]
)
def test_one_label_a_row_is_not_counted_off_after_sorting(lab, column, place):
    rows = [f"{name},{place.format(i)},{one}\n" for name in "ab" for i, one in enumerate(EACH_ROW)]
    with pytest.raises(InputError, match=f"'{column}' comes before the row above it; sort"):
        lab.prepare(f"file,{column},label\n" + "".join(sorted(rows, key=lambda row: row.split(",")[2])))
    lab.prepare(f"file,{column},label\n" + "".join(rows))
    assert lab.runs() == RUNS_OF_A


def test_a_column_of_one_value_is_no_clock(lab):
    lab.prepare("file,sample,label\n" + "".join(f"{name},7,{one}\n" for name in "ab" for one in EACH_ROW))
    assert lab.runs() == RUNS_OF_A


def test_two_raters_labels_for_each_row_get_advice_that_works(lab):
    rows = [f"{name},{who},{i},{who}\n" for name in "ab" for who in ("Ann", "Bo") for i in range(10)]
    with pytest.raises(InputError, match="--where"):
        lab.prepare("file,coder,frame,label\n" + "".join(rows))
    lab.prepare(where="coder=Bo")
    assert lab.runs() == [("Bo", 10)]


def test_other_behaviours_are_no_features_when_the_labels_are_a_copy(lab):
    lab.labels = lab.path / "labels"
    for name in "ab":
        rows = [f"{i / 10},{i % 3},{int(i < 4)},{int(i >= 4)}\n" for i in range(10)]
        write(lab.recordings / f"{name}.csv", "time,x,Attack,Sniff\n" + "".join(rows))
        write(lab.labels / f"{name}.csv", "time,x,Attack,Sniff\n" + "".join(rows))
    with pytest.raises(InputError, match="'Sniff' hold only 0 and 1"):
        lab.prepare(label_column="Attack")


def test_as_many_labels_as_rows_may_cover_only_a_part(lab):
    lab.prepare("file,time,label\n" + "".join(f"{name},{i / 20},walk\n" for name in "ab" for i in range(10)))
    assert lab.runs() == [("walk", 5), ("background", 5)]


def test_a_label_does_not_reach_over_missing_rows(lab):
    frames = [*range(20), *range(30, 40)]
    for name in "ab":
        write(lab.recordings / f"{name}.csv", sensor_table(40))
    lab.prepare("file,frame,label\n" + "".join(f"{name},{i},walk\n" for name in "ab" for i in frames))
    assert lab.runs() == [("walk", 20), ("background", 10), ("walk", 10)]


def test_thousands_in_labels_beside_decimal_commas(lab):
    lab.prepare("file;start_ms;end_ms;label\na;200;500,0;sit down\na;500;800;walk\nb;0;1.000;walk\n")
    assert (lab.runs("a"), lab.runs("b")) == (RUNS_OF_A, [("walk", 10)])


def with_notes(*notes):
    return "".join(
        f"{row},{note}\n" for row, note in zip(INTERVALS.splitlines(), ["note", *notes], strict=True)
    )


@pytest.mark.parametrize("notes", [('"odd', 'very odd"', "fine"), ('"odd', "fine", "fine")])
def test_an_unclosed_quote_is_refused(lab, notes):
    with pytest.raises(InputError, match='line 2: has a " that is not closed'):
        lab.prepare(with_notes(*notes))


def test_a_note_may_have_several_lines(lab):
    lab.prepare(with_notes('"odd,\nthen 2 steps, slowly"', '5" away', ""))
    assert lab.runs() == RUNS_OF_A


def test_boris_time_offset_is_undone_and_two_cameras_play_at_once(lab):
    lab.prepare(
        "Observation id,Time offset (s),Media duration (s),Behavior,Start (s),Stop (s),Media file name\n"
        "one,0.5,1.000|1.000,sit down,0.7,1.0,a.mp4\n"
        "one,0.5,1.000|1.000,walk,1.0,1.3,Not found\n"
        "two,-5,1.000,walk,-5,-4,b.mp4\n"
        "live,0,NA,walk,NA,NA,NA\n"
    )
    assert (lab.runs("a"), lab.runs("b")) == (RUNS_OF_A, [("walk", 10)])


@pytest.mark.parametrize("label", ["eat", "walk"], ids=["they differ", "they differ only in time"])
def test_one_of_several_raters_is_chosen(lab, label):
    rows = [f"{row},Ann Lee" for row in BODY.splitlines()] + [f"a,0.6,1,{label},Bo", f"b,0,1,{label},Bo"]
    with pytest.raises(InputError, match="choose one with --where 'coder=Ann Lee'") as refusal:
        lab.prepare("\n".join(["file,start,end,label,coder", *rows]))
    assert "--overlaps later" not in str(refusal.value)
    with pytest.raises(InputError, match="has no 'ann', only 'Ann Lee', 'Bo'"):
        lab.prepare(where=["coder=Ann"])
    lab.prepare(where=["Coder=Ann Lee"])
    assert lab.runs() == RUNS_OF_A


def test_the_column_of_recordings_is_named_where_two_could_be(lab):
    text = "cage,trial,start,end,label\nb,a,0.2,0.5,sit down\nb,a,0.5,0.8,walk\na,b,0,1,walk\n"
    with pytest.raises(
        InputError, match="each of 'cage', 'trial' could name the recordings; pass --id-column"
    ):
        lab.prepare(text)
    lab.prepare(id_column="trial")
    assert lab.runs() == RUNS_OF_A


def test_the_rows_of_other_recordings_are_not_read(lab):
    lab.prepare(INTERVALS + "lost,NA,NA,NA\nspoilt,,,\n")
    assert lab.runs() == RUNS_OF_A


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("study.boris", '{"observations": {}}', "is a BORIS project; .* Aggregated events"),
        ("labels.xls", b"\xd0\xcf\x11\xe0\0", r"save it as \.xlsx"),
        (
            "events.tsv",
            "Observation id\tBehavior\tBehavior type\tTime\na\twalk\tSTART\t0.1\na\twalk\tSTOP\t0.2\n",
            "is a tabular export, .* Aggregated events",
        ),
        (
            "a.csv",
            "Observation id,a,,\n,,,\nTime,Subject,Behavior,Status\n0.1,,walk,START\n0.2,,walk,STOP\n",
            "is a tabular export",
        ),
    ],
)
def test_files_of_another_kind_get_the_way_to_convert_them(lab, name, text, message):
    path = write(lab.path / "labels" / name, text)
    for lab.labels in (path, path.parent):
        with pytest.raises(InputError, match=message):
            lab.prepare()


def test_an_elan_tier_takes_its_parents_times_unless_it_divides_them(lab):
    document, lab.labels = Elan.Eaf(), lab.recordings
    document.add_linguistic_type("symbolic", "Symbolic_Subdivision", timealignable=False)
    document.add_annotation("default", 200, 500, "bout")
    for tier, labels in [("whole", ["walk"]), ("parts", ["left", "right"])]:
        document.add_tier(tier, "symbolic", "default")
        for label in labels:
            document.add_ref_annotation(tier, "default", 300, label)
    for name in "ab":
        document.to_file(lab.labels / f"{name}.eaf")
    with pytest.raises(InputError, match="tier 'parts': 'left' has no times of its own"):
        lab.prepare(tiers=["parts"])
    lab.prepare(tiers=["whole"])
    assert lab.runs() == [("background", 2), ("walk", 3), ("background", 5)]


@pytest.mark.parametrize("marks", [("0", "1"), ("False", "True"), ("", "1.0")])
@pytest.mark.parametrize("has_frames", [False, True])
def test_each_behaviour_may_have_a_column_of_ones(lab, marks, has_frames):
    rows = [
        f"{name},"
        + f"{i}," * has_frames
        + ",".join(marks[name == "a" and one == x] for x in ("sit down", "walk"))
        for name in "ab"
        for i, one in enumerate(EACH_ROW)
    ]
    lab.prepare("\n".join(["file," + "frame," * has_frames + "sit down,walk", *rows]))
    assert (lab.runs("a"), lab.runs("b")) == (RUNS_OF_A, [("background", 10)])


def test_ones_in_two_columns_are_an_overlap(lab):
    rows = [f"{name},{int(i < 6)},{int(i > 3)}\n" for name in "ab" for i in range(10)]
    with pytest.raises(InputError, match=r"line 6: 'eat' from 0.4 to 1 s overlaps 'walk'"):
        lab.prepare("file,walk,eat\n" + "".join(rows))
    lab.prepare(overlaps="join")
    assert lab.runs() == [("walk", 4), ("eat+walk", 2), ("eat", 4)]


@pytest.mark.parametrize("other", ["WALK", "walk.", "\uff57alk"])
def test_two_spellings_are_merged_or_kept_apart(lab, other):
    with pytest.raises(InputError, match=r"could be one class or two; --spellings merge"):
        lab.prepare(INTERVALS.replace("b,0,1,walk", f"b,0,0.5,{other}\nb,0.5,1,walk"))
    lab.prepare(spellings="merge")
    assert lab.runs("b") == [("walk", 10)]
    lab.prepare(spellings="keep")
    assert lab.runs("b") == [(other, 5), ("walk", 5)]
