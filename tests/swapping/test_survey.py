"""The report says what was fused, and why the rest was not."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch.nn.functional as F
from torch import nn

import fastdil
from bench import plain
from fastdil.backends import cpu
from tests.swapping.support import WIDTH, Layer, Net, Twins, frames, net_of, written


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


def calls_forward_of_layers(s, x):
    x = s.first.forward(x)
    for layer in s.layers:
        x = layer.forward(x)
    return s.last.forward(x)


def calls_forward_of_parts(s, x):
    return x + s.mix.forward(s.wide.forward(x).relu())


def takes_the_weights(s, x):
    return x + s.mix(F.conv1d(x, s.wide.weight, s.wide.bias, 1, s.wide.padding, s.wide.dilation).relu())


@pytest.mark.parametrize("layer_forward", [calls_forward_of_parts, takes_the_weights])
def test_a_layer_is_reported_once_however_its_convolutions_are_reached(layer_forward):
    model = written(Net, calls_forward_of_layers)
    model.layers = net_of(layer_forward).layers
    twins = Twins(model)
    assert str(twins.report).splitlines() == [
        "Fused 3 layers in 1 stack",
        "  layers.0.wide to layers.2.wide: 3 residual layers, input projection, output projection",
    ]
    assert twins.compare(frames()) == [3]


def test_layers_that_share_their_weights_each_count():
    model = Net()
    model.layers[1].wide.weight = model.layers[0].wide.weight
    report = fastdil.swap(model)
    assert (report.fused_layers, report.near_misses) == (3, ())


def test_nothing_is_called_fused_on_a_device_without_kernels(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "refusal", lambda device: "it is not built")
        twins = Twins(Net())
    assert (twins.report.fused_layers, twins.report.stacks) == (0, ())
    assert str(twins.report).splitlines() == [
        "Recognised, but run in plain PyTorch on this device",
        "  layers.0.wide to layers.2.wide: the 'cpu' back end cannot serve cpu: it is not built",
    ]
    assert twins.compare(frames()) == [3]  # once the kernels can serve it


def test_a_model_that_is_on_no_device_yet_counts_as_fused():
    assert fastdil.swap(Net().to("meta")).fused_layers == 3


def test_the_report_says_that_float64_has_no_kernels():
    assert "in plain PyTorch while it is torch.float64" in str(fastdil.swap(Layer().double()))


def attention_layer(s, x, f, mask):
    """Like the official one, it slices its windows in a loop over a size."""
    hidden = s.feed_forward(x)
    values = s.att_layer.value_conv(s.instance_norm(hidden))
    windows = [values[..., i : i + 2] for i in range(values.shape[2] // 2)]
    return (x + s.conv_1x1(hidden + s.att_layer.conv_out(windows[0]))) * mask


def asformer_as_published(norm=nn.InstanceNorm1d):
    model = plain.MyTransformer(2, 3, 2, 2, WIDTH, 5, 3, 0.3)
    model.encoder.dropout = model.dropout
    del model.dropout
    for stage in (model.encoder, *model.decoders):
        for index, layer in enumerate(stage.layers):
            parts = dict(layer.named_children()) | {"instance_norm": norm(WIDTH)}
            stage.layers[index] = written(nn.Module, attention_layer, extra=parts)
    return model


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ("", "MyTransformer"),
        ("encoder", "Encoder"),
        ("decoders.1", "Decoder"),
        ("encoder.layers.2", "AttModule"),
    ],
)
def test_for_asformer_the_report_names_the_class_to_import(part, kind):
    report = fastdil.swap(asformer_as_published().get_submodule(part))
    (reason,) = {reason for _, reason in report.near_misses}
    assert "does not fuse a norm or attention" in reason
    assert f"from fastdil.asformer import {kind}`" in reason


def test_many_near_misses_with_one_reason_take_one_line():
    lines = str(fastdil.swap(asformer_as_published())).splitlines()
    assert len(lines) == 3
    assert lines[2].startswith("  encoder.layers.0.feed_forward.layer.0 and the next 8: it is in an ASFormer")


def test_an_asformer_with_another_norm_is_not_sent_to_a_class_that_differs():
    assert "fastdil.asformer" not in str(fastdil.swap(asformer_as_published(nn.BatchNorm1d)))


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
