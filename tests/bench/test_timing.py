from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from bench import timing


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test says so. Other threads spin until `busy_until`."""
    clock = SimpleNamespace(now=0.0, busy_until=0.0)
    clock.perf_counter = lambda: clock.now
    clock.process_time = lambda: min(clock.now, clock.busy_until)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_each_round_starts_with_the_next_contestant(clock):
    order = []
    timing.interleave([partial(order.append, name) for name in "abc"], budget=-1, min_rounds=3)
    assert "".join(order) == "abcbcacab"


def test_rounds_go_on_until_the_budget_is_spent(clock):
    timing.interleave([partial(clock.sleep, 1)], budget=4.5, min_rounds=1)
    assert clock.now == 5


def test_a_sample_is_the_mean_step_over_all_lengths(clock, monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.04)
    monkeypatch.setattr(timing, "COLD_SECONDS", 0.25)
    steps = [partial(clock.sleep, 0.001), partial(clock.sleep, 0.005)]
    lane = timing.Lane(steps, nullcontext, torch.device("cpu"))
    lane.take_turn()
    lane.take_turn()
    assert lane.passes == 7
    assert lane.samples_ms == pytest.approx([3, 3])


@pytest.mark.parametrize(("seconds", "sample_ms"), [(0.1, 100), (1, 1005)])
def test_only_a_long_pass_is_timed_cold(clock, monkeypatch, seconds, sample_ms):
    monkeypatch.setattr(timing, "COLD_SECONDS", 0.25)
    costs = iter([seconds + 0.005, seconds + 0.005, seconds])
    lane = timing.Lane([lambda: clock.sleep(next(costs))], nullcontext, torch.device("cpu"))
    lane.take_turn()
    assert lane.samples_ms == pytest.approx([sample_ms])


def test_a_turn_waits_for_spinning_threads(clock):
    clock.busy_until, starts = 0.1, []
    timing.Lane([lambda: starts.append(clock.now)], nullcontext, torch.device("cpu")).take_turn()
    assert 0.1 <= starts[0] < 0.13
