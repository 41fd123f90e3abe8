"""The refiner as one module."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdil import checks, functional
from fastdil.checks import Lengths
from fastdil.intervals import runs_of
from fastdil.padding import clear_padding
from fastdil.refiner import boundaries, matching, voting
from fastdil.refiner.layers import (
    DECODER_LAYERS,
    DecoderLayer,
    FrameEncoder,
    FrameHead,
    SegmentEncoder,
    sinusoids,
)
from fastdil.refiner.order import CHANGE_COST, ClassOrder
from fastdil.refiner.segments import Segments, accumulator, pack, segment_means

MAX_SEGMENTS = 20_000  # in one video; attention among segments takes quadratic time
# What the backbone's class of a segment gains, in logits, at a `backbone_share` of 1. At a half, it
# repays the two changes of class around the segment, so that it is not merged away merely for being short.
_HEAD_START = 4 * CHANGE_COST
_CERTAIN = 100.0  # the logit of a class that is kept


class Proposals(NamedTuple):
    """What the refiner makes of each of a batch's N segments."""

    segments: Segments
    logits: Tensor  # (N,K)
    offsets: Tensor  # (N,2) centre shift over length, and log of the length ratio


class TemporalSegmentTransformer(nn.Module):
    """Corrects the classes and boundaries of the segments that a frozen backbone predicts.

    `features` is (B,feature_dim,T). `logits` is (B,K,T), or (S,B,K,T) of which the last stage counts.
    With `lengths`, every video gets the result that it has alone.

    In evaluation mode, `backbone_share` mixes that share of the backbone's logits into the frame head's,
    which can drift in training, and favours the backbone's classes. At 0 only the argmax of `logits` counts.

    The last five options each leave out a part. Without `frame_head` it is the paper's model.
    """

    def __init__(
        self,
        feature_dim: int,
        num_classes: int,
        *,
        width: int = 256,
        frame_width: int = 64,
        heads: int = 4,
        dropout: float = 0.1,
        frame_dropout: float = 0.5,
        max_segments: int = MAX_SEGMENTS,
        backbone_share: float = 0.0,
        class_head: bool = True,
        offset_head: bool = True,
        frame_head: bool = True,
        frame_attention: bool = True,
        segment_attention: bool = True,
    ) -> None:
        super().__init__()
        sizes = {"feature_dim": feature_dim, "num_classes": num_classes, "max_segments": max_segments}
        for name, value in (sizes | {"width": width, "frame_width": frame_width, "heads": heads}).items():
            checks.check_count(name, value)
        if width % heads or width % 4 or frame_width % 2:
            raise ValueError(
                "width must be a multiple of 4 and of heads, and frame_width even, "
                f"got width={width}, heads={heads} and frame_width={frame_width}"
            )
        if not 0 <= backbone_share <= 1:
            raise ValueError(f"backbone_share must be from 0 to 1, got {backbone_share}")
        if not (class_head or offset_head):
            raise ValueError("a refiner needs its class head or its offset head")
        self.feature_dim, self.num_classes, self.max_segments = feature_dim, num_classes, max_segments
        self.backbone_share = backbone_share
        self.frame_encoder = FrameEncoder(feature_dim, frame_width, frame_dropout)
        self.frame_encoder.requires_grad_(frame_head or frame_attention)
        self.segment_encoder = SegmentEncoder(feature_dim, num_classes, width)
        self.decoder = nn.ModuleList(
            DecoderLayer(width, frame_width, heads, dropout, frame_attention, segment_attention)
            for _ in range(DECODER_LAYERS)
        )
        self.norm = nn.LayerNorm(width)
        self.class_head = nn.Linear(width, num_classes) if class_head else None
        self.offset_head = nn.Linear(width, 2) if offset_head else None
        self.frame_head = FrameHead(feature_dim, frame_width, num_classes) if frame_head else None
        self.order = ClassOrder(num_classes) if frame_head and class_head else None
        # Training starts from what the frames say or, without their head, from the backbone's boundaries.
        _set_output(self.offset_head, 1.0 if frame_head else 0.0)
        _set_output(self.class_head if frame_head else None, 0.0)

    def forward(
        self, features: Tensor, logits: Tensor | Segments, *, lengths: Lengths | None = None
    ) -> Proposals:
        """Segments that are already packed may stand in for `logits` and `lengths`."""
        checks.check_sequences("features", features, "B,D,T")
        if features.shape[1] != self.feature_dim or len(features) == 0:
            raise ValueError(
                f"features must have shape (B,{self.feature_dim},T), got {tuple(features.shape)}"
            )
        autocast = functional.autocast_dtype(features) is not None
        checks.check_placement(features, [self.norm.weight], autocast, "features")
        segments = logits if isinstance(logits, Segments) else self._find_segments(features, logits, lengths)
        encoded = self.frame_encoder(features, _lengths_if_padded(segments))
        times = torch.arange(segments.frames, device=features.device)
        positions = sinusoids(times, encoded[0].shape[1], encoded[0])
        x = self.segment_encoder(features, segments)
        for layer, frames in zip(self.decoder, encoded, strict=True):
            x = layer(x, frames, positions, segments)
        x = self.norm(x)
        share = 0.0 if self.training else self.backbone_share
        if self.frame_head is not None:
            frame_logits = self.frame_head(features, encoded[-1], _lengths_if_padded(segments))
            if share and isinstance(logits, Tensor):
                last = clear_padding(_last_stage(logits), _lengths_if_padded(segments)).to(frame_logits)
                frame_logits = (1 - share) * frame_logits + share * last
            segments = replace(segments, frame_logits=frame_logits)
        classes = self._classes(x, segments, share)
        return Proposals(segments, classes, self._offsets(x, segments, classes))

    def _classes(self, x: Tensor, segments: Segments, share: float) -> Tensor:
        if self.class_head is None:
            return _CERTAIN * F.one_hot(segments.labels, self.num_classes).to(x.dtype)
        if self.order is None or segments.frame_logits is None:
            return self.class_head(x)
        # Neighbouring frames err together, so their evidence grows more slowly than their number.
        dtype = accumulator(x)
        with torch.autocast(x.device.type, enabled=False):
            means = segment_means(segments.frame_logits.detach().log_softmax(1, dtype), segments)
        evidence = means * (segments.ends - segments.starts).to(dtype).sqrt()[:, None]
        evidence += share * _HEAD_START * F.one_hot(segments.labels, self.num_classes)
        return self.order(evidence + self.class_head(x), [len(runs.starts) for runs in segments.runs])

    def _offsets(self, x: Tensor, segments: Segments, classes: Tensor) -> Tensor:
        if self.offset_head is None:
            return x.new_zeros(len(x), 2)
        if segments.frame_logits is None:
            return self.offset_head(x)
        probabilities = segments.frame_logits.detach().softmax(1, accumulator(x))
        moves = boundaries.best_moves(segments, classes.argmax(1), probabilities)
        return boundaries.offsets_of(segments, moves, self.offset_head(x))

    def predict(self, features: Tensor, logits: Tensor, *, lengths: Lengths | None = None) -> Tensor:
        """(B,T) refined labels, zero in padding. Dropout is off, whatever the module's mode."""
        return self.vote(features, logits, lengths=lengths).labels

    def vote(self, features: Tensor, logits: Tensor, *, lengths: Lengths | None = None) -> voting.Votes:
        """The labels of `predict`, each with its share of the votes."""
        return voting.vote(*self._masks(features, logits, lengths))

    def shares(
        self, features: Tensor, logits: Tensor, *, lengths: Lengths | None = None
    ) -> tuple[Tensor, Tensor]:
        """The labels of `predict`, and every class's share of the votes (B,K,T)."""
        return voting.shares(*self._masks(features, logits, lengths))

    @torch.no_grad()
    def _masks(
        self, features: Tensor, logits: Tensor, lengths: Lengths | None
    ) -> tuple[Segments, Tensor, Tensor, Tensor]:
        """The segments, with their refined probabilities, starts and ends."""
        training = [module for module in self.modules() if module.training]
        try:
            for module in training:
                module.training = False
            segments, class_logits, offsets = self(features, logits, lengths=lengths)
        finally:
            for module in training:
                module.training = True
        if not (class_logits.isfinite().all() & offsets.isfinite().all()):
            raise ValueError("the refined segments are non-finite; check features for NaN or infinity")
        return segments, class_logits.softmax(1), *voting.refined_bounds(segments, offsets)

    def loss(self, proposals: Proposals, target: Tensor) -> Tensor:
        """The loss of all heads against the true labels (B,T), where -100 is no label.

        In training mode it also counts which class follows which.
        """
        segments = proposals.segments
        checks.check_tensor("target", target)
        shape = (len(segments.runs), self.num_classes, segments.frames)
        labels = checks.checked_target(target.new_empty(()).expand(shape), target).cpu()
        checks.check_label_values(labels, self.num_classes, matching.IGNORED, segments.lengths.cpu())
        truth = [runs_of(row[: one.ends[-1]]) for row, one in zip(labels.numpy(), segments.runs, strict=True)]
        if self.order is not None and self.order.training:
            self.order.count(truth)
        targets = matching.match(segments, truth)
        if segments.frame_logits is None:
            return matching.segment_loss(proposals.logits, proposals.offsets, targets)
        # These masks cannot spill over their neighbours, so an unmatched one needs no target.
        offsets = torch.where(targets.matched[:, None], proposals.offsets, 0)
        frames = functional.segmentation_loss(
            segments.frame_logits,
            target.to(offsets.device),
            lengths=_lengths_if_padded(segments),
        )
        return matching.segment_loss(proposals.logits, offsets, targets) + frames

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of version 0.1 has no frame head, and one of 0.2 has no `backbone_share`."""
        absent = [name for name in ("frame_head", "order") if name not in state["_modules"]]
        super().__setstate__(dict.fromkeys(absent) | {"backbone_share": 0.0} | state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Without a frame head the other heads mean something else, so even a lenient load must refuse them.
        parts = {key.removeprefix(prefix).split(".")[0] for key in state_dict if key.startswith(prefix)}
        heads = {name for name in ("class_head", "offset_head") if getattr(self, name) is not None}
        if self.frame_head is not None and "frame_head" not in parts and heads <= parts:
            raise RuntimeError(
                "these weights are of a refiner with no frame head; build it with frame_head=False"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _find_segments(self, features: Tensor, logits: Tensor, lengths: Lengths | None) -> Segments:
        checks.check_sequences("logits", logits, "B,K,T", "S,B,K,T")
        batch, _, frames = features.shape
        if logits.shape[-3:] != (batch, self.num_classes, frames):
            raise ValueError(
                f"logits must have shape ({batch},{self.num_classes},{frames}), got {tuple(logits.shape)}"
            )
        highest, labels = _last_stage(logits).max(1)
        labels = labels.masked_fill(highest.isnan(), -1).cpu()
        _, lengths = checks.checked_padding(labels[:, None], None, lengths)
        counts = [frames] * batch if lengths is None else lengths.tolist()
        runs = [runs_of(row[:count]) for row, count in zip(labels.numpy(), counts, strict=True)]
        if min(one.labels.min() for one in runs) < 0:
            raise ValueError("logits must hold no NaN")
        if (most := max(len(one.starts) for one in runs)) > self.max_segments:
            raise ValueError(
                f"the logits give {most} segments in one video, more than max_segments={self.max_segments}; "
                "attention among segments takes quadratic time, so split the video"
            )
        return pack(runs, frames, features.device)


def _last_stage(logits: Tensor) -> Tensor:
    return (logits[-1] if logits.dim() == 4 else logits).detach()


def _lengths_if_padded(segments: Segments) -> Tensor | None:
    return segments.lengths if any(runs.ends[-1] < segments.frames for runs in segments.runs) else None


def _set_output(head: nn.Linear | None, value: float) -> None:
    if head is not None:
        nn.init.zeros_(head.weight)
        nn.init.constant_(head.bias, value)
