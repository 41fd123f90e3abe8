"""Decides the precision of a call's products and results, as torch would for the same layers."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdil import torch_private
from fastdil.spec import AnyStage, StageOutputs

_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def _allows_tf32(operation: str) -> bool:
    if operation not in ("conv", "matmul"):
        raise AttributeError(operation)
    # Without cuDNN, torch's convolutions are matrix products and follow their setting.
    operation = operation if torch_private.is_cudnn_enabled() else "matmul"
    return torch_private.float32_precision("cuda", operation) == "tf32"


# torch.compile checks a module's attributes on every call, so it compiles again when a setting changes.
_tf32: Any = ModuleType("tf32")
_tf32.__getattr__ = _allows_tf32


def has_tf32(x: Tensor) -> bool:
    return x.is_cuda


def of_products(x: Tensor, autocast: torch.dtype | None, operation: str = "conv") -> str:
    """The `precision` of a call on `x`, which plain PyTorch would run as a `"conv"` or a `"matmul"`."""
    return _NAMES.get(autocast or x.dtype) or (
        "tf32" if has_tf32(x) and getattr(_tf32, operation) else "float32"
    )


def of_outputs(stage: AnyStage, x: Tensor, autocast: torch.dtype | None) -> torch.dtype:
    """Under autocast the residual stream keeps the input's precision, unless the input is projected."""
    if autocast is None:
        return x.dtype
    return autocast if stage.project_in else torch.promote_types(x.dtype, autocast)


def promoted(outputs: StageOutputs, autocast: torch.dtype | None, mask: Tensor | None) -> StageOutputs:
    """In the dtypes of plain PyTorch under autocast, where a float32 mask promotes what it multiplies."""
    if autocast is None:
        return outputs
    least = autocast if mask is None else torch.promote_types(autocast, mask.dtype)
    logits, features = outputs
    return StageOutputs(
        None if logits is None else logits.to(least),
        None if features is None else features.to(torch.promote_types(features.dtype, least)),
    )
