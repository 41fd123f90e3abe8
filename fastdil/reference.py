"""The ops in plain PyTorch: the specification that every kernel is tested against."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.spec import Loss, Stage, StageOutputs, anchor, convs_per_layer


def stage(
    spec: Stage,
    x: Tensor,  # (B,D,T)
    parameters: Sequence[Tensor],
    mask: Tensor | None = None,  # (B,T)
    lengths: Tensor | None = None,  # (B,)
) -> StageOutputs:
    convs: Iterator[tuple[Tensor, Tensor]] = zip(parameters[::2], parameters[1::2], strict=True)
    x = clear_padding(x, lengths)
    if spec.softmax:
        x = apply_padding(x.softmax(1), mask, lengths)
    if spec.project_in:
        x = clear_padding(F.conv1d(x, *next(convs)), lengths)
    for layer, rate in enumerate(spec.dropout):
        count = convs_per_layer(spec.form)
        dilations = spec.dilations[layer * count : (layer + 1) * count]
        sides = [dilated_conv(spec, x, *next(convs), dilation, lengths) for dilation in dilations]
        hidden = torch.cat(sides, 1) if count > 1 else sides[0]
        if spec.form == "official":
            update = F.conv1d(hidden, *next(convs)).relu()
        else:
            update = F.conv1d(hidden.relu(), *next(convs))
        x = apply_padding(x + F.dropout(update, rate), mask, lengths)
    if not spec.project_out:
        return StageOutputs(None, x)
    logits = apply_padding(F.conv1d(x, *next(convs)), mask, lengths)
    return StageOutputs(logits, x if spec.return_features else None)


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
        return per_pair.sum() / torch.sym_max(per_pair.shape[1] * per_pair.shape[2], 1)
    valid_pairs = valid_frames(lengths, log_p.shape[3])[:, 1:]
    return torch.where(valid_pairs, per_pair, 0).sum() / valid_pairs.sum().clamp(min=1)


def valid_frames(lengths: Tensor, frames: int) -> Tensor:
    """(B,T), True before each sequence's end."""
    return torch.arange(frames, device=lengths.device) < lengths[:, None]


def clear_padding(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Zeroes (...,B,C,T) past `lengths`. It selects, because a product would keep a NaN."""
    return x if lengths is None else torch.where(valid_frames(lengths, x.shape[-1])[:, None], x, 0)


def apply_padding(x: Tensor, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    return clear_padding(x, lengths) if mask is None else x * mask[:, None].to(x.dtype)
