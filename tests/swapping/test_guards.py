"""Whatever changes after the swap, and whatever a call passes, results stay those of the written code."""

import enum
from types import MethodType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from fastdil.swapping import variants
from tests.swapping.support import (
    BATCH,
    FRAMES,
    WIDTH,
    Layer,
    Net,
    Twins,
    frame_mask,
    frames,
    fused_calls,
    net_of,
    written,
)

GAIN = 1.0


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


def halved(_module, values, *_):
    return tuple(value / 2 for value in values)


def set_on(path, value):
    holder, _, name = path.rpartition(".")
    return lambda model: setattr(model.get_submodule(holder), name, value() if callable(value) else value)


def widen(model):
    model.layers[1].wide.dilation = model.layers[1].wide.padding = (5,)


def patch_forward(model):
    layer, before = model.layers[1], model.layers[1].forward
    layer.forward = MethodType(lambda _, x: -before(x), layer)


def grow_kernel(model):
    conv = model.layers[1].wide
    conv.weight.data, conv.padding = torch.randn(WIDTH, WIDTH, 5) / 6, (4,)


EDITS = {
    "layer hook": (lambda m: m.layers[1].register_forward_hook(lambda _, x, y: y / 2), [1, 1, 1]),
    "conv pre-hook": (lambda m: m.layers[1].wide.register_forward_pre_hook(halved), [1, 1]),
    "backward hook": (lambda m: m.layers[1].mix.register_full_backward_hook(halved), [1, 1]),
    "dropout hook": (lambda m: m.layers[0].drop.register_forward_pre_hook(halved), [1, 1]),
    "hook on the last call": (lambda m: m.last.register_forward_pre_hook(halved), [3]),
    "hook on the model": (lambda m: m.register_forward_pre_hook(halved), [3]),
    "weight hook": (lambda m: m.layers[1].wide.weight.register_hook(lambda grad: grad / 2), [3]),
    "weight norm": (lambda m: parametrizations.weight_norm(m.layers[2].mix), [3]),
    "new activation": (set_on("layers.1.drop", nn.Tanh), [1, 1]),
    "new layer": (set_on("layers.1", lambda: Layer(7).eval()), [3]),
    "new head": (set_on("last", lambda: nn.Conv1d(WIDTH, 11, 1)), [3]),
    "new weight": (set_on("layers.0.mix.weight", lambda: nn.Parameter(torch.randn(WIDTH, WIDTH, 1))), [3]),
    "bias removed": (set_on("layers.0.wide.bias", None), [3]),
    "padding mode": (set_on("layers.2.wide.padding_mode", "reflect"), [2]),
    "dilation": (widen, [3]),
    "kernel size": (grow_kernel, [1, 1, 1]),
    "layer added": (lambda m: m.layers.append(Layer().eval()), [4]),
    "layer removed": (lambda m: m.layers.pop(0), [2]),
    "forward patched": (patch_forward, [1, 1, 1]),
    "method patched": (lambda m: setattr(m.layers[0], "update", torch.sin), [2]),
    "frozen": (lambda m: m.layers[1].requires_grad_(False), [3]),
    "weights edited": (lambda m: m.layers[1].wide.weight.data.mul_(2), [3]),
    "everything dropped": (lambda m: setattr(m.layers[1].drop.train(), "p", 1), [3]),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_the_swap_takes_effect(name):
    edit, depths = EDITS[name]
    twins, x = Twins(Net()), frames()
    assert twins.compare(x) == [3]
    twins.change(edit)
    assert twins.compare(x) == depths


def test_global_hooks_fire_for_every_submodule():
    twins, called = Twins(Net()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        twins.swapped(frames())
    assert len(called) == len(list(twins.swapped.modules())) - 1  # the list is never called


def configurable(s, x):
    update = s.update(x)
    if s.flag or s.options.flag or s.table["flag"] or getattr(s, "late", False) or s.training is True:
        update = update.tanh()
    out = x + update if s.mode == Mode.ADD else x - update
    return out * GAIN * s.scales[0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m, "flag", True),
        lambda m: setattr(m.options, "flag", 1),
        lambda m: m.table.update(flag="yes"),
        lambda m: setattr(m, "late", True),
        lambda m: setattr(m, "training", True),
        lambda m: setattr(m, "mode", Mode.SUBTRACT),
        lambda m: m.scales.insert(0, 3.0),
        lambda m: setattr(m, "scales", nn.ParameterList([torch.tensor(1.0)])),
    ],
)
def test_a_changed_attribute_takes_effect(edit):
    extra = {"flag": False, "options": SimpleNamespace(flag=0), "table": {"flag": ""}, "scales": [1.0]}
    twins, x = Twins(written(Layer, configurable, extra={**extra, "mode": Mode.ADD})), frames(WIDTH)
    assert twins.compare(x) == [1]
    twins.change(edit)
    twins.compare(x)


def test_changed_globals_closures_and_classes_take_effect(monkeypatch):
    shift = 0.0
    twins, x = Twins(net_of(lambda s, x: (x + s.update(x)) * GAIN + shift)), frames()
    assert twins.compare(x) == [1, 1, 1]
    shift = 1.0
    assert twins.compare(x) == [1, 1, 1]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert twins.compare(x) == [1, 1, 1]
    monkeypatch.setattr(nn.Dropout, "forward", lambda _, x: x / 2)
    assert twins.compare(x) == []
    monkeypatch.undo()
    monkeypatch.setattr(F, "relu", F.gelu)
    assert twins.compare(x) == []
    monkeypatch.undo()
    monkeypatch.setattr(Layer.update, "__code__", (lambda s, x: s.wide(x)).__code__)
    assert twins.compare(x) == []


def test_arguments_choose_their_own_branch():
    def forward(s, x, kind, *, scale=1):
        return x + s.update(x) if kind != "inverse" and scale == 1 else x - scale * s.update(x)

    twins, x = Twins(written(Layer, forward)), frames(WIDTH)
    assert twins.report.fused_layers == 1
    for _ in range(2):
        assert twins.compare(x, "plain") == [1]
        assert twins.compare(x, "inverse") == []
        assert twins.compare(x, kind="plain", scale=3) == []
    with pytest.raises(TypeError, match="kind"):
        twins.swapped(x)


def test_a_comparison_of_sizes_is_decided_for_each_call():
    def forward(s, x):
        out = s.layers[0](s.first(x))
        out = s.layers[1](out) if out.shape[0] > 1 else -out
        return s.layers[2](out) if x.size(2) >= FRAMES else out

    twins = Twins(written(Net, forward))
    for _ in range(2):
        assert twins.compare(frames()) == [3]
        assert twins.compare(frames()[:1]) == [1, 1]
        assert twins.compare(frames(count=FRAMES - 1)) == [2]


def test_sizes_follow_broadcasting():
    def forward(s, x, scale):
        x = x * scale
        return x + s.update(x) if x.shape[0] == 1 else x

    twins = Twins(written(Layer, lambda s, x, scale: forward(s, x + s.update(x), scale)))
    x = frames(WIDTH)
    assert twins.compare(x[:1], x[:1]) == [1, 1]
    assert twins.compare(x[:1], x) == [1]
    assert twins.compare(x, x[:1]) == [1]


def expects_its_width(s, x):
    assert x.shape[1] == s.expected, "channels"
    return x + s.update(x)


def test_an_assertion_on_a_size_still_fails():
    twins = Twins(net_of(expects_its_width, extra={"expected": WIDTH}))
    assert twins.compare(frames()) == [3]
    with pytest.raises(AssertionError, match="channels"):
        twins.swapped.layers[0](frames())
    twins.swapped.layers[1].expected += 1
    with pytest.raises(AssertionError, match="channels"):
        twins.swapped(frames())


def test_an_assertion_on_a_size_compiles_once_for_all_lengths():
    twins, graphs = Twins(net_of(expects_its_width, extra={"expected": WIDTH})), []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(twins.swapped, backend=backend, fullgraph=True, dynamic=True)
    for x in (frames(), frames(count=30)):
        torch.testing.assert_close(compiled(x), twins.plain(x))
    assert len(graphs) == 1
    assert "conv1d" not in graphs[0]


def test_an_unused_argument_may_differ_on_every_call():
    twins = Twins(written(Layer, lambda s, x, video: x + s.update(x)))
    with fused_calls() as specs:
        for video in range(40):
            twins.swapped(frames(WIDTH), f"video {video}")
    assert len(specs) == 40


def test_a_value_that_changes_before_every_call_is_not_traced_for_every_call():
    twins, x = (
        Twins(written(Layer, lambda s, x: (x + s.update(x)) * s.gain, extra={"gain": 1})),
        frames(WIDTH),
    )
    with mock.patch.object(variants, "analyse", wraps=variants.analyse) as analyse:
        for gain in range(2, 40):
            twins.change(set_on("gain", gain))
            twins.compare(x)
    assert analyse.call_count == 16


@pytest.mark.parametrize(
    "draw",
    [
        lambda: frame_mask(WIDTH),
        lambda: frame_mask(1)[:1],
        lambda: torch.rand(WIDTH, 1),
        lambda: torch.rand(FRAMES),
        lambda: torch.rand(3, BATCH, 1, FRAMES),
        lambda: torch.tensor(0.5),
        lambda: frame_mask(1).double(),
        lambda: 0.5,
    ],
)
def test_a_factor_that_is_no_frame_mask_stays_a_product(draw):
    twins = Twins(written(Layer, lambda s, x, mask: (x + s.update(x)) * mask))
    assert twins.compare(frames(WIDTH), draw()) == [1]


def test_a_mask_gets_its_gradient():
    twins, x, mask = Twins(Net()), frames(), frame_mask().requires_grad_()
    grads = [torch.autograd.grad(model(x, mask).sum(), mask)[0] for model in (twins.swapped, twins.plain)]
    torch.testing.assert_close(*grads)


def test_unusual_inputs_give_the_written_results():
    twins = Twins(Net())
    assert twins.compare(frames()[0]) == []
    assert twins.compare(frames(count=1)) == [3]
    assert twins.swapped(frames()[:0]).shape == twins.plain(frames()[:0]).shape
    twins.change(nn.Module.double)
    assert twins.compare(frames().double(), frame_mask()) == [3]


@pytest.mark.parametrize("x", [frames(4), frames().double(), frames().long(), frames()[None], None])
def test_bad_input_raises_the_written_error(x):
    twins = Twins(Net())
    with pytest.raises((RuntimeError, TypeError)) as expected:
        twins.plain(x)
    with pytest.raises(expected.type) as actual:
        twins.swapped(x)
    assert str(actual.value) == str(expected.value)


def test_a_tensor_subclass_sees_every_operation():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return result * 2 if function is F.relu else result

    twins, x = Twins(Net()), frames().as_subclass(Doubling)
    assert torch.equal(twins.swapped(x), twins.plain(x))
