"""ASFormer gives the official code's numbers, and behaves as the other modules do."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastdil
from bench import plain
from fastdil import functional
from fastdil.asformer import AttModule, Decoder, Encoder, MyTransformer
from tests.support import assert_agree, assert_identical, fill_padding, model_results, relative_error

SIZES = (2, 3, 2, 4, 16, 6, 5, 0.3)


@pytest.fixture
def model(native):
    return MyTransformer(*SIZES).to(native.device).eval()


@pytest.fixture
def x(native):
    return torch.randn(2, 6, 21, device=native.device)


def end_to_end(results):
    """Some of the parameters' gradients are zero or nearly so, so they are compared as one."""
    grads = [value.flatten() for name, value in results.items() if name not in ("output", "x")]
    return {"output": results["output"], "x": results["x"], "parameters": torch.cat(grads)}


def results(model, x, *args, **kwargs):
    zeros = {name: torch.zeros_like(parameter) for name, parameter in model.named_parameters()}
    return end_to_end(zeros | model_results(model, x, *args, **kwargs))


@pytest.fixture
def golden(shared):
    return {name: torch.from_numpy(value) for name, value in np.load(shared / "golden/asformer.npz").items()}


def golden_model(golden, **options):
    model = MyTransformer(2, 6, 2, 2, 16, 12, 5, 0.3, **options).eval()
    state = {
        name.removeprefix("param/"): value for name, value in golden.items() if name.startswith("param/")
    }
    assert list(state) == list(model.state_dict())
    model.load_state_dict(state)
    return model


def test_logits_loss_and_gradients_are_the_official_ones(target, golden):
    model, x = golden_model(golden).to(target.device), golden["x"].float().to(target.device).requires_grad_()
    logits = model(x, torch.ones_like(x))
    loss = fastdil.SegmentationLoss()(logits, golden["target"].to(target.device))
    loss.backward()
    actual = {"output": logits, "x": x.grad} | {name: p.grad for name, p in model.named_parameters()}
    expected = {"output": golden["logits"], "x": golden["x_grad"]}
    expected |= {name: golden[f"grad/{name}"] for name, _ in model.named_parameters()}
    assert_agree(end_to_end(actual) | {"loss": loss}, end_to_end(expected) | {"loss": golden["loss"]})


def test_the_papers_window_gives_the_corrected_codes_logits(native, golden):
    model = golden_model(golden, window_form="paper").to(native.device)
    assert relative_error(model(golden["x"].float().to(native.device)), golden["logits_sliding"]) < 1e-5


def test_the_official_checkpoint_loads_strictly_and_labels_real_data(native, shared):
    model, data = MyTransformer(3, 10, 2, 2, 64, 24, 13, 0.3), shared / "data/hapt"
    model.load_state_dict(torch.load(shared / "golden/asformer_hapt.model", map_location="cpu"))
    video = (data / "splits/test.split1.bundle").read_text().split()[0]
    classes = (data / "mapping.txt").read_text().split()[1::2]
    x = torch.from_numpy(np.load((data / "features" / video).with_suffix(".npy"))).float()
    labels = fastdil.freeze(model.to(native.device))(x[None].to(native.device))[-1, 0].argmax(0).tolist()
    truth = (data / "groundTruth" / video).read_text().split()
    assert np.mean([classes[label] == name for label, name in zip(labels, truth, strict=True)]) > 0.9


def test_the_parameter_count_is_the_official_one():
    assert sum(p.numel() for p in MyTransformer(3, 10, 2, 2, 64, 2048, 19, 0.3).parameters()) == 1_134_476


@pytest.mark.parametrize("window_form", ["official", "paper"])
def test_a_seed_gives_the_plain_models_weights_and_results(x, window_form):
    models = []
    for kind in (MyTransformer, plain.MyTransformer):
        torch.manual_seed(7)
        models.append(kind(*SIZES, window_form=window_form).eval())
    assert_identical(*(model.state_dict() for model in models))
    assert_agree(results(models[0].to(x), x), results(models[1].double(), x.cpu().double()))


def test_each_stage_is_one_op(model, x):
    with mock.patch.object(functional, "stage", wraps=functional.stage) as stage:
        model.train()(x)
    assert [len(call.args[1].dilations) for call in stage.call_args_list] == [3, 3, 3]


def test_lengths_give_each_video_its_result_alone(model, x):
    x = fill_padding(x[[0, 1, 1]].cpu(), torch.tensor([21, 1, 10])).to(x)
    batched = model(x, lengths=[21, 1, 10])
    for index, length in enumerate([21, 1, 10]):
        assert relative_error(batched[:, [index], :, :length], model(x[[index], :, :length])) < 1e-5
        assert not batched[:, index, :, length:].any()


def test_the_model_chains_its_stages_as_the_official_one_does(model, x):
    mask = torch.rand(2, 1, 21).to(x)
    logits, features = model.encoder(x, mask)
    for decoder in model.decoders:
        logits, features = decoder(logits.softmax(1) * mask, features * mask, mask)
    outputs, returned = model(x, mask, return_features=True)
    assert_agree({"logits": outputs[-1], "features": returned}, {"logits": logits, "features": features})


LAYER = "decoders.0.layers.1"
PARTS = ["encoder", "encoder.dropout", "encoder.conv_1x1", "encoder.layers.2", "decoders.0", LAYER] + [
    f"{LAYER}.{name}"
    for name, _ in AttModule(2, 4, 4, 2, 2, "sliding_att", "decoder", 1).named_modules()
    if name
]


@pytest.mark.parametrize("part", PARTS)
def test_a_hook_runs_and_leaves_the_result_as_it_is(model, x, part):
    lengths, calls = torch.tensor([21, 9]), []
    inputs = [(x, {"mask": x > -1}), (fill_padding(x.cpu(), lengths).to(x), {"lengths": lengths})]
    expected = [results(model, x, **padding) for x, padding in inputs]
    model.get_submodule(part).register_forward_hook(lambda *_: calls.append(1))
    for (x, padding), unhooked in zip(inputs, expected, strict=True):
        assert_agree(results(model, x, **padding), unhooked)
    assert len(calls) >= 2


EDITS = {
    "alpha": lambda layer: setattr(layer, "alpha", 0.25),
    "learned alpha": lambda layer: setattr(layer, "alpha", nn.Parameter(torch.tensor(0.25))),
    "window": lambda layer: setattr(layer.att_layer, "bl", 5),
    "blocks": lambda layer: setattr(layer.att_layer, "att_type", "block_att"),
    "own values": lambda layer: setattr(layer.att_layer, "stage", "encoder"),
    "epsilon": lambda layer: setattr(layer.instance_norm, "eps", 1.0),
    "other norm": lambda layer: setattr(layer, "instance_norm", nn.GroupNorm(2, 16)),
    "activation": lambda layer: layer.feed_forward.layer.__setitem__(1, nn.Tanh()),
    "third step": lambda layer: layer.feed_forward.layer.append(nn.Tanh()),
    "no bias": lambda layer: setattr(layer.att_layer.value_conv, "bias", None),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect_as_when_every_part_is_called(model, x, edit):
    before = model(x)
    EDITS[edit](model.get_submodule(LAYER))
    after = model.to(x)(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert relative_error(after, model(x)) < 1e-5
    assert relative_error(after, before) > 1e-4


@pytest.mark.parametrize(("att_type", "form"), [("block_att", "block"), ("normal_att", "whole")])
def test_a_layer_computes_its_formula_for_the_other_types_of_attention(native, att_type, form):
    layer = AttModule(4, 8, 8, 2, 1, att_type, "decoder", 0.5).to(native.device).eval()
    (x, f), parts = torch.randn(2, 2, 8, 12, device=native.device), layer.att_layer
    hidden = layer.feed_forward(x)
    normed, size = layer.instance_norm(hidden), 4 if form == "block" else 12
    inputs = parts.query_conv(normed), parts.key_conv(normed), parts.value_conv(f)
    attended = nn.functional.scaled_dot_product_attention(
        *(one.mT.unflatten(1, (-1, size)) for one in inputs)
    )
    expected = x + layer.conv_1x1(hidden + 0.5 * parts.conv_out(attended.flatten(1, 2).mT.relu()))
    assert relative_error(layer(x, f), expected) < 1e-5


@pytest.mark.parametrize("batch", [1, 2])
def test_channel_masking_drops_what_dropout2d_does(native, batch):
    model = MyTransformer(1, 2, 2, 2, 16, 40, 5, 0.3, dropout=0.0).to(native.device)
    x, runs = torch.randn(batch, 40, 21, device=native.device), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(results(model, x))
        model.encoder.dropout.register_forward_hook(lambda *_: None)
    assert_agree(*runs)
    assert 0.1 < (runs[0]["x"] == 0).all(2).float().mean() < 0.5


def test_channel_masking_does_not_copy_a_single_video(native):
    model, x = MyTransformer(0, 1, 2, 2, 8, 200, 5, 0.3).to(native.device), torch.randn(1, 200, 50)
    x, saved = x.to(native.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        model(x)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() == x.numel()} == {x.data_ptr()}


@pytest.mark.parametrize("batch", [1, 2])
def test_a_seed_fixes_training_also_under_checkpointing_and_in_a_copy(model, x, batch):
    runs, twin = [], pickle.loads(pickle.dumps(model.train()))
    twin.forward = lambda x: checkpoint(MyTransformer.forward, twin, x, use_reentrant=True)
    for one in (model, twin):
        torch.manual_seed(3)
        runs.append(results(one, x[:batch]))
    assert_identical(*runs)


def test_checkpointing_a_single_video_returns_to_the_back_end_of_the_forward_pass():
    model, x, grads = MyTransformer(0, 2, 2, 2, 8, 6, 5, 0.3), torch.randn(1, 6, 21, requires_grad=True), []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=True)):
        torch.manual_seed(3)
        x.grad = None
        with fastdil.use_backend("reference"):
            loss = forward(x).square().sum()
        loss.backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def test_autocast_gives_eagers_dtypes_within_twice_its_error(native, model, x):
    x = torch.randn(2, 6, 200).to(x)
    with fastdil.use_backend("reference"):
        exact = copy.deepcopy(model).double()(x.double())
    with torch.autocast(native.device, torch.bfloat16):
        output = model(x)
        with fastdil.use_backend("reference"):
            eager = model(x)
        model.train()(x[:1]).float().square().mean().backward()
    assert output.dtype == eager.dtype == torch.bfloat16
    assert relative_error(output, exact) <= 2 * relative_error(eager, exact)
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def test_one_compiled_graph_trains_on_every_length(native):
    torch.compiler.reset()
    model = MyTransformer(1, 1, 2, 2, 16, 6, 5, 0.3).to(native.device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for frames in (21, 70):
        x, runs = torch.randn(1, 6, frames, device=native.device), []
        for one in (compiled, model):
            torch.manual_seed(frames)
            with torch._dynamo.config.patch(error_on_recompile=True):
                runs.append(results(one, x))
        assert_agree(*runs)


def test_export_gives_standard_operators_and_a_dynamic_length():
    model, x = MyTransformer(1, 2, 2, 2, 8, 6, 5, 0.3).eval(), torch.randn(1, 6, 70)
    program = torch.export.export(
        model, (torch.randn(1, 6, 21),), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},)
    )
    assert not [node for node in program.graph.nodes if "fastdil" in str(node.target)]
    assert relative_error(program.module()(x), model(x)) < 1e-5


def test_a_frozen_model_returns_what_eval_mode_does(model, x):
    frozen = pickle.loads(pickle.dumps(fastdil.freeze(model.train())))
    for padding in ({}, {"lengths": [21, 4]}, {"mask": x > -1}):
        assert relative_error(frozen(x, **padding), model.eval()(x, **padding)) < 1e-5


X = torch.zeros(2, 8, 9)
MISTAKES = {
    "att_type must be one of": lambda: Decoder(1, 2, 2, 8, 5, 5, "sliding", 1),
    "stage must be one of": lambda: AttModule(1, 8, 8, 2, 2, "block_att", "first", 1),
    "window_form must be one of": lambda: MyTransformer(*SIZES, window_form="block"),
    "r2 must be at most the width 8": lambda: Encoder(1, 2, 9, 8, 6, 5, 0.3, "block_att", 1),
    "r1 must be an integer": lambda: Encoder(1, 0, 2, 8, 6, 5, 0.3, "block_att", 1),
    "num_decoders must be": lambda: MyTransformer(-1, *SIZES[1:]),
    "f must be a tensor": lambda: AttModule(1, 8, 8, 2, 2, "block_att", "decoder", 1)(X, None),
    "fencoder must be a tensor": lambda: Decoder(1, 2, 2, 8, 8, 5, "block_att", 1)(X, None),
    r"must have shape \(2, 8, 9\), got \(2, 8, 8\)": lambda: Decoder(1, 2, 2, 8, 8, 5, "block_att", 1)(
        X, X[..., 1:]
    ),
    r"x must have shape \(B,6,T\)": lambda: MyTransformer(*SIZES)(X[:1]),
    "Stream needs a causal model": lambda: fastdil.Stream(MyTransformer(*SIZES)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_the_flop_counter_counts_the_official_codes_products():
    model, frames = MyTransformer(0, 3, 2, 4, 16, 6, 5, 0.3).eval(), 21
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(1, 6, frames))
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Conv1d))
    pairs = 21 * 1 + 22 * 4 + 24 * 8  # each window's queries, padded to whole blocks, times its keys
    assert counter.get_total_flops() == 2 * (frames * weights + pairs * (8 + 4))
