"""The kernels' gradients under what PyTorch lets a user do to the backward pass."""

import pytest
import torch

import fastdil
from fastdil import functional
from fastdil.spec import Window
from tests.support import (
    FORMS,
    AttentionCase,
    StageCase,
    WindowCase,
    assert_identical,
    whole_attention_stage,
    whole_stage,
)


def transposing(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor.repeat_interleave(2)[::2]


def assert_unmoved_by_other_strides(results):
    expected = results()
    with torch.autograd.graph.saved_tensors_hooks(transposing, lambda tensor: tensor):
        actual = results()
    assert actual.keys() == expected.keys()
    for name in expected:
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("padding", ["float mask", "lengths"])
@pytest.mark.parametrize("form", [*FORMS, "attention", "window"])
def test_saved_tensor_hooks_may_change_strides(target, form, padding):
    if form == "window":
        case = WindowCase.random(Window(4, "official"), 2, 20, 8, 8, padding)
    elif form == "attention":
        case = AttentionCase.steady(
            whole_attention_stage("paper", [2]), 2, 20, 16, padding=padding, decoder=True
        )
    else:
        case = StageCase.steady(whole_stage(form, [1, 2]), 2, 20, 16, padding=padding)
    assert_unmoved_by_other_strides(lambda: case.fused(target.device))


def test_saved_tensor_hooks_may_change_the_strides_of_the_loss(target):
    logits = torch.randn(2, 3, 5, 20, device=target.device, requires_grad=True)
    labels, mask = torch.randint(5, (3, 20)).to(target.device), torch.rand(3, 20).to(target.device)
    weight = torch.rand(5).to(target.device)

    def results():
        return {
            "grad": torch.autograd.grad(
                functional.segmentation_loss(logits, labels, mask, weight=weight), logits
            )[0]
        }

    assert_unmoved_by_other_strides(results)


@pytest.mark.parametrize("kind", ["layer", "window", "loss"])
def test_a_compiled_gradient_penalty_raises(native, kind):
    torch.compiler.reset()
    function = {
        "layer": fastdil.DilatedResidualLayer(2, 8, 8).to(native.device).eval(),
        "window": lambda x: functional.window_attention(x, x * 2, x * 3, 4),
        "loss": lambda x: functional.truncated_mse_loss(x),
    }[kind]
    x = torch.randn(1, 8, 20, device=native.device, requires_grad=True)
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert_identical(*({"x": torch.autograd.grad(f(x).square().sum(), x)[0]} for f in (compiled, function)))
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(compiled(x).square().sum(), x, create_graph=True)
