"""Runs a recognised stack on the kernels, if the tensors of this call are what a stack takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdil import backends, checks, functional
from fastdil.spec import KERNEL_DTYPES, Stage


class Habits(NamedTuple):
    """How the written code behaves apart from its values. The fused call must behave alike."""

    in_place: bool  # its sums or products keep their first operand's dtype
    pads_a_copy: bool  # backward does not need its input, so the caller may overwrite that
    keeps_layout: bool  # its output has the strides of its input
    mask_first: bool  # the mask's strides decide whether batch or time is its output's outer axis
    missing_biases: tuple[tuple[int, int], ...]  # the places of a weight and of the bias that it lacks


def run_stack(
    fields: tuple[Any, ...],
    rates: Sequence[float],
    x: Any,
    parameters: list[Any],
    mask: Any,
    lengths: Sequence[int],
    habits: Habits,
    fallback: Callable[..., Any],
    operands: tuple[Any, ...],
) -> Any:
    """`fields` are those of a `Stage`, but for the dropout `rates`. `mask` is any factor, or None.

    `lengths` are the sizes that the layers crop their convolutions to.
    """
    if not isinstance(x, Tensor) or x.dim() != 3 or x.is_meta or any(size != x.shape[2] for size in lengths):
        return fallback(*operands)
    device = backends.device_type(x)
    autocast = torch.is_autocast_enabled(device)
    if (autocast and habits.in_place) or not (mask is None or _is_frame_mask(mask, x, autocast)):
        return fallback(*operands)
    if habits.mask_first and (_is_time_major(mask) or _is_time_major(x)):
        return fallback(*operands)

    spec = Stage(fields[0], fields[1], rates, *fields[3:])
    for weight, bias in habits.missing_biases:
        parameters[bias] = parameters[weight].new_zeros(parameters[weight].shape[0])
    conv_dtype = torch.get_autocast_dtype(device) if autocast and x.dtype in KERNEL_DTYPES else x.dtype
    if mask is not None and not mask.is_floating_point() and mask.dtype != torch.bool:
        mask = mask.to(conv_dtype)  # as written, it promotes nothing
    kept = _input_for_backward(x, spec, habits, conv_dtype) if torch.is_grad_enabled() else x
    try:
        logits, features = functional.stage(kept, spec, parameters, mask)
    except (TypeError, ValueError):
        if _is_accepted(kept, spec, parameters, mask, autocast):
            raise
        return fallback(*operands)  # shapes or dtypes that only the code as written can serve or explain

    out: Any = features if logits is None else logits
    return functional.in_layout_of(x, out) if habits.keeps_layout else out


def _input_for_backward(x: Tensor, spec: Stage, habits: Habits, conv_dtype: torch.dtype) -> Tensor:
    """Where the written convolutions keep a padded or cast copy of `x`, the caller may overwrite `x`."""
    if spec.project_in:
        return x if spec.softmax else x.to(conv_dtype)
    return x.clone() if habits.pads_a_copy or x.dtype != conv_dtype else x


def _is_accepted(
    x: Tensor, spec: Stage, parameters: list[Tensor], mask: Tensor | None, autocast: bool
) -> bool:
    """Tells an error in a back end from a refusal of the arguments."""
    try:
        checks.check_sequences("x", x, "B,D,T")
        checks.check_stage(spec)
        checks.check_parameters(spec, x, parameters, autocast)
        checks.checked_padding(x, mask, None)
    except (TypeError, ValueError):
        return False
    return True


def _is_time_major(tensor: Tensor) -> bool:
    return tensor.shape[0] > 1 and tensor.stride(0) < tensor.stride(2)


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
