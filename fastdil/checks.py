"""Argument checks. The kernels trust what has passed them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral

import torch
from torch import Tensor

from fastdil import torch_private
from fastdil.choices import check_choice as check_choice
from fastdil.padding import valid_frames
from fastdil.spec import (
    DUAL_FORMS,
    KERNEL_DTYPES,
    WINDOW_FORMS,
    AnyStage,
    AttentionStage,
    convs_per_layer,
    table_of,
)

Lengths = Tensor | Sequence[int]

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, (int, Integral)) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def check_kernel_size(kernel_size: int, causal: bool) -> None:
    check_count("kernel_size", kernel_size)
    if kernel_size % 2 == 0 and not causal:
        raise ValueError(f"kernel_size must be odd unless causal=True, got {kernel_size}")


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on the input's device {device}, got {value.device}")


def is_traced(x: object) -> bool:
    """Under `torch.jit.trace` and torch.fx, sizes are nodes of a graph, which no check may branch on."""
    return isinstance(x, torch.fx.Proxy) or (torch.jit.is_tracing() and isinstance(x, Tensor))


def check_sequences(name: str, x: Tensor, *layouts: str) -> None:
    """`layouts` are the accepted ones, such as "B,D,T"."""
    if is_traced(x):
        return
    check_tensor(name, x)
    if not x.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    shape = x.shape
    for layout in layouts:
        if len(shape) == layout.count(",") + 1 and shape[-1] >= 1 and shape[-2] >= 1:
            return
    expected = " or ".join(f"({layout})" for layout in layouts)
    raise ValueError(
        f"{name} must have shape {expected} with at least one channel and frame, got {tuple(shape)}"
    )


def check_stage(stage: AnyStage) -> None:
    depth, convs = len(stage.dropout), 1
    if isinstance(stage, AttentionStage):
        check_choice("form", stage.form, WINDOW_FORMS)
        check_count("key_width", stage.key_width)
        check_count("value_width", stage.value_width)
    else:
        check_choice("form", stage.form, ("residual", *DUAL_FORMS))
        check_kernel_size(stage.kernel_size, stage.causal)
        convs = convs_per_layer(stage.form)
    if depth < 1 or len(stage.dilations) != depth * convs:
        raise ValueError(
            f"dilations must hold {convs} for each of at least one layer, "
            f"got {len(stage.dilations)} for {depth} layers"
        )
    for dilation in stage.dilations:
        check_count("dilation", dilation)
    for rate in stage.dropout:
        if not 0 <= rate <= 1:
            raise ValueError(f"dropout must be between 0 and 1, got {rate}")
    if stage.softmax and not stage.project_in:
        raise ValueError("softmax=True needs project_in=True")


def check_parameters(stage: AnyStage, x: Tensor, parameters: Sequence[Tensor], autocast: bool) -> None:
    """Reading each tensor's shape would add a tenth to a short call, so a repeated call is recognised."""
    if is_traced(x):
        return
    is_hashable = type(stage.dilations) is type(stage.dropout) is tuple
    if torch.compiler.is_compiling() or type(x) is not Tensor or not is_hashable:
        _check_each_parameter(stage, x, parameters, autocast)
        return
    passed = _last_passed(stage, len(parameters), x.shape[1], x.dtype, x.device, autocast)
    if not (passed and passed[0](*parameters)):
        _check_each_parameter(stage, x, parameters, autocast)
        if all(type(parameter) in (Tensor, torch.nn.Parameter) for parameter in parameters):
            passed[:] = [torch_private.likeness_check(parameters)]


@lru_cache(256)
def _last_passed(*kind_of_call: object) -> list[Callable[..., bool]]:
    """For each kind of call, a place for the `likeness_check` of the last parameters that passed."""
    return []


def _check_each_parameter(stage: AnyStage, x: Tensor, parameters: Sequence[Tensor], autocast: bool) -> None:
    if not parameters or parameters[0].dim() != 3:
        raise ValueError("parameters must start with a Conv1d weight of shape (out,in,kernel_size)")
    table = table_of(stage, parameters)
    inputs, shapes = table.inputs, table.shapes
    if 0 in shapes[0] or 0 in shapes[-1]:
        raise ValueError(f"parameters must not be empty, got shapes {shapes[0]} to {shapes[-1]}")
    if len(parameters) != len(shapes):
        raise ValueError(f"parameters must hold {len(shapes)} tensors, got {len(parameters)}")
    if x.shape[1] != inputs:
        raise ValueError(f"x must have shape (B,{inputs},T), got {tuple(x.shape)}")
    for index, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
        if parameter.shape != shape:
            raise ValueError(f"parameters[{index}] must have shape {shape}, got {tuple(parameter.shape)}")
    check_placement(x, parameters, autocast)


def check_placement(x: Tensor, parameters: Sequence[Tensor], autocast: bool, name: str = "x") -> None:
    device, dtype = x.device, x.dtype
    dtypes = KERNEL_DTYPES if autocast and dtype in KERNEL_DTYPES else (dtype,)
    for parameter in parameters:
        if parameter.device != device:
            raise ValueError(f"{name} must be on the parameters' device {parameter.device}, got {device}")
        if parameter.dtype not in dtypes:
            raise TypeError(f"{name} must have the parameters' dtype {parameter.dtype}, got {dtype}")


def check_beside(name: str, value: Tensor, x: Tensor, channels: int | None, autocast: bool) -> None:
    """For another input with the sequences and frames of `x`."""
    if is_traced(x):
        return
    check_sequences(name, value, "B,C,T")
    check_tensor(name, value, x.device)
    shape = (x.shape[0], value.shape[1] if channels is None else channels, x.shape[2])
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(value.shape)}")
    if value.dtype != x.dtype and not (
        autocast and value.dtype in KERNEL_DTYPES and x.dtype in KERNEL_DTYPES
    ):
        raise TypeError(f"{name} must have the input's dtype {x.dtype}, got {value.dtype}")


def checked_padding(
    x: Tensor, mask: Tensor | None, lengths: Lengths | None
) -> tuple[Tensor | None, Tensor | None]:
    """For x of shape (...,B,C,T): the mask as (B,T), and the lengths as int64 on x's device."""
    if mask is None and lengths is None:
        return None, None
    if isinstance(x, torch.fx.Proxy):
        pair = x.tracer.create_proxy("call_function", checked_padding, (x, mask, lengths), {})
        return pair[0], pair[1]
    if mask is not None and lengths is not None:
        raise ValueError("pass either mask or lengths, not both")
    return (
        None if mask is None else _checked_mask(x, mask),
        None if lengths is None else _checked_lengths(x, lengths),
    )


def _checked_mask(x: Tensor, mask: Tensor) -> Tensor:
    check_tensor("mask", mask, x.device)
    if mask.is_complex():
        raise TypeError(f"mask must hold real numbers, got {mask.dtype}")
    batch, frames = x.shape[-3], x.shape[-1]
    if is_traced(x):
        return mask[:, 0] if mask.dim() == 3 else mask
    per_frame = mask[:, 0] if mask.dim() == 3 and mask.shape[1] > 0 else mask
    if per_frame.shape == (batch, frames):
        return per_frame
    if per_frame.shape != (1, frames):
        raise ValueError(
            f"mask must have shape ({batch},any,{frames}) or ({batch},{frames}), got {tuple(mask.shape)}"
        )
    return per_frame.expand(batch, frames)


def _checked_lengths(x: Tensor, lengths: Lengths) -> Tensor:
    if not isinstance(lengths, Tensor):
        try:
            lengths = torch.tensor(lengths)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"lengths must be a tensor or a sequence of integers: {error}") from None
    if lengths.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"lengths must hold integers, got {lengths.dtype}")
    if not is_traced(x) and lengths.shape != (x.shape[-3],):
        raise ValueError(f"lengths must have shape ({x.shape[-3]},), got {tuple(lengths.shape)}")
    if is_readable(lengths):
        check_length_values(lengths, x.shape[-1])
    # CUDA copies pageable memory before the call returns. Pinned memory could still be edited, so we wait.
    staged = lengths.is_cpu and x.is_cuda and (torch.compiler.is_compiling() or not lengths.is_pinned())
    return lengths.to(x.device, torch.int64, non_blocking=staged).contiguous()


def checked_target(logits: Tensor, target: Tensor) -> Tensor:
    check_tensor("target", target, logits.device)
    if target.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    batch, frames = logits.shape[-3], logits.shape[-1]
    if not is_traced(logits) and target.shape != (batch, frames):
        raise ValueError(f"target must have shape ({batch},{frames}), got {tuple(target.shape)}")
    return target.long().contiguous()


def check_class_weight(logits: Tensor, weight: Tensor) -> None:
    check_tensor("weight", weight, logits.device)
    if not weight.is_floating_point():
        raise TypeError(f"weight must have a floating-point dtype, got {weight.dtype}")
    if not is_traced(logits) and weight.shape != (logits.shape[-2],):
        raise ValueError(f"weight must have shape ({logits.shape[-2]},), got {tuple(weight.shape)}")


def is_readable(values: Tensor | None) -> bool:
    """Whether Python can read these values now, without waiting for a GPU or breaking a trace."""
    return (
        not torch.compiler.is_compiling()
        and values is not None
        and not is_traced(values)
        and values.is_cpu
        and values.numel() > 0
        and not torch_private.is_fake(values)
        and not torch_private.is_under_torch_func()
    )


def check_length_values(lengths: Tensor | None, frames: int) -> None:
    """Checks CPU tensors only. On a GPU the kernels assert, so that Python need not wait for the values."""
    if lengths is not None and lengths.is_cpu:
        for length in lengths.tolist():
            if not 1 <= length <= frames:
                raise ValueError(f"lengths must be between 1 and T={frames}, got {length}")


def assert_length_values(lengths: Tensor | None, frames: int) -> None:
    """For the reference on a GPU or under the compiler, where nothing else has checked the lengths."""
    if lengths is not None and (lengths.is_cuda or torch.compiler.is_compiling()):
        in_range = ((lengths >= 1) & (lengths <= frames)).all()
        torch_private.assert_without_waiting(in_range, "lengths must be between 1 and T")


def check_label_values(
    target: Tensor | None, classes: int, ignore_index: int, lengths: Tensor | None
) -> None:
    if target is None or not target.is_cpu:
        return
    lowest, highest = target.aminmax()
    if int(lowest) >= 0 and int(highest) < classes:
        return
    wrong = ((target < 0) | (target >= classes)) & (target != ignore_index)
    if lengths is not None:
        wrong &= valid_frames(lengths, target.shape[1])
    if wrong.any():
        raise ValueError(
            f"target must hold classes from 0 to {classes - 1} or ignore_index={ignore_index}, "
            f"got {int(target[wrong][0])}"
        )
