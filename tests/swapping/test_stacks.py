"""Layers join into the longest stacks that keep every value the model uses."""

from itertools import permutations, product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench import plain
from fastdil import autograd
from tests.support import relative_error
from tests.swapping.support import (
    CLASSES,
    FEATURES,
    WIDTH,
    Layer,
    Net,
    Twins,
    frame_mask,
    frames,
    fused_calls,
    written,
)

MODELS = {
    "MS-TCN": lambda: plain.MultiStageModel(3, 3, WIDTH, FEATURES, CLASSES),
    "MS-TCN++": lambda: plain.MS_TCN2(3, 3, 2, WIDTH, FEATURES, CLASSES),
}


def official_loop(s, x, mask):
    out = s.stage1(x, mask)
    outputs = out.unsqueeze(0)
    for stage in s.stages:
        out = stage(F.softmax(out, dim=1) * mask[:, 0:1, :], mask)
        outputs = torch.cat((outputs, out.unsqueeze(0)), dim=0)
    return outputs


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_stage_is_one_call_with_its_softmax(name, masked, native):
    twins = Twins(MODELS[name]().to(native.device))
    assert twins.report.fused_layers == 9
    mask = frame_mask().to(native.device) if masked else None
    assert twins.compare(frames().to(native.device), mask=mask) == [3, 3, 3]
    assert [spec.softmax for spec in twins.specs] == [False, True, True]
    assert all(spec.project_in and spec.project_out for spec in twins.specs)


def test_the_official_loop_over_stages_is_fused_too():
    twins = Twins(written(plain.MultiStageModel, official_loop, 2, 3, WIDTH, FEATURES, CLASSES))
    assert twins.compare(frames(), frame_mask()) == [3, 3]
    assert twins.specs[1].softmax


def tapped(s, x):
    tap = s.layers[1](s.layers[0](s.first(x)))
    return {"tap": tap, "logits": s.last(s.layers[2](tap))}


def pooled(s, x):
    return s.layers[2](s.layers[1](F.max_pool1d(s.layers[0](s.first(x)), 2)))


def skipped(s, x):
    start = s.first(x)
    return s.last(s.layers[2](s.layers[1](s.layers[0](start))) + start)


def side_by_side(s, x):
    x = s.first(x)
    left, right = s.layers[0](x), s.layers[1](x)
    return s.layers[2](left), s.layers[2](right)


def two_masks(s, x):
    mask = (x[:, :2] > -1).float()
    return s.layers[2](s.layers[1](s.layers[0](s.first(x), mask), mask), mask[:, 1:])


def mask_changed_between(s, x):
    mask = (x[:, :1] > -1).float()
    out = s.layers[0](s.first(x)) * mask.clone()
    mask[:, :, :5] = 0
    return s.layers[1](out) * mask.clone()


def gated(s, x):
    x = s.first(x)
    return s.layers[1](s.layers[0](x) * torch.sigmoid(x[:, :1]))


def recurrent(s, x):
    out, _ = s.rnn(s.layers[1](s.layers[0](s.first(x))).transpose(1, 2))
    return s.layers[2](out.transpose(1, 2))


@pytest.mark.parametrize(
    ("forward", "depths"),
    [
        (tapped, [2, 1]),
        (pooled, [1, 2]),
        (skipped, [3]),
        (side_by_side, [2, 2]),
        (two_masks, [2, 1]),
        (mask_changed_between, [1, 1]),
        (gated, [1, 1]),
        (recurrent, [2, 1]),
    ],
)
def test_stacks_end_where_the_model_does_something_else(forward, depths):
    twins = Twins(written(Net, forward, extra={"rnn": nn.GRU(WIDTH, WIDTH, batch_first=True)}))
    assert twins.compare(frames()) == depths


def test_unlike_layers_make_separate_stacks():
    twins = Twins(nn.Sequential(Layer(1), Layer(2), Layer(1, 5), Layer(1, 5, padding_mode="replicate")))
    assert twins.compare(frames(WIDTH)) == [2, 1, 1]


def test_an_input_overwritten_in_the_middle_of_a_layer_is_not_read_late():
    def forward(s, x):
        update = s.update(x)
        x.mul_(2)
        return x + update

    twins, x = Twins(written(Layer, forward)), frames(WIDTH)
    with torch.no_grad():
        torch.testing.assert_close(twins.swapped(x.clone()), twins.plain(x.clone()))


def test_returned_features_lie_upstream_of_the_logits():
    def forward(s, x):
        features = s.layers[1](s.layers[0](s.first(x)))
        return s.last(features), features

    def class_activation(model):
        logits, features = model(x)
        return torch.autograd.grad(logits[:, 0].sum(), features)[0]

    twins, x = Twins(written(Net, forward)), frames()
    assert twins.compare(x) == [2]
    assert torch.equal(class_activation(twins.swapped), class_activation(twins.plain))


def test_tensors_that_backward_did_not_need_may_still_be_overwritten():
    def forward(s, x):
        x = s.first(x)
        out = x + s.layers[0].update(F.pad(x, (2, 0)))
        x.zero_()
        logits = s.last(out)
        refined = s.layers[1](s.again(logits.softmax(1)))
        return logits.div_(2), refined

    model = written(Net, forward, extra={"again": nn.Conv1d(CLASSES, WIDTH, 1)})
    model.layers[0].wide.padding = (0,)
    assert Twins(model).compare(frames()) == [1, 1]


SUMS = {
    "input first": lambda s, x, _: x + s.update(x),
    "update first": lambda s, x, _: s.update(x) + x,
    "keywords": lambda s, x, _: torch.add(other=x, input=s.update(x)),
    "contiguous": lambda s, x, _: x.contiguous() + s.update(x),
    "clone": lambda s, x, _: x.clone() + s.update(x),
    "contiguous clone": lambda s, x, _: x.clone(memory_format=torch.contiguous_format) + s.update(x),
    "clone, in place": lambda s, x, _: x.clone().add_(s.update(x)),
    "mask last": lambda s, x, mask: (x + s.update(x)) * mask,
    "mask first": lambda s, x, mask: mask * (x + s.update(x)),
}


def laid_out(tensor, order):
    return torch.empty_permuted(tensor.shape, order).copy_(tensor)


@pytest.mark.parametrize("name", SUMS)
def test_the_output_can_be_viewed_as_before_in_any_layout(name):
    twins = Twins(written(Layer, SUMS[name]))
    for order, mask_order in product(permutations(range(3)), [(0, 1, 2), (2, 1, 0)]):
        args = laid_out(frames(WIDTH), order), laid_out(frame_mask(1), mask_order)
        assert twins.compare(*args) == [1]
        assert twins.swapped(*args).stride() == twins.plain(*args).stride()


def cropped_layers(s, x, length):
    for layer in s.layers:
        x = x + layer.update(x)[:, :, :length]
    return x


def padded_twice(forward):
    return written(Net, forward, lambda dilation: Layer(dilation, padding=2 * dilation))


def length_of_the_input(s, x):
    length = x.shape[-1]
    return s.last(cropped_layers(s, s.first(x), length))


def length_of_the_projection(s, x):
    x = s.first(x)
    return s.last(cropped_layers(s, x, x.size(2)))


@pytest.mark.parametrize("forward", [length_of_the_input, length_of_the_projection])
def test_a_length_that_is_read_once_serves_every_crop(forward):
    twins = Twins(padded_twice(forward))
    assert twins.compare(frames()) == [3]
    assert twins.specs[0].causal
    assert twins.specs[0].project_in


def test_a_crop_to_another_tensors_length_is_fused_only_where_that_is_the_same():
    twins = Twins(padded_twice(lambda s, x, other: cropped_layers(s, s.first(x), other.shape[-1])))
    assert twins.compare(frames(), frames()) == [3]
    assert twins.compare(frames(), frames(count=1)) == []  # one frame of the update is broadcast


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_an_error_in_a_back_end_is_not_hidden(error, native):
    twins, x = Twins(Layer().to(native.device)), frames(WIDTH).to(native.device)
    assert twins.compare(x) == [1]
    with (
        mock.patch.object(autograd, "stage", side_effect=error("launch")),
        pytest.raises(error, match="launch"),
    ):
        twins.swapped(x)


@pytest.mark.parametrize("projected", [False, True])
def test_the_input_may_be_overwritten_under_autocast(projected, native):
    def gradient(model, autocast=True):
        leaf = x.clone().requires_grad_()
        with torch.autocast(native.device, torch.bfloat16, autocast):
            out = leaf * 1
            out += model(out if autocast else out.clone())
        return torch.autograd.grad(out.square().sum(), leaf)[0]

    model = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), Layer()) if projected else Layer()
    twins, x = Twins(model.to(native.device)), frames(WIDTH, 200).to(native.device)
    with fused_calls() as specs:
        actual = gradient(twins.swapped)
    assert [spec.project_in for spec in specs] == [projected]
    exact = gradient(twins.plain, autocast=False)
    assert relative_error(actual, exact) <= 2 * relative_error(gradient(twins.plain), exact)


def test_dropout_keeps_each_layers_rate_and_follows_later_changes(native):
    def forward(s, x):
        x = s.layers[1](s.layers[0](x))
        return x + s.layers[2].mix(F.relu(s.layers[2].wide(x)))

    twins, x = Twins(written(Net, forward).to(native.device)), frames(WIDTH, 2000).to(native.device)
    model = twins.swapped.train()
    with fused_calls() as specs:
        for step in range(40):
            model.layers[1].drop.p = step / 100
            model(x[..., :4])
    assert [list(spec.dropout) for spec in specs] == [[0.5, step / 100, 0] for step in range(40)]
    dropped = (model.layers[1](x) == x).float().mean()
    assert float(dropped) == pytest.approx(0.39, abs=0.02)


@pytest.mark.parametrize("mask_dtype", [None, torch.float32, torch.bool, torch.int64])
def test_autocast_gives_the_dtype_and_accuracy_of_the_written_code(mask_dtype, native):
    twins = Twins(MODELS["MS-TCN"]().to(native.device))
    args = (frames().to(native.device), frame_mask().to(native.device, mask_dtype) if mask_dtype else None)
    exact = twins.plain(*args)
    with torch.autocast(native.device, torch.bfloat16), fused_calls() as specs:
        actual, expected = twins.swapped(*args), twins.plain(*args)
    assert len(specs) == 3
    assert actual.dtype == expected.dtype
    assert relative_error(actual, exact) <= 2 * relative_error(expected, exact)
