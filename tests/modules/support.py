"""A small model, as fastdil's own or as a swapped one, and a batch for it."""

import torch

import fastdil
from bench import plain

KINDS = ["own", "swapped"]


def build(kind):
    torch.manual_seed(0)
    model = (fastdil if kind == "own" else plain).MS_TCN2(2, 2, 1, 16, 6, 5).eval()
    if kind == "swapped":
        assert fastdil.swap(model).fused_layers == 4
    return model


def batch(frames=33):
    generator = torch.Generator().manual_seed(frames)
    return torch.randn(4, 6, frames, generator=generator), torch.randint(5, (4, frames), generator=generator)


def gradients(model, x, labels):
    with fastdil.use_backend("cpu"):
        fastdil.SegmentationLoss()(model(x), labels).backward()
    return {index: parameter.grad for index, parameter in enumerate(model.parameters())}
