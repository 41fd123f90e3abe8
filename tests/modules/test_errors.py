"""Bad input raises an error that names the argument and what was expected."""

import subprocess
import sys

import pytest
import torch

import fastdil
from fastdil import functional

X, LOGITS, LABELS = torch.zeros(2, 6, 9), torch.zeros(2, 5, 9), torch.zeros(2, 9, dtype=torch.int64)
MODEL, LOSS = fastdil.MS_TCN2(2, 2, 1, 8, 6, 5), fastdil.SegmentationLoss()
LAYER = [torch.zeros(6, 6, 3), torch.zeros(6), torch.zeros(6, 6, 1), torch.zeros(6)]


class Tagged(torch.Tensor):
    pass


MISTAKES = {
    r"x must be a tensor, got ndarray": lambda: MODEL(X.numpy()),
    r"x must have shape \(B,D,T\).*got \(6, 9\)": lambda: MODEL(X[0]),
    r"x must have shape \(B,D,T\).*got \(2, 6, 0\)": lambda: MODEL(X[..., :0]),
    r"x must have shape \(B,6,T\), got \(2, 9, 6\)": lambda: MODEL(X.mT),
    r"x must have a floating-point dtype, got torch.int64": lambda: MODEL(X.long()),
    r"x must have the parameters' dtype torch.float32, got torch.float64": lambda: MODEL(X.double()),
    r"x must be on the parameters' device cpu, got meta": lambda: MODEL(X.to("meta")),
    r"mask must have shape \(2,any,9\) or \(2,9\), got \(2, 8\)": lambda: MODEL(X, torch.ones(2, 8)),
    r"mask must hold real numbers": lambda: MODEL(X, LABELS * 1j),
    r"mask must be on the input's device cpu": lambda: MODEL(X, X.to("meta")),
    r"either mask or lengths": lambda: MODEL(X, X, lengths=[9, 9]),
    r"lengths must be between 1 and T=9, got 10": lambda: MODEL(X, lengths=[9, 10]),
    r"lengths must be between 1 and T=9, got 0": lambda: LOSS(LOGITS, LABELS, lengths=torch.tensor([0, 9])),
    r"lengths must be between 1 and T=9, got 99": lambda: MODEL(
        X, lengths=torch.tensor([9, 99]).as_subclass(Tagged)
    ),
    r"target must hold classes .* got 7": lambda: LOSS(LOGITS, (LABELS + 7).as_subclass(Tagged)),
    r"lengths must have shape \(2,\)": lambda: MODEL(X, lengths=[9]),
    r"lengths must hold integers": lambda: MODEL(X, lengths=[9.0, 1.5]),
    r"lengths must be a tensor or a sequence of integers": lambda: MODEL(X, lengths="ab"),
    r"target must hold classes from 0 to 4 or ignore_index=-100, got 5": lambda: LOSS(LOGITS, LABELS + 5),
    r"target must hold classes .* got -1": lambda: LOSS(LOGITS, LABELS - 1),
    r"target must have shape \(2,9\)": lambda: LOSS(LOGITS, LABELS.flatten()),
    r"target must hold integer class indices": lambda: LOSS(LOGITS, LABELS.float()),
    r"target must be a tensor": lambda: LOSS(LOGITS, None),
    r"weight must have shape \(5,\)": lambda: fastdil.SegmentationLoss(weight=torch.ones(4))(LOGITS, LABELS),
    r"logits must have shape \(B,K,T\) or \(S,B,K,T\)": lambda: LOSS(LOGITS[0], LABELS),
    r"logits must list one or more stages of the same shape": lambda: LOSS([LOGITS, X], LABELS),
    r"tau must be at least 0": lambda: fastdil.TruncatedMSELoss(-1)(LOGITS),
    r"smoothing_term must be one of": lambda: fastdil.SegmentationLoss(smoothing_term="l2"),
    r"kernel_size must be odd unless causal": lambda: fastdil.DilatedResidualLayer(1, 4, 4, kernel_size=2),
    r"dual_form must be one of": lambda: fastdil.DualDilatedLayer(1, 2, 4, dual_form="code"),
    r"dilation must be an integer of at least 1, got 0": lambda: functional.dilated_residual_layer(
        X, LAYER, 0
    ),
    r"dropout must be between 0 and 1": lambda: functional.dilated_residual_layer(X, LAYER, 1, dropout=2),
    r"parameters must hold 4 tensors, got 3": lambda: functional.dilated_residual_layer(X, LAYER[:3], 1),
    r"parameters\[2\] must have .* \(6, 6, 1\)": lambda: functional.dilated_residual_layer(
        X, LAYER[:2] * 2, 1
    ),
    r"name must be one of 'auto'": lambda: fastdil.use_backend("cuda").__enter__(),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(backend, message):
    with fastdil.use_backend(backend), pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_compiled_call_checks_values_too(backend):
    torch.compiler.reset()
    with (
        fastdil.use_backend(backend),
        pytest.raises((ValueError, RuntimeError), match="lengths must be between"),
    ):
        torch.compile(MODEL, backend="aot_eager", fullgraph=True)(X, lengths=torch.tensor([9, 99]))


@pytest.mark.parametrize(
    ("reason", "tensors"),
    [
        ("not torch.float64", lambda: (X.double(), [p.double() for p in LAYER], 1)),
        ("no gradient for a mask", lambda: (X, LAYER, 1, torch.ones(2, 9, requires_grad=True))),
        ("the batch is empty", lambda: (X[:0], LAYER, 1)),
        ("meta", lambda: (X.to("meta"), [p.to("meta") for p in LAYER], 1)),
    ],
)
def test_a_named_back_end_refuses_what_auto_gives_to_the_reference(reason, tensors):
    assert functional.dilated_residual_layer(*tensors()).shape == tensors()[0].shape
    with (
        fastdil.use_backend("cpu"),
        pytest.raises(RuntimeError, match=f"'cpu' back end cannot serve.*{reason}"),
    ):
        functional.dilated_residual_layer(*tensors())


def test_auto_runs_the_kernels_and_loads_nothing_it_does_not_need():
    script = """
import sys, fastdil
assert "torch" not in sys.modules
import torch
assert "Fused" in fastdil.DilatedResidualLayer(1, 4, 4)(torch.ones(1, 4, 3)).grad_fn.name()
assert not {"triton", "torch._dynamo", "typer", "rich", "matplotlib", "scipy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("edit", [lambda w: w[:4], torch.Tensor.half, lambda w: w.flatten(1)])
def test_a_weight_that_is_spoilt_after_a_good_call_is_still_refused(edit):
    layer = fastdil.DilatedResidualLayer(1, 6, 6)
    layer(X), layer(X)
    layer.conv_1x1.weight.data = edit(layer.conv_1x1.weight.data)
    with pytest.raises((TypeError, ValueError), match="parameters"):
        layer(X)
