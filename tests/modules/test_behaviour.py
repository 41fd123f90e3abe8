"""Fused modules behave as any torch module does."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastdil
from bench import plain
from tests.support import assert_agree, assert_identical, fill_padding, model_results, relative_error

SIZES = (3, 2, 2, 16, 6, 5)


@pytest.fixture
def model(native):
    return fastdil.MS_TCN2(*SIZES).to(native.device).eval()


@pytest.fixture
def x(native):
    return torch.randn(2, 6, 33, device=native.device)


class Doubled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


def double_the_output(module, args, output):
    return 2 * output


def replace(module, name, *args, kind=nn.Conv1d, **options):
    setattr(module, name, kind(*args, **options).to(next(module.parameters())))


def add_property(module, name, value):
    module.__class__ = type("Subclass", (type(module),), {name: property(lambda _: value)})


EDITS = {
    "weight through .data": lambda m: m.PG.conv_fusion[1].weight.data.mul_(3),
    "transposed weight": lambda m: setattr(
        m.PG.conv_out.weight, "data", m.PG.conv_out.weight.data.mT.contiguous().mT
    ),
    "hook on a convolution": lambda m: m.PG.conv_dilated_2[1].register_forward_hook(double_the_output),
    "hook on a projection": lambda m: m.Rs[0].conv_1x1.register_forward_hook(double_the_output),
    "hook on a dropout": lambda m: m.Rs[0].layers[0].dropout.register_forward_hook(double_the_output),
    "hook on a layer": lambda m: m.Rs[1].layers[0].register_forward_hook(double_the_output),
    "hook before a stage": lambda m: m.Rs[0].register_forward_pre_hook(
        lambda _, args: (args[0] * 5, *args[1:])
    ),
    "backward hook": lambda m: m.Rs[0].conv_out.register_full_backward_hook(
        lambda _, grads, __: (grads[0] * 2,)
    ),
    "pruning": lambda m: prune.l1_unstructured(m.Rs[0].layers[1].conv_dilated, "weight", 0.5),
    "parametrisation": lambda m: parametrizations.weight_norm(m.Rs[0].layers[1].conv_1x1),
    "subclass": lambda m: replace(m.Rs[0].layers[0], "conv_1x1", 16, 16, 1, kind=Doubled),
    "no bias": lambda m: replace(m.Rs[0].layers[0], "conv_1x1", 16, 16, 1, bias=False),
    "groups": lambda m: replace(m.Rs[0].layers[0], "conv_dilated", 16, 16, 3, padding=1, groups=2),
    "other taps": lambda m: replace(m.Rs[0].layers[1], "conv_dilated", 16, 16, 5, padding=6, dilation=3),
    "padding mode": lambda m: setattr(m.Rs[0].layers[0].conv_dilated, "padding_mode", "circular"),
    "function for a projection": lambda m: (
        delattr(m.Rs[1], "conv_out"),
        setattr(m.Rs[1], "conv_out", lambda features: features[:, :5]),
    ),
    "function for a dropout": lambda m: (
        delattr(m.Rs[1].layers[0], "dropout"),
        setattr(m.Rs[1].layers[0], "dropout", torch.tanh),
    ),
    "attribute over a projection": lambda m: vars(m.Rs[1]).update(conv_out=lambda features: features[:, :5]),
    "attribute over a convolution": lambda m: vars(m.Rs[1].layers[0]).update(conv_1x1=torch.sin),
    "property over a convolution": lambda m: add_property(m.Rs[1].layers[0], "conv_1x1", torch.sin),
    "new classes": lambda m: replace(m.Rs[1], "conv_out", 16, 5, 1),
    "no dropout": lambda m: setattr(m.Rs[0].layers[0], "dropout", nn.Tanh()),
    "dropout of everything": lambda m: setattr(m.PG.dropout.train(), "p", 1.0),
    "patched inner forward": lambda m: setattr(m.Rs[0].layers[0].conv_1x1, "_conv_forward", lambda x, *_: x),
    "patched forward": lambda m: setattr(m.Rs[0].layers[0].conv_1x1, "forward", torch.sin),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_as_in_plain_pytorch(model, x, edit):
    twin = plain.MS_TCN2(*SIZES).to(x).eval()
    twin.load_state_dict(model.state_dict())
    model(x)
    for each in (model, twin):
        torch.manual_seed(1)
        EDITS[edit](each)
    assert_agree(model_results(model, x), model_results(twin, x))


def doubling(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


PATCHES = {
    "forward": (nn.Conv1d, "forward", doubling),
    "inner forward": (nn.Conv1d, "_conv_forward", doubling),
    "call": (nn.Conv1d, "__call__", doubling),
    "function": (nn.functional, "conv1d", doubling),
    "dropout function": (nn.functional, "dropout", doubling),
    "another class's forward": (nn.Dropout, "forward", lambda _: nn.Tanh.forward),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_a_patched_class_takes_effect_as_in_plain_pytorch_until_it_is_restored(model, x, patch, monkeypatch):
    twin, (owner, name, change) = plain.MS_TCN2(*SIZES).to(x).eval(), PATCHES[patch]
    twin.load_state_dict(model.state_dict())
    before = model(x)
    with monkeypatch.context() as patching:
        patching.setattr(owner, name, change(getattr(owner, name)))
        assert_agree(model_results(model, x), model_results(twin, x))
        assert relative_error(model(x), before) > 0.01
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("kind", [fastdil.DilatedResidualLayer, fastdil.Refinement])
def test_a_patch_of_one_of_our_classes_takes_effect(model, x, kind, monkeypatch):
    before, twin = model(x), copy.deepcopy(model)
    for module in twin.modules():
        if type(module) is kind:
            module.register_forward_hook(double_the_output)
    expected = twin(x)
    monkeypatch.setattr(kind, "forward", doubling(kind.forward))
    assert relative_error(model(x), expected) < 1e-5 < relative_error(before, expected)


def test_a_compiled_model_follows_a_patch(model, x, monkeypatch):
    torch.compiler.reset()
    layer, x = model.Rs[0].layers[0], x.repeat(1, 3, 1)[:, :16]
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    before = layer(x)
    monkeypatch.setattr(
        nn.Conv1d, "forward", lambda conv, x: 2 * conv._conv_forward(x, conv.weight, conv.bias)
    )
    assert relative_error(compiled(x), layer(x)) < 1e-5 < relative_error(before, layer(x))


def test_global_hooks_see_every_convolution(model, x):
    model(x)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(x)
    assert set(seen) >= {module for module in model.modules() if isinstance(module, nn.Conv1d)}


def test_lengths_hold_around_a_hooked_submodule(model, x):
    x = fill_padding(x.cpu(), torch.tensor([33, 9])).to(x)
    expected = model_results(model, x, lengths=[33, 9])
    for module in (model.PG.conv_dilated_1[0], model.Rs[0].layers[1].conv_dilated, model.Rs[1]):
        module.register_forward_hook(lambda *_: None)
    assert_agree(model_results(model, x, lengths=[33, 9]), expected)


def test_outputs_can_be_viewed_and_edited_in_place(model, x):
    layer = fastdil.DilatedResidualLayer(2, 6, 6).to(x)
    for output in (model(x), *model.PG(x, return_features=True), layer(x)):
        output.view(-1).relu_().sum().backward(retain_graph=True)
        assert output.min() == 0


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)], ids=str)
def test_a_layer_keeps_the_layout_of_its_input_as_the_plain_one_does(x, order):
    x = x.permute(order).contiguous().permute([order.index(axis) for axis in range(3)])
    layer, twin = (
        fastdil.DilatedResidualLayer(2, 6, 6).to(x).eval(),
        plain.DilatedResidualLayer(2, 6, 6).to(x).eval(),
    )
    twin.load_state_dict(layer.state_dict())
    assert layer(x).stride() == twin(x).stride()
    assert_agree(model_results(layer, x), model_results(twin, x))


def test_an_unused_projection_gets_no_gradient(model, x):
    model.PG(x, return_features=True)[1].sum().backward()
    assert [name for name, p in model.PG.named_parameters() if p.grad is None] == [
        "conv_out.weight",
        "conv_out.bias",
    ]


def test_lengths_hold_with_a_replaced_convolution_or_are_refused(model, x):
    replace(model.Rs[0].layers[0], "conv_1x1", 16, 16, 3, padding=1)
    assert relative_error(model(x, lengths=[33, 9])[:, 1:, :, :9], model(x[1:, :, :9])) < 1e-5
    model.Rs[0].layers[1].conv_dilated.padding_mode = "replicate"
    with pytest.raises(ValueError, match="lengths needs convolutions with padding_mode"):
        model(x, lengths=[33, 9])


def test_gradients_accumulate_and_a_graph_can_be_kept(model, x):
    loss = model.train()(x).square().mean()
    loss.backward(retain_graph=True)
    once = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
    loss.backward()
    assert_identical({name: parameter.grad / 2 for name, parameter in model.named_parameters()}, once)


def test_an_edit_between_forward_and_backward_is_an_error(model, x):
    loss = model(x).sum()
    with torch.no_grad():
        model.PG.conv_fusion[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_frozen_parameters_get_no_gradient(model, x):
    expected = model_results(model, x)
    model.PG.requires_grad_(False)
    model.Rs[0].layers[0].conv_dilated.bias.requires_grad_(False)
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    assert_agree(
        model_results(model, x), {name: value for name, value in expected.items() if name not in frozen}
    )


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_a_copy_is_equal_and_independent(model, x, clone):
    expected, twin = model_results(model, x), clone(model)
    model.PG.conv_out.weight.data.zero_()
    assert_identical(model_results(twin, x), expected)


def test_threads_may_share_a_model(model, x, native):
    def gradient(frames):
        with fastdil.use_backend(native.backend):
            piece = x[..., :frames].clone().requires_grad_()
            return torch.autograd.grad(model(piece).square().sum(), piece)[0]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(gradient, range(1, 33)))
    for frames, result in enumerate(together, 1):
        assert relative_error(result, gradient(frames)) < 1e-6


def test_a_dropout_rate_that_is_edited_in_place_takes_effect(x):
    layer = fastdil.DilatedResidualLayer(1, x.shape[1], x.shape[1]).to(x)
    layer.dropout.p = torch.tensor(0.5)
    assert not torch.equal(layer(x), x)
    layer.dropout.p.fill_(1)
    assert torch.equal(layer(x), x)


def test_a_lazily_negated_input_is_read_negated(model, x):
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    assert torch.equal(model(negated), model(-x))


def test_training_follows_the_plain_model(native):
    x, labels = (
        torch.randn(1, 6, 60, device=native.device),
        torch.arange(60, device=native.device)[None] // 12,
    )
    curves = []
    for package in (fastdil, plain):
        torch.manual_seed(2)
        model = package.MS_TCN2(*SIZES).to(x).eval()
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.2), []
        for _ in range(15):
            optimizer.zero_grad()
            loss = fastdil.SegmentationLoss()(model(x), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    assert curves[0][-1] < 0.95 * curves[0][0]
    assert relative_error(*curves) < 1e-4


def test_at_most_a_third_of_eagers_memory_is_saved_for_backward(native):
    x = torch.randn(1, 24, 6000, device=native.device)

    def saved_bytes(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(x)
        return sum(
            size
            for address, size in storages.items()
            if address not in {p.data_ptr() for p in (x, *model.parameters())}
        )

    fused, eager = (saved_bytes(package.MS_TCN2(11, 10, 3, 64, 24, 19).to(x)) for package in (fastdil, plain))
    assert fused < eager / 3


def test_a_model_draws_the_seeds_of_all_its_stages_at_once(native, monkeypatch):
    model, x = fastdil.MS_TCN2(2, 2, 3, 16, 6, 5, share_refinement=True), torch.randn(1, 6, 30)
    draws, seeds, randint, stage = [], [], torch.randint, fastdil.autograd.stage
    monkeypatch.setattr(torch, "randint", lambda *args, **kw: (draws.append(args), randint(*args, **kw))[1])
    monkeypatch.setattr(
        fastdil.autograd, "stage", lambda name, call: (seeds.append(int(call.seed)), stage(name, call))[1]
    )
    model.to(native.device)(x.to(native.device))
    assert (len(draws), len(set(seeds))) == (1, 4)
