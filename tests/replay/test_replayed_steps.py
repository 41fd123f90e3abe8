"""Replayed steps give the plain loop's results, whatever changes between them."""

import copy
import io
from collections import UserDict
from configparser import ConfigParser
from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import fastdil
from fastdil import asrf, functional, torch_private
from fastdil.asformer import MyTransformer
from fastdil.replay import capture, graphs, replayer
from tests.replay.recorded_graphs import recorded_graphs
from tests.replay.support import CLASSES, FEATURES, Adam, AdamW, PlainStep, small_model, twins, video
from tests.support import assert_agree, assert_identical, relative_error

CHANGING = [40, 300, 17, 256, 290, 600, 1, 257, 33, 320, 513, 90, 640, 2, 301, 255, 599, 64, 77, 310]
SGD = partial(torch.optim.SGD, momentum=0.9)


def steady_model(device, **options):
    """The CPU back end, which the recordings mostly use, draws other dropout masks at another T."""
    return small_model(dropout=0.5 if device == "cuda" else 0.0, **options).to(device)


def train(step, videos, between=lambda step, index: None, context=lambda index: nullcontext()):
    torch.manual_seed(1)
    results = []
    for index, (features, target, *lengths) in enumerate(videos):
        between(step, index)
        with context(index):
            results.append(step(features, target, **({"lengths": lengths[0]} if lengths else {})))
    return results


def assert_same_training(steps, videos, *args, bound=1e-5):
    mine, plain = (train(step, videos, *args) for step in steps)
    torch.testing.assert_close(mine, plain, rtol=10 * bound, atol=10 * bound)
    assert_agree(*(step.model.state_dict() for step in steps), bound)
    mine, plain = ([p.grad for p in step.model.parameters() if p.grad is not None] for step in steps)
    assert relative_error(*map(nn.utils.parameters_to_vector, (mine, plain))) <= 10 * bound


def videos_of(lengths, device, batch=1):
    return [video(frames, batch, device) for frames in lengths]


@pytest.mark.parametrize(
    ("optimizer", "scheduler", "replays_update"),
    [
        (Adam, partial(lr_scheduler.ExponentialLR, gamma=0.8), True),
        (partial(AdamW, fused=True, amsgrad=True), partial(lr_scheduler.StepLR, step_size=7), True),
        (Adam, partial(lr_scheduler.OneCycleLR, max_lr=3e-3, total_steps=20), False),
        (partial(Adam, foreach=False), lr_scheduler.LinearLR, False),
        (SGD, lr_scheduler.LinearLR, False),
    ],
    ids=["adam", "fused-adamw", "changing-betas", "chosen-implementation", "sgd"],
)
def test_twenty_steps_of_changing_length_give_the_plain_loops_weights(
    device, optimizer, scheduler, replays_update
):
    steps = twins(steady_model(device), optimizer=optimizer, max_grad_norm=0.5)
    schedulers = {step: scheduler(step.optimizer) for step in steps}
    assert_same_training(steps, videos_of(CHANGING, device), lambda step, i: i and schedulers[step].step())
    assert steps[0].replays == 17, "all but the first step in each of three buckets"
    assert (steps[0]._update.graph is not None) == replays_update
    assert isinstance(steps[0].optimizer.param_groups[0]["lr"], float)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the kernels there")
def test_recorded_launches_draw_the_plain_loops_dropout_in_a_ragged_batch(triton_target):
    steps = twins(fastdil.SingleStageModel(1, 8, FEATURES, CLASSES), max_grad_norm=0.5)
    videos = [(*video(frames, 2), [3, frames]) for frames in (9, 12, 5)]
    with recorded_graphs(triton=True), mock.patch.object(graphs, "SHORTEST_BUCKET", 16):
        assert_same_training(steps, videos)
    assert steps[0].replays == 2


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_ragged_and_transposed_batches_are_replayed(device, backend):
    steps, videos = twins(small_model(dropout=0.0).to(device)), []
    for index, frames in enumerate([30, 50, 20, 41] * 2):
        features, target = video(frames, 3, device)
        lengths = [frames, 1, frames // 2]
        given = torch.tensor(lengths, device=device) if index % 2 else lengths
        videos.append((features if index < 4 else features.mT.contiguous().mT, target, given))
    with fastdil.use_backend(backend):
        assert_same_training(steps, videos)
    assert steps[0].replays == 6


def test_the_reference_is_replayed_in_buckets_with_fresh_dropout(device):
    step, _ = twins(small_model().to(device), optimizer=lambda parameters, _: torch.optim.SGD(parameters, 0))
    with fastdil.use_backend("reference"):
        losses = [float(loss) for loss, _ in train(step, videos_of([9, 20, 30, 30], device))]
    assert step.replays == 3
    assert losses[2] != losses[3]


@pytest.mark.parametrize("name", ["asrf", "asformer"])
def test_the_other_backbones_are_replayed(device, name):
    if name == "asrf":
        model = asrf.ActionSegmentRefinementFramework(FEATURES, 8, CLASSES, 2, 2, dropout=0.0)
    else:
        model = MyTransformer(1, 2, 2, 2, 8, FEATURES, CLASSES, 0.0, dropout=0.0)
    steps = twins(model.to(device), asrf.ASRFLoss() if name == "asrf" else None, SGD)
    with fastdil.use_backend("auto" if device == "cuda" else "reference"):
        assert_same_training(steps, videos_of([20, 33, 9], device), bound=1e-4)
    assert steps[0].replays == 2


def test_resuming_gives_the_same_bits(device):
    model, videos = small_model().to(device), videos_of(CHANGING[:9], device)
    (unbroken, _), (first, _), (resumed, _) = (twins(model) for _ in range(3))

    def reseed(step, index):
        torch.manual_seed(index + 5 * (step is resumed))

    train(unbroken, videos, reseed)
    train(first, videos[:5], reseed)
    torch.save((first.model.state_dict(), first.optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    resumed.model.load_state_dict(weights)
    resumed.optimizer.load_state_dict(state)
    train(resumed, videos[5:], reseed)
    assert (unbroken.replays, resumed.replays) == (6, 1)
    assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())


def load_other_weights(step):
    step.model.load_state_dict({name: -value for name, value in step.model.state_dict().items()})


def load_other_moments(step):
    state = copy.deepcopy(step.optimizer.state_dict())
    for own in state["state"].values():
        own["exp_avg"] *= -3
    step.optimizer.load_state_dict(state)


def move_a_weight(step):
    step.model.PG.conv_out.weight.data = step.model.PG.conv_out.weight.data * 2


def replace_a_layer(step):
    step.model.Rs[0].conv_out = copy.deepcopy(step.model.PG.conv_out)
    step.optimizer.add_param_group({"params": list(step.model.Rs[0].conv_out.parameters()), "lr": 1e-2})


CHANGES = {
    "weights": load_other_weights,
    "moments": load_other_moments,
    "address": move_a_weight,
    "layer": replace_a_layer,
    "frozen": lambda step: step.model.PG.requires_grad_(False),
    "dropout": lambda step: setattr(step.model.PG.dropout, "p", 1.0),
    "smoothing": lambda step: setattr(step.criterion, "smoothing", 5.0),
    "criterion": lambda step: setattr(step, "criterion", fastdil.SegmentationLoss(3.0)),
    "clipping": lambda step: setattr(step, "max_grad_norm", 0.01),
    "weight decay": lambda step: step.optimizer.param_groups[0].update(weight_decay=0.5),
    "tensor rate": lambda step: step.optimizer.param_groups[0].update(lr=torch.tensor(3e-3)),
    "zero_grad": lambda step: step.optimizer.zero_grad(),
    "step hook": lambda step: step.optimizer.register_step_post_hook(lambda *_: load_other_weights(step)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_followed(device, change):
    steps = twins(small_model(dropout=0.0).to(device), optimizer=partial(Adam, fused=True))
    assert_same_training(
        steps, videos_of(range(20, 26), device), lambda step, i: i == 3 and CHANGES[change](step)
    )
    assert steps[0].replays >= 4


def test_autocast_is_followed(device):
    steps = twins(steady_model(device), optimizer=SGD)
    videos = videos_of(range(20, 27), device)
    mine, plain = (
        train(step, videos, context=lambda i: torch.autocast(device, torch.bfloat16, enabled=2 <= i < 5))
        for step in steps
    )
    torch.testing.assert_close(mine, plain, rtol=2e-2, atol=2e-2)
    assert [logits.dtype == torch.bfloat16 for _, logits in mine] == [2 <= i < 5 for i in range(7)]
    assert steps[0].replays == 5


HOOKS = {
    "forward": lambda model, note: model.PG.conv_out.register_forward_hook(note),
    "gradient": lambda model, note: model.PG.conv_out.bias.register_hook(note),
    "accumulation": lambda model, note: model.PG.conv_out.bias.register_post_accumulate_grad_hook(note),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_an_added_hook_runs_once_a_step_until_it_is_removed(device, kind):
    (step, _), calls, videos = twins(small_model().to(device)), [], videos_of([20, 21, 22], device)
    train(step, videos)
    with HOOKS[kind](step.model, lambda *_: calls.append(1)), pytest.warns(match="hook") as notices:
        train(step, videos)
    assert (len(calls), len(notices), step.replays) == (3, 1, 2)
    train(step, videos)
    assert step.replays >= 4


class Wrapped(nn.Module):
    """A user's model. `after` takes the module and the logits."""

    def __init__(self, after=lambda self, logits: 2 * logits, ignores_padding=False):
        super().__init__()
        self.stage = fastdil.SingleStageModel(1, 8, FEATURES, CLASSES, dropout=0.0)
        self.after, self.ignores_padding, self.calls = after, ignores_padding, 0

    def forward(self, x, lengths=None):
        return self.after(self, self.stage(x, lengths=lengths))


def edited(path, value):
    model = small_model(dropout=0.0)
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, value)
    return model


REPEATING = [20, 21, 20, 21, 20, 22]
BUCKETS, EXACT_LENGTHS = 5, 3  # replays among those videos


@pytest.mark.parametrize(
    ("model", "graphs", "replays"),
    [
        (lambda: edited("PG.conv_out", nn.Conv1d(8, CLASSES, 1)), None, BUCKETS),
        (
            lambda: edited("PG.conv_fusion.0", nn.Sequential(nn.Conv1d(16, 8, 1), nn.BatchNorm1d(8))),
            None,
            EXACT_LENGTHS,
        ),
        (
            lambda: edited("Rs.0.conv_out", nn.Conv1d(8, CLASSES, 3, padding=1, padding_mode="reflect")),
            None,
            EXACT_LENGTHS,
        ),
        (partial(nn.Conv1d, FEATURES, CLASSES, 1), None, EXACT_LENGTHS),
        (
            partial(Wrapped, lambda self, logits: logits + 1e-7 * logits.mean(2, keepdim=True)),
            True,
            EXACT_LENGTHS,
        ),
        (partial(Wrapped, ignores_padding=True), True, BUCKETS),
        (partial(small_model, dropout=0.0), False, 0),
    ],
    ids=["new-head", "batch-norm", "wide-head", "takes-no-lengths", "small-leak", "declared", "no-graphs"],
)
def test_only_a_model_that_is_known_to_ignore_padding_gets_buckets(device, model, graphs, replays):
    steps = twins(model().to(device), optimizer=SGD, graphs=graphs)
    mine, plain = (train(step, videos_of(REPEATING, device)) for step in steps)
    torch.testing.assert_close(mine, plain)
    torch.testing.assert_close(*(step.model.state_dict() for step in steps))
    assert steps[0].replays == replays


@pytest.mark.parametrize(
    ("criterion", "replays"),
    [(functional.segmentation_loss, BUCKETS), (F.cross_entropy, EXACT_LENGTHS)],
    ids=["fastdil", "torch"],
)
def test_a_librarys_function_is_replayed_and_its_keywords_are_followed(device, criterion, replays):
    model = fastdil.SingleStageModel(1, 8, FEATURES, CLASSES, dropout=0.0).to(device)
    steps = twins(model, partial(criterion, ignore_index=0), SGD)
    assert_same_training(steps, videos_of(REPEATING, device))
    assert steps[0].replays == replays
    assert_same_training(
        steps, videos_of([20] * 2, device), lambda step, _: step.criterion.keywords.update(ignore_index=1)
    )


def test_a_mask_reaches_the_model_and_the_criterion(device):
    steps, (features, target) = twins(steady_model(device), optimizer=SGD), video(20, 2, device)
    masks = [(torch.arange(20, device=device) < end).float().expand(2, CLASSES, 20) for end in (5, 9, 14, 18)]
    mine, plain = (
        [(torch.manual_seed(1), step(features, target, mask=mask))[1] for mask in masks] for step in steps
    )
    torch.testing.assert_close(mine, plain)
    assert steps[0].replays == 3
    with pytest.raises(ValueError, match="mask or lengths, not both"):
        steps[0](features, target, mask=masks[0], lengths=[20, 20])


def test_a_criterion_sees_no_value_that_it_was_not_given(device):
    def criterion(logits, target, lengths=None):
        if target.shape[-1] != 20:
            pytest.fail("the target was padded, and NaN there is a fatal assertion on CUDA")
        return F.binary_cross_entropy(logits.sigmoid(), target)

    (features, _), target = video(20, device=device), torch.rand(1, CLASSES, 20, device=device)
    steps = twins(Wrapped().to(device), criterion, SGD, graphs=True)
    assert_same_training(steps, [(features, target)] * 3)
    assert steps[0].replays == 2


def test_validation_under_one_long_autocast_sees_each_replayed_update(device):
    step, _ = twins(
        nn.Conv1d(FEATURES, CLASSES, 1).to(device), optimizer=lambda weights, _: SGD(weights, 1.0)
    )
    features, target = video(20, device=device)
    with torch.autocast(device, torch.bfloat16):
        for _ in range(4):
            step(features, target)
            assert torch.equal(step.model(features).detach(), copy.deepcopy(step.model)(features))
    assert step.replays == 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dilated, self.mix = nn.Conv1d(8, 8, 3, padding=2, dilation=2), nn.Conv1d(8, 8, 1)
        self.dropout = nn.Dropout()

    def forward(self, x):
        return x + self.dropout(self.mix(F.relu(self.dilated(x))))


def test_a_swapped_model_gets_a_graph_for_each_length_that_repeats_up_to_a_limit(device):
    model = nn.Sequential(nn.Conv1d(FEATURES, 8, 1), Layer(), Layer(), nn.Conv1d(8, CLASSES, 1)).to(device)
    assert fastdil.swap(model).fused_layers == 2
    steps = twins(model, F.cross_entropy, SGD, graphs=True)
    with mock.patch.object(graphs, "MAX_GRAPHS", 2):
        assert_same_training(steps, videos_of([23, 22, 21] * 4, device))
    assert steps[0].replays == 6


def count_calls(self, logits):
    self.calls += 1
    return logits * self.calls


def normalise_on_the_host(self, logits):
    return logits / float(logits.detach().abs().max())


@pytest.mark.parametrize(
    ("after", "reason"), [(normalise_on_the_host, "the capture failed"), (count_calls, "keep changing")]
)
def test_what_cannot_be_captured_takes_ordinary_steps_with_one_notice(device, after, reason):
    steps = twins(Wrapped(after).to(device), optimizer=SGD, graphs=True)
    with pytest.warns(match=reason) as notices:
        assert_same_training(steps, videos_of([20] * 7, device))
    assert (len(notices), steps[0].replays) == (1, 0)
    steps = twins(steady_model(device), optimizer=SGD)
    assert_same_training(steps, videos_of([20] * 3, device))
    assert steps[0].replays == 2, "torch is still usable"


def test_an_output_that_a_replay_could_not_copy_is_not_replayed(device):
    model = Wrapped(lambda self, logits: SimpleNamespace(logits=logits.detach(), loss=logits.square().mean()))
    step, _ = twins(model.to(device), lambda output, target: vars(output).pop("loss"), graphs=True)
    with pytest.warns(match="its output holds a SimpleNamespace"):
        outputs = [output.logits for _, output in train(step, videos_of([20] * 3, device))]
    assert not torch.equal(outputs[1], outputs[2])


def test_parameters_outside_the_optimiser_still_get_their_gradients(device):
    steps = twins(steady_model(device), optimizer=lambda parameters, lr: SGD(list(parameters)[2:], lr))
    with pytest.warns(match="the optimizer does not have it"):
        assert_same_training(steps, videos_of([20] * 3, device))


def test_an_input_that_needs_a_gradient_gets_it_from_ordinary_steps(device):
    (step, _), (features, target) = twins(small_model().to(device)), video(20, device=device)
    with pytest.warns(match="require no gradient"):
        train(step, [(features.requires_grad_(), target)] * 3)
    assert features.grad.abs().sum() > 0


def test_a_parallel_wrapper_takes_ordinary_steps(device):
    step, _ = twins(nn.DataParallel(small_model().to(device), [0] if device == "cuda" else None))
    with pytest.warns(match="a DataParallel is not replayed"):
        train(step, videos_of([20] * 3, device))
    assert step.replays == 0


def weight_in(place):
    """A function that reads a loss weight, and one that doubles it."""
    if place == "scheduler":
        scheduler = lr_scheduler.ExponentialLR(SGD([torch.zeros(1)], 1.0), 2.0)
        return lambda: scheduler.get_last_lr()[0], lambda: (scheduler.optimizer.step(), scheduler.step())
    table, parser, config, i = UserDict(w=1.0), ConfigParser({"w": "1"}), SimpleNamespace(w1=1.0), 1
    return {
        "UserDict": (lambda: table["w"], lambda: table.update(w=2.0)),
        "ConfigParser": (lambda: parser.getfloat("DEFAULT", "w"), lambda: parser.set("DEFAULT", "w", "2")),
        "vars": (lambda: sum(vars(config).values()), lambda: vars(config).update(w1=2.0)),
        "getattr": (lambda: getattr(config, f"w{i}"), lambda: vars(config).update(w1=2.0)),
    }[place]


@pytest.mark.parametrize("place", ["scheduler", "UserDict", "ConfigParser", "vars", "getattr"])
def test_by_default_a_users_criterion_sees_a_changed_weight(device, place):
    (read, double), model = weight_in(place), nn.Conv1d(FEATURES, CLASSES, 1).to(device)
    step = fastdil.TrainStep(model, lambda *args: read() * F.cross_entropy(*args), SGD(model.parameters(), 0))
    with pytest.warns(match="<lambda> is not fastdil's or torch's own.* graphs=True") as notices:
        losses = [
            loss for loss, _ in train(step, videos_of([20] * 6, device), lambda _, i: i == 4 and double())
        ]
    assert (len(notices), step.replays) == (1, 0)
    assert torch.equal(losses[5], 2 * losses[0])


class Subclass(fastdil.SegmentationLoss):
    pass


DISGUISES = {
    "subclass": lambda step, patch: setattr(step, "criterion", Subclass()),
    "wraps": lambda step, patch: setattr(step, "criterion", wraps(F.nll_loss)(lambda x, _: x.mean())),
    "bound method": lambda step, patch: setattr(step, "criterion", step.criterion.forward),
    "partial of a module": lambda step, patch: setattr(step, "criterion", partial(step.criterion)),
    "mutable attribute": lambda step, patch: setattr(step.criterion, "schedule", np.array(0.15)),
    "replaced forward": lambda step, patch: setattr(step.model.PG.dropout, "forward", lambda x: x),
    "patched class": lambda step, patch: patch.setattr(nn.Dropout, "forward", lambda self, x: x),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_users_code_inside_the_libraries_objects_is_not_replayed(device, disguise, monkeypatch):
    step, _ = twins(small_model().to(device))
    DISGUISES[disguise](step, monkeypatch)
    with pytest.warns(match="graphs=True"):
        train(step, videos_of([20] * 3, device))
    assert step.replays == 0


def test_a_users_criterion_is_replayed_on_request_and_follows_a_tensor(device):
    weight = torch.ones((), device=device)
    model = nn.Conv1d(FEATURES, CLASSES, 1).to(device)
    steps = twins(model, lambda *args: weight * F.cross_entropy(*args), SGD, graphs=True)
    assert_same_training(steps, videos_of([20] * 6, device), lambda step, index: weight.fill_(index + 1))
    assert steps[0].replays == 5


def test_a_live_autograd_graph_puts_off_the_capture(device):
    (step, _), videos = twins(steady_model(device)), videos_of([20] * 3, device)
    output = step.model(videos[0][0])
    with pytest.warns(match="still alive"):
        train(step, videos)
    del output
    train(step, videos)
    assert step.replays == 3


def test_a_wrong_graph_is_caught_by_the_first_check(device):
    steps = twins(steady_model(device), optimizer=SGD)
    with mock.patch.object(torch.cuda.CUDAGraph, "replay"), pytest.warns(match="a replay gave other results"):
        assert_same_training(steps, videos_of([20] * 4, device))


def test_a_wrong_graph_of_the_update_is_caught_too(device):
    steps = twins(steady_model(device))
    with (
        mock.patch.object(torch.cuda.CUDAGraph, "replay"),
        mock.patch.object(graphs, "MAX_GRAPHS", 0),
        pytest.warns(match="does not replay the optimizer"),
    ):
        assert_same_training(steps, videos_of([20] * 4, device))


def test_steps_go_on_if_not_even_an_empty_capture_works(device):
    steps = twins(steady_model(device), optimizer=SGD)
    with (
        mock.patch.object(capture, "_capture_nothing", side_effect=RuntimeError("no graphs on this card")),
        pytest.warns(match="the capture failed: no graphs on this card"),
    ):
        assert_same_training(steps, videos_of([20] * 4, device))


@pytest.mark.parametrize(
    ("version", "ended", "releases"), [("2.11.0", False, 1), ("2.11.0", True, 0), ("2.14.0", False, 0)]
)
def test_a_failed_captures_pool_is_released_once(monkeypatch, version, ended, releases):
    graph = mock.Mock(pool=mock.Mock(side_effect=None if ended else RuntimeError))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with mock.patch.object(torch_private, "release_pool") as release:
        capture._release(graph, torch.device("cuda", 0), (0, 1))
    assert (release.call_count, graph.reset.call_count) == (releases, 1)


def test_bad_input_raises_as_in_an_ordinary_step_and_training_goes_on(device):
    steps, (features, target) = twins(steady_model(device)), video(20, device=device)

    def between(step, index):
        if index in (0, 2):
            with pytest.raises(ValueError, match="target must have shape"):
                step(features, target[:, :1])
            with pytest.raises(ValueError, match=r"lengths must have shape"):
                step(features, target, lengths=[3, 4])

    assert_same_training(steps, [(features, target)] * 4, between)
    assert steps[0].replays == 3


def test_buckets_are_few_and_at_most_a_quarter_longer():
    lengths = range(graphs.SHORTEST_BUCKET, replayer.MAX_FRAMES + 1)
    assert all(frames <= graphs.bucket(frames) <= 1.25 * frames for frames in lengths)
    assert len({graphs.bucket(frames) for frames in lengths}) <= graphs.MAX_GRAPHS


def test_a_copy_of_a_step_starts_without_graphs(device):
    step, _ = twins(steady_model(device))
    train(step, videos := videos_of([20] * 3, device))
    other = copy.deepcopy(step)
    assert_same_training([other, PlainStep(step.model, step.criterion, step.optimizer)], videos)
    assert other.replays == 2
