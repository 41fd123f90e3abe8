"""Training under torchrun."""

import sys

import pytest
import torch

from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.fitting.team import Team
from fastdil.workflow.fitting.trainer import plan_steps
from fastdil.workflow.training import train
from tests.processes import assert_clean_exit, torchrun
from tests.workflow.support import TINY, TINY_FLAGS, as_flags, checkpoint, edit_features, edit_text, poison


@pytest.mark.parametrize(("samples", "batch_size", "size"), [(5, 1, 2), (7, 2, 3), (1, 4, 3), (8, 2, 2)])
def test_uneven_shards_count_every_sample_once(samples, batch_size, size):
    teams = [Team(torch.device("cpu"), rank, size) for rank in range(size)]
    plans = [plan_steps(list(range(samples)), batch_size, team) for team in teams]
    counted = [sample for plan in plans for step in plan if step.weight for sample in step.samples]
    assert sorted(counted) == list(range(samples))
    for turn in zip(*plans, strict=True):
        assert sum(step.weight for step in turn) == pytest.approx(size)
        assert all(0 < len(step.samples) <= batch_size for step in turn)


def test_two_processes_train_like_one_with_twice_the_batch(data, out, tmp_path):
    # With equal lengths, the mean of two videos' losses is the loss of their batch.
    edit_features(data.glob("features/*"), lambda x: x[:, :60])
    edit_text(data.glob("groundTruth/*"), lambda text: "\n".join(text.split()[:60]))
    options = {"dropout": 0.0, "validation": 0.4, "patience": 2, "standardize": True}
    result = torchrun("train", data, "--out", out, *TINY_FLAGS, *as_flags(options)[:-1])
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("F1@50") == 1
    assert f"{evaluate(data, out)['Acc']:.2f}" in result.stdout
    train(data, tmp_path / "single", batch_size=2, **options, **TINY)
    # Adam's moments show a wrongly scaled gradient, which the weights would hide.
    ours, theirs = (checkpoint(run)["optimizer"]["state"] for run in (out, tmp_path / "single"))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-7)


def test_non_finite_features_stop_every_process_with_one_message(data, out):
    poison(data / "features" / "c.npy")
    result = torchrun("train", data, "--out", out, *TINY_FLAGS)
    assert result.returncode != 0
    assert result.stderr.count("c.npy: non-finite features") == 1


THREADS_AFTER_TRAINING = """
import sys
from fastdil.workflow.training import train
from tests.processes import print_threads
train(*sys.argv[1:], epochs=1, layers=1, stages=1, device="cpu")
print_threads()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_process_group_is_left_to_abort_the_exit(data, out):
    result = torchrun(data, out, program=("--no-python", sys.executable, "-c", THREADS_AFTER_TRAINING))
    assert_clean_exit(result)
