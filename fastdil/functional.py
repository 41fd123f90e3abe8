"""The layers, stacks of layers and the losses as functions of tensors.

Sequences have shape (B,C,T), weights and biases those of `torch.nn.Conv1d`, and `mask` and
`lengths` mean what they do for the modules.
"""

from collections.abc import Sequence
from typing import TypedDict, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from fastdil import autograd, backends, checks, reference
from fastdil.checks import Lengths
from fastdil.spec import DUAL_FORMS, SMOOTHING_TERMS, Loss, LossCall, Stage, StageCall, StageOutputs

__all__ = [
    "Stage",
    "dilated_residual_layer",
    "dual_dilated_layer",
    "layer_stack",
    "segmentation_loss",
    "stage",
    "truncated_mse_loss",
]


class LayerOptions(TypedDict, total=False):
    lengths: Lengths | None
    dropout: float
    causal: bool
    padding_mode: str
    dual_form: str


def stage(
    x: Tensor,
    spec: Stage,
    parameters: Sequence[Tensor],
    mask: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
) -> StageOutputs:
    """The stack of layers and the projections that `spec` describes, as one fused call.

    Returns `(logits, features)`, with None for the one that `spec` does not ask for. Both are contiguous.
    """
    checks.check_sequences("x", x, "B,D,T")
    checks.check_stage(spec)
    device = backends.device_type(x)
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    checks.check_parameters(spec, x, parameters, autocast)
    mask, lengths = checks.checked_padding(x, mask, lengths)
    backend = backends.select(x, mask, owner=parameters[0])
    low = torch.get_autocast_dtype(device) if autocast and x.dtype != torch.float64 else None
    if backend == "reference":
        checks.assert_length_values(lengths, x.shape[2])
        outputs = reference.stage(spec, x, parameters, mask, lengths)
    else:
        outputs = autograd.stage(backend, _stage_call(x, spec, parameters, mask, lengths, low))
    if low is None:
        return outputs

    # The dtypes of plain PyTorch under autocast, where a float32 mask promotes what it multiplies.
    low = low if mask is None else torch.promote_types(low, mask.dtype)
    logits, features = outputs
    return StageOutputs(
        None if logits is None else logits.to(low),
        None if features is None else features.to(torch.promote_types(features.dtype, low)),
    )


def _stage_call(
    x: Tensor,
    spec: Stage,
    parameters: Sequence[Tensor],
    mask: Tensor | None,
    lengths: Tensor | None,
    autocast_dtype: torch.dtype | None,
) -> StageCall:
    dtype = x.dtype
    if autocast_dtype is not None:
        # As in plain PyTorch, the residual stream keeps the input's precision unless it is projected.
        dtype = autocast_dtype if spec.project_in else torch.promote_types(dtype, autocast_dtype)
        if any(parameter.dtype != parameters[0].dtype for parameter in parameters):
            parameters = [parameter.float() for parameter in parameters]
    parameters = [parameter.contiguous() for parameter in parameters]
    seed = torch.randint(2**62, (1,), device=x.device) if max(spec.dropout) > 0 else None
    return StageCall(spec, x, parameters, _dense_float32(mask), lengths, seed, dtype)


def in_layout_of(x: Tensor, result: Tensor) -> Tensor:
    """`x + update` keeps the order of x's strides, and a caller's `.view()` may count on that."""
    if x.is_contiguous():
        return result
    like = torch.empty_like(x, dtype=result.dtype)
    return result if like.is_contiguous() else like.copy_(result)


def layer_stack(
    x: Tensor,
    parameters: Sequence[Sequence[Tensor]],
    dilations: Sequence[int] | Sequence[tuple[int, int]],
    mask: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    padding_mode: str = "zeros",
    dual_form: str = "official",
) -> Tensor:
    """Consecutive layers: residual ones for single dilations, dual ones for pairs.

    `parameters` holds each layer's tensors, in the order that the one-layer functions take them.
    `dropout` applies whenever it is above 0, so pass 0 outside training.
    """
    checks.check_choice("dual_form", dual_form, DUAL_FORMS)
    checks.check_choice("padding_mode", padding_mode, ("zeros", "replicate"))
    if not dilations or len(parameters) != len(dilations):
        raise ValueError(
            "parameters and dilations must have one entry for each of at least one layer, "
            f"got {len(parameters)} and {len(dilations)}"
        )
    flat = [tensor for layer in parameters for tensor in layer]
    for tensor in flat:
        checks.check_tensor("each of the parameters", tensor)
    spec = Stage(
        form=dual_form if isinstance(dilations[0], tuple | list) else "residual",
        dilations=[d for layer in dilations for d in (layer if isinstance(layer, tuple | list) else [layer])],
        dropout=[dropout] * len(dilations),
        kernel_size=flat[0].shape[-1] if flat and flat[0].dim() == 3 else 1,
        causal=causal,
        replicate=padding_mode == "replicate",
    )
    features = stage(x, spec, flat, mask, lengths=lengths).features
    assert features is not None
    return in_layout_of(x, features)


def dilated_residual_layer(
    x: Tensor,
    parameters: Sequence[Tensor],
    dilation: int,
    mask: Tensor | None = None,
    **options: Unpack[LayerOptions],
) -> Tensor:
    """`x + dropout(conv_1x1(relu(conv_dilated(x))))`, with the options of `layer_stack`.

    `parameters` is the weight and bias of `conv_dilated`, then of `conv_1x1`.
    """
    return layer_stack(x, [parameters], [dilation], mask, **options)


def dual_dilated_layer(
    x: Tensor,
    parameters: Sequence[Tensor],
    dilations: tuple[int, int],
    mask: Tensor | None = None,
    **options: Unpack[LayerOptions],
) -> Tensor:
    """The dual dilated layer of MS-TCN++, with the options of `layer_stack`.

    `parameters` is the weight and bias of `conv_dilated_1`, `conv_dilated_2` and `conv_fusion`.
    """
    return layer_stack(x, [parameters], [dilations], mask, **options)


def truncated_mse_loss(
    logits: Tensor | Sequence[Tensor],
    mask: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    tau: float = 4.0,
    detach_previous: bool = True,
) -> Tensor:
    """The mean squared step of the log-softmax from frame to frame, clamped at `tau` squared.

    `logits` is (B,K,T), (S,B,K,T) or a list of stages; stages are summed.
    """
    return _loss(Loss(1.0, tau, detach_previous=detach_previous), logits, None, None, mask, lengths)


def segmentation_loss(
    logits: Tensor | Sequence[Tensor],
    target: Tensor,
    mask: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    smoothing: float = 0.15,
    tau: float = 4.0,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    smoothing_term: str = "truncated_mse",
) -> Tensor:
    """Cross-entropy with `target` (B,T), plus `smoothing` times the truncated MSE or the `"kl"` term."""
    checks.check_choice("smoothing_term", smoothing_term, SMOOTHING_TERMS)
    checks.check_tensor("target", target)
    spec = Loss(smoothing, tau, kl=smoothing_term == "kl", ignore_index=ignore_index)
    return _loss(spec, logits, target, weight, mask, lengths)


def _loss(
    spec: Loss,
    logits: Tensor | Sequence[Tensor],
    target: Tensor | None,
    weight: Tensor | None,
    mask: Tensor | None,
    lengths: Lengths | None,
) -> Tensor:
    if not spec.tau >= 0:
        raise ValueError(f"tau must be at least 0, got {spec.tau}")
    logits = _stacked_stages(logits)
    mask, lengths = checks.checked_padding(logits, mask, lengths)
    if target is not None:
        target = checks.checked_target(logits, target)
    if weight is not None:
        checks.check_class_weight(logits, weight)
    backend = backends.select(logits, mask, weight)
    if backend == "reference":
        checks.assert_length_values(lengths, logits.shape[3])
        if checks.is_readable(target):
            checks.check_label_values(target, logits.shape[2], spec.ignore_index, lengths)
        return reference.loss(spec, logits, target, weight, mask, lengths)
    call = LossCall(spec, logits, target, _dense_float32(weight), _dense_float32(mask), lengths)
    return autograd.loss(backend, call)


def _stacked_stages(logits: Tensor | Sequence[Tensor]) -> Tensor:
    if isinstance(logits, list | tuple):
        for one in logits:
            checks.check_sequences("each stage of logits", one, "B,K,T")
        if not logits or any(one.shape != logits[0].shape for one in logits):
            shapes = [tuple(one.shape) for one in logits]
            raise ValueError(f"logits must list one or more stages of the same shape, got {shapes}")
        return torch.stack(logits)
    stages = cast(Tensor, logits)
    checks.check_sequences("logits", stages, "B,K,T", "S,B,K,T")
    return stages if stages.dim() == 4 else stages[None]


def _dense_float32(constant: Tensor | None) -> Tensor | None:
    return None if constant is None else constant.float().contiguous()
