"""The Triton back end, as `fastdil.backends.Backend`. Triton is imported when a kernel first runs."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fastdil.kernels.host import attention_shapes, shapes
from fastdil.spec import AttentionStage, Kept, LossCall, StageCall, StageGradients, StageOutputs, WindowCall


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
    layout: Any = attention_shapes if isinstance(call.stage, AttentionStage) else shapes
    return list(layout.allocate(layout.shape_of(call), call.x, save=True))


def stage_forward(
    call: StageCall, outputs: StageOutputs, saved: Sequence[Tensor], kept: Kept | None = None
) -> None:
    _module("stage").forward(call, outputs, saved, kept)


def stage_backward(
    call: StageCall, saved: Sequence[Tensor], incoming: StageOutputs, grads: StageGradients
) -> None:
    logits = _as_tried(incoming.logits, call, call.parameters[-1].numel()) if call.stage.project_out else None
    has_features = call.stage.return_features or not call.stage.project_out
    features = _as_tried(incoming.features, call, call.width) if has_features else None
    _module("stage").backward(call, saved, StageOutputs(logits, features), grads)


def _as_tried(grad: Tensor | None, call: StageCall, channels: int) -> Tensor:
    """The trial ran the kernels that take a gradient for every output, with its frames side by side."""
    if grad is None:
        return call.x.new_zeros(call.x.shape[2], dtype=call.dtype).expand(len(call.x), channels, -1)
    return _side_by_side(grad)


def _side_by_side(grad: Tensor) -> Tensor:
    return grad if grad.stride(2) == 1 else grad.contiguous()


def window_forward(call: WindowCall, result: Tensor, normalisers: Tensor) -> None:
    _module("windows").run(call, result, normalisers)


def window_backward(
    call: WindowCall, result: Tensor, normalisers: Tensor, incoming: Tensor, grads: Sequence[Tensor]
) -> None:
    _module("windows").run(call, result, normalisers, _side_by_side(incoming), grads)


def loss_forward(call: LossCall, loss: Tensor, scales: Tensor) -> None:
    _module("loss").forward(call, loss, scales)


def loss_backward(call: LossCall, scales: Tensor, incoming: Tensor, grad: Tensor) -> None:
    _module("loss").backward(call, scales, incoming, grad)
