"""The real launcher, on a stand-in for the driver, and the reasons why it cannot run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from fastdil.kernels import backend

triton = pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="builds a stand-in driver")
def test_every_launch_gets_its_arguments_even_when_threads_start_together():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.stand_in_driver"]
    run = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert {"pack_kernel", "layer_fwd_kernel", "layer_bwd_kernel", "loss_bwd_kernel"} <= set(
        run.stdout.split()
    )


def refusal_on(capability):
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
        return backend.refusal.__wrapped__(torch.device("cuda", 0))


def test_an_old_card_is_refused_with_the_reason():
    assert "compute capability 8.0" in refusal_on((7, 5))


def test_a_machine_without_a_c_compiler_is_refused_with_the_reason(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert "needs a C compiler, and found no gcc or clang" in refusal_on((9, 0))
    monkeypatch.setenv("CC", "no-such-cc")
    assert "found no no-such-cc" in refusal_on((9, 0))


def test_a_launcher_that_does_not_build_is_refused_with_the_reason(monkeypatch):
    monkeypatch.setenv("CC", sys.executable)
    failure = mock.PropertyMock(side_effect=RuntimeError("no Python.h"))
    with mock.patch.object(type(triton.runtime.driver), "active", failure):
        assert "Python's headers and libcuda.so.1: no Python.h" in refusal_on((9, 0))
    with mock.patch.object(type(triton.runtime.driver), "active"):
        assert refusal_on((9, 0)) is None
