"""Replayed steps give the plain loop's results, whatever changes between them."""

import copy
import io
import random
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import fastdil
from fastdil import asrf
from fastdil.asformer import MyTransformer
from fastdil.replay import graphs, replayer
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
    """A user's model. `after` takes the module, the logits and the lengths."""

    def __init__(self, after, passes_lengths=True):
        super().__init__()
        self.stage = fastdil.SingleStageModel(1, 8, FEATURES, CLASSES, dropout=0.0)
        self.norm, self.after, self.passes_lengths = nn.BatchNorm1d(CLASSES), after, passes_lengths
        self.calls, self.config = 0, SimpleNamespace(scale=1.0)

    def forward(self, x, lengths=None):
        return self.after(self, self.stage(x, lengths=lengths if self.passes_lengths else None))


REPEATING = [20, 21, 20, 21, 20, 22]


@pytest.mark.parametrize(
    ("model", "replays"),
    [
        (partial(Wrapped, lambda self, logits: 2 * logits), 5),
        (partial(Wrapped, lambda self, logits: 2 * logits, passes_lengths=False), 3),
        (partial(Wrapped, lambda self, logits: self.norm(logits)), 3),
        (partial(Wrapped, lambda self, logits: logits + 1e-3 * logits.mean(2, keepdim=True)), 3),
        (partial(nn.Conv1d, FEATURES, CLASSES, 1), 3),
    ],
    ids=["ignores-padding", "drops-lengths", "batch-norm", "small-leak", "takes-no-lengths"],
)
def test_only_a_model_that_ignores_padding_gets_buckets(device, model, replays):
    steps = twins(model().to(device), optimizer=SGD)
    mine, plain = (train(step, videos_of(REPEATING, device)) for step in steps)
    torch.testing.assert_close(mine, plain)
    torch.testing.assert_close(*(step.model.state_dict() for step in steps))
    assert steps[0].replays == replays


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.dilated, self.mix = nn.Conv1d(8, 8, 3, padding=2, dilation=2), nn.Conv1d(8, 8, 1)
        self.dropout = nn.Dropout()

    def forward(self, x):
        return x + self.dropout(self.mix(F.relu(self.dilated(x))))


class WithMissingValues(nn.Module):
    """Its first convolution reads the padding."""

    def __init__(self, marks):
        super().__init__()
        self.marks, self.body = marks, small_model(dropout=0.0)
        self.front = nn.Conv1d(FEATURES, FEATURES, 5, padding=2)

    def forward(self, x, lengths=None):
        return self.body(self.front(x.nan_to_num() + self.marks * ~x.isnan()), lengths=lengths)


@pytest.mark.parametrize(("marks", "replays"), [(0, 2), (1, 0)])
def test_a_model_that_hides_nan_never_sees_an_earlier_video(device, marks, replays):
    steps = twins(WithMissingValues(marks).to(device), optimizer=SGD)
    assert_same_training(steps, videos_of([60, 40, 20], device))
    assert steps[0].replays == replays


def test_a_criterion_that_ignores_class_zero_never_sees_an_earlier_videos_labels(device):
    def criterion(logits, target, lengths=None):
        return F.cross_entropy(logits.mean(0), target, ignore_index=0)

    steps = twins(steady_model(device), criterion, SGD)
    assert_same_training(steps, videos_of([60, 40, 20], device))
    assert steps[0].replays == 2


def test_a_swapped_model_gets_a_graph_for_each_length_that_repeats_up_to_a_limit(device):
    model = nn.Sequential(nn.Conv1d(FEATURES, 8, 1), Layer(), Layer(), nn.Conv1d(8, CLASSES, 1)).to(device)
    assert fastdil.swap(model).fused_layers == 2
    steps = twins(model, F.cross_entropy, SGD)
    with mock.patch.object(graphs, "MAX_GRAPHS", 2):
        assert_same_training(steps, videos_of([23, 22, 21] * 4, device))
    assert steps[0].replays == 6


def count_calls(self, logits):
    self.calls += 1
    return logits * self.calls


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda self, logits: logits / float(logits.detach().abs().max()), "waits for a tensor's values"),
        (lambda self, logits: logits + logits[logits > 0].mean(), "waits for a tensor's values"),
        (lambda self, logits: logits * torch.tensor([[1.0], [2], [3], [4]], device=logits.device), "outside"),
        (lambda self, logits: logits * random.random(), "reads a Random"),
        (count_calls, "keep changing"),
    ],
    ids=["item", "mask", "upload", "random", "counter"],
)
def test_what_cannot_be_captured_takes_ordinary_steps_with_one_notice(device, after, reason):
    steps = twins(Wrapped(after).to(device), optimizer=SGD)
    with pytest.warns(match=reason) as notices:
        assert_same_training(steps, videos_of([20] * 7, device), lambda step, i: random.seed(i))
    assert (len(notices), steps[0].replays) == (1, 0)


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


class Schedule:
    weight = 1.0


SCALE = 1.0


@pytest.mark.parametrize("place", ["global", "closure", "list", "class", "object", "tensor"])
def test_values_that_a_criterion_reads_are_followed(device, place, monkeypatch):
    factor, ramp, schedule, tensor = 1.0, [1.0], Schedule(), torch.ones((), device=device)

    def criterion(logits, target):
        return F.cross_entropy(logits, target) * SCALE * factor * ramp[0] * schedule.weight * tensor

    def between(step, index):
        nonlocal factor
        value = 1.0 + index // 3
        factor = value if place == "closure" else 1.0
        ramp[0] = value if place == "list" else 1.0
        tensor.fill_(value if place == "tensor" else 1.0)
        monkeypatch.setitem(globals(), "SCALE", value if place == "global" else 1.0)
        monkeypatch.setattr(Schedule, "weight", value if place == "class" else 1.0)
        vars(schedule).clear()
        vars(schedule).update({"weight": value} if place == "object" and index >= 3 else {})

    steps = twins(nn.Conv1d(FEATURES, CLASSES, 1).to(device), criterion, SGD)
    assert_same_training(steps, videos_of([20] * 6, device), between)
    assert steps[0].replays == (5 if place == "tensor" else 4)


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


def test_a_failed_capture_leaves_torch_usable(device):
    model = Wrapped(lambda self, logits: logits / float(logits.detach().abs().max())).to(device)
    steps = twins(model, optimizer=SGD)
    with mock.patch.object(replayer, "rehearse", return_value=None), pytest.warns(match="the capture failed"):
        assert_same_training(steps, videos_of([20] * 3, device))
    steps = twins(steady_model(device), optimizer=SGD)
    assert_same_training(steps, videos_of([20] * 3, device))
    assert steps[0].replays == 2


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
