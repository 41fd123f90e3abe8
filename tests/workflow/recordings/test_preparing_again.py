"""A folder that exists: its options, its state after a fault, and one that version 0.2 made."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastdil.workflow.data.record import read_groups, read_record
from fastdil.workflow.preparation import prepare
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import INTERVALS, RUNS_OF_A, sensor_table, write

RELEASED = Path(__file__).parent / "stored/format-1"


def add_mice(lab, days):
    names = [f"day{day}_mouse{mouse}" for day in range(days) for mouse in range(4)]
    for name in names:
        write(lab.recordings / f"{name}.csv", sensor_table())
    write(lab.labels, "file,start,end,label\n" + "".join(f"{name},0,0.8,walk\n" for name in names))


def mice_are_apart(lab, splits=(1, 2)):
    mice = [
        [{name[-6:] for name in lab.bundle(part, split)} for part in ("train", "test")] for split in splits
    ]
    return all(test and not train & test for train, test in mice)


def test_a_folder_remembers_its_options(command, lab):
    lab.empty()
    add_mice(lab, 1)
    arguments = ["prepare", lab.recordings, "--labels", lab.labels, "--out", lab.out]
    options = ["--folds", 2, "--group-by", r"mouse\d", "--ignore-column", "y", "--unlabelled", "ignore"]
    command(*arguments, *options, "--differences")
    add_mice(lab, 3)
    told = command(*arguments).err
    assert (
        r"as before: --folds 2 --group-by 'mouse\d' --ignore-column y --differences --unlabelled ignore"
        in told
    )
    assert mice_are_apart(lab)
    assert read_groups(lab.out)["day2_mouse3"] == "mouse3"
    assert (lab.runs("day2_mouse0"), len(lab.features("day2_mouse0"))) == (
        [("walk", 8), ("<unlabelled>", 2)],
        2,
    )
    command(*arguments, "--unlabelled", "background", "--group-by", "")
    assert (lab.runs("day2_mouse0")[1], read_groups(lab.out)) == (("background", 2), {})


def test_a_full_disk_replaces_no_features(lab):
    """Only the array's last bytes do not fit."""
    pytest.importorskip("resource")
    for name in "ab":
        write(lab.recordings / f"{name}.csv", sensor_table(600))
    lab.prepare(differences=True)
    before, size = lab.snapshot(), (lab.out / "features/a.npy").stat().st_size
    program = (
        "import resource, sys; from fastdil.workflow.preparation import prepare; "
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size - 8}, {size - 8})); "
        "prepare(*sys.argv[1:], differences=True)"
    )
    arguments = [sys.executable, "-B", "-c", program, lab.recordings, lab.labels, lab.out]
    assert "File too large" in subprocess.run(arguments, capture_output=True, text=True).stderr
    assert lab.snapshot() == before


def test_features_that_were_cut_short_are_repaired(lab):
    lab.prepare()
    whole = (path := lab.out / "features/a.npy").read_bytes()
    write(path, whole[:-8])
    lab.prepare()
    assert path.read_bytes() == whole


@pytest.mark.parametrize("then", ["walk", "run", "hop"], ids=["undone", "repeated", "changed"])
def test_a_kill_among_the_moves_leaves_a_folder_that_only_prepare_takes(command, lab, monkeypatch, then):
    lab.prepare()
    move, moved = Path.replace, []

    def killed_at_the_second(source, target):
        if target.parent == lab.out / "groundTruth" and (moved.append(target) or len(moved) == 2):
            raise KeyboardInterrupt
        return move(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed_at_the_second)
        with pytest.raises(KeyboardInterrupt):
            lab.prepare(INTERVALS.replace("walk", "run"))
    command("train", lab.out, "--out", lab.path / "run").assert_refused("has not finished", "run it again")
    lab.prepare(INTERVALS.replace("walk", then))
    assert (lab.runs("a")[2], lab.runs("b")) == ((then, RUNS_OF_A[2][1]), [(then, 10)])
    assert not read_record(lab.out).arriving


@pytest.fixture
def released(lab):
    """Made with --fps 5 --folds 2 --group-by 'mouse\\d' --unlabelled ignore --ignore-column battery."""
    shutil.rmtree(lab.path)
    shutil.copytree(RELEASED, lab.path)
    return lab


def test_a_released_folder_gives_new_recordings_the_features_that_it_gave(released):
    record = read_record(released.out)
    for name in record.sources:
        features, clock = RecordingReader(record.preparation).read(released.recordings / f"{name}.csv")
        np.testing.assert_array_equal(features, released.features(name))
        assert clock == record.clocks[name]


def test_a_released_folder_is_prepared_again_as_it_was(released):
    before, path = released.snapshot(), released.out / "prepared.json"
    released.prepare()
    assert released.snapshot() | {path: None} == before | {path: None}
    assert json.loads(path.read_bytes())["format"] == 2


@pytest.mark.parametrize("is_renewed", [False, True])
def test_a_released_folder_asks_for_its_groups_before_it_divides_new_recordings(released, is_renewed):
    if is_renewed:
        released.prepare()
    shutil.copy(released.recordings / "day0_mouse0.csv", released.recordings / "day2_mouse0.csv")
    write(released.labels, released.labels.read_text() + "day2_mouse0,0,0.8,walk\n")
    with pytest.raises(InputError, match=r"fastdil 0\.2, which did not record --group-by"):
        prepare(released.recordings, released.labels, released.out)
    released.prepare(group_by=r"mouse\d")
    assert mice_are_apart(released)
    assert released.runs("day2_mouse0")[-1][0] == "<unlabelled>"
