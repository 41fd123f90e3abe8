import pytest
import torch

from bench import measure, timing
from bench.runners import runtimes


@pytest.fixture(autouse=True)
def _leave_torch_as_found():
    threads = torch.get_num_threads()
    with torch.random.fork_rng(devices=[]):
        yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _no_lasting_exports(monkeypatch, tmp_path):
    monkeypatch.setattr(runtimes, "EXPORTS", tmp_path / "exports")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    """Nothing here depends on a time, so the care that timing takes would only slow the tests."""
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.0)
    monkeypatch.setattr(timing, "COLD_SECONDS", 0.0)
    monkeypatch.setattr(timing.gc, "collect", lambda generation=2: 0)
    monkeypatch.setattr(measure, "forget_earlier_cases", lambda: None)
