"""What the kernels do about cores that are shared, or that a quota takes away."""

import os
import resource
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch

from fastdil.backends.cpu import cores
from tests.csrc.support import large_case
from tests.support import assert_identical, whole_stage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how long threads wait")


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def spare_teams():
    return sum(thread.name == "fastdil-spare-team" for thread in threading.enumerate())


def sleeps_in_torchs_own_loops(count=200):
    x, before = torch.ones(200_000), resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(count):
        x.neg_()
        sum(range(10_000))  # far longer than the short spin, and far shorter than the long one
    return (resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before) / count


def test_waiting_behind_another_process_is_seen():
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(everywhere)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        waits, start = cores._Waits(), time.thread_time()
        waits.worst_share()
        while time.thread_time() < start + 0.3:
            pass
        assert waits.worst_share() > cores._SHARED_ABOVE
        assert waits.worst_share() is None
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, everywhere)


def test_threads_sleep_while_the_cores_are_shared_and_no_bit_changes(best_set, threads, monkeypatch):
    threads(2)
    share, environment = mock.Mock(return_value=0.0), dict(os.environ)
    monkeypatch.setattr(cores._Waits, "worst_share", share)
    monkeypatch.setattr(cores, "_LOOK_SECONDS", 0.001)
    monkeypatch.setattr(cores, "_next_look", 0.0)
    case = large_case(whole_stage("official", [1, 2, 8, 4]), 1, 900, 32)
    wait_until(lambda: not cores._watching.locked())
    alone, teams = case.fused("cpu"), spare_teams()
    assert not cores._watching.locked()

    share.return_value, cores._next_look = 0.5, 0.0
    assert_identical(case.fused("cpu"), alone)
    assert cores._watching.locked()
    assert sleeps_in_torchs_own_loops() > 0.5
    assert (torch.get_num_threads(), dict(os.environ)) == (2, environment)

    share.return_value = 0.0
    wait_until(lambda: not cores._watching.locked() and spare_teams() <= teams)


QUOTA = """
import os, loky, torch
from unittest import mock
from fastdil.backends.cpu import cores, extension
from tests.csrc.support import large_case
from tests.support import assert_identical, whole_stage

case = large_case(whole_stage("official", [1, 2, 8, 4]), 1, 900, 32)
torch.set_num_threads(2)
expected = case.fused("cpu")
torch.set_num_threads(6)
teams, allocate = set(), extension._allocate
extension._allocate = lambda size: (teams.add(torch.get_num_threads()), allocate(size))[1]
with mock.patch("loky.cpu_count", lambda: 2), mock.patch("os.sched_getaffinity", lambda _: range(8)):
    assert_identical(case.fused("cpu"), expected)
print(teams, torch.get_num_threads())
"""


def test_a_call_takes_no_more_threads_than_the_quota_and_gives_the_rest_back():
    """In a process of its own, since the spare team of a quota stays for good."""
    assert subprocess.check_output([sys.executable, "-c", QUOTA], text=True).strip() == "{2} 6"
