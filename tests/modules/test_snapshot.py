"""A snapshot sees every change to a model but that of its tensors' values."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fastdil
from fastdil import torch_private
from fastdil.modules import fusion
from fastdil.modules.snapshot import Snapshot


@pytest.fixture
def model():
    model = nn.Sequential(nn.Conv1d(2, 1, 1), nn.BatchNorm1d(1), nn.Dropout(), nn.Sequential())
    model.config, model.scale = SimpleNamespace(steps=[{"rate": 1}]), torch.ones(1)
    model.table = np.ones(3)
    return model


CHANGES = {
    "child": lambda m, _: m.__setitem__(2, nn.Dropout()),
    "first child": lambda m, _: m[3].append(nn.ReLU()),
    "class": lambda m, _: setattr(m[2], "__class__", nn.Dropout1d),
    "root's class": lambda m, _: setattr(m, "__class__", type("Other", (nn.Sequential,), {})),
    "hook": lambda m, _: m[0].register_forward_pre_hook(print),
    "backward hook": lambda m, _: m.register_full_backward_hook(print),
    "global hook": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, print),
    "table of hooks": lambda m, _: setattr(m[0], "_forward_hooks", {}),
    "forward": lambda m, _: setattr(m[0], "forward", torch.sin),
    "forward of a class": lambda _, patch: patch.setattr(nn.BatchNorm1d, "forward", torch.sin),
    "equal parameter": lambda m, _: setattr(m[0], "bias", nn.Parameter(m[0].bias.data)),
    "no parameter": lambda m, _: setattr(m[0], "bias", None),
    "new parameter": lambda m, _: setattr(m[2], "extra", nn.Parameter(torch.ones(2))),
    "address": lambda m, _: setattr(m[0].weight, "data", m[0].weight.data.clone()),
    "buffer": lambda m, _: setattr(m[1], "running_mean", m[1].running_mean.clone()),
    "requires_grad": lambda m, _: m[0].bias.requires_grad_(False),
    "mode": lambda m, _: m[1].eval(),
    "rate": lambda m, _: setattr(m[2], "p", 0.1),
    "deep in a config": lambda m, _: m.config.steps[0].update(rate=2),
    "equal tensor": lambda m, _: setattr(m, "scale", torch.ones(1)),
    "array": lambda m, _: setattr(m, "table", np.zeros(3)),
}


@pytest.fixture(autouse=True, params=["by versions", "by contents"])
def _method(request, monkeypatch):
    if request.param == "by contents":
        monkeypatch.setattr(torch_private, "dict_versions", lambda _: None)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(model, change, monkeypatch):
    snapshot = Snapshot(model)
    assert snapshot.is_current()
    CHANGES[change](model, monkeypatch)
    assert not snapshot.is_current()


def test_a_training_step_is_no_change(model):
    snapshot = Snapshot(model)
    model(torch.randn(2, 2, 5)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    model.load_state_dict(model.state_dict())
    model.eval().train()
    model[2].p = float("0.5")
    assert snapshot.is_current()


def test_a_model_may_hold_tensors_that_have_no_address():
    stage, x = fastdil.SingleStageModel(2, 8, 6, 5).eval(), torch.randn(1, 6, 9)
    stage.graph = torch.eye(2).to_sparse()
    stage.register_forward_hook(lambda module, _, logits: setattr(module, "last", logits))
    expected = torch.func.vmap(stage)(x[None])[0]
    torch.testing.assert_close(stage(x), expected)


def test_an_unchanged_model_is_read_once():
    model, x = fastdil.MS_TCN2(2, 2, 1, 8, 6, 5), torch.randn(1, 6, 9)
    with mock.patch.object(fusion, "read_stage", wraps=fusion.read_stage) as read:
        model(x), model(x)
        assert read.call_count == 2
        model.Rs[0].eval()
        model(x), model(x)
        assert read.call_count == 3


def test_what_a_model_remembers_is_not_copied_and_does_not_keep_it_alive():
    stage = fastdil.SingleStageModel(2, 8, 6, 5)
    before = len(pickle.dumps(stage))
    stage(torch.randn(1, 6, 9))
    assert len(pickle.dumps(stage)) == before
    for twin in (copy.copy(stage), copy.deepcopy(stage), stage._replicate_for_data_parallel()):
        assert not hasattr(twin, "_memo")
    weight = weakref.ref(stage.conv_out.weight)
    gc.disable()
    try:
        del stage, twin
        assert weight() is None
    finally:
        gc.enable()
