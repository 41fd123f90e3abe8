"""Each way of writing a layer is fused, and no near miss is taken for a whole layer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from bench import plain
from tests.swapping.support import CLASSES, FEATURES, WIDTH, Layer, Net, Twins, frame_mask, frames, net_of


def finish(s, x, hidden):
    return x + s.drop(s.mix(F.relu(hidden)))


def in_place(s, x):
    out = s.mix(F.relu(s.wide(x), inplace=True))
    out += x
    return out


def zeros_in_front(s, x):
    batch, channels, _ = x.shape
    padding = torch.zeros(batch, channels, s.reach, device=x.device, dtype=x.dtype)
    return finish(s, x, s.wide(torch.cat([padding, x], dim=2)))


def checks_its_input(s, x):
    assert isinstance(x, torch.Tensor)
    assert x.dim() == 3
    return x + s.update(x)


def checks_its_shape(s, x):
    assert len(x.shape) == 3
    _, channels, _ = x.shape
    assert channels == s.wide.in_channels
    if x.size(-2) != WIDTH or x.shape[0] < 1:
        raise ValueError(f"got {x.shape}")
    return s.update(x) + x


def adds_to_a_clone(s, x):
    out = x.clone()
    out += s.update(x)
    return out


def moved_zeros_in_front(s, x):
    padding = torch.zeros(x.shape[0], x.shape[1], s.reach).to(x.device)
    return finish(s, x, s.wide(torch.cat([padding, x], 2)))


def joined_by(join):
    return lambda: net_of(lambda s, x: x + F.relu(s.fuse(join([s.wide(x), s.other(x)]))), extra=DUAL_PARTS)


class CausalConv(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (2 * self.dilation[0], 0)))


class Chomp(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        return x[:, :, : -self.count].contiguous()


class Block(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.body = nn.Sequential(*parts, nn.ReLU(inplace=True), nn.Conv1d(WIDTH, WIDTH, 1), nn.Dropout(0.3))

    def forward(self, x):
        return self.body(x) + x


class BareWeights(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.dilation = dilation
        self.a = nn.Parameter(torch.randn(WIDTH, WIDTH, 3) / 5)
        self.b = nn.Parameter(torch.randn(WIDTH, WIDTH, 1) / 3)

    def forward(self, x):
        return x + F.conv1d(F.conv1d(x, self.a, padding=self.dilation, dilation=self.dilation).relu(), self.b)


def wide(dilation, **options):
    return nn.Conv1d(WIDTH, WIDTH, 3, dilation=dilation, **options)


def padded_twice(forward):
    def layer(dilation):
        return net_of(forward, padding=2 * dilation).layers[dilation.bit_length() - 1]

    return Net(layer)


def dual(**options):
    return plain.Prediction_Generation(3, WIDTH, FEATURES, CLASSES, **options)


def relu_on_each_side(s, x):
    return x + s.fuse(torch.cat((F.relu(s.wide(x)), F.relu(s.other(x))), 1))


DUAL_PARTS = {"other": wide(3, padding=3), "fuse": nn.Conv1d(2 * WIDTH, WIDTH, 1)}

KINDS = {
    "plain": Net,
    "dual, inline": dual,
    "dual, paper's form": lambda: dual(dual_form="paper"),
    "dual, causal": lambda: dual(causal=True),
    "dual, as a class": lambda: Net(lambda d: plain.DualDilatedLayer(4 // d, d, WIDTH)),
    "dual, a ReLU on each side": lambda: net_of(relu_on_each_side, extra=DUAL_PARTS),
    "dual, axis=1": joined_by(lambda sides: torch.cat(sides, axis=1)),
    "dual, concatenate": joined_by(lambda sides: torch.concatenate(sides, 1)),
    "kernel size 5": lambda: Net(lambda d: Layer(d, 5)),
    "dilation past the end": lambda: Net(lambda d: Layer(4096 * d)),
    "numpy dilation": lambda: Net(lambda d: Layer(np.int64(d))),
    "padding='same'": lambda: Net(lambda d: Layer(d, padding="same")),
    "replicate": lambda: Net(lambda d: Layer(d, padding_mode="replicate")),
    "no bias": lambda: Net(lambda d: Layer(d, bias=False)),
    "no dropout": lambda: net_of(lambda s, x: x + s.mix(torch.relu(s.wide(x)))),
    "functional dropout": lambda: net_of(
        lambda s, x: x + F.dropout(s.mix(s.wide(x).relu()), 0.2, s.training)
    ),
    "ReLU made on the spot": lambda: net_of(lambda s, x: torch.add(s.mix(nn.ReLU()(s.wide(x))), x)),
    "cloned residual": lambda: net_of(lambda s, x: x.clone() + s.update(x)),
    "in place": lambda: net_of(in_place),
    "checks its input": lambda: net_of(checks_its_input),
    "checks its shape": lambda: net_of(checks_its_shape),
    "in place on a clone": lambda: net_of(adds_to_a_clone),
    "sequential": lambda: Net(lambda d: Block(wide(d, padding=d))),
    "bare weights": lambda: Net(BareWeights),
    "causal, F.pad": lambda: net_of(lambda s, x: finish(s, x, s.wide(F.pad(x, [s.reach, 0]))), padding=0),
    "causal, even kernel": lambda: net_of(
        lambda s, x: finish(s, x, s.wide(F.pad(x, (s.reach, 0)))), size=2, padding=0
    ),
    "causal, replicate": lambda: net_of(
        lambda s, x: finish(s, x, s.wide(F.pad(x, (s.reach, 0), mode="replicate"))), padding=0
    ),
    "causal, zeros in front": lambda: net_of(zeros_in_front, padding=0),
    "causal, first frame in front": lambda: net_of(
        lambda s, x: finish(s, x, s.wide(torch.cat([x[:, :, :1].repeat(1, 1, s.reach), x], -1))), padding=0
    ),
    "causal, padding module": lambda: Net(lambda d: Block(nn.ConstantPad1d((2 * d, 0), 0.0), wide(d))),
    "causal, padding module made on the spot": lambda: net_of(
        lambda s, x: finish(s, x, s.wide(nn.ConstantPad1d((s.reach, 0), 0)(x))), padding=0
    ),
    "causal, moved zeros in front": lambda: net_of(moved_zeros_in_front, padding=0),
    "causal, subclass": lambda: Net(lambda d: Block(CausalConv(WIDTH, WIDTH, 3, dilation=d))),
    "causal, chomp": lambda: Net(lambda d: Block(wide(d, padding=2 * d), Chomp(2 * d))),
    "causal, cropped to size": lambda: padded_twice(lambda s, x: finish(s, x, s.wide(x)[:, :, : x.size(2)])),
    "causal, cropped last": lambda: padded_twice(lambda s, x: x + s.update(x)[..., : x.shape[-1]]),
    "causal, cropped after ReLU": lambda: padded_twice(
        lambda s, x: x + s.mix(F.relu(s.wide(x))[:, :, : -s.reach])
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stage_becomes_one_call_with_the_same_results(kind, native):
    twins = Twins(KINDS[kind]().to(native.device))
    assert twins.report.fused_layers == 3, twins.report
    assert not twins.report.near_misses
    assert twins.compare(frames().to(native.device)) == [3]
    assert twins.specs[0].project_in
    assert twins.specs[0].project_out
    assert twins.specs[0].causal == ("causal" in kind)


def test_replicate_padding_runs_on_each_back_end(target):
    twins = Twins(KINDS["causal, replicate"]().layers[1].to(target.device))
    assert twins.compare(frames(WIDTH).to(target.device)) == [1]


MASKS = {
    "channel 0 of several": (lambda s, x, m: (x + s.update(x)) * m[:, 0:1, :], frame_mask),
    "one channel": (lambda s, x, m: (x + s.update(x)) * m, lambda: frame_mask(1)),
    "no channel axis": (lambda s, x, m: m.unsqueeze(1) * (x + s.update(x)), lambda: frame_mask()[:, 0]),
    "new axis": (lambda s, x, m: (x + s.update(x)) * m[:, None].float(), lambda: frame_mask()[:, 0] > 0),
    "either rank": (
        lambda s, x, m: (x + s.update(x)) * (m[:, None] if m.dim() == 2 else m),
        lambda: frame_mask()[:, 0],
    ),
    "in place": (lambda s, x, m: (x + s.update(x)).mul_(m), lambda: frame_mask(1)),
    "bool": (Layer.forward, lambda: frame_mask().bool()),
    "integer": (Layer.forward, lambda: frame_mask().long()),
    "weights": (Layer.forward, lambda: frame_mask() * 1.5 + 0.25),
}


def masked_layers(s, x, mask):
    out = s.first(x)
    for layer in s.layers:
        out = layer(out, mask)
    return s.last(out)


@pytest.mark.parametrize("form", MASKS)
def test_a_mask_joins_the_stack(form, native):
    forward, draw = MASKS[form]
    model = net_of(forward)
    model.__class__ = type("Net", (Net,), {"forward": masked_layers})
    twins = Twins(model.to(native.device))
    assert twins.compare(frames().to(native.device), draw().to(native.device)) == [3]
    assert not twins.specs[0].project_out  # these logits are not masked


def edited(edit):
    model = Net()
    for layer in model.layers:
        edit(layer)
    return model


def replaced(forward, **extra):
    return lambda: net_of(forward, extra=extra)


def overwrites_its_input(s, x):
    x = x * 1
    update = s.update(x.clone())
    x += update
    return x


def adds_to_an_alias(s, x):
    x = x * 1
    out = x.contiguous()
    out += s.mix(F.relu(s.wide(F.pad(x, (s.reach, 0)))))
    return out * x


def reads_the_clone_later(s, x):
    out = x.clone()
    out.add_(s.update(x))
    return out


def rounds_its_padding(s, x):
    padding = x[:, :, :1].repeat(1, 1, s.reach).to(torch.bfloat16)
    return finish(s, x, s.wide(torch.cat([padding, x], 2)))


def uses_hidden_twice(s, x):
    hidden = F.relu(s.wide(x))
    return x + s.mix(hidden) + hidden


NEAR_MISSES = {
    "leaky ReLU": replaced(lambda s, x: x + s.mix(F.leaky_relu(s.wide(x)))),
    "GELU module": replaced(lambda s, x: x + s.mix(s.act(s.wide(x))), act=nn.GELU()),
    "batch norm": replaced(lambda s, x: finish(s, x, s.norm(s.wide(x))), norm=nn.BatchNorm1d(WIDTH)),
    "norm first": replaced(lambda s, x: x + s.update(s.norm(x)), norm=nn.GroupNorm(2, WIDTH)),
    "channel dropout": lambda: edited(lambda m: setattr(m, "drop", nn.Dropout1d())),
    "dropout inside": replaced(lambda s, x: x + s.mix(s.drop(F.relu(s.wide(x))))),
    "no ReLU": replaced(lambda s, x: x + s.mix(s.wide(x))),
    "ReLU last": replaced(lambda s, x: x + F.relu(s.mix(s.wide(x)))),
    "no residual": replaced(lambda s, x: s.update(x)),
    "scaled update": replaced(lambda s, x: x + 0.5 * s.update(x)),
    "weighted sum": replaced(lambda s, x: torch.add(x, s.update(x), alpha=2)),
    "overwritten input": replaced(overwrites_its_input),
    "input overwritten through an alias": lambda: net_of(adds_to_an_alias, padding=0),
    "clone read later": replaced(reads_the_clone_later),
    "rounded padding": lambda: net_of(rounds_its_padding, padding=0),
    "branch on an unknown size": replaced(lambda s, x: x + s.update(x) if x.nonzero().shape[0] > 0 else x),
    "hidden value used twice": replaced(uses_hidden_twice),
    "wide mix": lambda: edited(lambda m: setattr(m, "mix", wide(1, padding=1))),
    "circular": lambda: Net(lambda d: Layer(d, padding_mode="circular")),
    "padded with ones": lambda: net_of(
        lambda s, x: finish(s, x, s.wide(F.pad(x, (s.reach, 0), value=1.0))), padding=0
    ),
    "looks ahead": lambda: padded_twice(lambda s, x: x + s.update(x)[:, :, s.reach :]),
    "hook": lambda: edited(lambda m: m.mix.register_forward_hook(lambda _, x, y: 2 * y)),
    "branch on values": replaced(lambda s, x: x + s.update(x) if x.sum() > 0 else x - s.update(x)),
}


@pytest.mark.parametrize("kind", NEAR_MISSES)
def test_a_near_miss_runs_as_a_series(kind):
    twins = Twins(NEAR_MISSES[kind]())
    assert all("in series" in text for _, text in twins.report.stacks)
    assert twins.compare(frames(count=50)) == []
    assert sum(map(len, twins.series)) >= twins.report.fused_layers >= 3


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"groups": 2}, "grouped"), ({"stride": 2}, "stride"), ({"padding": 9}, "padding")],
)
def test_a_convolution_that_no_kernel_computes_runs_as_written_and_is_explained(options, reason):
    twins = Twins(net_of(lambda s, x: s.update(x), **options))
    assert twins.report.fused_layers == 0
    assert reason in dict(twins.report.near_misses)["layers.1.wide"]
    assert twins.compare_series(frames()) == []


def test_a_pruned_layer_stays_in_its_stack():
    twins = Twins(Net())
    twins.change(lambda model: prune.l1_unstructured(model.layers[1].wide, "weight", 0.5))
    assert twins.compare(frames()) == [3]
    twins.change(lambda model: prune.remove(model.layers[1].wide, "weight"))
    assert twins.compare(frames()) == [3]
