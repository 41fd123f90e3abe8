"""The report says what was fused, and why the rest was not."""

import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import fastdil
from bench import plain
from tests.swapping.support import Layer, Net, Twins, frames, written


def test_a_full_model_reports_each_stage():
    report = fastdil.swap(plain.MS_TCN2(11, 10, 3, 64, 2048, 19))
    assert report.fused_layers == 41
    assert str(report).splitlines()[:3] == [
        "Fused 41 layers in 4 stacks",
        "  PG.conv_dilated_1.0 to PG.conv_dilated_1.10: 11 dual layers, input projection, output projection",
        "  Rs.0.layers.0.conv_dilated to Rs.0.layers.9.conv_dilated: "
        "10 residual layers, softmax, input projection, output projection",
    ]
    assert not report.near_misses
    assert not report.untraced


def test_near_misses_and_untraced_parents_are_printed():
    def forward(s, x):
        print(x.shape)
        return Net.forward(s, x)

    model = written(Net, forward)
    model.layers[1] = Layer(groups=2)
    assert str(fastdil.swap(model)).splitlines() == [
        "Fused 2 layers in 2 stacks",
        "  layers.0.wide: 1 residual layer",
        "  layers.2.wide: 1 residual layer",
        "Not fused",
        "  layers.1.wide: a convolution is grouped",
        "Run as written",
        "  Net: forward uses print",
    ]


def test_a_model_without_layers_is_not_touched():
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(), nn.LazyLinear(2))
    assert str(fastdil.swap(model)) == "Fused 0 layers in 0 stacks"
    assert "forward" not in vars(model)


def test_fastdils_own_modules_are_left_as_they_are():
    twins = Twins(nn.Sequential(fastdil.SingleStageModel(2, 8, 5, 8), Layer()))
    assert twins.report.fused_layers == 1
    assert "fused already" in dict(twins.report.untraced)["0"]
    assert twins.compare(frames()) == [2, 1]


def test_swapping_does_not_wait_for_the_compiler_to_load():
    script = (
        "import sys, fastdil; from bench import plain;"
        "assert fastdil.swap(plain.DilatedResidualLayer(1, 4, 4)).fused_layers == 1;"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_only_a_module_can_be_swapped():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        fastdil.swap([Layer()])
