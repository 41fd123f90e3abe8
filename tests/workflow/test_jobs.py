"""Splits, seeds and folds side by side."""

import logging
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from fastdil import load_run
from fastdil.workflow import training
from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.fitting import plans, resources, team
from fastdil.workflow.fitting.plans import score_run
from fastdil.workflow.fitting.team import Team, using_threads
from fastdil.workflow.fitting.workers import side_by_side
from fastdil.workflow.refinement import refine
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.training import cross_validate, train
from tests.workflow.support import (
    TINY,
    TINY_FLAGS,
    TINY_REFINER,
    assert_same_weights,
    contents,
    interrupt_write,
    write_lines,
)


@pytest.fixture
def machine(monkeypatch):
    """Four cores and ample memory, on which the tiny runs count as large.

    What would run side by side runs in turn instead, and the list gets its number of processes.
    """
    widths = []

    def in_turn(tasks, places):
        widths.append(len(places))
        return [task(places[index % len(places)]) for index, task in enumerate(tasks.values())]

    monkeypatch.setattr(team, "side_by_side", in_turn)
    monkeypatch.setattr(resources, "_LEAST_WORK", 0)
    monkeypatch.setattr(resources, "available_memory", lambda: 1 << 40)
    monkeypatch.setattr("loky.cpu_count", lambda **_: 4)
    # The counts are only noted, as real threads would crowd the machine that runs the tests.
    threads = [8]
    monkeypatch.setattr("fastdil.backends.cpu.cores._within_quota", lambda count: count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(
        plans, "score_run", lambda *a: widths.append(f"{threads[-1]} threads") or score_run(*a)
    )
    return widths


def test_runs_side_by_side_equal_runs_in_turn_and_name_their_lines(command, data, out, tmp_path):
    flags = "--split", "all", "--seed", 0, "--seed", 1, *TINY_FLAGS
    with using_threads(1):
        outcome = command("train", data, "--out", out, "--jobs", 2, *flags)
        expected = command("train", data, "--out", tmp_path / "in turn", "--jobs", 1, *flags)
    assert (outcome.status, outcome.out) == (0, expected.out)
    found, wanted = (
        sorted(line.rpartition(",")[0] for line in one.err.splitlines()) for one in (outcome, expected)
    )
    assert found == wanted
    assert found[-1].startswith("seed_1/split_2: epoch 2/2: loss")
    for run in out.glob("*/split_*"):
        assert_same_weights(run, tmp_path / "in turn" / run.relative_to(out))
    assert contents(out / "seed_1") == contents(tmp_path / "in turn/seed_1")


def test_folds_side_by_side_equal_folds_in_turn(caplog, data, out, clean_run, tmp_path):
    with using_threads(1), caplog.at_level(logging.INFO, "fastdil"):
        refine(clean_run, data, out, jobs=2, **TINY_REFINER)
        processes = {record.process for record in caplog.records if record.message.startswith("fold")}
        refine(clean_run, data, tmp_path / "in turn", jobs=1, **TINY_REFINER)
    assert len(processes - {os.getpid()}) == 2
    assert_same_weights(out, tmp_path / "in turn")


@pytest.mark.parametrize(
    ("options", "memory", "expected"),
    [
        ({"seed": [0, 1, 2]}, 100, [4] + ["1 threads"] * 6),
        ({}, 100, [2] + ["2 threads"] * 2),
        ({"seed": [0, 1]}, 2, [2] + ["2 threads"] * 4),
        ({}, 1, ["4 threads"] * 2),
        ({"jobs": 1}, 100, ["4 threads"] * 2),
        ({"jobs": 9}, 1, [2] + ["2 threads"] * 2),
    ],
)
def test_the_cores_and_the_memory_decide_the_jobs(monkeypatch, machine, data, out, options, memory, expected):
    monkeypatch.setattr(resources, "available_memory", lambda: memory << 30)
    cross_validate(data, out, **TINY | options | {"epochs": 1})
    assert machine == expected
    assert torch.get_num_threads() == 8


@pytest.mark.parametrize(
    ("first", "then", "expected"), [(2, 1, ["2 threads"] * 2), (1, None, ["4 threads"] * 2)]
)
def test_resumed_runs_keep_their_threads(monkeypatch, machine, data, out, first, then, expected):
    interrupt_write(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        cross_validate(data, out, jobs=first, **TINY)
    machine.clear()
    cross_validate(data, out, resume=True, jobs=then, device="cpu")
    assert machine == expected


def test_bound_threads_all_serve_one_run_at_a_time(monkeypatch, machine, data, out):
    code = "from fastdil.backends.cpu import cores; print(cores.is_pinned())"
    bound = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"OMP_PROC_BIND": "true"})
    assert bound.strip() == b"True" or sys.platform != "linux"
    monkeypatch.setattr(resources, "is_pinned", lambda: True)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)  # the affinity of the first thread
    with pytest.raises(InputError, match="OMP_PROC_BIND"):
        cross_validate(data, out, jobs=2, **TINY)
    cross_validate(data, out, **TINY | {"epochs": 1})
    assert machine == ["8 threads"] * 2


def test_the_folds_of_several_runs_share_what_is_left(machine, data, out, tmp_path):
    train(data, tmp_path / "runs", seed=[0, 1], jobs=1, **TINY)
    machine.clear()
    refine(tmp_path / "runs", data, out, **TINY_REFINER | {"epochs": 1})
    assert machine == [2, *[2, "2 threads"] * 2]  # two runs at once, each with two folds at once
    run = load_run(out / "seed_1").run
    assert (run.threads, run.fold_threads) == (2, 1)


@pytest.mark.parametrize(
    ("any_gpu", "jobs", "expected"), [(True, None, [0, 1]), (True, 3, [0, 1, 0]), (False, None, [1])]
)
def test_each_gpu_gets_a_run(monkeypatch, machine, data, out, any_gpu, jobs, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    three = [training.TRAIN.prepare(training.Request(DataFolder(data), out, {}))] * 3
    _, shared = resources.share_machine(three, Team(torch.device("cuda", 1)), jobs, any_gpu)
    assert [device.index for device in shared.places] == expected


@pytest.mark.parametrize(
    ("line", "path"),
    [("0::/job/step", "job/memory.max"), ("9:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_control_groups_limit_bounds_the_memory(tmp_path, line, path):
    write_lines(tmp_path / "proc/self/cgroup", [line])
    write_lines(tmp_path / "sys/fs/cgroup/memory.max", ["max"])
    assert resources.available_memory(tmp_path) > 0
    write_lines(tmp_path / "sys/fs/cgroup" / path, [1 << 20])
    assert resources.available_memory(tmp_path) < 0  # this process alone takes more


@pytest.mark.parametrize(
    ("task", "message"),
    [("error", "^second: no good$"), ("kill", "second: its process was killed.*--resume")],
)
def test_the_first_failure_stops_the_other_processes(caplog, task, message):
    def endless(place):
        log.warning("started")
        time.sleep(600)

    def failing(place):
        log.warning("started")
        if task == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise InputError("no good")

    with pytest.raises(InputError, match=message):
        side_by_side({"first": endless, "second": failing}, [0, 1])
    assert caplog.records
    assert not [one for one in psutil.Process().children() if "LokyProcess" in " ".join(one.cmdline())]


ENDLESS = """
import signal, time
from fastdil.workflow.fitting.workers import log, side_by_side

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it

def endless(place):
    log.warning("started")
    time.sleep(600)

side_by_side({"a": endless, "b": lambda place: side_by_side({"c": endless}, [0])}, [0, 1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT"])
def test_a_kill_leaves_no_process_behind(name):
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stderr=subprocess.PIPE, text=True) as process:
        assert [process.stderr.readline() for _ in range(2)] == ["started\n"] * 2
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(getattr(signal, name))
        process.communicate(timeout=120)  # it returns once the last process has closed the pipe
    assert len(children) >= 3
    for child in psutil.wait_procs(children, timeout=1)[1]:
        assert child.status() == psutil.STATUS_ZOMBIE  # ended, in a container that collects no orphans
