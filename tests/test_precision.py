"""A call's precision is decided once, and reaches the back end in both passes."""

from unittest import mock

import pytest
import torch

import fastdil
from fastdil import backends, functional, precision


@pytest.fixture
def seen(monkeypatch):
    """The precision of each call of the CPU back end, whose tensors here have TF32 as a GPU's do."""
    found, kernels = [], backends.load("cpu")
    monkeypatch.setattr(precision, "has_tf32", lambda x: True)
    for name in ("stage_forward", "stage_backward", "window_forward", "window_backward"):
        real = getattr(kernels, name)
        monkeypatch.setattr(
            kernels, name, lambda call, *args, real=real: (found.append(call.precision), real(call, *args))[1]
        )
    return found


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_keeps_the_forward_passs_setting(seen, compiled):
    layer = fastdil.DilatedResidualLayer(1, 8, 8)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    for allowed in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed), torch.autograd.graph.save_on_cpu():
            y = run(torch.randn(1, 8, 9))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=not allowed):
            y.sum().backward()
    assert seen == ["tf32", "tf32", "float32", "float32"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_or_else_the_dtype_decides(seen, dtype):
    layer, x = fastdil.DilatedResidualLayer(1, 8, 8), torch.randn(1, 8, 9, requires_grad=True)
    with torch.autocast("cpu", dtype):
        total = layer(x).sum() + functional.window_attention(x, x, x, 4).sum()
    total.backward()
    layer.to(dtype)(x.to(dtype))
    assert seen == [str(dtype).removeprefix("torch.")] * 5


def test_attention_alone_follows_the_setting_of_matrix_products(seen):
    x = torch.randn(1, 8, 9)
    functional.window_attention(x, x, x, 4)
    with mock.patch("fastdil.torch_private.float32_precision", lambda _, op: "tf32" * (op == "matmul")):
        functional.window_attention(x, x, x, 4)
    assert seen == ["float32", "tf32"]


def test_the_cpu_has_no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert precision.of_products(torch.empty(1), None) == "float32"
