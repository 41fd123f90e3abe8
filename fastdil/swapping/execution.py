"""Runs a recognised stack on the kernels, if the tensors of this call are what they take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil import backends, checks, functional
from fastdil.frozen_stages import FrozenStage
from fastdil.program import series_program, shapes_of
from fastdil.spec import KERNEL_DTYPES, SeriesConv, Stage
from fastdil.swapping import costs

_INPUT_RATE, _RATE = map(SeriesConv._fields.index, ("input_dropout", "dropout"))


class Habits(NamedTuple):
    """How the written code behaves apart from its values. The fused call must behave alike."""

    in_place: bool  # its sums or products keep their first operand's dtype
    pads_a_copy: bool  # backward does not need its input, so the caller may overwrite that
    keeps_layout: bool  # its output has the strides of its input
    mask_first: bool  # the mask's strides decide whether batch or time is its output's outer axis
    missing_biases: tuple[tuple[int, int], ...]  # the places of a weight and of the bias that it lacks


class SeriesHabits(NamedTuple):
    """As `Habits`. The first two fields say how the written code pads and crops."""

    kernel_sizes: list[tuple[int, ...]]  # those that its padding was counted for
    margins: tuple[int, int] | None  # its output is a view that leaves out these frames at each end
    in_place: bool
    keeps_layout: bool
    estimate: costs.Costs


def run_series(
    x: Any,
    parameters: list[Any],
    lengths: Sequence[int],
    fallback: Callable[..., Any],
    operands: tuple[Any, ...],
    fields: Sequence[tuple[Any, ...]],
    habits: SeriesHabits,
    packed: dict[str, Any] | None = None,
) -> Any:
    """As `run_stack`, with the `fields` of each `SeriesConv`. Torch keeps the shapes where it is faster."""
    drops = any(one[_RATE] or one[_INPUT_RATE] for one in fields)
    if not costs.beats_torch(habits.estimate, x, drops, packs=packed is None):
        return fallback(*operands)
    spec, growth = tuple(map(SeriesConv._make, fields)), habits.estimate.growth
    autocast = torch.is_autocast_enabled("cpu")
    if (
        not _is_batch(x, lengths)
        or (autocast and habits.in_place)
        or x.shape[2] + growth < 1
        or [w.is_contiguous() and w.shape[2:] for w in parameters[::2]] != habits.kernel_sizes
        or backends.select(x, owner=cast(Any, fallback)) != "cpu"  # a computed weight is new on each call
    ):
        return fallback(*operands)

    given = F.pad(x, (0, growth)) if growth > 0 else x
    try:
        out = functional.conv_series(given, spec, parameters, kept=packed)
    except (TypeError, ValueError):
        if _passes(_check_series, given, spec, parameters, autocast):
            raise
        return fallback(*operands)

    if growth < 0:
        return out[:, :, :growth].contiguous()
    if habits.margins and not spec[-1].dropout:
        return F.pad(out, habits.margins).narrow(2, habits.margins[0], out.shape[2])
    return functional.in_layout_of(x, out) if habits.keeps_layout else out


def run_stack(
    x: Any,
    parameters: list[Any],
    lengths: Sequence[int],
    fallback: Callable[..., Any],
    operands: tuple[Any, ...],
    fields: tuple[Any, ...],
    rates: Sequence[float],
    mask: Any,
    habits: Habits,
    packed: dict[str, Any] | None = None,
) -> Any:
    """`fields` are those of a `Stage`, but for the dropout `rates`. `mask` is any factor, or None.

    `lengths` are the sizes that the layers crop their convolutions to. `fallback(*operands)` is the written
    code. `packed` is given if the parameters never change, and keeps them from call to call.
    """
    if not _is_batch(x, lengths):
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
        if packed is None or any(rates):
            logits, features = functional.stage(kept, spec, parameters, mask)
        else:
            stage = packed.get("stage") or packed.setdefault("stage", FrozenStage(spec, parameters))
            logits, features = stage(kept, mask, None)
    except (TypeError, ValueError):
        if _passes(_check_stack, kept, spec, parameters, mask, autocast):
            raise
        return fallback(*operands)  # shapes or dtypes that only the code as written can serve or explain

    out: Any = features if logits is None else logits
    return functional.in_layout_of(x, out) if habits.keeps_layout else out


def _input_for_backward(x: Tensor, spec: Stage, habits: Habits, conv_dtype: torch.dtype) -> Tensor:
    """Where the written convolutions keep a padded or cast copy of `x`, the caller may overwrite `x`."""
    if spec.project_in:
        return x if spec.softmax else x.to(conv_dtype)
    return x.clone() if habits.pads_a_copy or x.dtype != conv_dtype else x


def _is_batch(x: Any, lengths: Sequence[int]) -> bool:
    return isinstance(x, Tensor) and x.dim() == 3 and not x.is_meta and all(n == x.shape[2] for n in lengths)


def _check_series(x: Tensor, spec: tuple[SeriesConv, ...], parameters: list[Any], autocast: bool) -> None:
    checks.check_sequences("x", x, "B,C,T")
    series_program(spec, x.shape[1], shapes_of(parameters))
    checks.check_placement(x, [tensor for tensor in parameters if tensor is not None], autocast)


def _check_stack(x: Tensor, spec: Stage, parameters: list[Tensor], mask: Any, autocast: bool) -> None:
    checks.check_sequences("x", x, "B,D,T")
    checks.check_stage(spec)
    checks.check_parameters(spec, x, parameters, autocast)
    checks.checked_padding(x, mask, None)


def _passes(check: Callable[..., Any], *args: Any) -> bool:
    """Tells an error in a back end from a refusal of the arguments."""
    try:
        check(*args)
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
