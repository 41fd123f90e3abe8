"""Decides how a call's matrix products are computed, as torch would for the same layers."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fastdil import torch_private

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
