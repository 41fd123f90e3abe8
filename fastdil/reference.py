"""The ops in plain PyTorch: the specification that every kernel is tested against."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.padding import apply_padding, clear_padding, valid_frames
from fastdil.spec import (
    EXCLUDED_WEIGHT,
    NORM_EPSILON,
    AnyStage,
    AttentionStage,
    Loss,
    SeriesConv,
    Stage,
    StageOutputs,
    Window,
    anchor,
    table_of,
)

Convs = Sequence[tuple[Tensor, Tensor]]  # the weight and bias of each convolution of a layer
Filters = Sequence[tuple[Tensor, Tensor, int]]  # the weight, bias and dilation of each of its dilated ones
Part = Callable[[Tensor], Tensor]


def dilated_layer(
    spec: Stage, x: Tensor, dilated: Callable[[Tensor], list[Tensor]], mix: Part, dropout: Part
) -> Tensor:
    """The equation of a layer. Streams and layers with hooks use it too, with their own convolutions."""
    sides = dilated(x)
    hidden = torch.cat(sides, 1) if len(sides) > 1 else sides[0]
    update = mix(hidden).relu() if spec.form == "official" else mix(hidden.relu())
    return x + dropout(update)


def stage(
    spec: AnyStage,
    x: Tensor,  # (B,D,T)
    parameters: Sequence[Tensor],
    mask: Tensor | None = None,  # (B,T)
    lengths: Tensor | None = None,  # (B,)
    context: Tensor | None = None,  # (B,C,T)
    histories: Sequence[Callable[..., list[Tensor]]] = (),  # in a stream, replace each layer's `convolve`
) -> StageOutputs:
    def convolve(x: Tensor, filters: Filters) -> list[Tensor]:
        assert isinstance(spec, Stage)
        return [dilated_conv(spec, x, *one, lengths) for one in filters]

    table = table_of(spec, parameters)
    x = clear_padding(x, lengths)
    if spec.softmax:
        x = apply_padding(x.softmax(1), mask, lengths)
    if table.input is not None:
        x = clear_padding(F.conv1d(x, *table.input.tensors(parameters)), lengths)
    for index, layer in enumerate(table.layers):
        convs = [conv.tensors(parameters) for conv in layer]
        dropout = partial(_dropout, rate=spec.dropout[index])
        if isinstance(spec, AttentionStage):
            x = x + dropout(attention_update(spec, index, x, convs, mask, lengths, context))
        else:
            *sides, mix = convs
            filters = [(*side, spec.dilations[index * len(sides) + i]) for i, side in enumerate(sides)]
            dilated = partial(histories[index] if histories else convolve, filters=filters)
            x = dilated_layer(spec, x, dilated, partial(_pointwise, mix), dropout)
        x = apply_padding(x, mask, lengths)
    if table.output is None:
        return StageOutputs(None, x)
    logits = apply_padding(F.conv1d(x, *table.output.tensors(parameters)), mask, lengths)
    return StageOutputs(logits, x if spec.return_features else None)


def _pointwise(conv: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
    return F.conv1d(x, *conv)


def _dropout(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x  # at 0, an exporter would still write a dropout


def dilated_conv(
    spec: Stage, x: Tensor, weight: Tensor, bias: Tensor, dilation: int, lengths: Tensor | None
) -> Tensor:
    left = anchor(spec.kernel_size, spec.causal) * dilation
    right = (spec.kernel_size - 1) * dilation - left
    if spec.replicate and lengths is not None:
        last_frame = x.gather(2, (lengths - 1)[:, None, None].expand(-1, x.shape[1], 1))
        x = torch.where(valid_frames(lengths, x.shape[2])[:, None], x, last_frame)
    if not spec.replicate and not spec.causal:
        return F.conv1d(x, weight, bias, padding=left, dilation=dilation)
    padded = F.pad(x, (left, right), "replicate" if spec.replicate else "constant")
    return F.conv1d(padded, weight, bias, dilation=dilation)


def attention_update(
    spec: AttentionStage,
    index: int,
    x: Tensor,
    convs: Convs,
    mask: Tensor | None,
    lengths: Tensor | None,
    context: Tensor | None,
) -> Tensor:
    dilated, query, key, value, merge, mix = convs
    size = spec.dilations[index]
    hidden = F.conv1d(x, *dilated, padding=size, dilation=size).relu()
    normed = instance_norm(hidden, lengths)
    values = F.conv1d(normed if context is None else clear_padding(context, lengths), *value)
    queries, keys = F.conv1d(normed, *query), F.conv1d(normed, *key)
    attended = window_attention(Window(size, spec.form), queries, keys, values, mask, lengths)
    merged = apply_padding(F.conv1d(attended.relu(), *merge), mask, lengths)
    return F.conv1d(hidden + spec.alpha * merged, *mix)


def instance_norm(x: Tensor, lengths: Tensor | None) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        if lengths is None:
            return values.mean(2, keepdim=True)
        return clear_padding(values, lengths).sum(2, keepdim=True) / lengths[:, None, None]

    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = precise - mean(precise)
    return (centred * (mean(centred.square()) + NORM_EPSILON).rsqrt()).to(x.dtype)


def window_attention(
    window: Window,
    query: Tensor,  # (B,key_width,T)
    key: Tensor,
    value: Tensor,  # (B,value_width,T)
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    frames, form = query.shape[2], window.form
    size = frames if form == "whole" else window.size
    half = size // 2 if form in ("official", "paper") else window.reach
    starts = torch.arange((frames + size - 1) // size, device=query.device)[:, None] * size
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()  # a graph must serve any length
    own = torch.arange(size if is_recorded else min(size, frames), device=query.device)
    places = torch.arange(size + 2 * half, device=query.device)

    def gathered(x: Tensor, offsets: Tensor) -> Tensor:
        """(B,blocks,offsets,channels), where an offset of `half` is the start of the block."""
        return F.pad(clear_padding(x, lengths), (half, size + half)).transpose(1, 2)[:, starts + offsets]

    # All of these are (B,blocks,queries,keys), or broadcast to that.
    scores = gathered(query, own + half) @ gathered(key, places).transpose(2, 3) * query.shape[1] ** -0.5
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    ones = torch.ones_like(query[:, :1], dtype=scores.dtype)
    included = gathered(apply_padding(ones, mask, None), places).transpose(2, 3)
    if form == "paper":
        weights = included = included * ((places >= own[:, None]) & (places < own[:, None] + size))
    elif form == "whole":
        weights = included + EXCLUDED_WEIGHT * gathered(ones, places).transpose(2, 3)
    else:
        included = included * (places < 2 * size - 1) if form == "official" else included
        weights = included + EXCLUDED_WEIGHT
    unseen = weights == 0
    scores = torch.where(unseen, -1e30, scores + torch.where(unseen, 1, weights).log())
    result = (scores.softmax(3) * included).to(value.dtype) @ gathered(value, places)
    in_order = torch.arange(frames, device=query.device)
    return clear_padding(result[:, in_order // size, in_order % size].transpose(1, 2), lengths)


def conv_series(
    spec: Sequence[SeriesConv],
    x: Tensor,  # (B,C,T)
    parameters: Sequence[Any],  # each weight, and its bias or None
    lengths: Tensor | None = None,
) -> Tensor:
    pairs, inputs = zip(parameters[::2], parameters[1::2], strict=True), []
    x = clear_padding(x, lengths)
    for conv in spec:
        inputs.append(x)
        weight, bias = next(pairs)
        taps = int(weight.shape[2])
        span, left = conv.dilation * (taps - 1), conv.left_padding(taps)
        x = dropped(activated(x, conv.before, conv.negative_slope), conv.input_dropout, conv.channel_dropout)
        if 2 * left != span:
            x, left = F.pad(x, (left, span - left)), 0
        x = F.conv1d(x, weight, bias, padding=left, dilation=conv.dilation)
        x = dropped(activated(x, conv.activation, conv.negative_slope), conv.dropout, conv.channel_dropout)
        if conv.residual:
            skip = inputs[-conv.residual]
            x = x + (F.conv1d(skip, *next(pairs)) if conv.shortcut else skip)
        x = clear_padding(activated(x, conv.after, conv.negative_slope), lengths)
    return x


def activated(x: Tensor, name: str | None, slope: float) -> Tensor:
    if name == "leaky_relu":
        return F.leaky_relu(x, slope)
    return x if name is None else x.relu() if name == "relu" else F.gelu(x)


def dropped(x: Tensor, rate: float, channels: bool) -> Tensor:
    return (F.dropout1d if channels else F.dropout)(x, rate) if rate else x


def loss(
    spec: Loss,
    logits: Tensor,  # (S,B,K,T)
    target: Tensor | None = None,  # (B,T)
    weight: Tensor | None = None,  # (K,)
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    logits = clear_padding(logits, lengths).to(torch.promote_types(logits.dtype, torch.float32))
    log_p = logits.log_softmax(2)
    total = log_p[..., :0].sum()  # a zero that has a gradient
    if target is not None:
        total = total + cross_entropy(spec, log_p, target, weight, lengths)
    if spec.smoothing:
        total = total + spec.smoothing * smoothing_term(spec, log_p, mask, lengths)
    return total


def cross_entropy(
    spec: Loss, log_p: Tensor, target: Tensor, weight: Tensor | None, lengths: Tensor | None
) -> Tensor:
    labelled = target != spec.ignore_index
    if lengths is not None:
        labelled = labelled & valid_frames(lengths, target.shape[1])
    labels = torch.where(labelled, target, 0)
    shares = labelled.to(log_p.dtype) * (1 if weight is None else weight[labels])
    picked = log_p.gather(2, labels[None, :, None].expand(log_p.shape[0], -1, -1, -1))[:, :, 0]
    weighted, total = torch.where(labelled, -picked * shares, 0).sum(), shares.sum()
    return weighted / torch.where(total == 0, 1, total)


def smoothing_term(spec: Loss, log_p: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    earlier, later = log_p[..., :-1], log_p[..., 1:]
    if spec.detach_previous:
        earlier = earlier.detach()
    if spec.kl:
        per_pair = (earlier.exp() * (earlier - later)).sum(2)  # (S,B,T-1)
    else:
        per_pair = (later - earlier).square().clamp(max=spec.tau**2).mean(2)
    if mask is not None:
        per_pair = per_pair * mask[:, 1:]
    if lengths is None:
        return per_pair.sum() / torch.ones_like(per_pair[0], dtype=torch.int64).sum().clamp(min=1)
    valid_pairs = valid_frames(lengths, log_p.shape[3])[:, 1:]
    return torch.where(valid_pairs, per_pair, 0).sum() / valid_pairs.sum().clamp(min=1)
