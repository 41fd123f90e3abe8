import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import fastdil
from fastdil import backends
from fastdil.backends import cpu

pytest.register_assert_rewrite(
    "tests.processes", "tests.support", "tests.swapping.support", "tests.workflow.support"
)

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if TRITON_DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


class Target(NamedTuple):
    backend: str
    device: str
    instruction_set: str | None = None

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def __str__(self):
        return f"{self.backend}-{self.instruction_set or ('interpreter' if self.interpreted else 'cuda')}"


# Without the extension the "cpu" target stays, and fails.
CPU_TARGETS = [Target("cpu", "cpu", name) for name in cpu.instruction_sets() or [None]]
TRITON_TARGET = Target("triton", TRITON_DEVICE)


def run_on(target):
    """Runs a test on `target`, with fresh buffers full of NaN, and proves that its kernels ran."""
    if target.backend == "triton" and find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    kernels, calls = backends.load(target.backend), []

    def counted(name):
        function = getattr(kernels, name)
        return mock.patch.object(kernels, name, lambda *args: (calls.append(name), function(*args))[1])

    with ExitStack() as stack:
        stack.enter_context(fastdil.use_backend(target.backend))
        stack.enter_context(
            mock.patch("fastdil.trial.DEVICE_TYPE", None)
        )  # these tests show more than it does
        for name in ("stage_forward", "window_forward", "loss_forward", "program_forward"):
            if hasattr(kernels, name):
                stack.enter_context(counted(name))
        if target.instruction_set:
            stack.enter_context(cpu.use_instruction_set(target.instruction_set))
        if target.interpreted:
            from tests.kernels.interpreter import workarounds

            stack.enter_context(workarounds())
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        torch.use_deterministic_algorithms(True, warn_only=True)  # also fills torch.empty with NaN
        stack.callback(torch.use_deterministic_algorithms, False)
        yield target
    assert calls, f"no kernel of {target} ran"


@pytest.fixture(params=[*CPU_TARGETS, TRITON_TARGET], ids=str)
def target(request):
    """Each back end, on each instruction set."""
    yield from run_on(request.param)


@pytest.fixture(params=[CPU_TARGETS[0], *([TRITON_TARGET] if TRITON_DEVICE == "cuda" else [])], ids=str)
def native(request):
    """Each back end that runs at full speed here, for tests too large for the interpreter."""
    yield from run_on(request.param)


@pytest.fixture
def triton_target():
    yield from run_on(TRITON_TARGET)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("FASTDIL_TEST_DATA")
    if not folder:
        pytest.skip("FASTDIL_TEST_DATA does not name the folder of golden files and real data")
    return Path(folder).resolve()
