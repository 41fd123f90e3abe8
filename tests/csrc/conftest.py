import pytest
import torch

from fastdil.backends.cpu.extension import take_paths
from tests.conftest import CPU_TARGETS, run_on


@pytest.fixture(params=CPU_TARGETS, ids=str)
def each_set(request):
    yield from run_on(request.param)


@pytest.fixture(params=CPU_TARGETS[:1], ids=str)
def best_set(request):
    yield from run_on(request.param)


@pytest.fixture
def paths():
    """Returns the special ways of computing that have run since the test began, or since its last call."""
    take_paths()
    return take_paths


@pytest.fixture
def threads(monkeypatch):
    """Sets torch's thread count until the test ends, whatever the machine's quota."""
    monkeypatch.setattr("fastdil.backends.cpu.cores._within_quota", lambda threads: threads)
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
