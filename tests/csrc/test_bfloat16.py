"""Products in bfloat16: on this processor's own instruction if it has one, and always by emulation."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastdil
from bench import plain
from fastdil import asformer, asrf, functional
from fastdil.backends.cpu import extension
from fastdil.functional import SeriesConv
from fastdil.spec import WINDOW_FORMS, Window
from tests.conftest import Target, run_on
from tests.csrc.support import large_case
from tests.programs.support import SeriesCase
from tests.support import (
    FORMS,
    AttentionCase,
    StageCase,
    WindowCase,
    assert_within_twice_eagers_error,
    relative_error,
    stack,
    whole_attention_stage,
    whole_stage,
)

BFLOAT16 = torch.bfloat16
NATIVE = [name for name in extension.instruction_sets() if f"{name}_bf16" == extension.kernel_set("bfloat16")]
MODELS = {
    "ms-tcn": lambda: fastdil.MultiStageModel(4, 10, 64, 24, 13),
    "ms-tcn++": lambda: fastdil.MS_TCN2(11, 10, 3, 64, 24, 13),
    "asformer": lambda: asformer.MyTransformer(3, 10, 2, 2, 64, 24, 13, 0.3),
    "asrf": lambda: asrf.ActionSegmentRefinementFramework(24, 64, 13, 4, 10),
}


@pytest.fixture(autouse=True, params=[*NATIVE, extension.EMULATED_BFLOAT16], ids="cpu-{}".format)
def bfloat16_kernels(request):
    yield from run_on(Target("cpu", "cpu", request.param))


def autocast():
    return torch.autocast("cpu", BFLOAT16)


def assert_as_good_as_autocast(case, paths, path=None):
    with autocast():
        fused = case.fused("cpu")
        assert {"bfloat16", path or "bfloat16"} <= paths()
        eager = case.plain(dtype=torch.float32)
    assert_within_twice_eagers_error(fused, eager, case.plain())


@pytest.mark.parametrize("inputs", [5, 32, 33, 129, 301])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_a_product_rounds_both_operands_to_nearest_and_sums_in_float32(paths, inputs, layout):
    """With no update from its layer, a stage is its input projection."""
    spec = stack("residual", [1], project_in=True)
    case = StageCase.random(spec, 2, 77, 150, inputs, layout=layout)
    case.parameters[2:] = [torch.zeros_like(parameter) for parameter in case.parameters[2:]]
    with autocast():
        fused = case.fused("cpu")
    assert "bfloat16" in paths()
    rounded = replace(
        case.rounded_to(BFLOAT16), parameters=[case.parameters[0].bfloat16(), *case.parameters[1:]]
    )
    exact = rounded.plain()
    for name in ("x", "parameter 0"):
        assert relative_error(fused[name], exact[name]) < 1e-6
    assert (fused["features"] != exact["features"].bfloat16()).float().mean() < 1e-3


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "frames", "width", "padding", "options", "path"),
    [
        (1, 700, 64, None, {}, "f4_3"),
        (3, 211, 21, "lengths", {"kernel_size": 5, "softmax": True}, "in_place"),
        (2, 333, 17, "float mask", {"causal": True}, "f2_3"),
        (40, 7, 33, "lengths", {"replicate": True}, "direct"),
        (1, 401, 131, None, {}, "f4_3"),
        (1, 45, 259, None, {}, "wide"),
        (2, 9, 75, "bool mask", {}, "by_channels"),
    ],
)
def test_each_way_of_computing_a_stage(threads, paths, form, batch, frames, width, padding, options, path):
    threads(3)
    spec = whole_stage(form, [1, 150, 75, 2, 8, 8], return_features=True, **options)
    case = StageCase.steady(spec, batch, frames, width, 70, 19, padding)
    assert_as_good_as_autocast(case, paths, None if options.get("softmax") else path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kernel_size", [3, 5])
def test_a_lone_layer(paths, form, kernel_size):
    spec = stack(form, [2] if form == "residual" else [4, 1], kernel_size=kernel_size)
    assert_as_good_as_autocast(StageCase.random(spec, 1, 2000, 64), paths, "f4_3")


@pytest.mark.parametrize("form", WINDOW_FORMS)
@pytest.mark.parametrize("decoder", [False, True])
def test_attention_stages(threads, paths, form, decoder):
    threads(3)
    spec = whole_attention_stage(form, [1, 4, 32, 128], 19, 33)
    assert_as_good_as_autocast(
        AttentionCase.steady(spec, 2, 401, 48, padding="lengths", decoder=decoder), paths
    )


@pytest.mark.parametrize("form", WINDOW_FORMS)
@pytest.mark.parametrize("size", [3, 64])
def test_attention_alone(paths, form, size):
    case = WindowCase.random(Window(size, form), 2, 301, 19, 33, "lengths")
    fused = case.fused("cpu", BFLOAT16)
    assert "bfloat16" in paths()
    assert_within_twice_eagers_error(fused, case.plain(dtype=BFLOAT16), case.plain())


def results_of(model, x, labels):
    model.zero_grad()
    output = model(x)
    logits, *boundaries = output if isinstance(output, tuple) else [output]
    loss = fastdil.SegmentationLoss()(logits, labels) + sum(one.sigmoid().mean() for one in boundaries)
    loss.backward()
    grads = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return {"logits": logits, "gradients": torch.cat(grads)}


def assert_model_is_as_good_as_autocast(model, x, labels, paths):
    with autocast():
        fused = results_of(model.eval(), x, labels)
    assert "bfloat16" in paths()
    with fastdil.use_backend("reference"):
        with autocast():
            eager = results_of(model, x, labels)
        exact = results_of(copy.deepcopy(model).double(), x.double(), labels)
    assert_within_twice_eagers_error(fused, eager, exact)


@pytest.mark.parametrize("name", MODELS)
def test_a_fresh_model(paths, name):
    labels = torch.randint(13, (1, 10)).repeat_interleave(60, 1)
    assert_model_is_as_good_as_autocast(MODELS[name](), torch.randn(1, 24, 600), labels, paths)


@pytest.mark.parametrize(
    ("name", "file"), [("ms-tcn++", "mstcn2"), ("asformer", "asformer"), ("asrf", "asrf")]
)
def test_a_trained_model_on_real_data(shared, paths, name, file):
    weights = torch.load(shared / f"golden/{file}_hapt.model")
    model = MODELS[name]()
    model.load_state_dict(weights)
    video = min((shared / "data/hapt/features").iterdir())
    names = (shared / "data/hapt/mapping.txt").read_text().split()[1::2]
    labels = [
        names.index(one) for one in (shared / f"data/hapt/groundTruth/{video.stem}.txt").read_text().split()
    ]
    x = torch.from_numpy(np.load(video))[None].float()
    assert_model_is_as_good_as_autocast(model, x, torch.tensor([labels]), paths)


@pytest.mark.parametrize(
    ("widths", "taps"), [([700, 33, 33], [3, 3]), ([3, 25, 17], [1, 5]), ([64, 64, 64], [3, 7])]
)
def test_a_series(paths, widths, taps):
    spec = [SeriesConv(2, activation="gelu"), SeriesConv(3, "causal", residual=2, shortcut=True)]
    case = SeriesCase.random(spec, widths, taps, 3, 151, ragged=True)
    exact = case.plain()
    with autocast():
        assert_within_twice_eagers_error(case.fused(), case.plain(torch.float32), exact)
    assert "bfloat16" in paths()


def test_swapped_and_bfloat16_models_multiply_in_it_and_no_others(paths):
    model, x = plain.MS_TCN2(3, 2, 1, 16, 6, 5), torch.randn(1, 6, 99)
    fastdil.swap(model)
    with autocast():
        model(x)
    assert "bfloat16" in paths()
    model(x), model.half()(x.half())
    assert "bfloat16" not in paths()
    model.bfloat16()(x.bfloat16())
    assert "bfloat16" in paths()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("masked", [False, True])
def test_a_frozen_model_keeps_its_weights_for_each_precision(paths, name, masked):
    model, x = MODELS[name]().eval(), torch.randn(1, 24, 300)
    mask = (torch.arange(300) < 280).float()[None] if masked else None
    frozen = fastdil.freeze(model)

    def logits(call):
        output = call(x, mask)
        return output[0] if isinstance(output, tuple) else output

    before = logits(frozen)
    with autocast(), torch.no_grad():
        logits(frozen), paths()
        actual = logits(frozen)
        assert paths() & {"kept", "bfloat16", "folded"} == {"kept", "bfloat16"}
        expected = logits(model)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, before) < 2 * relative_error(expected, before)
    assert torch.equal(logits(frozen), before)


@pytest.mark.parametrize("value", [-1e9, 300, math.inf, math.nan])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("frames", "width", "kernel_size"), [(600, 20, 3), (600, 16, 5), (70, 200, 3)])
def test_one_extreme_input_reaches_its_own_frames(form, value, frames, width, kernel_size):
    case = large_case(whole_stage(form, [1, 2], kernel_size=kernel_size), 1, frames, width)
    spoilt = replace(case, x=case.x.index_fill(2, torch.tensor(frames // 2 + 1), value * 8))
    usual, exact = (one.plain("cpu", wanted=lambda name: False)["logits"] for one in (case, spoilt))
    with autocast():
        fused = spoilt.fused("cpu", wanted=lambda name: False)["logits"]
    reached = (exact != usual).any(1)[0]
    assert 0 < reached.sum() < frames / 2
    assert (fused - usual)[..., ~reached].abs().max() < 2**-7 * usual.abs().max()
    assert not (fused.double() - usual).abs().amax(1)[0, frames // 2 + 1] < 1


@pytest.mark.parametrize("value", [1e9, math.nan])
@pytest.mark.parametrize("form", FORMS)
def test_one_extreme_gradient_reaches_its_own_frames(form, value):
    case = large_case(stack(form, [1, 2]), 1, 600, 16)
    x, incoming = case.x.requires_grad_(), torch.randn(1, 16, 600)
    with autocast():
        features = functional.stage(x, case.spec, case.parameters).features
    usual, spoilt = (
        torch.autograd.grad(features, x, gradient, retain_graph=True)[0]
        for gradient in (incoming, incoming.index_fill(2, torch.tensor(301), value))
    )
    beyond = (torch.arange(600) - 301).abs() > 3
    assert (spoilt - usual)[..., beyond].abs().max() < 1e-2
    assert not spoilt[..., 301].abs().max() < 1e6


@pytest.mark.parametrize("form", FORMS)
def test_a_later_frame_changes_no_bit_of_a_causal_model(form):
    case = large_case(whole_stage(form, [1, 2, 16, 4], causal=True), 1, 500, 24)
    changed = replace(case, x=case.x.index_fill(2, torch.arange(251, 500), math.nan))
    with autocast():
        before, after = (one.fused("cpu", wanted=lambda name: False)["logits"] for one in (case, changed))
    assert torch.equal(before[..., :251], after[..., :251])
    assert after[..., 251:].isnan().all()


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_a_nan_stays_in_the_windows_that_hold_it(name):
    case = WindowCase.random(Window(4, "official"), 1, 100, 8, 8)
    case.inputs[name][0, 3, 41] = math.nan
    frames = torch.stack([result.isnan().any(1)[0] for result in case.fused("cpu", BFLOAT16).values()]).any(0)
    assert frames.any()
    assert ((frames.nonzero() - 41).abs() <= 8).all()
