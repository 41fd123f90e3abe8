"""Tracing has no side effect, and what a `forward` does in Python still happens on every call."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdil
from tests.support import assert_identical
from tests.swapping.support import WIDTH, Layer, Net, Twins, frame_mask, frames, written

CALLS = 0


def sets_an_attribute(s):
    s.count += 1


def appends(s):
    s.history.append(1)


def updates_a_dict(s):
    s.table["count"] = s.table["count"] + 1


def adds_to_a_set(s):
    s.seen.add(len(s.seen))


def updates_a_buffer(s):
    s.steps.add_(1)


def sets_a_global(_):
    global CALLS
    CALLS += 1


def prints(_):
    print("x", end="")


def imports(_):
    import sys

    sys.stdout.write("x")


def hides_errors(s):
    try:  # noqa: SIM105
        s.count += 1
    except BaseException:
        pass


@pytest.mark.parametrize(
    "effect",
    [
        *(sets_an_attribute, appends, updates_a_dict, adds_to_a_set, updates_a_buffer),
        *(sets_a_global, prints, imports, hides_errors),
    ],
)
def test_a_side_effect_happens_once_for_each_call_and_never_in_swap(effect, capsys, monkeypatch):
    def forward(s, x):
        effect(s)
        return Net.forward(s, x)

    def effects(m):
        held = m.count + len(m.history) + m.table["count"] + len(m.seen) + int(m.steps)
        return held + CALLS + len(capsys.readouterr().out)

    monkeypatch.setitem(globals(), "CALLS", 0)
    extra = {"count": 0, "history": [], "table": {"count": 0}, "seen": set(), "steps": torch.zeros(())}
    model = written(Net, forward, extra=extra)
    assert fastdil.swap(model).fused_layers == 3
    assert effects(model) == 0
    for _ in range(3):
        model(frames())
    assert effects(model) == 3


def test_a_nonlocal_counter_keeps_counting():
    calls = 0

    def forward(s, x):
        nonlocal calls
        calls += 1
        return x + s.update(x)

    twins = Twins(written(Layer, forward))
    twins.compare(frames(WIDTH))
    assert calls == 2


def test_swap_leaves_weights_buffers_and_random_state_alone():
    def forward(s, x):
        return Net.forward(s, s.norm(x) + torch.rand(1) * random.random())

    model = written(Net, forward, extra={"norm": nn.BatchNorm1d(5)})
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    states = torch.get_rng_state(), random.getstate()
    assert fastdil.swap(model).fused_layers == 3
    assert_identical(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_features_kept_on_the_module_are_those_of_the_last_call():
    def forward(s, x):
        s.features = s.layers[1](s.layers[0](s.first(x)))
        return s.last(s.layers[2](s.features))

    twins = Twins(written(Net, forward))
    for _ in range(2):
        assert twins.compare(frames()) == [2, 1]
        torch.testing.assert_close(twins.swapped.features, twins.plain.features)


def test_a_hook_may_change_what_runs_after_it():
    def forward(s, x):
        x = s.first(x)
        return s.layers[0](x) if s.flag else s.layers[1](x)

    def add_hook(model):
        model.first.register_forward_hook(lambda *_: setattr(model, "flag", not model.flag))

    twins = Twins(written(Net, forward, extra={"flag": False}))
    twins.change(add_hook)
    for _ in range(3):
        assert twins.compare(frames()) == [1]


def test_identity_and_type_tests_see_the_real_objects():
    def forward(s, x):
        x = s.first(x)
        same = s.layers[0].drop(x) is x and type(s.layers[1]) is Layer
        return s.layers[1](x) if same else s.layers[2](x)

    assert Twins(written(Net, forward)).compare(frames()) == [1]


def attend(s, x, mask=None):
    """The output, and None for the weights."""
    h, a = s.layers[1](s.layers[0](s.first(x), mask), mask).permute(2, 0, 1), s.attention
    weights = a.in_proj_weight, a.in_proj_bias, None, None, False, 0.0, a.out_proj.weight, a.out_proj.bias
    return F.multi_head_attention_forward(h, h, h, WIDTH, 2, *weights, need_weights=False)


def doubled_if(out, weights):
    return out if weights is None else out * 2


def checks_a_local(s, x):
    out, weights = attend(s, x)
    return out if weights is None else out * 2


def checks_an_item(s, x):
    pair = attend(s, x)
    return pair[0] * (1 + (pair[1] is not None))


def checks_in_a_helper(s, x):
    out, weights = attend(s, x)
    return doubled_if(out, weights=weights)


def checks_in_a_generator(s, x):
    out, weights = attend(s, x)
    return out * sum(one is None for one in (out, weights))


def checks_an_attribute(s, x):
    out, s.weights = attend(s, x)
    return out if s.weights is None else out * 2


def checks_a_copy(s, x):
    out, weights = attend(s, x)
    return doubled_if(out, copy.copy(weights))


def looks_with_a_default(s, x):
    out, weights = attend(s, x)
    return out * getattr(weights, "T", 2)


def keeps_a_flag(s, x):
    s.is_wide = x.shape[1] > 1
    return attend(s, x)[0] * (2 if s.is_wide is True else 1)


def with_attention(forward):
    return Twins(written(Net, forward, extra={"attention": nn.MultiheadAttention(WIDTH, 2)}))


@pytest.mark.parametrize(
    "forward",
    [
        *(checks_a_local, checks_an_item, checks_in_a_helper, checks_in_a_generator, checks_an_attribute),
        *(checks_a_copy, looks_with_a_default, keeps_a_flag),
    ],
    ids=lambda forward: forward.__name__,
)
def test_a_result_that_is_no_tensor_takes_its_own_branch(forward):
    twins = with_attention(forward)
    assert twins.compare(frames()) == [1, 1]
    assert [name for name, _ in twins.report.untraced] == ["Net"]


def test_an_optional_argument_is_no_obstacle_beside_a_result_that_is_none():
    twins = with_attention(lambda s, x, mask=None: attend(s, x, mask)[0])
    assert twins.compare(frames()) == [2]
    assert twins.compare(frames(), frame_mask()) == [2]


def test_an_optional_argument_is_read_rightly_beside_another_variable():
    def forward(s, x, mask=None):
        out = attend(s, x)[0]
        return out * (1 if mask is None else mask.mean())

    twins = with_attention(forward)
    assert twins.compare(frames()) == twins.compare(frames(), frame_mask()) == [2]


@pytest.mark.parametrize("reduce", ["all", "any", "tuple"])
def test_a_builtin_over_a_generator_is_no_obstacle(reduce):
    namespace = {"Net": Net}
    exec(
        f"def forward(s, x):\n assert {reduce}(a.reach for a in s.layers)\n return Net.forward(s, x)",
        namespace,
    )
    assert Twins(written(Net, namespace["forward"])).compare(frames()) == [3]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_tensor_splits_no_stack_and_passes_no_gradient(duplicate):
    def forward(s, x, mask):
        return Net.forward(s, x, duplicate(mask)) + duplicate(x).sum()

    assert Twins(written(Net, forward)).compare(frames(), frame_mask()) == [3]


def test_a_copied_residual_keeps_its_cut_in_the_gradient():
    twins = Twins(written(Layer, lambda s, x: copy.copy(x) + s.update(x)))
    assert twins.compare(frames(WIDTH)) == []


def test_children_of_an_untraceable_parent_are_fused():
    def forward(s, x):
        return s.net(x[..., : int(x.abs().argmax(2).max()) + 2])

    twins = Twins(written(nn.Module, forward, extra={"net": Net()}))
    assert twins.report.fused_layers == 3
    assert [name for name, _ in twins.report.untraced] == ["Module"]
    assert twins.compare(frames()) == [3]


def test_layers_in_a_plain_list_are_fused_even_through_their_forward():
    def forward(s, x):
        for layer in s.held:
            x = layer.forward(x)
        return x

    twins = Twins(written(nn.Module, forward, extra={"held": [Layer(1).eval(), Layer(2).eval()]}))
    assert twins.report.fused_layers == 2
    assert twins.compare(frames(WIDTH)) == [2]
    grads = [model.held[0].wide.weight.grad for model in (twins.swapped, twins.plain)]
    torch.testing.assert_close(*grads)


def test_a_class_without_source_code_is_fused():
    namespace = {"Layer": Layer}
    exec("class Typed(Layer):\n def forward(self, x): return 2 * super().forward(x)", namespace)
    assert Twins(namespace["Typed"]()).compare(frames(WIDTH)) == [1]
