"""Convolutions that are in no whole known layer run in series, with the results of the written code."""

import copy
import pickle
import random
import warnings
from functools import partial
from itertools import pairwise, permutations
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import fastdil
from bench.plain import series as plain
from fastdil.backends import cpu
from tests.support import assert_agree, assert_within_twice_eagers_error
from tests.swapping.support import (
    FEATURES,
    FRAMES,
    WIDTH,
    Layer,
    Twins,
    frames,
    hooked_weight_norm,
    results,
    series_calls,
    written,
)

BLOCKS = {
    "TCN": (partial(plain.SeriesBlock, dropout=0.2), [6]),
    "TCN with a norm": (partial(plain.SeriesBlock, norm=True), [1] * 6),
    "TS2Vec": (plain.GeluBlock, [6]),
    "BPNet": (plain.SingleConvBlock, [3]),
    "neuralforecast": (plain.forecasting_layer, [3]),
}


def tcn():
    return plain.network(BLOCKS["TCN"][0], 3, FEATURES, WIDTH, 3)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_librarys_network_is_fused_from_block_to_block(name):
    block, lengths = BLOCKS[name]
    twins = Twins(plain.network(block, 3, FEATURES, WIDTH, 3))
    assert twins.report.fused_layers == sum(lengths)
    assert twins.compare_series(frames()) == lengths


class Doubled(nn.Module):
    def forward(self, weight):
        return weight + weight


WEIGHTS = {
    "weight norm by hook": hooked_weight_norm,
    "weight norm by parametrisation": parametrizations.weight_norm,
    "pruned": lambda conv: prune.l1_unstructured(prune.l1_unstructured(conv, "weight", 0.3), "bias", 0.3),
    "the user's parametrisation": lambda conv: parametrize.register_parametrization(
        conv, "weight", Doubled()
    ),
}


def reweighted(kind, model):
    with torch.no_grad():  # or it cannot be copied
        for conv in [part for part in model.modules() if isinstance(part, nn.Conv1d)]:
            WEIGHTS[kind](conv)
    return model


@pytest.mark.parametrize("kind", WEIGHTS)
def test_computed_weights_are_fused_and_follow_their_parameters(kind):
    model = nn.Sequential(
        plain.GeluBlock(FEATURES, WIDTH, 3, 1), plain.GeluBlock(WIDTH, WIDTH, 3, 2), Layer()
    )
    keys = list(reweighted(kind, model).state_dict())
    twins = Twins(model)
    assert (twins.report.fused_layers, list(model.state_dict())) == (5, keys)
    for _ in range(2):
        assert twins.compare_series(frames()) == [4]
        assert len(twins.specs) == 1
        torch.testing.assert_close(twins.swapped[1].first.weight, twins.plain[1].first.weight)
        twins.change(lambda one: torch.optim.SGD(one.parameters(), 0.01).step())


def test_a_weight_that_a_hook_renewed_is_not_read_stale():
    def forward(s, x):
        return s.mix(F.gelu(s.wide(x))) * s.wide.weight.sum()

    twins = Twins(reweighted("weight norm by hook", written(Layer, forward)))
    twins.change(lambda model: model.wide.weight_g.data.mul_(2))
    assert twins.compare_series(frames(WIDTH)) == [1]


def test_cached_parametrisations_are_used():
    twins, x = Twins(tcn()), frames()
    with parametrize.cached():
        before = twins.swapped(x)
        twins.swapped[0].body[0].parametrizations.weight.original0.data.mul_(2)
        torch.testing.assert_close(twins.swapped(x), before)


def test_a_hook_beside_weight_norm_still_fires():
    twins = Twins(reweighted("weight norm by hook", plain.GeluBlock(WIDTH, WIDTH, 3, 1)))
    assert twins.compare_series(frames(WIDTH)) == [2]
    twins.change(lambda model: model.second.register_forward_pre_hook(lambda _, x: (x[0] / 2,)))
    twins.compare_series(frames(WIDTH))
    fastdil.swap(twins.swapped)
    assert twins.compare_series(frames(WIDTH)) == [1, 1]


def branches_on_values(s, x):
    return s.mix(s.wide(x if x.sum() > 0 else -x))


@pytest.mark.parametrize("padding", [0, 1, 2, 3, 4, "same"])
def test_a_convolution_in_a_forward_that_cannot_be_traced_is_taken_alone(padding):
    twins, seen = Twins(written(Layer, branches_on_values, padding=padding)), []
    twins.swapped.wide.register_forward_hook(lambda _, x, y: seen.append(y.is_contiguous()))
    assert twins.compare_series(frames(WIDTH)) == [1]
    assert seen == [True]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_convolution_that_was_taken_alone_is_still_an_ordinary_module():
    twins, x = Twins(nn.Conv1d(WIDTH, WIDTH, 3)), frames(WIDTH)
    assert torch.equal(torch.jit.script(twins.swapped)(x), twins.plain(x))
    twins.swapped = pickle.loads(pickle.dumps(twins.swapped))
    assert twins.compare_series(x) == [1]
    twins.change(parametrizations.weight_norm)
    twins.swapped, original = copy.deepcopy(twins.swapped), twins.swapped
    original.bias.data.zero_()
    assert twins.compare_series(x) == [1]


@pytest.mark.parametrize(
    ("conv", "shape", "wins"),
    [
        (nn.Conv1d(64, 64, 3, padding=1), (4, 64, 500), True),
        (nn.Conv1d(32, 32, 3, padding=1), (1, 32, 5), False),
        (nn.Conv1d(2, 2, 3, padding=1), (4, 2, 5000), False),
        (nn.Conv1d(32, 32, 3, dilation=200), (4, 32, 500), False),
        (nn.Conv1d(2048, 33, 3, padding=1), (1, 2048, 1500), False),
    ],
    ids=["ordinary", "tiny", "narrow", "few frames come out", "wide input"],
)
def test_torch_keeps_the_shapes_where_it_is_faster(conv, shape, wins):
    twins, x = Twins(conv), torch.randn(shape)
    with mock.patch.object(cpu, "program_forward", wraps=cpu.program_forward) as kernel:
        torch.testing.assert_close(twins.swapped(x), twins.plain(x))
    assert kernel.call_count == wins


def test_a_wide_weight_is_worth_packing_for_few_frames_only_if_it_is_kept():
    twins, x = Twins(nn.Conv1d(512, 512, 3, padding=1)), torch.randn(1, 512, 32)
    for model, wins in (twins.swapped, False), (fastdil.freeze(twins.swapped), True):
        with mock.patch.object(cpu, "program_forward", wraps=cpu.program_forward) as kernel:
            assert_agree({"y": model(x)}, {"y": twins.plain(x)})
        assert kernel.call_count == wins


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_call_draws_the_same_dropout_again(backend, reentrant):
    def gradient(call):
        torch.manual_seed(3)
        with fastdil.use_backend(backend):
            out = call(x := inputs.clone().requires_grad_())
        out.square().sum().backward()
        return x.grad

    model, inputs = Twins(tcn()).swapped.train(), frames()
    with series_calls() as specs:
        assert torch.equal(gradient(partial(checkpoint, model, use_reentrant=reentrant)), gradient(model))
    assert bool(specs) == (backend == "auto")


def adds_in_place(s, x):
    out = s.wide(x)[:, :, : -s.reach]
    out += x
    return out


ENDINGS = {
    "input first": lambda s, x: x + s.wide(x)[..., : -s.reach],
    "update first": lambda s, x: s.wide(x)[..., : -s.reach] + x,
    "a clone first": lambda s, x: F.gelu(x.clone() + s.wide(x)[..., s.reach :]),
    "shortcut first": lambda s, x: s.mix(x) + s.wide(x)[..., : -s.reach],
    "a view": lambda s, x: s.wide(x)[..., 1 : 1 - s.reach],
    "a view to the input's length": lambda s, x: s.wide(x)[..., : x.size(2)],
    "a view through a dropout": lambda s, x: s.drop(s.wide(x)[..., : -s.reach].relu_()),
    "a sum in a view": adds_in_place,
    "longer": lambda s, x: F.gelu(s.wide(x)),
    "cropped too little": lambda s, x: s.wide(x)[..., :-1],
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_output_has_the_strides_that_it_had(name):
    twins = Twins(written(Layer, ENDINGS[name], padding=4))
    for order in permutations(range(3)):
        x = frames(WIDTH)
        x = torch.empty_permuted(x.shape, order).copy_(x)
        assert twins.compare_series(x) == [1]
        with series_calls():
            for training in (True, False):
                assert twins.swapped.train(training)(x).stride() == twins.plain.train(training)(x).stride()


def overwrites_both_ends(s, x):
    x = x * 1
    out = s.wide(F.pad(x, (s.reach, 0)))
    x.zero_()
    return out.mul_(2)


def reads_an_overwritten_input(s, x):
    x = x * 1
    return x + s.wide(x.relu_())


def overwrites_between(s, x):
    x = x * 1
    out = s.wide(F.pad(x, (1, 1)))
    x.mul_(2)
    return F.gelu(out) + x


@pytest.mark.parametrize(
    ("forward", "padding"),
    [(overwrites_both_ends, 0), (reads_an_overwritten_input, 2), (overwrites_between, 1)],
)
def test_tensors_that_are_changed_in_place_keep_their_meaning(forward, padding):
    assert Twins(written(Layer, forward, padding=padding)).compare_series(frames(WIDTH)) == [1]


@pytest.mark.filterwarnings("ignore:dropout2d")
@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, nn.Dropout2d])
def test_dropout_drops_what_it_did_and_follows_its_rate(kind):
    twins, x = Twins(nn.Sequential(nn.Conv1d(4, 50, 3, padding=1), kind())), torch.randn(40, 4, 30)
    whole = twins.plain(x)
    for model in (twins.plain, twins.swapped):
        for rate in (0.2, 0.7, 1.0):
            model.train()[1].p = rate
            with series_calls() as specs:
                out = model(x)
            assert len(specs) == (model is twins.swapped)
            dropped = out == 0
            assert float(dropped.float().mean()) == pytest.approx(rate, abs=0.04)
            assert torch.equal(dropped.all(2), dropped.any(2)) == (kind is not nn.Dropout or rate == 1)
            torch.testing.assert_close(out * (1 - rate), whole * ~dropped)


@pytest.mark.parametrize("first", [nn.Dropout, nn.Dropout1d])
def test_the_activation_and_dropout_after_a_norm_join_the_next_convolution(first):
    model = nn.Sequential(nn.GroupNorm(1, 4), nn.ReLU(), first(0.25), nn.Conv1d(4, 4, 3), nn.Dropout(0.5))
    twins = Twins(model)
    assert twins.compare_series(frames(4)) == [1]
    with series_calls() as specs:
        model.train()(frames(4))
    ((conv,),), channels = specs, first is nn.Dropout1d
    assert (conv.before, conv.input_dropout, conv.channel_dropout) == ("relu", 0.25, channels)
    assert conv.dropout == (0 if channels else 0.5)  # one of another kind stays with torch


@pytest.mark.parametrize("x", [frames(4), frames().double(), frames().long(), frames(count=0)])
def test_bad_input_raises_the_written_error(x):
    twins = Twins(plain.network(plain.GeluBlock, 2, FEATURES, WIDTH, 3))
    with pytest.raises(RuntimeError) as expected:
        twins.plain(x)
    with series_calls(), pytest.raises(expected.type) as actual:
        twins.swapped(x)
    assert str(actual.value) == str(expected.value)


def test_a_residual_that_is_broadcast_keeps_its_result():
    model = written(nn.Module, lambda s, x: x + s.conv(x), extra={"conv": nn.Conv1d(1, WIDTH, 3, padding=1)})
    assert Twins(model).compare_series(frames(1)) == [1]


def test_a_kernel_that_is_resized_in_place_changes_the_length_as_written():
    twins = Twins(nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    twins.change(lambda conv: setattr(conv.weight, "data", torch.randn(WIDTH, WIDTH, 5)))
    assert twins.swapped(frames(WIDTH)).shape[2] == FRAMES - 2
    twins.compare_series(frames(WIDTH))


def test_an_error_in_the_back_end_is_not_hidden():
    twins = Twins(tcn())
    with (
        series_calls(),
        mock.patch.object(cpu, "program_forward", side_effect=ValueError("launch")),
        pytest.raises(ValueError, match="launch"),
    ):
        twins.swapped(frames())


@pytest.mark.parametrize("inputs", [FEATURES, WIDTH])
def test_autocast_gives_the_dtype_and_accuracy_of_the_written_code(inputs):
    twins, x = Twins(plain.network(plain.GeluBlock, 2, inputs, WIDTH, 3)), frames(inputs, 200)
    exact = results(twins.plain, x)
    with torch.autocast("cpu", torch.bfloat16), series_calls() as specs:
        actual, eager = results(twins.swapped, x), results(twins.plain, x)
    assert len(specs) == 1
    assert actual["output 0"].dtype == eager["output 0"].dtype
    assert_within_twice_eagers_error(actual, eager, exact)


@pytest.mark.parametrize("kind", ["weight norm by hook", "weight norm by parametrisation"])
def test_a_compiled_series_stays_fused(kind):
    def backend(graph, _inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.compiler.reset()
    twins, graphs = Twins(reweighted(kind, plain.GeluBlock(32, 32, 3, 1))), []
    compiled = torch.compile(twins.swapped, backend=backend, fullgraph=True, dynamic=True)
    for x in (frames(32, 500), frames(32, 600)):
        torch.testing.assert_close(compiled(x), twins.plain(x))
    assert ["fastdil.program_forward" in graph for graph in graphs] == [True]


def random_activation(rng):
    kinds = [nn.ReLU, partial(nn.ReLU, True), nn.GELU, partial(nn.LeakyReLU, rng.choice([0.01, 0.3]))]
    return rng.choice([*kinds, nn.Identity])()


def random_conv(rng, inputs, outputs):
    """Modules that keep the length, with each way of padding and of computing a weight."""
    size, dilation = rng.choice([2, 3, 4, 7]), rng.choice([1, 2, 5, 32])
    span, left = dilation * (size - 1), rng.randint(0, dilation * (size - 1))
    conv = partial(nn.Conv1d, inputs, outputs, size, dilation=dilation, bias=rng.random() < 0.8)
    parts = rng.choice(
        [
            lambda: [conv(padding="same")],
            lambda: [conv(padding=span), plain.Crop(span)],
            lambda: [nn.ConstantPad1d((left, span - left), 0.0), conv()],
        ]
    )()
    with torch.no_grad():
        wrap = rng.choice([hooked_weight_norm, parametrizations.weight_norm, None, None])
        return [wrap(part) if wrap and isinstance(part, nn.Conv1d) else part for part in parts]


def random_obstacle(rng, width):
    prints = partial(written, nn.Module, lambda s, x: print(end="") or x)
    kinds = [partial(nn.BatchNorm1d, width), nn.Softplus, partial(nn.GELU, "tanh"), prints]
    return [rng.choice(kinds)()] if rng.random() < 0.12 else []


class RandomBlock(nn.Module):
    def __init__(self, rng, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(*[nn.GELU()] * (rng.random() < 0.3))
        widths = [inputs, *rng.choices([3, 8, 19], k=rng.randint(0, 2)), outputs]
        for before, width in pairwise(widths):
            ending = [random_activation(rng), rng.choice([nn.Dropout, nn.Dropout1d, nn.Identity])()]
            rng.shuffle(ending)
            self.body.extend([*random_conv(rng, before, width), *random_obstacle(rng, width), *ending])
        self.shortcut = plain.shortcut(inputs, outputs) if rng.random() < 0.8 else None
        self.last, self.input_first, self.tapped = (
            random_activation(rng),
            rng.random() < 0.5,
            rng.random() < 0.2,
        )
        if self.shortcut is None:  # a ReLU in place after another would spoil backward
            self.last = nn.Identity()

    def forward(self, x):
        out = update = self.body(x)
        if self.shortcut is not None:
            out = self.shortcut(x) + update if self.input_first else update + self.shortcut(x)
        return self.last(out), [update] * self.tapped


class RandomNetwork(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.widths = rng.choices([2, 8, 8, 8, 25], k=rng.randint(2, 4))
        self.blocks = nn.ModuleList(map(partial(RandomBlock, rng), self.widths, self.widths[1:]))

    def forward(self, x):
        taps = []
        for block in self.blocks:
            x, tap = block(x)
            taps += tap
        return x, taps


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network_keeps_its_results_and_runs_every_convolution_on_the_kernels(seed):
    rng = random.Random(seed)
    twins = Twins(RandomNetwork(rng))
    wide = sum(isinstance(m, nn.Conv1d) and m.kernel_size != (1,) for m in twins.plain.modules())
    x = torch.randn(rng.randint(1, 3), rng.randint(1, rng.choice([20, 300])), twins.plain.widths[0]).mT
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        lengths = twins.compare_series(x)
    assert twins.report.fused_layers == wide
    assert sum(lengths) >= wide  # 1x1 convolutions may join
