"""`make gpu-check`'s script, with stand-ins for Python and compute-sanitizer that log their calls."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def check(tmp_path):
    for name in ("python", "compute-sanitizer"):
        script = f'#!/bin/sh\necho "{name} $*" >>{tmp_path}/calls\ncase "$*" in *"$HANGS"*) sleep 99;; esac\n'
        (tmp_path / name).write_text(script, "utf-8")
        (tmp_path / name).chmod(0o755)

    def run(*parts, hangs="nothing hangs", limit=330):
        settings = {"PYTHON": "python", "RESULTS": str(tmp_path), "HANGS": hangs, "LIMIT": str(limit)}
        environment = os.environ | settings | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["bash", Path(__file__).with_name("gpu_check.sh"), *parts]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
        return done, (tmp_path / "calls").read_text("utf-8").splitlines() if done.stdout else []

    return run


def test_a_part_runs_alone_and_the_sanitizers_get_compiled_kernels(check):
    done, calls = check("sanitizers")
    assert done.returncode == 0
    assert [call.split(" --error")[0] for call in calls[2:]] == [
        "python -m tests.kernels.every_kernel",
        "compute-sanitizer --tool memcheck",
        "compute-sanitizer --tool racecheck",
    ]


def test_ms_tcn2_is_timed_first(check):
    timed = [call for call in check()[1] if "--jobs 0" in call]
    assert ["--case ms-tcn++/" in call for call in timed] == [True, False]


@pytest.mark.parametrize(
    ("hangs", "failed"), [("--compile-only", "nothing"), ("tests/ops", "kernels (out of time)")]
)
def test_whatever_hangs_is_stopped(check, hangs, failed):
    done, calls = check("kernels", "figures", hangs=hangs, limit=2)
    assert done.stdout.endswith(f"Failed: {failed}\n")
    assert "--jobs 0" in calls[-1]


def test_an_unknown_part_is_named(check):
    assert "no part 'kernel'" in check("kernel")[0].stderr
