"""The layers, stacks of layers and the losses as functions of tensors.

Sequences have shape (B,C,T), weights and biases those of `torch.nn.Conv1d`, and `mask` and
`lengths` mean what they do for the modules.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypedDict, cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from fastdil import autograd, backends, checks, precision, reference, trial
from fastdil.checks import Lengths
from fastdil.phases import by_phases
from fastdil.program import series_program, shapes_of
from fastdil.spec import (
    DUAL_FORMS,
    SMOOTHING_TERMS,
    WINDOW_FORMS,
    AnyStage,
    AttentionStage,
    Kept,
    Loss,
    LossCall,
    Program,
    ProgramCall,
    SeriesConv,
    Stage,
    StageCall,
    StageOutputs,
    Window,
    WindowCall,
)

__all__ = [
    "AttentionStage",
    "SeriesConv",
    "Stage",
    "conv_series",
    "dilated_residual_layer",
    "dual_dilated_layer",
    "layer_stack",
    "segmentation_loss",
    "stage",
    "truncated_mse_loss",
    "window_attention",
]


class LayerOptions(TypedDict, total=False):
    lengths: Lengths | None
    dropout: float
    causal: bool
    padding_mode: str
    dual_form: str


class Seeds:
    """The dropout seeds of `count` stages, in one draw when the first needs one: a draw is a GPU launch."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._left: list[Tensor] = []

    def take(self, device: torch.device) -> Tensor:
        if not self._left or self._left[0].device != device:
            drawn = torch.randint(2**62, (self._count,), device=device)
            self._left = [drawn] if self._count == 1 else list(drawn.chunk(self._count))
        return self._left.pop(0)


def stage(
    x: Tensor,
    spec: AnyStage,
    parameters: Sequence[Tensor],
    mask: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    context: Tensor | None = None,
    seeds: Seeds | None = None,
) -> StageOutputs:
    """The stack of layers and the projections that `spec` describes, as one fused call.

    Returns `(logits, features)`, with None for the one that `spec` does not ask for. Both are contiguous.
    An `AttentionStage` takes its values from `context` (B,C,T) if that is given, as a decoder does.
    """
    checks.check_sequences("x", x, "B,D,T")
    checks.check_stage(spec)
    low = autocast_dtype(x)
    checks.check_parameters(spec, x, parameters, low is not None)
    if context is not None:
        if not isinstance(spec, AttentionStage):
            raise ValueError("only an AttentionStage takes a context")
        checks.check_beside("context", context, x, parameters[0].shape[0], low is not None)
    mask, lengths = checks.checked_padding(x, mask, lengths)
    backend, outputs = backends.select(x, mask, owner=parameters[-1]), None
    if backend != "reference":
        seed = (seeds or Seeds(1)).take(x.device) if max(spec.dropout) > 0 else None
        if any(isinstance(rate, Tensor) for rate in spec.dropout):  # a cached spec would miss its edits
            spec = spec._replace(dropout=tuple(map(float, spec.dropout)))
        dtype, products = precision.of_outputs(spec, x, low), precision.of_products(x, low)
        dense = _dense_parameters(parameters, low)
        call = StageCall(spec, x, dense, dense_float32(mask), lengths, seed, dtype, products, context)
        outputs = autograd.stage(backend, call) if trial.passes(backend, call) else None
    if outputs is None:
        checks.assert_length_values(lengths, x.shape[2])
        outputs = reference.stage(spec, x, parameters, mask, lengths, context)
    return precision.promoted(outputs, low, mask)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would turn `x` into, if it applies."""
    device = backends.device_type(x)
    applies = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if applies else None


def _dense_parameters(parameters: Sequence[Tensor], low: torch.dtype | None) -> list[Tensor]:
    """The kernels take them in one dtype, although autocast allows several."""
    if low is not None and any(parameter.dtype != parameters[0].dtype for parameter in parameters):
        parameters = [parameter.float() for parameter in parameters]
    return [parameter.contiguous() for parameter in parameters]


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


def conv_series(
    x: Tensor,
    spec: Sequence[SeriesConv],
    parameters: Sequence[Tensor | None],
    *,
    lengths: Lengths | None = None,
    kept: Kept | None = None,
) -> Tensor:
    """Convolutions in series, with their activations, dropout and residuals. The result is contiguous.

    `parameters` holds each convolution's weight and its bias or None, and then those of its shortcut if it
    has one. If they never change, a dict passed as `kept` keeps their packed form. It serves only them.
    """
    checks.check_sequences("x", x, "B,C,T")
    _, lengths = checks.checked_padding(x, None, lengths)
    if not checks.is_traced(x):
        program = series_program(tuple(spec), x.shape[1], shapes_of(parameters))
        if backends.select(x, owner=parameters[0]) == "cpu":
            dtype, is_random = (
                _series_dtype(x, spec),
                any(conv.dropout or conv.input_dropout for conv in spec),
            )
            return run_program(program, [x], parameters, lengths, dtype, is_random, kept)[0]
        if backends.chosen() == "triton":
            raise RuntimeError("the 'triton' back end cannot serve this call: it has no kernel for a series")
    checks.assert_length_values(lengths, x.shape[2])
    return reference.conv_series(spec, x, parameters, lengths).contiguous()


def _series_dtype(x: Tensor, spec: Sequence[SeriesConv]) -> torch.dtype:
    """As in plain PyTorch under autocast, only a chain of bare residuals keeps the input's precision."""
    low = autocast_dtype(x)
    if low is None or sum(conv.residual for conv in spec if not conv.shortcut) < len(spec):
        return low or x.dtype
    return torch.promote_types(x.dtype, low)


def run_program(
    steps: str,
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
    lengths: Tensor | None,
    dtype: torch.dtype,
    is_random: bool,
    kept: Kept | None,
) -> list[Tensor]:
    """On the CPU kernels. The program has checked the shapes, and `lengths` comes from `checked_padding`."""
    x, low = inputs[0], autocast_dtype(inputs[0])
    present = [parameter for parameter in parameters if parameter is not None]
    checks.check_placement(x, present, low is not None)
    present = _dense_parameters(present, low)
    seed = Seeds(1).take(x.device) if is_random else None
    call = ProgramCall(Program(steps), inputs, present, lengths, seed, dtype, precision.of_products(x, low))
    return autograd.program(call, kept)


def window_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
    mask: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    window_form: str = "official",
    reach: int = 0,
    dilation: int = 1,
) -> Tensor:
    """Local attention: one head, scaled by the root of the queries' channels, in linear memory.

    `query` and `key` are (B,C,T); `value` and the result are (B,any,T). A masked frame is an excluded key.
    `window_form` is `"official"`, `"paper"`, `"block"` or `"whole"`: see `fastdil.spec.Window`.
    A block also sees `reach` frames on each side. With a `dilation`, every frame attends only among those
    a multiple of that away, and `window` and `reach` count only them.
    """
    checks.check_sequences("query", query, "B,C,T")
    low = autocast_dtype(query)
    checks.check_beside("key", key, query, query.shape[1], low is not None)
    checks.check_beside("value", value, query, None, low is not None)
    checks.check_count("window", window)
    checks.check_choice("window_form", window_form, WINDOW_FORMS)
    checks.check_count("reach", reach, least=0)
    checks.check_count("dilation", dilation)
    if reach > 2**60:
        raise ValueError(f"reach must be at most 2**60, got {reach}")
    if reach and window_form != "block":
        raise ValueError(f'reach needs window_form="block", got {window_form!r}')
    mask, lengths = checks.checked_padding(query, mask, lengths)
    if dilation > 1:
        attend = partial(window_attention, window=window, window_form=window_form, reach=reach)
        return by_phases(attend, (query, key, value), mask, lengths, dilation)
    if low is not None:
        query, key, value = query.to(low), key.to(low), value.to(low)
    spec, backend = Window(window, window_form, reach), backends.select(query, mask)
    if backend != "reference":
        products = precision.of_products(query, low, "matmul")
        call = WindowCall(spec, query, key, value, dense_float32(mask), lengths, products)
        if trial.passes(backend, call):
            return autograd.window_attention(backend, call)
    checks.assert_length_values(lengths, query.shape[2])
    return reference.window_attention(spec, query, key, value, mask, lengths).contiguous()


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
    detach_previous: bool = True,
) -> Tensor:
    """Cross-entropy with `target` (B,T), plus `smoothing` times the truncated MSE or the `"kl"` term."""
    checks.check_choice("smoothing_term", smoothing_term, SMOOTHING_TERMS)
    checks.check_tensor("target", target)
    spec = Loss(
        smoothing, tau, kl=smoothing_term == "kl", detach_previous=detach_previous, ignore_index=ignore_index
    )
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
    logits = stacked_stages(logits)
    mask, lengths = checks.checked_padding(logits, mask, lengths)
    if target is not None:
        target = checks.checked_target(logits, target)
    if weight is not None:
        checks.check_class_weight(logits, weight)
    backend = backends.select(logits, mask, weight)
    if backend != "reference":
        call = LossCall(spec, logits, target, dense_float32(weight), dense_float32(mask), lengths)
        if trial.passes(backend, call):
            return autograd.loss(backend, call)
    checks.assert_length_values(lengths, logits.shape[3])
    if checks.is_readable(target):
        checks.check_label_values(target, logits.shape[2], spec.ignore_index, lengths)
    return reference.loss(spec, logits, target, weight, mask, lengths)


def stacked_stages(logits: Tensor | Sequence[Tensor]) -> Tensor:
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


def dense_float32(constant: Tensor | None) -> Tensor | None:
    return None if constant is None else constant.float().contiguous()
