"""The report says what was fused, and why the rest was not."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import fastdil
from bench import plain
from fastdil.backends import cpu
from fastdil.swapping import lookups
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
            wide = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.ReLU())
            parts["feed_forward"] = written(nn.Module, lambda s, x: s.layer(x), extra={"layer": wide})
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
    ((_, advice),) = report.advice
    assert f"from fastdil.asformer import {kind}`" in advice


def test_the_report_on_asformer_is_brief_and_does_not_blame_tracing():
    assert str(fastdil.swap(asformer_as_published())).splitlines() == [
        "Fused 9 layers in 9 stacks",
        "  encoder.layers.0.feed_forward.layer.0 and 8 more: 1 convolution in series, relu",
        "A series runs on the CPU's kernels where they win, and in plain PyTorch on CUDA.",
        "To go faster",
        "  MyTransformer: if this is the official MyTransformer, "
        "`from fastdil.asformer import MyTransformer` fuses all of it",
    ]


def holding(**parts):
    return written(nn.Module, lambda s, x: print(x), extra=parts)


def diffact_module(extra_inputs):
    conv = partial(nn.Conv1d, out_channels=4, kernel_size=1)
    layer = holding(
        conv_block=nn.Sequential(nn.Conv1d(4, 4, 5, padding=2)),
        att_linear_q=conv(4 + extra_inputs),
        att_linear_k=conv(4 + extra_inputs),
        att_linear_v=conv(4),
        ffn_block=nn.Sequential(conv(4), nn.ReLU(), conv(4)),
        dropout=nn.Dropout(),
        norm=nn.InstanceNorm1d(4),
    )
    return holding(time_proj=nn.Linear(4, 4), layers=nn.ModuleList([layer]))


def test_for_diffact_the_report_names_the_classes_to_import():
    ends = {"conv_in": nn.Conv1d(4, 4, 1), "conv_out": nn.Conv1d(4, 4, 1)}
    model = holding(
        encoder=holding(**ends, encoder=diffact_module(0), dropout_channel=nn.Dropout2d()),
        decoder=holding(**ends, module=diffact_module(2), time_in=nn.ModuleList()),
        plain=diffact_module(0),
        crossed=diffact_module(2),
    )
    report = fastdil.swap(model)
    assert not report.untraced
    assert [re.search(r"from fastdil.diffact import (\w+)`", text)[1] for _, text in report.advice] == [
        *("EncoderModel", "DecoderModel", "MixedConvAttModule", "MixedConvAttModuleV2")
    ]


def test_other_attention_is_sent_to_window_attention_in_one_line():
    attention = holding(**{f"{name}_proj": nn.Linear(4, 4) for name in "qkv"})
    blocks = [holding(conv=nn.Conv1d(4, 4, 3), attention=attention) for _ in range(9)]
    assert str(fastdil.swap(nn.Sequential(*blocks))).splitlines()[3:] == [
        "To go faster",
        "  0.attention and 8 more: "
        "if it attends to nearby frames, call `fastdil.functional.window_attention` in it",
    ]


def test_like_lines_are_grouped_wherever_they_stand():
    convs = [nn.Conv1d(4, 4, 3, **options) for _ in range(9) for options in ({"groups": 2}, {"stride": 2})]
    assert str(fastdil.swap(nn.Sequential(*convs))).splitlines()[1:] == [
        "Not fused",
        "  0 and 8 more: a convolution is grouped",
        "  1 and 8 more: a convolution has a stride",
    ]


def test_a_series_on_cuda_is_not_called_fused():
    with FakeTensorMode():
        conv = nn.Conv1d(4, 4, 3, device="meta")
        conv.weight = nn.Parameter(torch.empty(4, 4, 3, device="cuda"), requires_grad=False)
    with mock.patch.object(
        lookups, "TENSOR_TYPES", (*lookups.TENSOR_TYPES, type(conv.weight), type(conv.bias))
    ):
        report = fastdil.swap(conv)
    assert str(report).splitlines() == [
        "Recognised, but run in plain PyTorch on this device",
        "  Conv1d: convolutions in series have no CUDA kernel",
    ]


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
