"""The modules have the official code's parameters, and each option computes what the paper says."""

import copy

import pytest
import torch

import fastdil
from bench import plain
from fastdil import functional
from tests.support import assert_agree, assert_identical, fill_padding, model_results, relative_error


def dilations(stage):
    return [conv.dilation[0] for conv in stage.modules() if getattr(conv, "kernel_size", (1,)) != (1,)]


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: fastdil.MultiStageModel(4, 10, 64, 2048, 19), 800_396),
        (lambda: fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19), 997_836),
        (lambda: fastdil.MS_TCN2(11, 10, 3, 64, 2048, 19, share_refinement=True), 662_566),
    ],
)
def test_parameter_counts_are_the_papers(build, count):
    assert sum(parameter.numel() for parameter in build().parameters()) == count


@pytest.mark.parametrize(
    ("name", "args"), [("MultiStageModel", (2, 3, 8, 6, 5)), ("MS_TCN2", (3, 2, 2, 8, 6, 5))]
)
def test_a_seed_gives_the_plain_models_keys_and_initial_weights(name, args):
    states = []
    for package in (fastdil, plain):
        torch.manual_seed(7)
        states.append(getattr(package, name)(*args).state_dict())
    assert list(states[0]) == list(states[1])
    assert_identical(*states)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"kernel_size": 5}, {"dual_form": "paper"}, {"causal": True, "kernel_size": 2}],
    ids=str,
)
def test_options_match_plain_convolutions(native, options):
    model, twin = (
        fastdil.MS_TCN2(3, 2, 1, 16, 6, 5, **options).eval(),
        plain.MS_TCN2(3, 2, 1, 16, 6, 5, **options),
    )
    twin.load_state_dict(model.state_dict())
    x = torch.randn(2, 6, 33)
    fused = model_results(model.to(native.device), x.to(native.device))
    assert_agree(fused, model_results(twin.double().eval(), x.double()))


def test_variants_have_the_papers_dilations():
    assert dilations(fastdil.SingleStageModel(12, 4, 3, 2, max_dilation=512))[8:] == [256, 512, 1, 2]
    assert dilations(fastdil.Prediction_Generation(3, 4, 3, 2)) == [4, 2, 1, 1, 2, 4]
    model = fastdil.MultiStageModel(2, 3, 4, 3, 2, num_layers_later=2, dual_layers=True)
    assert (dilations(model.stage1), dilations(model.stages[0])) == ([4, 1, 2, 2, 1, 4], [2, 1, 1, 2])


def test_passed_features_follow_the_probabilities(native):
    model = fastdil.MultiStageModel(2, 2, 16, 6, 5, pass_features=True).to(native.device).eval()
    x = torch.randn(1, 6, 20, device=native.device)
    logits, features = model.stage1(x, return_features=True)
    assert relative_error(model(x)[1], model.stages[0](torch.cat([logits.softmax(1), features], 1))) < 1e-6


@pytest.mark.parametrize("at_call", [False, True])
def test_returned_features_are_the_input_of_the_last_projection(native, at_call):
    model = fastdil.MS_TCN2(2, 2, 1, 16, 6, 5, return_features=not at_call).to(native.device).eval()
    logits, features = model(
        torch.randn(2, 6, 20, device=native.device), **({"return_features": True} if at_call else {})
    )
    assert (logits.shape, features.shape) == ((2, 2, 5, 20), (2, 16, 20))
    assert relative_error(logits[-1], model.Rs[0].conv_out(features)) < 1e-5


def test_a_shared_stage_sums_its_gradients_and_refuses_unequal_copies(native):
    shared = fastdil.MS_TCN2(2, 2, 2, 16, 6, 5, share_refinement=True).to(native.device).eval()
    separate = fastdil.MS_TCN2(2, 2, 2, 16, 6, 5).to(native.device).eval()
    with pytest.raises(RuntimeError, match=r"Rs\.1\.conv_1x1\.weight differs from Rs\.0"):
        shared.load_state_dict(separate.state_dict())
    separate.load_state_dict(shared.state_dict())
    shared.load_state_dict(separate.state_dict())
    x = torch.randn(1, 6, 20, device=native.device)
    one, two = model_results(copy.deepcopy(shared), x), model_results(separate, x)
    name = "layers.0.conv_1x1.weight"
    assert relative_error(one[f"Rs.0.{name}"], two[f"Rs.0.{name}"] + two[f"Rs.1.{name}"]) < 1e-5


@pytest.mark.parametrize("options", [{}, {"pass_features": True, "dual_layers": True}], ids=str)
def test_lengths_give_each_sequence_its_result_alone(target, options):
    model, lengths = fastdil.MS_TCN2(3, 2, 1, 16, 6, 5, **options).to(target.device).eval(), [30, 1, 17]
    x = fill_padding(torch.randn(3, 6, 30), torch.tensor(lengths)).to(target.device)
    with torch.no_grad():
        batched = model(x, lengths=lengths)
        for index, length in enumerate(lengths):
            assert relative_error(batched[:, [index], :, :length], model(x[[index], :, :length])) < 1e-5
            assert not batched[:, index, :, length:].any()


def test_every_form_of_a_mask_means_the_same(native):
    model, x = (
        fastdil.MultiStageModel(2, 2, 16, 6, 5).to(native.device).eval(),
        torch.randn(2, 6, 20, device=native.device),
    )
    mask = torch.rand(2, 5, 20, device=native.device) < 0.7
    expected = model(x, mask[:, 0])
    for form in (mask, mask.float(), mask[:, :1].double(), mask.long(), mask[:, 0].to(torch.uint8)):
        assert torch.equal(model(x, form), expected)


def test_one_mask_serves_the_whole_batch(native):
    model, x = fastdil.MultiStageModel(2, 2, 16, 6, 5).to(native.device).eval(), torch.randn(3, 6, 20)
    x, loss = x.to(native.device), fastdil.TruncatedMSELoss()
    one, each = (x[:1] > 0).long(), (x[:1] > 0).float().repeat(3, 1, 1)
    assert_identical(model_results(model, x, one), model_results(model, x, each))
    assert loss(x, one) == loss(x, each)


def test_the_functions_compute_what_the_layers_do(native):
    x = torch.randn(2, 16, 20, device=native.device)
    first, second = (fastdil.DilatedResidualLayer(d, 16, 16, causal=True).to(x).eval() for d in (1, 4))
    dual = fastdil.DualDilatedLayer(4, 1, 16, dual_form="paper").to(x).eval()
    own = [list(layer.parameters()) for layer in (first, second, dual)]
    assert torch.equal(functional.dilated_residual_layer(x, own[0], 1, causal=True), first(x))
    assert torch.equal(functional.dual_dilated_layer(x, own[2], (4, 1), dual_form="paper"), dual(x))
    assert relative_error(functional.layer_stack(x, own[:2], [1, 4], causal=True), second(first(x))) < 1e-6


def test_the_loss_is_the_official_one_for_every_form_of_logits(native):
    logits, labels = (
        torch.randn(3, 2, 5, 20, device=native.device) * 3,
        torch.randint(5, (2, 20), device=native.device),
    )
    loss = fastdil.SegmentationLoss()
    steps = logits.double().log_softmax(2).diff(dim=3).square().clamp(max=16)
    expected = (
        sum(torch.nn.functional.cross_entropy(stage, labels) for stage in logits.double())
        + 0.15 * 3 * steps.mean()
    )
    for value in (
        loss(logits, labels),
        loss(list(logits), labels),
        sum(loss(stage, labels) for stage in logits),
    ):
        assert relative_error(value, expected) < 1e-6


def test_the_kl_term_is_summed_over_classes_and_averaged_over_frames(native):
    logits, ignored = (
        torch.randn(1, 5, 20, device=native.device),
        torch.full((1, 20), -100, device=native.device),
    )
    frames = logits[0].T.double().log_softmax(1)
    expected = torch.nn.functional.kl_div(frames[1:], frames[:-1], log_target=True, reduction="batchmean")
    assert (
        relative_error(fastdil.SegmentationLoss(1.0, smoothing_term="kl")(logits, ignored), expected) < 1e-5
    )
