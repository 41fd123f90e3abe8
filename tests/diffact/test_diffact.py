"""DiffAct's networks against the official code's results, and against a plain peer."""

import copy
import math
import pickle
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import fastdil
from bench.plain import diffact as plain
from fastdil.backends import cpu
from fastdil.backends.cpu.extension import take_paths
from fastdil.diffact import DecoderModel, EncoderModel, MixedConvAttModule, MixedConvAttModuleV2
from fastdil.diffact.model import _product_of_kept
from tests.programs.support import Kinks, programs_run, with_masks_of
from tests.support import (
    assert_agree,
    assert_identical,
    assert_within_twice_eagers_error,
    fill_padding,
    model_results,
)

ENCODER, DECODER = (6, 16, 12, 5, 5, 0.5, 0.5, 0.5, [-1, 2, 5, -2]), (49, 5, 5, 12, 32, 7, 0.1)


class Both(nn.Module):
    def __init__(self, encoder=None, decoder=None):
        super().__init__()
        self.encoder, self.decoder = encoder or EncoderModel(*ENCODER), decoder or DecoderModel(*DECODER)
        self.eval()

    def forward(self, x, t, event, **padding):
        logits, features = self.encoder(x, get_features=True, **padding)
        return logits, features, self.decoder(features, t, event, **padding)


def gradients(module):
    """End to end, since the norm cancels some: those are rounding alone."""
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def results(model, x, t, event, upstream, **padding):
    like = next(model.parameters())
    x, event = x.to(like, copy=True).requires_grad_(), event.to(like, copy=True).requires_grad_()
    model.zero_grad()
    first, features, second = model(x, t.to(like.device), event, **padding)
    (torch.stack([first, second]) * upstream.to(like)).sum().backward()
    outputs = {"encoder_logits": first, "features": features, "decoder_logits": second}
    grads = {"encoder": gradients(model.encoder), "decoder": gradients(model.decoder)}
    return outputs | grads | {"x_grad": x.grad, "event_grad": event.grad}


def batch(size=2, frames=50):
    x, event = torch.randn(size, 12, frames), torch.randn(size, 5, frames)
    return x, torch.randint(1000, (size,)), event, torch.randn(2, size, 5, frames)


def assert_golden(shared, device):
    golden = {name: torch.from_numpy(array) for name, array in np.load(shared / "golden/diffact.npz").items()}
    model, expected = (
        Both(),
        {n: golden[n] for n in ("encoder_logits", "features", "decoder_logits", "x_grad")},
    )
    for name, module in model.named_children():
        state = {k.split("/")[2]: v for k, v in golden.items() if k.startswith(f"{name}/param/")}
        assert list(state) == list(module.state_dict())
        module.load_state_dict(state)
        expected[name] = torch.cat([golden[f"{name}/grad/{key}"].flatten() for key in state])
    found = results(model.to(device), *(golden[name] for name in ("x", "t", "event", "upstream")))
    assert_agree({name: found[name] for name in expected}, expected)


def test_the_kernels_match_the_official_code(shared, target):
    assert_golden(shared, target.device)


def test_the_reference_matches_the_official_code(shared):
    with fastdil.use_backend("reference"):
        assert_golden(shared, "cpu")


@pytest.mark.parametrize("gathers", [False, True])
def test_the_networks_start_and_compute_as_the_plain_peers(native, gathers):
    torch.manual_seed(0)
    model = Both()
    torch.manual_seed(0)
    peer = Both(plain.EncoderModel(*ENCODER, gathers), plain.DecoderModel(*DECODER, gathers))
    assert_identical(model.state_dict(), peer.state_dict())
    inputs = batch()
    assert_agree(results(model.to(native.device), *inputs), results(peer.double(), *inputs))


def test_random_stacks_match_their_parts_under_dropout(native):
    if native.backend != "cpu":
        pytest.skip("only the CPU fuses them")
    pick, compared = random.Random(0).choice, 0

    def run(module, inputs, lengths):
        inputs = [x.to(next(module.parameters()).dtype, copy=True).requires_grad_() for x in inputs]
        module.zero_grad()
        result = module(*inputs, lengths=lengths)
        result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result))
        return {
            "result": result,
            "parameters": gradients(module),
            **{i: x.grad for i, x in enumerate(inputs)},
        }

    for _ in range(25):
        (size, frames), width, cross = pick([(3, 20), (2, 75), (1, 300)]), pick([5, 24, 33]), pick([0, 7, 70])
        sizes = pick([1, 2, 6]), width, *[cross] * bool(cross), pick([1, 3, 5, 7, 19]), pick([0.0, 0.1, 0.5])
        module = (MixedConvAttModuleV2 if cross else MixedConvAttModule)(*sizes)
        lengths = pick([None, torch.randint(12, frames + 1, (size,))])
        inputs = [fill_padding(torch.randn(size, one, frames), lengths) for one in (width, cross) if one]
        with programs_run() as calls:
            fused = run(module, inputs, lengths)
        with fastdil.use_backend("reference"), with_masks_of(*calls), Kinks() as kinks:
            exact = run(module.double(), inputs, lengths)
        if kinks.margin > 3e-6:
            assert_agree(fused, exact)
            compared += 1
    assert compared >= 18


def test_frames_outside_the_video_stay_in_the_denominator(native):
    """Every real score is near -14, so that they weigh as much as the keys."""
    peer, module = plain.Layers(3, 4, 0, 5, 0.0, 0, False), MixedConvAttModule(3, 4, 5, 0.0)
    for layer in peer.layers:
        layer.att_linear_q.bias.data[0], layer.att_linear_k.bias.data[0] = 4, -7
    module.load_state_dict(peer.state_dict())
    x = torch.randn(1, 4, 11)
    exact = nn.Sequential(*peer.double().layers)(x.double())
    assert_agree({"y": module.to(native.device)(x.to(native.device))}, {"y": exact})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_lengths_give_each_video_its_own_result(backend):
    model, lengths, (x, t, event, _) = Both(), torch.tensor([50, 1, 23]), batch(3)
    with fastdil.use_backend(backend):
        outputs = model(fill_padding(x, lengths), t, fill_padding(event, lengths), lengths=lengths)
        for index, length in enumerate(lengths):
            alone = model(x[index, None, :, :length], t[index, None], event[index, None, :, :length])
            assert_agree(
                dict(enumerate(one[index, None, :, :length] for one in outputs)), dict(enumerate(alone))
            )
            assert not any(one[index, :, length:].any() for one in outputs)


@pytest.mark.parametrize(("inputs", "frames", "gathers"), [(12, 40, False), (1024, 256, True)])
def test_the_encoder_drops_what_its_modules_would(inputs, frames, gathers):
    model, x, seen = EncoderModel(0, 16, inputs, 5, 3, 0.0, 0.4, 0.3), torch.randn(3, inputs, frames), []
    torch.manual_seed(1)
    with mock.patch("fastdil.diffact.model._product_of_kept", wraps=_product_of_kept) as gathering:
        folded = model_results(model, x)
    assert gathering.called == gathers
    hook = model.conv_in.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0] == 0))
    torch.manual_seed(1)
    assert_agree(folded, model_results(model, x))
    assert seen[0].any()
    assert torch.equal(seen[0], seen[0].all(1, keepdim=True) | seen[0].all(2, keepdim=True))
    hook.remove()
    torch.manual_seed(1)
    assert model(x.masked_fill(seen[0], math.nan)).isnan().all()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, inputs, y: 2 * y),
        lambda layer: layer.att_linear_k.register_forward_hook(lambda _, inputs, y: 2 * y),
        lambda layer: layer.ffn_block.__setitem__(1, nn.GELU()),
        lambda layer: setattr(layer, "norm", nn.InstanceNorm1d(8, eps=0.5)),
        lambda layer: setattr(layer.conv_block[0], "padding_mode", "replicate"),
        lambda layer: setattr(layer.att_linear_v, "bias", None),
        lambda layer: layer.dropout.train().__setattr__("p", 1.0),
    ],
)
def test_a_changed_submodule_takes_effect(change):
    module, x = MixedConvAttModule(2, 8, 3, 0.5).eval(), torch.randn(1, 8, 30)
    before = module(x)
    change(module.layers[1])
    with fastdil.use_backend("reference"):
        expected = module(x)
    assert not torch.allclose(expected, before)
    assert_agree({"y": module(x)}, {"y": expected})


def test_a_module_returns_the_listed_layers():
    module, x, time = MixedConvAttModule(3, 8, 3, 0.0, 6), torch.randn(2, 8, 30), torch.randn(2, 6)
    y, features = module(x, time, [2, 0, -1])
    first = module.layers[0](x + module.time_proj(nn.functional.silu(time))[:, :, None])
    assert_agree({"features": features}, {"features": torch.cat([first, module(x, time)], 1)})
    assert torch.equal(features[:, 8:], y)
    assert module(x, time, [-1])[1] is None


def test_a_frozen_decoder_keeps_its_weights_and_pickles():
    decoder, (_, t, event, _) = DecoderModel(*DECODER), batch()
    x, frozen = torch.randn(2, 49, 50), fastdil.freeze(decoder)
    expected = {"y": decoder.eval()(x, t, event)}
    nn.init.constant_(decoder.module.layers[0].att_linear_v.weight, math.nan)
    assert_agree({"y": frozen(x, t, event)}, expected)
    take_paths()
    assert_agree({"y": frozen(x, t, event)}, expected)
    assert "kept" in take_paths()
    assert_agree({"y": pickle.loads(pickle.dumps(frozen))(x, t, event)}, expected)


def test_a_frozen_decoder_projects_the_same_features_once_and_sees_any_edit():
    decoder, (_, t, event, _), lengths = DecoderModel(*DECODER).eval(), batch(), torch.tensor([50, 31])
    x, frozen = fill_padding(torch.randn(2, 49, 50), lengths), fastdil.freeze(decoder)
    with mock.patch("torch.einsum", wraps=torch.einsum) as projections:
        for count in (1, 1, 2, 2):
            x.data[1, 48, 30] = 9 * count  # which leaves no trace on the tensor
            found, expected = (model(x, t, event, lengths=lengths) for model in (frozen, decoder))
            assert_agree({"y": found}, {"y": expected})
            assert projections.call_count == count
    x.requires_grad_()
    grads = [
        torch.autograd.grad(model(x, t, event, lengths=lengths).sum(), x)[0] for model in (frozen, decoder)
    ]
    assert torch.equal(*grads)


@pytest.mark.parametrize("kernels", [cpu.instruction_set(), "emulated_bf16"])
def test_autocast_keeps_eagers_dtypes_and_accuracy(kernels):
    model, inputs = Both(), batch()
    exact = results(copy.deepcopy(model).double(), *inputs)
    with torch.autocast("cpu", torch.bfloat16):
        with programs_run() as calls, cpu.use_instruction_set(kernels):
            fused = results(model, *inputs)
        with fastdil.use_backend("reference"):
            eager = results(model, *inputs)
    assert len(calls) == 2
    assert [one.dtype for one in fused.values()] == [one.dtype for one in eager.values()]
    assert_within_twice_eagers_error(fused, eager, exact)


def test_the_networks_compile_to_one_graph():
    model = Both(EncoderModel(2, 8, 12, 5, 3, 0.5, 0.5, 0.5, [0, -2]), DecoderModel(13, 5, 2, 8, 9, 3, 0.1))
    inputs = batch()
    expected = results(model, *inputs)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    with programs_run() as calls:
        assert_agree(results(model, *inputs), expected)
    assert len(calls) == 2


def test_wrong_calls_are_refused():
    decoder, (x, t, event, _) = DecoderModel(*DECODER), batch()
    with pytest.raises(ValueError, match="odd"):
        MixedConvAttModule(2, 8, 4, 0.5)
    with pytest.raises(ValueError, match="feature_layer_indices"):
        EncoderModel(*ENCODER[:-1])(x, get_features=True)
    with pytest.raises(ValueError, match=r"x_cross must have shape \(2, 49, 50\)"):
        decoder(torch.randn(2, 48, 50), t, event)
    with pytest.raises(ValueError, match="x_cross must have shape"):
        decoder(torch.randn(2, 49, 51), t, event)
    with pytest.raises(ValueError, match=r"t must have shape \(2,\)"):
        decoder(torch.randn(2, 49, 50), t[:, None], event)


def test_a_time_embedding_cannot_make_the_batch_outgrow_the_other_arguments():
    x, time = torch.randn(1, 8, 40), torch.randn(4, 6)
    with pytest.raises(ValueError, match=r"x_cross must have shape \(4, 5, 40\)"):
        MixedConvAttModuleV2(2, 8, 5, 3, 0.0, 6)(x, torch.randn(1, 5, 40), time)
    with pytest.raises(ValueError, match="lengths"):
        MixedConvAttModule(2, 8, 3, 0.0, 6)(x, time, lengths=[30])


@pytest.mark.parametrize("x_cross", [torch.randn(1, 1, 8)[..., ::8], torch.randn(2, 9, 3).mT])
def test_a_frozen_stack_takes_features_with_any_strides(x_cross):
    batch, channels, frames = x_cross.shape
    module, x = MixedConvAttModuleV2(2, 8, channels, 3, 0.0), torch.randn(batch, 8, frames)
    assert_agree({"y": fastdil.freeze(module)(x, x_cross)}, {"y": module(x, x_cross)})
