import subprocess
import sys

import numpy as np
import pytest

from fastdil.workflow.data.record import Clock, read_clocks
from fastdil.workflow.recordings.draft import Draft
from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import INTERVALS, RUNS_OF_A, sensor_table, write


def add_recordings(lab, names):
    """Each name begins with its subject's."""
    for name in names:
        write(lab.recordings / f"{name}.csv", sensor_table())
    return "file,start,end,label,Mouse\n" + "".join(f"{name},0,1,walk,{name[:2]}\n" for name in names)


def test_the_command_needs_no_torch(lab):
    arguments = ["prepare", str(lab.recordings), "--labels", str(lab.labels), "--out", str(lab.out)]
    program = f"import sys; sys.modules['torch'] = None; from fastdil.cli import main; main({arguments})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "2 recordings, 20 frames at 10 fps, 2 features" in done.stderr
    assert (lab.runs(), read_clocks(lab.out)["b"]) == (RUNS_OF_A, Clock(0, 10))


@pytest.mark.parametrize("group_by", ["mouse", r"m\d", r"(\d)_day"])
def test_a_subjects_recordings_share_a_fold(lab, group_by):
    lab.empty()
    names = [f"m{mouse}_day{day}" for mouse in range(6) for day in range(2)]
    lab.prepare(add_recordings(lab, names), folds=3, group_by=group_by)
    for split in (1, 2, 3):
        test, train = lab.bundle("test", split), lab.bundle("train", split)
        assert (sorted(test + train), len(test)) == (names, 4)
        assert not {name[:2] for name in test} & {name[:2] for name in train}
    assert sorted(name for split in (1, 2, 3) for name in lab.bundle("test", split)) == names


def test_added_recordings_leave_the_others_in_their_folds(lab):
    lab.empty()
    names = [f"r{number}" for number in range(9)]
    before = lab.prepare(add_recordings(lab, names[4:]), folds=3).folds
    after = lab.prepare(add_recordings(lab, names), folds=3).folds
    assert before.items() < after.items()
    assert sorted(after.values()) == [1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_one_fold_trains_on_everything(lab):
    lab.prepare()
    lab.prepare(folds=1)
    assert [path.name for path in (lab.out / "splits").iterdir()] == ["train.split1.bundle"]
    assert lab.bundle("train", 1) == ["a", "b"]


@pytest.mark.parametrize(
    ("shapes", "transposed"),
    [
        ([(3, 10), (3, 12)], False),
        ([(10, 3), (12, 3)], True),
        ([(10, 3), (10, 3)], True),
        ([(40, 10)] * 2, False),
    ],
)
def test_arrays_pass_through(lab, shapes, transposed):
    lab.empty()
    arrays = [np.random.default_rng(0).normal(size=shape).astype(np.float16) for shape in shapes]
    for name, array in zip("ab", arrays, strict=True):
        np.save(lab.recordings / f"{name}.npy", array)
    lab.prepare(fps=10)
    np.testing.assert_array_equal(lab.features("b"), arrays[1].T if transposed else arrays[1], strict=True)
    assert lab.runs() == RUNS_OF_A


def test_labels_and_stray_files_may_lie_among_the_recordings(lab):
    lab.labels = lab.labels.rename(lab.recordings / "labels.csv")
    for name in ("._a.csv", "notes.docx"):
        write(lab.recordings / name, b"\0")
    assert list(lab.prepare().sources) == ["a", "b"]


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("recordings/a.tsv", {}, "would share the id a"),
        ("recordings/c.mp4", {}, "recordings of one kind"),
        ("recordings/#c.csv", {}, "rename the file"),
        ("recordings/b.csv", {}, "b.csv: has no rows of data"),
        ("data/mine.txt", {}, "neither empty nor prepared data"),
        ("unused", {"image_model": "x"}, "--image-model is for videos"),
        ("unused", {"fps": 0}, "--fps must be above 0"),
        ("unused", {"fps": 1e12}, "check --fps"),
        ("unused", {"overlaps": "first"}, "--overlaps must be one of"),
        ("unused", {"group_by": "cage"}, "no column of the labels, nor a pattern"),
    ],
)
def test_bad_input_leaves_nothing_behind(lab, file, options, message):
    write(lab.path / file, "text")
    lab.out = lab.out if lab.out.exists() else lab.path / "new" / "data"
    before = lab.snapshot()
    with pytest.raises(InputError, match=message):
        lab.prepare(**options)
    assert lab.snapshot() == before


def test_only_one_process_prepares_a_folder(lab):
    with Draft(lab.out).opened(), pytest.raises(InputError, match="another process"):
        lab.prepare()


def test_a_second_run_keeps_what_the_user_added_or_edited(lab):
    lab.out.mkdir()
    lab.prepare()
    edits = {"notes.txt": "mine", "splits/test.split1.bundle": "b\n\n", "groundTruth/a.txt": "walk\n" * 10}
    for name, text in edits.items():
        write(lab.out / name, text)
    lab.prepare(INTERVALS.replace("b,0,1", "b,0,0.5"), folds=1)
    assert lab.runs("b") == [("walk", 5), ("background", 5)]
    assert {name: (lab.out / name).read_text() for name in edits} == edits


def test_a_second_run_refuses_to_replace_other_data(lab):
    lab.prepare()
    write(lab.out / "groundTruth/a.txt", "walk\n" * 10)
    for labels, options, message in [
        (INTERVALS.replace("0.8", "0.9"), {}, r"a\.txt: was edited"),
        (INTERVALS, {"differences": True}, "was prepared with differences False"),
        (INTERVALS.replace("b,0,1,walk", ""), {"without_labels": "drop"}, "also holds 'b'"),
    ]:
        write(lab.labels, labels)
        before = lab.snapshot()
        with pytest.raises(InputError, match=message):
            lab.prepare(**options)
        assert lab.snapshot() == before


def test_dividing_the_recordings_anew_is_reported(lab, caplog):
    lab.prepare(folds=2)
    lab.prepare(folds=2)
    assert "anew" not in caplog.text
    lab.prepare(folds=1)
    assert "divided anew" in caplog.text


def test_the_command_says_what_it_understood(command, lab):
    rows = [f"{50 * i},{i % 3 or ''},{i % 4},fine\n" for i in range(20)]
    for name in "ab":
        write(lab.recordings / f"{name}.csv", "time (ms),x,y,note\n" + "".join(rows))
    outcome = command(
        "prepare", lab.recordings, "--labels", lab.labels, "--out", lab.out, "--fps", 10, "--folds", 2
    )
    assert outcome.err.splitlines()[:-1] == [
        "clock: column 'time (ms)' in ms, 20 rows a second, resampled to 10",
        "features: 'x', 'y'",
        "left out: 'note'",
        "filled by interpolating: 17.5% of the values, at most 17.5% in a.csv",
        "classes: walk 65%, background 20%, sit_down 15%",
        "folds: 2, without --group-by",
    ]
