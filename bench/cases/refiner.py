"""The Temporal Segment Transformer against its dense formulation, in which masks are (N,T) tensors."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdil
from bench.case import EAGER, HOUR, MODES, TYPICAL, Batch, Case, Settings
from fastdil.refiner import voting

FEATURES, CLASSES = 64, 19


class Dense(NamedTuple):
    """One video's segments."""

    starts: Tensor
    ends: Tensor
    frame_logits: Tensor | None


def sinusoids(values: Tensor, width: int, like: Tensor) -> Tensor:
    steps = torch.arange(width // 2, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))
    angles = values[:, None] * (steps * (-math.log(10_000) / len(steps))).exp()
    return torch.cat([angles.sin(), angles.cos()], 1).to(like.dtype)


def masks(starts: Tensor, ends: Tensor, frames: int) -> Tensor:
    times = torch.arange(frames, device=starts.device)
    return (starts[:, None] <= times) & (times < ends[:, None])


def multi_head(heads: int, *inputs: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention for a (length,W) query, key and value."""
    query, key, value = (x.unflatten(1, (heads, -1)).transpose(0, 1)[None] for x in inputs)
    return F.scaled_dot_product_attention(query, key, value, mask)[0].transpose(0, 1).flatten(1)


def dense_proposals(weights: Any, features: Tensor, logits: Tensor, fused_encoder: bool = False) -> Any:
    """One video's segments, class logits and offsets. Only the submodules of `weights` are used."""
    labels, sizes = logits[0].max(0).indices.unique_consecutive(return_counts=True)
    ends, frames = sizes.cumsum(0), features.shape[2]
    starts = ends - sizes
    if fused_encoder:
        encoded = weights.frame_encoder(features, None)
    else:
        encoded = [weights.frame_encoder.conv_1x1(features)]
        for layer in weights.frame_encoder.layers:
            x = encoded[-1]
            encoded = [x, x + layer.dropout(layer.conv_1x1(layer.conv_dilated(x).relu()))]

    encoder = weights.segment_encoder
    means = masks(starts, ends, frames).to(features.dtype) @ features[0].T / sizes[:, None]
    x = encoder.features(means) + encoder.category(F.one_hot(labels, logits.shape[1]).to(means.dtype))
    index = torch.arange(len(sizes), device=x.device)
    x = x + torch.cat([sinusoids(values, x.shape[1] // 2, x) for values in (index, sizes)], 1)

    nearby = masks(starts[(index - 1).clamp(min=0)], ends[(index + 1).clamp(max=len(sizes) - 1)], frames)
    positions = sinusoids(torch.arange(frames, device=x.device), encoded[0].shape[1], x)
    for layer, memory in zip(weights.decoder, encoded, strict=True):
        cross, among = layer.to_frames, layer.to_segments
        inputs = cross.query(layer.norms[0](x)), cross.key(memory[0].T + positions), cross.value(memory[0].T)
        x = x + layer.dropout(cross.out(multi_head(cross.heads, *inputs, mask=nearby)))
        inputs = among.query_key_value(layer.norms[1](x)).chunk(3, 1)
        x = x + layer.dropout(among.out(multi_head(among.heads, *inputs)))
        x = x + layer.dropout(layer.feed_forward(layer.norms[2](x)))
    x = weights.norm(x)
    classes, offsets = weights.class_head(x), weights.offset_head(x)
    if weights.frame_head is None:
        return Dense(starts, ends, None), classes, offsets

    frame_logits = weights.frame_head.classifier(features) + weights.frame_head.correction(encoded[1])
    log_p = frame_logits[0].detach().log_softmax(0)
    evidence = masks(starts, ends, frames).to(x.dtype) @ log_p.T / sizes[:, None].to(x.dtype).sqrt()
    classes = weights.order(evidence + classes, [len(sizes)])
    shares = offsets.clamp(0, 1)
    moves = dense_moves(starts, ends, classes.argmax(1), log_p.exp()) * (shares[:-1, 1] + shares[1:, 0]) / 2
    first, last = F.pad(moves, (1, 0)), F.pad(moves, (0, 1))
    offsets = torch.stack([(first + last) / (2 * sizes), ((sizes + last - first) / sizes).log()], 1)
    return Dense(starts, ends, frame_logits), classes, offsets


def dense_moves(starts: Tensor, ends: Tensor, classes: Tensor, probabilities: Tensor) -> Tensor:
    """How far each of one video's N-1 boundaries should move, given (K,T) probabilities."""
    frames, middles = probabilities.shape[1], (starts + ends) // 2
    gains = (probabilities[classes[:-1]] - probabilities[classes[1:]]).double()
    allowed = masks(middles[:-1] + 1, middles[1:] + 1, frames)
    totals = torch.where(allowed, gains.cumsum(1) - gains, -torch.inf)
    moves = torch.arange(frames, device=starts.device) - starts[1:, None]
    distances = torch.where(totals == totals.amax(1, keepdim=True), moves.abs(), frames)
    return moves.gather(1, distances.argmin(1, keepdim=True))[:, 0]


def dense_votes(starts: Tensor, ends: Tensor, probabilities: Tensor, offsets: Tensor) -> Tensor:
    """One video's (T,K) votes."""
    frames, sizes = int(ends[-1]), ends - starts
    centres, halves = (
        (starts + ends) / 2 + offsets[:, 0].double() * sizes,
        offsets[:, 1].double().exp() * sizes / 2,
    )
    refined = masks((centres - halves).round(), (centres + halves).round(), frames)
    voters = torch.where(refined.any(0), refined, masks(starts, ends, frames))
    return voters.T.to(probabilities.dtype) @ probabilities


class Refiner(nn.Module):
    """Returns the three heads' outputs end to end and, with `votes`, each frame's confidence."""

    def __init__(self, refiner: Any, formulation: str, votes: bool) -> None:
        super().__init__()
        self.refiner, self.formulation, self.votes = refiner, formulation, votes

    def forward(self, features: Tensor, logits: Tensor) -> Any:
        if self.formulation == "linear":
            segments, classes, offsets = self.refiner(features, logits)
        else:
            fused = self.formulation == "dense on fused layers"
            segments, classes, offsets = dense_proposals(self.refiner, features, logits, fused)
        heads = torch.cat([classes.flatten(), offsets.flatten(), segments.frame_logits.flatten()])
        if not self.votes:
            return heads
        if self.formulation == "linear":
            bounds = voting.refined_bounds(segments, offsets)
            return heads, voting.vote(segments, classes.softmax(1), *bounds).confidence[0]
        votes = dense_votes(segments.starts, segments.ends, classes.softmax(1), offsets)
        return heads, votes.max(1).values / votes.sum(1)


def segmented_logits(frames: int, segments: int, classes: int) -> Tensor:
    """(1,K,T), with exactly `segments` runs of random lengths."""
    begins = torch.zeros(frames, dtype=torch.long)
    begins[1 + torch.randperm(frames - 1)[: segments - 1]] = 1
    return F.one_hot(begins.cumsum(0) % classes, classes).T[None].float().contiguous()


def refiner_case(mode: str, frames: tuple[int, ...], segments: int, **fields: Any) -> Case:
    votes = mode == "inference"

    def inputs(length: int) -> Batch:
        return torch.randn(1, FEATURES, length), segmented_logits(length, segments, CLASSES)

    def dense() -> nn.Module:
        return Refiner(fastdil.TemporalSegmentTransformer(FEATURES, CLASSES), "dense", votes)

    fused: dict[str, Any] = {
        "fastdil": lambda peer: Refiner(peer.refiner, "linear", votes),
        "dense-on-fused-layers": lambda peer: Refiner(peer.refiner, "dense on fused layers", votes),
    }
    return Case(f"refiner-{segments}", mode, frames, inputs, dense, fused, peers=EAGER, **fields)


def cases(suite: str, settings: Settings) -> Iterator[Case]:
    # The number of segments depends on the data, which rules out CUDA graphs and exported models.
    if suite == "grid" and settings.device == "cpu":
        for mode in MODES:
            yield refiner_case(mode, HOUR, 500, checked_frames=10_000)
            yield refiner_case(mode, TYPICAL, 50)
