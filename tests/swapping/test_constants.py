"""A frozen swapped model computes and packs its weights once, unless a call might change one."""

import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import fastdil
from fastdil import functional
from fastdil.backends import cpu
from tests.swapping.support import WIDTH, Layer, Net, Twins, frames, hooked_weight_norm, series_calls, written

SHARED = torch.randn(WIDTH, WIDTH, 3)


def gelu_layer(s, x):
    return x + s.mix(F.gelu(s.wide(x)))


@contextmanager
def packed_weights():
    """Lists the dict in which each series may keep its weights, or None."""
    found = []
    with series_calls(), mock.patch.object(functional, "conv_series", wraps=functional.conv_series) as op:
        yield found
    found += [call.kwargs["kept"] for call in op.call_args_list]


@pytest.mark.parametrize(
    "wrap",
    [hooked_weight_norm, parametrizations.weight_norm, lambda conv: prune.identity(conv, "weight")],
    ids=["hook", "parametrisation", "pruning"],
)
def test_a_series_keeps_its_weights_and_ignores_later_edits(wrap):
    model, x = written(Layer, gelu_layer), frames(WIDTH)
    with torch.no_grad():
        wrap(model.wide)
    twins = Twins(model)
    frozen = fastdil.freeze(model)
    with packed_weights() as kept:
        for _ in range(2):
            torch.testing.assert_close(frozen(x), twins.plain(x))
            for parameter in model.parameters():
                parameter.data.mul_(2)
    assert kept[0]
    assert kept[0] is kept[1]


def test_weight_norm_is_computed_once_and_still_serves_a_gradient():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **(kwargs or {}))

    twins, x, names = Twins(parametrizations.weight_norm(nn.Conv1d(WIDTH, 4, 3))), frames(WIDTH), []
    frozen = fastdil.freeze(twins.swapped)
    with torch.inference_mode():
        frozen(x)
    with Listing():
        out = frozen(x.requires_grad_())
    assert names
    assert not [name for name in names if "norm" in name]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, twins.plain(x))))


def test_whole_layers_keep_their_weights_too_and_so_does_a_pickle():
    twins, x = Twins(Net()), frames()
    frozen = pickle.loads(pickle.dumps(fastdil.freeze(twins.swapped)))
    with mock.patch.object(cpu, "stage_forward", wraps=cpu.stage_forward) as kernel:
        for _ in range(2):
            torch.testing.assert_close(frozen(x), twins.plain(x))
    first, second = (call.args[3] for call in kernel.call_args_list)
    assert first
    assert first is second


def edits_in_place(s, x):
    s.wide.weight.data.mul_(0.5)


def edits_through_a_view(s, x):
    s.wide.weight.detach()[0].copy_(x[0, :, :3])


def edits_untraced(s, x):
    print(end="")
    s.wide.weight.data.mul_(0.5)


def hands_it_out(s, x):
    return s.wide.weight.detach()


@pytest.mark.parametrize("edit", [edits_in_place, edits_through_a_view, edits_untraced, hands_it_out])
def test_a_call_that_might_change_a_weight_ends_the_keeping(edit):
    def forward(s, x, editing=False):
        return edit(s, x) if editing else None, gelu_layer(s, x)

    twins, x = Twins(written(Layer, forward)), frames(WIDTH)
    frozen = fastdil.freeze(twins.swapped)
    with packed_weights() as kept:
        for editing in (False, True, False):
            actual, expected = frozen(x, editing), twins.plain(x, editing)
            torch.testing.assert_close(actual, expected)
            for weight, _ in (actual, expected) if edit is hands_it_out and editing else ():
                weight.mul_(0.5)
    assert kept[0]
    assert kept[-1] is None


def halves_weights(module, *_):
    module.weight.data.mul_(0.5)


@pytest.mark.parametrize("place", ["model", "last part"])
def test_a_hook_may_still_edit_the_weights(place):
    twins, x = Twins(nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.Linear(21, 2))), frames(WIDTH)

    def add_hook(model):
        model[1].held = [model[0]]
        if place == "model":
            model.register_forward_pre_hook(lambda whole, _: halves_weights(whole[0]))
        else:
            model[1].register_forward_pre_hook(lambda part, _: halves_weights(part.held[0]))

    twins.change(add_hook)
    frozen = fastdil.freeze(twins.swapped)
    with packed_weights() as kept:
        for _ in range(2):
            torch.testing.assert_close(frozen(x), twins.plain(x))
    assert kept == [None, None]


def test_a_weight_outside_the_model_is_read_on_every_call():
    twins, x = Twins(written(Layer, lambda s, x: F.conv1d(s.wide(x), SHARED, padding=1))), frames(WIDTH)
    frozen = fastdil.freeze(twins.swapped)
    with packed_weights() as kept:
        for _ in range(2):
            torch.testing.assert_close(frozen(x), twins.plain(x))
            SHARED.mul_(0.5)
    assert kept == [None, None]
