"""The Triton back end, as `fastdil.backends.Backend`. Triton is imported when a kernel first runs."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.host import shapes
from fastdil.spec import Kept, LossCall, StageCall, StageGradients, StageOutputs


@cache
def _module(name: str) -> Any:
    return import_module(f"fastdil.kernels.host.{name}")


@cache
def refusal(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return 'Triton is not installed: pip install "fastdil[triton]"'
    if device.type == "cpu":
        return None if _module("launch").INTERPRETED else "it takes CPU tensors only with TRITON_INTERPRET=1"
    if device.type != "cuda" or torch.version.hip is not None:
        return f"it needs tensors on an NVIDIA GPU, not on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 (Ampere) or later"
    return _module("launch").missing_tool()


def allocate_saved(call: StageCall) -> list[Tensor]:
    return list(shapes.allocate(shapes.shape_of(call), call.x, save=True))


def stage_forward(
    call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None = None
) -> None:
    _module("stage").forward(call, outputs, saved, kept)


def stage_backward(
    call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients
) -> None:
    _module("stage").backward(call, saved, incoming, grads)


def loss_forward(call: LossCall, loss: Tensor, scales: Tensor) -> None:
    _module("loss").forward(call, loss, scales)


def loss_backward(call: LossCall, scales: Tensor, incoming: Tensor, grad: Tensor) -> None:
    _module("loss").backward(call, scales, incoming, grad)
