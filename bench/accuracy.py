"""Errors against float64, and the bounds that a contestant must keep to be timed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Values(NamedTuple):
    """What one step computed, with dropout off."""

    outputs: Sequence[Tensor]
    gradients: Sequence[Tensor] = ()  # of each input that has one, then of all parameters end to end


class Errors(NamedTuple):
    """Relative errors in norm, each of the worst tensor."""

    outputs: float
    gradients: float | None


FLOAT32_BOUNDS = Errors(1e-5, 2e-3)


def peer_bounds(own: Errors) -> Errors:
    """A peer need only compute the same function. Compilers and runtimes round more in long sums."""
    return Errors(max(1e-3, 10 * own.outputs), 10 * (own.gradients or 0))


def errors(values: Values, truth: Values) -> Errors:
    gradients = _worst(values.gradients, truth.gradients) if truth.gradients else None
    return Errors(_worst(values.outputs, truth.outputs), gradients)


def _worst(tensors: Sequence[Tensor], truths: Sequence[Tensor]) -> float:
    found, expected = ([tuple(x.shape) for x in side] for side in (tensors, truths))
    if found != expected:
        raise ValueError(f"computed tensors of shapes {found}, expected {expected}")
    each = [
        (x.double() - truth).norm() / truth.double().norm().clamp(min=1e-300)
        for x, truth in zip(tensors, truths, strict=True)
    ]
    return torch.stack(each).max().item()  # unlike Python's max, this keeps a NaN


_FACTORS = {torch.conv1d: 2, torch.conv2d: 2, F.linear: 2, F.scaled_dot_product_attention: 3}


class ProductsInTF32(TorchFunctionMode):
    """Rounds the factors of each product to TF32, whichever algorithm then multiplies them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count = _FACTORS.get(function, 0)
        return function(*map(_rounded_to_tf32, args[:count]), *args[count:], **(kwargs or {}))


def _rounded_to_tf32(x: Tensor) -> Tensor:
    rounded = ((x.detach().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return x + (rounded - x.detach())  # the gradient passes straight through


def low_precision_bounds(eager: Errors) -> Errors:
    """Twice eager's own error in TF32, bfloat16 or float16, but never below the float32 bounds."""
    outputs, gradients = (
        max(2 * (own or 0), floor or 0) for own, floor in zip(eager, FLOAT32_BOUNDS, strict=True)
    )
    return Errors(outputs, gradients)


def disagreement(found: Errors, bounds: Errors) -> str | None:
    for kind, error, bound in zip(Errors._fields, found, bounds, strict=True):
        if error is not None and bound is not None and not error <= bound:
            return f"{kind} are off by {error:.1e}, past the bound of {bound:.1e}"
    return None
