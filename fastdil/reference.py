"""The ops in plain PyTorch: the specification that every kernel is tested against."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdil.padding import apply_padding, clear_padding, valid_frames
from fastdil.spec import Loss, Stage, StageOutputs, anchor, table_of


def stage(
    spec: Stage,
    x: Tensor,  # (B,D,T)
    parameters: Sequence[Tensor],
    mask: Tensor | None = None,  # (B,T)
    lengths: Tensor | None = None,  # (B,)
) -> StageOutputs:
    table = table_of(spec, parameters)
    x = clear_padding(x, lengths)
    if spec.softmax:
        x = apply_padding(x.softmax(1), mask, lengths)
    if table.input is not None:
        x = clear_padding(F.conv1d(x, *table.input.tensors(parameters)), lengths)
    dilations = iter(spec.dilations)
    for (*dilated, mix), rate in zip(table.layers, spec.dropout, strict=True):
        sides = [
            dilated_conv(spec, x, *conv.tensors(parameters), next(dilations), lengths) for conv in dilated
        ]
        hidden = torch.cat(sides, 1) if len(sides) > 1 else sides[0]
        if spec.form == "official":
            update = F.conv1d(hidden, *mix.tensors(parameters)).relu()
        else:
            update = F.conv1d(hidden.relu(), *mix.tensors(parameters))
        x = apply_padding(x + F.dropout(update, rate), mask, lengths)
    if table.output is None:
        return StageOutputs(None, x)
    logits = apply_padding(F.conv1d(x, *table.output.tensors(parameters)), mask, lengths)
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
