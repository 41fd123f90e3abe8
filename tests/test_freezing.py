import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

import fastdil
from bench import plain
from fastdil import functional
from fastdil.asrf import ActionSegmentRefinementFramework
from fastdil.modules import fusion
from tests.support import assert_agree, relative_error

MODELS = {
    "ms-tcn++": lambda: fastdil.MS_TCN2(3, 2, 2, 16, 6, 5, share_refinement=True),
    "features": lambda: fastdil.MultiStageModel(2, 2, 16, 6, 5, pass_features=True, return_features=True),
    "stage": lambda: fastdil.Prediction_Generation(2, 16, 6, 5, causal=True),
    "asrf": lambda: ActionSegmentRefinementFramework(6, 16, 5, 2, 2),
    "layer": lambda: fastdil.DilatedResidualLayer(2, 6, 6),
}


@pytest.fixture
def model(native):
    return MODELS["ms-tcn++"]().to(native.device)


@pytest.fixture
def x(native):
    return torch.randn(2, 6, 33, device=native.device)


def assert_same(actual, expected):
    assert_agree(*(dict(enumerate(tree_leaves(result))) for result in (actual, expected)))


@pytest.mark.parametrize("name", MODELS)
def test_it_returns_what_the_model_does_in_eval_mode(native, x, name):
    model = MODELS[name]().to(x)
    frozen = fastdil.freeze(model)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    for padding in ({}, {"lengths": [33, 4]}, {"mask": x > -1}):
        for frames in (x, x.repeat(1, 1, 9))[: 1 if "mask" in padding else 2]:
            result = frozen(frames, **padding)
            assert not tree_leaves(result)[0].requires_grad
            assert_same(result, model.eval()(frames, **padding))


@pytest.mark.parametrize("name", MODELS)
def test_a_call_reads_no_module_and_takes_the_frozen_path(x, name):
    frozen = fastdil.freeze(MODELS[name]().to(x))
    with (
        mock.patch.object(fusion.Snapshot, "has_same_objects", side_effect=AssertionError),
        mock.patch.object(fusion.FusedModule, "read", side_effect=AssertionError),
        mock.patch.object(functional, "stage", side_effect=AssertionError),
    ):
        assert tree_leaves(frozen(x))[0].isfinite().all()


def test_it_returns_features_on_request(model, x):
    frozen = fastdil.freeze(model)
    for wanted in (False, True, False):
        assert_same(frozen(x, return_features=wanted), model.eval()(x, return_features=wanted))


def test_later_edits_do_not_reach_it_even_before_its_first_call(model, x):
    expected, frozen = model.eval()(x), fastdil.freeze(model)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    model.PG.register_forward_hook(lambda *_: 0)
    model.train().half()
    assert_same(frozen(x), expected)


def test_results_outlive_later_calls(model, x):
    frozen = fastdil.freeze(model)
    results = [frozen(x * scale) for scale in range(4)]
    assert_same(results, [model.eval()(x * scale) for scale in range(4)])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda frozen: pickle.loads(pickle.dumps(frozen))])
def test_a_copy_gives_the_same_bits(model, x, clone):
    frozen = fastdil.freeze(model)
    expected, twin = frozen(x), clone(frozen)
    del frozen
    assert torch.equal(twin(x), expected)


def test_threads_may_share_it_from_its_first_call(model, x):
    frozen, pieces = fastdil.freeze(model), [x.repeat(1, 1, 8)[..., :frames] for frames in range(1, 264, 11)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(frozen, pieces)), list(map(model.eval(), pieces)))


def test_hooked_pruned_and_parametrised_parts_take_effect(model, x):
    prune.l1_unstructured(model.PG.conv_fusion[0], "weight", 0.5)
    parametrizations.weight_norm(model.Rs[0].layers[0].conv_1x1)
    model.Rs[0].register_forward_hook(lambda _, __, output: 2 * output)
    assert_same(fastdil.freeze(model)(x), model.eval()(x))


def test_it_takes_a_model_built_around_ours_and_a_swapped_one(model, x):
    swapped = plain.MS_TCN2(2, 2, 1, 16, 6, 5).to(x)
    fastdil.swap(swapped)
    for whole in (nn.Sequential(nn.BatchNorm1d(6), model).to(x), swapped):
        assert_same(fastdil.freeze(whole)(x), whole.eval()(x))


def replace_for_one_call(model, x):
    return torch.func.functional_call(model, {"PG.conv_out.bias": x.mean((0, 2))[:5]}, x)


def replace_data(model, x):
    model.PG.conv_out.bias.data = x.mean((0, 2))[:5]
    return model(x)


def set_missing_weight(model, x):
    model.PG.conv_out.weight = x[0, :5, :16, None].contiguous()
    return model(x)


def edit_in_place(model, x):
    model.PG.conv_dilated_1[0].weight.data.fill_(0.1).mul_(x.std())
    return model(x)


class Wrapper(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


@pytest.mark.parametrize("call", [replace_for_one_call, replace_data, set_missing_weight, edit_in_place])
def test_weights_that_a_wrapper_sets_on_each_call_take_effect(model, x, call):
    if call is set_missing_weight:
        del model.PG.conv_out.weight
    wrapper = Wrapper(model, call).eval()
    fresh = fastdil.freeze(wrapper)
    wrapper(x)
    for frozen in (fresh, fastdil.freeze(wrapper)):
        for scale in (2, 3):
            assert_same(frozen(scale * x), wrapper(scale * x))


def test_torchs_own_containers_keep_the_frozen_path(model, x):
    frozen = fastdil.freeze(nn.Sequential(model, nn.Identity()))
    with mock.patch.object(functional, "stage", side_effect=AssertionError):
        result = frozen(x)
    assert_same(result, model.eval()(x))


def test_dropout_that_eval_mode_leaves_on_stays_on(x):
    class AlwaysTraining(fastdil.DilatedResidualLayer):
        def train(self, mode=True):
            return self

    assert torch.equal(fastdil.freeze(AlwaysTraining(1, 6, 6, dropout=1.0).to(x))(x), x)


def test_a_pickle_holds_each_weight_once():
    model = MODELS["ms-tcn++"]()
    assert len(pickle.dumps(fastdil.freeze(model))) < 1.1 * len(pickle.dumps(model))


def test_it_follows_autocast_and_gives_the_gradient_of_its_input(native, model, x):
    with torch.inference_mode():
        frozen = fastdil.freeze(model)
    with torch.autocast(native.device, torch.bfloat16):
        actual, expected = frozen(x), model.eval()(x)
    # Only the frozen model folds its weights on so few frames, and bfloat16 products then round otherwise.
    assert actual.dtype == expected.dtype == torch.bfloat16
    assert relative_error(actual, model(x)) < 2 * relative_error(expected, model(x))
    x.requires_grad_()
    assert_same(*(torch.autograd.grad(call(x).square().sum(), x) for call in (frozen, model)))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"shape \(B,6,T\)", lambda frozen, x: frozen(x[:, 1:])),
        ("dtype", lambda frozen, x: frozen(x.half())),
        ("must be a tensor", lambda frozen, x: frozen(x.tolist())),
        ("lengths must be between", lambda frozen, x: frozen(x, lengths=[34, 1])),
        ("must be a torch.nn.Module", lambda frozen, x: fastdil.freeze(frozen)),
    ],
)
def test_a_mistake_is_named(model, x, message, call):
    frozen = fastdil.freeze(model.PG)
    frozen(x)
    with pytest.raises((TypeError, ValueError), match=message):
        call(frozen, x)


@pytest.mark.parametrize("padding", ["mask", "lengths"])
def test_a_chain_of_stages_fills_one_result(native, padding):
    model = fastdil.MS_TCN2(3, 2, 2, 16, 6, 5).to(native.device).eval()
    x, lengths = torch.randn(2, 6, 40, device=native.device), torch.tensor([40, 9], device=native.device)
    given = {"lengths": lengths} if padding == "lengths" else {"mask": x[:, :1] > 0}
    frozen, expected = fastdil.freeze(model), model(x, return_features=True, **given)
    with mock.patch("torch.stack", side_effect=AssertionError("the stages ran one by one")):
        torch.testing.assert_close(frozen(x, return_features=True, **given), expected)
        torch.testing.assert_close(frozen(x, **given), expected[0])
