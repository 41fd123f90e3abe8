import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import plain
from fastdil import MS_TCN2, SingleStageModel, TrainStep, freeze
from fastdil.asrf import (
    ActionSegmentRefinementFramework,
    ASRFLoss,
    BoundaryLoss,
    WithBoundaries,
    loss_weights,
    vote,
)
from fastdil.asrf.loss import similarities
from tests.support import assert_agree, fill_padding

WEIGHT = torch.tensor([0.5, 2.0, 1.0])


def step_results(model, x, forward, criterion):
    """Both logits, the loss and all gradients, in training mode without dropout."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    x = x.clone().requires_grad_()
    outputs = forward(x)
    loss = criterion(outputs, x)
    loss.backward()
    found = {"logits": torch.stack(outputs[0]), "boundary_logits": torch.stack(outputs[1]), "loss": loss}
    return found | {"x_grad": x.grad} | {f"grad/{name}": p.grad for name, p in model.named_parameters()}


def test_it_gives_the_official_codes_values_gradients_and_votes(shared, target):
    stored = np.load(shared / "golden" / "asrf.npz")
    golden = {key: torch.from_numpy(stored[key]).to(target.device) for key in stored}
    model = ActionSegmentRefinementFramework(12, 16, 5, 3, 6).to(target.device)
    weights = {key[6:]: value for key, value in golden.items() if key.startswith("param/")}
    assert list(model.state_dict()) == list(weights)
    model.load_state_dict(weights)

    class_weight, pos_weight = loss_weights(golden["target"], 5)
    assert class_weight.tolist() == pytest.approx(golden["class_weight"].tolist())
    assert pos_weight == pytest.approx(golden["pos_weight"].item())
    loss = ASRFLoss(class_weight, pos_weight).to(target.device)
    found = step_results(model, golden["x"], model, lambda outputs, x: loss(outputs, golden["target"], x))
    assert_agree(found, {key: golden[key] for key in found})
    assert torch.equal(vote(golden["vote/logits"], golden["vote/boundary_logits"]), golden["vote/labels"])


def test_a_ragged_batch_equals_plain_pytorch_whatever_the_padding_holds(native):
    ours, theirs = (
        ActionSegmentRefinementFramework(4, 16, 3, 2, 2),
        plain.ActionSegmentRefinementFramework(4, 16, 3, 2, 2),
    )
    ours.to(native.device).load_state_dict(theirs.state_dict())
    x, labels, lengths = (
        0.3 * torch.randn(2, 4, 40),
        torch.randint(3, (2, 8)).repeat_interleave(5, 1),
        torch.tensor([40, 23]),
    )
    mask = (torch.arange(40) < lengths[:, None])[:, None]
    expected = step_results(
        theirs.double(),
        x.double(),
        lambda x: theirs(x, mask.double()),
        lambda outputs, x: plain.ASRFLoss(WEIGHT.double(), 20)(
            outputs, labels.where(mask[:, 0], -100), x, mask.double()
        ),
    )
    loss = ASRFLoss(WEIGHT, 20).to(native.device)
    found = step_results(
        ours,
        fill_padding(x, lengths).to(native.device),
        lambda x: ours(x, lengths=lengths),
        lambda outputs, x: loss(outputs, labels.to(native.device), x, lengths=lengths),
    )
    assert_agree(found, expected)


def test_sizes_and_outputs_are_the_official_ones():
    model = ActionSegmentRefinementFramework(2048, 64, 19, 4, 10)
    assert sum(p.numel() for p in model.parameters()) == 1_296_400
    model, x = ActionSegmentRefinementFramework(4, 8, 3, 9, 2, 1, 3, dropout=0), torch.randn(2, 4, 9)
    classes, boundaries = model(x)
    assert [tuple(one.shape) for one in (*classes, *boundaries)] == [(2, 3, 9), *[(2, 1, 9)] * 3]
    torch.testing.assert_close(model.eval()(x), (classes[-1], boundaries[-1]))


@pytest.mark.parametrize("stages", [1, 3])
def test_the_features_are_the_input_of_the_last_class_projection(stages):
    model = ActionSegmentRefinementFramework(4, 8, 3, stages, 2).eval()
    (logits, _), features = model(torch.randn(1, 4, 9), return_features=True)
    torch.testing.assert_close((model.asb[-1].conv_out if model.asb else model.conv_cls)(features), logits)


@pytest.mark.parametrize(
    "name", ["conv_cls", "conv_bound", "shared_layers.1", "asb.0", "brb.0.layers.0.conv_in"]
)
def test_a_hook_on_a_submodule_takes_effect(name):
    model, x = ActionSegmentRefinementFramework(4, 8, 3, 2, 2).eval(), torch.randn(1, 4, 9)
    before = torch.cat(model(x), 1)
    model.get_submodule(name).register_forward_hook(lambda module, args, result: 3 * result)
    assert not torch.allclose(torch.cat(model(x), 1), before)


@pytest.mark.parametrize("build", [lambda: MS_TCN2(2, 2, 1, 8, 4, 3), lambda: SingleStageModel(2, 8, 4, 3)])
def test_another_backbone_keeps_its_logits_and_learns_from_the_boundaries(build):
    model, x = WithBoundaries(build(), 8, 3, 2), torch.randn(2, 4, 30)
    boundaries = model(x, lengths=[30, 12])[1]
    BoundaryLoss(5)(boundaries, torch.randint(3, (2, 30)), lengths=[30, 12]).backward()
    assert len(boundaries) == 3
    assert next(model.backbone.parameters()).grad.any()
    logits, boundary = model.eval()(x, lengths=[30, 12])
    torch.testing.assert_close(logits[0], model.backbone(x[:1]).flatten(0, -3)[-1])
    torch.testing.assert_close(boundary[1:, :, :12], model(x[1:, :, :12])[1])
    assert not boundary[1, :, 12:].any()


def test_unlabelled_frames_make_no_boundary_and_no_class_count():
    labels = torch.tensor([0, 0, -100, -100, 2, 2, 2, 0, 0, 0, 0])
    class_weight, pos_weight = loss_weights([labels], 3)
    assert (class_weight.tolist(), pos_weight) == ([0.5, 1, 1], 9 / 2)
    logits = torch.zeros(1, 1, 11, requires_grad=True)
    BoundaryLoss(pos_weight)(logits, labels[None]).backward()
    assert logits.grad.sign().flatten().tolist() == [-1, 1, 0, 0, 0, 1, 1, -1, 1, 1, 1]


def test_wide_features_give_the_same_similarities_in_parts():
    x = 0.02 * torch.randn(2, 700, 200)
    torch.testing.assert_close(similarities(x)[:, 1:], (-x.diff().norm(dim=1) / 2).exp())


def votes_by_the_rule(logits, boundary):
    probabilities, labels = logits.softmax(0), logits.argmax(0)
    inner = range(1, len(boundary) - 1)
    cuts = [t for t in inner if boundary[t] >= 0 and boundary[t - 1] < boundary[t] > boundary[t + 1]]
    for start, end in zip([0, *cuts], [*cuts, len(boundary)], strict=True):
        counts, sums = labels[start:end].bincount(minlength=3), probabilities[:, start:end].sum(1)
        labels[start:end] = max(range(3), key=lambda k: (counts[k], sums[k]))
    return labels


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 25), min_size=1, max_size=3), st.sampled_from([1, 30]), st.integers(0, 99))
def test_each_video_votes_by_the_rule(lengths, scale, seed):
    torch.manual_seed(seed)
    logits, boundaries = (
        torch.randn(len(lengths), 3, 25),
        scale * torch.randint(-2, 3, (len(lengths), 1, 25)).float(),
    )
    labels = vote(*(fill_padding(x, torch.tensor(lengths)) for x in (logits, boundaries)), lengths=lengths)
    for index, length in enumerate(lengths):
        expected = votes_by_the_rule(logits[index, :, :length], boundaries[index, 0, :length])
        assert labels[index].tolist() == expected.tolist() + [0] * (25 - length)


def test_bad_input_is_named():
    logits = torch.randn(1, 3, 9)
    with pytest.raises(ValueError, match=r"boundary logits must have shape \(1, 1, 9\)"):
        vote(logits, logits)
    with pytest.raises(ValueError, match=r"target must have shape \(1,8\)"):
        ASRFLoss()((logits, logits[:, :1]), torch.zeros(1, 9, dtype=torch.long), torch.randn(1, 4, 8))
    with pytest.raises(ValueError, match="number of stages"):
        ActionSegmentRefinementFramework(4, 8, 3, 0, 2)
    with pytest.raises(ValueError, match="classes from 0 to 2"):
        loss_weights([torch.tensor([0, 3])], 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ActionSegmentRefinementFramework(4, 8, 3, 2, 2),
        lambda: WithBoundaries(MS_TCN2(2, 2, 1, 8, 4, 3), 8, 2, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_train_step_freeze_and_tracers_serve_both_models(build):
    model, x, labels = build(), 0.3 * torch.randn(1, 4, 20), torch.arange(20)[None] // 7
    twin, criterion = copy.deepcopy(model), ASRFLoss(WEIGHT, 5)
    step = TrainStep(model, criterion, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(ValueError, match="ASRFLoss takes no mask: pass lengths"):
        step(x, labels, mask=torch.ones(1, 3, 20))
    torch.manual_seed(1)
    loss, _ = step(x, labels)
    torch.manual_seed(1)
    torch.testing.assert_close(loss, criterion(twin(x), labels, x))
    assert not torch.equal(model.conv_bound.weight, twin.conv_bound.weight)
    traced = torch.fx.symbolic_trace(twin.train())
    assert [(type(stages), len(stages)) for stages in traced(x)] == [(list, 2)] * 2
    expected = model.eval()(x)
    for other in (freeze(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)):
        torch.testing.assert_close(other(x), expected)
