from dataclasses import replace

import pytest
import torch
from torch import nn

import fastdil
from bench.case import EAGER
from bench.cases.layers import layer_case
from bench.cases.loss import loss_case
from bench.contestants import Contestant
from bench.measure import measure
from bench.runners.eager import TorchRunner
from bench.trial import Trial
from tests.bench.support import SETTINGS, by_name

FRAMES = 40


class Altered(nn.Module):
    def __init__(self, inner, alter):
        super().__init__()
        self.inner, self.alter = inner, alter

    def forward(self, *inputs):
        return self.alter(self.inner(*inputs))


def race(alter, settings=SETTINGS):
    case = layer_case("residual-layer", "training", (FRAMES,), peers=EAGER)
    return measure(replace(case, fused={"suspect": lambda peer: Altered(peer, alter)}), settings)


def test_contestants_that_agree_are_timed_in_every_round():
    result = race(lambda y: y, replace(SETTINGS, rounds=4))
    assert result.sound
    assert [len(entry.samples_ms) for entry in result.entries] == [4, 4]
    assert 0 < result.entries[0].output_error < 1e-6
    assert 0 < result.entries[0].gradient_error < 1e-5


@pytest.mark.parametrize(
    ("alter", "failure"),
    [
        (lambda y: y * 1.0001, "outputs are off by 1.0e-04"),
        (lambda y: y * torch.nan, "outputs are off by nan"),
        (lambda y: y + 0.01 * (y - y.detach()), "gradients are off by 1.0e-02"),
        (lambda y: y[..., 1:], "shapes"),
        (lambda y: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_or_broken_contestant_gets_no_time_and_stops_nobody_else(alter, failure):
    result = race(alter)
    suspect, eager = result.entries
    assert failure in suspect.failure
    assert not suspect.samples_ms
    assert not result.sound
    assert eager.ranked


def test_a_contestant_that_breaks_while_timed_loses_its_times():
    calls = iter(range(4))  # the check, two for memory, and the first round
    suspect, eager = race(lambda y: y + 0 * next(calls), replace(SETTINGS, rounds=3)).entries
    assert "StopIteration" in suspect.failure
    assert (len(suspect.samples_ms), len(eager.samples_ms)) == (0, 3)


def test_wrong_values_timed_on_request_get_no_speedup():
    result = race(lambda y: y * 2, replace(SETTINGS, time_wrong=True))
    assert result.entries[0].samples_ms
    assert result.speedup(result.entries[0]) is None
    assert not result.sound


@pytest.mark.parametrize(("factor", "is_ranked"), [(1.0001, True), (1.01, False)])
def test_a_peer_may_round_more_than_fastdil_but_not_compute_something_else(factor, is_ranked, monkeypatch):
    def runner(contestant, trial):
        return TorchRunner(trial, Altered(trial.plain(), lambda y: y * factor))

    monkeypatch.setattr(Contestant, "runner", runner)
    assert [entry.ranked for entry in race(None).entries] == [False, is_ranked]


def test_low_precision_is_held_to_twice_the_error_of_eager():
    settings = replace(SETTINGS, dtype="bfloat16", peers=())
    assert race(lambda y: y, settings).entries[0].output_error > 1e-4
    assert race(lambda y: y, settings).sound
    assert not race(lambda y: y * 1.01, settings).sound


def test_fastdil_cannot_fall_back_to_its_reference():
    class InFloat64(fastdil.SegmentationLoss):
        def forward(self, logits, target):
            return super().forward(logits.double(), target)

    case = replace(loss_case(3, (FRAMES,), peers=()), fused={"fastdil": lambda _: InFloat64()})
    assert "'cpu' back end cannot serve" in measure(case, SETTINGS).entries[0].failure


def test_saved_memory_is_what_autograd_keeps_with_dropout_on():
    eager = by_name(race(lambda y: y))["eager"]
    relu_output_and_dropout_mask = 2 * 64 * FRAMES * 4
    assert eager.saved_bytes == pytest.approx(relu_output_and_dropout_mask, abs=64)
    assert eager.peak_bytes > eager.saved_bytes


def test_a_training_step_runs_adam_at_each_length_and_keeps_the_checked_weights():
    trial = Trial(layer_case("residual-layer", "training", (5, 9)), SETTINGS)
    runner = TorchRunner(trial, trial.plain())
    assert [step()[0].shape[2] for step in runner.steps()] == [5, 9]
    assert [state["step"] for state in runner.optimizer.state.values()] == [2] * 4
    torch.testing.assert_close(runner.module.state_dict(), trial.plain().state_dict(), rtol=0, atol=0)
