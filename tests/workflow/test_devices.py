"""The switches for the back end, graphs and precision."""

import pytest
import torch

from fastdil import backends, use_backend
from fastdil.replay.graphs import Graphs
from fastdil.workflow import training
from fastdil.workflow.refinement import refine
from fastdil.workflow.training import train
from tests.replay.recorded_graphs import recorded_graphs
from tests.workflow.support import TINY, TINY_FLAGS, TINY_REFINER, as_flags, assert_same_weights, checkpoint


@pytest.fixture
def steps(monkeypatch):
    """The back end and cuDNN's flags in each training step of a backbone."""
    seen, batch, cudnn = set(), training.BackboneTask._batch, torch.backends.cudnn

    def noted(*arguments):
        seen.add((backends.chosen(), cudnn.deterministic, cudnn.benchmark))
        return batch(*arguments)

    monkeypatch.setattr(training.BackboneTask, "_batch", noted)
    return seen


def test_the_reference_back_end_runs_no_kernel(command, monkeypatch, data, out, tmp_path):
    for name in ("stage_forward", "loss_forward"):
        monkeypatch.setattr(backends.load("cpu"), name, lambda *_: pytest.fail("a kernel ran"))
    assert command("train", data, "--out", out, "--backend", "reference", *TINY_FLAGS).status == 0
    flags = "--backend", "reference", *as_flags(TINY_REFINER)
    assert command("refine", out, data, "--out", tmp_path / "refined", *flags).status == 0


def test_a_back_end_that_cannot_serve_is_refused_at_once(command, monkeypatch, data, out):
    monkeypatch.setattr(backends.load("cpu"), "refusal", lambda device: "too old")
    command("train", data, "--out", out, "--backend", "cpu", *TINY_FLAGS).assert_refused(
        "--backend", "too old"
    )
    assert not out.exists()


def test_no_graphs_replays_nothing(command, monkeypatch, data, out, tmp_path):
    replays, run = [], Graphs.run
    monkeypatch.setattr(Graphs, "run", lambda *arguments: replays.append(1) or run(*arguments))
    with recorded_graphs():
        assert command("train", data, "--out", out, "--no-graphs", *TINY_FLAGS).status == 0
        flags = "--no-graphs", *as_flags(TINY_REFINER)
        assert command("refine", out, data, "--out", tmp_path / "refined", *flags).status == 0
        assert not replays
        command("train", data, "--out", out, "--resume", "--device", "cpu")
    assert replays


def test_cudnn_is_deterministic_for_a_run_and_the_callers_choices_remain(monkeypatch, steps, data, out):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with use_backend("reference"):
        train(data, out, **TINY)
    assert steps == {("reference", True, False)}
    assert (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark) == (False, True)


def test_bfloat16_trains_the_backbone_and_its_folds_and_resumes_exactly(monkeypatch, data, out, tmp_path):
    dtypes, accuracy = [], training.BackboneTask._accuracy

    def noted(task, samples, output, target):
        dtypes.append(output.dtype)
        return accuracy(task, samples, output, target)

    monkeypatch.setattr(training.BackboneTask, "_accuracy", noted)
    scores = train(data, out, precision="bfloat16", **TINY)
    train(data, tmp_path / "resumed", precision="bfloat16", **TINY | {"epochs": 1})
    assert train(data, tmp_path / "resumed", resume=True, **TINY) == scores
    assert_same_weights(out, tmp_path / "resumed")
    refine(out, data, tmp_path / "refined", **TINY_REFINER)
    assert dtypes == [torch.bfloat16] * 30
    assert {weight.dtype for weight in checkpoint(out)["model"].values()} == {torch.float32}
    with pytest.raises(ValueError, match="started with --precision bfloat16"):
        train(data, out, resume=True, precision="float32")
