"""The loss op against the float64 reference."""

import math
import random

import pytest
import torch

from fastdil import functional, reference
from fastdil.spec import Loss
from tests.support import assert_agree, draw_padding, fill_padding, relative_error, to, with_layout


def fused_loss(spec, logits, labels, weight, mask, lengths):
    if labels is None:
        return functional.truncated_mse_loss(
            logits, mask, lengths=lengths, tau=spec.tau, detach_previous=spec.detach_previous
        )
    options = {"smoothing": spec.smoothing, "tau": spec.tau, "ignore_index": spec.ignore_index}
    term = "kl" if spec.kl else "truncated_mse"
    return functional.segmentation_loss(
        logits, labels, mask, lengths=lengths, weight=weight, smoothing_term=term, **options
    )


def results(function, spec, logits, *tensors):
    before = logits.clone()
    loss = function(spec, logits.requires_grad_(), *to(logits.device, *tensors))
    (grad,) = torch.autograd.grad(loss * 1.5, logits)
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    return {"loss": loss, "grad": grad}


def check(device, spec, logits, labels=None, weight=None, mask=None, lengths=None, layout="contiguous"):
    constants = (labels, weight, mask, lengths)
    fused = results(fused_loss, spec, with_layout(logits.to(device), layout), *constants)
    assert_agree(fused, results(reference.loss, spec, logits.double(), *constants))
    return fused


@pytest.mark.parametrize("seed", range(30))
def test_random_losses_match_the_reference(target, seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    stages, classes = pick([1, 2, 4]), pick([2, 3, 11, 19, 48, 202, 600])
    batch, frames = pick([(1, 2), (3, 7), (1, 64), (2, 75), (1, 151)])
    mask, lengths = draw_padding(pick([None, "lengths", "bool mask", "float mask"]), batch, frames)
    logits = fill_padding(torch.randn(stages, batch, classes, frames) * pick([1, 5]), lengths)
    labels, weight, tau = None, None, pick([1.0, 4.0])
    spec = Loss(1.0, tau, detach_previous=seed % 2 == 0)
    if seed % 3:
        spec = Loss(pick([0.0, 0.15, 2.0]), tau, kl=pick([False, True]), ignore_index=pick([-100, 1]))
        labels = torch.randint(classes, (batch, frames))
        labels[torch.rand(batch, frames) < 0.2] = spec.ignore_index
        labels = fill_padding(labels[:, None], lengths, 10**12)[:, 0]
        weight = pick([None, torch.rand(classes)])
    layout = pick(["contiguous", "transposed", "sliced", "strided"])
    check(target.device, spec, logits, labels, weight, mask, lengths, layout)


def test_a_long_sequence_sums_accurately(native):
    check(native.device, Loss(0.15, 4.0), torch.randn(4, 1, 19, 54000), torch.randint(19, (1, 54000)))


@pytest.mark.parametrize("kl", [False, True])
def test_logits_far_from_zero_lose_no_accuracy(target, kl):
    logits = torch.randn(2, 1, 11, 40) + 1000 * torch.randn(2, 1, 1, 40)
    check(target.device, Loss(0.15, 4.0, kl), logits, torch.randint(11, (1, 40)))


def test_a_class_ruled_out_by_minus_infinity_is_allowed(target):
    logits = torch.randn(1, 1, 70, 9)
    logits[:, :, :66] = -math.inf
    check(target.device, Loss(0.0, 4.0), logits, torch.full((1, 9), 67))


@pytest.mark.parametrize(
    ("shape", "label", "lengths"),
    [((2, 1, 5, 1), -100, None), ((2, 2, 5, 9), -100, torch.tensor([1, 1])), ((1, 2, 1, 9), 0, None)],
    ids=["one frame", "lengths of one", "one class"],
)
def test_with_nothing_to_average_the_loss_is_zero(target, shape, label, lengths):
    labels = torch.full((shape[1], shape[3]), label)
    fused = check(target.device, Loss(0.15, 4.0), torch.randn(shape), labels, lengths=lengths)
    assert fused["loss"] == 0
    assert not fused["grad"].any()


@pytest.mark.parametrize("labelled", [False, True])
def test_a_nan_is_never_hidden(target, labelled):
    logits = torch.randn(2, 1, 5, 40, device=target.device)
    logits[1, 0, 3, 17] = math.nan
    labels = torch.zeros(1, 40, dtype=torch.int64) if labelled else None
    fused = results(fused_loss, Loss(0.0 if labelled else 1.0, 4.0), logits, labels, None, None, None)
    assert fused["loss"].isnan()
    assert fused["grad"][1, 0, :, 17].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_logits_are_summed_in_float32(target, dtype):
    logits, spec = torch.randn(2, 2, 11, 30).to(dtype), Loss(0.15, 4.0)
    constants = (torch.randint(11, (2, 30)), None, None, None)
    fused = results(fused_loss, spec, logits.to(target.device, copy=True), *constants)
    exact = results(reference.loss, spec, logits.double(), *constants)
    assert (fused["loss"].dtype, fused["grad"].dtype) == (torch.float32, dtype)
    assert relative_error(fused["loss"], exact["loss"]) < 1e-5
    rounding = relative_error(exact["grad"].to(dtype), exact["grad"])
    assert relative_error(fused["grad"], exact["grad"]) < 2 * rounding
