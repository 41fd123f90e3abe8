"""Runs a recognised stack on the kernels, if the tensors of this call are what a stack takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil import functional
from fastdil.spec import Stage


class Habits(NamedTuple):
    """Where the way a stack was written shows in more than its values."""

    in_place: bool  # its sums or products keep their first operand's dtype
    pads_a_copy: bool  # backward does not need its input, so the caller may overwrite that
    keeps_layout: bool  # its output has the strides of its input
    lacks_bias: bool


def run_stack(
    fields: tuple[Any, ...],
    rates: Sequence[float],
    x: Any,
    parameters: list[Any],
    mask: Any,
    habits: Habits,
    fallback: Callable[..., Any],
    operands: tuple[Any, ...],
) -> Any:
    """`fields` are those of a `Stage`, but for the dropout `rates`. `mask` is any factor, or None."""
    if not isinstance(x, Tensor) or x.dim() != 3 or x.is_meta:
        return fallback(*operands)
    autocast = torch.is_autocast_enabled(x.device.type)
    if (autocast and habits.in_place) or not (mask is None or _is_frame_mask(mask, x, autocast)):
        return fallback(*operands)

    spec = Stage(fields[0], fields[1], rates, *fields[3:])
    if habits.lacks_bias:
        parameters = [
            parameters[place - 1].new_zeros(parameters[place - 1].shape[0]) if tensor is None else tensor
            for place, tensor in enumerate(parameters)
        ]
    kept = x.clone() if habits.pads_a_copy and torch.is_grad_enabled() else x
    frames = mask if mask is None or mask.is_floating_point() else mask.float()
    try:
        logits, features = functional.stage(kept, spec, parameters, frames)
    except (TypeError, ValueError):  # shapes or dtypes that only the code as written can serve or explain
        return fallback(*operands)

    out: Any = features if logits is None else logits
    if autocast and mask is not None:
        out = out.to(torch.promote_types(out.dtype, mask.dtype))
    if habits.keeps_layout and not x.is_contiguous():
        out = torch.empty_like(x, dtype=out.dtype).copy_(out)
    return out


def _is_frame_mask(mask: Any, x: Tensor, autocast: bool) -> bool:
    """Whether the factor is one constant for each frame, and leaves the product's dtype to the kernels."""
    return (
        isinstance(mask, Tensor)
        and mask.shape == (x.shape[0], 1, x.shape[2])
        and not mask.requires_grad
        and (
            torch.promote_types(mask.dtype, x.dtype) == x.dtype or (autocast and mask.dtype == torch.float32)
        )
    )
