"""Attention among segments, as it trains on a GPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fastdil.refiner import attention


@pytest.mark.parametrize("block", [4, 512])
@pytest.mark.parametrize("masked", [False, True])
def test_training_on_a_gpu_avoids_the_fused_backward_pass(monkeypatch, block, masked):
    inputs = [torch.randn(2, 3, 11, 5, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    mask = (torch.arange(11) < torch.tensor([[11], [6]]))[:, None, None] if masked else None
    expected, saved = F.scaled_dot_product_attention(*inputs, mask), []

    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *_: pytest.fail("the fused kernel ran"))
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x)
    with mock.patch.object(torch.Tensor, "is_cpu", False, create=True), hooks:
        found = attention.attend_to_all(*inputs, mask)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)))
    assert any(shape[-2:] == (min(block, 11), 11) for shape in saved) == (block > 11)
