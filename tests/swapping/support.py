"""Parts for users' models, and the comparison of a swapped model with its twin."""

import copy
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import fastdil
from fastdil import functional
from fastdil.backends import cpu
from fastdil.swapping import costs
from tests.support import assert_agree

BATCH, FEATURES, WIDTH, CLASSES, FRAMES = 2, 5, 8, 3, 21


class Layer(nn.Module):
    """The official residual layer under other names. `conv` overrides its wide convolution's options."""

    def __init__(self, dilation=2, size=3, **conv):
        super().__init__()
        self.reach = (size - 1) * dilation
        self.wide = nn.Conv1d(
            WIDTH, WIDTH, size, **{"padding": self.reach // 2, "dilation": dilation, **conv}
        )
        self.mix = nn.Conv1d(WIDTH, WIDTH, 1)
        self.drop = nn.Dropout()

    def update(self, x):
        return self.drop(self.mix(F.relu(self.wide(x))))

    def forward(self, x, mask=None):
        out = x + self.update(x)
        return out if mask is None else out * mask[:, 0:1, :]


class Net(nn.Module):
    """A stage of three layers."""

    def __init__(self, layer=Layer):
        super().__init__()
        self.first = nn.Conv1d(FEATURES, WIDTH, 1)
        self.layers = nn.ModuleList(layer(2**i) for i in range(3))
        self.last = nn.Conv1d(WIDTH, CLASSES, 1)

    def forward(self, x, mask=None):
        out = self.first(x)
        for layer in self.layers:
            out = layer(out) if mask is None else layer(out, mask)
        return self.last(out) if mask is None else self.last(out) * mask[:, 0:1, :]


def written(base, forward, *args, extra=None, **options):
    """A `base` whose class has this `forward`, with `extra` attributes."""
    module = type(base.__name__, (base,), {"forward": forward})(*args, **options)
    for name, value in copy.deepcopy(extra or {}).items():
        setattr(module, name, value)
    return module


def net_of(forward, **options):
    return Net(lambda dilation: written(Layer, forward, dilation, **options))


def frames(channels=FEATURES, count=FRAMES):
    return torch.randn(BATCH, channels, count)


def frame_mask(channels=CLASSES):
    """Its channels differ, so reading the wrong one shows."""
    return (torch.rand(BATCH, channels, FRAMES) < 0.8).float()


def hooked_weight_norm(conv):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(conv)


@contextmanager
def fused_calls():
    """Lists the description of each stack of whole layers that runs fused."""
    specs, stage = [], functional.stage

    def recording(x, spec, *args, **kwargs):
        outputs = stage(x, spec, *args, **kwargs)
        specs.append(spec)
        return outputs

    with mock.patch.object(functional, "stage", recording):
        yield specs


@contextmanager
def series_calls():
    """Lists the description of each series that the CPU's kernel runs, as if it won at every shape."""
    specs, op = [], functional.conv_series

    def recording(x, spec, *args, **kwargs):
        with mock.patch.object(cpu, "program_forward", wraps=cpu.program_forward) as kernel:
            out = op(x, spec, *args, **kwargs)
        specs.extend([spec] * kernel.call_count)
        return out

    with (
        mock.patch.object(functional, "conv_series", recording),
        mock.patch.object(costs, "beats_torch", lambda _, x, drops, packs: getattr(x, "is_cpu", False)),
    ):
        yield specs


def results(model, x, *args, **kwargs):
    """Every output, and the gradients of a fixed random function of them."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    outputs = tree_leaves(model(x, *args, **kwargs))
    generator = torch.Generator().manual_seed(1)
    sum((out * torch.randn(out.shape, generator=generator).to(out)).sum() for out in outputs).backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"x": x.grad, **grads, **{f"output {i}": out for i, out in enumerate(outputs)}}


class Twins:
    """A swapped model beside an untouched copy, both in evaluation mode."""

    def __init__(self, model):
        self.plain, self.swapped = copy.deepcopy(model.eval()), model
        self.report = fastdil.swap(model)

    def change(self, edit):
        for model in (self.plain, self.swapped):
            torch.manual_seed(2)
            edit(model)

    def compare(self, *args, **kwargs):
        """Checks that they agree, and returns the depth of each fused stack that ran."""
        expected = results(self.plain, *args, **kwargs)
        with fused_calls() as self.specs, series_calls() as self.series:
            actual = results(self.swapped, *args, **kwargs)
        assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}
        assert_agree(actual, expected)
        return [spec.depth for spec in self.specs]

    def compare_series(self, *args, **kwargs):
        """As `compare`, but returns the number of convolutions in each series."""
        self.compare(*args, **kwargs)
        return [len(spec) for spec in self.series]
