"""The steps of "Add a backbone" in docs/architecture.md."""

import numpy as np
import onnxruntime
import pytest
from torch import nn

from fastdil import DilatedResidualLayer, load_run
from fastdil.modules.parts import StageParts
from fastdil.modules.stages import StageModule
from fastdil.workflow.exporting import export
from fastdil.workflow.models import MODELS
from fastdil.workflow.models.recipe import Recipe
from fastdil.workflow.refinement import refine
from fastdil.workflow.training import train
from tests.workflow.support import TINY_REFINER, checkpoint


class Triadic(StageModule):
    return_features = False

    def __init__(self, layers, width, dim, classes):
        super().__init__()
        self.first = nn.Conv1d(dim, width, 1)
        self.layers = nn.ModuleList(DilatedResidualLayer(3**index, width, width) for index in range(layers))
        self.last = nn.Conv1d(width, classes, 1)

    def parts(self):
        return StageParts(list(self.layers), self.first, self.last)


class TriadicRecipe(Recipe):
    takes = ("layers", "width")
    defaults = {"layers": 2, "width": 8}  # noqa: RUF012

    def build(self, feature_dim, num_classes):
        return Triadic(self.settings.layers, self.settings.width, feature_dim, num_classes)


def test_a_stage_and_a_recipe_are_all_that_a_new_backbone_needs(monkeypatch, data, out, tmp_path):
    monkeypatch.setitem(MODELS, "triadic", TriadicRecipe)
    options = {"model": "triadic", "device": "cpu", "batch_size": 2, "standardize": True}
    assert train(data, out, epochs=15, learning_rate=0.02, **options)["Acc"] > 80
    assert checkpoint(out)["history"][-1]["accuracy"] > 80
    assert refine(out, data, tmp_path / "refined", fold_epochs=1, **TINY_REFINER)["Acc"] > 80
    with pytest.raises(ValueError, match="--stages does not apply"):
        train(data, tmp_path / "other", stages=2, **options)

    x = np.load(data / "features/x.npy")
    export(out, tmp_path / "model.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"features": x[None]})[0][0]
    np.testing.assert_allclose(found, load_run(out).predict(x).probabilities, atol=1e-5)
